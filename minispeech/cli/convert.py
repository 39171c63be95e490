"""Say a recording again in another voice."""

import argparse
from typing import Any

from .. import audio, convert, flags
from ..convert import Converter
from ..data.clips import speaker_id
from ..data.corpus import Utterance
from ..errors import say
from . import inputs, options
from .inputs import Output
from .outputs import Outputs

EVALUATE_FLAGS = {"--vocoder": options.VOCODER}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("inputs", **options.INPUTS)
    add("--out", **options.OUT)
    add("--overwrite", **options.OVERWRITE)
    add("--device", **options.DEVICE)
    add("--seed", **options.SEED)
    add("--speaker", help="whose voice; use only one whose owner agrees (default: the only one)")
    add("--vocoder", **options.VOCODER)
    add("--pitch", type=flags.number(float, -24, 24), default=0.0, help="semitones up or down (default: 0)")


def run(args: argparse.Namespace) -> None:
    converter = Converter(args.checkpoint, args.device, vocoder=args.vocoder, semitones=args.pitch, seed=args.seed)
    speaker_id(args.speaker, converter.speakers)  # an unknown speaker is refused once, before anything is read

    def work(utterance: Utterance, output: Output) -> None:
        waves, rate = inputs.stream(utterance)
        audio.write_stream(output(".wav"), converter.stream(waves, rate, args.speaker), converter.rate)

    with Outputs(args) as outputs:
        inputs.for_each(args.inputs, work, args.out, outputs)
    say(f"the converted audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return convert.evaluate(Converter(args.checkpoint, args.device, vocoder=args.vocoder), args.data)
