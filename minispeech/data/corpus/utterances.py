"""What a corpus is, whatever its layout."""

import os
import re
from dataclasses import dataclass, field
from pathlib import Path

from ...text import nfc

SPLITS = {"train": "train|training|tr", "valid": "dev|val|valid|validation|cv", "test": "test|testing|eval|tt"}


@dataclass(frozen=True, slots=True)
class Utterance:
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


@dataclass
class Corpus:
    root: Path
    utterances: list[Utterance] = field(default_factory=list)
    layouts: set[str] = field(default_factory=set)
    skipped: list[str] = field(default_factory=list)  # "file: cause; remedy"
    orphans: list[str] = field(default_factory=list)  # where there are transcripts without audio
    noise: list[Utterance] = field(default_factory=list)  # Speech Commands' background recordings
    notes: list[str] = field(default_factory=list)
    parts: list["Corpus"] = field(default_factory=list)  # the corpora that this one joins, if several

    @property
    def title(self) -> str:
        """What messages call it: its folder, or those of its parts."""
        return " + ".join(str(part.root) for part in self.parts or [self])

    @property
    def layout(self) -> str:
        return " + ".join(sorted(self.layouts))

    def found(self, path: Path, layout: str) -> Utterance:
        self.layouts.add(layout)
        return Utterance(name_in(path, self.root), path)

    def test_part(self) -> list[Utterance]:
        """What `evaluate` scores: the test split if there is one, or everything."""
        return [u for u in self.utterances if u.split == "test"] or self.utterances


def split_of(name: str) -> str:
    words = re.split(r"[-_. ]", name.lower())
    return next((split for split, pattern in SPLITS.items() if any(re.fullmatch(pattern, w) for w in words)), "")


def name_in(path: Path, root: Path) -> str:
    return nfc(os.path.splitext(os.path.relpath(path, root))[0].replace(os.sep, "/"))
