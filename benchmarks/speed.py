"""Training steps a second, and the speed of each command, a JSON line each: python -m benchmarks.speed

It uses the demo corpus and no network. A peer that is not installed is skipped, with a note:
pip install librosa pocketsphinx openwakeword==0.4.0 (the last release that carries its models).
"""

import argparse
import contextlib
import importlib
import io
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks import runs
from benchmarks.runs import MODELS, Places
from minispeech import audio, flags
from minispeech.convert import Converter
from minispeech.data import cache, demo
from minispeech.data.corpus import read_corpus
from minispeech.encode import UnitEncoder
from minispeech.features import MELS, griffin_lim, log_mel
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.vocode import Vocoder

BUDGET = "--steps 20 --minutes 0.2"  # of each run
TIMED_S = 2.0
SPEECH_FRAMES = 2560  # in a batch of text to speech; at the papers' sizes one step takes a CPU over a minute
CHUNK_SAMPLES = 1280  # 80 ms, which openWakeWord takes at a time
Measure = tuple[str, dict[str, float]]  # what was measured, and its figures


def peer(module: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError:
        print(f"{module} is not installed, so it is not compared", file=sys.stderr)


def seconds(work: Callable[[], object]) -> float:
    """The median of as many calls as fit TIMED_S, at least two, after one that warms up."""
    work()
    times: list[float] = []
    while len(times) < 2 or sum(times) < TIMED_S:
        started = time.perf_counter()
        work()
        times.append(time.perf_counter() - started)
    return statistics.median(times)


def trained(name: str, places: Places) -> Path:
    """A brief run of the small preset."""
    out = places["root"] / name
    runs.train(f"{MODELS[name].script} {BUDGET}", out, places)
    return out / "best.pt"


def demo_speech(places: Places, length_s: int) -> np.ndarray:
    waves = [audio.read(path)[0] for path in sorted(places["data"].rglob("*.wav"))[5::5]]
    return np.resize(np.concatenate(waves), length_s * demo.RATE)


@contextlib.contextmanager
def one_core() -> Iterator[None]:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(threads)


def training(device: str, places: Places) -> Iterator[Measure]:
    """The forward pass, the backward pass and the update, on batches that are ready."""
    for name, model in MODELS.items():
        figures = {}
        for preset in ("small", "paper"):
            command = f"{model.script} {BUDGET} --preset {preset} --device {device}"
            if model.script.startswith("train_tts") and preset == "paper":
                command += f" --batch-frames {SPEECH_FRAMES}"
            log = runs.train(command, places["root"] / f"{name}-{preset}", places)
            figures[preset] = runs.steps_per_second(log[len(log) // 2 :])
        yield f"{name}, steps a second", figures


def features(device: str, places: Places) -> Iterator[Measure]:
    """Decoding, resampling and mels for a whole corpus."""
    librosa = peer("librosa")
    if not librosa:
        return
    corpus = read_corpus(places["data"])
    mel = MELS["hifigan"]  # so that the demo's 16 kHz must be resampled

    def ours() -> None:
        with tempfile.TemporaryDirectory() as cold, contextlib.redirect_stderr(io.StringIO()):
            cache.cached(corpus, lambda u: log_mel(cache.read_sound(u, mel.rate), mel).numpy(), {}, 1, Path(cold))

    def theirs() -> None:
        settings = dict(n_fft=mel.n_fft, hop_length=mel.hop, n_mels=mel.n_mels, fmax=mel.high_hz, power=1)
        for utterance in corpus.utterances:
            wave, rate = librosa.load(utterance.path, sr=mel.rate)
            np.log(librosa.feature.melspectrogram(y=wave, sr=rate, **settings).clip(mel.floor))

    yield "features of the demo corpus, seconds", dict(ours=seconds(ours), librosa=seconds(theirs))


def inference(device: str, places: Places) -> Iterator[Measure]:
    length_s = 60
    wave = demo_speech(places, length_s)
    encoder = UnitEncoder(trained("cpc", places), device)
    separator = Separator(trained("dcnet", places), device)
    encode_s = seconds(lambda: encoder(wave, demo.RATE))
    separate_s = seconds(lambda: separator(wave, demo.RATE))
    yield "times real time", dict(encode=length_s / encode_s, separate=length_s / separate_s)


def vocoding(device: str, places: Places) -> Iterator[Measure]:
    """On one core of the CPU, whatever the device. Faint noise gives the demo's mel a recording's grain."""
    length_s = 20
    wave = demo_speech(places, length_s)
    mel = log_mel(wave + np.random.default_rng(0).normal(0, 0.01, len(wave)).astype(np.float32), MELS["16k"])
    smooth = torch.nn.functional.avg_pool1d(mel.T, 3, stride=1, padding=1, count_include_pad=False).T
    vocoder = Vocoder()
    converter = Converter(trained("vc", places))
    with one_core():
        taken_s = dict(
            vocode=seconds(lambda: vocoder.from_mel(mel)),
            vocode_predicted=seconds(lambda: vocoder.from_mel(smooth)),
            griffin_lim=seconds(lambda: griffin_lim(mel, vocoder.settings)),
            convert=seconds(lambda: converter(wave, demo.RATE, "v2")),
        )
    yield "times real time on one core", {name: length_s / value for name, value in taken_s.items()}


def spotting(device: str, places: Places) -> Iterator[Measure]:
    """On one core of the CPU, whatever the device."""
    chunks = (32767 * demo_speech(places, 16)).astype(np.int16).reshape(-1, CHUNK_SAMPLES)
    listeners: dict[str, Callable[[np.ndarray], object]] = dict(ours=Detector(trained("kws", places)).push)
    wake = peer("openwakeword")
    if wake:
        listeners["openwakeword"] = wake.Model([wake.models["alexa"]["model_path"]]).predict
    sphinx = peer("pocketsphinx")
    if sphinx:
        decoder = sphinx.Decoder(keyphrase="computer", kws_threshold=1e-20, loglevel="FATAL")
        decoder.start_utt()
        listeners["pocketsphinx"] = lambda chunk: (decoder.process_raw(chunk.tobytes()), decoder.hyp())

    def chunk_ms(push: Callable[[np.ndarray], object]) -> float:
        return 1000 * seconds(lambda: [push(chunk) for chunk in chunks]) / len(chunks)

    with one_core():
        figures = {name: chunk_ms(push) for name, push in listeners.items()}
    yield "spot on one core, ms for an 80 ms chunk", figures


def main() -> None:
    groups = {group.__name__: group for group in (training, features, inference, vocoding, spotting)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", type=flags.device, default="cpu", help="cpu, cuda or mps (default: cpu)")
    parser.add_argument("--only", nargs="+", choices=groups, default=groups, help="groups to measure (default: all)")
    args = parser.parse_args()
    with runs.scratch(phrases=40, keywords=10) as places:
        for group in args.only:
            for name, figures in groups[group](args.device, places):
                runs.report(measure=name, **figures)


if __name__ == "__main__":
    main()
