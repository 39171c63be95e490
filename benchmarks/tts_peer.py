"""An exported voice beside one of Piper's own, both through Piper on one core: python -m benchmarks.tts_peer shipped

It needs `pip install piper-tts huggingface_hub`, and downloads Piper's voice unless --piper names its file.
Both read the same article in turns, and each gets a line of JSON with the medians of the rounds, in CPU time.
"""

import argparse
import json
import statistics
import tempfile
import time
from pathlib import Path

import onnxruntime  # type: ignore[import-untyped]
from piper import PiperConfig, PiperVoice

from minispeech.export.piper import export

PIPER_REPOSITORY = "rhasspy/piper-voices"
PIPER_VOICE = "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
ARTICLE = """The ferry left the harbour an hour before dawn, with eleven passengers and a load of timber.
Nobody on board expected fog. By the time the captain saw the first grey bank of it, the lighthouse had already
vanished behind them, and the radio gave nothing but static. She slowed the engines and sent a boy to the bow.
What did he hear? At first there was only the water, then a bell, very faint and far to the left of where it should
have been. They turned towards it. Twenty minutes later the island rose out of the mist, close enough to count the
sheep on the hill."""


def exported(checkpoint: Path, folder: str) -> Path:
    path = Path(folder, "minispeech.onnx")
    export(checkpoint, path)
    return path


def download_piper_voice() -> Path:
    from huggingface_hub import hf_hub_download

    hf_hub_download(PIPER_REPOSITORY, PIPER_VOICE + ".json")
    return Path(hf_hub_download(PIPER_REPOSITORY, PIPER_VOICE))


def load(path: Path) -> PiperVoice:
    options = onnxruntime.SessionOptions()  # PiperVoice.load would take every core
    options.intra_op_num_threads = 1
    options.inter_op_num_threads = 1
    session = onnxruntime.InferenceSession(str(path), options, providers=["CPUExecutionProvider"])
    config = PiperConfig.from_dict(json.loads(Path(f"{path}.json").read_bytes()))
    voice = PiperVoice(session=session, config=config)
    list(voice.synthesize("Ready."))
    return voice


def read_aloud(voice: PiperVoice) -> dict[str, float]:
    started = time.process_time()
    text = " ".join(ARTICLE.split())
    sentences_s = (len(chunk.audio_float_array) / chunk.sample_rate for chunk in voice.synthesize(text))
    speech_s = next(sentences_s)
    first_audio_s = time.process_time() - started
    speech_s += sum(sentences_s)
    total_s = time.process_time() - started
    return dict(times_real_time=speech_s / total_s, first_audio_s=first_audio_s, total_s=total_s, speech_s=speech_s)


def compare(paths: list[Path], n_rounds: int) -> None:
    voices = [load(path) for path in paths]
    rounds = [[read_aloud(voice) for voice in voices] for _ in range(n_rounds)]
    for path, rows in zip(paths, zip(*rounds, strict=True), strict=True):
        medians = {key: round(statistics.median(row[key] for row in rows), 3) for key in rows[0]}
        print(json.dumps(dict(name=path.stem, **medians, megabytes=round(path.stat().st_size / 1e6, 1))))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("voice", type=Path, help="an English NAME.onnx from minispeech export, or what to export")
    parser.add_argument("--piper", type=Path, metavar="ONNX", help="a Piper voice, with its .json beside it")
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        ours = args.voice if args.voice.suffix == ".onnx" else exported(args.voice, folder)
        compare([ours, args.piper or download_piper_voice()], args.rounds)


if __name__ == "__main__":
    main()
