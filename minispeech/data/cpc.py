"""VQ-CPC's features, and its batches: crops grouped by speaker."""

import math
from collections.abc import Iterable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..features import MelSettings, log_mel_stream
from .augment import random_gain
from .cache import cached, read_dump, read_sound
from .clips import Clips, voice
from .corpus import Corpus, Utterance

RATE = 16000
FRAMES_PER_SECOND = 100
MIN_FRAMES = 40  # of a crop
FEATURES = {  # checkpoints hold these names, so their meanings must never change
    "normalised": MelSettings(RATE, n_fft=512, window=400, hop=160, n_mels=40, low_hz=50, floor=1e-12),
    "upstream": MelSettings(RATE, n_fft=2048, window=400, hop=160, low_hz=50, floor=1e-12, log_base=10),
}

DECADES = 4  # both kinds are floored this many powers of ten, or 80 dB, under the recording's loudest bin
MIN_STD = 0.1  # so that standardising does not blow up a bin that hardly varies
# VectorQuantizedCPC's own numbers:
PRE_EMPHASIS = 0.97
UPSTREAM_PEAK = 0.999
UPSTREAM_FLOOR = -5  # a power of ten

SNR_RANGE_DB = (10, 35)  # of the speech over `noise`
SHORT_SHARE = 0.1  # crops shrink until no more than this share of the audio is in shorter clips


def features(waves: Iterable[np.ndarray], kind: str) -> Tensor:
    """Blocks of a mono 16 kHz wave -> (frames, mels). Both kinds depend on the whole recording."""
    if kind == "upstream":
        return _upstream_features(waves)
    return standardise(torch.cat([*log_mel_stream(waves, FEATURES[kind])]))


def standardise(mel: Tensor) -> Tensor:
    """Standardise each bin of one recording's log mel (frames, mels) in place: that takes out level and channel."""
    mel.clamp_(min=mel.max() - math.log(10**DECADES))
    std, mean = torch.std_mean(mel, 0, correction=0)
    mel -= mean
    return mel.div_(std.clamp(min=MIN_STD))


def _upstream_features(waves: Iterable[np.ndarray]) -> Tensor:
    """VectorQuantizedCPC's features: dB / 80 + 1, of the wave at a fixed peak and after pre-emphasis."""
    peak = 1e-5  # not zero, for silence

    def emphasised() -> Iterator[np.ndarray]:
        nonlocal peak
        last_sample = np.zeros(1, np.float32)
        for wave in waves:
            peak = np.abs(wave).max(initial=peak)
            joined = np.concatenate([last_sample, wave])
            yield joined[1:] - PRE_EMPHASIS * joined[:-1]
            last_sample = joined[-1:]

    # The peak is known only at the end, so the wave's gain is added to its logarithm.
    mel = torch.cat([*log_mel_stream(emphasised(), FEATURES["upstream"])])
    mel += math.log10(UPSTREAM_PEAK / peak)
    floor = max(mel.max().item() - DECADES, UPSTREAM_FLOOR)
    return mel.clamp_(min=floor) / DECADES + 1


def load(corpus: Corpus, kind: str, folder: Path | None = None, noise: Corpus | None = None) -> Clips:
    """Each utterance's features (frames, mels) of a `kind` in FEATURES, through the cache in `folder`.

    With `noise` they are (frames, 2·mels): the second half is of the same speech in one of those noises.
    """
    settings = {"task": "cpc", "kind": kind}
    if noise:
        noises = cached(noise, partial(read_sound, rate=RATE), {"task": "noise"}, RATE, folder).trainable()
        settings["noise"] = noises.fingerprint()

    def compute(utterance: Utterance) -> np.ndarray:
        if utterance.path.suffix != ".npy":
            waves = [read_sound(utterance, RATE)]
            if noise:
                waves.append(in_noise(waves[0], noises, np.random.default_rng([*utterance.name.encode()])))
            return np.hstack([features([wave], kind) for wave in waves])
        if kind != "upstream" or noise:
            raise InputError(f"{utterance.path}: a dump holds upstream's features; add --features upstream, no --noise")
        return read_dump(utterance.path, FEATURES[kind].n_mels, mel_axis=0)

    return cached(corpus, compute, settings, FRAMES_PER_SECOND, folder)


def in_noise(wave: np.ndarray, noises: Clips, rng: np.random.Generator) -> np.ndarray:
    """The wave over a random stretch of a random noise, which is repeated if it is too short."""
    clip = noises[rng.integers(len(noises))]
    noise = np.resize(np.roll(clip, rng.integers(len(clip))), wave.shape).astype(np.float32)
    level = wave.std() / random_gain(SNR_RANGE_DB, rng)
    return wave + level * noise / (noise.std() + 1e-9)


class CPCBatches:
    """Batches (speakers × crops, mels, frames). An epoch draws as many frames as there are, each about equally likely.

    Negatives never cross groups, so a speaker may fill several and even one is enough. A clip that is shorter than a
    crop runs on into others of its speaker.
    """

    def __init__(self, clips: Clips, n_speakers: int, n_crops: int, frames: int, max_batches: int = 10**9) -> None:
        self.n_speakers = n_speakers
        self.n_crops = n_crops

        lengths = np.sort(clips.lengths)
        n_short = np.searchsorted(lengths.cumsum(), SHORT_SHARE * lengths.sum())
        frames = min(frames, max(int(lengths[n_short]), MIN_FRAMES))
        self.frames = frames // 2 * 2  # even, since two frames make a unit
        self.n_batches = min(math.ceil(lengths.sum() / (n_speakers * n_crops * self.frames)), max_batches)

        # For each speaker: their clips, and their share of the audio.
        self.voices = [*map(clips.select, clips.groups(voice).values())]
        self.shares = [own.lengths.sum() for own in self.voices] / lengths.sum()

    def __len__(self) -> int:
        return self.n_batches

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> Tensor:
        """One batch, with each speaker's crops adjacent. It depends on `rng` alone."""
        crops = []
        for speaker in rng.choice(len(self.voices), self.n_speakers, p=self.shares).repeat(self.n_crops):
            own = self.voices[speaker]
            mel = own[own.draw(rng)]
            while len(mel) < self.frames:
                mel = np.concatenate([mel, own[own.draw(rng)]])
            start = rng.integers(len(mel) - self.frames + 1)
            crops.append(mel[start : start + self.frames])
        return torch.tensor(np.stack(crops), dtype=torch.float32).mT
