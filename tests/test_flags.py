"""What the scripts' flags turn into."""

import json
import math
import shutil
import sys
import time

import numpy as np
import pytest
import torch
from conftest import same_weights, train

import train_cpc
from benchmarks import devices
from minispeech import checkpoint
from minispeech.errors import clean_exit
from minispeech.models import cpc
from minispeech.script import Run
from minispeech.training.logs import read_log


def refused(capsys, *arguments):
    with pytest.raises(SystemExit) as stop:
        train(*arguments)
    assert stop.value.code == 2
    return capsys.readouterr().err


def test_a_repeated_flag_keeps_the_last_and_says_so(capsys):
    args = train_cpc.parse("--data a --data b c --lr 1 --lr 2 --seed 1 --seed 1 --set layers=1 --set gain=0".split())
    assert [path.name for path in args.data] == ["b", "c"] and args.lr == 2 and len(args.set) == 2
    first, second = capsys.readouterr().err.splitlines()
    assert "only the last is used; to use several, write --data A B" in first and "--lr" in second


@pytest.mark.parametrize("recorded", [True, False], ids=["this version", "0.1.0"])
def test_a_run_keeps_its_recipe_and_sizes_when_the_preset_changes(recorded, corpus, tmp_path, monkeypatch, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train("cpc", corpus, whole, "--steps", 2, "--save-every", 1)
    state = checkpoint.load(whole / "step-00000001.pt")
    if not recorded:
        del state["config"]["recipe"]
    broken.mkdir()
    torch.save(state, broken / "last.pt")
    changed = dict(optimizer="sgd", lr=0.5, features="upstream", predict_steps=2, clip_value=1e-9)
    monkeypatch.setitem(train_cpc.RECIPES, "small", train_cpc.RECIPES["small"] | changed)
    monkeypatch.setitem(cpc.PRESETS, "small", {})
    train("cpc", corpus, broken, "--steps", 2)
    assert same_weights(whole / "last.pt", broken / "last.pt")
    assert "--preset was small, is now paper" in refused(capsys, "cpc", corpus, broken, "--preset", "paper")
    assert "model.gain was 0.4, is now 0" in refused(capsys, "cpc", corpus, broken, "--set", "gain=0")
    assert "features was 'normalised'" in refused(capsys, "cpc", corpus, broken, "--features", "upstream")


def test_an_unrecorded_preset_is_read_from_the_run_folder(trained, tmp_path):
    state = checkpoint.load(trained("cpc"))
    del state["config"]["recipe"]
    torch.save(state, tmp_path / "last.pt")
    (tmp_path / "config.json").write_text(json.dumps(dict(task="cpc", config={}, rows={}, flags={"preset": "paper"})))
    args = train_cpc.parse(["--out", str(tmp_path)])
    assert (args.preset, args.lr, args.optimizer) == ("paper", 4e-4, "adam")


def test_flags_that_init_or_a_resumed_run_overrule_are_named(trained, corpus, tmp_path, capsys):
    flags = ["--init", trained("cpc"), "--features", "upstream", "--steps", 1]
    train("cpc", corpus, tmp_path, *flags)
    assert "--features is not used" in capsys.readouterr().err
    assert checkpoint.load(tmp_path / "last.pt")["config"]["features"] == "normalised"
    train("cpc", corpus, tmp_path, *flags, "--steps", 2)
    assert "--init is not used" in capsys.readouterr().err and checkpoint.load(tmp_path / "last.pt")["step"] == 2


@pytest.mark.parametrize("damage", ["setting", "value", "tensor", "shape", "config"])
def test_a_checkpoint_that_makes_no_model_gets_one_line(damage, trained):
    state = checkpoint.load(trained("cpc"))
    assert not checkpoint.build_model(cpc.Encoder, state, "a.pt", "encoder.").training
    if damage == "setting":
        state["config"]["model"]["mine"] = 1
    elif damage == "value":
        state["config"]["model"]["channels"] = "many"
    elif damage == "tensor":
        del state["model"]["encoder.conv.weight"]
    elif damage == "shape":
        state["model"]["encoder.conv.weight"] = torch.ones(1)
    else:
        del state["config"]["model"]
    with pytest.raises(checkpoint.CheckpointError, match=r"^a\.pt: [^\n]+$"):
        checkpoint.build_model(cpc.Encoder, state, "a.pt", "encoder.")


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--set channels=True", "like the present one"),
        ("--set gain=1e999", "from 0 to"),
        ("--set channels=100000", "make no Encoder"),
        ("--set layers=1000000", "5,000 tensors"),
        ("--set layers={[1]:2}", "like the present one"),
        ("--batch-speakers 1000000", "at most 4096"),
        ("--batch-speakers 4000 --batch-crops 4000", "above 4096"),
        ("--lr 1e308", "too large"),
        (f"--steps {'9' * 400}", "too large"),
        ("--workers 100000", "at most 256"),
    ],
    ids=lambda text: text[:24],
)
def test_absurd_sizes_are_refused(flags, message, corpus, tmp_path, capsys):
    assert message in refused(capsys, "cpc", corpus, tmp_path, *flags.split())


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60, dtype=torch.uint8), lambda: np.empty(2**60, np.uint8)])
def test_running_out_of_memory_is_one_line(allocate, capsys):
    with pytest.raises(SystemExit, match="2"):
        clean_exit()(allocate)()
    assert capsys.readouterr().err.startswith("error: out of memory")


@pytest.mark.parametrize(
    "key", ["model.encoder.conv.weight", "trainer.cursor", "optimizer.state", "config.model", "step"]
)
def test_a_resumed_checkpoint_that_lacks_a_part_gets_one_line(key, trained, corpus, tmp_path, capsys):
    state = checkpoint.load(trained("cpc"))
    outer, _, inner = key.partition(".")
    (state[outer] if inner else state).pop(inner or outer)
    torch.save(state, tmp_path / "last.pt")
    assert refused(capsys, "cpc", corpus, tmp_path, "--steps", 5).splitlines()[-1].startswith(f"error: {tmp_path}")


def test_log_lines_that_are_not_ours_are_passed_over(trained, corpus, tmp_path):
    run = shutil.copytree(trained("cpc").parent, tmp_path / "run")
    before = read_log(run)
    with (run / "log.jsonl").open("a") as file:
        file.write('{"loss": 1.0}\nnull\n[1]\n{"step": "x", "split": "train"}\n{"spl')
    assert read_log(run) == before
    train("cpc", corpus, run, "--steps", 5)
    assert read_log(run)[-1]["step"] == 5


def test_each_call_has_its_own_clock():
    began = time.monotonic()
    assert train_cpc.parse(["--minutes", "1"]).started >= began


def test_the_last_line_is_quoted_for_the_systems_shell(monkeypatch):
    run = Run(train_cpc.parse(["--out", "my run"]))
    assert run.how_to_use("encode", "it's").endswith("""encode 'my run/best.pt' 'it'"'"'s'""")
    monkeypatch.setattr(sys, "platform", "win32")
    assert run.how_to_use("encode", "it's").endswith("""encode "my run/best.pt" it's""")


def test_the_device_check_passes_here_and_can_fail(capsys):
    devices.main(["--models", "cpc", "--precisions", "fp32"])
    assert json.loads(capsys.readouterr().out)["gap"] == 0
    reference = [dict(grad_norm=2.0, loss=4.0)]
    assert devices.gap([dict(grad_norm=2.0, loss=5.0)], reference) == 0.25
    assert devices.gap([dict(loss=4.0)], reference) == math.inf  # its update was skipped
