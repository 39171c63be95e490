"""Cached utterances as memory-mapped arrays: choosing, grouping and holding out."""

import functools
import hashlib
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..errors import InputError, warn
from ..text import tidy
from .corpus import Utterance

__all__ = ["Clips", "hold_out", "split_within_voices"]


@functools.lru_cache(maxsize=32)
def _mapped(path: Path, width: int) -> np.ndarray:
    return np.asarray(np.memmap(path, np.float16, "r")).reshape(-1, width)


def forget_mapped_files() -> None:
    _mapped.cache_clear()


class Place(NamedTuple):
    """Where an utterance's rows lie in the cache."""

    file: Path
    width: int
    first: int  # row
    rows: int
    checksum: int  # of the recording


class Clips:
    """Utterances and their float16 arrays (length, width). Pickles small, so workers share the mapped pages."""

    def __init__(self, utterances: list[Utterance], places: list[Place]) -> None:
        self.utterances = utterances
        self._places = places
        self.lengths = np.array([place.rows for place in places], np.int64)

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, index: int) -> np.ndarray:
        place = self._places[index]
        return _mapped(place.file, place.width)[place.first : place.first + place.rows]

    def __add__(self, other: "Clips") -> "Clips":
        return Clips(self.utterances + other.utterances, self._places + other._places)

    def select(self, indices: Iterable[int]) -> "Clips":
        """The clips at these indices, in this order."""
        chosen = list(indices)
        return Clips([self.utterances[i] for i in chosen], [self._places[i] for i in chosen])

    def where(self, wanted: Callable[[Utterance], bool]) -> "Clips":
        """The clips whose utterance is wanted."""
        return self.select(i for i, utterance in enumerate(self.utterances) if wanted(utterance))

    def trainable(self) -> "Clips":
        """All but the test split, unless the user has pointed at nothing else."""
        kept = self.where(lambda u: u.split != "test")
        if self and not kept:
            warn(f"{self.utterances[0].path.parent}: training on a test split, since nothing else was given")
        return kept or self

    def cut(self, index: int, first: int, rows: int) -> "Clips":
        """One clip: `rows` rows of clip `index`, from row `first` on."""
        place = self._places[index]
        return Clips([self.utterances[index]], [place._replace(first=place.first + first, rows=rows)])

    def groups(self, key: Callable[[Utterance], str]) -> dict[str, list[int]]:
        """The indices of the clips for each value of `key`, such as each speaker."""
        groups = defaultdict(list)
        for index, utterance in enumerate(self.utterances):
            groups[key(utterance)].append(index)
        return dict(groups)

    def fingerprint(self) -> str:
        """Changes with the names, labels or recordings, but not when the corpus moves."""
        digest = hashlib.sha256()
        for u, place in zip(self.utterances, self._places, strict=True):
            digest.update(ascii((u.name, u.speaker, u.text, u.label, u.start_s, u.end_s, place.checksum)).encode())
        return f"{len(self)} clips, digest {digest.hexdigest()[:12]}"


def speaker_id(speaker: str | None, speakers: list[str]) -> int:
    """Which of a model's speakers the user means."""
    if speaker is None and len(speakers) == 1:
        return 0
    if speaker is None or tidy(str(speaker)) not in speakers:
        cause = "this model has several speakers" if speaker is None else f"unknown speaker {speaker!r}"
        raise InputError(f"{cause}; choose --speaker from {', '.join(map(repr, speakers))}")
    return speakers.index(tidy(str(speaker)))


def voice(utterance: Utterance) -> str:
    """Without speaker labels, each recording stands for a speaker."""
    return utterance.name if utterance.anonymous or not utterance.speaker else utterance.speaker


def hold_out(
    clips: Clips,
    share: float,
    key: Callable[[Utterance], str] = lambda u: u.name,
    at_least: int = 1,
    at_most: int = 10**9,
) -> tuple[Clips, Clips]:
    """(training, validation): the corpus's own split, or else a `share` of the groups that `key` makes.

    A test split is left out of both. The choice depends on names alone, not on the seed.
    """
    clips = clips.trainable()
    train = clips.where(lambda u: u.split != "valid")
    valid = clips.where(lambda u: u.split == "valid")
    if train and valid:
        return train, valid

    # Sorting by a hash shuffles the names, in an order that adding or removing one does not disturb.
    names = sorted(clips.groups(key), key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    count = min(max(round(share * len(names)), at_least), at_most)
    if len(names) <= count:
        raise InputError(
            f"{clips.utterances[0].path.absolute().parent}: too few usable recordings ({len(names)}) for a training "
            "and a validation set; add more"
        )
    held = set(names[:count])
    return clips.where(lambda u: key(u) not in held), clips.where(lambda u: key(u) in held)


def split_within_voices(
    clips: Clips, valid: Clips | None, divide: Callable[[Clips], tuple[Clips, Clips]]
) -> tuple[Clips, Clips]:
    """(training, validation) for a model that has a voice only for the speakers that it trains on.

    Validation is `valid` if that is given, and otherwise what `divide` holds out, such as `hold_out` with a share.
    Either way, other speakers are left out of it.
    """
    if valid is not None:
        train = clips.trainable()
        remedy = "give --valid recordings of the same speakers, or leave it out"
    else:
        train, valid = divide(clips)
        remedy = "record several sentences for each speaker"
        if valid.utterances[0].split == "valid" and not _in_voices_of(train, valid):
            warn(
                "the dev split has only other speakers, so it is not used; some training sentences are held out"
            )
            train, valid = divide(train)

    usable = _in_voices_of(train, valid)
    if not usable:
        speakers = list(train.groups(lambda u: u.speaker))[:10]
        raise InputError(f"{valid.utterances[0].path}: no validation speaker is in training ({speakers}); {remedy}")
    if len(usable) < len(valid):
        warn(f"{len(valid) - len(usable)} validation clips are not used, as their speakers are not in training")
    return train, usable


def _in_voices_of(train: Clips, valid: Clips) -> Clips:
    speakers = train.groups(lambda u: u.speaker)
    return valid.where(lambda u: u.speaker in speakers)
