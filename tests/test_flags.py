"""Where a flag's value comes from: what was typed, else the resumed run, else --init, else the recipe."""

import json
import sys

import pytest
import torch
from conftest import same_weights, train

import train_cpc
from minispeech import checkpoint, flags
from minispeech.errors import clean_exit
from minispeech.models import cpc
from minispeech.plot import read_log
from minispeech.script import Run


def refused(capsys, *arguments):
    with pytest.raises(SystemExit, match="2"):
        train(*arguments)
    return capsys.readouterr().err


def parse(text):
    return train_cpc.parse(text.split())


def test_a_list_flag_that_is_typed_twice_keeps_both(tmp_path):
    args = parse(f"--out {tmp_path} --data a --data b c --lr 1 --lr 2 --set layers=1 --set revive=false")
    assert [path.name for path in args.data] == ["a", "b", "c"] and args.lr == 2
    assert args.set == [("layers", 1), ("revive", False)]


@pytest.mark.parametrize(
    "typed, budget",
    [
        ("--data a", (None, 12_000, None, 1000)),
        ("--data a --preset paper", (None, 264_000, None, 6000)),
        ("", (None, None, 1, 1000)),
        ("--steps 3", (None, 3, None, 1000)),
        ("--data a --minutes 2", (None, None, 2, 1000)),
        ("--data a --epochs 2", (2, None, None, 0)),
    ],
)
def test_a_typed_budget_replaces_the_recipes(typed, budget, tmp_path):
    args = parse(f"--out {tmp_path} {typed}")
    assert (args.epochs, args.steps, args.minutes, args.validate_every) == budget


def test_a_typed_flag_wins_even_with_the_parsers_own_default(tmp_path):
    assert parse(f"--out {tmp_path}").lr == 3e-3 and parse(f"--out {tmp_path} --lr 0.001").lr == 1e-3


def test_init_has_a_recipe_of_its_own(trained, tmp_path):
    recipes = {"small": dict(lr=0.1, seed=4), "paper": {}, "init": dict(lr=0.2)}
    for init, lr in (([], 0.1), (["--init", str(trained("cpc"))], 0.2)):
        args = flags.parse(flags.parser("", "loss"), ["--out", str(tmp_path), *init], "cpc", recipes)
        assert (args.lr, args.seed) == (lr, 4)


def test_a_resumed_run_remembers_every_flag_and_takes_a_new_one(corpus, tmp_path):
    given = "--keep 100 --save-every 1 --lr 0.125 --decay constant --warmup-steps 0 --log-every 1 --steps 4"
    train("cpc", corpus, tmp_path, *given.split())
    train_cpc.main(f"--out {tmp_path} --steps 5".split())
    train_cpc.main(f"--out {tmp_path} --steps 6 --lr 0.25".split())
    train_cpc.main(f"--out {tmp_path} --steps 7".split())
    assert len(list(tmp_path.glob("step-*.pt"))) == 7 and parse(f"--out {tmp_path}").steps == 7
    assert [row["lr"] for row in read_log(tmp_path) if "lr" in row] == [0.125] * 5 + [0.25] * 2


def test_a_run_keeps_its_recipe_and_sizes_when_the_preset_changes(corpus, tmp_path, monkeypatch, capsys):
    whole, broken = tmp_path / "whole", tmp_path / "broken"
    train("cpc", corpus, whole, "--steps", 2, "--save-every", 1)
    changed = dict(optimizer="sgd", lr=0.5, features="upstream", predict_steps=2, clip_value=1e-9)
    monkeypatch.setitem(train_cpc.RECIPES, "small", train_cpc.RECIPES["small"] | changed)
    monkeypatch.setitem(cpc.PRESETS, "small", {})
    train("cpc", corpus, broken, "--resume", whole / "step-00000001.pt")
    assert same_weights(whole / "last.pt", broken / "last.pt")
    for typed, message in {
        "--preset paper": '--preset was "small", is now "paper"',
        "--set gain=0": "model.gain was 0.4, is now 0",
        "--features upstream": "--features was",
        "--optimizer sgd": "--optimizer was",
        "--predict-steps 5": "loss.n_steps was 3",
        f"--init {whole}/last.pt": "--init was",
    }.items():
        assert message in refused(capsys, "cpc", corpus, broken, *typed.split())


def test_init_gives_the_features_and_sizes_unless_a_preset_is_typed(trained, corpus, tmp_path, capsys):
    init = f"--out {tmp_path} --init {trained('cpc')}"
    assert "--features was" in refused(capsys, "cpc", corpus, *init.split()[1:], "--features", "upstream")
    assert Run(parse(init)).model_config(cpc.Encoder, cpc.PRESETS)["channels"] == 16
    args = parse(f"{init} --preset paper")
    assert args.features == "normalised" and Run(args).model_config(cpc.Encoder, cpc.PRESETS)["channels"] == 512


