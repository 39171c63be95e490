"""Mixtures for deep clustering: fresh ones from single speakers or ready ones, in rooms and in noise.

Axes: B batch, K speakers, T frames, F bands.
"""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .. import audio
from ..errors import InputError, warn
from ..features import on_device
from .cache import cached, read_sound
from .clips import Clips, hold_out, voice
from .corpus import Corpus, Utterance, read_corpora
from .kws.rooms import impulse_response
from .spectra import Spectra

__all__ = ["MixtureBatch", "Mixtures", "load", "load_noise", "split", "split_noise"]

MIN_CLIP_S = 0.25
HEADROOM = 1.25  # single speakers are cached at this multiple of the rate, so that slowed speech still fills the band
LEVEL_RMS = 0.05
LEVEL_RANGE_DB = 2.5  # each speaker is up to this far from LEVEL_RMS
QUIET_RMS = 0.05  # of its recording's level: a crop that is quieter still is a pause, and is not raised to full level
SNR_RANGE_DB = (0.0, 30.0)  # of all the speech together over the noise

LONE_SHARE = 0.4  # of the mixtures in turns: the first speaker never hands over
HANDOVER_RANGE = (0.25, 0.75)  # where in a crop a turn ends
MAX_OVERLAP = 0.15  # of a crop, on each side of a handover
FADE = 0.01  # of a crop

ROOM_RANGE_M = ((3, 3, 2.5), (10, 8, 4))
RT60_RANGE_S = (0.15, 0.6)
DISTANCE_RANGE_M = (0.5, 2.5)  # along the floor, from a speaker to the microphone

VALID_SHARE = 0.05
MAX_VALID_MIXTURES = 500
MANY_VOICES = 40  # from here on, some can be spared for validation
VALID_NOISE_SHARE = 0.1


def load(corpus: Corpus, rate: int, folder: str | Path | None = None) -> Clips:
    """Cache a corpus in `folder`: clips of one column, or for ready mixtures the mixture and then each source."""
    counts = {len(u.sources) for u in corpus.utterances}
    if len(counts) > 1:
        raise InputError(f"{corpus.root}: holds recordings with {sorted(counts)} sources; give a folder of one kind")

    def single(utterance: Utterance) -> np.ndarray:
        wave = read_sound(utterance, round(rate * HEADROOM), MIN_CLIP_S)
        return wave / wave.std()

    def ready(utterance: Utterance) -> np.ndarray:
        waves = [read_sound(utterance, rate, MIN_CLIP_S)]
        for path in utterance.sources:
            waves.append(audio.read(path, rate, start_s=utterance.start_s, end_s=utterance.end_s)[0])
        lengths = [len(wave) for wave in waves]
        if max(lengths) - min(lengths) > rate // 100:
            raise InputError(f"{utterance.path}: its sources differ from it in length")
        peak = np.abs(waves[0]).max()
        return np.stack([wave[: min(lengths)] for wave in waves], 1) / max(1, peak)

    settings = dict(task="dcnet", rate=rate)
    if counts != {0}:
        return cached(corpus, ready, settings, rate, folder)
    clips = cached(corpus, single, settings, rate * HEADROOM, folder)
    _warn_of_unnamed_speakers(clips)
    return clips


def load_noise(
    paths: Sequence[str | Path], rate: int, folder: str | Path | None = None, *, test: bool = False
) -> Clips:
    """Cache recordings of noise in `folder`, at unit level. With `test`, only their test split if they have one."""
    corpus = read_corpora([Path(path) for path in paths])
    utterances = corpus.test_part() if test else corpus.utterances
    if utterances[0].sources:
        raise InputError(f"{corpus.root}: holds mixtures of speakers; give a folder of noise alone")

    def compute(utterance: Utterance) -> np.ndarray:
        wave = read_sound(utterance, rate, MIN_CLIP_S)
        return (wave - wave.mean()) / wave.std()

    return cached(replace(corpus, utterances=utterances), compute, dict(task="dcnet noise", rate=rate), rate, folder)


