"""Keyword scenes made on the fly: words and other speech in a room, with noise, a second talker or playback echo."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..features import MelSettings, log_mel
from .cache import Clips
from .keywords import MARGIN, RATE, Sounds
from .rooms import random_room

FEATURES = MelSettings(RATE, n_fft=512, window=512, hop=320, n_mels=40, low_hz=60, high_hz=7600)
SPLICE, STRIDE = 3, 2  # a row holds three mel frames, and there are 25 rows a second
SAMPLES = 49152  # a scene: about 3 s, and a quick FFT size
SCENES_PER_ROOM = 8
Range = tuple[float, float]


@dataclass(frozen=True)
class Stage:
    snr_db: Range  # speech over noise, each by its loudest 128 ms
    sir_db: Range  # over a second talker
    ser_db: Range  # over what echo cancellation leaves of the device's playback
    rt60_s: Range
    distance_m: Range
    speed: Range
    level_db: Range = (-48, -10)


STAGES = {
    "easy": Stage((10, 30), (15, 30), (15, 30), (0.15, 0.4), (0.5, 2), (0.9, 1.1)),
    "normal": Stage((0, 25), (6, 25), (6, 25), (0.15, 0.8), (0.5, 5), (0.82, 1.2)),
    "hard": Stage((-4, 20), (4, 20), (4, 20), (0.2, 1.0), (1, 6), (0.8, 1.25)),
}


def stage_at(progress: float) -> str:
    """A tenth of the budget is easy, six tenths are normal, and the rest is hard."""
    return "easy" if progress < 0.1 else "normal" if progress < 0.7 else "hard"


def rows(wave: Tensor, settings: MelSettings) -> Tensor:
    """(..., channels, samples) -> the model's input (..., rows, channels, 3 × mels)."""
    return log_mel(wave, settings, center=False).unfold(-2, SPLICE, STRIDE).mT.flatten(-2).transpose(-3, -2)


def row_span(settings: MelSettings) -> tuple[int, int]:
    """Samples from one row to the next, and samples under a row."""
    return STRIDE * settings.hop, (SPLICE - 1) * settings.hop + settings.n_fft


@functools.lru_cache(maxsize=64)
def _read_positions(percent: int) -> tuple[np.ndarray, np.ndarray]:
    whole, hundredths = np.divmod(np.arange(SAMPLES) * percent, 100)
    return whole, hundredths.astype(np.float32) / 100


