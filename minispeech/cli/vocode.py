"""Turn mels into speech, or send audio through its mel and back."""

import argparse
from pathlib import Path
from typing import Any

from .. import audio, vocode
from ..data.corpus import Utterance
from ..data.mel_files import load_mel
from ..errors import InputError, say, warn
from ..vocode import Vocoder
from . import inputs, options
from .inputs import Output
from .outputs import Outputs

EVALUATE_FLAGS: dict[str, options.Option] = {}
SHIPPED = Path("shipped")
MEL_ENDING = ".npy"


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", type=Path, metavar="CHECKPOINT", help=f"such as RUN/best.pt, or the word {SHIPPED} for ours")
    add("inputs", type=Path, nargs="+", metavar="INPUT", help="audio, a folder, a list, or a .npy of (mels, frames)")
    add("--out", **options.OUT)
    add("--overwrite", **options.OVERWRITE)
    add("--device", **options.DEVICE)
    add("--seed", **options.SEED)


def _vocode_mel(vocoder: Vocoder, path: Path, output: Output) -> None:
    mel, settings = load_mel(path)
    n_mels = vocoder.settings.n_mels
    if mel.ndim != 2 or mel.shape[1] != n_mels:
        raise InputError(f"{path}: its shape is {mel.T.shape}; save it as ({n_mels} mels, frames)")
    try:
        if settings:
            vocoder.check(settings)
        waves = vocoder.stream_mel(mel)
    except InputError as error:
        raise InputError(f"{path}: {error}") from None
    if not settings:
        warn(f"{path}: does not say how it was made, so it is taken to have the vocoder's own mel settings")
    audio.write_stream(output(".wav"), waves, vocoder.rate, subtype="FLOAT")


def run(args: argparse.Namespace) -> None:
    vocoder = Vocoder(None if args.checkpoint == SHIPPED else args.checkpoint, args.device, seed=args.seed)

    def work(utterance: Utterance, output: Output) -> None:
        if utterance.path.suffix.lower() == MEL_ENDING:
            _vocode_mel(vocoder, utterance.path, output)
        else:
            waves, rate = inputs.stream(utterance)
            audio.write_stream(output(".wav"), vocoder.stream(waves, rate), vocoder.rate, subtype="FLOAT")

    with Outputs(args) as outputs:
        inputs.for_each(args.inputs, work, args.out, outputs, other_endings=[MEL_ENDING])
    say(f"the audio is in {args.out}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    return vocode.evaluate(Vocoder(args.checkpoint, args.device), args.data)
