"""Separate a mixture into a file for each speaker."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, flags, separate
from ..data.corpus import Utterance
from ..errors import InputError, say
from ..separate import DEFAULT_SNR_DB, MAX_PASSES, MAX_SPEAKERS
from . import inputs, options
from .inputs import Output
from .outputs import Outputs

EVALUATE_FLAGS: dict[str, options.Option] = {
    "--noise": dict(type=Path, nargs="+", metavar="DIR", help="separation: recordings of noise to add (default: none)"),
    "--snr": dict(
        type=flags.number(float, -30, 60),
        metavar="DB",
        help=f"separation: how far --noise lies below the speech (default: {DEFAULT_SNR_DB:g})",
    ),
    "--reverb": dict(type=flags.SHARE, metavar="SHARE", help="separation: of mixtures put in a room (default: 0)"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("inputs", **options.INPUTS)
    add("--out", **options.OUT)
    add("--device", **options.DEVICE)
    add("--seed", **options.SEED)
    add("--speakers", type=flags.number(int, 2, MAX_SPEAKERS), metavar="N", help="how many (default: as in training)")
    add("--hard", action="store_true", help="give each bin to one speaker (default: soft masks)")
    add("--passes", type=flags.number(int, 1, MAX_PASSES), metavar="N", help="to average (default: the model's own)")
    add("--masks", action="store_true", help="also write STEM_masks.npy: speakers, frames, bins (default: off)")
    add("--picture", action="store_true", help="also draw the first 4 s as STEM.png (default: off)")
    add("--overwrite", **options.OVERWRITE)


def run(args: argparse.Namespace) -> None:
    separator = separate.Separator(
        args.checkpoint, args.device, speakers=args.speakers, hard=args.hard, seed=args.seed, passes=args.passes
    )

    def work(utterance: Utterance, output: Output) -> None:
        # Every path is claimed before the slow work, so that a refusal comes at once and changes no file.
        waves, rate = inputs.stream(utterance)
        paths = [output(f"_s{k + 1}.wav") for k in range(separator.speakers)]
        masks_path = output("_masks.npy") if args.masks else None
        picture_path = output(".png") if args.picture else None

        masks: list[np.ndarray] = []
        audio.write_channels(paths, separator.stream(waves, rate, masks if masks_path else None), rate)
        if masks_path:
            np.save(masks_path, np.concatenate(masks, 1))
        if picture_path:
            waves, _ = inputs.stream(utterance)
            separator.picture(picture_path, next(waves), rate)

        # An earlier run with more speakers must not leave its extra outputs among these.
        spare = range(separator.speakers + 1, MAX_SPEAKERS + 1)
        outputs.remove_earlier(args.out / f"{utterance.name}_s{k}.wav" for k in spare)

    with Outputs(args) as outputs:
        inputs.for_each(args.inputs, work, args.out, outputs)
    say(f"the separated audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    if args.snr is not None and not args.noise:
        raise InputError("--snr is the level of the noise; give --noise DIR too")
    return separate.evaluate(
        separate.Separator(args.checkpoint, args.device),
        args.data,
        args.cache,
        noise=args.noise or (),
        snr_db=DEFAULT_SNR_DB if args.snr is None else args.snr,
        reverb=args.reverb or 0.0,
    )
