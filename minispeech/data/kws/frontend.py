"""From samples to the frames that the keyword model takes, the same in training and in use."""

import math

import torch
from torch import Tensor

from ...features import MelSettings, log_mel

RATE = 16000
FEATURES = MelSettings(RATE, n_fft=512, window=512, hop=320, n_mels=40, low_hz=60, high_hz=7600)
SPLICE = 3  # mel frames in one of the model's frames
STRIDE = 2  # mel frames from one of those to the next, which gives 25 a second
N_FEATURES = SPLICE * FEATURES.n_mels
DEAD_NEPERS = math.log(10)  # 20 dB: no microphone of an array is this far below another


def input_frames(wave: Tensor, settings: MelSettings) -> Tensor:
    """(..., channels, samples) -> the model's input (..., frames, channels, 3 × mels)."""
    return stack_mels(log_mel(wave, settings, center=False))


def stack_mels(mels: Tensor) -> Tensor:
    """(..., channels, mel frames, mels) -> (..., frames, channels, 3 × mels)."""
    stacked = mels.unfold(-2, SPLICE, STRIDE).mT  # (..., channels, frames, SPLICE, mels)
    return stacked.flatten(-2).transpose(-3, -2)


def frame_span(settings: MelSettings) -> tuple[int, int]:
    """Samples from one frame to the next, and samples under a frame."""
    return STRIDE * settings.hop, (SPLICE - 1) * settings.hop + settings.n_fft


def without_dead_channels(features: Tensor, settings: MelSettings) -> Tensor:
    """In each frame of (frames, channels, features), put the loudest channel in the place of any dead one.

    The model merges channels by a maximum, so a copy changes nothing, whereas silence can outvote speech.
    Each frame is judged alone, so the result does not depend on how a stream is cut.
    """
    if features.shape[1] == 1:
        return features
    level = features.mean(2, keepdim=True)  # (frames, channels, 1), in nepers
    top_level, top_channel = level.max(1, keepdim=True)
    far_below = level < top_level - DEAD_NEPERS
    silent = features.amax(2, keepdim=True) < math.log(settings.floor) + 1e-3
    loudest = features.gather(1, top_channel.expand_as(features))
    return torch.where(far_below | silent, loudest, features)
