"""Turn audio into discrete units, 50 a second."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from .. import encode
from ..checkpoint import replacing
from ..data.corpus import Utterance
from ..errors import say
from . import common

EVALUATE_FLAGS = {
    "--items": {"type": Path, "metavar": "FILE", "help": "units: ZeroSpeech items for ABX (default: CORPUS.item)"},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_shared(parser, "checkpoint", "inputs", "--out", "--device", "--overwrite")
    add = parser.add_argument
    add("--context", action="store_true", help="also write STEM.context.npy (default: off)")
    add("--unquantized", action="store_true", help="also write STEM.unquantized.npy (default: off)")
    add("--merge", action="store_true", help="also write merged.txt, of UNIT:FRAMES runs (default: off)")
    add("--zerospeech", action="store_true", help="also write zerospeech/STEM.txt, a vector a line (default: off)")


def run(args: argparse.Namespace) -> None:
    encoder = encode.UnitEncoder(args.checkpoint, args.device)
    # The fields of an `Encoding` that are asked for; and the lists, which get a line an input.
    more = ["context"] * args.context + ["unquantized"] * args.unquantized
    units, merged = args.out / "units.txt", args.out / "merged.txt"
    lists: dict[Path, list[str]] = {units: [], merged: []} if args.merge else {units: []}

    def zerospeech_file(utterance: Utterance) -> Path:
        return args.out / "zerospeech" / f"{utterance.name}.txt"

    def more_outputs(utterances: list[Utterance]) -> list[Path]:
        return [*lists, *map(zerospeech_file, utterances if args.zerospeech else [])]

    def work(utterance: Utterance, paths: list[Path]) -> None:
        result = encoder.stream(*common.stream(utterance), context=args.context, unquantized=args.unquantized)
        for path, field in zip(paths, ["vectors", *more], strict=True):
            with replacing(path) as temporary:
                np.save(temporary, getattr(result, field))
        if args.zerospeech:
            with replacing(zerospeech_file(utterance)) as temporary:
                np.savetxt(temporary, result.vectors, "%.8f")
        lists[units].append(f"{utterance.name}\t{' '.join(map(str, result.units))}\n")
        if args.merge:
            runs = (f"{unit}:{frames}" for unit, frames in encode.merge_runs(result.units))
            lists[merged].append(f"{utterance.name}\t{' '.join(runs)}\n")

    try:
        common.for_each(args, [".npy", *(f".{name}.npy" for name in more)], work, more_outputs=more_outputs)
    finally:  # after a bad file or Ctrl-C, the lists still hold all that was done
        for path, lines in lists.items():
            if lines:
                with replacing(path) as temporary:
                    temporary.write_text("".join(lines), "utf-8", errors="backslashreplace")
    if lists[units]:
        say(f"the units are in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return encode.evaluate(encode.UnitEncoder(args.checkpoint, args.device), args.data, args.items)
