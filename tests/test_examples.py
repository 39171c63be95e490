"""Each model's example, copied with its model file to an empty folder."""

import ast
import re
import runpy
import shutil
import sys

import numpy as np
import pytest
import soundfile as sf
from conftest import ROOT

from minispeech import audio
from minispeech.data import demo


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Gives the example's losses and the lines that it prints after them."""

    def run(model, *arguments, needs_features=True):
        folder = tmp_path / "copy"
        folder.mkdir()
        example = ROOT / f"examples/{model}_example.py"
        ours = [f"models/{model}.py", "features.py"] if needs_features else [f"models/{model}.py"]
        for path in example, *(ROOT / "minispeech" / name for name in ours):
            shutil.copy(path, folder)
            source = path.read_text("utf-8")
            imports = [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Import | ast.ImportFrom)]
            assert not any(re.search(r"minispeech|from \.", ast.unparse(node)) for node in imports)
        assert len(example.read_text("utf-8").splitlines()) <= 100

        monkeypatch.chdir(folder)
        monkeypatch.syspath_prepend(folder)
        monkeypatch.setattr(sys, "argv", [example.name, *map(str, arguments)])
        try:
            runpy.run_path(example.name, run_name="__main__")
        finally:
            for name in (model, "features"):
                sys.modules.pop(name, None)
        lines = capsys.readouterr().out.splitlines()
        losses = [float(line.split()[3]) for line in lines if line.startswith("step")]
        return losses, lines[len(losses) :]

    return run


def falls(losses, to):
    return np.mean(losses[-5:]) < to * np.mean(losses[:3])


def is_sound(path):
    wave, rate = sf.read(path)
    return rate == 16000 and len(wave) > 500 and wave.std() > 1e-4


def test_cpc(run, corpus):
    losses, (units,) = run("cpc", corpus, "--steps", 40, "--batch-size", 2)
    assert falls(losses, 0.95)
    assert len(set(units.partition(":")[2].split())) > 3


def test_dcnet(run, corpus):
    losses, _ = run("dcnet", corpus, "out", "--steps", 15, "--batch-size", 2, needs_features=False)
    assert falls(losses, 0.7)
    mixture, first, second = (sf.read(f"out/{name}.wav")[0] for name in ("mixture", "speaker1", "speaker2"))
    np.testing.assert_allclose(first + second, mixture, atol=1e-3)
    assert is_sound("out/speaker1.wav") and is_sound("out/speaker2.wav")


def test_tacotron(run, corpus):
    losses, _ = run("tacotron", corpus / "v1", "said.wav", "--text", "mina", "--steps", 25, "--batch-size", 2)
    assert falls(losses, 0.85) and is_sound("said.wav")


def test_diffspeech(run, corpus):
    losses, _ = run("diffspeech", corpus / "v1", "said.wav", "--text", "mina", "--steps", 30, "--batch-size", 2)
    assert falls(losses[:15], 0.7) and is_sound("said.wav")
    # The denoiser takes a hundred steps to leave its first guess of zero, whose error is a normal deviate's mean size.
    assert np.mean(losses[15:]) == pytest.approx(np.sqrt(2 / np.pi), abs=0.02)


def test_dfsmn(run, tmp_path):
    rng = np.random.default_rng(0)
    for word in ("minami", "salo"):
        for number in range(10):
            audio.write(tmp_path / f"words/{word}/{number}.wav", demo.speak(word, "v1", rng), 16000)
    losses, results = run("dfsmn", tmp_path / "words", "minami", "--steps", 100, "--batch-size", 6)
    assert falls(losses, 0.3)
    assert results == ["minami: minami is heard in 1 of 1 recordings", "salo: minami is heard in 0 of 1 recordings"]
