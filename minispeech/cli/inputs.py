"""The files that a command is asked to work on, a name for each one's output, and what to do when one is bad."""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .. import audio
from ..data.corpus import Utterance, read_corpus
from ..errors import InputError, describe, say, warn
from .outputs import Outputs

Output = Callable[[str], Path]  # from an ending, such as ".wav", to the path of that output


def gather(paths: Sequence[Path], outputs: Outputs, other_endings: Sequence[str] = ()) -> tuple[list[Utterance], int]:
    """The utterances of files, folders and lists, with names that differ even in case; and how many are missing."""
    utterances = []
    problems = []
    for path in paths:
        if path.suffix.lower() in other_endings:  # a file that is not audio, but that this command reads
            utterances.append(Utterance(path.stem, path))
            continue
        try:
            corpus = read_corpus(path)
        except (InputError, OSError) as error:
            problems.append(describe(error))
            continue
        problems += [f"error: {line}" for line in corpus.skipped]
        for note in corpus.notes:
            warn(note)
        utterances += _without_earlier_outputs(path, corpus.utterances, outputs)
    for problem in problems:
        say(problem)
    return _with_distinct_names(utterances), len(problems)


def _without_earlier_outputs(path: Path, utterances: list[Utterance], outputs: Outputs) -> list[Utterance]:
    """A command does not take its own results from among a folder's recordings, unless they are all that is there."""
    fresh = [u for u in utterances if not outputs.is_earlier_output(u.path)]
    if not path.is_dir() or len(fresh) in (0, len(utterances)):
        return utterances
    say(f"note: {path}: {len(utterances) - len(fresh)} files are this command's earlier outputs, and are left out")
    return fresh


def _with_distinct_names(utterances: list[Utterance]) -> list[Utterance]:
    found: dict[str, Utterance] = {}
    for utterance in utterances:
        stem = " ".join(utterance.name.replace("\t", " ").splitlines())  # a name is one cell of units.txt
        name = stem
        copies = 1
        while name.casefold() in found:
            copies += 1
            name = f"{stem}-{copies}"
        if copies > 1:
            warn(f"{utterance.path}: another input is also called {stem}; this one's output is {name}")
        found[name.casefold()] = replace(utterance, name=name)
    return list(found.values())


def for_each(
    paths: Sequence[Path],
    work: Callable[[Utterance, Output], None],
    out: Path,
    outputs: Outputs,
    other_endings: Sequence[str] = (),
) -> None:
    """Call `work(utterance, output)`, where `output(ending)` claims a path under `out`.

    A bad file is reported, the rest are done, and the command then exits 2.
    """
    utterances, failures = gather(paths, outputs, other_endings)
    outputs.protect([*paths, *(utterance.path for utterance in utterances)])

    def output(name: str, ending: str) -> Path:
        return outputs.claim(out / (name + ending))

    done = 0
    for utterance in utterances:
        try:
            work(utterance, functools.partial(output, utterance.name))
            done += 1
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            say(describe(error))
            failures += 1
    if failures:
        if done:
            say(f"{failures} of {failures + done} inputs failed; the rest are done")
        raise SystemExit(2)


def stream(utterance: Utterance) -> tuple[Iterator[np.ndarray], int]:
    """Blocks (samples, channels), and their rate."""
    return audio.blocks(utterance.path, utterance.start_s, utterance.end_s), audio.sample_rate(utterance.path)
