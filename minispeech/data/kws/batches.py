"""Scenes made on the fly: what a talker says, and then what a device hears of it in a noisy room.

`KeywordBatches` trains a spotter and `SentenceBatches` a base. Both write the talker's tracks, and `Scenes.record`
does the rest. Axes: B scenes, T frames, C microphones, F features.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ...errors import InputError
from ...features import MelSettings, log_mel, on_device
from ...models.dfsmn import FILLER, state_classes
from ..augment import (
    at_speed,
    microphone_responses,
    random_crop,
    random_gain,
    random_room,
    room_spectra,
    warp_and_muffle,
)
from ..clips import Clips, voice
from .frontend import FEATURES, RATE, frame_span, stack_mels
from .recordings import HOUR, MARGIN, Sounds, at_unit_level

Range = tuple[float, float]
Stage = dict[str, Range]

# The curriculum: the ranges that a scene's conditions are drawn from. The ratios are of the talker's loudest 128 ms
# over those of the noise (snr), of a second talker (sir), and of what an echo canceller leaves of playback (ser).
STAGES: dict[str, Stage] = {
    "easy": {
        "snr_db": (0, 20), "sir_db": (15, 30), "ser_db": (15, 30), "level_db": (-48, -10),
        "rt60_s": (0.15, 0.4), "distance_m": (0.5, 2), "speed": (0.9, 1.1),
    },
    "normal": {
        "snr_db": (-6, 18), "sir_db": (6, 25), "ser_db": (6, 25), "level_db": (-48, -10),
        "rt60_s": (0.15, 0.8), "distance_m": (0.5, 5), "speed": (0.82, 1.2),
    },
    "hard": {
        "snr_db": (-8, 15), "sir_db": (4, 20), "ser_db": (4, 20), "level_db": (-48, -10),
        "rt60_s": (0.2, 1), "distance_m": (1, 6), "speed": (0.8, 1.25),
    },
}  # fmt: skip
EASY_UNTIL, NORMAL_UNTIL = 0.1, 0.7  # of the run
LIMITS: Stage = {  # beyond them, samples overflow or a room's response fills the memory
    "snr_db": (-200, 1000), "sir_db": (-200, 1000), "ser_db": (-200, 1000), "level_db": (-200, 60),
    "rt60_s": (0.001, 30), "distance_m": (0.001, 1000), "speed": (0.1, 10),
}  # fmt: skip


def curriculum(changes: Iterable[tuple[str, Any]]) -> dict[str, Stage]:
    """STAGES after changes such as ("hard.snr_db", (-10, 5))."""
    stages = {name: stage.copy() for name, stage in STAGES.items()}
    for name, value in changes:
        stage, _, quantity = name.partition(".")
        if stage not in stages or quantity not in LIMITS:
            raise InputError(f"--stage {name}: give one of {list(stages)}, a dot, and one of {list(LIMITS)}")
        lowest, highest = LIMITS[quantity]
        match value:
            case (int() | float() as low, int() | float() as high) if lowest <= low <= high <= highest:
                stages[stage][quantity] = low, high
            case _:
                raise InputError(f"--stage {name}={value}: give LOW,HIGH in that order, from {lowest} to {highest}")
    return stages


def choose(weights: Mapping[str, float], rng: Generator) -> str:
    """One of the keys, with a chance in proportion to its weight."""
    chances = np.array([*weights.values()])
    return rng.choice([*weights], p=chances / chances.sum())


def excerpt(corpora: Sequence[Clips], samples: int, speeds: Range, rng: Generator) -> np.ndarray:
    """At most `samples` of a random clip, at a random speed. A corpus's chance grows with the root of its length."""
    weights = np.sqrt([clips.lengths.sum() for clips in corpora]).cumsum()
    clips = corpora[weights.searchsorted(rng.uniform(0, weights[-1]))]
    speed = rng.uniform(*speeds)
    needed = int(samples * (speed + 0.01)) + 2  # the speed is rounded up, and interpolation looks one ahead
    crop = random_crop(clips[rng.integers(len(clips))], needed, rng)
    return at_speed(crop.ravel(), speed)[:samples]


