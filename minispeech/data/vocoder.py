"""The vocoder's batches: short excerpts of any audio, with their mels and their pitch."""

import math
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..features import MelSettings, log_mel, pitch
from .cache import cached, read_sound
from .clips import Clips
from .corpus import Corpus, Utterance

__all__ = ["ExcerptBatch", "Excerpts", "load"]

PEAK = 0.95  # of each recording, as for the mels of text to speech
PITCH_STEP_S = 0.008
LOWEST_HZ = 55
GAIN_DB = (-12, 2)
FFT_GRAIN = 512  # samples: lengths that are multiples of this have quick transforms
MAX_GLIDE = 0.2  # a larger change of F0 in one step is the tracker's slip, so that step counts as unvoiced


def _pitch_of_samples(wave: np.ndarray, rate: int) -> np.ndarray:
    """YIN's F0 in Hz at every sample, 0 where unvoiced."""
    step = round(PITCH_STEP_S * rate)
    hz = pitch(wave, MelSettings(rate=rate, hop=step), low_hz=LOWEST_HZ)  # (steps,)
    before = hz[:, None]
    after = torch.cat([hz[1:], hz[-1:]])[:, None]
    steady = (after - before).abs() < MAX_GLIDE * before
    between = torch.lerp(before, after, torch.arange(step) / step) * steady  # (steps, step)
    return between.flatten()[: len(wave)].numpy()


def load(corpus: Corpus, rate: int, cache: str | Path | None = None) -> Clips:
    """The usable recordings of a corpus, each as (samples, 2): the wave, and its F0 in Hz."""

    def compute(u: Utterance) -> np.ndarray:
        wave = read_sound(u, rate, min_seconds=0.25)
        wave = wave * (PEAK / np.abs(wave).max())
        return np.stack([wave, _pitch_of_samples(wave, rate)], 1)

    return cached(corpus, compute, dict(task="vocoder", rate=rate), rate, cache)


def draw_excerpts(
    clips: Clips, count: int, samples: int, rng: np.random.Generator
) -> tuple[Tensor, Tensor, np.ndarray]:
    """Waves and their F0, each (count, samples), and which clips they are from.

    A clip's chance follows its length, and a short one is followed by silence.
    """
    excerpts = np.zeros((count, samples, 2), np.float16)
    ends = clips.lengths.cumsum()
    members = np.searchsorted(ends, rng.integers(ends[-1], size=count), "right")
    for excerpt, member in zip(excerpts, members, strict=True):
        clip = clips[member]
        start = rng.integers(max(len(clip) - samples, 0) + 1)
        excerpt[: len(clip)] = clip[start : start + samples]
    waves, f0_hz = torch.from_numpy(excerpts).float().unbind(2)
    return waves, f0_hz, members


class ExcerptBatch(NamedTuple):
    """B excerpts of T frames. Frame t is centred on sample t·hop."""

    mels: Tensor  # (B, T, mels), in natural logarithms whatever the settings' base
    waves: Tensor  # (B, (T - 1)·hop)
    f0_hz: Tensor  # (B, T): 0 where unvoiced


class Excerpts:
    """Batches of random excerpts, at random levels. An epoch has as much audio as the clips.

    A batch is played at a speed whose natural logarithm has the deviation `speed_spread`. That moves pitch and
    formants together, and so makes lower and higher voices than the corpus has.
    """

    def __init__(
        self,
        clips: Clips,
        settings: MelSettings,
        *,
        batch_size: int,
        frames: int,
        speed_spread: float = 0.0,
        max_batches: int | None = None,
    ) -> None:
        self.clips = clips
        self._settings = replace(settings, log_base=math.e)
        self._batch_size = batch_size
        self._samples = (frames - 1) * settings.hop + settings.n_fft  # with half a window beyond each end
        self._speed_spread = speed_spread
        n_batches = math.ceil(clips.lengths.sum() / (batch_size * frames * settings.hop))
        self._n_batches = min(n_batches, max_batches or n_batches)

    def __len__(self) -> int:
        return self._n_batches

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> ExcerptBatch:
        """A batch that depends on `rng` alone."""
        wanted_speed = math.exp(self._speed_spread * rng.standard_normal())
        drawn = max(round(wanted_speed * self._samples / FFT_GRAIN), 1) * FFT_GRAIN
        speed = drawn / self._samples
        waves, f0_hz, _ = draw_excerpts(self.clips, self._batch_size, drawn, rng)

        # A spectrum that is cut or padded gives the same wave in fewer or more samples.
        waves = torch.fft.irfft(torch.fft.rfft(waves), self._samples) / speed
        gains = 10 ** (rng.uniform(*GAIN_DB, size=(self._batch_size, 1)) / 20)
        waves = waves * torch.from_numpy(gains).float()

        mels = log_mel(waves, self._settings, center=False)
        margin = self._settings.n_fft // 2
        centres = margin + self._settings.hop * torch.arange(mels.shape[1])
        return ExcerptBatch(mels, waves[:, margin:-margin], speed * f0_hz[:, (speed * centres).long()])
