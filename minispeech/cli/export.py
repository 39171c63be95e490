"""Write a keyword model as streaming ONNX."""

import argparse
from pathlib import Path

from .. import flags
from ..export import export
from . import common


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **common.CHECKPOINT)
    add("--out", type=Path, metavar="FILE", help="the graph (default: beside the checkpoint)")
    add("--channels", type=flags.COUNT, default=1, help="keywords: microphones (default: 1)")
    add("--audio", action="store_true", help="keywords: samples in and events out (default: the network alone)")
    add("--overwrite", **common.OVERWRITE)


def run(args: argparse.Namespace) -> None:
    out = args.out or args.checkpoint.with_suffix(".onnx")
    common.check_outputs(args, [out])
    export(args.checkpoint, out, args.channels, audio=args.audio)
    print(out)
