"""Draw and compare training curves."""

import argparse
from pathlib import Path

from ..errors import InputError
from ..plot import plot_runs
from . import options
from .outputs import Outputs


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    add("--out", type=Path, metavar="PNG", help="the picture (default: curves.png in the first run)")
    add("--overwrite", **options.OVERWRITE)


def run(args: argparse.Namespace) -> None:
    out = args.out or args.runs[0] / "curves.png"
    for folder in args.runs:
        if not folder.is_dir():
            raise InputError(f"{folder}: no such folder, so no log.jsonl; give a run folder")
    with Outputs(args) as outputs:
        plot_runs(args.runs, outputs.claim(out))
    print(out)
