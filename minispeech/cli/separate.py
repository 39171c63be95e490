"""Separate a mixture into a file for each speaker."""

import argparse
from typing import Any

import numpy as np

from .. import audio, flags, separate
from ..data.corpus import Utterance
from ..errors import say
from ..separate import MAX_SPEAKERS
from . import inputs, options
from .inputs import Output

EVALUATE_FLAGS: dict[str, options.Option] = {}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("inputs", **options.INPUTS)
    add("--out", **options.OUT)
    add("--device", **options.DEVICE)
    add("--seed", **options.SEED)
    add("--speakers", type=flags.number(int, 2, MAX_SPEAKERS), metavar="N", help="how many (default: as in training)")
    add("--hard", action="store_true", help="give each bin to one speaker (default: soft masks)")
    add("--masks", action="store_true", help="also write STEM_masks.npy: speakers, frames, bins (default: off)")
    add("--picture", action="store_true", help="also draw the first 4 s as STEM.png (default: off)")


def run(args: argparse.Namespace) -> None:
    separator = separate.Separator(args.checkpoint, args.device, speakers=args.speakers, hard=args.hard, seed=args.seed)

    def work(utterance: Utterance, output: Output) -> None:
        waves, rate = inputs.stream(utterance)
        if rate > separator.rate:
            say(f"note: {utterance.path}: the model hears up to {separator.rate // 2} Hz; outputs lack what is above")
        masks: list[np.ndarray] | None = [] if args.masks else None
        paths = [output(f"_s{k + 1}.wav") for k in range(separator.speakers)]
        audio.write_channels(paths, separator.stream(waves, rate, masks), rate)
        if masks is not None:
            np.save(output("_masks.npy"), np.concatenate(masks, 1))
        if args.picture:
            separator.picture(output(".png"), next(inputs.stream(utterance)[0]), rate)

    inputs.for_each(args.inputs, work, args.out)
    say(f"the separated audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return separate.evaluate(separate.Separator(args.checkpoint, args.device), args.data, args.cache)
