import importlib
import os
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from minispeech import spoken_keywords
from minispeech.data import demo
from minispeech.data.kws import recordings

ROOT = Path(__file__).resolve().parents[1]
SHARED = ROOT.parent / "shared"
os.environ["OMP_NUM_THREADS"] = "1"  # for subprocesses: tests run side by side
os.environ["PYTHONPATH"] = str(ROOT)
torch.set_num_threads(1)

TORCHRUN = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]

# For each model: its script, and flags that make it tiny.
TINY = {
    "vc": (
        "train_vc",
        f"--units {shlex.quote(str(ROOT / 'tests/checkpoints/format-1/cpc.pt'))} --batch-size 2 --crop-frames 32 "
        "--set width=8 content_layers=1 voice_layers=1",
    ),
    "vocoder": ("train_vocoder", "--batch-size 2 --crop-frames 12 --set width=8 layers=1 pitch_width=8 pitch_layers=1"),
    "cpc": ("train_cpc", "--set channels=16 n_codes=16 z_dim=8 c_dim=8 layers=1 --batch-crops 2 --crop-frames 48"),
    "dcnet": (
        "train_dcnet",
        "--set hidden=4 layers=1 embedding_dim=3 pitches=4 pitch_channels=2 --batch-size 4 --seconds 0.5",
    ),
    "tacotron": (
        "train_tts",
        "--model tacotron --batch-frames 400 --set embedding_width=4 encoder_width=8 speaker_width=2 prenet_width=4 "
        "decoder_width=8 attention_width=4 postnet_width=4 postnet_layers=2",
    ),
    "fastspeech": (
        "train_tts",
        "--batch-frames 400 --set width=8 hidden_width=8 encoder_layers=1 decoder_layers=1 predictor_width=4",
    ),
    "diffspeech": (
        "train_tts",
        "--model diffspeech --batch-frames 400 --diffusion-share 0.5 --set width=8 hidden_width=8 encoder_layers=1 "
        "decoder_layers=1 predictor_width=4 denoiser_width=8 denoiser_layers=2 shallow_steps=4 temperature=0.2",
    ),
    "kws": (
        "train_kws",
        "--keywords minami --workers 0 --batch-size 4 --valid-batches 2 --set width=8 memory_width=4 n_units=2",
    ),
}


def train(model, data, out, *extra):
    script, flags = TINY[model]
    importlib.import_module(script).main(
        [*shlex.split(flags), "--data", str(data), "--out", str(out), *map(str, extra)]
    )
    return Path(out)


def weights(path):
    return torch.load(path, weights_only=True)["model"]


def same_weights(first, second):
    first, second = weights(first), weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[name], second[name]) for name in first)


@pytest.fixture(scope="session", autouse=True)
def cache_folder(tmp_path_factory):
    os.environ["MINISPEECH_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def shared():
    if not (SHARED / "judge.py").is_file():
        pytest.skip("needs ../shared, which holds upstream's vectors and the scorer")
    return SHARED


@pytest.fixture(scope="session")
def judge(shared):
    spec = importlib.util.spec_from_file_location("judge", shared / "judge.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return demo.write(tmp_path_factory.mktemp("corpus"), phrases=4, keywords=2)


@pytest.fixture(scope="session")
def speech():
    return demo.speak("salo minami fila", "v3", np.random.default_rng(0))


@pytest.fixture(scope="session")
def trained(corpus, tmp_path_factory):
    """The best.pt of a four-step run of a tiny model."""
    runs = {}

    def get(model):
        if model not in runs:
            runs[model] = train(model, corpus, tmp_path_factory.mktemp(model), "--steps", 4)
        return runs[model] / "best.pt"

    return get


@pytest.fixture(scope="session")
def few_negatives(tmp_path_factory):
    """The first of the bundled excerpts, which are quick to decode."""
    bundle = torch.load(recordings.BUNDLED_NEGATIVES, weights_only=True)
    path = tmp_path_factory.mktemp("bundle") / "negatives.pt"
    torch.save(bundle | {kind: bundle[kind][:12].clone() for kind in ("speech", "noise")}, path)
    return path


@pytest.fixture
def light_bundle(few_negatives, monkeypatch):
    """Also few synthetic keywords."""
    monkeypatch.setattr(recordings, "BUNDLED_NEGATIVES", few_negatives)
    monkeypatch.setattr(spoken_keywords, "CLIPS", {"keywords": 8, "near misses": 2})
