"""The corpus and commands behind tests/checkpoints. `python tests/released.py NAME` makes a new release's folder."""

import importlib
import json
import shlex
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import soundfile as sf
import torch

from minispeech import checkpoint
from minispeech.convert import Converter
from minispeech.encode import UnitEncoder
from minispeech.models.dfsmn import DFSMN
from minispeech.pretrained import WEIGHTS
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer
from minispeech.vocode import Vocoder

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
LATER_COMMANDS = {  # the tasks and variants that version 0.2.0 added
    "vocoder": "train_vocoder --optimizer adam --batch-size 2 --crop-frames 12 --set width=4 layers=1 pitch_width=4 "
    "pitch_layers=1",
    "vc": "train_vc --units {units} --optimizer adam --batch-size 2 --crop-frames 32 --set width=8 content_layers=1 "
    "voice_layers=1",
    "dcnet": COMMANDS["dcnet"] + " --rate 16000 --noise {data}/low --reverb 0.5",
    "diffspeech": COMMANDS["diffspeech"] + " --optimizer adam --language en-us",
    "kws": "train_kws --keywords ab --workers 0 --batch-size 4 --valid-batches 2 --init {base} --freeze 1 "
    "--set n_units=1",
    "base": "train_kws_base --optimizer adam --workers 0 --batch-size 1 --valid-batches 1 --set width=8 memory_width=4 "
    "n_units=2",
}
TYPED_KEYWORD = "abracadabra"  # it is learnt from text alone, so its command gets no --data
FORMAT_2_COMMANDS = {  # version 0.3.0
    "cpc": COMMANDS["cpc"],
    "denoiser": "train_dcnet --optimizer adam --seconds 0.5 --rate 16000 --noise {data}/low --reverb 0.5 --turns 0.5 "
    "--set bin_channels=2 print_width=4 hidden=2 embedding_dim=3 pitches=4 pitch_channels=2",
    "tacotron": COMMANDS["tacotron"] + " --model tacotron --optimizer adam",
    "fastspeech": "train_tts --optimizer adam --language en-us --set width=4 hidden_width=4 encoder_layers=1 "
    "decoder_layers=1 predictor_width=4",
    "diffspeech": LATER_COMMANDS["diffspeech"],
    "wake": f"train_kws --keywords {TYPED_KEYWORD} --optimizer adam --workers 0 --batch-size 4 --valid-batches 2 "
    "--init {tiny_base}",
    "base": LATER_COMMANDS["base"] + " --language en-us",
    "vocoder": LATER_COMMANDS["vocoder"],
    "vc": LATER_COMMANDS["vc"],
}
RELEASES = {"format-1": COMMANDS, "version-0.2.0": LATER_COMMANDS, "version-0.3.0": FORMAT_2_COMMANDS}  # by folders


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


def train(model, data, out, steps, release="format-1"):
    places = dict(data=data, base=WEIGHTS / "kws-base.pt", units=FOLDER / "format-1/cpc.pt")
    places["tiny_base"] = FOLDER / "version-0.2.0/base.pt"
    script, *flags = (word.format(**places) for word in shlex.split(RELEASES[release][model]))
    if TYPED_KEYWORD not in flags:
        flags += ["--data", str(data)]
    importlib.import_module(script).main([*flags, "--out", str(out), "--steps", str(steps)])


def output(model, path):
    """A few numbers that depend on the features, the weights and the decoding."""
    wave = buzz(100) + buzz(63)
    if model == "cpc":
        return UnitEncoder(path)(wave, 16000, unquantized=True).unquantized[::10].ravel().tolist()
    if model == "dcnet":
        return sorted(Separator(path)(wave, 16000).std(1).tolist())
    if model == "denoiser":
        return Separator(path, speakers=1)(wave, 16000).reshape(8, -1).std(1).tolist()
    if model in ("kws", "wake"):
        return [max(event.score for event in Detector(path, thresholds=0.01)(wave))]
    if model == "base":
        network = checkpoint.build_model(DFSMN, checkpoint.load(path, "kws"), path)
        return network(torch.linspace(-9, 3, 1200).view(1, 10, 1, 120))[0, ::3].flatten().tolist()
    if model == "vocoder":
        return Vocoder(path)(wave, 16000)[4000:12000].reshape(4, -1).std(1).tolist()
    if model == "vc":
        return Converter(path)(wave, 16000, "low")[4000:12000].reshape(4, -1).std(1).tolist()
    return Synthesizer(path).mels(["ab ba"], "low")[0][:6, ::16].ravel().tolist()


if __name__ == "__main__":
    release = sys.argv[1]
    (target := FOLDER / release).mkdir(parents=True)
    with tempfile.TemporaryDirectory() as scratch:
        data, outputs = write_corpus(Path(scratch, "data")), {}
        for model in RELEASES[release]:
            train(model, data, Path(scratch, model), 4, release)
            outputs[model] = np.round(
                output(model, shutil.copy(Path(scratch, model, "last.pt"), target / f"{model}.pt")), 5
            ).tolist()
    (target / "outputs.json").write_text(json.dumps(outputs) + "\n")
