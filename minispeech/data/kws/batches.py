"""Scenes made on the fly: what a talker says, and then what a device hears of it in a noisy room.

`KeywordBatches` trains a spotter and `SentenceBatches` a base. Both write the talker's tracks, and `Scenes.record`
does the rest. Axes: B scenes, T frames, C microphones, F features.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor

from ...errors import InputError
from ...features import log_mel, on_device
from ...models.dfsmn import FILLER, UNLABELLED, state_classes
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
from ..corpus import Utterance
from ..noise import synthetic_noise
from .frontend import FEATURES, RATE, frame_span, stack_mels
from .recordings import HOUR, MARGIN, Sounds, at_unit_level

Choice = TypeVar("Choice")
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
# Thresholds come from validation. In louder noise its highest scores are chance, and not words that sound alike.
STAGES["valid"] = STAGES["normal"] | {"snr_db": (3, 30)}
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


def choose(weights: Mapping[Choice, float], rng: Generator) -> Choice:
    """One of the keys, with a chance in proportion to its weight."""
    bounds = list(itertools.accumulate(weights.values()))
    return list(weights)[bisect.bisect(bounds, rng.random() * bounds[-1])]


def excerpt(corpora: Sequence[Clips], samples: int, speeds: Range, rng: Generator) -> np.ndarray:
    """At most `samples` of a random clip, at a random speed. A corpus's chance grows with the root of its length."""
    clips = choose({clips: clips.lengths.sum() ** 0.5 for clips in corpora}, rng)
    speed = rng.uniform(*speeds)
    crop = random_crop(clips[rng.integers(len(clips))], math.ceil(samples * speed), rng)
    return at_speed(crop.ravel(), speed)[:samples]


def fill(track: np.ndarray, corpora: Sequence[Clips], speeds: Range, rng: Generator, gain: Any = 1) -> None:
    """Add excerpts to `track`, with short pauses between them, until it is full."""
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
RECORDED_NOISE_CHANCE = 0.85  # otherwise the noise is made up
MADE_UP_NOISES = 100  # each is kept, since making them would take a quarter of the time
CLIPPED_CHANCE = 0.04  # in training: the talker is so loud that the microphone clips
CLIPPED_DB = (-6, 14)
AS_RECORDED = (1, 1)  # a range of speeds
NO_ROOM_CHANCE = 0.05  # in training
NO_ROOM_CHANCE_FOR_ONE_MIC = 0.35  # such as a phone or a headset
SOURCE_HEIGHT_M = (0.2, 1.3)  # above the microphones
NOISE_DISTANCE_M = (1, 5)
LOUDSPEAKER_M = (0, -0.1)  # the device's own is just below them
TEMPOS = (0.85, 0.92, 1, 1.08, 1.17)


@cache
def made_up_noise(seed: int, samples: int) -> np.ndarray:
    return at_unit_level(synthetic_noise(samples, RATE, np.random.default_rng(seed)))


