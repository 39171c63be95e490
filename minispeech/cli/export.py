"""Write a keyword model as streaming ONNX."""

import argparse
from pathlib import Path

from .. import audio, flags
from ..errors import InputError, say
from ..export import export
from . import options


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("--out", type=Path, metavar="FILE", help="the graph (default: beside the checkpoint)")
    add("--channels", type=flags.number(int, 1, audio.MAX_CHANNELS), default=1, help="microphones (default: 1)")


def run(args: argparse.Namespace) -> None:
    out = args.out or args.checkpoint.with_suffix(".onnx")
    if out.resolve() == args.checkpoint.resolve():
        raise InputError(f"{out}: is the checkpoint; choose another --out")
    say(f"onnxruntime matches torch to {export(args.checkpoint, out, args.channels):.1g}")
    print(out)
