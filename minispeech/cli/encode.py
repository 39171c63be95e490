"""Turn audio into discrete units, 50 a second."""

import argparse
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, encode
from ..data.corpus import Utterance
from ..errors import say
from . import inputs, options
from .inputs import Output
from .outputs import Outputs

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
    add("--overwrite", **options.OVERWRITE)


class _UnitList:
    """A file of NAME<tab>ITEMS lines. Lines of earlier calls stay, unless this call encodes the same name."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.lines: dict[bytes, bytes] = {}

    def add(self, name: str, items: Iterable[object]) -> None:
        line = f"{name}\t{' '.join(map(str, items))}".encode(errors="backslashreplace")
        self.lines[line.partition(b"\t")[0]] = line

    def save(self) -> None:
        if not self.lines:
            return
        earlier = self.path.read_bytes().splitlines() if self.path.exists() else []
        lines = {line.partition(b"\t")[0]: line for line in earlier} | self.lines
        with audio.replacing(self.path) as partial, partial.open("wb") as file:
            file.writelines(line + os.linesep.encode() for line in lines.values())
        if len(lines) > len(self.lines):
            say(f"note: {self.path} also keeps {len(lines) - len(self.lines)} lines of earlier calls")


def run(args: argparse.Namespace) -> None:
    encoder = encode.UnitEncoder(args.checkpoint, args.device)
    with Outputs(args, inputs=args.inputs) as outputs:
        units = _UnitList(outputs.claim(args.out / "units.txt"))
        merged = _UnitList(outputs.claim(args.out / "merged.txt")) if args.merge else None

        def work(utterance: Utterance, output: Output) -> None:
            waves, rate = inputs.stream(utterance)
            result = encoder.stream(waves, rate, context=args.context, unquantized=args.unquantized)
            np.save(output(".npy"), result.vectors)
            if result.context is not None:
                np.save(output(".context.npy"), result.context)
            if result.unquantized is not None:
                np.save(output(".unquantized.npy"), result.unquantized)
            if args.zerospeech:
                np.savetxt(outputs.claim(args.out / "zerospeech" / f"{utterance.name}.txt"), result.vectors, "%.8f")
            units.add(utterance.name, result.units.tolist())
            if merged:
                merged.add(utterance.name, (f"{unit}:{frames}" for unit, frames in encode.merge_runs(result.units)))

        try:
            inputs.for_each(args.inputs, work, args.out, outputs)
        finally:  # after a bad file or Ctrl-C, the lists still hold all that was done
            units.save()
            if merged:
                merged.save()
    say(f"the units are in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return encode.evaluate(encode.UnitEncoder(args.checkpoint, args.device), args.data, args.items)