@dataclass(kw_only=True)
class Scenes:
    """What the two batch sources share. Validation has a stage of its own, and no `augment`, tempo or microphones."""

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
        name = "easy" if progress < EASY_UNTIL else "normal" if progress < NORMAL_UNTIL else "hard"
        return self.stages[name if self.training else "valid"]

    def batch(self, index: int, epoch: int, progress: float, rng: Generator) -> Any:
        raise NotImplementedError

    def typical_frames(self) -> Tensor:
        """(frames, F) of a few batches from the middle of the curriculum, for a model to standardise its inputs by."""
        batches = [self.batch(0, 0, 0.5, np.random.default_rng(seed)) for seed in range(4)]
        return torch.cat([batch.features.flatten(0, 2) for batch in batches])

    def record(self, talkers: np.ndarray, stage: Stage, rng: Generator) -> tuple[Tensor, np.ndarray]:
        """The talkers' tracks (B, samples) -> features (B, T, C, F), and the sample in the middle of each frame."""
        n_mics = 1 if rng.random() < self.single_rate else self.n_mics
        settings = FEATURES
        if self.training:  # another hop changes the tempo but not the pitch
            tempo = rng.choice(self.wider_tempos if rng.random() < self.augment else TEMPOS)
            settings = replace(FEATURES, hop=int(FEATURES.hop * tempo))

        heard = []
        for group in np.array_split(talkers, math.ceil(self.batch_size / self.scenes_per_room)):
            room = self._room(stage, n_mics, rng)
            waves = self._mix(group, room, stage, rng)
            heard.append(log_mel(waves, settings, center=False).expand(-1, n_mics, -1, -1))
        mels = torch.cat(heard)  # (B, C, mel frames, mels)

        if self.training:
            mels = warp_and_muffle(mels.flatten(1, 2), self.augment, rng).view_as(mels)
            mels += microphone_responses(self.batch_size, n_mics, FEATURES.n_mels, rng, self.device)[:, :, None]
            mels.clamp_(min=math.log(FEATURES.floor))
        features = stack_mels(mels)
        hop, span = frame_span(settings)
        return features, span // 2 + hop * np.arange(features.shape[1])

    def _room(self, stage: Stage, n_mics: int, rng: Generator) -> list[np.ndarray]:
        """Responses (C, taps) from the talker, the noise and the device's loudspeaker; or none, for no room."""
        if rng.random() < self.training * NO_ROOM_CHANCE or (n_mics == 1 and rng.random() < NO_ROOM_CHANCE_FOR_ONE_MIC):
            return []
        if self.rooms:
            chosen = rng.integers(len(self.rooms), size=3)
            return [self.rooms[index].take(range(n_mics), 0, mode="wrap") for index in chosen]
        talker_m = rng.uniform(*stage["distance_m"]), rng.uniform(*SOURCE_HEIGHT_M)
        noise_m = rng.uniform(*NOISE_DISTANCE_M), rng.uniform(*SOURCE_HEIGHT_M)
        rt60_s = rng.uniform(*stage["rt60_s"])
        return random_room([talker_m, noise_m, LOUDSPEAKER_M], rt60_s, RATE, rng, n_mics, self.spacing_m)

    def _mix(self, talkers: np.ndarray, room: list[np.ndarray], stage: Stage, rng: Generator) -> Tensor:
        """(scenes, samples) -> (scenes, C, samples), each with its own background and level. With no room, C is 1."""
        n_scenes, samples = talkers.shape
        backgrounds = np.zeros(talkers.shape, np.float32)
        kinds = [self._add_background(background, stage, rng) for background in backgrounds]
        is_clipped = rng.random((n_scenes, 1)) < self.training * CLIPPED_CHANCE
        gains = np.where(is_clipped, random_gain(CLIPPED_DB, rng), random_gain(stage["level_db"], rng, (n_scenes, 1)))
        talker, background, gain = (on_device(array, self.device)[:, None] for array in (talkers, backgrounds, gains))
        if not room:
            return background.add_(talker).mul_(gain).clamp_(-1, 1)

        # The convolution is circular: the reverberation of a scene's end stands for sound before its start.
        from_talker, from_noise, from_loudspeaker = room_spectra(room, samples, self.device)  # each (C, bins)
        heard = torch.fft.rfft(talker) * from_talker  # (scenes, C, bins)
        for scene, behind, kind in zip(heard, torch.fft.rfft(background), kinds, strict=True):
            scene.addcmul_(behind, from_loudspeaker if kind == "playback" else from_noise)
        return torch.fft.irfft(heard).mul_(gain).clamp_(-1, 1)

    def _add_background(self, track: np.ndarray, stage: Stage, rng: Generator) -> str:
        """Write one of BACKGROUNDS, and say which."""
        kind = choose(BACKGROUNDS, rng)
        if kind == "quiet":
            return kind
        if kind == "talker":
            fill(track, self.sounds.speech, AS_RECORDED, rng, gain=1 / random_gain(stage["sir_db"], rng))
        elif kind == "playback":
            fill(track, self.sounds.speech, AS_RECORDED, rng)
            track[:] = np.tanh(track) / random_gain(stage["ser_db"], rng)  # a small loudspeaker clips

        gain = 1 / random_gain(stage["snr_db"], rng)
        if kind != "playback" and self.sounds.noise and rng.random() < RECORDED_NOISE_CHANCE:
            speeds = stage["speed"] if rng.random() < 0.5 else AS_RECORDED
            fill(track, self.sounds.noise, speeds, rng, gain)
        else:
            track += gain * made_up_noise(rng.integers(MADE_UP_NOISES), len(track))
        return kind