def split(clips: Clips, n_speakers: int) -> tuple[Clips, Clips]:
    """(training, validation). Validation has speakers of its own, unless there are too few to spare any."""
    if clips.utterances[0].sources:
        return hold_out(clips, VALID_SHARE, at_most=MAX_VALID_MIXTURES)
    voices = clips.groups(voice).values()
    if len(voices) < n_speakers:
        folder = clips.utterances[0].path.parent
        raise InputError(f"{folder}: {len(voices)} speakers cannot be mixed; give {n_speakers} or more, a folder each")
    has_splits = any(u.split for u in clips.utterances)
    with_spare_recordings = [indices for indices in voices if len(indices) > 1]
    if len(voices) >= MANY_VOICES or has_splits or len(with_spare_recordings) < n_speakers:
        return hold_out(clips, VALID_SHARE, voice, at_least=n_speakers)
    held = {index for indices in voices for index in indices[1::25]}  # 4% of each speaker's recordings
    kept = set(range(len(clips))) - held
    return clips.select(sorted(kept)), clips.select(sorted(held))


def split_noise(noise: Clips) -> tuple[Clips, Clips]:
    """(training, validation): other recordings, or the start and the end of the only one."""
    noise = noise.trainable()
    if len(noise) > 1:
        return hold_out(noise, VALID_NOISE_SHARE)
    held = math.ceil(VALID_NOISE_SHARE * noise.lengths[0])
    kept = int(noise.lengths[0]) - held
    return noise.cut(0, 0, kept), noise.cut(0, kept, held)


