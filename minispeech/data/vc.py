"""Voice conversion's batches: an excerpt as it was recorded, and the same in disguise for the encoder to hear.

A decoder that trains on a few voices would otherwise fail on the units of any other voice or room, and would take
the voice from whatever the units still show of it.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..features import MelSettings, log_mel
from ..models.cpc import Encoder
from ..models.vc import Decoder
from . import cpc as crops
from .clips import Clips
from .vocoder import FFT_GRAIN, draw_excerpts

__all__ = ["DisguisedBatch", "Disguises", "content"]

SNR_DB = (15, 50)
NOISE_SLOPES = (0.0, 1.0)  # of its amplitude against frequency: from white to brown
ROOM_SHARE = 0.5
RT60_S = (0.1, 0.5)
DIRECT_DB = (5, 25)  # the direct sound over the reverberation
LEVEL_WEIGHT = 2.0  # so that this one number is not lost among the vector's
STATISTICS_CLIPS = 200  # for the mels, and for each speaker's pitch
MIN_STD = 0.1


def unit_positions(frames: int, settings: MelSettings, speed: float = 1.0) -> Tensor:
    """Where each mel frame lies (frames,), counted in the units of its wave when that is played at `speed`."""
    first_centre = settings.n_fft // 2 - settings.padding
    seconds = (first_centre + settings.hop * torch.arange(frames)) / settings.rate / speed
    return (seconds * crops.FRAMES_PER_SECOND - 0.5) / 2  # unit u is centred between feature frames 2u and 2u + 1


def encoder_features(wave: np.ndarray, kind: str) -> Tensor:
    """A mono wave at `crops.RATE` -> (bands, frames), as the encoder takes them."""
    return torch.cat(crops.features([wave], kind)).T


@torch.no_grad()
def content(encoder: Encoder, features: Tensor, input_kind: str) -> Tensor:
    """The encoder's features (B, bands, 2U) -> the decoder's input (B, U, D + 1).

    That is the codes of the discrete "units", or the "vectors" that they are chosen for; and last, the level. The
    encoder learns to ignore the level, without which a breath passes for a vowel.
    """
    encoder.eval()  # in training mode it would augment its input
    vectors = encoder.encode(features)[0] if input_kind == "units" else encoder.unquantized(features)
    level = F.avg_pool1d(features.mean(1, keepdim=True), 2).mT  # (B, U, 1)
    return torch.cat([vectors, LEVEL_WEIGHT * level], 2)


class DisguisedBatch(NamedTuple):
    """B excerpts of T mel frames."""

    features: Tensor  # (B, bands, frames): the encoder's input, from the disguised waves
    positions: Tensor  # (T,): where each mel frame lies among the units
    f0_hz: Tensor  # (B, T): 0 where unvoiced
    speakers: Tensor  # (B,)
    mels: Tensor  # (B, T, mels): of the waves as recorded


class Disguises:
    """Batches of random excerpts of clips from `excerpts.load`. An epoch has as much audio as the clips.

    The disguise is a room, some noise, and a speed of up to e^±`speed_range`, which moves pitch and formants
    together. With a range of 0 there is none. `kind` names the encoder's features.
    """

    def __init__(
        self,
        clips: Clips,
        settings: MelSettings,
        kind: str,
        speakers: Sequence[str],
        *,
        batch_size: int,
        frames: int,
        speed_range: float = 0.0,
        max_batches: int | None = None,
    ) -> None:
        self.clips = clips
        self._settings = settings
        self._kind = kind
        self._speakers = list(speakers)
        self._ids = np.array([self._speakers.index(u.speaker) for u in clips.utterances])
        self._batch_size = batch_size
        self._samples = frames * settings.hop
        self._speed_range = speed_range
        n_batches = math.ceil(clips.lengths.sum() / (batch_size * self._samples))
        self._n_batches = min(n_batches, max_batches or n_batches)

    def __len__(self) -> int:
        return self._n_batches

    def _room(self, rng: np.random.Generator) -> Tensor:
        """The spectra (B, bins) of a direct sound with a tail of decaying noise; for some excerpts, with none."""
        shape = (self._batch_size, 1)
        seconds = np.arange(round(RT60_S[1] * self._settings.rate)) / self._settings.rate
        tails = rng.standard_normal((self._batch_size, len(seconds))) * 1000 ** (-seconds / rng.uniform(*RT60_S, shape))
        gains = 10 ** (-rng.uniform(*DIRECT_DB, shape) / 20) * (rng.random(shape) < ROOM_SHARE)
        tails *= gains / np.linalg.norm(tails, axis=1, keepdims=True)
        return 1 + torch.fft.rfft(torch.from_numpy(tails).float(), self._samples)

    def _noise(self, spectra: Tensor, rng: np.random.Generator) -> Tensor:
        """Spectra of coloured noise, each at a random level under its one of `spectra` (B, bins)."""
        shape = (self._batch_size, 1)
        noise = torch.view_as_complex(torch.from_numpy(rng.standard_normal((*spectra.shape, 2), np.float32)))
        slopes = torch.from_numpy(rng.uniform(*NOISE_SLOPES, shape)).float()
        noise = noise * torch.exp(-slopes * torch.linspace(1, 80, spectra.shape[1]).log())
        gains = torch.from_numpy(10 ** (-rng.uniform(*SNR_DB, shape) / 20)).float()
        return noise * gains * spectra.norm(dim=1, keepdim=True) / noise.norm(dim=1, keepdim=True)

    def _disguise(self, waves: Tensor, rng: np.random.Generator) -> tuple[Tensor, float]:
        """(B, samples) -> the waves as the encoder hears them, at its rate; and their speed."""
        plain_samples = self._samples * crops.RATE / self._settings.rate
        wanted_speed = math.exp(self._speed_range * rng.uniform(-1, 1))
        samples = round(plain_samples / wanted_speed / FFT_GRAIN) * FFT_GRAIN
        spectra = torch.fft.rfft(waves)
        if self._speed_range:
            spectra = spectra * self._room(rng)
        # A spectrum that is cut or padded gives the same wave in fewer or more samples.
        spectra = F.pad(spectra, (0, samples // 2 + 1 - spectra.shape[1]))
        if self._speed_range:
            spectra = spectra + self._noise(spectra, rng)
        return torch.fft.irfft(spectra, samples), plain_samples / samples

    def _features(self, waves: Tensor, speakers: np.ndarray) -> Tensor:
        """(B, samples) -> the encoder's input (B, bands, frames)."""
        if self._kind != "normalised":
            return torch.stack([encoder_features(wave, self._kind) for wave in waves.numpy()])
        # In use, features are standardised over many seconds. Over one excerpt, that would take out its vowels' colour.
        mels = log_mel(waves, crops.FEATURES[self._kind])  # (B, frames, bands)
        for speaker in np.unique(speakers):
            crops.standardise([mels[row] for row in np.flatnonzero(speakers == speaker)])
        return mels.mT

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> DisguisedBatch:
        """A batch that depends on `rng` alone."""
        settings = self._settings
        waves, f0_hz, members = draw_excerpts(self.clips, self._batch_size, self._samples, rng)
        mels = log_mel(waves, settings)[:, : self._samples // settings.hop]
        heard, speed = self._disguise(waves, rng)
        return DisguisedBatch(
            features=self._features(heard, self._ids[members]),
            positions=unit_positions(mels.shape[1], settings, speed),
            f0_hz=f0_hz[:, settings.n_fft // 2 - settings.padding :: settings.hop],
            speakers=torch.from_numpy(self._ids[members]),
            mels=mels,
        )

    def _some(self, indices: np.ndarray) -> list[Tensor]:
        step = len(indices) // STATISTICS_CLIPS + 1
        return [torch.tensor(self.clips[index][: 30 * self._settings.rate]).float() for index in indices[::step]]

    def statistics(self) -> dict[str, Tensor]:
        """The mean and deviation of each mel band, and each speaker's range of pitch: the decoder's buffers."""
        mels = torch.cat([log_mel(clip[:, 0], self._settings) for clip in self._some(np.arange(len(self.clips)))])
        ranges = []
        for speaker in range(len(self._speakers)):
            indices = np.flatnonzero(self._ids == speaker)
            f0_hz = torch.cat([clip[:: self._settings.hop, 1] for clip in self._some(indices)])
            if not f0_hz.any():
                folder = self.clips.utterances[indices[0]].path.parent
                raise InputError(f"{folder}: no voiced speech in these recordings; leave them out")
            ranges.append(torch.stack(Decoder.pitch_range(f0_hz[f0_hz > 0])))
        centres, spreads = torch.stack(ranges, 1)
        mel_std = mels.std(0).clamp(min=MIN_STD)
        return dict(mel_mean=mels.mean(0), mel_std=mel_std, pitch_centre=centres, pitch_spread=spreads)
