"""Lay recordings on a track, at random places, speeds and levels."""

import functools
import math
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ...vad import level_db
from ..clips import Clips
from .frontend import RATE
from .stages import Range

SHORTEST_EXCERPT = RATE // 10  # samples
LONGEST_PAUSE = RATE // 8  # between two excerpts
AS_RECORDED = (1, 1)  # a range of speeds


def at_unit_level(wave: np.ndarray) -> np.ndarray:
    """The loudest 128 ms gets an RMS of 1, so a ratio of two sounds does not depend on their pauses."""
    power = 10 ** (level_db(wave, 256) / 10)  # of each 16 ms
    loudest_rms = float(np.sqrt(np.convolve(power, np.ones(8) / 8).max()))
    return (wave - wave.mean()) / max(loudest_rms, 1e-3 * float(np.abs(wave).max()))


@functools.lru_cache(maxsize=128)
def _read_positions(percent: int, count: int) -> tuple[Tensor, Tensor]:
    """Where each of `count` output samples lies in the input: the sample before it, and the fraction beyond that."""
    hundredths = torch.arange(count, dtype=torch.int32) * percent
    return hundredths // 100, hundredths % 100 / 100


def at_speed(clip: np.ndarray, speed: float, limit: int) -> np.ndarray:
    """A cached clip (samples, 1) -> at most `limit` samples, by linear interpolation. Pitch follows the speed."""
    samples = torch.tensor(clip[:, 0]).float()
    percent = math.ceil(100 * speed)  # whole percents let the positions be reused
    if percent == 100:
        return samples[:limit].numpy()
    count = min((len(clip) - 1) * 100 // percent, limit)
    whole, fraction = _read_positions(percent, max(2**16, 2 ** count.bit_length()))
    before = samples.index_select(0, whole[:count])
    after = samples[1:].index_select(0, whole[:count])
    return before.lerp_(after, fraction[:count]).numpy()


def excerpt(corpora: Sequence[Clips], samples: int, speed: float, rng: np.random.Generator) -> np.ndarray:
    """At most `samples` from a random clip. A corpus's chance grows with the square root of its length."""
    weights = np.cumsum([math.sqrt(clips.lengths.sum()) for clips in corpora])
    clips = corpora[int(np.searchsorted(weights, rng.uniform(0, weights[-1])))]
    clip = clips[int(rng.integers(len(clips)))]
    needed = int(samples * (speed + 0.01)) + 2  # the speed is rounded up, and interpolation looks one ahead
    first = rng.integers(max(len(clip) - needed, 0) + 1)
    return at_speed(clip[first : first + needed], speed, samples)


def fill(
    track: np.ndarray, corpora: Sequence[Clips], speed: Range, rng: np.random.Generator, gain: float = 1.0
) -> None:
    """Add excerpts to `track`, one after another, until it is full."""
    position = 0
    while corpora and len(track) - position > SHORTEST_EXCERPT:
        wave = excerpt(corpora, len(track) - position, rng.uniform(*speed), rng)
        track[position : position + len(wave)] += gain * wave
        position += len(wave) + int(rng.integers(LONGEST_PAUSE))


def gain_below(ratio_db: Range, rng: np.random.Generator) -> float:
    """The gain that puts a sound a random number of decibels below the talker."""
    return 10 ** (-rng.uniform(*ratio_db) / 20)
