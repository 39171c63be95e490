"""Mixtures for deep clustering: fresh ones from single speakers or ready ones, and the spectra that a model hears.

Axes: B batch, K speakers, T frames, F bands.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..features import istft, on_device, power, stft
from . import augment
from .cache import cached, read_sound
from .clips import LONG_S, Clips, hold_out
from .corpus import Corpus, Utterance
from .noise import synthetic_noise

MAGNITUDE_FLOOR = 1e-3  # of normalised features: 60 dB below the mean power
MIN_CLIP_S = 0.25
HEADROOM = 1.25  # single speakers are cached at this multiple of the rate, so that slowed speech still fills the band
LEVELS_DB = (-28.5, -23.5)  # of each speaker
QUIET_RMS = 0.05  # of its recording's level: a crop that is quieter still is a pause, and is not raised to full level
RT60_S = (0.15, 0.6)
PLACES_M = ((0.5, 0.2), (2.5, 0.7))  # a speaker's distance from the microphone and height above it: least and most
LONE_SHARE = 0.45  # of the mixtures with turns, in which only one speaker is heard
LONE_GAIN = 0.6  # so that a lone voice also learns from noise that is louder than itself
FAINT_SHARE = 0.2  # of the others, in which the last speaker is further off
FAINT_DB = (-35, 0)
CLEAN_SHARE = 0.2  # of the training mixtures, which get no noise
SYNTHETIC_SHARE = 0.35  # of their noises
NOISE_SPEEDS = (0.6, 1.6)
MAX_SPEAKER_S = 30  # a speaker is drawn as often as they have audio, up to this much
VALID_SHARE = 0.05
MANY_SPEAKERS = 40  # from here on, some can be spared for validation


@dataclass(frozen=True)
class Spectra:
    """How a model hears a wave: the settings that a checkpoint keeps as "features". The defaults are the paper's.

    With `knee_hz`, neighbouring bins are pooled into bands that share a mask: a band that starts at f Hz holds
    (f / knee_hz)² bins, and at least one. Most of speech's energy and its resolved harmonics lie low, so little is
    lost, and a higher rate costs the model few more bands.
    """

    rate: int = 8000
    n_fft: int = 256
    hop: int = 64
    normalise: bool = False  # make the features independent of level
    knee_hz: float = 0  # 0 leaves each bin a band of its own

    def at_rate(self, rate: int) -> "Spectra":
        """The same, with frames that last as long at another rate."""
        hop = round(self.hop * rate / self.rate)
        return replace(self, rate=rate, hop=hop, n_fft=hop * self.n_fft // self.hop)

    @property
    def band_widths(self) -> tuple[int, ...]:
        """How many bins each band holds, from low to high."""
        widths: tuple[int, ...] = ()
        while n_left := self.n_fft // 2 + 1 - sum(widths):
            hz = sum(widths) * self.rate / self.n_fft
            width = int((hz / self.knee_hz) ** 2) if self.knee_hz else 1
            widths += (min(width or 1, n_left),)
        return widths

    @functools.cache  # noqa: B019
    def bands(self, device: torch.device) -> Tensor:
        """(F, bins), with a 1 where the band holds the bin. Masks times this give each bin its band's value."""
        widths = torch.tensor(self.band_widths)
        return torch.eye(len(widths)).repeat_interleave(widths, 1).to(device)

    def stft(self, wave: Tensor) -> Tensor:
        """(..., samples) -> complex (..., T, bins)."""
        return stft(wave, self.n_fft, self.hop)

    def features(self, spectrum: Tensor) -> Tensor:
        """Complex (T, bins) -> the network's input (T, F): the log of each band's root mean power."""
        bands = self.bands(spectrum.device)
        bin_power = power(spectrum)
        band_power = bin_power @ bands.T / bands.sum(1)
        if not self.normalise:
            return band_power.sqrt().clamp(min=torch.finfo().eps).log()
        relative = band_power / (bin_power.mean() + 1e-20)
        return torch.log(relative.sqrt() + MAGNITUDE_FLOOR)

    def pool(self, spectra: Tensor) -> Tensor:
        """Complex (1 + K, T, bins), a mixture and then its sources if any -> complex (1 + K, T, F).

        The error of one mask over a band depends only on each signal's energy there, and on each source's inner
        product with the mixture. One complex number a band keeps both, so the losses need not know about bands.
        """
        bands = self.bands(spectra.device)
        energy = power(spectra) @ bands.T
        product = (spectra * spectra[0].conj()).real @ bands.T
        along = product * torch.rsqrt(energy[0] + 1e-30)  # the part that is in phase with the mixture
        across = (energy - along.square()).relu().sqrt()
        across[0] = 0  # the mixture's own, which would be only the root of a rounding error
        return torch.complex(along, across)

    def apply_masks(self, masks: Tensor, mixture: Tensor) -> Tensor:
        """Masks (K, T, bins) and a wave (samples,) -> waves (K, samples)."""
        # One more frame with the last mask, so that no sample lies only under the thin edge of a window.
        spectrum = self.stft(F.pad(mixture, (0, self.hop)))
        masks = F.pad(masks, (0, 0, 0, 1), "replicate")
        return istft(spectrum * masks, self.hop, len(mixture))


