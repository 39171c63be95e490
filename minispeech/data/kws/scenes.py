"""Keyword scenes made on the fly: words and other speech in a room, with noise, a second talker or playback echo."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...features import MelSettings, log_mel, on_device
from ..clips import Clips
from .keywords import MARGIN, RATE, Sounds
from .rooms import random_room

FEATURES = MelSettings(RATE, n_fft=512, window=512, hop=320, n_mels=40, low_hz=60, high_hz=7600)
SPLICE, STRIDE = 3, 2  # a row holds three mel frames, and there are 25 rows a second
SAMPLES = 49152  # a scene: about 3 s, and a quick FFT size
SCENES_PER_ROOM = 16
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
    "easy": Stage((0, 20), (15, 30), (15, 30), (0.15, 0.4), (0.5, 2), (0.9, 1.1)),
    "normal": Stage((-6, 18), (6, 25), (6, 25), (0.15, 0.8), (0.5, 5), (0.82, 1.2)),
    "hard": Stage((-8, 15), (4, 20), (4, 20), (0.2, 1.0), (1, 6), (0.8, 1.25)),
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


@functools.lru_cache(maxsize=128)
def _read_positions(percent: int) -> tuple[Tensor, Tensor]:
    hundredths = torch.arange(SAMPLES, dtype=torch.int32) * percent
    return hundredths // 100, hundredths % 100 / 100


def _at_speed(wave: np.ndarray, speed: float) -> np.ndarray:
    """At most a scene's worth, by linear interpolation, with the speed rounded up to a hundredth."""
    samples, percent = torch.tensor(wave[:, 0]).float(), math.ceil(100 * speed)
    if percent == 100:
        return samples[:SAMPLES].numpy()
    whole, fraction = (values[: (len(wave) - 1) * 100 // percent] for values in _read_positions(percent))
    return samples.index_select(0, whole).lerp_(samples[1:].index_select(0, whole), fraction).numpy()


def _excerpt(groups: Sequence[Clips], samples: int, speed: float, rng: np.random.Generator) -> np.ndarray:
    """At most `samples` from a random clip. A corpus's chance grows with the square root of its length."""
    weights = np.cumsum([float(clips.lengths.sum()) ** 0.5 for clips in groups])
    clips = groups[int(np.searchsorted(weights, rng.uniform(0, weights[-1])))]
    wave, needed = clips[int(rng.integers(len(clips)))], int(samples * (speed + 0.01)) + 2
    return _at_speed(wave[rng.integers(max(len(wave) - needed, 0) + 1) :][:needed], speed)[:samples]


def _gain(ratio_db: Range, rng: np.random.Generator) -> float:
    return 10 ** (-rng.uniform(*ratio_db) / 20)


@dataclass
class Scenes:
    """A batch is features (B, T, C, F) and frame labels (B, T).

    Validation scenes are all of the normal stage, and leave out the cut, reordered and altered keywords, which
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
    device: str = "cpu"  # for the convolutions and the features

    def __len__(self) -> int:
        return self.n_batches

    def _keyword(self, stage: Stage, decoy: bool, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A wave and a label for each sample. A state keeps its label only after those before it."""
        keyword = int(rng.integers(len(self.sounds.keywords)))
        clips = self.sounds.keywords[keyword]
        clip, speed = clips[int(rng.integers(len(clips)))], rng.uniform(*stage.speed)
        wave = _at_speed(clip, max(speed, len(clip) / SAMPLES))
        margin = MARGIN * len(wave) // len(clip)
        labels, word = np.zeros(len(wave), np.int16), len(wave) - 2 * margin
        for state in range(self.n_states):
            labels[margin + word * state // self.n_states : margin + word] = 1 + keyword * self.n_states + state
        if not decoy:
            return wave, labels
        cut = margin + int(word * rng.uniform(0.35, min(0.65, 1 - 1 / self.n_states)))
        kinds = ["start", "end", "swapped", "reversed"] + ["patched"] * 2 * bool(self.sounds.speech)
        kind = kinds[rng.integers(len(kinds))] if self.training else "reversed"
        if kind == "patched":  # two fifths of the word are other speech
            first = margin + int(word * rng.choice([0, 0.3, 0.6]))
            span = slice(first, first + int(0.4 * word))
            wave[span] = labels[first:] = 0
            self._fill(wave[span], self.sounds.speech, stage.speed, 1.0, rng)
            return wave, labels
        if kind == "start":
            return wave[:cut], labels[:cut]
        if kind == "swapped":
            return np.r_[wave[cut:-margin], wave[margin:cut]], np.r_[0 * labels[cut:-margin], labels[margin:cut]]
        wave = wave[cut:] if kind == "end" else wave[::-1]
        return wave, 0 * labels[: len(wave)]

    def _fill(
        self, track: np.ndarray, groups: Sequence[Clips], speed: Range, gain: float, rng: np.random.Generator
    ) -> None:
        at = 0
        while groups and len(track) - at > RATE // 10:
            wave = _excerpt(groups, len(track) - at, rng.uniform(*speed), rng)
            track[at : at + len(wave)] += gain * wave
            at += len(wave) + int(rng.integers(RATE // 8))

    def _say(self, track: np.ndarray, labels: np.ndarray, stage: Stage, decoy: bool, rng: np.random.Generator) -> None:
        """Put a keyword on the track if it fits. The more keywords there are to learn, the more lie beside it."""
        wave, states = self._keyword(stage, decoy, rng)
        if len(wave) > len(track):
            return
        at = int(rng.integers(len(track) - len(wave) + 1))
        track[at : at + len(wave)], labels[at : at + len(wave)] = wave, states
        for side in (slice(at), slice(at + len(wave), None)):
            if self.training and not decoy and rng.random() > 2 / len(self.sounds.keywords):
                self._say(track[side], labels[side], stage, False, rng)
            elif rng.random() < 0.6:
                self._fill(track[side], self.sounds.speech, stage.speed, _gain((-3, 6), rng), rng)

    def _scene(self, tracks: np.ndarray, labels: np.ndarray, stage: Stage, rng: np.random.Generator) -> bool:
        """Write the talker's track and the background's. Say whether the background is playback."""
        # In training, with other speech at hand: 45% keywords, 15% decoys, 12% spliced and 25% plain speech, 3% nobody.
        (talker, background), speech, draw = tracks, self.sounds.speech, rng.random()
        decoy = draw > (0.6 if not speech else 0.45 if self.training else 0.15)
        if not decoy or draw < 0.6 * self.training or not speech:
            self._say(talker, labels, stage, decoy, rng)
        elif self.training and draw < 0.72:  # spliced syllables are sequences that no corpus has
            for piece in np.split(talker, np.arange(1, 9) * 5400 + rng.integers(-1800, 1800, 8)):
                self._fill(piece, speech, stage.speed, 1.0, rng)
        elif draw < 0.97:
            self._fill(talker, speech, stage.speed, 1.0, rng)
        kind = rng.choice(["noise", "talker", "echo", "quiet"], p=[0.74, 0.08, 0.08, 0.1])
        if kind in ("talker", "echo"):
            self._fill(background, speech, (1, 1), 1.0, rng)
            if kind == "echo":  # a small loudspeaker clips
                np.tanh(background, out=background)
            background *= _gain(stage.sir_db if kind == "talker" else stage.ser_db, rng)
        if kind in ("noise", "talker") and self.sounds.noise and rng.random() < 0.9:
            speed = stage.speed if rng.random() < 0.5 else (1, 1)
            self._fill(background, self.sounds.noise, speed, _gain(stage.snr_db, rng), rng)
        elif kind != "quiet":
            background += _gain(stage.snr_db, rng) * (rng.random(SAMPLES, np.float32) - 0.5)
        return bool(kind == "echo")

    def _room(self, stage: Stage, n_mics: int, rng: np.random.Generator) -> Tensor:
        """Spectra (3, mics, bins) of unit mean power, from the talker, the noise and the loudspeaker."""
        if self.measured:
            chosen = (self.measured[index] for index in rng.integers(len(self.measured), size=3))
            responses = [response[np.arange(n_mics) % len(response)] for response in chosen]
        else:
            rt60_s, distance_m = rng.uniform(*stage.rt60_s), rng.uniform(*stage.distance_m)
            responses = random_room(rng, n_mics, self.spacing_m, rt60_s, distance_m)
        padded = np.zeros((3, n_mics, SAMPLES), np.float32)
        for row, h in zip(padded, responses, strict=True):
            row[:, : h.shape[1]] = h[:, :SAMPLES] / np.sqrt(np.square(h).sum(1).mean() + 1e-20)
        return torch.fft.rfft(on_device(padded, self.device))

    def _heard(self, labels: np.ndarray, stage: Stage, n_mics: int, rng: np.random.Generator) -> Tensor:
        """Waves (scenes, mics, samples) in one room. Fills in `labels` (scenes, samples)."""
        tracks = np.zeros((len(labels), 2, SAMPLES), np.float32)
        echoes = [self._scene(*scene, stage, rng) for scene in zip(tracks, labels, strict=True)]
        tracks *= (10 ** (rng.uniform(*stage.level_db, (len(labels), 1, 1)) / 20)).astype(np.float32)
        if (self.training and rng.random() < 0.05) or (n_mics == 1 and rng.random() < 0.35):
            return on_device(tracks.sum(1, keepdims=True), self.device).expand(-1, n_mics, -1)  # close: no room
        room = self._room(stage, n_mics, rng)
        # The convolution is circular: the reverberation of a scene's end stands for sound before its start.
        talker, background = torch.fft.rfft(on_device(tracks, self.device))[:, :, None].unbind(1)
        heard = talker * room[0]
        for scene, sound, is_echo in zip(heard, background, echoes, strict=True):
            scene.addcmul_(sound, room[1 + is_echo])
        return torch.fft.irfft(heard)

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> tuple[Tensor, Tensor]:
        stage = self.stages[stage_at(progress) if self.training else "normal"]
        n_mics = 1 if rng.random() < self.single_rate else self.n_mics
        tempo = rng.choice([0.85, 0.92, 1, 1.08, 1.17]) if self.training else 1
        settings = replace(FEATURES, hop=int(FEATURES.hop * tempo))  # another hop changes tempo but not pitch
        labels = np.zeros((self.batch_size, SAMPLES), np.int16)
        groups = np.array_split(labels, -(-self.batch_size // SCENES_PER_ROOM))
        features = torch.cat([rows(self._heard(group, stage, n_mics, rng), settings) for group in groups])
        if self.training:  # each microphone gets a smooth, random frequency response
            knots = on_device(rng.normal(0, 0.45, (len(features), n_mics, 7)).astype(np.float32), self.device)
            curve = F.interpolate(knots, settings.n_mels, mode="linear", align_corners=True)
            features = (features + curve.repeat(1, 1, SPLICE)[:, None]).clamp(min=np.log(settings.floor))
        hop, span = row_span(settings)
        return features, torch.from_numpy(labels[:, span // 2 :: hop][:, : features.shape[1]].astype(np.int64))
