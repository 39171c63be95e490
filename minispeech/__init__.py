"""Train speech models from a folder of audio. A module's public names are those in its `__all__`."""

__version__ = "0.2.0"
