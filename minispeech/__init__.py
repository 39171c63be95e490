"""Train speech models from a folder of audio."""

__version__ = "0.3.0"
