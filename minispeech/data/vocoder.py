"""The vocoder's batches: short excerpts of any audio, with their mels and their pitch."""

import math
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..features import MelSettings, log_mel, on_device, pitch
from . import augment
from .cache import cached, read_sound
from .clips import Clips
from .corpus import Corpus, Utterance

PEAK = 0.95  # of each recording, as for the mels of text to speech
PITCH_STEP_S = 0.008
PITCH_BLOCK_S = 60  # a long recording is tracked in blocks, which bounds the memory
LOWEST_HZ = 55
MAX_GLIDE = 0.2  # a larger change of F0 in one step is the tracker's slip, so that step counts as unvoiced
GAIN_DB = (-12, 2)
FFT_GRAIN = 512  # samples: lengths that are multiples of this have quick transforms


def _with_pitch(wave: Tensor, rate: int) -> Tensor:
    """(samples,) -> float16 (samples, 2): the wave, and YIN's F0 in Hz, 0 where unvoiced."""
    step = round(PITCH_STEP_S * rate)
    before = pitch(wave, MelSettings(rate=rate, hop=step), low_hz=LOWEST_HZ)[:, None]  # (steps, 1)
    after = before.roll(-1)
    steady = (after - before).abs() < MAX_GLIDE * before
    f0_hz = steady * torch.lerp(before, after, torch.arange(step) / step)  # (steps, step)
    return torch.stack([wave, f0_hz.flatten()[: len(wave)]], 1).half()


def load_waves(corpus: Corpus, rate: int, cache: str | Path | None = None) -> Clips:
    """The usable recordings of a corpus, each as (samples, 2): the wave, and its F0 in Hz."""

    def compute(u: Utterance) -> np.ndarray:
        wave = torch.from_numpy(read_sound(u, rate, min_seconds=0.25))
        wave *= PEAK / wave.abs().max()
        return torch.cat([_with_pitch(block, rate) for block in wave.split(PITCH_BLOCK_S * rate)]).numpy()

    return cached(corpus, compute, {"task": "vocoder", "rate": rate}, rate, cache)


@dataclass
class Excerpts:
    """Random excerpts of `frames` mel frames, of the clips of `load_waves`. An epoch is as long as they are."""

    clips: Clips
    settings: MelSettings
    batch_size: int
    frames: int
    max_batches: int = 1_000_000_000
    device: str = "cpu"

    def __len__(self) -> int:
        batch_samples = self.batch_size * self.frames * self.settings.hop
        return min(math.ceil(self.clips.lengths.sum() / batch_samples), self.max_batches)

    def choose(self, rng: np.random.Generator) -> np.ndarray:
        """The clips (B,) of a batch."""
        return self.clips.draw(rng, self.batch_size)

    def draw(self, samples: int, rng: np.random.Generator) -> tuple[Tensor, Tensor, np.ndarray]:
        """Waves and their F0, each (B, samples), and which clips they are from. Silence follows a short one."""
        excerpts = np.zeros((self.batch_size, samples, 2), np.float16)
        members = self.choose(rng)
        for excerpt, member in zip(excerpts, members, strict=True):
            crop = augment.random_crop(self.clips[member], samples, rng)
            excerpt[: len(crop)] = crop
        waves, f0_hz = on_device(excerpts, self.device).float().unbind(2)
        return waves, f0_hz, members


class VocoderBatch(NamedTuple):
    """B excerpts of T frames. Frame t is centred on sample t·hop."""

    mels: Tensor  # (B, T, mels), in natural logarithms whatever the settings' base
    waves: Tensor  # (B, (T - 1)·hop)
    f0_hz: Tensor  # (B, T): 0 where unvoiced


@dataclass
class VocoderBatches(Excerpts):
    """Excerpts at random levels, and at a speed whose natural logarithm has the deviation `speed_spread`.

    Speed moves pitch and formants together, and so makes lower and higher voices than the corpus has.
    """

    speed_spread: float = 0.0

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> VocoderBatch:
        """A batch that depends on `rng` alone."""
        settings = replace(self.settings, log_base=math.e)
        samples = (self.frames - 1) * settings.hop + settings.n_fft  # with half a window beyond each end
        drawn = FFT_GRAIN * round(samples * rng.lognormal(sigma=self.speed_spread) / FFT_GRAIN)
        speed = drawn / samples
        waves, f0_hz, _ = self.draw(drawn, rng)
        gains = augment.random_gain(GAIN_DB, rng, (self.batch_size, 1))
        waves = augment.stretch(waves, samples) * on_device(gains, self.device)

        margin = settings.n_fft // 2
        centres = margin + settings.hop * np.arange(self.frames)
        f0_hz = speed * f0_hz[:, (speed * centres).astype(int)]
        return VocoderBatch(log_mel(waves, settings, center=False), waves[:, margin:-margin], f0_hz)
