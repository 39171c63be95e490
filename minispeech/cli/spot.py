"""Find keywords. The INPUT - is a pipe of WAV, or of 16-bit samples."""

import argparse
import json
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, flags, spot
from ..data.corpus import Utterance
from ..data.kws.report import threshold_warnings
from ..errors import InputError, optional, warn
from ..plot import plot_det
from . import inputs, options
from .outputs import Outputs

PIPE = Path("-")
SAVED_BEFORE_S = 0.7  # of audio before an event, in its clip
SAVED_AFTER_S = 0.2
REMEMBERED_S = 10  # longer than the longest keyword, the latency and SAVED_BEFORE_S together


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
    add("--rate", type=flags.COUNT, metavar="HZ", help="of samples on standard input (default: 16000)")
    add("--channels", type=flags.COUNT, help="of samples on standard input (default: 1)")
    add("--best", action="store_true", help="only each input's likeliest keyword, however low (default: every event)")
    add("--save", type=Path, metavar="DIR", help="keep the audio of each event there (default: keep none)")
    add("--overwrite", **options.OVERWRITE)


def run(args: argparse.Namespace) -> None:
    if args.best and (args.threshold or args.save):
        raise InputError("--best labels whole inputs, whatever their scores; leave out --threshold and --save")
    detector = _detector(args)

    def listen(file: str, waves: Iterator[np.ndarray], rate: int, offset_s: float, output: inputs.Output) -> None:
        recent = _Recent(rate)
        events = _best(detector, file, waves, rate) if args.best else detector.stream(recent.keeping(waves), rate)
        for event in events:
            times = dict(start=round(event.start + offset_s, 3), end=round(event.end + offset_s, 3))
            if args.save:
                clip = recent.between(event.start - SAVED_BEFORE_S, event.end + SAVED_AFTER_S)
                audio.write(output(f"-{times['start']:.2f}.wav"), clip, rate)
            print(json.dumps(dict(file=file, **event._asdict()) | times), flush=True)

    def listen_to_file(utterance: Utterance, output: inputs.Output) -> None:
        waves, rate = inputs.stream(utterance)
        listen(str(utterance.path), waves, rate, utterance.start_s, output)

    with Outputs(args) as outputs:
        if PIPE in args.inputs:
            began = time.strftime("%Y-%m-%d-%H%M%S")
            waves, rate = _pipe(args)
            listen("-", waves, rate, 0.0, lambda ending: outputs.claim(args.save / (began + ending)))
        elif args.rate or args.channels:
            warn("--rate and --channels are only for standard input; a file gives its own")
        files = [path for path in args.inputs if path != PIPE]
        inputs.for_each(files, listen_to_file, args.save or Path(), outputs)


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    with Outputs(args) as outputs:
        if args.det:
            optional("matplotlib", "plots")
            outputs.claim(args.det)
        scores = spot.evaluate(_detector(args), args.data, *args.negatives or [])
        if args.det:
            plot_det(scores, args.det)
    return scores


def _detector(args: argparse.Namespace) -> spot.Detector:
    given = dict(args.threshold or [])
    for_all = given.pop("", None)
    if for_all is not None:
        given = dict.fromkeys(spot.Detector(args.checkpoint).keywords, for_all) | given
    detector = spot.Detector(args.checkpoint, args.device, thresholds=given)
    if not given and not getattr(args, "best", False):
        for line in threshold_warnings(detector.thresholds):
            warn(f"{args.checkpoint}: {line}")
    return detector


def _pipe(args: argparse.Namespace) -> tuple[Iterator[np.ndarray], int]:
    pipe: Any = sys.stdin.buffer
    waves, rate = audio.read_pipe(pipe, args.rate or 16000, args.channels or 1)
    if args.rate not in (None, rate):
        warn(f"standard input is a WAV stream at {rate} Hz, so --rate {args.rate} is not used")
    return waves, rate


def _best(detector: spot.Detector, file: str, waves: Iterator[np.ndarray], rate: int) -> Iterable[spot.Event]:
    event = detector.best(waves, rate)
    if event is None:
        raise InputError(f"{file}: too short to hold a keyword; give at least half a second")
    return [event]


class _Recent:
    """The latest audio of a stream, for cutting out an event once it is known."""

    def __init__(self, rate: int) -> None:
        self.rate = rate
        self.blocks: list[np.ndarray] = []
        self.first = 0  # the sample at which blocks[0] begins
        self.length = 0

    def keeping(self, waves: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        for wave in waves:
            while self.blocks and self.length - len(self.blocks[0]) > REMEMBERED_S * self.rate:
                dropped = len(self.blocks.pop(0))
                self.first += dropped
                self.length -= dropped
            self.blocks.append(wave)
            self.length += len(wave)
            yield wave

    def between(self, start_s: float, end_s: float) -> np.ndarray:
        start = max(round(start_s * self.rate) - self.first, 0)
        end = round(end_s * self.rate) - self.first
        return np.concatenate(self.blocks)[start:end]