def load(corpus: Corpus, rate: int, folder: str | Path | None = None) -> Clips:
    """Cache a corpus in `folder`: single speakers, or ready mixtures with their sources in further columns."""
    count, *others = {len(u.sources) for u in corpus.utterances}
    if others:
        raise InputError(f"{corpus.root}: holds recordings with {count} sources and with {others}; give one kind")
    if not count:
        return load_sounds(corpus, round(rate * HEADROOM), folder)

    def compute(utterance: Utterance) -> np.ndarray:
        paths = utterance.path, *utterance.sources
        waves = [read_sound(replace(utterance, path=path), rate, MIN_CLIP_S) for path in paths]
        shortest, *_, longest = sorted(map(len, waves))
        if longest - shortest > rate // 100:
            raise InputError(f"{utterance.path}: its sources differ from it in length")
        columns = np.stack([wave[:shortest] for wave in waves], 1)
        return columns / np.abs(columns).max(initial=1)

    return cached(corpus, compute, {"task": "ready mixtures", "rate": rate}, rate, folder)


def load_sounds(corpus: Corpus, rate: int, folder: str | Path | None = None) -> Clips:
    """Cache recordings of one speaker or of noise, at unit level."""

    def compute(utterance: Utterance) -> np.ndarray:
        if utterance.sources:
            raise InputError(f"{utterance.path}: a mixture of speakers; give a folder of noise alone")
        wave = read_sound(utterance, rate, MIN_CLIP_S)
        return (wave - wave.mean()) / wave.std()

    return cached(corpus, compute, {"task": "sounds to mix", "rate": rate}, rate, folder)


def speakers(clips: Clips, at_least: int) -> list[list[int]]:
    """Each speaker's clips. Those of a corpus that name nobody are one person's, so no voice is mixed with itself."""
    groups = list(clips.groups(lambda u: u.speaker).values())
    if len(groups) < at_least:
        raise InputError(
            f"{clips.first.path.parent}: mixtures need {at_least} speakers, but there are {len(groups)}; "
            "give a folder for each speaker, or a list with a speaker column"
        )
    return groups


def split(clips: Clips, n_speakers: int, given: Clips | None = None) -> tuple[Clips, Clips]:
    """(training, validation). Unless it is `given`, validation has speakers of its own, if any can be spared."""
    if given or clips.first.sources:
        return hold_out(clips, VALID_SHARE, at_most=500, given=given)
    groups = speakers(clips, n_speakers)
    valid = clips.select([index for indices in groups for index in indices[1::25]])  # 4% of each speaker's recordings
    has_splits = any(u.split for u in clips.utterances)
    is_fit = len(valid.groups(lambda u: u.speaker)) >= n_speakers and min(valid.seconds) <= LONG_S
    if has_splits or len(groups) >= MANY_SPEAKERS or not is_fit:
        return hold_out(clips, VALID_SHARE, lambda u: u.speaker, at_least=n_speakers)
    held = set(valid.utterances)
    return clips.where(lambda u: u not in held), valid


def split_noise(noise: Clips, share: float = 0.1) -> tuple[Clips, Clips]:
    """(training, validation): other recordings, or the start and the end of the only one."""
    noise = noise.trainable()
    return hold_out(noise, share) if len(noise) > 1 else noise.cut(0, share)


class MixtureBatch(NamedTuple):
    """Mixtures and their sources. The spectra are complex, and zero past `lengths`."""

    features: Tensor  # (B, T, F)
    mixture: Tensor  # (B, T, F)
    sources: Tensor  # (B, K, T, F)
    lengths: Tensor | None  # (B,) in frames; None if all are T
    waves: list[Tensor]  # each (1 + K, samples): the mixture, then its sources


