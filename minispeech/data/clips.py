"""Cached utterances as memory-mapped arrays: choosing, grouping and holding out."""

import functools
import hashlib
import sys
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..errors import InputError, warn
from .corpus.utterances import Utterance, apart_from, tidy

LONG_S = 30  # a longer recording is no one sentence or word, so it may be cut
LEAST_HELD_OUT_S = 5  # of a long recording


class Place(NamedTuple):
    """Where an utterance's rows lie in the cache."""

    file: Path
    offset: int  # in bytes
    rows: int
    width: int
    rows_per_second: float


@functools.lru_cache(maxsize=32)
def _mapped(path: Path) -> np.ndarray:
    return np.memmap(path, mode="r")


class Clips:
    """Utterances and their float16 arrays (length, width). Pickles small, so workers share the mapped pages."""

    def __init__(self, utterances: list[Utterance], places: list[Place]) -> None:
        self.utterances = utterances
        self._places = places
        self.lengths = np.array([place.rows for place in places], np.int64)
        self.seconds = self.lengths / [place.rows_per_second for place in places]

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, index: int | np.integer) -> np.ndarray:
        place = self._places[index]
        return np.ndarray((place.rows, place.width), np.float16, _mapped(place.file), place.offset)

    def __iter__(self) -> Iterator[np.ndarray]:
        return map(self.__getitem__, range(len(self)))

    def __add__(self, other: "Clips") -> "Clips":
        return Clips(self.utterances + other.utterances, self._places + other._places)

    @property
    def first(self) -> Utterance:
        """It stands for all, in a message or where all are of one kind."""
        return self.utterances[0]

    def select(self, indices: Collection[int]) -> "Clips":
        """The clips at these indices, in this order."""
        return Clips([self.utterances[i] for i in indices], [self._places[i] for i in indices])

    def draw(self, rng: np.random.Generator, count: int | None = None) -> Any:
        """A random index, or `count` of them. A clip's chance follows its length."""
        return rng.choice(len(self), count, p=self.lengths / self.lengths.sum())

    def where(self, wanted: Callable[[Utterance], bool]) -> "Clips":
        """The clips whose utterance is wanted."""
        return self.select([i for i, utterance in enumerate(self.utterances) if wanted(utterance)])

    def trainable(self) -> "Clips":
        """All but the test split, unless the user has pointed at nothing else."""
        kept = self.where(lambda u: u.split != "test")
        if self and not kept:
            warn(f"{self.first.path.parent}: training on a test split, since nothing else was given")
        return kept or self

    def cut(self, index: int | np.integer, share: float) -> tuple["Clips", "Clips"]:
        """One clip as two: its start, and the `share` at its end."""
        place = self._places[index]
        n_end = int(share * place.rows)
        start = place._replace(rows=place.rows - n_end)
        end = place._replace(offset=place.offset + self[index][: start.rows].nbytes, rows=n_end)
        utterance = self.utterances[index]
        return Clips([utterance], [start]), Clips([utterance], [end])

    def groups(self, key: Callable[[Utterance], str]) -> dict[str, list[int]]:
        """The indices of the clips for each value of `key`, such as each speaker."""
        groups: dict[str, list[int]] = {}
        for index, utterance in enumerate(self.utterances):
            groups.setdefault(key(utterance), []).append(index)
        return groups

    def fingerprint(self) -> str:
        """Changes with the names, labels or lengths, but not when the corpus moves."""
        described = [(u.name, u.speaker, u.text, u.label, u.start_s) for u in self.utterances]
        return f"{len(self)} clips, digest {digest([described, self.lengths.tolist()])}"


def digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()[:24]


def speaker_id(speaker: str | None, speakers: list[str]) -> int:
    """Which of a model's speakers the user means."""
    if speaker is None and len(speakers) == 1:
        return 0
    try:
        return speakers.index(tidy(str(speaker)))
    except ValueError:
        cause = "this model has several speakers" if speaker is None else f"unknown speaker {speaker!r}"
        raise InputError(f"{cause}; choose --speaker from {speakers}") from None


def voice(utterance: Utterance) -> str:
    """Without speaker labels, each recording stands for a speaker."""
    return utterance.name if utterance.anonymous or not utterance.speaker else utterance.speaker


def hold_out(
    clips: Clips,
    share: float,
    key: Callable[[Utterance], str] = lambda u: u.name,
    at_least: int = 1,
    at_most: int = sys.maxsize,
    given: Clips | None = None,
) -> tuple[Clips, Clips]:
    """(training, validation): the latter as `given`, or the corpus's own split, or a `share` of the groups of `key`.

    Where a long recording would make that far too much, validation is the end of each long recording instead.
    A test split is left out of both. The choice depends on names alone, not on the seed.
    """
    clips = clips.trainable()
    if given:
        return clips, given
    train = clips.where(lambda u: u.split != "valid")
    valid = clips.where(lambda u: u.split == "valid")
    if train and valid:
        return train, valid

    # Sorting by a hash shuffles the names, in an order that adding or removing one does not disturb.
    names = sorted(clips.groups(key), key=digest)
    count = np.clip(round(share * len(names)), at_least, at_most)
    held = set(names[:count])
    valid = clips.where(lambda u: key(u) in held)
    if max(valid.seconds) > LONG_S and sum(valid.seconds) > 2 * share * sum(clips.seconds):
        return _hold_out_ends(clips, share)

    spans = (u for u in valid.utterances if u.start_s or u.end_s)  # which may overlap their neighbours
    apart = set(apart_from(spans, clips.utterances))
    train = clips.where(lambda u: key(u) not in held and u in apart)
    if not train:
        remedy = f"add more, or give one of over {LONG_S} s"
        raise InputError(f"{valid.first.path.parent}: too few usable recordings to hold some out; {remedy}")
    return train, valid


def _hold_out_ends(clips: Clips, share: float) -> tuple[Clips, Clips]:
    train = clips.select(np.flatnonzero(clips.seconds <= LONG_S))
    valid = Clips([], [])
    for index in np.flatnonzero(clips.seconds > LONG_S):
        start, end = clips.cut(index, max(share, LEAST_HELD_OUT_S / clips.seconds[index]))
        train += start
        valid += end
    return train, valid


def split_within_voices(
    clips: Clips, valid: Clips | None, divide: Callable[[Clips], tuple[Clips, Clips]]
) -> tuple[Clips, Clips]:
    """(training, validation) for a model that has a voice only for the speakers that it trains on.

    Validation is `valid` if that is given, and otherwise what `divide` holds out, such as `hold_out` with a share.
    Either way, other speakers are left out of it.
    """
    train = clips.trainable()
    if valid is None:
        own = _in_voices_of(train.where(lambda u: u.split != "valid") or train, train)
        train, valid = divide(own)
    usable = _in_voices_of(train, valid)
    if not usable:
        remedy = "give several recordings of each speaker, and in --valid only the same speakers"
        raise InputError(f"{valid.first.path}: no validation speaker is in training; {remedy}")
    return train, usable


def _in_voices_of(train: Clips, clips: Clips) -> Clips:
    speakers = {u.speaker for u in train.utterances}
    if others := {u.speaker for u in clips.utterances} - speakers:
        warn(f"validation leaves out the speakers who are not in training, such as {min(others)!r}")
    return clips.where(lambda u: u.speaker in speakers)
