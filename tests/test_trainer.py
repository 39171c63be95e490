import errno
import json
import os
import shutil
import subprocess
import sys

import pytest
import torch
import toy
from conftest import ROOT, TORCHRUN, same_weights, weights
from torch import nn

from minispeech import checkpoint
from minispeech import trainer as trainer_module
from minispeech.checkpoint import CheckpointError
from minispeech.optim import OPTIMIZERS, make_optimizer
from minispeech.plot import read_log

close = torch.testing.assert_close


class Crash(Exception):
    pass


def crash_at(step):
    def on_step(trainer):
        if trainer.steps_done == step:
            raise Crash

    return on_step


def launch(*runs, ranks=1):
    command = [
        *(TORCHRUN if ranks == 2 else [sys.executable]),
        toy.__file__,
        *(json.dumps(r, default=str) for r in runs),
    ]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, start_new_session=True)


def steps_logged(folder, split):
    return [row["step"] for row in read_log(folder) if row["split"] == split]


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_every_optimiser_learns_and_resumes_exactly(tmp_path, name):
    options = dict(name=name, epochs=8, save_every=1, accumulate=2)
    toy.run(tmp_path / "whole", **options)
    for step in (2, 5, 9, 22):
        with pytest.raises(Crash):
            toy.run(tmp_path / "broken", on_step=crash_at(step), **options)
    toy.run(tmp_path / "broken", **options)
    assert same_weights(tmp_path / "whole/last.pt", tmp_path / "broken/last.pt")
    assert steps_logged(tmp_path / "broken", "valid") == list(range(0, 25, 3))
    toy.run(tmp_path / "fit", parts=1, name=name, steps=40, validate_every=99)
    first, last = (row["loss"] for row in read_log(tmp_path / "fit") if row["split"] == "valid")
    assert last < 0.8 * first


def test_kill_9_with_workers_resumes_exactly_and_no_batch_repeats(tmp_path):
    whole = toy.run(tmp_path / "whole", steps=15)
    options = dict(out=tmp_path / "killed", steps=15, save_every=2, workers=2)
    assert launch(options | dict(signal_at=(10, "SIGKILL"))).returncode == -9
    assert "step 8: resuming" in launch(options).stderr
    assert same_weights(tmp_path / "whole/last.pt", tmp_path / "killed/last.pt")
    assert torch.load(tmp_path / "killed.0")["seen"] == whole.seen[8:] and len(set(whole.seen)) == 15


def test_a_signal_to_the_whole_process_group_spares_the_workers(tmp_path):
    stopped = launch(dict(out=tmp_path, steps=15, workers=1, signal_at=(3, "SIGTERM"), to_group=True))
    assert stopped.returncode == 143 and "Traceback" not in stopped.stderr
    assert checkpoint.load(tmp_path / "last.pt")["step"] == 3


@pytest.mark.parametrize("name, code", [("SIGINT", 130), ("SIGTERM", 143)])
def test_signals_save_first(tmp_path, name, code):
    with pytest.raises(SystemExit) as stop:
        toy.run(tmp_path / "a", steps=9, signal_at=(6, name))
    assert stop.value.code == code and checkpoint.load(tmp_path / "a/last.pt")["step"] == 6
    toy.run(tmp_path / "a", steps=9)
    toy.run(tmp_path / "b", steps=9)
    assert same_weights(tmp_path / "a/last.pt", tmp_path / "b/last.pt")
    assert steps_logged(tmp_path / "a", "valid") == [0, 6, 9]  # the validation that was due is not lost


def test_minutes_are_training_time_and_resume_with_what_was_left(tmp_path, monkeypatch):
    clock = [100.0]
    monkeypatch.setattr(trainer_module.time, "monotonic", lambda: clock[0])

    def tick(trainer):
        clock[0] += 1

    with pytest.raises(SystemExit):
        toy.run(tmp_path, minutes=1, on_step=tick, signal_at=(20, "SIGTERM"))
    clock[0] += 5000
    steps = toy.run(tmp_path, minutes=1, on_step=tick).steps_done
    assert 60 <= steps <= 62
    assert toy.run(tmp_path, minutes=1, on_step=tick).steps_done == steps


