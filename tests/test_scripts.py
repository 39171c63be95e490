"""What holds for all the scripts, and for all the commands that read audio."""

import importlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import ROOT, TINY, TORCHRUN, same_weights, train

from minispeech import audio, checkpoint
from minispeech.__main__ import main
from minispeech.trainer import Trainer

EVERY_MODEL = pytest.mark.parametrize("model", TINY)
READERS = pytest.mark.parametrize("model, command", [("cpc", "encode"), ("dcnet", "separate"), ("kws", "spot")])


def refused(capsys, call, *arguments):
    with pytest.raises(SystemExit) as stop:
        call(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


@EVERY_MODEL
def test_the_run_folder_and_exact_resume(model, trained, corpus, tmp_path, monkeypatch, capsys):
    step = Trainer.step

    def interrupted(self):
        os.kill(os.getpid(), signal.SIGTERM)
        step(self)

    with monkeypatch.context() as patch:
        patch.setattr(Trainer, "step", interrupted)
        for _ in range(3):
            with pytest.raises(SystemExit, match="143"):
                train(model, corpus, tmp_path, "--steps", 4)
    train(model, corpus, tmp_path, "--steps", 4)
    assert same_weights(tmp_path / "last.pt", trained(model).with_name("last.pt"))
    assert {"last.pt", "best.pt", "config.json", "log.jsonl"} < {path.name for path in tmp_path.iterdir()}
    assert any((tmp_path / "samples").glob("*.png")) and "-m minispeech" in capsys.readouterr().err
    assert {"format", "task", "step", "config", "model"} < torch.load(tmp_path / "best.pt", weights_only=True).keys()
    train(model, corpus, tmp_path, "--validate-only")
    scores = json.dumps(checkpoint.load(tmp_path / "last.pt")["scores"])
    assert json.loads(capsys.readouterr().out) == json.loads(scores, parse_constant=lambda _: None)


@EVERY_MODEL
def test_mixed_precision(model, corpus, tmp_path, capsys):
    train(model, corpus, tmp_path, "--steps", 2, "--precision", "bf16", "--accumulate", 2)
    assert "skipped, as" not in capsys.readouterr().err and checkpoint.load(tmp_path / "best.pt")["step"] == 2


def test_every_script_under_torchrun_with_workers(corpus, tmp_path):
    (tmp_path / "all.py").write_text(
        "import os, sys, torch\nfrom conftest import TINY, train\nfrom minispeech.trainer import Trainer\n"
        "if __name__ == '__main__':\n"
        "    close = Trainer.checkpoint\n"
        "    Trainer.checkpoint = lambda t, scores: (torch.save(dict(model=dict(t.model.named_parameters())), "
        "f'{t.out}.{t.rank}'), close(t, scores))\n"
        f"    for model in TINY:\n        train(model, {str(corpus)!r}, model, '--steps', 2, '--workers', "
        "os.environ['RANK'])\n"
    )
    environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(ROOT), str(ROOT / "tests")])}
    result = subprocess.run(
        [*TORCHRUN, "all.py"], cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=400
    )
    assert result.returncode == 0, result.stderr
    for model in TINY:
        assert (
            same_weights(tmp_path / f"{model}.0", tmp_path / f"{model}.1") and (tmp_path / model / "best.pt").exists()
        )


@pytest.mark.filterwarnings("ignore:Initializing zero-element")
def test_changed_data_and_bad_settings_are_refused(corpus, tmp_path, capsys):
    data = shutil.copytree(corpus, tmp_path / "data")
    train("cpc", data, tmp_path / "run", "--steps", 1)
    assert "a cpc checkpoint" in refused(capsys, train, "dcnet", data, tmp_path / "run", "--steps", 1)
    shutil.rmtree(data / "v1")
    assert "data.train was" in refused(capsys, train, "cpc", data, tmp_path / "run", "--steps", 2)
    for flags, message in {
        "--set depth=2": "choose from",
        "--set layers=x": "like the present one, 1",
        "--set n_codes=0": "at least 1",
        "--set n_mels=20": "the data decide it",
        "--monitor step_accuracy --steps 1": "cannot monitor",
        "--monitor acc": "--monitor-mode",
        "--set channels=0": "a size is 0",
        f"--out {data / 'README.txt'}": "README.txt",
        f"--init {data}": "no such file",
        "--lr nan": "above 0",
        "--device tpu": "not available",
    }.items():
        assert message in refused(capsys, train, "cpc", data, tmp_path / "other", *flags.split())


