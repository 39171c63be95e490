"""VQ-CPC's features, and its batches: crops grouped by speaker."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from ..errors import InputError
from ..features import MelSettings, log_mel_stream
from .cache import cached, read_dump, read_sound
from .clips import Clips, voice
from .corpus import Corpus, Utterance

__all__ = ["FEATURES", "MIN_FRAMES", "Crops", "load"]

RATE, FRAMES_PER_SECOND, MIN_FRAMES = 16000, 100, 40
FEATURES = {  # checkpoints hold these names, so their meanings must never change
    "normalised": MelSettings(RATE, 512, 400, 160, n_mels=40, low_hz=50, floor=1e-12),
    "upstream": MelSettings(RATE, 2048, 400, 160, low_hz=50, floor=1e-12, log_base=10),
}


def features(waves: Iterable[np.ndarray], kind: str) -> list[Tensor]:
    """Blocks of a mono 16 kHz wave -> blocks (frames, mels). Both kinds depend on the whole recording."""
    peak = 1e-5

    def emphasised() -> Iterator[np.ndarray]:
        nonlocal peak
        previous = np.zeros(1, np.float32)
        for wave in waves:
            peak, joined = max(peak, np.abs(wave).max(initial=0)), np.concatenate([previous, wave])
            yield joined[1:] - np.float32(0.97) * joined[:-1]
            previous = joined[-1:]

    blocks = list(log_mel_stream(emphasised() if kind == "upstream" else waves, FEATURES[kind]))
    top = max(float(block.max()) for block in blocks)
    if kind == "upstream":  # as if scaled to a peak of 0.999; then dB / 80 + 1, at most 80 dB down
        gain = math.log10(0.999 / peak)
        return [block.add_(gain).clamp_(min=max(top + gain - 4, -5)).div_(4).add_(1) for block in blocks]
    count = sum(map(len, blocks))
    mean = torch.stack([block.clamp_(min=top - math.log(1e4)).double().sum(0) for block in blocks]).sum(0) / count
    variance = torch.stack([block.sub_(mean).square().sum(0) for block in blocks]).sum(0) / count
    return [block.div_(variance.sqrt().clamp(min=0.1)) for block in blocks]


def load(corpus: Corpus, kind: str, folder: Path | None = None) -> Clips:
    def compute(u: Utterance) -> np.ndarray:
        if u.path.suffix != ".npy":
            return torch.cat(features([read_sound(u, RATE, MIN_FRAMES / FRAMES_PER_SECOND)], kind)).numpy()
        if kind != "upstream":
            raise InputError(f"{u.path}: a dump holds upstream's features; add --features upstream")
        if len(mel := read_dump(u.path, 80, mel_axis=0)) < MIN_FRAMES:
            raise InputError(f"{u.path}: too short ({len(mel)} frames)")
        return mel

    return cached(corpus, compute, dict(task="cpc", kind=kind), FRAMES_PER_SECOND, folder)


class Crops:
    """Batches (speakers × crops, mels, frames). An epoch draws as many frames as there are, each about equally likely.

    Negatives never cross groups, so a speaker may fill several and even one is enough. Crops shrink if much of the
    audio is in shorter clips.
    """

    def __init__(self, clips: Clips, n_speakers: int, n_crops: int, frames: int, max_batches: int = 10**9) -> None:
        lengths = np.sort(clips.lengths)
        self.frames = min(frames, int(lengths[np.searchsorted(lengths.cumsum(), 0.1 * lengths.sum())])) // 2 * 2
        self.clips = clips.select(np.flatnonzero(clips.lengths >= self.frames))
        self.voices = [np.array(indices) for indices in self.clips.groups(voice).values()]
        self.ends = [self.clips.lengths[indices].cumsum() for indices in self.voices]
        self.shares = np.array([ends[-1] for ends in self.ends]) / self.clips.lengths.sum()
        self.n_speakers, self.n_crops = n_speakers, n_crops
        self.n_batches = min(math.ceil(lengths.sum() / (self.n_speakers * n_crops * self.frames)), max_batches)

    def __len__(self) -> int:
        return self.n_batches

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> Tensor:
        crops = []
        for speaker in rng.choice(len(self.voices), self.n_speakers, p=self.shares):
            ends = self.ends[speaker]
            frames = rng.integers(ends[-1], size=self.n_crops)  # so that a clip's chance follows its length
            for member in self.voices[speaker][np.searchsorted(ends, frames, "right")]:
                mel = self.clips[member]
                crops.append(mel[rng.integers(len(mel) - self.frames + 1) :][: self.frames])
        return torch.from_numpy(np.stack(crops)).float().mT