def _warn_of_unnamed_speakers(clips: Clips) -> None:
    """Recordings with no speaker's name each count as a speaker, which is wrong if they are all one person's."""
    unnamed = [u for u in clips.utterances if u.anonymous or not u.speaker]
    if len(unnamed) > 1:
        warn(
            f"{unnamed[0].path.parent}: {len(unnamed)} recordings name no speaker, so each is taken for another "
            "person; if they are one person's, that voice is mixed with itself, which cannot be separated. "
            "Give a folder for each speaker"
        )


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
    share `turns` of them the speakers take turns, instead of all talking throughout. A share `reverb` of all mixtures
    is heard in a simulated room, and so are their sources. `noise` is added to the mixture and to no source.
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
        n_batches: int | None = None,
        device: str = "cpu",
        turns: float = 0.0,
        reverb: float = 0.0,
        noise: Clips | None = None,
        snr_range_db: tuple[float, float] = SNR_RANGE_DB,
    ) -> None:
        self.clips = clips
        self.spectra = spectra
        self.n_speakers = n_speakers
        self.batch_size = batch_size
        self.samples = max(int(seconds * spectra.rate) // 512, 1) * 512  # a round length makes the transforms quick
        self.speed_range = speed_range
        self.device = device
        self.turns = turns
        self.reverb = reverb
        self.noise = noise
        self.snr_range_db = snr_range_db
        self.voices = list(clips.groups(voice).values())

        first = clips.utterances[0]
        self.ready = bool(first.sources)
        if self.ready and len(first.sources) != n_speakers:
            raise InputError(
                f"{first.path}: a mixture of {len(first.sources)} speakers, but the model is for {n_speakers}"
            )
        if not self.ready and len(self.voices) < n_speakers:
            raise InputError(
                f"{first.path.parent}: {len(self.voices)} speakers cannot make mixtures of {n_speakers}; "
                "give a folder for each speaker"
            )
        n_crops = clips.lengths.sum() / HEADROOM / self.samples
        n_mixtures = len(clips) if self.ready else n_crops / n_speakers
        self.n_batches = n_batches or math.ceil(n_mixtures / batch_size)

    def __len__(self) -> int:
        return self.n_batches

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> MixtureBatch:
        """Batch `index` of the epoch, which depends on these arguments alone."""
        waves = self.waves(index, rng, epoch)
        each = [self.spectra.stft(wave) for wave in waves]  # (1 + K, frames, bins)
        counts = [spectrum.shape[1] for spectrum in each]
        lengths = None
        if len(set(counts)) > 1:
            lengths = torch.tensor(counts)
            each = [F.pad(spectrum, (0, 0, 0, max(counts) - spectrum.shape[1])) for spectrum in each]
        features = self.spectra.features(torch.stack([spectrum[0] for spectrum in each]), lengths)
        pooled = torch.stack([self.spectra.pool(spectrum) for spectrum in each])  # (B, 1 + K, T, F)
        return MixtureBatch(features, mixture=pooled[:, 0], sources=pooled[:, 1:], lengths=lengths, waves=waves)

    def waves(self, index: int, rng: np.random.Generator, epoch: int = 0) -> list[Tensor]:
        """For each item (1 + K, samples): the mixture, then its sources."""
        items = self._ready_waves(index, rng, epoch) if self.ready else self._fresh_waves(rng)
        if self.reverb:
            items = [self._in_room(waves, rng) if rng.random() < self.reverb else waves for waves in items]
        if self.noise:
            items = [self._in_noise(waves, self.noise, rng) for waves in items]
        return items

    def is_noisy(self) -> bool:
        """Whether the mixtures hold more than their sources: added noise, or that of ready ones such as WHAM!'s."""
        if self.noise or not self.ready:
            return bool(self.noise)
        for index in range(0, len(self.clips), math.ceil(len(self.clips) / 20)):
            waves = self.clips[index].astype(np.float32)  # (samples, 1 + K)
            rest = waves[:, 0] - waves[:, 1:].sum(1)
            if rest.std() > 0.01 * waves[:, 0].std():  # rounding lies further than 40 dB down
                return True
        return False

    def statistics(self, n_mixtures: int = 128) -> tuple[Tensor, Tensor]:
        """Each band's mean and deviation over the features of about `n_mixtures` mixtures."""
        features = []
        for seed in range(math.ceil(n_mixtures / self.batch_size)):
            for waves in self.waves(seed % len(self), np.random.default_rng(seed)):
                features.append(self.spectra.features(self.spectra.stft(waves[0])))
        frames = torch.cat(features)
        return frames.mean(0), frames.std(0).clamp(min=0.1)

    def _ready_waves(self, index: int, rng: np.random.Generator, epoch: int) -> list[Tensor]:
        order = np.random.default_rng(epoch).permutation(len(self.clips))
        items = []
        for member in order[index * self.batch_size : (index + 1) * self.batch_size]:
            whole = self.clips[member]  # (samples, 1 + K)
            start = rng.integers(max(len(whole) - self.samples, 0) + 1)
            crop = whole[start : start + self.samples]
            items.append(on_device(crop.T.copy(), self.device).float())
        return items

    def _fresh_waves(self, rng: np.random.Generator) -> list[Tensor]:
        chosen = [rng.choice(len(self.voices), self.n_speakers, replace=False) for _ in range(self.batch_size)]
        sources = torch.stack([self._crops(voices, rng) for voices in np.transpose(chosen)], 1)  # (B, K, samples)
        for item in sources:
            if self.turns and rng.random() < self.turns:
                item *= on_device(_turn_gates(self.n_speakers, self.samples, rng), self.device)
        mixtures = sources.sum(1, keepdim=True)
        return list(torch.cat([mixtures, sources], 1))

    def _crops(self, voices: np.ndarray, rng: np.random.Generator) -> Tensor:
        """(B, samples): a crop of each voice. They share a speed, so that one transform resamples them all."""
        speed = np.exp(rng.uniform(-1, 1) * self.speed_range)
        needed = round(self.samples * HEADROOM * speed / 128) * 128
        crops = np.zeros((len(voices), needed), np.float16)
        for crop, index in zip(crops, voices, strict=True):
            wave = self.clips[rng.choice(self.voices[index])][:, 0]
            start = rng.integers(max(len(wave) - needed, 0) + 1)  # a long recording is cut anywhere
            at = rng.integers(max(needed - len(wave), 0) + 1)  # a short one lies anywhere in the crop
            crop[at : at + len(wave)] = wave[start : start + needed]
        spectrum = torch.fft.rfft(on_device(crops, self.device).float())
        waves = torch.fft.irfft(spectrum, self.samples)

        levels_db = rng.uniform(-LEVEL_RANGE_DB, LEVEL_RANGE_DB, (len(voices), 1))
        levels = on_device((LEVEL_RMS * 10 ** (levels_db / 20)).astype(np.float32), self.device)
        return waves * (levels / (waves.std(1, keepdim=True) + QUIET_RMS))

    def _in_room(self, waves: Tensor, rng: np.random.Generator) -> Tensor:
        """(1 + K, samples) with each source at its own place in one room, and at the level that it had."""
        dry = waves[1:]
        responses = on_device(_room_responses(self.n_speakers, self.spectra.rate, rng), self.device)  # (K, taps)
        n_fft = 2 ** math.ceil(math.log2(dry.shape[1] + responses.shape[1]))
        wet = torch.fft.irfft(torch.fft.rfft(dry, n_fft) * torch.fft.rfft(responses, n_fft))[:, : dry.shape[1]]
        wet = wet * (dry.std(1, keepdim=True) / wet.std(1, keepdim=True).clamp(min=1e-9))
        rest = waves[0] - dry.sum(0)  # the noise of a ready mixture
        return torch.cat([wet.sum(0, keepdim=True) + rest, wet])

    def _in_noise(self, waves: Tensor, noise: Clips, rng: np.random.Generator) -> Tensor:
        """(1 + K, samples) with a crop of noise added to the mixture. A short recording is repeated."""
        n_samples = waves.shape[1]
        recording = noise[int(rng.integers(len(noise)))][:, 0]
        start = rng.integers(max(len(recording) - n_samples, 0) + 1)
        crop = on_device(np.resize(recording[start : start + n_samples], n_samples), self.device).float()
        level = waves[1:].sum(0).std() * 10 ** (-rng.uniform(*self.snr_range_db) / 20)
        mixture = waves[0] + crop * (level / crop.std().clamp(min=QUIET_RMS))
        return torch.cat([mixture[None], waves[1:]])


def _turn_gates(n_speakers: int, n_samples: int, rng: np.random.Generator) -> np.ndarray:
    """(K, samples), from 0 to 1: the speakers follow one another, with some overlap at each handover."""
    if rng.random() < LONE_SHARE:
        return np.eye(n_speakers, 1, dtype=np.float32).repeat(n_samples, 1)
    handovers = np.sort(rng.uniform(*HANDOVER_RANGE, n_speakers - 1))
    overlap = rng.uniform(0, MAX_OVERLAP)
    starts = np.array([-np.inf, *handovers])[:, None] - overlap
    ends = np.array([*handovers, np.inf])[:, None] + overlap
    time = np.linspace(0, 1, n_samples)
    inside = np.minimum(time - starts, ends - time)  # how far into its turn each sample is
    return (inside / FADE).clip(0, 1).astype(np.float32)


def _room_responses(n_speakers: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """(K, taps): from each speaker, seated or standing, to a microphone on a table in a random room."""
    size_m = rng.uniform(*ROOM_RANGE_M)
    rt60_s = rng.uniform(*RT60_RANGE_S)
    mic_m = rng.uniform((1, 1, 0.7), (size_m[0] - 1, size_m[1] - 1, 1.2))
    responses = []
    for _ in range(n_speakers):
        angle = rng.uniform(0, 2 * np.pi)
        distance_m = rng.uniform(*DISTANCE_RANGE_M)
        offset_m = np.array([distance_m * np.cos(angle), distance_m * np.sin(angle), rng.uniform(0.2, 0.7)])
        mouth_m = (mic_m + offset_m).clip(0.2, size_m - 0.2)
        responses.append(impulse_response(size_m, mouth_m, mic_m[None], rt60_s, rng, rate)[0])
    n_taps = min(len(response) for response in responses)
    return np.stack([response[:n_taps] for response in responses])
