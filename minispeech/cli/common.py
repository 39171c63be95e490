"""What the commands share: their arguments, the one rule for outputs, and the loop over inputs."""

import argparse
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, flags
from ..data.corpus import Utterance, read_corpus
from ..data.corpus.files import audio_under
from ..data.corpus.utterances import identity
from ..errors import InputError, describe, left_out, warn
from ..trainer import pick_device

CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt", ".pkl")
PIPE = Path("-")


def _device(name: str) -> str:
    return str(pick_device(flags.device(name)))


# Keywords for `add_argument`.
Option = dict[str, Any]
CHECKPOINT: Option = {"type": Path, "metavar": "CHECKPOINT", "help": "such as RUN/best.pt, or the word shipped"}
INPUTS: Option = {"type": Path, "nargs": "+", "metavar": "INPUT", "help": "an audio file, a folder or a list"}
OUT: Option = {"type": Path, "required": True, "metavar": "DIR", "help": "the folder for the results"}
DEVICE: Option = {"type": _device, "default": "cpu", "help": "cpu, cuda, cuda:N, mps or auto (default: cpu)"}
SEED: Option = {"type": flags.number(int, 0, 2**32), "default": 0, "help": "for all that is random (default: 0)"}
OVERWRITE: Option = {"action": "store_true", "help": "replace files that exist (default: refuse)"}
VOCODER: Option = {
    "metavar": "CHECKPOINT",
    "help": "of train_vocoder.py, or griffin-lim (default: the shipped one where it fits the mels)",
}
SHARED = {
    "checkpoint": CHECKPOINT,
    "inputs": INPUTS,
    "--out": OUT,
    "--device": DEVICE,
    "--seed": SEED,
    "--overwrite": OVERWRITE,
    "--vocoder": VOCODER,
}


def add_shared(parser: argparse.ArgumentParser, *names: str) -> None:
    for name in names:
        parser.add_argument(name, **SHARED[name])


def check_outputs(args: argparse.Namespace, paths: Iterable[Path], inputs: Iterable[Path | None] = ()) -> None:
    """Call before any work. A file is replaced only under --overwrite, and an input or a checkpoint never."""
    checkpoints = map(vars(args).get, ("checkpoint", "vocoder"))
    protected = {identity(path) for path in (*checkpoints, *inputs) if path}
    for path in paths:
        try:
            path.stat()  # which also refuses a path through a file
        except FileNotFoundError:
            continue
        if not path.is_file():
            raise InputError(f"{path}: is a folder, a device or a pipe; choose another name")
        if identity(path) in protected or path.resolve().suffix.lower() in CHECKPOINT_ENDINGS:
            raise InputError(f"{path}: is an input or a checkpoint, and would be replaced; choose another place")
        if not args.overwrite:
            raise InputError(f"{path} exists; add --overwrite to replace it")


def for_each(
    args: argparse.Namespace,
    endings: Sequence[str],
    work: Callable[[Utterance, list[Path]], None],
    other_endings: Sequence[str] = (),
    more_outputs: Callable[[list[Utterance]], Iterable[Path]] = lambda utterances: (),
) -> None:
    """Call `work(utterance, paths)` for all of `args.inputs`, with a path in `args.out` for each of `endings`.

    A bad file is reported, the rest are done, and the command then exits 2. Files with `other_endings` are not audio,
    and are passed on as they are. `more_outputs` names any further files that the command writes.
    """
    utterances = _gather(args.inputs, other_endings)
    outputs = [[args.out / f"{utterance.name}{ending}" for ending in endings] for utterance in utterances]
    every_output = [*more_outputs(utterances), *(path for paths in outputs for path in paths)]
    check_outputs(args, every_output, [*args.inputs, *(utterance.path for utterance in utterances)])
    for path, count in Counter(every_output).items():
        if count > 1:  # such as a.context.npy, from both a.wav and a.context.wav
            raise InputError(f"{path}: two inputs would write it; rename one")

    for utterance, paths in zip(utterances, outputs, strict=True):
        try:
            work(utterance, paths)
        except BrokenPipeError:
            raise
        except (InputError, OSError) as error:
            left_out(describe(error))


def _gather(paths: Sequence[Path], other_endings: Sequence[str]) -> list[Utterance]:
    """The utterances of files, folders and lists, with names that differ even in case."""
    utterances = []
    for path in paths:
        if path.suffix.lower() in other_endings:
            utterances.append(Utterance(path.stem, path))
            continue
        try:
            corpus = read_corpus(path)
        except (InputError, OSError) as error:
            left_out(describe(error))
            continue
        found = corpus.utterances + corpus.noise
        utterances += found
        if path.is_dir() and any(u.listed for u in found):
            taken = {identity(file) for u in found for file in (u.path, *u.sources)}
            if unlisted := [file for file in audio_under(path) if identity(file) not in taken]:
                left_out(f"{path}: its list lacks {len(unlisted)} recordings, such as {unlisted[0]}; give their paths")
        for line in corpus.skipped:
            left_out(line)
        for note in corpus.notes:
            warn(note)

    named: dict[str, Utterance] = {}
    for utterance in utterances:
        name = stem = " ".join(utterance.name.replace("\t", " ").splitlines())  # a name is one cell of a table
        copies = 1
        while name.casefold() in named:
            copies += 1
            name = f"{stem}-{copies}"
        if copies > 1:
            warn(f"{utterance.path}: another input is also called {stem}; this one's output is {name}")
        named[name.casefold()] = replace(utterance, name=name)
    return list(named.values())


def stream(utterance: Utterance) -> tuple[Iterator[np.ndarray], int]:
    """Blocks (samples, channels), and their rate."""
    return audio.stream(utterance.path, utterance.start_s, utterance.end_s)
