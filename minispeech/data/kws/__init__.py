"""Keyword recordings, and the scenes that are made of them for training."""

from .frontend import FEATURES, N_FEATURES
from .kept import show_kept
from .keywords import load as load_sounds
from .keywords import measured_rooms
from .scenes import Scenes
from .stages import curriculum
from .stock import BASE, pack_stock
from .transcribed import TranscribedScenes, load_transcribed, spell_out

__all__ = [
    "BASE",
    "FEATURES",
    "N_FEATURES",
    "Scenes",
    "TranscribedScenes",
    "curriculum",
    "load_sounds",
    "load_transcribed",
    "measured_rooms",
    "pack_stock",
    "show_kept",
    "spell_out",
]
