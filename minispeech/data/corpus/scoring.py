"""Go through the part of a corpus that `evaluate` scores, and name whatever is left out."""

from collections.abc import Callable, Iterator
from typing import TypeVar

from ...errors import InputError, warn
from .utterances import Corpus, Utterance

Result = TypeVar("Result")


def warn_of_omissions(corpus: Corpus) -> None:
    """Say what was assumed in reading the corpus, and which files were skipped."""
    for line in corpus.notes + [f"skipped {line}" for line in corpus.skipped]:
        warn(line)


def each_usable(corpus: Corpus, read: Callable[[Utterance], Result]) -> Iterator[tuple[Utterance, Result]]:
    """Each utterance of the test part, with what `read` gives for it. One that raises an InputError is skipped."""
    warn_of_omissions(corpus)
    n_usable = 0
    for utterance in corpus.test_part():
        try:
            result = read(utterance)
        except InputError as error:
            warn(f"skipped {error}")
            continue
        n_usable += 1
        yield utterance, result
    if not n_usable:
        raise InputError(f"{corpus.root}: no usable audio; mend the files above")
