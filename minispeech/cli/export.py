"""Write a keyword model as streaming ONNX."""

import argparse
from pathlib import Path

from .. import audio, flags
from ..errors import say
from ..export import export
from . import options
from .outputs import Outputs


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("--out", type=Path, metavar="FILE", help="the graph (default: beside the checkpoint)")
    add("--channels", type=flags.number(int, 1, audio.MAX_CHANNELS), default=1, help="microphones (default: 1)")
    add("--audio", action="store_true", help="samples in and keywords out (default: features in and posteriors out)")
    add("--overwrite", **options.OVERWRITE)


def run(args: argparse.Namespace) -> None:
    with Outputs(args) as outputs:
        out = outputs.claim(args.out or args.checkpoint.with_suffix(".onnx"))
        difference = export(args.checkpoint, out, args.channels, audio=args.audio)
    say(f"onnxruntime matches torch to {difference:.1g}")
    print(out)
