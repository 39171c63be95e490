"""Keyword scenes made on the fly: what the talker says in each, and a label for each row."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...models.dfsmn import FILLER
from . import words
from .acoustics import WORD_TEMPOS, Acoustics
from .frontend import RATE, row_span
from .keywords import MARGIN, Sounds
from .stages import STAGES as STAGES
from .stages import Stage, stage_at
from .tracks import excerpt, fill, gain_below

SAMPLES = 49152  # a scene: about 3 s, and a quick FFT size
SCENES_PER_ROOM = 16

# What the talker says, and its chance.
IN_TRAINING = {"keyword": 0.45, "near miss": 0.15, "spliced speech": 0.12, "speech": 0.25, "nothing": 0.03}
WITH_FEW_TAKES = IN_TRAINING | {"keyword": 0.4, "spliced speech": 0.07, "speech": 0.2, "phrase": 0.15}
IN_VALIDATION = {"keyword": 0.15, "speech": 0.82, "nothing": 0.03}
WITH_NO_OTHER_SPEECH = {"keyword": 0.6, "near miss": 0.4}
HARD_NEGATIVE_CHANCE = 0.1  # in training, before any of those
MIDDLE_WEIGHT = 4  # among the kinds of near miss, if takes are few
MOSAIC_CHANCE = 0.3  # for each keyword or near miss, if there are mosaics

SPEECH_BESIDE_CHANCE = 0.6  # on each side of a keyword
SPEECH_BESIDE_DB = (-3, 6)  # below the keyword
PHRASE_S = (0.4, 1.1)
SPLICES = 8
SPLICE_SAMPLES = 5400  # a syllable or two
SPLICE_JITTER = 1800


class SceneBatch(NamedTuple):
    features: Tensor  # (B, T, C, F)
    labels: Tensor  # (B, T): classes


@dataclass
class Scenes:
    """A batch source of 3 s scenes: a keyword, a near miss or other speech, heard in a noisy room.

    Validation scenes are all of the normal stage. They leave out near misses and spliced speech, which would make
    false alarms look commoner than they are.
    """

    sounds: Sounds
    n_batches: int
    batch_size: int
    n_states: int
    stages: Mapping[str, Stage]
    single_rate: float  # the share of batches with one microphone
    n_mics: int
    spacing_m: float
    measured: Sequence[np.ndarray] = ()  # impulse responses; with none, rooms are simulated
    training: bool = True
    device: str = "cpu"  # for the convolutions and the features
    augment: float = 0.0  # the chance of each further change to the voice, the word and the microphone

    def __len__(self) -> int:
        return self.n_batches

    @property
    def hours(self) -> float:
        """Of audio, in all the batches."""
        return self.n_batches * self.batch_size * SAMPLES / RATE / 3600

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> SceneBatch:
        """New scenes, as hard as `progress` calls for."""
        stage = self.stages[stage_at(progress) if self.training else "normal"]
        acoustics = Acoustics(
            speech=self.sounds.speech,
            noise=self.sounds.noise,
            single_rate=self.single_rate,
            n_mics=self.n_mics,
            spacing_m=self.spacing_m,
            measured=self.measured,
            scenes_per_room=SCENES_PER_ROOM,
            augment=self.augment,
            training=self.training,
            device=self.device,
            wider_tempos=WORD_TEMPOS,
        )
        labels = np.full((self.batch_size, SAMPLES), FILLER, np.int16)

        def talk(scene: int, track: np.ndarray) -> None:
            self._talk(track, labels[scene], stage, rng)

        features, settings = acoustics.record(talk, self.batch_size, SAMPLES, stage, rng)
        hop, span = row_span(settings)
        centres = span // 2 + hop * np.arange(features.shape[1])  # a row takes the label of its middle sample
        return SceneBatch(features, torch.from_numpy(labels[:, centres].astype(np.int64)))

    def _talk(self, track: np.ndarray, labels: np.ndarray, stage: Stage, rng: np.random.Generator) -> None:
        """Write the talker's track and its labels."""
        kind = self._choose_kind(rng)
        if kind in ("keyword", "near miss"):
            self._say(track, labels, stage, kind, rng)
        elif kind == "hard negative":
            wave = excerpt(self.sounds.hard_negatives, SAMPLES, rng.uniform(*stage.speed), rng)
            first = rng.integers(SAMPLES - len(wave) + 1)
            track[first : first + len(wave)] = wave
        elif kind == "spliced speech":  # sequences of syllables that no corpus has
            cuts = SPLICE_SAMPLES * np.arange(1, SPLICES + 1) + rng.integers(-SPLICE_JITTER, SPLICE_JITTER, SPLICES)
            for piece in np.split(track, cuts):
                fill(piece, self.sounds.speech, stage.speed, rng)
        elif kind == "phrase":  # as short as a keyword, and alone, so that neither gives a keyword away
            wave = excerpt(self.sounds.speech, int(RATE * rng.uniform(*PHRASE_S)), rng.uniform(*stage.speed), rng)
            first = rng.integers(SAMPLES - len(wave) + 1)
            track[first : first + len(wave)] = words.faded(wave)
        elif kind == "speech":
            fill(track, self.sounds.speech, stage.speed, rng)

    def _choose_kind(self, rng: np.random.Generator) -> str:
        if self.sounds.hard_negatives and rng.random() < HARD_NEGATIVE_CHANCE:
            return "hard negative"
        chances = IN_TRAINING if self.training else IN_VALIDATION
        if self.sounds.mosaics:
            chances = WITH_FEW_TAKES
        if not self.sounds.speech:
            chances = WITH_NO_OTHER_SPEECH
        return str(rng.choice(list(chances), p=list(chances.values())))

    def _say(self, track: np.ndarray, labels: np.ndarray, stage: Stage, kind: str, rng: np.random.Generator) -> None:
        """Put a keyword or a near miss on the track if it fits, and perhaps more on each side of it."""
        wave, states = self._word(stage, kind, rng)
        if len(wave) > len(track):
            return
        first = int(rng.integers(len(track) - len(wave) + 1))
        last = first + len(wave)
        track[first:last] = wave
        labels[first:last] = states

        alone_chance = 2 / len(self.sounds.keywords)  # the more keywords there are to learn, the more share a scene
        for side in (slice(first), slice(last, None)):
            if self.training and kind == "keyword" and rng.random() > alone_chance:
                self._say(track[side], labels[side], stage, "keyword", rng)
            elif rng.random() < SPEECH_BESIDE_CHANCE:
                fill(track[side], self.sounds.speech, stage.speed, rng, gain=gain_below(SPEECH_BESIDE_DB, rng))

    def _word(self, stage: Stage, kind: str, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A random keyword or a near miss of it, and a label for each sample."""
        keyword = int(rng.integers(len(self.sounds.keywords)))
        clips = self.sounds.keywords[keyword]
        index = int(rng.integers(len(clips)))
        clip = clips[index]
        timing = self.sounds.timing[keyword][index] if self.sounds.timing else None
        if self.sounds.mosaics and rng.random() < MOSAIC_CHANCE:
            clip, timing = self.sounds.mosaics[keyword].draw(MARGIN, rng)
        take = words.labelled_take(
            clip, keyword, self.n_states, speed=rng.uniform(*stage.speed), limit=SAMPLES, timing=timing
        )
        augmented = self.training and self.augment > 0 and rng.random() < self.augment
        if kind == "keyword":
            if augmented:
                words.weaken_onset(take, rng)
            return take.wave, take.labels

        cut = words.random_cut(take, self.n_states, rng)
        if not self.training:
            return words.near_miss(take, "reversed", cut)
        kinds = ["start", "end", "swapped", "reversed"]
        if self.sounds.speech:
            kinds += ["patched", "patched"]
        if self.sounds.mosaics:
            kinds += ["middle"] * MIDDLE_WEIGHT
        if augmented:
            kinds += ["start twice", "end twice"]
        kind = kinds[rng.integers(len(kinds))]
        if kind == "patched":
            return words.patched(take, self.sounds.speech, stage.speed, rng)
        if kind == "middle":
            return words.middle_only(take, self.sounds.speech, stage.speed, rng)
        return words.near_miss(take, kind, cut)
