"""Turn audio into discrete units, 50 a second."""

import argparse
import contextlib
from pathlib import Path
from typing import Any

import numpy as np

from .. import encode
from ..data.corpus import Utterance
from ..errors import say
from . import inputs, options
from .inputs import Output

EVALUATE_FLAGS = {
    "--items": dict(type=Path, metavar="FILE", help="units: ZeroSpeech items for ABX (default: CORPUS.item, if any)"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("inputs", **options.INPUTS)
    add("--out", **options.OUT)
    add("--device", **options.DEVICE)
    add("--context", action="store_true", help="also write STEM.context.npy (default: off)")
    add("--unquantized", action="store_true", help="also write STEM.unquantized.npy (default: off)")
    add("--merge", action="store_true", help="also write merged.txt, of UNIT:FRAMES runs (default: off)")
    add("--zerospeech", action="store_true", help="also write zerospeech/STEM.txt, a vector a line (default: off)")


def run(args: argparse.Namespace) -> None:
    encoder = encode.UnitEncoder(args.checkpoint, args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lists: dict[str, Any] = {}

        def write_line(file_name: str, name: str, items: list[Any]) -> None:
            if file_name not in lists:  # opened late, so that a command that fails loses no earlier result
                file = (args.out / file_name).open("w", encoding="utf-8", errors="backslashreplace")
                lists[file_name] = stack.enter_context(file)
            lists[file_name].write(f"{name}\t{' '.join(map(str, items))}\n")

        def work(utterance: Utterance, output: Output) -> None:
            result = encoder.stream(*inputs.stream(utterance), context=args.context, unquantized=args.unquantized)
            np.save(output(".npy"), result.vectors)
            for kind, array in (("context", result.context), ("unquantized", result.unquantized)):
                if array is not None:
                    np.save(output(f".{kind}.npy"), array)
            if args.zerospeech:
                (path := args.out / "zerospeech" / f"{utterance.name}.txt").parent.mkdir(parents=True, exist_ok=True)
                np.savetxt(path, result.vectors, "%.8f")
            write_line("units.txt", utterance.name, result.units.tolist())
            if args.merge:
                runs = [f"{unit}:{frames}" for unit, frames in encode.merge_runs(result.units)]
                write_line("merged.txt", utterance.name, runs)

        inputs.for_each(args.inputs, work, args.out)
    say(f"the units are in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return encode.evaluate(encode.UnitEncoder(args.checkpoint, args.device), args.data, args.items)