class Mixtures:
    """A source of `MixtureBatch`es, for the Trainer.

    Fresh mixtures join different speakers within 5 dB of each other, each at a speed of up to e^±`speed_range`. In a
    share `turns` of all mixtures the speakers take turns, or one talks alone, instead of all throughout. A share
    `reverb` is heard in a simulated room, and so are their sources. `noise` is added to the mixture and to no source.
    """

    def __init__(
        self,
        clips: Clips,
        spectra: Spectra,
        n_speakers: int,
        batch_size: int,
        seconds: float,
        speed_range: float = 0.0,
        *,
        n_batches: int | None = None,  # of fresh mixtures; an epoch of ready ones holds each once
        device: str = "cpu",
        turns: float = 0.0,
        reverb: float = 0.0,
        noise: Clips | None = None,
        snr_range_db: tuple[float, float] = (0, 30),  # of all the speech together over the noise
        vary_noise: bool = False,  # change its speed, make some up, and leave some mixtures clean
    ) -> None:
        self.clips = clips
        self.spectra = spectra
        self.n_speakers = n_speakers
        self.batch_size = batch_size
        self.samples = int(seconds * spectra.rate) // 512 * 512 or 512  # a round length makes the transforms quick
        self.speed_range = speed_range
        self.device = device
        self.turns = turns
        self.reverb = reverb
        self.noise = noise
        self.snr_range_db = snr_range_db
        self.vary_noise = vary_noise

        self.n_ready = len(clips.first.sources)
        if not self.n_ready:
            self.speakers = speakers(clips, n_speakers)
            weights = np.array([min(clips.seconds[indices].sum(), MAX_SPEAKER_S) for indices in self.speakers])
            self.chances = weights / weights.sum()
            n_crops = clips.lengths.sum() / HEADROOM / self.samples
            self.n_batches = n_batches or math.ceil(n_crops / n_speakers / batch_size)
        elif self.n_ready == n_speakers:
            self.n_batches = math.ceil(len(clips) / batch_size)
        else:
            raise InputError(
                f"{clips.first.path}: a mixture of {self.n_ready} speakers, but the model is for {n_speakers}"
            )

    def __len__(self) -> int:
        return self.n_batches

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> MixtureBatch:
        """Batch `index` of the epoch, which depends on these arguments alone."""
        waves = [*self.waves(index, rng, epoch)]
        spectra = [*map(self.spectra.stft, waves)]  # each (1 + K, T, bins)
        features = [self.spectra.features(item[0]) for item in spectra]
        pooled = [self.spectra.pool(item).transpose(0, 1) for item in spectra]
        padded = pad_sequence(pooled).permute(1, 2, 0, 3).contiguous()  # (B, 1 + K, T, F)
        counts = [*map(len, features)]
        lengths = torch.tensor(counts) if np.ptp(counts) else None
        return MixtureBatch(pad_sequence(features, batch_first=True), padded[:, 0], padded[:, 1:], lengths, waves)

    def waves(self, index: int, rng: np.random.Generator, epoch: int = 0) -> Iterator[Tensor]:
        """For each item (1 + K, samples): the mixture, then its sources."""
        for sources, noise in self._ready(index, epoch, rng) if self.n_ready else self._fresh(rng):
            if self.reverb and rng.random() < self.reverb:
                sources = self._in_room(sources, rng)
            if self.noise:  # its level is set before any speaker is silenced
                noise = noise + self._noise_under(sources.sum(0), self.noise, rng)
            if self.turns and rng.random() < self.turns:
                sources = sources * on_device(self._gates(sources.shape[1], rng), self.device)
            yield torch.vstack([sources.sum(0) + noise, sources])

    def survey(self, n_mixtures: int = 128) -> tuple[Tensor, Tensor, bool]:
        """Each band's mean and deviation, and whether the mixtures hold noise: added, or their own as in WHAM!."""
        rng = np.random.default_rng(0)
        epochs = range(n_mixtures // self.batch_size + 1)
        waves = torch.hstack([item for epoch in epochs for item in self.waves(0, rng, epoch)])
        mixture, *sources = waves
        std, mean = torch.std_mean(self.spectra.features(self.spectra.stft(mixture)), 0)
        noise = mixture - sum(sources)
        return mean, std.clamp(min=0.1), bool(noise.std() > 0.003 * mixture.std())  # rounding lies over 50 dB down

    def _ready(self, index: int, epoch: int, rng: np.random.Generator) -> Iterator[tuple[Tensor, Tensor]]:
        """For each item, its sources (K, samples) and what else its mixture holds (samples,)."""
        order = np.random.default_rng(epoch).permutation(len(self.clips))
        for member in order[index * self.batch_size :][: self.batch_size]:
            crop = augment.random_crop(self.clips[member], self.samples, rng)  # (samples, 1 + K)
            waves = on_device(crop.T.astype(np.float32, "C"), self.device)
            sources = waves[1:]
            yield sources, waves[0] - sources.sum(0)

    def _fresh(self, rng: np.random.Generator) -> list[tuple[Tensor, float]]:
        """The same for single speakers, whose mixtures hold nothing else."""
        everyone = len(self.speakers)
        chosen = [rng.choice(everyone, self.n_speakers, replace=False, p=self.chances) for _ in range(self.batch_size)]
        crops = [self._crops(column, rng) for column in np.transpose(chosen)]
        return [(sources, 0.0) for sources in torch.stack(crops, 1)]

    def _crops(self, chosen: np.ndarray, rng: np.random.Generator) -> Tensor:
        """(B, samples): a crop of each chosen speaker. They share a speed, so that one transform resamples them all."""
        speed = np.exp(rng.uniform(-self.speed_range, self.speed_range))
        needed = round(self.samples * HEADROOM * speed / 128) * 128
        crops = np.zeros((self.batch_size, needed, 1), np.float16)
        for crop, index in zip(crops, chosen, strict=True):
            # So that the model learns to know a voice again in another sentence.
            is_spliced = rng.random() < self.turns
            for part in np.split(crop, rng.integers(1, needed, int(is_spliced))):
                piece = augment.random_crop(self.clips[rng.choice(self.speakers[index])], len(part), rng)
                augment.random_crop(part, len(piece), rng)[:] = piece  # a short recording lies anywhere in the crop
        waves = augment.stretch(on_device(crops[..., 0], self.device).float(), self.samples)
        levels = on_device(augment.random_gain(LEVELS_DB, rng, (self.batch_size, 1)), self.device)
        return waves * (levels / (waves.std(1, keepdim=True) + QUIET_RMS))

    def _gates(self, n_samples: int, rng: np.random.Generator) -> np.ndarray:
        """Gains (K, samples) that leave a lone voice, or speakers who take turns."""
        gates = turn_gates(self.n_speakers, n_samples, rng)
        if rng.random() < LONE_SHARE:
            return np.eye(self.n_speakers, 1, dtype=np.float32) * gates.max(0) * LONE_GAIN
        if rng.random() < FAINT_SHARE:
            gates[-1] *= augment.random_gain(FAINT_DB, rng)
        return gates

    def _in_room(self, dry: Tensor, rng: np.random.Generator) -> Tensor:
        """Sources (K, samples), each at its own place in one room, and at the level that it had."""
        n_sources, n_samples = dry.shape
        places_m = rng.uniform(*PLACES_M, (n_sources, 2))
        responses = augment.random_room([*places_m], rng.uniform(*RT60_S), self.spectra.rate, rng)
        n_fft = 2 ** (n_samples + self.spectra.rate).bit_length()  # a second more, so that no echo wraps round
        room = augment.room_spectra(responses, n_fft, self.device)[:, 0]
        wet = torch.fft.irfft(torch.fft.rfft(dry, n_fft) * room)[:, :n_samples]
        return F.normalize(wet) * dry.norm(dim=1, keepdim=True)

    def _noise_under(self, speech: Tensor, noise: Clips, rng: np.random.Generator) -> Tensor:
        """Noise as long as the speech. A short recording is repeated."""
        needed = len(speech) * (2 if self.vary_noise else 1)  # enough to play faster
        crop = augment.random_crop(noise[rng.choice(len(noise))], needed, rng)[:, 0]
        if self.vary_noise:
            if rng.random() < CLEAN_SHARE:
                return torch.zeros_like(speech)
            if rng.random() < SYNTHETIC_SHARE:
                crop = synthetic_noise(len(speech), self.spectra.rate, rng)
            else:
                crop = augment.at_speed(crop, rng.uniform(*NOISE_SPEEDS))
        wave = on_device(np.resize(crop, speech.shape), self.device).float()
        return augment.at_snr(wave, speech, self.snr_range_db, rng, QUIET_RMS)


def turn_gates(
    n_speakers: int,
    n_samples: int,
    rng: np.random.Generator,
    max_returns: int = 1,  # turns beyond one for each speaker
    pause_share: float = 0.1,  # of the turns, in which nobody talks
    overlap_range: tuple[float, float] = (-0.03, 0.1),  # of the crop, on each side of a handover; below 0 is a gap
    fade: float = 0.01,  # of the crop
) -> np.ndarray:
    """Gains (K, samples) from 0 to 1: the speakers follow one another in a round, with some overlap at handovers."""
    lengths = rng.uniform(1, 2, rng.integers(n_speakers, n_speakers + max_returns + 1))
    handovers = lengths.cumsum()[:-1] / lengths.sum()
    overlap = rng.uniform(*overlap_range)
    time = np.linspace(0, 1, n_samples, dtype=np.float32)
    gates = np.zeros((n_speakers, n_samples), np.float32)
    for turn, (start, end) in enumerate(itertools.pairwise([-1, *handovers.tolist(), 2])):
        inside = np.minimum(time - start, end - time)  # how far into the turn each sample is
        if rng.random() > pause_share:
            gates[turn % n_speakers] += np.clip((inside + overlap) / fade, 0, 1)
    return gates.clip(max=1)
