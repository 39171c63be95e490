"""Draw and compare training curves."""

import argparse
from pathlib import Path

from ..plot import plot_runs


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    add("--out", type=Path, metavar="PNG", help="the picture (default: curves.png in the first run)")


def run(args: argparse.Namespace) -> None:
    plot_runs(args.runs, out := args.out or args.runs[0] / "curves.png")
    print(out)