def test_a_larger_budget_continues_and_progress_never_falls(tmp_path):
    progress = []
    for steps in (4, 4, 9):
        toy.run(tmp_path, steps=steps, epochs=50, on_step=lambda trainer: progress.append(trainer.progress))
    assert progress == [0.25, 0.5, 0.75] + [1] * 6


def test_best_newest_and_an_older_checkpoint(tmp_path):
    options = dict(steps=6, validate_every=1, keep=3, monitor="given", scores=[9, 3, 1, 7, 4, 5, 2])
    toy.run(tmp_path / "high", higher_is_better=True, **options)
    options["higher_is_better"] = False
    toy.run(low := tmp_path / "low", **options)
    assert [checkpoint.load(tmp_path / run / "best.pt")["step"] for run in ("high", "low")] == [3, 2]
    assert sorted(path.name for path in low.glob("step-*")) == [f"step-0000000{n}.pt" for n in (4, 5, 6)]
    assert len(toy.run(low, resume=low / "step-00000004.pt", **options).seen) == 2
    assert same_weights(low / "last.pt", low / "superseded/step-00000006.pt")
    assert checkpoint.load(low / "best.pt")["step"] == 2
    toy.run(low, resume=low / "step-00000004.pt", **options)
    assert len(list(low.rglob("step-00000006.pt"))) == 3  # a second rewind replaces nothing


def test_validation_is_weighted_by_sample_and_can_run_alone(tmp_path, capsys):
    model, x = toy.run(tmp_path, parts=2, steps=3).model, toy.fixed(1)[0]
    before = {path: path.read_bytes() for path in tmp_path.glob("*.*")}
    toy.run(tmp_path, parts=2, validate_only=True)
    assert json.loads(capsys.readouterr().out)["loss"] == pytest.approx((model["net"](x) - x).square().mean().item())
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*.*")}


def test_changes_are_refused_by_name(tmp_path):
    toy.run(tmp_path, steps=1)
    with pytest.raises(CheckpointError, match="width was 16, is now 5"):
        toy.run(tmp_path, steps=2, width=5)
    with pytest.raises(CheckpointError, match="optimizer was 'Adam', is now 'SGD'"):
        toy.run(tmp_path, steps=2, name="sgd")


def test_two_live_runs_cannot_share_a_folder(tmp_path):
    with pytest.raises(CheckpointError, match="another run"):
        toy.run(tmp_path, steps=2, on_step=lambda _: toy.run(tmp_path, steps=2))


def test_a_damaged_checkpoint_is_refused_and_an_older_one_goes_on(tmp_path):
    toy.run(tmp_path, steps=6, save_every=2)
    expected = weights(tmp_path / "last.pt")
    data = bytearray((tmp_path / "last.pt").read_bytes())
    data[data.index(expected["net.0.weight"].numpy().tobytes())] ^= 1  # one bit, which torch would not notice
    (tmp_path / "last.pt").write_bytes(data)
    with pytest.raises(CheckpointError, match="last.pt: damaged"):
        toy.run(tmp_path, steps=6)
    assert len(toy.run(tmp_path, steps=6, resume=tmp_path / "step-00000004.pt").seen) == 2
    close(weights(tmp_path / "last.pt"), expected, rtol=0, atol=0)


def test_a_folder_that_has_lost_last_pt_is_not_started_afresh(tmp_path):
    toy.run(tmp_path, steps=2)
    (tmp_path / "last.pt").unlink()
    with pytest.raises(CheckpointError, match="--resume .*step-00000002.pt"):
        toy.run(tmp_path, steps=4)