def _at_speed(wave: np.ndarray, speed: float) -> np.ndarray:
    """At most a scene's worth, by linear interpolation, with the speed rounded up to a hundredth."""
    samples, percent = torch.tensor(wave[:, 0]).float().numpy(), math.ceil(100 * speed)
    if percent == 100:
        return samples[:SAMPLES]
    whole, fraction = (values[: (len(wave) - 1) * 100 // percent] for values in _read_positions(percent))
    return samples.take(whole) + fraction * np.diff(samples).take(whole)


def _excerpt(groups: Sequence[Clips], samples: int, speed: float, rng: np.random.Generator) -> np.ndarray:
    """At most `samples` from a random clip. A corpus's chance grows with the square root of its length."""
    weights = np.cumsum([float(clips.lengths.sum()) ** 0.5 for clips in groups])
    clips = groups[int(np.searchsorted(weights, rng.uniform(0, weights[-1])))]
    wave, needed = clips[int(rng.integers(len(clips)))], int(samples * (speed + 0.01)) + 2
    return _at_speed(wave[rng.integers(max(len(wave) - needed, 0) + 1) :][:needed], speed)[:samples]


@dataclass
class Scenes:
    """A batch is features (B, T, C, F), frame labels (B, T), and each scene's keyword (B,), -1 for none.

    Validation scenes are all of the normal stage, and leave out the cut and reordered keywords, which
    would make false alarms look commoner than they are.
    """

    sounds: Sounds
    n_batches: int
    batch_size: int
    n_states: int
    stages: Mapping[str, Stage]
    single_rate: float
    n_mics: int
    spacing_m: float
    measured: Sequence[np.ndarray] = ()
    training: bool = True

    def __len__(self) -> int:
        return self.n_batches

    def _keyword(self, stage: Stage, decoy: bool, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray, int]:
        """A wave, a label for each sample, and the keyword. A state keeps its label only after those before it."""
        keyword = int(rng.integers(len(self.sounds.keywords)))
        clips = self.sounds.keywords[keyword]
        clip, speed = clips[int(rng.integers(len(clips)))], rng.uniform(*stage.speed)
        wave = _at_speed(clip, max(speed, len(clip) / SAMPLES))
        margin = MARGIN * len(wave) // len(clip)
        labels, word = np.zeros(len(wave), np.int16), len(wave) - 2 * margin
        for state in range(self.n_states):
            labels[margin + word * state // self.n_states : margin + word] = 1 + keyword * self.n_states + state
        if not decoy:
            return wave, labels, keyword
        cut = margin + int(word * rng.uniform(0.35, min(0.65, 1 - 1 / self.n_states)))
        kind = rng.integers(4) if self.training else 3
        if kind == 0:
            return wave[:cut], labels[:cut], -1
        if kind == 2:  # the second part, then the first
            return np.r_[wave[cut:-margin], wave[margin:cut]], np.r_[0 * labels[cut:-margin], labels[margin:cut]], -1
        wave = wave[cut:] if kind == 1 else wave[::-1]
        return wave, 0 * labels[: len(wave)], -1

    def _fill(
        self, track: np.ndarray, groups: Sequence[Clips], speed: Range, gain: float, rng: np.random.Generator
    ) -> None:
        at = 0
        while groups and len(track) - at > RATE // 10:
            wave = _excerpt(groups, len(track) - at, rng.uniform(*speed), rng)
            track[at : at + len(wave)] += gain * wave
            at += len(wave) + int(rng.integers(RATE // 8))

    def _scene(
        self, tracks: np.ndarray, labels: np.ndarray, stage: Stage, rng: np.random.Generator
    ) -> tuple[int, bool]:
        """Write the talker's track and the background's. Give the keyword, and whether the background is playback."""
        (talker, background), speech, draw, keyword = tracks, self.sounds.speech, rng.random(), -1

        def gain(ratio_db: Range) -> float:
            return 10 ** (-rng.uniform(*ratio_db) / 20)

        decoy = draw > (0.6 if not speech else 0.3 if self.training else 0.15)
        if not decoy or draw < 0.4 * self.training or not speech:
            wave, states, keyword = self._keyword(stage, decoy, rng)
            at = int(rng.integers(SAMPLES - len(wave) + 1))
            talker[at : at + len(wave)], labels[at : at + len(wave)] = wave, states
            for side in (talker[:at], talker[at + len(wave) :]):
                if rng.random() < 0.6:
                    self._fill(side, speech, stage.speed, gain((-3, 6)), rng)
        elif draw < 0.95:
            self._fill(talker, speech, stage.speed, 1.0, rng)
        kind = rng.choice(["noise", "talker", "echo", "quiet"], p=[0.74, 0.08, 0.08, 0.1])
        if kind in ("talker", "echo"):
            self._fill(background, speech, (1, 1), 1.0, rng)
            if kind == "echo":  # a small loudspeaker clips
                np.tanh(background, out=background)
            background *= gain(stage.sir_db if kind == "talker" else stage.ser_db)
        if kind in ("noise", "talker") and self.sounds.noise and rng.random() < 0.9:
            self._fill(
                background, self.sounds.noise, stage.speed if rng.random() < 0.5 else (1, 1), gain(stage.snr_db), rng
            )
        elif kind != "quiet":
            background += gain(stage.snr_db) * (rng.random(SAMPLES, np.float32) - 0.5)
        return keyword, kind == "echo"

    def _room(self, stage: Stage, n_mics: int, rng: np.random.Generator) -> Tensor:
        """Spectra (3, mics, bins) of unit mean power, from the talker, the noise and the loudspeaker."""
        if (self.training and rng.random() < 0.05) or (n_mics == 1 and rng.random() < 0.35):
            return torch.ones(3, n_mics, 1)  # a close microphone hears no room
        if self.measured:
            chosen = (self.measured[index] for index in rng.integers(len(self.measured), size=3))
            responses = [response[np.arange(n_mics) % len(response)] for response in chosen]
        else:
            rt60_s, distance_m = rng.uniform(*stage.rt60_s), rng.uniform(*stage.distance_m)
            responses = random_room(rng, n_mics, self.spacing_m, rt60_s, distance_m)
        scaled = (torch.from_numpy(h / np.sqrt(np.square(h).sum(1).mean() + 1e-20)) for h in responses)
        return torch.stack([torch.fft.rfft(response, SAMPLES) for response in scaled])

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> tuple[Tensor, Tensor, Tensor]:
        stage = self.stages[stage_at(progress) if self.training else "normal"]
        n_mics = 1 if rng.random() < self.single_rate else self.n_mics
        tempo = rng.choice([0.85, 0.92, 1, 1.08, 1.17]) if self.training else 1
        settings = replace(FEATURES, hop=int(FEATURES.hop * tempo))  # another hop changes tempo but not pitch
        features, labels, keywords = [], np.zeros((self.batch_size, SAMPLES), np.int16), list[int]()
        for group in np.array_split(labels, -(-self.batch_size // SCENES_PER_ROOM)):
            tracks = np.zeros((len(group), 2, SAMPLES), np.float32)
            room = self._room(stage, n_mics, rng)
            found, echoes = torch.tensor([self._scene(tracks[n], group[n], stage, rng) for n in range(len(group))]).T
            # The convolution is circular: the reverberation of a scene's end stands for sound before its start.
            talker, background = torch.fft.rfft(torch.from_numpy(tracks))[:, :, None].unbind(1)
            heard = torch.fft.irfft(torch.addcmul(talker * room[0], background, room[1 + echoes]))
            level = 10 ** (rng.uniform(*stage.level_db, (len(group), 1, 1)) / 20)
            features.append(rows(heard * torch.from_numpy(level).float(), settings))
            keywords += found.tolist()
        batch = torch.cat(features)
        if self.training:  # each microphone gets a smooth, random frequency response
            knots = torch.from_numpy(rng.normal(0, 0.45, (len(batch), n_mics, 7))).float()
            curve = F.interpolate(knots, settings.n_mels, mode="linear", align_corners=True)
            batch = (batch + curve.repeat(1, 1, SPLICE)[:, None]).clamp(min=np.log(settings.floor))
        hop, span = row_span(settings)
        centres = labels[:, span // 2 :: hop][:, : batch.shape[1]]
        return batch, torch.from_numpy(centres.astype(np.int64)), torch.tensor(keywords)