def test_a_checkpoint_names_none_of_the_users_paths(trained, corpus):
    assert str(corpus) in json.loads(trained("cpc").with_name("config.json").read_text())["flags"]["data"]
    assert str(corpus.parent).encode() not in trained("cpc").read_bytes()


def test_validation_audio_inside_the_data_is_not_trained_on(corpus, tmp_path):
    train_part, valid = Run(parse(f"--out {tmp_path} --data {corpus} --valid {corpus}/v1")).corpora()
    paths = {utterance.path.parts[-3] for utterance in train_part.utterances}
    assert valid.utterances and "v1" not in paths and "v2" in paths


def test_help_leads_with_few_flags_and_shows_each_recipes_default(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "999")
    with pytest.raises(SystemExit):
        parse("--help")
    first, _, rest = capsys.readouterr().out.partition("data and model:")
    assert first.count("\n  --") <= 12 and "(default: 0.003 for small, 0.0004 for paper)" in rest


@pytest.mark.parametrize("key", ["optimizer", "model", "trainer"])
def test_a_resumed_checkpoint_that_lacks_a_part_gets_one_line(key, trained, corpus, tmp_path, capsys):
    torch.save(checkpoint.load(trained("cpc")) | {key: {}}, tmp_path / "last.pt")
    assert "cannot be used" in refused(capsys, "cpc", corpus, tmp_path)


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**50), lambda: bytearray(2**50)])
def test_running_out_of_memory_is_one_line(allocate, capsys):
    with pytest.raises(SystemExit, match="2"), clean_exit():
        allocate()
    assert "out of memory" in capsys.readouterr().err


def test_the_last_line_is_quoted_for_the_systems_shell(tmp_path, monkeypatch):
    run = Run(parse(f"--out {tmp_path}"))
    assert run.how_to_use("encode", "a b.wav").endswith(" 'a b.wav'")
    monkeypatch.setattr(sys, "platform", "win32")
    assert run.how_to_use("encode", "a b.wav").endswith(' "a b.wav"')


def rewrite_flags(run, **changes):
    record = json.loads((run / "config.json").read_text())
    (run / "config.json").write_text(json.dumps(record | {"flags": record["flags"] | changes}))


def test_a_run_that_goes_on_in_another_folder_remembers_its_paths(trained, corpus, tmp_path):
    args = parse(f"--out {tmp_path} --resume {trained('cpc')}")
    assert args.data == [corpus]


def test_another_score_does_not_keep_the_direction_of_the_last(corpus, tmp_path):
    train("cpc", corpus, tmp_path, "--steps", 1, "--monitor", "accuracy", "--monitor-mode", "max")
    assert parse(f"--out {tmp_path}").monitor_mode == "max"
    assert parse(f"--out {tmp_path} --monitor cpc_loss").monitor_mode is None


def test_what_config_json_leaves_unsaid_comes_from_the_checkpoint_and_a_lost_device_is_one_line(
    corpus, tmp_path, capsys
):
    train("cpc", corpus, tmp_path, "--steps", 1, "--preset", "paper")
    rewrite_flags(tmp_path, preset=None)
    assert parse(f"--out {tmp_path} --preset paper").resuming
    rewrite_flags(tmp_path, device="cuda:99")
    with pytest.raises(SystemExit, match="2"):
        train_cpc.main(["--out", str(tmp_path)])
    assert "give --device" in capsys.readouterr().err


def test_a_keyword_that_is_a_tuple_can_be_set_and_resumed(tmp_path):
    class Sized(torch.nn.Sequential):
        def __init__(self, sizes=(1, 1)):
            super().__init__(torch.nn.Linear(*sizes))

    run = Run(parse(f"--out {tmp_path} --steps 1 --set sizes=(2,3)"))
    config = {"model": run.model_config(Sized, {"small": {}})}
    model = Sized(**config["model"])
    trainer = run.trainer(model, run.optimizer(model), None, config=config)
    for _ in trainer.epochs():
        for x in trainer.batches([torch.ones(2)]):
            trainer.backward(model(x).sum())
            trainer.step()
    assert Run(parse(f"--out {tmp_path}")).model_config(Sized, {})["sizes"] == [2, 3]


@pytest.mark.parametrize("fixed, flag, times", [(True, "", True), (True, "--deterministic", False), (False, "", False)])
def test_cudnn_times_its_kernels_only_for_fixed_shapes_in_a_run_that_need_not_repeat(tmp_path, fixed, flag, times):
    Run(parse(f"--out {tmp_path} {flag}"), fixed_shapes=fixed)
    assert torch.backends.cudnn.benchmark == times
