"""Write a keyword model as streaming ONNX, or a FastSpeech model as a voice for Piper."""

import argparse
from pathlib import Path

from .. import flags, pretrained
from ..errors import InputError
from ..export import kws, piper
from . import common


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--out", type=Path, metavar="FILE", help="the graph (default: beside the checkpoint)")
    add("--channels", type=flags.COUNT, default=1, help="keywords: microphones (default: 1)")
    add("--audio", action="store_true", help="keywords: samples in and events out (default: the network alone)")
    add("--vocoder", default="shipped", metavar="CHECKPOINT", help="voices: the one to put inside (default: shipped)")
    common.add_shared(parser, "checkpoint", "--overwrite")


def run(args: argparse.Namespace) -> None:
    out = args.out or args.checkpoint.with_suffix(".onnx")
    common.check_outputs(args, [out, Path(f"{out}.json")])
    is_voice = str(args.checkpoint) == "shipped" or pretrained.load(args.checkpoint)["task"] == "tts"
    has_keyword_flags = args.audio or args.channels > 1
    has_voice_flags = args.vocoder != "shipped"
    has_wrong_flags = has_keyword_flags if is_voice else has_voice_flags
    if has_wrong_flags:
        raise InputError(f"{args.checkpoint}: --audio and --channels are for keywords, and --vocoder for voices")
    if is_voice:
        piper.export(args.checkpoint, out, args.vocoder)
    else:
        kws.export(args.checkpoint, out, args.channels, audio=args.audio)
    print(out)