# Keywords

SCENE = 49152  # samples: about 3 s, and a quick FFT size
SCENE_HOURS = SCENE / HOUR
# A scene counts as a negative unless some frame has a keyword's last state. So that state outlasts the longest hop,
# and no word lies after the last frame.
LAST_STATE_SAMPLES = 1000
UNFRAMED = 1600

# What the talker says, and how often. Near misses and spliced speech would make false alarms look commoner than they
# are, so validation has none.
IN_TRAINING = {"keyword": 40, "near miss": 15, "spliced speech": 7, "speech": 20, "phrase": 15, "nothing": 3}
WITH_NO_OTHER_SPEECH = {"keyword": 60, "near miss": 40}
IN_VALIDATION = {"keyword": 15, "speech": 82, "nothing": 3}
HARD_NEGATIVE_CHANCE = 0.1  # before any of those
RECORDED_CHANCES = {True: 0.35, False: 0.85}  # that a keyword is not synthetic; by whether positives are few
SPOKEN_MISS_CHANCE = 0.5  # for a near miss; the others are cut from a keyword
CUT_MISSES = {"start": 1, "end": 1, "reversed": 1, "swapped": 1}
CUT_MISSES_WITH_SPEECH = {"patched": 2, "middle": 4}
STRESS_DB = (-20, 3)  # at each edge of a state: people stress other syllables than the voices do, and swallow some
RUN_ON_CHANCE = 0.25  # on each side of a word: it loses its pause
SPEECH_BESIDE_CHANCE = 0.6  # on each side of a word
SPEECH_BESIDE_DB = (-6, 3)
SPLICE_SAMPLES = (3200, 7600)  # a syllable or two
PHRASE_SAMPLES = (6400, 17600)
ATTACK_SAMPLES, RELEASE_SAMPLES = 400, 1600  # by which a cut from running speech begins and dies away as a phrase does
ENDING_SAMPLES = (3200, 9600)  # of the other speech that follows the middle of a word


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
            self._talk(scene[:, :-UNFRAMED], stage["speed"], rng)
        features, centres = self.record(scenes[:, 0], stage, rng)
        return KeywordBatch(features, torch.tensor(scenes[:, 1, centres]).long())

    def _talk(self, scene: np.ndarray, speeds: Range, rng: Generator) -> None:
        """Choose what the talker says, and write it."""
        sounds = self.sounds
        weights = IN_TRAINING if sounds.speech else WITH_NO_OTHER_SPEECH
        kind = choose(weights if self.training else IN_VALIDATION, rng)
        track, _ = scene
        if sounds.hard_negatives and rng.random() < HARD_NEGATIVE_CHANCE:
            place(excerpt(sounds.hard_negatives, len(track), speeds, rng), track, rng)
        elif kind in ("keyword", "near miss"):
            self._say(scene, kind, speeds, rng)
        elif kind == "speech":
            fill(track, sounds.speech, speeds, rng)
        elif kind == "spliced speech":  # sequences of syllables that no corpus has
            for piece in np.split(track, rng.integers(*SPLICE_SAMPLES, 8).cumsum()):
                fill(piece, sounds.speech, speeds, rng)
        elif kind == "phrase":  # as short as a keyword, and alone, so that neither gives a keyword away
            wave = excerpt(sounds.speech, int(rng.integers(*PHRASE_SAMPLES)), speeds, rng)
            end = len(wave)
            envelope = np.interp(np.arange(end), [0, ATTACK_SAMPLES, end - RELEASE_SAMPLES, end], [0, 1, 1, 0])
            place(wave * envelope, track, rng)

    def _say(self, scene: np.ndarray, kind: str, speeds: Range, rng: Generator) -> None:
        """Put a keyword or a near miss in the scene if it fits, and perhaps more on each side of it."""
        word = self._word(speeds, rng)
        if kind == "keyword":
            runs_in, runs_on = rng.random(2) < self.training * RUN_ON_CHANCE
            start, *_, end = percents(word[1])
            word = word[:, start * runs_in : end if runs_on else None]
        elif self.sounds.near_misses and rng.random() < SPOKEN_MISS_CHANCE:
            # Much of it does sound like some state. So only the detection loss judges it, as a whole.
            wave = excerpt(self.sounds.near_misses, SCENE, speeds, rng)
            word = np.stack([wave, np.full_like(wave, UNLABELLED)])
        else:
            word = self._near_miss(word, speeds, rng)

        alone_chance = 2 / len(self.sounds.positives)  # the more keywords there are to learn, the more share a scene
        for side in place(word, scene, rng):
            if self.training and kind == "keyword" and rng.random() > alone_chance:
                self._say(side, kind, speeds, rng)
            elif rng.random() < SPEECH_BESIDE_CHANCE:
                fill(side[0], self.sounds.speech, speeds, rng, gain=random_gain(SPEECH_BESIDE_DB, rng))

    def _word(self, speeds: Range, rng: Generator) -> np.ndarray:
        """A random keyword at a random speed, fast enough to fit in a scene."""
        keyword = rng.choice(len(self.sounds.positives))
        dry, marks = self._positive(keyword, rng)
        wave = at_speed(dry, max(rng.uniform(*speeds), len(dry) / (SCENE - UNFRAMED)))

        edges = np.interp(range(self.n_states + 1), np.linspace(0, self.n_states, len(marks)), marks)
        edges = (edges * len(wave) / len(dry)).astype(int)
        edges[-1] = min(max(edges[-1], edges[-2] + LAST_STATE_SAMPLES), len(wave))
        if self.training and rng.random() < self.augment:
            wave *= np.interp(np.arange(len(wave)), edges, random_gain(STRESS_DB, rng, edges.shape))
        classes = [FILLER, *state_classes(keyword, self.n_states), FILLER]
        labels = np.repeat(classes, np.diff([0, *edges, len(wave)]))
        return np.stack([wave, labels], dtype=np.float32)

    def _positive(self, keyword: int, rng: Generator) -> tuple[np.ndarray, np.ndarray]:
        """A wave of the keyword, recorded or not, with MARGIN on both sides, and its marks as in `Sounds.marks_of`."""
        clips = self.sounds.positives[keyword]
        if not clips or (self.training and rng.random() > RECORDED_CHANCES[self.sounds.has_few_positives]):
            clips = self.sounds.spoken.get(keyword, clips)
        index = rng.choice(len(clips))
        marks = self.sounds.marks_of(clips, index)
        start = marks[0] - MARGIN
        return clips[index][start : marks[-1] + MARGIN, 0], marks - start

    def _near_miss(self, word: np.ndarray, speeds: Range, rng: Generator) -> np.ndarray:
        """Make of a word one that must not fire. A state keeps its class only after all those before it."""
        speech = self.sounds.speech
        kind = choose(CUT_MISSES | CUT_MISSES_WITH_SPEECH if speech else CUT_MISSES, rng)
        wave, labels = word
        start, *_, end = at = percents(labels)
        last_state_start = labels.argmax()  # it has the highest class

        if kind == "patched":  # other speech replaces a part
            percent = rng.choice([0, 30, 60])
            first, last = at[[percent, percent + 40]]
            wave[first:last] = labels[min(first, last_state_start) :] = 0
            fill(wave[first:last], speech, speeds, rng)
            return word
        if kind == "middle":  # it shares only a middle syllable with the word, as "abuse" does with "computer"
            first, last = at[rng.integers([20, 30], 40).cumsum()]  # 20 to 40% in, and 30 to 40% long
            wave[:first] = wave[last:] = labels[:] = 0
            if rng.random() < 0.5:
                fill(wave[start:first], speech, speeds, rng)
            fill(wave[last : last + rng.integers(*ENDING_SAMPLES)], speech, speeds, rng)
            return word

        cut = min(at[rng.integers(35, 65)], last_state_start)
        labels[0 if kind == "reversed" else cut :] = FILLER
        if kind == "swapped":
            return np.hstack([word[:, cut:end], word[:, start:cut]])
        return {"start": word[:, :cut], "end": word[:, cut:], "reversed": np.fliplr(word)}[kind]


