"""Every speed measure against its goal, a JSON line each: python -m benchmarks.speed

It uses the demo corpus and no network. A peer that is not installed is skipped, with a note:
pip install librosa pocketsphinx openwakeword==0.4.0 (the last release that carries its models).
"""

import argparse
import contextlib
import functools
import importlib
import io
import itertools
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import plain, steps
from benchmarks.steps import seconds
from minispeech import audio, flags, machine
from minispeech.convert import Converter
from minispeech.data import cache, demo
from minispeech.data.corpus import read_corpus
from minispeech.encode import UnitEncoder
from minispeech.features import MELS, griffin_lim, log_mel
from minispeech.models.cpc import CPCLoss
from minispeech.optim import SOAP
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer
from minispeech.training.logs import read_log
from minispeech.vocode import Vocoder

SCRIPTS = dict(cpc="cpc", dcnet="dcnet", tacotron="tts", diffspeech="tts --model diffspeech", dfsmn="kws")
SCRIPTS |= dict(vocoder="vocoder", vc="vc")
Measure = dict[str, Any]


def measure(name: str, value: float, *, at_most: float = 0, at_least: float = 0, **details: float) -> Measure:
    met = value <= at_most if at_most else value >= at_least
    rounded = {key: float(f"{number:.3g}") for key, number in dict(value=value, **details).items()}
    return dict(name=name, value=rounded.pop("value"), goal=at_most or at_least, met=bool(met), **rounded)


def peer(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"{module} is not installed, so it is not compared", file=sys.stderr)


def step_times(device: str, folder: Path) -> Iterator[Measure]:
    for preset in ("paper", "small"):
        for name, build in steps.CASES.items():
            step_s = seconds(steps.training_step(*build(preset, device)), device)
            yield dict(name=f"{name} {preset}, steps a second", value=float(f"{1 / step_s:.3g}"))


def print_profiles() -> None:
    for preset, (name, build) in itertools.product(("paper", "small"), steps.CASES.items()):
        step = steps.training_step(*build(preset, "cpu"))
        cycle = 1 if preset == "paper" and name != "dfsmn" else SOAP.REFRESH_STEPS
        for _ in range(cycle):
            step()
        percent = {kind: round(value) for kind, value in steps.profile(step, cycle).items()}
        print(json.dumps(dict(name=f"{name} {preset} step, percent of its time", **percent)), flush=True)


def plain_loops(device: str, folder: Path) -> Iterator[Measure]:
    with torch.device(device):
        criterion, z, c = CPCLoss(), *(torch.randn(64, 70, width, requires_grad=True) for width in (64, 256))
        ours = seconds(lambda: criterion(z, c, 8)[0].backward(), device)
        theirs = seconds(lambda: plain.plain_cpc_loss(criterion, z, c, 8).backward(), device)
        yield measure("cpc loss, times faster than gathering", theirs / ours, at_least=3, ms=1e3 * ours)


def features(device: str, folder: Path) -> Iterator[Measure]:
    if not (librosa := peer("librosa")):
        return
    corpus, mel = read_corpus(demo.write(folder / "demo")), MELS["hifigan"]  # the demo's 16 kHz must be resampled

    def ours() -> None:
        with tempfile.TemporaryDirectory() as cold, contextlib.redirect_stderr(io.StringIO()):
            cache.cached(corpus, lambda u: log_mel(cache.read_sound(u, mel.rate), mel).numpy(), {}, 1, Path(cold))

    def theirs() -> None:
        settings = dict(n_fft=mel.n_fft, hop_length=mel.hop, n_mels=mel.n_mels, fmax=mel.high_hz, power=1)
        for utterance in corpus.utterances:
            wave, rate = librosa.load(utterance.path, sr=mel.rate)
            np.log(librosa.feature.melspectrogram(y=wave, sr=rate, **settings).clip(mel.floor))

    yield measure("corpus features, times faster than librosa", seconds(theirs) / seconds(ours), at_least=3)


@functools.cache
def trained(name: str, device: str, folder: Path) -> Path:
    """A 15 s run of the small preset."""
    task, *rest = SCRIPTS[name].split()
    rest += ["--minutes", "0.25", "--log-every", "1", "--device", device, "--out", str(folder / name)]
    command = [sys.executable, "-m", f"train_{task}", "--cache", str(folder), *rest]
    subprocess.run(command, check=True, capture_output=True)
    return folder / name / "best.pt"


def percent_outside(run: Path, whole: bool) -> float:
    """Of a run's time, what is not the forward pass, backward pass or update: in all, or from its tenth step on."""
    rows = [row for row in read_log(run) if row["split"] == "train" and (whole or row["step"] >= 10)]
    if len(rows) < 2:
        raise SystemExit(f"error: {run}: too few training lines in log.jsonl; give a run folder")
    rows = [dict(step=0, seconds=0.0)] * whole + rows
    inside_s = sum((b["step"] - a["step"]) * b["step_seconds"] for a, b in zip(rows, rows[1:], strict=False))
    return 100 * (1 - inside_s / (rows[-1]["seconds"] - rows[0]["seconds"]))