def test_a_full_disk_keeps_the_last_checkpoint_and_the_run(tmp_path, monkeypatch, capsys):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    def on_step(trainer):
        if trainer.steps_done == 3:
            monkeypatch.setattr(os, "fsync", full)
        if trainer.steps_done == 5:
            assert checkpoint.load(tmp_path / "last.pt")["step"] == 2 and not any(tmp_path.glob(".partial*"))
            monkeypatch.undo()

    toy.run(tmp_path, steps=6, save_every=2, on_step=on_step)
    assert (
        "No space left on device: '" + str(tmp_path / "last.pt") in capsys.readouterr().err
        and checkpoint.load(tmp_path / "last.pt")["step"] == 6
    )


def fill_the_disk_once(monkeypatch, name):
    save = checkpoint.save

    def full(state, path):
        if path.name == name:
            monkeypatch.undo()
            raise OSError(errno.ENOSPC, "No space left on device")
        save(state, path)

    monkeypatch.setattr(checkpoint, "save", full)


def test_a_best_checkpoint_that_was_written_before_the_disk_filled_stays(tmp_path, monkeypatch):
    fill_the_disk_once(monkeypatch, "step-00000002.pt")
    toy.run(tmp_path, steps=3, validate_every=1, monitor="given", higher_is_better=False, scores=[9, 5, 3, 4])
    assert checkpoint.load(tmp_path / "best.pt")["step"] == 2


def test_a_failed_save_is_made_up_for_when_the_run_ends(tmp_path, monkeypatch):
    fill_the_disk_once(monkeypatch, "last.pt")
    model = nn.Linear(16, 1)
    trainer = trainer_module.Trainer(model, make_optimizer(model, "sgd", 0.1), out=tmp_path, steps=2, save_every=2)
    for _ in trainer.epochs():
        for x in trainer.batches(toy.fixed(2)):
            trainer.backward(model(x).mean())
            trainer.step()
    assert checkpoint.load(tmp_path / "last.pt")["step"] == 2


def test_a_non_finite_step_leaves_no_trace(tmp_path, capsys):
    toy.run(tmp_path, steps=4, poison=[3], save_every=1, keep=9)
    assert same_weights(tmp_path / "step-00000002.pt", tmp_path / "step-00000003.pt")
    assert not same_weights(tmp_path / "step-00000003.pt", tmp_path / "last.pt")
    assert "step 3 skipped" in capsys.readouterr().err


def test_a_run_of_non_finite_steps_stops(tmp_path):
    with pytest.raises(SystemExit, match="non-finite updates in a row"):
        toy.run(tmp_path, steps=99, poison=range(2, 99))


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
@pytest.mark.parametrize("clip", [dict(clip_norm=0.1), dict(clip_value=0.01), {}])
def test_one_update_matches_the_formula(tmp_path, precision, clip):
    torch.manual_seed(0)
    net, x = nn.Sequential(nn.Linear(16, 16), nn.Tanh(), nn.Linear(16, 16)), toy.fixed(1)[0]
    (net(x) - x).square().mean().backward()
    nn.utils.clip_grad_norm_(net.parameters(), clip.get("clip_norm", 99))
    nn.utils.clip_grad_value_(net.parameters(), clip.get("clip_value", 99))
    toy.run(tmp_path, parts=1, name="sgd", steps=1, precision=precision, **clip)
    moved = (net[0].weight - weights(tmp_path / "last.pt")["net.0.weight"]) / 0.025  # the rate, half warmed up
    close(moved, net[0].weight.grad, rtol=0, atol=2e-6 if precision == "fp32" else 1e-3)


def test_accumulation_matches_one_large_batch(tmp_path):
    toy.run(tmp_path / "large", parts=1, steps=5, name="sgd")
    toy.run(tmp_path / "summed", parts=3, accumulate=3, steps=5, name="sgd")
    close(weights(tmp_path / "summed/last.pt"), weights(tmp_path / "large/last.pt"))