def percents(labels: np.ndarray) -> np.ndarray:
    """The sample at each percent of a word, from 0 to 100."""
    inside = np.flatnonzero(labels != FILLER)
    return np.linspace(inside.min(), inside.max(), 101, dtype=int)


# Sentences, for a base

LONG_SCENE = 2**18  # samples: 16 s, which holds a long sentence
SPEAKER_EXPONENT = 0.7  # a speaker's chance grows with their seconds to this power, so that brief ones count for more
PHONEME_REACH = 2200  # samples: a frame that is further from every phoneme is in a pause
NEIGHBOUR_REACH = 5000  # and two phonemes that are further apart have one between them


class SentenceBatch(NamedTuple):
    features: Tensor  # (B, T, C, F)
    targets: Tensor  # the classes of all the scenes' symbols, end to end
    target_lengths: Tensor  # (B,)
    labels: Tensor  # (B, T, 3): as `triphones` gives them


@dataclass(kw_only=True)
class SentenceBatches(Scenes):
    """Scenes of 16 s, each filled with whole sentences of the one corpus in `sounds.speech`."""

    targets: Mapping[str, list[int]]  # for each transcript, the classes of its symbols
    alignments: Mapping[Utterance, np.ndarray]  # (N, 2): each phoneme's class and sample; there may be none
    single_rate: float = 0.75  # a second microphone costs time, and teaches nothing of speech
    scenes_per_room: int = 2
    wider_tempos: Sequence[float] = (0.68, 0.78, 0.85, 1.2, 1.35)

    def batch(self, index: int, epoch: int, progress: float, rng: Generator) -> SentenceBatch:
        """New scenes, as hard as `progress` calls for."""
        stage = self.stage(progress)
        tracks = np.zeros((self.batch_size, LONG_SCENE), np.float32)
        said, alignments = zip(*(self._read_aloud(track, stage["speed"], rng) for track in tracks), strict=True)
        features, centres = self.record(tracks, stage, rng)
        labels = np.stack([triphones(alignment, centres) for alignment in alignments])
        targets = torch.tensor(sum(said, [])).long()
        return SentenceBatch(features, targets, torch.tensor([*map(len, said)]), torch.tensor(labels).long())

    @cached_property
    def _weights(self) -> np.ndarray:
        (speech,) = self.sounds.speech
        weights = np.zeros(len(speech))
        for indices in speech.groups(voice).values():
            weights[indices] = speech.lengths[indices].sum() ** SPEAKER_EXPONENT / len(indices)
        return weights

    def _read_aloud(self, track: np.ndarray, speeds: Range, rng: Generator) -> tuple[list[int], np.ndarray]:
        """Write sentences on the track while any fits. Gives their targets, and their alignment with the track."""
        (speech,) = self.sounds.speech
        said: list[int] = []
        alignment = [(0, -LONG_SCENE)]  # a blank, long before
        start = 0
        while True:
            start += int(rng.integers(RATE // 2))  # a pause
            speed = rng.uniform(*speeds)
            weights = self._weights * (speech.lengths <= (LONG_SCENE - start) * speed)
            if not weights.any():
                return said, np.array(alignment)
            chosen = rng.choice(len(speech), p=weights / weights.sum())
            utterance = speech.utterances[chosen]
            wave = at_speed(speech[chosen].ravel(), speed)
            track[start : start + len(wave)] = wave
            said += self.targets[utterance.text]
            scale = len(wave) / speech.lengths[chosen]
            alignment += [(phoneme, start + scale * sample) for phoneme, sample in self.alignments.get(utterance, ())]
            start += len(wave)


def triphones(alignment: np.ndarray, centres: np.ndarray) -> np.ndarray:
    """(T, 3): the phoneme that is nearest each frame's centre, the one before it and the one after; 0 for a pause."""
    phonemes, samples = alignment.T
    is_joined = np.diff(samples) < NEIGHBOUR_REACH
    table = np.stack([phonemes, np.append(0, phonemes[:-1] * is_joined), np.append(phonemes[1:] * is_joined, 0)], 1)
    distances = abs(centres[:, None] - samples)  # (T, N)
    return table[distances.argmin(1)] * (distances.min(1, keepdims=True) < PHONEME_REACH)
