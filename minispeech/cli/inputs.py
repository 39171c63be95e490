"""The files that a command is asked to work on, a name for each one's output, and what to do when one is bad."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from .. import audio
from ..data.corpus import Utterance, read_corpus
from ..errors import InputError, describe, say, warn

Output = Callable[[str], Path]  # from an ending, such as ".wav", to the path of that output


def gather(paths: Sequence[Path]) -> tuple[list[Utterance], int]:
    """The utterances of files, folders and lists, with names that differ even in case; and how many are missing."""
    found: dict[str, Utterance] = {}
    problems = []
    for path in paths:
        try:
            corpus = read_corpus(path)
        except (InputError, OSError) as error:
            problems.append(describe(error))
            continue
        problems += [f"error: {line}" for line in corpus.skipped]
        for note in corpus.notes:
            warn(note)
        for utterance in corpus.utterances:
            name = stem = " ".join(utterance.name.replace("\t", " ").splitlines())
            copies = 1
            while name.casefold() in found:
                copies += 1
                name = f"{stem}-{copies}"
            if copies > 1:
                warn(f"{utterance.path}: another input is also called {stem}; this one's output is {name}")
            found[name.casefold()] = replace(utterance, name=name)
    for problem in problems:
        say(problem)
    return list(found.values()), len(problems)


def for_each(paths: Sequence[Path], work: Callable[[Utterance, Output], None], out: Path = Path()) -> None:
    """Call `work(utterance, output)`, where `output(ending)` is a path under `out`. Any bad file exits 2 at the end."""
    utterances, failures = gather(paths)
    inputs, done = {utterance.path.resolve() for utterance in utterances}, 0
    outputs: set[Path] = set()
    for utterance in utterances:

        def output(ending: str, name: str = utterance.name) -> Path:
            path = out / (name + ending)
            if path.resolve() in inputs:
                raise InputError(f"{path}: is an input, and would be overwritten; choose another --out")
            if path in outputs:  # such as a.context.npy, from both a.wav and a.context.wav
                raise InputError(f"{path}: another input has written it; rename one of the two")
            outputs.add(path)
            path.parent.mkdir(parents=True, exist_ok=True)
            return path

        try:
            work(utterance, output)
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