def test_two_ranks(tmp_path):
    even, noisy, stopped = (tmp_path / name for name in ("even", "noisy", "stopped"))
    noisy_run = dict(out=noisy, steps=7, poison=[3])
    result = launch(
        dict(out=even, parts=4, accumulate=2, steps=5, name="sgd"),
        noisy_run,
        noisy_run | dict(out=stopped, signal_at=(4, "SIGTERM")),
        ranks=2,
    )
    assert result.stderr.count("step 3 skipped") == 2 and "saved at step 4" in result.stderr, result.stderr
    toy.run(tmp_path / "large", parts=1, steps=5, name="sgd")
    close(weights(even / "last.pt"), weights(tmp_path / "large/last.pt"))
    assert read_log(even)[-1]["loss"] == pytest.approx(read_log(tmp_path / "large")[-1]["loss"])  # 3 batches, 2 ranks
    assert steps_logged(even, "valid") == [0, 1, 2, 3, 4, 5]  # one writer
    first, second = (torch.load(f"{noisy}.{rank}") for rank in (0, 1))
    assert same_weights(f"{noisy}.0", f"{noisy}.1")
    assert len(first["seen"]) == len(second["seen"]) == 7 and not set(first["seen"]) & set(second["seen"])
    assert first["model"]["codes.ema_count"].sum() > 15  # it tends to the 16 rows of both ranks, not the 8 of one
    assert launch(noisy_run | dict(out=stopped), ranks=2).returncode == 0
    assert same_weights(stopped / "last.pt", noisy / "last.pt")


def test_init_loads_what_fits_and_rows_by_name():
    old, new = (
        nn.ModuleDict(dict(who=nn.Embedding(n, 2), a=nn.Linear(2, 2), b=nn.Linear(2, n, False))) for n in (2, 3)
    )
    source = dict(model=old.state_dict(), rows={"who.weight": ["slt", "bdl"]})
    assert checkpoint.transfer(new, source, {"who.weight": ["bdl", "new", "slt"]}) == ["who.weight['new']", "b.weight"]
    assert torch.equal(new.who.weight[[2, 0]], old.who.weight) and torch.equal(new.a.weight, old.a.weight)
    with pytest.raises(CheckpointError, match="no weight"):
        checkpoint.transfer(nn.Linear(2, 2), source)


def test_logs(tmp_path, capsys):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    toy.run(tmp_path, parts=2, steps=4, tensorboard=True, notes={"who": "Zoë"})
    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    logged = [row["loss"] for row in read_log(tmp_path) if row["split"] == "train"]
    assert len(logged) == 2 and [event.value for event in board.Scalars("train/loss")] == pytest.approx(logged)
    assert json.loads((tmp_path / "config.json").read_text("utf-8"))["who"] == "Zoë"
    printed = capsys.readouterr().err
    assert "544 parameters" in printed and "train step 4  100%" in printed and "\r" not in printed


def test_the_trainer_copies_out(tmp_path):
    (tmp_path / "mine").mkdir()
    for name in ("trainer.py", "checkpoint.py"):
        shutil.copy(ROOT / "minispeech" / name, tmp_path / "mine")
    example = trainer_module.__doc__.split("\n\n")[1].replace("1000", "3")
    setup = "import sys, torch; sys.modules['minispeech'] = None; from mine.trainer import Trainer\n"
    setup += "model = torch.nn.Linear(2, 2); optimizer = torch.optim.SGD(model.parameters())\n"
    setup += "train_set = valid_set = [(torch.ones(3, 2), torch.ones(3, 2))]\nif True:\n"
    subprocess.run([sys.executable, "-c", setup + example], cwd=tmp_path, check=True)
    assert checkpoint.load(tmp_path / "run/best.pt")["step"] == 3


def test_a_run_resumes_with_another_accumulation(tmp_path):
    toy.run(tmp_path, steps=1)
    assert len(toy.run(tmp_path, steps=3, accumulate=2).seen) == 3  # the second batch closes an update


def test_a_copy_that_the_user_has_named_is_neither_pruned_nor_moved(tmp_path):
    toy.run(tmp_path, steps=2)
    names = ["step-00000002-good.pt", "step-favourite.pt"]
    for name in names:
        shutil.copy(tmp_path / "last.pt", tmp_path / name)
    toy.run(tmp_path, steps=6, save_every=1, keep=1)
    assert sorted(path.name for path in tmp_path.glob("step-*")) == sorted([*names, "step-00000006.pt"])
