"""The corpus and commands behind tests/checkpoints. `python tests/released.py` adds the current format's folder."""

import importlib
import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import soundfile as sf

from minispeech import checkpoint
from minispeech.encode import UnitEncoder
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer

FOLDER = Path(__file__).parent / "checkpoints"
COMMANDS = {  # released checkpoints were made by these, so they must never change
    "cpc": "train_cpc --crop-frames 48 --set channels=8 n_codes=8 z_dim=4 c_dim=4 layers=1",
    "dcnet": "train_dcnet --optimizer adam --seconds 0.5 --set hidden=2 embedding_dim=3 pitches=4 pitch_channels=2",
    "tacotron": "train_tts --set embedding_width=4 encoder_width=8 speaker_width=2 prenet_width=4 decoder_width=8 "
    "attention_width=4 postnet_width=4 postnet_layers=2",
    "diffspeech": "train_tts --model diffspeech --diffusion-share 0.5 --set width=4 hidden_width=4 encoder_layers=1 "
    "decoder_layers=1 predictor_width=4 denoiser_width=4 denoiser_layers=2 shallow_steps=4",
    "kws": "train_kws --keywords ab --workers 0 --batch-size 4 --valid-batches 2 --set width=8 memory_width=4 "
    "n_units=2",
}


def buzz(period):
    """A second of sawtooth in faint noise, by whole numbers alone: resuming checks the files' bytes."""
    n = np.arange(16000)
    return (n % period * 9000 // period * (abs(n - 8000) < 4000) + n * n * 7919 % 10007 // 100).astype(np.int16)


def write_corpus(folder):
    for voice, period in (("low", 130), ("high", 70)):
        (folder / voice).mkdir(parents=True)
        for index, text in enumerate(["ab", "ab", "ba", "a b", "b a", "aa"]):
            sf.write(folder / voice / f"{index}.wav", buzz(period + index), 16000)
            (folder / voice / f"{index}.txt").write_text(text)
    return folder


def train(model, data, out, steps):
    script, *flags = COMMANDS[model].split()
    importlib.import_module(script).main([*flags, "--data", str(data), "--out", str(out), "--steps", str(steps)])


def output(model, path):
    """A few numbers that depend on the features, the weights and the decoding."""
    wave = buzz(100) + buzz(63)
    if model == "cpc":
        return UnitEncoder(path)(wave, 16000, unquantized=True).unquantized[::10].ravel().tolist()
    if model == "dcnet":
        return sorted(Separator(path)(wave, 16000).std(1).tolist())
    if model == "kws":
        return [max(event.score for event in Detector(path, thresholds=0.01)(wave))]
    return Synthesizer(path).mels(["ab ba"], "low")[0][:6, ::16].ravel().tolist()


if __name__ == "__main__":
    (target := FOLDER / f"format-{checkpoint.FORMAT}").mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        data, outputs = write_corpus(Path(scratch, "data")), {}
        for model in COMMANDS:
            train(model, data, Path(scratch, model), 4)
            outputs[model] = np.round(
                output(model, shutil.copy(Path(scratch, model, "last.pt"), target / f"{model}.pt")), 5
            ).tolist()
    (target / "outputs.json").write_text(json.dumps(outputs) + "\n")
