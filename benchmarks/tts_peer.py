"""Text to audio beside Piper on one core, a JSON line each: python -m benchmarks.tts_peer RUN/best.pt

It needs `pip install piper-tts huggingface_hub`, and downloads Piper's voice unless --piper names its file.
Both read the same article a sentence at a time, in turns, and the median of the rounds is given. Loading the model
is timed apart. The pauses that we put between sentences cost nothing, so they do not count as speech.
"""

import argparse
import importlib
import json
import statistics
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import numpy as np
import torch

from minispeech.synthesize import Synthesizer

PIPER_REPOSITORY = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ARTICLE = """The ferry left the harbour an hour before dawn, with eleven passengers and a load of timber.
Nobody on board expected fog. By the time the captain saw the first grey bank of it, the lighthouse had already
vanished behind them, and the radio gave nothing but static. She slowed the engines and sent a boy to the bow.
What did he hear? At first there was only the water, then a bell, very faint and far to the left of where it should
have been. They turned towards it. Twenty minutes later the island rose out of the mist, close enough to count the
sheep on the hill."""

Speak = Callable[[str], Iterator[float]]  # from a text, the seconds of speech in each sentence as it is made


def ours(checkpoint: Path, sampling_steps: int | None) -> Speak:
    synthesizer = Synthesizer(checkpoint, sampling_steps=sampling_steps)

    def speak(text: str) -> Iterator[float]:
        for wave in synthesizer.stream(text, synthesizer.speakers[0]):
            yield len(np.trim_zeros(wave, "f")) / synthesizer.rate

    return speak


def download_piper_voice() -> Path:
    hub = importlib.import_module("huggingface_hub")
    hub.hf_hub_download(PIPER_REPOSITORY, PIPER_VOICE + ".json")
    return Path(hub.hf_hub_download(PIPER_REPOSITORY, PIPER_VOICE))


def piper(path: Path) -> Speak:
    library = importlib.import_module("piper")
    runtime = importlib.import_module("onnxruntime")
    options = runtime.SessionOptions()  # PiperVoice.load would take every core
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    session = runtime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    config = library.PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
    voice = library.PiperVoice(session=session, config=config)

    def speak(text: str) -> Iterator[float]:
        for chunk in voice.synthesize(text):
            yield len(chunk.audio_float_array) / chunk.sample_rate

    return speak


def read_aloud(speak: Speak, text: str) -> dict[str, float]:
    started = time.perf_counter()
    sentences = speak(text)
    speech_s = next(sentences)
    first_audio_s = time.perf_counter() - started
    speech_s += sum(sentences)
    total_s = time.perf_counter() - started
    return dict(times_real_time=speech_s / total_s, first_audio_s=first_audio_s, total_s=total_s, speech_s=speech_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkpoint", type=Path, help="a model trained with --language en-us")
    parser.add_argument("--piper", type=Path, metavar="ONNX", help="a Piper voice, with its .json beside it")
    parser.add_argument("--sampling-steps", type=int, help="as for synthesize")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    torch.set_num_threads(1)
    text = " ".join(ARTICLE.split())
    voice = args.piper or download_piper_voice()

    loaders = dict(minispeech=lambda: ours(args.checkpoint, args.sampling_steps), piper=lambda: piper(voice))
    speakers = {}
    load_s = {}
    for name, load in loaders.items():
        started = time.perf_counter()
        speakers[name] = load()
        list(speakers[name]("Ready."))
        load_s[name] = time.perf_counter() - started

    rounds = [{name: read_aloud(speak, text) for name, speak in speakers.items()} for _ in range(args.rounds)]
    for name in speakers:
        medians = {key: statistics.median(row[name][key] for row in rounds) for key in rounds[0][name]}
        figures = {key: round(value, 3) for key, value in dict(medians, load_s=load_s[name]).items()}
        print(json.dumps(dict(name=name, **figures)))


if __name__ == "__main__":
    main()