def overheads(device: str, folder: Path) -> Iterator[Measure]:
    for name in SCRIPTS:
        percent = percent_outside(trained(name, device, folder).parent, whole=False)
        yield measure(f"{name} loop, percent outside the model", percent, at_most=25)


def demo_speech(folder: Path, length_s: int) -> np.ndarray:
    waves = [audio.read(u.path)[0] for u in read_corpus(demo.write(folder / "demo")).utterances[5::5]]
    return np.resize(np.concatenate(waves), length_s * demo.RATE)


def inference(device: str, folder: Path) -> Iterator[Measure]:
    wave, text = demo_speech(folder, 60), " ".join(demo.WORDS[:5])
    for name, model, kind, goal in (("encode", "cpc", UnitEncoder, 300), ("separate", "dcnet", Separator, 50)):
        work = functools.partial(kind(trained(model, device, folder), device), wave, demo.RATE)
        yield measure(f"{name}, times real time", 60 / seconds(work), at_least=goal)
    for model in ("tacotron", "diffspeech"):
        synthesizer = Synthesizer(trained(model, device, folder), device)
        speak = functools.partial(synthesizer, text, "v1")
        yield measure(f"synthesize {model}, times real time", len(speak()) / demo.RATE / seconds(speak), at_least=10)


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def vocoding(device: str, folder: Path) -> Iterator[Measure]:
    """On one core of the CPU, whatever the device. Faint noise gives the demo's mel a recording's grain."""
    length_s = 20
    wave = demo_speech(folder, length_s)
    mel = log_mel(wave + np.random.default_rng(0).normal(0, 0.01, len(wave)).astype(np.float32), MELS["16k"])
    smooth = torch.nn.functional.avg_pool1d(mel.T, 3, stride=1, padding=1, count_include_pad=False).T
    vocoder = Vocoder()
    converter = Converter(trained("vc", device, folder))
    with one_core():
        recorded = length_s / seconds(lambda: vocoder.from_mel(mel))
        predicted = length_s / seconds(lambda: vocoder.from_mel(smooth))
        baseline = length_s / seconds(lambda: griffin_lim(mel, vocoder.settings))
        converted = length_s / seconds(lambda: converter(wave, demo.RATE, "v2"))
    yield measure("vocode, times real time", recorded, at_least=50, predicted_mel=predicted, griffin_lim=baseline)
    yield measure("convert, times real time", converted, at_least=30)


def spotting(device: str, folder: Path) -> Iterator[Measure]:
    """On one core of the CPU, whatever the device."""
    chunks = np.split((32767 * demo_speech(folder, 16)).astype(np.int16), 200)  # of 80 ms
    listeners: dict[str, Callable[[np.ndarray], object]] = dict(ours=Detector(trained("dfsmn", device, folder)).push)
    if wake := peer("openwakeword"):
        listeners["openwakeword"] = wake.Model([wake.models["alexa"]["model_path"]]).predict
    if sphinx := peer("pocketsphinx"):
        decoder = sphinx.Decoder(keyphrase="computer", kws_threshold=1e-20, loglevel="FATAL")
        decoder.start_utt()
        listeners["pocketsphinx"] = lambda chunk: (decoder.process_raw(chunk.tobytes()), decoder.hyp())
    with one_core():
        chunk_ms = {name: 5 * seconds(lambda push=push: list(map(push, chunks))) for name, push in listeners.items()}  # type: ignore[misc]
    if peers_ms := [ms for name, ms in chunk_ms.items() if name != "ours"]:
        details = {f"{name}_ms": ms for name, ms in chunk_ms.items()}
        yield measure(
            "spot, times faster than the faster peer", min(peers_ms) / chunk_ms["ours"], at_least=3, **details
        )


def main() -> None:
    every = (step_times, plain_loops, features, overheads, inference, vocoding, spotting)
    groups = {group.__name__: group for group in every}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=flags.device, default="cpu", help="cpu, cuda or mps (default: cpu)")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="groups to measure (default: all)")
    parser.add_argument("--runs", type=Path, nargs="+", help="only give these runs' share outside the model")
    parser.add_argument("--profile", action="store_true", help="only give where each step's time goes on the CPU")
    args = parser.parse_args()
    machine.keep_freed_memory()
    if args.profile:
        return print_profiles()
    for run in args.runs or []:
        print(json.dumps(measure(f"{run}, percent outside the model", percent_outside(run, whole=True), at_most=25)))
    with tempfile.TemporaryDirectory() as folder:
        for name in [] if args.runs else args.only:
            for result in groups[name](args.device, Path(folder)):
                print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
