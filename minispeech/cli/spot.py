"""Find keywords. The INPUT - is 16-bit PCM from a pipe."""

import argparse
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, flags, spot
from ..errors import optional
from ..plot import plot_det
from . import inputs, options


def _threshold(text: str) -> tuple[str, float]:
    keyword, _, value = text.rpartition("=")
    return keyword, flags.number(float, 0, 1, above=True)(value)


THRESHOLD: options.Option = dict(
    type=_threshold, action="append", metavar="[WORD=]SCORE", help="0 to 1; repeatable (default: the checkpoint's)"
)
EVALUATE_FLAGS = {
    "--threshold": THRESHOLD,
    "--negatives": dict(type=Path, nargs="+", metavar="CORPUS", help="keywords: audio without them (default: none)"),
    "--det": dict(type=Path, metavar="PNG", help="keywords: draw misses against false alarms (default: no picture)"),
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("inputs", **options.INPUTS)
    add("--device", **options.DEVICE)
    add("--threshold", **THRESHOLD)
    add("--rate", type=flags.COUNT, default=16000, metavar="HZ", help="of standard input (default: 16000)")
    add("--channels", type=flags.COUNT, default=1, help="of standard input (default: 1)")


def _pcm(channels: int) -> Iterator[np.ndarray]:
    """Signed 16-bit little-endian samples from standard input, as soon as they come."""
    held = b""
    while data := sys.stdin.buffer.read1(2**16):  # type: ignore[union-attr]
        held += data
        whole = len(held) - len(held) % (2 * channels)
        yield np.frombuffer(held[:whole], "<i2").reshape(-1, channels)
        held = held[whole:]


def _detector(args: argparse.Namespace) -> spot.Detector:
    given = dict(args.threshold or [])
    everywhere = given.pop("", None)
    if everywhere is not None:
        given = dict.fromkeys(spot.Detector(args.checkpoint).keywords, everywhere) | given
    return spot.Detector(args.checkpoint, args.device, thresholds=given)


def run(args: argparse.Namespace) -> None:
    detector = _detector(args)

    def report(file: str, waves: Iterator[np.ndarray], rate: int, offset_s: float = 0.0) -> None:
        for event in detector.stream(waves, rate):
            times = dict(start=round(event.start + offset_s, 3), end=round(event.end + offset_s, 3))
            print(json.dumps(dict(file=file, **event._asdict()) | times), flush=True)

    if Path("-") in args.inputs:
        audio.check_format(args.rate, args.channels, "standard input")
        report("-", _pcm(args.channels), args.rate)
    files = [path for path in args.inputs if path != Path("-")]
    inputs.for_each(files, lambda u, _: report(str(u.path), *inputs.stream(u), u.start_s))


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    if args.det:
        optional("matplotlib", "plots")
    scores = spot.evaluate(_detector(args), args.data, *args.negatives or [])
    if args.det:
        plot_det(scores, args.det)
    return scores
