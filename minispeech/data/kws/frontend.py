"""From samples to the rows that the keyword model takes, the same in training and in use."""

import math

import torch
from torch import Tensor

from ...features import MelSettings, log_mel

RATE = 16000
FEATURES = MelSettings(RATE, n_fft=512, window=512, hop=320, n_mels=40, low_hz=60, high_hz=7600)
SPLICE = 3  # mel frames in a row
STRIDE = 2  # mel frames from one row to the next, which gives 25 rows a second
N_FEATURES = SPLICE * FEATURES.n_mels
DEAD_DB = 20  # no microphone of an array is this far below another


def rows(wave: Tensor, settings: MelSettings) -> Tensor:
    """(..., channels, samples) -> the model's input (..., rows, channels, 3 × mels)."""
    mels = log_mel(wave, settings, center=False)  # (..., channels, frames, mels)
    spliced = mels.unfold(-2, SPLICE, STRIDE).mT  # (..., channels, rows, SPLICE, mels)
    return spliced.flatten(-2).transpose(-3, -2)


def row_span(settings: MelSettings) -> tuple[int, int]:
    """Samples from one row to the next, and samples under a row."""
    hop = STRIDE * settings.hop
    span = (SPLICE - 1) * settings.hop + settings.n_fft
    return hop, span


def without_dead_channels(features: Tensor, settings: MelSettings) -> Tensor:
    """In each row of (rows, channels, features), put the loudest channel in the place of any dead one.

    The model merges channels by a maximum, so a copy changes nothing, whereas silence can outvote speech.
    Each row is judged alone, so the result does not depend on how a stream is cut.
    """
    if features.shape[1] == 1:
        return features
    level = features.mean(2, keepdim=True)  # (rows, channels, 1), in nepers
    top_level, top_channel = level.max(1, keepdim=True)
    far_below = level < top_level - DEAD_DB / 20 * math.log(10)
    silent = features.amax(2, keepdim=True) < math.log(settings.floor) + 1e-3
    loudest = features.gather(1, top_channel.expand(-1, 1, features.shape[2]))  # (rows, 1, features)
    return torch.where(far_below | silent, loudest, features)
