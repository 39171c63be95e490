"""Speak a text: each line to a numbered file, or all of it to one."""

import argparse
import codecs
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tqdm import tqdm

from .. import audio, flags, synthesize
from ..errors import InputError, left_out, read_lines
from ..synthesize import BATCH_SIZE, NOTHING, Synthesizer
from ..vocode import save_mel
from . import common

SAMPLING_STEPS: common.Option = dict(
    type=flags.WHOLE, metavar="N", help="DiffSpeech: DDIM steps; 0 is no diffusion (default: the model's)"
)
EVALUATE_FLAGS = {"--sampling-steps": SAMPLING_STEPS, "--vocoder": common.VOCODER}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    source = parser.add_mutually_exclusive_group().add_argument
    source("--text", default="", help="what to say")
    source("--text-file", type=Path, metavar="FILE", help="what to say; - is standard input")
    target = parser.add_mutually_exclusive_group(required=True).add_argument
    target("--out-file", type=Path, metavar="FILE", help="one file for it all; - streams a WAV to standard output")
    target("--out", type=Path, metavar="DIR", help="a folder for 0001.wav and so on, a file a line")
    target("--list-speakers", action="store_true", help="print the names of the voices")
    add("--speaker", help="whose voice (default: the only one, or the best of the shipped ones)")
    add("--speed", type=flags.POSITIVE, default=1.0, help="times the usual rate of speech (default: 1)")
    add("--pitch", type=flags.number(float, -24, 24), default=0.0, help="semitones up or down (default: 0)")
    add("--lexicon", type=Path, metavar="FILE", help="lines of a word and how to say it (default: those of training)")
    add("--sampling-steps", **SAMPLING_STEPS)
    add("--save-mel", action="store_true", help="also write NNNN.npy (mels, frames) for another vocoder (default: off)")
    common.add_shared(parser, "checkpoint", "--vocoder", "--overwrite", "--device", "--seed")


def _read_text(args: argparse.Namespace) -> Iterator[str]:
    """The lines. Those of standard input come as they are written."""
    if args.text_file != common.PIPE:
        yield from read_lines(args.text_file) if args.text_file else args.text.splitlines()
        return
    for line in codecs.iterdecode(sys.stdin.buffer, "utf-8-sig", "replace"):
        if {"\ufffd", "\0"} & {*line}:  # UTF-16 without a mark has a zero beside each letter
            raise InputError("standard input: not UTF-8; save it as UTF-8")
        yield line


def _write_lines(args: argparse.Namespace, synthesizer: Synthesizer, inputs: list[Path | None]) -> None:
    """A numbered file for each line that is not blank. One that cannot be said leaves its number out."""
    lines = enumerate(filter(str.strip, _read_text(args)), 1)
    texts = {args.out / f"{number:04d}.wav": line for number, line in lines}
    if not texts:
        raise InputError("nothing to say; give some words after --text or in --text-file")
    common.check_outputs(args, [*texts, *(path.with_suffix(".npy") for path in texts if args.save_mel)], inputs)
    paths = []
    for path, line in texts.items():
        if synthesizer.can_say(line):
            paths.append(path)
        else:
            left_out(f"{path}: {line[:40]!r}: {'; '.join(synthesizer.tokenizer.doubts(line)) or NOTHING}")

    for start in tqdm(range(0, len(paths), BATCH_SIZE), "speaking", leave=False, disable=None):
        batch = paths[start : start + BATCH_SIZE]
        for path, mel in zip(batch, synthesizer.mels([texts[path] for path in batch], args.speaker), strict=True):
            audio.write(path, synthesizer.vocode(mel), synthesizer.rate)
            if args.save_mel:
                save_mel(path.with_suffix(".npy"), mel, synthesizer.settings)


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
    inputs = [args.text_file, args.lexicon]
    try:
        if args.list_speakers:
            print(*synthesizer.speakers, sep="\n", flush=True)
        elif args.out:
            _write_lines(args, synthesizer, inputs)
        elif args.out_file == common.PIPE:
            audio.write_pipe(sys.stdout.buffer, synthesizer.stream(_read_text(args), args.speaker), synthesizer.rate)
        else:
            common.check_outputs(args, [args.out_file], inputs)
            waves = synthesizer.stream(_read_text(args), args.speaker, progress=True)
            audio.write_stream(args.out_file, waves, synthesizer.rate)
    except BrokenPipeError:  # the listener has left, and Python's last flush must not fail too
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    synthesizer = Synthesizer(args.checkpoint, args.device, sampling_steps=args.sampling_steps, vocoder=args.vocoder)
    return synthesize.evaluate(synthesizer, args.data, args.cache)
