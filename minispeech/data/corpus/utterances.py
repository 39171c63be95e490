"""What a corpus is, whatever its layout."""

import os
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from ...text import nfc

SPLIT_WORDS = {
    "train": {"train", "training"},
    "valid": {"dev", "val", "valid", "validation"},
    "test": {"test", "testing", "eval"},
}
# wsj0-2mix's splits. They are also Common Voice's codes for Turkish, Chuvash and Tatar, and `cv` is its own initials.
SHORT_SPLIT_NAMES = {"tr": "train", "cv": "valid", "tt": "test"}
HELD_OUT = {"": 0, "train": 0, "valid": 1, "test": 2}  # how far from training each split is kept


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
    orphans: list[str] = field(default_factory=list)  # where there are transcripts without audio
    noise: list[Utterance] = field(default_factory=list)  # Speech Commands' background recordings
    notes: list[str] = field(default_factory=list)  # what was assumed, or not used
    unread: list[Path] = field(default_factory=list)  # files that no reader has taken
    parts: list["Corpus"] = field(default_factory=list)  # the corpora that this one joins, if several were given

    @property
    def title(self) -> str:
        """What messages call it: its folder, or those of its parts."""
        return " + ".join(str(part.root) for part in self.parts or [self])

    @property
    def layout(self) -> str:
        return " + ".join(sorted(self.layouts))

    def test_part(self) -> list[Utterance]:
        """What `evaluate` scores: the test split if there is one, or everything."""
        return [u for u in self.utterances if u.split == "test"] or self.utterances


def join(root: Path, corpora: Sequence[Corpus]) -> Corpus:
    """All that is in `corpora`, in their order."""
    whole = Corpus(root)
    for corpus in corpora:
        whole.utterances += corpus.utterances
        whole.layouts |= corpus.layouts
        whole.skipped += corpus.skipped
        whole.orphans += corpus.orphans
        whole.noise += corpus.noise
        whole.notes += corpus.notes
        whole.unread += corpus.unread
    return whole


def split_of(name: str) -> str:
    """The split that a name such as `train-clean-100` stands for, or "". In `cv_test` the whole word decides."""
    words = set(re.split(r"[-_. ]", name.lower()))
    for split, known in SPLIT_WORDS.items():
        if words & known:
            return split
    return next((split for short, split in SHORT_SPLIT_NAMES.items() if short in words), "")


def in_split(corpus: Corpus, split: str) -> Corpus:
    """The corpus with its utterances in `split`, but for those that are already held further out."""
    if not split:
        return corpus
    moved = [u if HELD_OUT[u.split] > HELD_OUT[split] else replace(u, split=split) for u in corpus.utterances]
    return replace(corpus, utterances=moved)


def name_in(path: Path, root: Path) -> str:
    relative, _ = os.path.splitext(os.path.relpath(path, root))
    return nfc(relative.replace(os.sep, "/"))


def some(names: Iterable[object], most: int = 12) -> str:
    """For a message: "a, b, c and 4 more"."""
    words = [str(name) for name in names]
    return ", ".join(words[:most]) + (f" and {len(words) - most} more" if len(words) > most else "")