@pytest.mark.parametrize("script", sorted(path.stem for path in ROOT.glob("train_*.py")))
def test_every_flag_has_help(script, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")
    with pytest.raises(SystemExit):
        importlib.import_module(script).main(["--help"])
    flags = capsys.readouterr().out.split("\n  --")[1:]
    assert len(flags) > 30 and all(flag.strip().count(" ") > 2 and "None" not in flag for flag in flags)
    assert sum("(default" in flag for flag in flags) > 30


@pytest.mark.parametrize(
    "command", ["encode", "separate", "synthesize", "spot", "vocode", "convert", "evaluate", "plot", "export"]
)
def test_every_optional_flag_of_a_command_gives_its_default(command, capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")
    with pytest.raises(SystemExit):
        main([command, "--help"])
    usage, *flags = capsys.readouterr().out.split("\n  --")
    optional = [flag for flag in flags if re.search(rf"\[--{flag.split()[0]}( [^|\]]*)?\]", usage)]
    assert optional and all("(default" in flag for flag in optional)


@READERS
def test_odd_inputs_give_valid_output_and_a_bad_one_stops_nothing(model, command, trained, speech, tmp_path, capsys):
    folder, out = tmp_path / "in", tmp_path / "out"
    (folder / "sub").mkdir(parents=True)
    (folder / "bad.wav").write_text("not audio")
    for name, wave in {
        "none": [],
        "few": [0.1, -0.2, 0.3],
        "silent": np.zeros(9000),
        "sub/x": speech,
        "x": speech,
    }.items():
        sf.write(folder / f"{name}.wav", wave, 16000)
    sf.write(tmp_path / "X.flac", speech[:8000], 16000)
    arguments = [command, trained(model), folder, tmp_path / "X.flac", tmp_path / "gone.wav"] + ["--out", out] * (
        command != "spot"
    )
    printed = refused(capsys, main, list(map(str, arguments)))
    assert "bad.wav: cannot be decoded" in printed and "gone.wav: no such file" in printed and "2 left out" in printed
    if command != "spot":
        ending, read = (".npy", np.load) if command == "encode" else ("_s2.wav", lambda path: audio.read(path)[0])
        results = {name: read(out / (name + ending)) for name in ("none", "few", "silent", "sub/x", "x", "X-2")}
        assert all(np.isfinite(result).all() for result in results.values()) and len(results["X-2"]) < len(results["x"])


def test_an_input_is_never_overwritten(trained, speech, tmp_path, capsys):
    for name in ("a.wav", "a_s1.wav"):
        audio.write(tmp_path / name, speech, 16000)
    assert "is an input" in refused(
        capsys, main, f"separate {trained('dcnet')} {tmp_path} --out {tmp_path} --overwrite".split()
    )
    np.testing.assert_allclose(audio.read(tmp_path / "a_s1.wav")[0], speech, atol=1e-4)


def test_an_extra_output_never_replaces_another_inputs(trained, speech, tmp_path, capsys):
    for name in ("a.wav", "a.context.wav"):
        audio.write(tmp_path / name, speech, 16000)
    arguments = f"encode {trained('cpc')} {tmp_path} --out {tmp_path / 'units'} --context"
    assert "two inputs would write it" in refused(capsys, main, arguments.split())


def test_one_speaker_makes_no_mixtures(corpus, tmp_path, capsys):
    shutil.copytree(corpus / "v1", tmp_path / "data/ann")
    assert "need 2 speakers, but there are 1" in refused(capsys, train, "dcnet", tmp_path / "data", tmp_path / "run")


def test_wrong_checkpoints_are_refused(trained, tmp_path, capsys):
    torch.save(checkpoint.load(trained("kws")) | {"format": checkpoint.FORMAT + 1}, tmp_path / "newer.pt")
    torch.save({"weight": torch.ones(1)}, tmp_path / "foreign.pt")
    torch.save(checkpoint.load(trained("kws")) | {"extra": {}}, tmp_path / "bare.pt")
    (tmp_path / "cut.pt").write_bytes(trained("kws").read_bytes()[:5000])
    cases = {
        tmp_path / "newer.pt": "upgrade",
        tmp_path / "foreign.pt": "not one of our",
        tmp_path / "cut.pt": "damaged",
        tmp_path / "bare.pt": "thresholds",
        trained("cpc"): "needs a kws",
    }
    for path, message in cases.items():
        printed = refused(capsys, main, ["spot", str(path), "x.wav"])
        assert str(path) in printed and message in printed


def test_a_checkpoint_stripped_to_its_weights_starts_a_run_but_resumes_none(trained, corpus, tmp_path, capsys):
    state = checkpoint.load(trained("cpc"))
    torch.save({key: state[key] for key in ("format", "task", "step", "config", "model")}, path := tmp_path / "bare.pt")
    assert "--init" in refused(capsys, lambda flags: train("cpc", corpus, tmp_path / "a", *flags), ["--resume", path])
    assert (train("cpc", corpus, tmp_path / "b", "--init", path, "--steps", 1) / "best.pt").exists()


def test_evaluate_scores_the_rest_of_a_corpus_with_a_bad_file_and_exits_2(trained, corpus, tmp_path, capsys):
    shutil.copytree(corpus / "v1/wavs", tmp_path / "data")
    (tmp_path / "data/bad.wav").write_text("not audio")
    arguments = ["evaluate", str(trained("cpc")), "--data", str(tmp_path / "data")]
    capsys.readouterr()
    with pytest.raises(SystemExit, match="2"):
        main(arguments)
    printed = capsys.readouterr()
    assert "bad.wav" in printed.err and json.loads(printed.out)["bitrate"] > 0


def test_export_refuses_the_flags_of_the_other_task(trained, tmp_path, capsys):
    for model, flags in (("fastspeech", "--audio"), ("kws", "--vocoder mine.pt")):
        arguments = f"export {trained(model)} --out {tmp_path / 'a.onnx'} {flags}".split()
        assert "are for keywords" in refused(capsys, main, arguments)


def test_plot_and_a_missing_extra(trained, tmp_path, capsys, monkeypatch):
    from matplotlib.image import imread

    arguments = ["plot", str(trained("cpc").parent), str(trained("kws").parent), "--out", str(tmp_path / "c.png")]
    main(arguments)
    assert imread(tmp_path / "c.png").std() > 0 and imread(trained("cpc").parent / "samples/units.png").shape == (
        488,
        900,
        3,
    )
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    assert "c.png exists" in refused(capsys, main, arguments)
    assert "pip install matplotlib" in refused(capsys, main, [*arguments, "--overwrite"])


@pytest.mark.parametrize("model, flag", [("kws", "--false-alarms"), ("fastspeech", "--lexicon")])
def test_a_flag_that_would_not_reach_the_best_checkpoint_is_refused(model, flag, trained, corpus, tmp_path, capsys):
    run = shutil.copytree(trained(model).parent, tmp_path / "run")
    (tmp_path / "words.txt").write_text("zzz salo\n")
    value = tmp_path / "words.txt" if flag == "--lexicon" else 0.1
    assert f"cannot resume, because {flag}" in refused(capsys, train, model, corpus, run, flag, value)


def test_a_run_on_a_dump_records_its_features_and_refuses_others(tmp_path, capsys):
    for part, array in (("in", np.array([3, 4, 5])), ("out", np.random.default_rng(0).normal(size=(30, 80)))):
        (folder := tmp_path / f"org/train/{part}_tacotron").mkdir(parents=True)
        for name in "abc":
            np.save(folder / f"{name}-feats.npy", array)
    arguments = "tacotron", tmp_path / "org", tmp_path / "run", "--steps", 1
    assert "not --features hifigan" in refused(capsys, train, *arguments, "--features", "hifigan")
    assert checkpoint.load(train(*arguments) / "last.pt")["flags"]["features"] == "ttslearn"
    train(*arguments)


def test_a_command_does_all_the_audio_in_a_folder_or_exits_2(trained, speech, tmp_path, capsys):
    for name in ("a", "b", "_background_noise_/c"):
        audio.write(tmp_path / f"in/{name}.wav", speech, 16000)
    command = ["encode", str(trained("cpc")), str(tmp_path / "in"), "--out", str(tmp_path / "out"), "--overwrite"]
    main(command)
    assert len(list((tmp_path / "out").rglob("*.npy"))) == 3
    (tmp_path / "in/metadata.csv").write_text("a|salo\n")
    assert "its list lacks 2 recordings" in refused(capsys, main, command)


def test_a_vocoder_is_never_replaced_whatever_its_name(tmp_path, capsys):
    vocoder = str(shutil.copy(ROOT / "minispeech/weights/vocoder-16k.pt", tmp_path / "vocoder.bin"))
    command = ["export", "shipped", "--vocoder", vocoder, "--out", vocoder, "--overwrite"]
    assert "is an input or a checkpoint" in refused(capsys, main, command)
