"""Separate a mixture into a file for each speaker, or take the noise out of speech."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, diarize, flags, separate
from ..checkpoint import replacing
from ..data.corpus import Utterance
from ..errors import InputError, say
from . import common

EVALUATE_FLAGS: dict[str, common.Option] = {
    "--noise": {
        "type": Path, "nargs": "+", "action": "extend", "metavar": "DIR", "help": "separation: to add (default: none)"
    },
    "--snr": {"type": flags.number(float, -100), "metavar": "DB", "help": "separation: of --noise (default: 10)"},
    "--reverb": {"type": flags.SHARE, "metavar": "SHARE", "help": "separation: of mixtures put in a room (default: 0)"},
}  # fmt: skip


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_shared(parser, "checkpoint", "inputs", "--out", "--device", "--seed", "--overwrite")
    add = parser.add_argument
    add("--speakers", type=int, metavar="N", help="up to 6; 1 only removes noise (default: as in training)")
    add("--rttm", action="store_true", help="also write who speaks when, as STEM.rttm (default: off)")
    add("--hard", action="store_true", help="give each bin to one speaker (default: soft masks)")
    add("--passes", type=flags.COUNT, metavar="N", help="to average (default: the model's own)")
    add("--masks", action="store_true", help="also write STEM_masks.npy: speakers, frames, bins (default: off)")
    add("--picture", action="store_true", help="also draw the first 4 s as STEM.png (default: off)")


def run(args: argparse.Namespace) -> None:
    separator = separate.Separator(
        args.checkpoint, args.device, speakers=args.speakers, hard=args.hard, seed=args.seed, passes=args.passes
    )
    *endings, surplus = (f"_s{k + 1}.wav" for k in range(separator.speakers + 1))
    endings += [".rttm"] * args.rttm + ["_masks.npy"] * args.masks + [".png"] * args.picture

    def work(utterance: Utterance, paths: list[Path]) -> None:
        stale = args.out / f"{utterance.name}{surplus}"
        if stale.exists():
            raise InputError(f"{stale}: would pass for one of the new outputs; remove it, or give another --out")
        if args.picture:
            waves, rate = common.stream(utterance)
            separator.window.picture(paths.pop(), next(waves), rate)
        masks: list[np.ndarray] | None = [] if args.masks else None
        waves, rate = common.stream(utterance)
        outputs = separator.stream(waves, rate, masks)
        diarizer = diarize.Diarizer(rate)
        audio.write_channels(paths[: separator.speakers], diarizer.listen(outputs) if args.rttm else outputs, rate)
        if masks:
            with replacing(paths.pop()) as temporary:
                np.save(temporary, np.hstack(masks))
        if args.rttm:
            with replacing(paths.pop()) as temporary:
                temporary.write_text(diarize.rttm(diarizer.turns(), Path(utterance.name).name), "utf-8")

    common.for_each(args, endings, work)
    say(f"the separated audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    if args.snr is not None and not args.noise:
        raise InputError("--snr is the level of the noise; give --noise DIR too")
    separator = separate.Separator(args.checkpoint, args.device)
    snr_db = 10 if args.snr is None else args.snr
    return separate.evaluate(separator, args.data, args.cache, noise=args.noise, snr_db=snr_db, reverb=args.reverb)
