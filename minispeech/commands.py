"""What each command does with its parsed flags: files in, a call of the public class, files out."""

import argparse
import contextlib
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from . import audio, encode, inputs, separate, spot, synthesize, upstream
from .data.lists import read_lines
from .data.utterances import Utterance
from .errors import InputError, optional, say
from .export import export
from .plot import plot_det, plot_runs

Output = Callable[[str], Path]


def run_encode(args: argparse.Namespace) -> None:
    encoder = encode.UnitEncoder(args.checkpoint, args.device)
    args.out.mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lists: dict[str, Any] = {}

        def write_line(file_name: str, name: str, items: list[Any]) -> None:
            if file_name not in lists:  # opened late, so that a command that fails loses no earlier result
                file = (args.out / file_name).open("w", encoding="utf-8", errors="backslashreplace")
                lists[file_name] = stack.enter_context(file)
            lists[file_name].write(f"{name}\t{' '.join(map(str, items))}\n")

        def work(utterance: Utterance, output: Output) -> None:
            result = encoder.stream(*inputs.stream(utterance), context=args.context, unquantized=args.unquantized)
            np.save(output(".npy"), result.vectors)
            for kind, array in (("context", result.context), ("unquantized", result.unquantized)):
                if array is not None:
                    np.save(output(f".{kind}.npy"), array)
            if args.zerospeech:
                (path := args.out / "zerospeech" / f"{utterance.name}.txt").parent.mkdir(parents=True, exist_ok=True)
                np.savetxt(path, result.vectors, "%.8f")
            write_line("units.txt", utterance.name, result.units.tolist())
            if args.merge:
                runs = [f"{unit}:{frames}" for unit, frames in encode.merge_runs(result.units)]
                write_line("merged.txt", utterance.name, runs)

        inputs.for_each(args.inputs, work, args.out)
    say(f"the units are in {args.out}")


def run_separate(args: argparse.Namespace) -> None:
    separator = separate.Separator(args.checkpoint, args.device, speakers=args.speakers, hard=args.hard, seed=args.seed)

    def work(utterance: Utterance, output: Output) -> None:
        waves, rate = inputs.stream(utterance)
        if rate > separator.rate:
            say(f"note: {utterance.path}: the model hears up to {separator.rate // 2} Hz; outputs lack what is above")
        masks: list[np.ndarray] | None = [] if args.masks else None
        paths = [output(f"_s{k + 1}.wav") for k in range(separator.speakers)]
        audio.write_channels(paths, separator.stream(waves, rate, masks), rate)
        if masks is not None:
            np.save(output("_masks.npy"), np.concatenate(masks, 1))
        if args.picture:
            separator.picture(output(".png"), next(inputs.stream(utterance)[0]), rate)

    inputs.for_each(args.inputs, work, args.out)
    say(f"the separated audio is in {args.out}")


def run_synthesize(args: argparse.Namespace) -> None:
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


def run_spot(args: argparse.Namespace) -> None:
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


def run_evaluate(args: argparse.Namespace) -> None:
    task = upstream.load(args.checkpoint)["task"]
    for flag, owner in dict(items="cpc", negatives="kws", det="kws", threshold="kws", sampling_steps="tts").items():
        if getattr(args, flag) is not None and task != owner:
            raise InputError(f"{args.checkpoint}: a {task} checkpoint; --{flag.replace('_', '-')} is for {owner}")
    if task == "cpc":
        scores = encode.evaluate(encode.UnitEncoder(args.checkpoint, args.device), args.data, args.items)
    elif task == "dcnet":
        scores = separate.evaluate(separate.Separator(args.checkpoint, args.device), args.data, args.cache)
    elif task == "tts":
        synthesizer = synthesize.Synthesizer(args.checkpoint, args.device, sampling_steps=args.sampling_steps)
        scores = synthesize.evaluate(synthesizer, args.data, args.cache)
    else:
        if args.det:
            optional("matplotlib", "plots")
        scores = spot.evaluate(_detector(args), args.data, *args.negatives or [])
    print(json.dumps(scores))
    if args.det:
        plot_det(scores, args.det)


def run_plot(args: argparse.Namespace) -> None:
    plot_runs(args.runs, out := args.out or args.runs[0] / "curves.png")
    print(out)


def run_export(args: argparse.Namespace) -> None:
    out = args.out or args.checkpoint.with_suffix(".onnx")
    if out.resolve() == args.checkpoint.resolve():
        raise InputError(f"{out}: is the checkpoint; choose another --out")
    say(f"onnxruntime matches torch to {export(args.checkpoint, out, args.channels):.1g}")
    print(out)
