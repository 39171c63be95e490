"""Find keywords. The INPUT - is a pipe of WAV, or of 16-bit samples."""

import argparse
import glob
import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, flags, spot
from ..data.corpus import Utterance
from ..errors import InputError, optional
from ..plot import plot_det
from . import common

SAVED_BEFORE_S = 0.7  # of audio before an event, in its clip
SAVED_AFTER_S = 0.2
REMEMBERED_S = 10  # longer than the longest keyword, the latency and SAVED_BEFORE_S together
CLIP_ENDING = "-[0-9]*.[0-9][0-9].wav"  # after the input's name: the event's start


def threshold(text: str) -> tuple[str, float]:
    keyword, _, score = text.rpartition("=")
    return keyword, float(score)


THRESHOLD: common.Option = {
    "type": threshold,
    "action": "append",
    "metavar": "[WORD=]SCORE",
    "help": "0 to 1; repeatable (default: the checkpoint's)",
}
EVALUATE_FLAGS = {
    "--threshold": THRESHOLD,
    "--negatives": {
        "type": Path,
        "nargs": "+",
        "action": "extend",
        "metavar": "CORPUS",
        "help": "keywords: audio without them (default: none)",
    },
    "--det": {"type": Path, "metavar": "PNG", "help": "keywords: draw misses against false alarms (default: none)"},
}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--threshold", **THRESHOLD)
    add("--rate", type=flags.COUNT, default=16000, metavar="HZ", help="of bare samples in the pipe (default: 16000)")
    add("--channels", type=flags.COUNT, default=1, help="of bare samples in the pipe (default: 1)")
    add("--best", action="store_true", help="only each input's likeliest keyword, however low (default: every event)")
    add("--save", type=Path, metavar="DIR", help="keep the audio of each event there (default: keep none)")
    add("checkpoint", type=Path, metavar="CHECKPOINT", help="such as RUN/best.pt, from train_kws.py")
    common.add_shared(parser, "inputs", "--device", "--overwrite")


def run(args: argparse.Namespace) -> None:
    if args.best and (args.threshold or args.save):
        raise InputError("--best labels whole inputs, whatever their scores; leave out --threshold and --save")
    detector = _detector(args)

    def listen(source: Utterance, waves: Iterator[np.ndarray], rate: int) -> None:
        if args.save:
            waves = recent = _Remembering(waves, rate)
        for event in [detector.best(waves, rate)] if args.best else detector.stream(waves, rate):
            if not event:
                raise InputError(f"{source.path}: too short to hold a keyword; give at least half a second")
            start, end = (round(source.start_s + seconds, 3) for seconds in (event.start, event.end))
            if args.save:
                path = args.save / f"{source.name}-{start:.2f}.wav"
                common.check_outputs(args, [path])
                audio.write(path, recent.around(event), rate)
            line = {
                "file": str(source.path),
                "keyword": event.keyword,
                "start": start,
                "end": end,
                "score": event.score,
            }
            print(json.dumps(line), flush=True)

    def earlier_clips(utterances: list[Utterance]) -> Iterator[Path]:
        """Which clips will be written is not known yet, so any that these inputs could give is in the way."""
        for utterance in utterances if args.save else ():
            yield from args.save.glob(f"{glob.escape(utterance.name)}{CLIP_ENDING}")

    if common.PIPE in args.inputs:
        args.inputs.remove(common.PIPE)
        pipe: Any = sys.stdin.buffer
        listen(
            Utterance(time.strftime("%Y-%m-%d-%H%M%S"), common.PIPE), *audio.read_pipe(pipe, args.rate, args.channels)
        )
    common.for_each(args, [], lambda file, _: listen(file, *common.stream(file)), more_outputs=earlier_clips)


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    if args.det:
        optional("matplotlib", "plots")
        common.check_outputs(args, [args.det])
    scores = spot.evaluate(_detector(args), args.data, *args.negatives or [])
    if args.det:
        plot_det(scores, args.det)
    return scores


def _detector(args: argparse.Namespace) -> spot.Detector:
    given = dict(args.threshold or [])
    detector = spot.Detector(args.checkpoint, args.device, thresholds=given.pop("", None))
    detector.set_thresholds(given)
    return detector


class _Remembering(Iterator[np.ndarray]):
    """Passes a stream on and keeps its latest audio, so that an event can be cut out once it is known."""

    recent: np.ndarray

    def __init__(self, waves: Iterator[np.ndarray], rate: int) -> None:
        self.waves = waves
        self.rate = rate
        self.n_samples = 0

    def __next__(self) -> np.ndarray:
        wave = next(self.waves)
        earlier = self.recent[-REMEMBERED_S * self.rate :] if self.n_samples else wave[:0]
        self.recent = np.concatenate([earlier, wave])
        self.n_samples += len(wave)
        return wave

    def around(self, event: spot.Event) -> np.ndarray:
        first = self.n_samples - len(self.recent)
        start = round((event.start - SAVED_BEFORE_S) * self.rate) - first
        end = round((event.end + SAVED_AFTER_S) * self.rate) - first
        return self.recent[max(start, 0) : end]
