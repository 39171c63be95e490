"""Say a recording again in another voice."""

import argparse
from pathlib import Path
from typing import Any

from .. import audio, convert, flags
from ..convert import Converter
from ..data.clips import speaker_id
from ..data.corpus import Utterance
from ..errors import say
from . import common

EVALUATE_FLAGS = {"--vocoder": common.VOCODER}


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_shared(parser, "checkpoint", "inputs", "--out", "--vocoder", "--overwrite", "--device", "--seed")
    add = parser.add_argument
    add("--speaker", help="whose voice; use only one whose owner agrees (default: the only one)")
    add("--pitch", type=flags.number(float, -24, 24), default=0.0, help="semitones up or down (default: 0)")


def run(args: argparse.Namespace) -> None:
    converter = Converter(args.checkpoint, args.device, vocoder=args.vocoder, semitones=args.pitch, seed=args.seed)
    speaker_id(args.speaker, converter.speakers)  # an unknown speaker is refused once, before anything is read

    def work(utterance: Utterance, paths: list[Path]) -> None:
        loudest = convert.loudest_db(*common.stream(utterance))
        waves = converter.stream(*common.stream(utterance), args.speaker, loudest)
        audio.write_stream(paths[0], waves, converter.rate)

    common.for_each(args, [".wav"], work)
    say(f"the converted audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return convert.evaluate(Converter(args.checkpoint, args.device, vocoder=args.vocoder), args.data)
