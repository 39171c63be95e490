"""Mixtures for deep clustering: fresh ones from single speakers, or ready ones; and the network's view of them."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import audio
from ..errors import InputError
from ..features import on_device, power, stft
from .cache import cached, read_sound
from .clips import Clips, voice
from .corpus import Corpus, Utterance

HEADROOM = 1.25  # single speakers are cached at this multiple of the rate, so that slowed speech still fills the band
LEVEL_RMS = 0.05


@dataclass(frozen=True)
class Spectra:
    rate: int = 8000
    n_fft: int = 256
    hop: int = 64
    normalise: bool = False  # make the features independent of level, and floor them 60 dB down

    def stft(self, wave: Tensor) -> Tensor:
        return stft(wave, self.n_fft, self.hop)

    def features(self, spectrum: Tensor, lengths: Tensor | None = None) -> Tensor:
        """A complex spectrum (..., T, F), zero past `lengths`, as the network takes it."""
        magnitude = power(spectrum).sqrt()
        if not self.normalise:
            return magnitude.clamp(min=torch.finfo(torch.float32).eps).log()
        mean_power = magnitude.square().mean(-1).sum(-1) / (magnitude.shape[-2] if lengths is None else lengths)
        return (magnitude * (mean_power + 1e-20).rsqrt()[..., None, None] + 1e-3).log()


def loudest(sources: Tensor) -> Tensor:
    """Complex (..., speakers, T, F) -> each bin's loudest speaker (..., T, F)."""
    return power(sources).max(-3).indices


def bin_weights(spectrum: Tensor, loss: str) -> Tensor:
    """How much each bin counts: 1 within 40 dB of the loudest for the classic loss, or else its magnitude."""
    magnitude = power(spectrum).sqrt()
    return (magnitude > magnitude.amax((-2, -1), keepdim=True) / 100).float() if loss == "classic" else magnitude


def load(corpus: Corpus, rate: int, folder: str | Path | None = None) -> Clips:
    """Clips of one column, or for ready mixtures the mixture and then each source."""
    counts = {len(u.sources) for u in corpus.utterances}
    if len(counts) > 1:
        raise InputError(f"{corpus.root}: holds recordings with {sorted(counts)} sources; give a folder of one kind")

    def compute(u: Utterance) -> np.ndarray:
        if not u.sources:
            wave = read_sound(u, round(rate * HEADROOM), min_seconds=0.25)
            return wave / wave.std()
        waves = [read_sound(u, rate, 0.25)]
        waves += [audio.read(path, rate, start_s=u.start_s, end_s=u.end_s)[0] for path in u.sources]
        if np.ptp([len(wave) for wave in waves]) > rate // 100:
            raise InputError(f"{u.path}: its sources differ from it in length")
        return np.stack([wave[: min(map(len, waves))] for wave in waves], 1) / max(1, np.abs(waves[0]).max())

    return cached(corpus, compute, dict(task="dcnet", rate=rate), rate * (HEADROOM if counts == {0} else 1), folder)


class Mixtures:
    """A batch is complex spectra (B, 1 + speakers, T, F), the mixture first, and frame counts (None if all are T).

    Fresh mixtures join different speakers within 5 dB of each other, each at a speed of up to e^±`speed_range`.
    """

    def __init__(
        self,
        clips: Clips,
        spectra: Spectra,
        n_speakers: int,
        batch_size: int,
        seconds: float,
        speed_range: float = 0.0,
        n_batches: int | None = None,
        device: str = "cpu",
    ) -> None:
        self.device = device
        self.clips = clips
        self.spectra = spectra
        self.n_speakers = n_speakers
        self.batch_size = batch_size
        self.samples, self.speed_range = max(int(seconds * spectra.rate) // 512, 1) * 512, speed_range
        self.ready, self.voices = bool(clips.utterances[0].sources), list(clips.groups(voice).values())
        if self.ready and (given := len(clips.utterances[0].sources)) != n_speakers:
            raise InputError(
                f"{clips.utterances[0].path}: a mixture of {given} speakers, but the model is for {n_speakers}"
            )
        if not self.ready and len(self.voices) < n_speakers:
            raise InputError(
                f"{clips.utterances[0].path.parent}: {len(self.voices)} speakers cannot make mixtures of "
                f"{n_speakers}; give a folder for each speaker"
            )
        count = len(clips) if self.ready else clips.lengths.sum() / HEADROOM / self.samples / n_speakers
        self.n_batches = n_batches or int(np.ceil(count / batch_size))

    def __len__(self) -> int:
        return self.n_batches

    def _sources(self, voices: np.ndarray, rng: np.random.Generator) -> Tensor:
        """(B, samples): a crop of each voice. They share a speed, so that one transform resamples them all."""
        needed = round(self.samples * HEADROOM * np.exp(rng.uniform(-1, 1) * self.speed_range) / 128) * 128
        crops = np.zeros((len(voices), needed), np.float16)
        for crop, index in zip(crops, voices, strict=True):
            wave = self.clips[rng.choice(self.voices[index])][:, 0]
            start, at = (rng.integers(max(spare, 0) + 1) for spare in (len(wave) - needed, needed - len(wave)))
            crop[at : at + len(wave)] = wave[start : start + needed]
        waves = torch.fft.irfft(torch.fft.rfft(on_device(crops, self.device).float()), self.samples)
        levels = LEVEL_RMS * 10 ** (rng.uniform(-2.5, 2.5, (len(voices), 1)) / 20)
        return waves * on_device(levels.astype(np.float32), self.device) / (waves.std(1, keepdim=True) + 0.05)

    def waves(self, index: int, rng: np.random.Generator, epoch: int = 0) -> list[Tensor]:
        """For each item (1 + speakers, samples): the mixture, then its sources."""
        if self.ready:
            order = np.random.default_rng(epoch).permutation(len(self.clips))
            whole = [self.clips[member] for member in order[index * self.batch_size :][: self.batch_size]]
            crops = [w[rng.integers(max(len(w) - self.samples, 0) + 1) :][: self.samples] for w in whole]
            return [on_device(crop.T.copy(), self.device).float() for crop in crops]
        chosen = [rng.choice(len(self.voices), self.n_speakers, replace=False) for _ in range(self.batch_size)]
        sources = torch.stack([self._sources(voices, rng) for voices in np.transpose(chosen)], 1)
        return list(torch.cat([sources.sum(1, keepdim=True), sources], 1))

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> tuple[Tensor, Tensor | None]:
        return self.analyse(self.waves(index, rng, epoch))

    def analyse(self, waves: list[Tensor]) -> tuple[Tensor, Tensor | None]:
        spectra = [self.spectra.stft(wave) for wave in waves]
        lengths = [spectrum.shape[1] for spectrum in spectra]
        padded = [F.pad(spectrum, (0, 0, 0, max(lengths) - spectrum.shape[1])) for spectrum in spectra]
        return torch.stack(padded), torch.tensor(lengths) if len(set(lengths)) > 1 else None

    def statistics(self) -> tuple[Tensor, Tensor]:
        """Each bin's mean and deviation over the features of about 128 mixtures."""
        batches = (self.waves(n % len(self), np.random.default_rng(n)) for n in range(-(-128 // self.batch_size)))
        sample = torch.cat([self.spectra.features(self.spectra.stft(wave[0])) for waves in batches for wave in waves])
        return sample.mean(0), sample.std(0).clamp(min=0.1)
