"""Transcribed speech in the keyword scenes' rooms and noise, for training a base model with CTC."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...errors import InputError, warn
from ...text.lexicon import Lexicon
from ...text.phonemes import STRESSES
from ...text.pronounce import MARKS, pronounce
from ..clips import Clips, voice
from ..corpus import Corpus, Utterance
from .acoustics import Acoustics
from .frontend import RATE
from .keywords import Sounds, load_noise, load_whole, split
from .labels import plain
from .stages import Stage, stage_at
from .tracks import at_speed

SAMPLES = 2**18  # a scene: 16 s, which holds a long sentence
LONGEST_PAUSE = RATE // 2
SCENES_PER_ROOM = 2
HELD_OUT_SHARE = 0.05
SPEAKER_EXPONENT = 0.7  # a speaker's chance grows with their seconds to this power, so that brief ones count for more
BLANK = "<blank>"


def transcript(utterance: Utterance) -> str:
    """What is said. In a corpus of single words, such as Speech Commands, that is the label."""
    is_word = utterance.label != utterance.speaker  # a folder's name may stand for both
    return utterance.text or (utterance.label if is_word else "")


def spelling(text: str, language: str | None) -> list[str]:
    """The letters of a text, or in a `language` its phonemes. Spaces and marks are left out: they have no sound."""
    if language is None:
        return list(plain(text).replace(" ", ""))
    symbols = pronounce(text, language, Lexicon({}))
    return [symbol.lstrip(STRESSES) for symbol in symbols if symbol not in (" ", *MARKS)]


def load_transcribed(
    data: Corpus, valid: Corpus | None, noise: Sequence[Path], folder: Path | None = None
) -> tuple[Sounds, Sounds]:
    """Cache the transcribed speech and the noise, and give the sounds for training and for validation."""
    speech = _load_sentences(data, folder)
    train, held = (speech.trainable(), _load_sentences(valid, folder)) if valid else split(speech, HELD_OUT_SHARE)
    train_noise, held_noise = load_noise(data, noise, (), folder)
    return Sounds([], [train], train_noise), Sounds([], [held], held_noise)


def spell_out(sounds: Sequence[Sounds], language: str | None) -> tuple[list[str], dict[str, list[int]]]:
    """The classes, which are CTC's blank and then each symbol that occurs; and for each transcript, its classes."""
    texts = {utterance.text for part in sounds for utterance in part.speech[0].utterances}
    spellings = {text: spelling(text, language) for text in texts}
    classes = [BLANK, *sorted({symbol for symbols in spellings.values() for symbol in symbols})]
    return classes, {text: [classes.index(symbol) for symbol in symbols] for text, symbols in spellings.items()}


def _load_sentences(corpus: Corpus, folder: Path | None) -> Clips:
    transcribed = [replace(u, text=transcript(u)) for u in corpus.utterances if plain(transcript(u))]
    if not transcribed:
        raise InputError(f"{corpus.title}: has no transcripts; a base model learns from transcribed speech")
    clips = load_whole(replace(corpus, utterances=transcribed), folder)
    clips = clips.select(np.flatnonzero(clips.lengths <= SAMPLES).tolist())
    if not clips:
        raise InputError(f"{corpus.title}: every recording is over {SAMPLES / RATE:.1f} s; cut them into sentences")
    if len(clips) < len(corpus.utterances):
        left_out = len(corpus.utterances) - len(clips)
        warn(f"{corpus.title}: left out {left_out} recordings, untranscribed or over {SAMPLES / RATE:.1f} s")
    return clips


class TranscribedBatch(NamedTuple):
    features: Tensor  # (B, T, C, F)
    targets: Tensor  # the classes of all the scenes' symbols, end to end
    target_lengths: Tensor  # (B,)


@dataclass
class TranscribedScenes:
    """A batch source of 16 s scenes, each filled with whole sentences."""

    sounds: Sounds
    targets: Mapping[str, list[int]]  # from `spell_out`
    n_batches: int
    batch_size: int
    stages: Mapping[str, Stage]
    augment: float = 0.0
    training: bool = True
    device: str = "cpu"

    def __len__(self) -> int:
        return self.n_batches

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> TranscribedBatch:
        """New scenes, as hard as `progress` calls for."""
        stage = self.stages[stage_at(progress) if self.training else "normal"]
        acoustics = Acoustics(
            speech=self.sounds.speech,
            noise=self.sounds.noise,
            single_rate=0.75,  # a second microphone costs time, and teaches nothing of speech
            n_mics=2,
            spacing_m=0.1,
            measured=(),
            scenes_per_room=SCENES_PER_ROOM,
            augment=self.augment,
            training=self.training,
            device=self.device,
        )
        said: list[list[int]] = []

        def talk(scene: int, track: np.ndarray) -> None:
            said.append(self._read_aloud(track, stage, rng))

        features, _ = acoustics.record(talk, self.batch_size, SAMPLES, stage, rng)
        targets = torch.tensor([target for scene in said for target in scene], dtype=torch.int64)
        return TranscribedBatch(features, targets, torch.tensor([len(scene) for scene in said]))

    @cached_property
    def _chances(self) -> np.ndarray:
        (speech,) = self.sounds.speech
        chances = np.zeros(len(speech))
        for indices in speech.groups(voice).values():
            chances[indices] = speech.lengths[indices].sum() ** SPEAKER_EXPONENT / len(indices)
        return chances

    def _read_aloud(self, track: np.ndarray, stage: Stage, rng: np.random.Generator) -> list[int]:
        """Write sentences on the track while any fits, and give their targets."""
        (speech,) = self.sounds.speech
        said: list[int] = []
        position = 0
        while True:
            position += int(rng.integers(LONGEST_PAUSE))
            speed = rng.uniform(*stage.speed)
            room_left = len(track) - position
            chances = np.where(speech.lengths <= room_left * speed, self._chances, 0)
            if not chances.any():
                return said
            chosen = int(rng.choice(len(chances), p=chances / chances.sum()))
            wave = at_speed(speech[chosen], speed, room_left)
            track[position : position + len(wave)] = wave
            position += len(wave)
            said += self.targets[speech.utterances[chosen].text]
