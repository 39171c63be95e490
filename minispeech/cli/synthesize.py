"""Speak a text: each line to a numbered file, or all of it to one."""

import argparse
import re
import sys
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import audio, flags, synthesize
from ..errors import InputError, read_lines, say
from ..synthesize import Synthesizer
from ..vocode import save_mel
from . import options
from .outputs import Outputs

SAMPLING_STEPS: options.Option = dict(
    type=flags.WHOLE, metavar="N", help="DiffSpeech: DDIM steps; 0 is no diffusion (default: the full sampler)"
)
EVALUATE_FLAGS = {"--sampling-steps": SAMPLING_STEPS, "--vocoder": options.VOCODER}
STANDARD_INPUT = "-"
NUMBERED = re.compile(r"\d{4,}\.(wav|npy)")


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    target = parser.add_mutually_exclusive_group(required=True)
    target.add_argument("--out", type=Path, metavar="DIR", help="a folder for 0001.wav and so on, a file a line")
    target.add_argument("--out-file", type=Path, metavar="FILE", help="one file for it all, such as article.mp3")
    add("--overwrite", **options.OVERWRITE)
    add("--device", **options.DEVICE)
    add("--seed", **options.SEED)
    add("--sampling-steps", **SAMPLING_STEPS)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", help="what to say")
    source.add_argument("--text-file", metavar="FILE", help="what to say; - is standard input")
    add("--speaker", help="whose voice (default: the only one)")
    add("--vocoder", **options.VOCODER)
    add("--lexicon", type=Path, metavar="FILE", help="lines of a word and how to say it (default: those of training)")
    add("--speed", type=flags.POSITIVE, default=1.0, help="DiffSpeech: times the usual rate of speech (default: 1)")
    add("--pitch", type=flags.number(float, -24, 24), default=0.0, help="DiffSpeech: semitones up or down (default: 0)")
    add("--save-mel", action="store_true", help="also write NNNN.npy (mels, frames) for another vocoder (default: off)")


def _read_text(args: argparse.Namespace) -> tuple[list[str], str]:
    """The lines, and a name for them in messages."""
    if args.text_file is None:
        return args.text.splitlines(), "--text"
    if args.text_file != STANDARD_INPUT:
        return read_lines(Path(args.text_file)), args.text_file
    try:
        return sys.stdin.buffer.read().decode("utf-8-sig").splitlines(), "standard input"
    except UnicodeDecodeError:
        raise InputError("standard input: not UTF-8 text; convert it, or name the file after --text-file") from None


def _write_lines(
    args: argparse.Namespace, synthesizer: Synthesizer, lines: list[str], source: str, outputs: Outputs
) -> None:
    """A numbered file for each line that is not blank. One that cannot be said leaves its number out, and exits 2."""
    written = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    todo = []
    for index, (number, line) in enumerate(written, 1):
        if not synthesizer.can_say(line):
            say(f"error: {source}:{number}: nothing to say in {line[:40]!r}; write words in the model's symbols")
            continue
        path = outputs.claim(args.out / f"{index:04d}.wav")
        if args.save_mel:
            outputs.claim(path.with_suffix(".npy"))
        todo.append((path, line))

    with tqdm(desc="speaking", total=len(todo), unit=" lines", leave=False, disable=None) as bar:
        for start in range(0, len(todo), synthesize.BATCH_SIZE):
            batch = todo[start : start + synthesize.BATCH_SIZE]
            mels = synthesizer.mels([line for _, line in batch], args.speaker)
            for (path, _), mel in zip(batch, mels, strict=True):
                audio.write(path, synthesizer.vocode(mel), synthesizer.rate)
                if args.save_mel:
                    save_mel(path.with_suffix(".npy"), mel, synthesizer.settings)
                bar.update()

    if todo:
        removed = outputs.remove_earlier(path for path in args.out.iterdir() if NUMBERED.fullmatch(path.name))
        if removed:
            say(f"removed {removed} numbered files that an earlier text had left in {args.out}")
    if len(todo) < len(written):
        raise SystemExit(2)
    say(f"the speech is in {args.out}, from 0001.wav on")


def run(args: argparse.Namespace) -> None:
    if args.out_file and args.save_mel:
        raise InputError("--save-mel writes a mel for each line; use --out DIR in place of --out-file")
    synthesizer = Synthesizer(
        args.checkpoint,
        args.device,
        seed=args.seed,
        speed=args.speed,
        semitones=args.pitch,
        sampling_steps=args.sampling_steps,
        vocoder=args.vocoder,
        lexicon=args.lexicon,
    )
    synthesizer.mels([], args.speaker)  # an unknown speaker is refused before anything is read or written
    lines, source = _read_text(args)
    if not any(line.strip() for line in lines):
        raise InputError(f"{source}: nothing to say; write some words")

    inputs = [Path(name) for name in (args.text_file, args.lexicon, args.vocoder) if name]
    with Outputs(args, inputs=inputs) as outputs:
        if args.out:
            _write_lines(args, synthesizer, lines, source, outputs)
            return
        waves = synthesizer.stream(lines, args.speaker, progress=True)
        audio.write_stream(outputs.claim(args.out_file), waves, synthesizer.rate)
    say(f"the speech is in {args.out_file}")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    synthesizer = Synthesizer(args.checkpoint, args.device, sampling_steps=args.sampling_steps, vocoder=args.vocoder)
    return synthesize.evaluate(synthesizer, args.data, args.cache)
