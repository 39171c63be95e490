"""The parts of the Trainer. None is public, and none knows anything of speech."""
