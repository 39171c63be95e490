"""Turn mels into speech, or send audio through its mel and back."""

import argparse
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, vocode
from ..data.corpus import Utterance
from ..errors import InputError, say
from ..vocode import Vocoder
from . import common

EVALUATE_FLAGS: dict[str, common.Option] = {}


def add_flags(parser: argparse.ArgumentParser) -> None:
    common.add_shared(parser, "checkpoint", "--out", "--overwrite", "--device", "--seed")
    parser.add_argument(
        "inputs", type=Path, nargs="+", metavar="INPUT", help="audio, a folder, a list, or a .npy of (mels, frames)"
    )


def _from_mel_file(vocoder: Vocoder, path: Path) -> Iterator[np.ndarray]:
    try:
        mel, settings = vocode.load_mel(path, vocoder.settings)
        vocoder.check(settings)
        return vocoder.stream_mel(mel)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def run(args: argparse.Namespace) -> None:
    vocoder = Vocoder(args.checkpoint, args.device, seed=args.seed)

    def work(utterance: Utterance, paths: list[Path]) -> None:
        if utterance.path.suffix.lower() == ".npy":
            waves = _from_mel_file(vocoder, utterance.path)
        else:
            waves = vocoder.stream(*common.stream(utterance))
        audio.write_stream(paths[0], waves, vocoder.rate, subtype="FLOAT")

    common.for_each(args, [".wav"], work, other_endings=[".npy"])
    say(f"the audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return vocode.evaluate(Vocoder(args.checkpoint, args.device), args.data)