def fill(track: np.ndarray, corpora: Sequence[Clips], speeds: Range, rng: Generator, below_db: Range = (0, 0)) -> None:
    """Add excerpts to `track`, with short pauses between them, until it is full."""
    gain = 1 / random_gain(below_db, rng)
    while corpora and len(track) > RATE // 10:
        wave = excerpt(corpora, len(track), speeds, rng)
        track[: len(wave)] += gain * wave
        track = track[len(wave) + rng.integers(RATE // 8) :]


def place(sound: np.ndarray, track: np.ndarray, rng: Generator) -> list[np.ndarray]:
    """Write `sound` anywhere on `track`, both (..., samples), if it fits. Gives the parts before it and after it."""
    length = sound.shape[-1]
    spare = track.shape[-1] - length
    if spare < 0:
        return []
    start = rng.integers(spare + 1)
    track[..., start : start + length] = sound
    return [track[..., :start], track[..., start + length :]]


# What the device hears

BACKGROUNDS = {"noise": 0.74, "talker": 0.08, "playback": 0.08, "quiet": 0.1}
RECORDED_NOISE_CHANCE = 0.9  # otherwise the noise is hiss
AS_RECORDED = (1, 1)  # a range of speeds
NO_ROOM_CHANCE = 0.05  # in training
NO_ROOM_CHANCE_FOR_ONE_MIC = 0.35  # such as a phone or a headset
SOURCE_HEIGHT_M = (0.2, 1.3)  # above the microphones
NOISE_DISTANCE_M = (1, 5)
LOUDSPEAKER_M = (0, -0.1)  # the device's own is just below them
TEMPOS = (0.85, 0.92, 1, 1.08, 1.17)


@dataclass(kw_only=True)
class Scenes:
    """What the two batch sources share. Validation scenes are all of the normal stage, and are not perturbed."""

    sounds: Sounds
    n_batches: int
    batch_size: int
    stages: Mapping[str, Stage]
    single_rate: float  # the share of batches with one microphone
    scenes_per_room: int  # a room is slow to simulate
    wider_tempos: Sequence[float]
    n_mics: int = 2
    spacing_m: float = 0.1
    rooms: Sequence[np.ndarray] = ()  # measured responses (mics, taps); with none, rooms are simulated
    augment: float = 0.0  # the chance of each further change to the voice, the word, the tempo and the microphone
    training: bool = True
    device: str = "cpu"  # for the convolutions and the features

    def __len__(self) -> int:
        return self.n_batches

    def stage(self, progress: float) -> Stage:
        if not self.training or EASY_UNTIL <= progress < NORMAL_UNTIL:
            return self.stages["normal"]
        return self.stages["easy" if progress < EASY_UNTIL else "hard"]

    def typical_frames(self) -> Tensor:
        """(frames, F) of a few batches from the middle of the curriculum, for a model to standardise its inputs by."""
        batches = [self.batch(0, 0, 0.5, np.random.default_rng(seed)) for seed in range(4)]
        return torch.cat([batch.features.flatten(0, 2) for batch in batches])

    def record(self, talkers: np.ndarray, stage: Stage, rng: Generator) -> tuple[Tensor, MelSettings]:
        """The talkers' tracks (B, samples) -> features (B, T, C, F), and the settings that made them."""
        n_mics = 1 if rng.random() < self.single_rate else self.n_mics
        settings = FEATURES
        if self.training:  # another hop changes the tempo but not the pitch
            tempo = rng.choice(self.wider_tempos if rng.random() < self.augment else TEMPOS)
            settings = replace(FEATURES, hop=int(FEATURES.hop * tempo))

        groups = np.array_split(talkers, math.ceil(self.batch_size / self.scenes_per_room))
        waves = (self._in_noisy_room(group, stage, n_mics, rng) for group in groups)
        mels = torch.cat([log_mel(wave, settings, center=False) for wave in waves])  # (B, C, mel frames, mels)

        if self.training:
            mels = warp_and_muffle(mels.flatten(1, 2), self.augment, rng).view_as(mels)
            mels += microphone_responses(self.batch_size, n_mics, FEATURES.n_mels, rng, self.device)[:, :, None]
            mels.clamp_(min=math.log(FEATURES.floor))
        return stack_mels(mels), settings

    def _in_noisy_room(self, talkers: np.ndarray, stage: Stage, n_mics: int, rng: Generator) -> Tensor:
        """(scenes, samples) -> (scenes, C, samples). They share a room; each has its own background and level."""
        n_scenes, samples = talkers.shape
        tracks = np.zeros((n_scenes, 2, samples), np.float32)  # the talker's and the background's
        tracks[:, 0] = talkers
        kinds = [self._add_background(background, stage, rng) for _, background in tracks]
        tracks *= random_gain(stage["level_db"], rng, (n_scenes, 1, 1))
        dry = on_device(tracks, self.device)

        no_room = self.training and rng.random() < NO_ROOM_CHANCE
        if no_room or (n_mics == 1 and rng.random() < NO_ROOM_CHANCE_FOR_ONE_MIC):
            return dry.sum(1, keepdim=True).expand(-1, n_mics, -1)

        # The convolution is circular: the reverberation of a scene's end stands for sound before its start.
        from_talker, from_noise, from_loudspeaker = room_spectra(self._room(stage, n_mics, rng), samples, self.device)
        talker, background = torch.fft.rfft(dry).split(1, 1)  # each (scenes, 1, bins)
        heard = talker * from_talker  # (scenes, C, bins)
        for scene, behind, kind in zip(heard, background, kinds, strict=True):
            scene.addcmul_(behind, from_loudspeaker if kind == "playback" else from_noise)
        return torch.fft.irfft(heard)

    def _add_background(self, track: np.ndarray, stage: Stage, rng: Generator) -> str:
        """Write one of BACKGROUNDS, and say which."""
        kind = choose(BACKGROUNDS, rng)
        if kind == "quiet":
            return kind
        if kind == "talker":
            fill(track, self.sounds.speech, AS_RECORDED, rng, below_db=stage["sir_db"])
        elif kind == "playback":
            fill(track, self.sounds.speech, AS_RECORDED, rng)
            track[:] = np.tanh(track) / random_gain(stage["ser_db"], rng)  # a small loudspeaker clips

        if kind != "playback" and self.sounds.noise and rng.random() < RECORDED_NOISE_CHANCE:
            speeds = stage["speed"] if rng.random() < 0.5 else AS_RECORDED
            fill(track, self.sounds.noise, speeds, rng, below_db=stage["snr_db"])
        else:
            track += (rng.random(len(track), np.float32) - 0.5) / random_gain(stage["snr_db"], rng)
        return kind

    def _room(self, stage: Stage, n_mics: int, rng: Generator) -> list[np.ndarray]:
        """Responses (C, taps) from the talker, the noise and the loudspeaker."""
        if self.rooms:
            chosen = rng.integers(len(self.rooms), size=3)
            return [self.rooms[index].take(range(n_mics), 0, mode="wrap") for index in chosen]
        talker_m = rng.uniform(*stage["distance_m"]), rng.uniform(*SOURCE_HEIGHT_M)
        noise_m = rng.uniform(*NOISE_DISTANCE_M), rng.uniform(*SOURCE_HEIGHT_M)
        rt60_s = rng.uniform(*stage["rt60_s"])
        return random_room([talker_m, noise_m, LOUDSPEAKER_M], rt60_s, RATE, rng, n_mics, self.spacing_m)


# Keywords

SCENE = 49152  # samples: about 3 s, and a quick FFT size
SCENE_HOURS = SCENE / HOUR

# What the talker says, and how often. Near misses and spliced speech would make false alarms look commoner than they
# are, so validation has none.
IN_TRAINING = {"keyword": 45, "near miss": 15, "spliced speech": 12, "speech": 25, "nothing": 3}
WITH_FEW_POSITIVES = {"keyword": 40, "near miss": 15, "spliced speech": 7, "speech": 20, "phrase": 15, "nothing": 3}
WITH_NO_OTHER_SPEECH = {"keyword": 60, "near miss": 40}
IN_VALIDATION = {"keyword": 15, "speech": 82, "nothing": 3}
HARD_NEGATIVE_CHANCE = 0.1  # before any of those
SPLICED_KEYWORD_CHANCE = 0.3  # for each keyword or near miss, if positives are few
SPEECH_BESIDE_CHANCE = 0.6  # on each side of a word


class KeywordBatch(NamedTuple):
    features: Tensor  # (B, T, C, F)
    labels: Tensor  # (B, T): classes


@dataclass(kw_only=True)
class KeywordBatches(Scenes):
    """Scenes of 3 s with a keyword, a near miss or other speech, and a class for each frame.

    A scene or a word is (2, samples): its wave, and under that each sample's class. So one slice cuts both.
    """

    n_states: int
    scenes_per_room: int = 16
    wider_tempos: Sequence[float] = (0.6, 0.7, 0.8, 1.17, 1.28, 1.4)  # a word that is said alone may be drawn out

    def batch(self, index: int, epoch: int, progress: float, rng: Generator) -> KeywordBatch:
        """New scenes, as hard as `progress` calls for."""
        stage = self.stage(progress)
        scenes = np.zeros((self.batch_size, 2, SCENE), np.float32)  # silence, and FILLER
        for scene in scenes:
            self._talk(scene, stage["speed"], rng)
        features, settings = self.record(scenes[:, 0], stage, rng)

        hop, span = frame_span(settings)
        centres = span // 2 + hop * np.arange(features.shape[1])  # a frame takes the class of its middle sample
        return KeywordBatch(features, torch.tensor(scenes[:, 1, centres]).long())

    def _talk(self, scene: np.ndarray, speeds: Range, rng: Generator) -> None:
        """Choose what the talker says, and write it."""
        sounds = self.sounds
        weights = WITH_FEW_POSITIVES if sounds.pieces else IN_TRAINING if sounds.speech else WITH_NO_OTHER_SPEECH
        kind = choose(weights if self.training else IN_VALIDATION, rng)
        track, _ = scene
        if sounds.hard_negatives and rng.random() < HARD_NEGATIVE_CHANCE:
            place(excerpt(sounds.hard_negatives, SCENE, speeds, rng), track, rng)
        elif kind in ("keyword", "near miss"):
            self._say(scene, kind, speeds, rng)
        elif kind == "speech":
            fill(track, sounds.speech, speeds, rng)
        elif kind == "spliced speech":  # a syllable or two at a time, in sequences that no corpus has
            cuts = np.linspace(0, SCENE, 10)[1:-1] + rng.uniform(-0.11, 0.11, 8) * RATE
            for piece in np.split(track, cuts.astype(int)):
                fill(piece, sounds.speech, speeds, rng)
        elif kind == "phrase":  # as short as a keyword, and alone, so that neither gives a keyword away
            wave = excerpt(sounds.speech, int(RATE * rng.uniform(0.4, 1.1)), speeds, rng)
            seconds = np.arange(len(wave)) / RATE
            fade = np.minimum(seconds / 0.025, seconds[::-1] / 0.1)  # it begins and dies away as a phrase does
            place(wave * fade.clip(max=1), track, rng)

    def _say(self, scene: np.ndarray, kind: str, speeds: Range, rng: Generator) -> None:
        """Put a keyword or a near miss in the scene if it fits, and perhaps more on each side of it."""
        word, edges = self._word(speeds, rng)
        is_augmented = self.training and rng.random() < self.augment
        if kind == "near miss":
            word = self._near_miss(word, edges, is_augmented, speeds, rng)
        elif is_augmented:
            weaken_onset(word[0], edges, rng)

        alone_chance = 2 / len(self.sounds.positives)  # the more keywords there are to learn, the more share a scene
        for side in place(word, scene, rng):
            if self.training and kind == "keyword" and rng.random() > alone_chance:
                self._say(side, kind, speeds, rng)
            elif rng.random() < SPEECH_BESIDE_CHANCE:
                fill(side[0], self.sounds.speech, speeds, rng, below_db=(-3, 6))

    def _word(self, speeds: Range, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """A random keyword at a random speed, and the samples (states + 1,) at which its states begin and end."""
        keyword = rng.integers(len(self.sounds.positives))
        dry, marks = self._positive(keyword, rng)
        wave = at_speed(dry, max(rng.uniform(*speeds), len(dry) / SCENE))

        edges = np.quantile(marks, np.linspace(0, 1, self.n_states + 1))  # which interpolates between the marks
        edges = (edges * len(wave) / len(dry)).astype(int)
        classes = [FILLER, *state_classes(keyword, self.n_states), FILLER]
        labels = np.repeat(classes, np.diff([0, *edges, len(wave)]))
        return np.array([wave, labels], np.float32), edges

    def _positive(self, keyword: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """A wave of the keyword from any source, with MARGIN on both sides, and its marks as in `Sounds.marks_of`."""
        if self.sounds.pieces and rng.random() < SPLICED_KEYWORD_CHANCE:
            spliced = np.concatenate([rng.choice(matches) for matches in self.sounds.pieces[keyword]])
            return np.pad(at_unit_level(spliced), MARGIN), np.array([MARGIN, MARGIN + len(spliced)])
        clips = self.sounds.positives[keyword]
        index = rng.integers(len(clips))
        marks = self.sounds.marks_of(clips, index)
        start = marks[0] - MARGIN
        return clips[index][start : marks[-1] + MARGIN, 0], marks - start

    def _near_miss(
        self, word: np.ndarray, edges: np.ndarray, is_augmented: bool, speeds: Range, rng: Generator
    ) -> np.ndarray:
        """Make of a word one that must not fire. A state keeps its class only after all those before it."""
        speech = self.sounds.speech
        weights = {"start": 1, "end": 1, "reversed": 1, "swapped": 1}
        weights |= {"start twice": is_augmented, "end twice": is_augmented}
        weights |= {"patched": 2 if speech else 0, "middle": 4 if self.sounds.pieces else 0}
        kind = choose(weights, rng)
        start, *_, last_state, end = edges
        wave, labels = word

        def at(share: float) -> int:
            return int(start + share * (end - start))

        if kind == "patched":  # other speech replaces a part
            share = rng.choice([0, 0.3, 0.6])
            patch = wave[at(share) : at(share + 0.4)]
            patch.fill(0)
            fill(patch, speech, speeds, rng)
            labels[min(at(share), last_state) :] = FILLER
            return word
        if kind == "middle":  # it shares only a middle syllable with the word, as "abuse" does with "computer"
            share = rng.uniform(0.2, 0.4)
            first, last = at(share), at(share + rng.uniform(0.3, 0.4))
            wave[:first] = wave[last:] = labels[:] = 0
            if rng.random() < 0.5:
                fill(wave[start:first], speech, speeds, rng)
            fill(wave[last : last + int(RATE * rng.uniform(0.2, 0.6))], speech, speeds, rng)
            return word

        cut = min(at(rng.uniform(0.35, 0.65)), last_state)
        labels[0 if kind == "reversed" else cut :] = FILLER
        head, tail = word[:, start:cut], word[:, cut:end]
        parts = {
            "start": [word[:, :cut]], "end": [word[:, cut:]], "reversed": [np.fliplr(word)],
            "swapped": [tail, head], "start twice": [head, head], "end twice": [tail, tail],
        }  # fmt: skip
        return np.hstack(parts[kind])


def weaken_onset(wave: np.ndarray, edges: np.ndarray, rng: Generator) -> None:
    """Fade the first syllable in from 20 dB down, as in hurried speech, or cut its start off, as a noise gate does."""
    start, *_, end = edges
    if rng.random() < 0.5:
        length = int((end - start) * rng.uniform(0.1, 0.3))
        wave[:start] *= 0.1
        wave[start : start + length] *= np.geomspace(0.1, 1, length)
    else:
        wave[: start + int((end - start) * rng.uniform(0, 0.12))] = 0


# Sentences, for a base

LONG_SCENE = 2**18  # samples: 16 s, which holds a long sentence
SPEAKER_EXPONENT = 0.7  # a speaker's chance grows with their seconds to this power, so that brief ones count for more


class SentenceBatch(NamedTuple):
    features: Tensor  # (B, T, C, F)
    targets: Tensor  # the classes of all the scenes' symbols, end to end
    target_lengths: Tensor  # (B,)


@dataclass(kw_only=True)
class SentenceBatches(Scenes):
    """Scenes of 16 s, each filled with whole sentences of the one corpus in `sounds.speech`."""

    targets: Mapping[str, list[int]]  # for each transcript, the classes of its symbols
    single_rate: float = 0.75  # a second microphone costs time, and teaches nothing of speech
    scenes_per_room: int = 2
    wider_tempos: Sequence[float] = (0.8, 1, 1.17, 1.28, 1.4)

    def batch(self, index: int, epoch: int, progress: float, rng: Generator) -> SentenceBatch:
        """New scenes, as hard as `progress` calls for."""
        stage = self.stage(progress)
        tracks = np.zeros((self.batch_size, LONG_SCENE), np.float32)
        said = [self._read_aloud(track, stage["speed"], rng) for track in tracks]
        features, _ = self.record(tracks, stage, rng)
        return SentenceBatch(features, torch.tensor(sum(said, [])).long(), torch.tensor([*map(len, said)]))

    @cached_property
    def _weights(self) -> np.ndarray:
        (speech,) = self.sounds.speech
        weights = np.zeros(len(speech))
        for indices in speech.groups(voice).values():
            weights[indices] = speech.lengths[indices].sum() ** SPEAKER_EXPONENT / len(indices)
        return weights

    def _read_aloud(self, track: np.ndarray, speeds: Range, rng: Generator) -> list[int]:
        """Write sentences on the track while any fits, and give their targets."""
        (speech,) = self.sounds.speech
        said: list[int] = []
        while True:
            track = track[rng.integers(RATE // 2) :]  # a pause
            speed = rng.uniform(*speeds)
            weights = self._weights * (speech.lengths <= len(track) * speed)
            if not weights.any():
                return said
            chosen = rng.choice(len(speech), p=weights / weights.sum())
            wave = at_speed(speech[chosen].ravel(), speed)
            track[: len(wave)] = wave
            track = track[len(wave) :]
            said += self.targets[speech.utterances[chosen].text]
