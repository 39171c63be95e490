"""Put a checkpoint to work. To train one, see the minispeech-train-* commands."""

import argparse
from collections.abc import Callable
from pathlib import Path
from typing import Any

from . import __version__, audio, flags
from .commands import run_encode, run_evaluate, run_export, run_plot, run_separate, run_spot, run_synthesize
from .errors import clean_exit
from .separate import MAX_SPEAKERS
from .trainer import pick_device


def _threshold(text: str) -> tuple[str, float]:
    keyword, _, value = text.rpartition("=")
    return keyword, flags.number(float, 0, 1, above=True)(value)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("minispeech", description=__doc__)
    top.add_argument("--version", action="version", version=__version__)
    table = top.add_subparsers(required=True, metavar="COMMAND")
    shared: dict[str, dict[str, Any]] = {
        "checkpoint": dict(type=Path, metavar="CHECKPOINT", help="such as RUN/best.pt"),
        "inputs": dict(type=Path, nargs="+", metavar="INPUT", help="an audio file, a folder or a list"),
        "--out": dict(type=Path, required=True, metavar="DIR", help="the folder for the results"),
        "--device": dict(type=flags.device, default="cpu", help="cpu, cuda, cuda:N, mps or auto (default: cpu)"),
        "--seed": dict(type=flags.number(int, 0, 2**32), default=0, help="for all that is random (default: 0)"),
        "--threshold": dict(
            type=_threshold,
            action="append",
            metavar="[WORD=]SCORE",
            help="0 to 1; repeatable (default: the checkpoint's)",
        ),
        "--sampling-steps": dict(
            type=flags.WHOLE, metavar="N", help="DiffSpeech: DDIM steps; 0 is no diffusion (default: the full sampler)"
        ),
    }

    def command(run: Callable[[argparse.Namespace], None], summary: str, names: str = "") -> Callable[..., Any]:
        sub = table.add_parser(run.__name__.removeprefix("run_"), help=summary, description=summary, allow_abbrev=False)
        sub.set_defaults(run=run)
        for name in names.split():
            sub.add_argument(name, **shared[name])
        return sub.add_argument

    add = command(run_encode, "audio to discrete units, 50 a second", "checkpoint inputs --out --device")
    add("--context", action="store_true", help="also write STEM.context.npy (default: off)")
    add("--unquantized", action="store_true", help="also write STEM.unquantized.npy (default: off)")
    add("--merge", action="store_true", help="also write merged.txt, of UNIT:FRAMES runs (default: off)")
    add("--zerospeech", action="store_true", help="also write zerospeech/STEM.txt, a vector a line (default: off)")

    add = command(run_separate, "a mixture to a file for each speaker", "checkpoint inputs --out --device --seed")
    add("--speakers", type=flags.number(int, 2, MAX_SPEAKERS), metavar="N", help="how many (default: as in training)")
    add("--hard", action="store_true", help="give each bin to one speaker (default: soft masks)")
    add("--masks", action="store_true", help="also write STEM_masks.npy: speakers, frames, bins (default: off)")
    add("--picture", action="store_true", help="also draw the first 4 s as STEM.png (default: off)")

    add = command(run_synthesize, "each line of text to speech", "checkpoint --out --device --seed --sampling-steps")
    source = add.__self__.add_mutually_exclusive_group(required=True)  # type: ignore[attr-defined]
    source.add_argument("--text", help="what to say")
    source.add_argument("--text-file", type=Path, metavar="FILE", help="what to say; blank lines do not count")
    add("--speaker", help="whose voice (default: the only one)")
    add("--speed", type=flags.POSITIVE, default=1.0, help="DiffSpeech: times the usual rate of speech (default: 1)")
    add("--pitch", type=flags.number(float, -24, 24), default=0.0, help="DiffSpeech: semitones up or down (default: 0)")
    add("--save-mel", action="store_true", help="also write NNNN.npy (mels, frames) for another vocoder (default: off)")

    add = command(
        run_spot, "find keywords; INPUT - is 16-bit PCM from a pipe", "checkpoint inputs --device --threshold"
    )
    add("--rate", type=flags.COUNT, default=16000, metavar="HZ", help="of standard input (default: 16000)")
    add("--channels", type=flags.COUNT, default=1, help="of standard input (default: 1)")

    add = command(run_evaluate, "the standard scores, as JSON", "checkpoint --device --threshold --sampling-steps")
    add("--data", type=Path, required=True, metavar="CORPUS", help="what to score; only its test split if it has one")
    add("--cache", type=Path, metavar="DIR", help="separation and speech: for features (default: the scripts')")
    add("--items", type=Path, metavar="FILE", help="units: ZeroSpeech items for ABX (default: CORPUS.item, if any)")
    add("--negatives", type=Path, nargs="+", metavar="CORPUS", help="keywords: more audio without them (default: none)")
    add("--det", type=Path, metavar="PNG", help="keywords: draw misses against false alarms (default: no picture)")

    add = command(run_plot, "draw and compare training curves")
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    add("--out", type=Path, metavar="PNG", help="the picture (default: curves.png in the first run)")

    add = command(run_export, "a keyword model as streaming ONNX", "checkpoint")
    add("--out", type=Path, metavar="FILE", help="the graph (default: beside the checkpoint)")
    add("--channels", type=flags.number(int, 1, audio.MAX_CHANNELS), default=1, help="microphones (default: 1)")
    return top


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parser().parse_args(argv)
    if "device" in args:
        args.device = str(pick_device(args.device))
    args.run(args)


if __name__ == "__main__":
    main()
