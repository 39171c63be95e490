"""What a corpus is, whatever its layout."""

import math
import os
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TypeVar

from ...errors import InputError, left_out, warn

SPLIT_WORDS = {
    "train": "train",
    "training": "train",
    "dev": "valid",
    "val": "valid",
    "valid": "valid",
    "validation": "valid",
    "test": "test",
    "testing": "test",
    "eval": "test",
}
ALL_SPLIT_WORDS = {**SPLIT_WORDS, "tr": "train", "cv": "valid", "tt": "test"}  # wsj0-2mix's are also initials
SPLITS = ["", "train", "valid", "test"]  # each is kept further from training than the one before

Result = TypeVar("Result")


@dataclass(frozen=True, slots=True)
class Utterance:
    """A recording, or a span of one, and what the corpus says about it."""

    name: str  # its path in the corpus without the ending, or a segment's id
    path: Path  # audio, or a .npy dump of mels
    speaker: str = ""
    text: str = ""
    label: str = ""  # the word, for keyword spotting
    split: str = ""  # "train", "valid" or "test" where the corpus says
    start_s: float = 0.0
    end_s: float | None = None
    sources: tuple[Path, ...] = ()  # of a ready mixture
    anonymous: bool = False  # nobody is named, so `speaker` is only the name of one of several corpora
    listed: bool = False  # a list names it; otherwise it was found by looking through folders


@dataclass
class Corpus:
    """The utterances under a folder or in a list, and all that the user should be told about them."""

    root: Path
    utterances: list[Utterance] = field(default_factory=list)
    layouts: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)  # "file: cause; remedy"
    noise: list[Utterance] = field(default_factory=list)  # Speech Commands' background recordings
    notes: list[str] = field(default_factory=list)  # what was assumed, or not used
    parts: list["Corpus"] = field(default_factory=list)  # the corpora that this one joins, if several were given

    @property
    def title(self) -> str:
        """What messages call it: its folder, or those of its parts."""
        return " + ".join(str(part.root) for part in self.parts or [self])

    def test_part(self) -> "Corpus":
        """What `evaluate` scores: the test split if there is one, or everything."""
        return replace(self, utterances=[u for u in self.utterances if u.split == "test"] or self.utterances)

    def without(self, other: "Corpus") -> "Corpus":
        """This training corpus, less the audio that also lies in the validation corpus `other`."""
        kept = apart_from(other.utterances, self.utterances)
        if not kept:
            raise InputError(f"{self.title}: all of it is also in {other.title}; validate on other recordings")
        notes = self.notes
        if n_shared := len(self.utterances) - len(kept):
            notes = [*notes, f"{n_shared} recordings are also in {other.title}, and are not trained on"]
        return replace(self, utterances=kept, notes=notes)


def identity(path: Path) -> object:
    """The same for every link to a file and every spelling of its path."""
    try:
        status = os.stat(path)
    except OSError:
        return path
    return status.st_dev, status.st_ino


def apart_from(others: Iterable[Utterance], utterances: list[Utterance]) -> list[Utterance]:
    """The utterances that share no audio with any of `others`."""
    spans = defaultdict(list)
    for u in others:
        for path in (u.path, *u.sources):
            spans[identity(path)].append((u.start_s, u.end_s or math.inf))

    def overlaps(u: Utterance) -> bool:
        end_s = u.end_s or math.inf
        return any(start < end_s and u.start_s < end for start, end in spans[identity(u.path)])

    return [u for u in utterances if not overlaps(u)] if spans else utterances


def split_of(name: str, known: dict[str, str] = SPLIT_WORDS) -> str:
    """The split that a name such as `train-clean-100` stands for, or ""."""
    words = re.split(r"[-_. ]", name.lower())
    return next((split for word, split in known.items() if word in words), "")


def nfc(text: str) -> str:
    """Accents composed, since macOS decomposes those of file names."""
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    return " ".join(nfc(text).split())


def each_usable(corpus: Corpus, read: Callable[[Utterance], Result]) -> Iterator[tuple[Utterance, Result]]:
    """Each utterance of the test part, with what `read` gives for it. One that raises an InputError is skipped."""
    for line in corpus.notes:
        warn(line)
    for line in corpus.skipped:
        left_out(line)
    any_usable = False
    for utterance in corpus.test_part().utterances:
        try:
            result = read(utterance)
        except InputError as error:
            left_out(f"skipped {error}")
            continue
        any_usable = True
        yield utterance, result
    if not any_usable:
        raise InputError(f"{corpus.root}: no usable audio; mend the files above")
