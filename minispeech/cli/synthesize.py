"""Speak each line of a text."""

import argparse
from pathlib import Path
from typing import Any

import numpy as np

from .. import audio, flags, synthesize
from ..data.corpus.lists import read_lines
from ..errors import InputError, say
from . import options

SAMPLING_STEPS: options.Option = dict(
    type=flags.WHOLE, metavar="N", help="DiffSpeech: DDIM steps; 0 is no diffusion (default: the full sampler)"
)
EVALUATE_FLAGS = {"--sampling-steps": SAMPLING_STEPS}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("--out", **options.OUT)
    add("--device", **options.DEVICE)
    add("--seed", **options.SEED)
    add("--sampling-steps", **SAMPLING_STEPS)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--text", help="what to say")
    source.add_argument("--text-file", type=Path, metavar="FILE", help="what to say; blank lines do not count")
    add("--speaker", help="whose voice (default: the only one)")
    add("--speed", type=flags.POSITIVE, default=1.0, help="DiffSpeech: times the usual rate of speech (default: 1)")
    add("--pitch", type=flags.number(float, -24, 24), default=0.0, help="DiffSpeech: semitones up or down (default: 0)")
    add("--save-mel", action="store_true", help="also write NNNN.npy (mels, frames) for another vocoder (default: off)")


def run(args: argparse.Namespace) -> None:
    controls = dict(seed=args.seed, speed=args.speed, semitones=args.pitch, sampling_steps=args.sampling_steps)
    synthesizer, source = synthesize.Synthesizer(args.checkpoint, args.device, **controls), args.text_file or "--text"
    lines = read_lines(args.text_file) if args.text_file else args.text.splitlines()
    numbered = [(number, line) for number, line in enumerate(lines, 1) if line.strip()]
    if not numbered:
        raise InputError(f"{source}: nothing to say; write some words")
    synthesizer.mels([], args.speaker)  # an unknown speaker is refused before anything is written
    todo = []
    for index, (number, line) in enumerate(numbered, 1):
        if synthesizer.can_say(line):
            todo.append((f"{index:04d}", line))
        else:
            say(f"error: {source}:{number}: nothing to say in {line[:40]!r}; write words in the model's symbols")
    args.out.mkdir(parents=True, exist_ok=True)
    for start in range(0, len(todo), synthesize.BATCH_SIZE):
        names, texts = zip(*todo[start : start + synthesize.BATCH_SIZE], strict=True)
        for name, mel in zip(names, synthesizer.mels(texts, args.speaker), strict=True):
            audio.write(args.out / f"{name}.wav", synthesizer.vocode(mel), synthesizer.rate)
            if args.save_mel:
                np.save(args.out / f"{name}.npy", np.ascontiguousarray(mel.T))
    if len(todo) < len(numbered):
        raise SystemExit(2)
    say(f"the speech is in {args.out}, from 0001.wav on")


def evaluate(args: argparse.Namespace) -> dict[str, Any]:
    synthesizer = synthesize.Synthesizer(args.checkpoint, args.device, sampling_steps=args.sampling_steps)
    return synthesize.evaluate(synthesizer, args.data, args.cache)
