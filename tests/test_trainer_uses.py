"""The Trainer with what a researcher brings: loaders, schedulers, two optimisers, wrappers and a notebook."""

import collections
import copy
import json
import os
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import ROOT, TORCHRUN, same_weights, weights
from torch import nn
from torch.optim import SGD, Adam, lr_scheduler
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from minispeech import checkpoint
from minispeech.checkpoint import CheckpointError
from minispeech.plot import read_log
from minispeech.trainer import Trainer, _moved

close = torch.testing.assert_close
ROWS = torch.randn(12, 3, generator=torch.Generator().manual_seed(1))
BATCHES = list(ROWS.chunk(4))
Pair = collections.namedtuple("Pair", "x names")


class Stream(IterableDataset):
    def __iter__(self):
        return (row + 0.1 * torch.randn(3) for row in ROWS[torch.randperm(12)])


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 3))


def begin(out, model=None, **options):
    model = network() if model is None else model
    return Trainer(model, Adam(model.parameters(), 0.01), out=out, **options)


def fit(trainer, source=BATCHES, stop_at=None, after_step=None, score=None):
    """Gives the first number of each batch."""
    seen = []
    for _ in trainer.epochs():
        for x in trainer.batches(source):
            seen.append(x[0, 0].item())
            trainer.backward((trainer.model(x) - x).square().mean())
            trainer.step()
            if after_step:
                after_step()
            if trainer.validation_due:
                rows = [(len(x), {"loss": trainer.model(x).mean()}) for x in trainer.held_out(source)]
                trainer.checkpoint(trainer.mean(rows) if score is None else {"loss": score})
            if trainer.steps_done == stop_at:
                return seen
    return seen


def rates(folder):
    return [row["lr"] for row in read_log(folder) if row["split"] == "train"]


@pytest.mark.parametrize("accumulate", [1, 2])
@pytest.mark.parametrize("dataset", ["map", "iterable"])
def test_a_loader_trains_and_resumes_exactly_after_a_break(dataset, accumulate, tmp_path):
    loader = DataLoader(list(ROWS), 3, shuffle=True) if dataset == "map" else DataLoader(Stream(), 3)
    options = dict(epochs=3, accumulate=accumulate)
    whole = fit(begin(tmp_path / "whole", **options), loader)
    assert len(whole) == 12 and whole[:4] != whole[4:8]
    assert [row["epoch"] for row in read_log(tmp_path / "whole") if row["split"] == "valid"] == [1, 2, 3]
    parts = [fit(begin(tmp_path / "broken", **options), loader, stop_at) for stop_at in (1, 4, 5, None)]
    assert sum(parts, []) == whole and same_weights(tmp_path / "whole/last.pt", tmp_path / "broken/last.pt")


def test_a_bare_dataset_a_spent_generator_and_a_stray_step_are_refused(tmp_path):
    with pytest.raises(TypeError, match=r"DataLoader\(dataset"):
        fit(begin(tmp_path / "a", steps=1), TensorDataset(ROWS))
    with pytest.raises(RuntimeError, match="no update"):
        fit(begin(tmp_path / "b", steps=9, validate_every=9), iter(BATCHES))
    with pytest.raises(RuntimeError, match="trainer.batches"):
        begin(tmp_path / "c", steps=1).step()


def test_batches_keep_their_type_and_reach_the_device():
    batch = (Pair(ROWS, ["a"]), collections.OrderedDict(y=[ROWS]), nn.utils.rnn.pack_sequence([ROWS]))
    pair, more, packed = _moved(batch, torch.device("meta"))
    assert (type(pair), type(more)) == (Pair, collections.OrderedDict)
    assert pair.x.is_meta and more["y"][0].is_meta and pair.names == ["a"]
    assert packed.data.is_meta and packed.batch_sizes.is_cpu and batch[1]["y"][0].is_cpu


@pytest.mark.parametrize("precision", ["fp32", "fp16"])
def test_an_optimiser_over_a_head_and_an_outside_parameter_matches_plain_torch(precision, tmp_path):
    def make():
        torch.manual_seed(0)
        model, scale = nn.Sequential(nn.Linear(3, 3), nn.Linear(3, 3)), nn.Parameter(torch.ones(()))
        return model, scale, SGD([*model[1].parameters(), scale], 0.1)

    plain, plain_scale, optimizer = make()
    for _ in range(6):
        optimizer.zero_grad()
        (plain_scale * plain(ROWS) - ROWS).square().mean().backward()
        nn.utils.clip_grad_norm_(optimizer.param_groups[0]["params"], 0.5)
        optimizer.step()
    for steps in (3, 6):
        model, scale, optimizer = make()
        trainer = Trainer(model, optimizer, out=tmp_path, steps=steps, clip_norm=0.5, precision=precision)
        for _ in trainer.epochs():
            for x in trainer.batches([ROWS]):
                trainer.backward((scale * model(x) - x).square().mean())
                trainer.step()
    close((model.state_dict(), scale), (plain.state_dict(), plain_scale))
    assert model[0].weight.grad is None


@pytest.mark.parametrize("last", ["bare", "named"])
def test_a_gan_matches_plain_torch_across_a_resume(last, tmp_path):
    def make():
        torch.manual_seed(0)
        model = nn.ModuleDict(dict(g=nn.Linear(3, 3), d=nn.Linear(3, 1)))
        return model, Adam(model.g.parameters(), 0.1), Adam(model.d.parameters(), 0.05)

    def critic_loss(model):
        return (model.d(ROWS) - 1).square().mean() + model.d(model.g(ROWS)).square().mean()

    def maker_loss(model):
        return (model.d(model.g(ROWS)) - 1).square().mean()

    plain, g, d = make()
    for _ in range(4):
        for optimizer, loss in ((d, critic_loss), (g, maker_loss)):
            optimizer.zero_grad()
            loss(plain).backward()
            optimizer.step()
    for steps in (2, 4):
        model, g, d = make()
        trainer = Trainer(model, [g, d], out=tmp_path, steps=steps)
        for _ in trainer.epochs():
            for _ in trainer.batches(BATCHES):
                trainer.backward(critic_loss(model), optimizer=d)
                trainer.step(optimizer=d)
                trainer.backward(maker_loss(model))
                trainer.step(optimizer=g if last == "named" else None)
    close(model.state_dict(), plain.state_dict())


SCHEDULERS = {
    "step": lambda optimizer: lr_scheduler.StepLR(optimizer, 2, 0.5),
    "milestones": lambda optimizer: lr_scheduler.MultiStepLR(optimizer, [1, 5]),
    "cycle": lambda optimizer: lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=8),
    "numpy": lambda optimizer: lr_scheduler.LambdaLR(optimizer, lambda step: np.exp(-step / 4)),
}


def scheduled(out, name, handed=True, **options):
    model = network()
    scheduler = SCHEDULERS[name](optimizer := Adam(model.parameters(), 0.1))
    return Trainer(model, optimizer, scheduler if handed else None, out=out, log_every=1, **options), scheduler


@pytest.mark.filterwarnings("ignore:Detected call")
@pytest.mark.parametrize("name", SCHEDULERS)
def test_a_torch_scheduler_is_stepped_saved_and_resumed(name, tmp_path):
    scheduler, expected = SCHEDULERS[name](Adam(network().parameters(), 0.1)), []
    for _ in range(8):
        expected += scheduler.get_last_lr()
        scheduler.step()
    fit(scheduled(tmp_path / "whole", name, steps=8)[0])
    for stop_at in (4, None):
        fit(scheduled(tmp_path / "broken", name, steps=8)[0], stop_at=stop_at)
    assert rates(tmp_path / "broken") == pytest.approx(expected)
    assert same_weights(tmp_path / "whole/last.pt", tmp_path / "broken/last.pt")


def test_a_scheduler_by_epoch_or_by_score(tmp_path):
    fit(scheduled(tmp_path / "a", "step", epochs=3, schedule_unit="epoch")[0])
    assert rates(tmp_path / "a") == pytest.approx([0.1] * 8 + [0.05] * 4)
    for epochs in (1, 3):
        plateau = lr_scheduler.ReduceLROnPlateau(optimizer := SGD((model := network()).parameters(), 0.1), patience=0)
        fit(Trainer(model, optimizer, plateau, out=tmp_path / "b", epochs=epochs, log_every=4), score=1.0)
    assert rates(tmp_path / "b") == pytest.approx([0.1, 0.1, 0.01])


def test_a_scheduler_that_the_script_steps_is_obeyed_and_must_be_handed_over_to_resume(tmp_path):
    trainer, scheduler = scheduled(tmp_path, "step", handed=False, steps=3)
    fit(trainer, after_step=scheduler.step)
    with pytest.raises(CheckpointError, match="give the scheduler as"):
        fit(scheduled(tmp_path, "step", handed=False, steps=6)[0])
    fit(scheduled(tmp_path, "step", steps=6)[0])
    assert rates(tmp_path) == pytest.approx([0.1, 0.1, 0.05, 0.05, 0.025, 0.025])


def test_a_scheduler_that_is_stepped_twice_is_refused(tmp_path):
    trainer, scheduler = scheduled(tmp_path, "step", steps=6)
    with pytest.raises(ValueError, match="stepped twice"):
        fit(trainer, after_step=scheduler.step)


def test_a_new_rate_is_applied_on_resuming_and_one_that_the_script_set_comes_back(tmp_path):
    def halve():
        optimizer.param_groups[0]["lr"] /= 2

    for steps, rate in ((2, 0.4), (3, 0.4), (4, 0.8)):
        optimizer = Adam((model := network()).parameters(), rate)
        fit(Trainer(model, optimizer, out=tmp_path, steps=steps, log_every=1), after_step=halve)
    assert rates(tmp_path) == pytest.approx([0.4, 0.2, 0.1, 0.8])


def test_a_new_rate_beside_a_torch_scheduler_is_refused(tmp_path):
    fit(scheduled(tmp_path, "step", steps=2)[0])
    optimizer = Adam((model := network()).parameters(), 0.3)
    with pytest.raises(CheckpointError, match="lr was 0.1, is now 0.3"):
        Trainer(model, optimizer, SCHEDULERS["step"](optimizer), out=tmp_path, steps=4)


def test_the_direction_of_a_score_is_never_guessed(tmp_path):
    with pytest.raises(ValueError, match="higher_is_better"):
        begin(tmp_path, steps=1, monitor="acc")


def test_a_submodule_in_evaluation_mode_stays_so(tmp_path):
    model = network()
    model[1].eval()
    fit(begin(tmp_path, model, epochs=2))
    assert model.training and model[2].training and not model[1].training and not model[1].running_mean.any()


def test_a_compiled_model_saves_and_loads_plain_keys(tmp_path):
    def compiled():
        return torch.compile(network(), backend="eager")

    with torch.compiler.set_stance("force_eager"):
        for steps in (2, 4):
            fit(begin(tmp_path / "compiled", compiled(), steps=steps))
    fit(begin(tmp_path / "plain", steps=4))
    assert same_weights(tmp_path / "compiled/last.pt", tmp_path / "plain/last.pt")


def test_a_compiled_model_in_a_parallel_wrapper_has_plain_keys(tmp_path):
    wrapped = nn.DataParallel(torch.compile(network(), backend="eager"))
    assert begin(tmp_path, wrapped, steps=1).model.state_dict().keys() == network().state_dict().keys()


@pytest.mark.parametrize("skipped, accumulate, steps", [(0, 1, 6), (3, 1, 6), (0, 2, 4), (1, 2, 2), (3, 2, 2)])
def test_continue_passes_over_a_batch(skipped, accumulate, steps, tmp_path):
    trainer, seen, validated = begin(tmp_path, epochs=2, accumulate=accumulate), [], []
    for _ in trainer.epochs():
        for index, x in enumerate(trainer.batches(BATCHES)):
            seen.append(x[0, 0].item())
            if index == skipped:
                continue
            trainer.backward(trainer.model(x).square().mean())
            trainer.step()
        if trainer.validation_due:
            validated.append(trainer.epoch)
            trainer.checkpoint({"loss": 1})
    assert sorted(seen) == sorted(2 * ROWS[::3, 0].tolist()) and validated == [1, 2] and trainer.steps_done == steps


def test_a_loop_that_never_steps_ends_and_a_break_ends_the_epoch(tmp_path):
    trainer = begin(tmp_path / "a", steps=1)
    with pytest.raises(RuntimeError, match="no update"):
        [list(trainer.batches(BATCHES)) for _ in trainer.epochs()]
    trainer, epochs = begin(tmp_path / "b", epochs=3), []
    for epoch in trainer.epochs():
        for index, x in enumerate(trainer.batches(BATCHES)):
            if index == 2:
                break
            epochs.append(epoch)
            trainer.backward(trainer.model(x).square().mean())
            trainer.step()
    assert epochs == [0, 0, 1, 1, 2, 2] and checkpoint.load(tmp_path / "b/last.pt")["step"] == 6


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # leaving the loop tries to save again
def test_numpy_values_are_saved_readably_and_other_objects_refused(tmp_path):
    model = network()
    options = dict(out=tmp_path / "a", config={"width": np.int64(4)}, steps=2)
    trainer = Trainer(model, Adam(model.parameters()), lambda step, spent: np.float32(0.5), **options)
    trainer.extra = {"mean": np.arange(3.0)[::-1], np.int64(1): [np.float64(2), np.str_("a")]}
    fit(trainer, score=np.float32(0.25))
    state = torch.load(tmp_path / "a/best.pt", weights_only=True)
    assert state["extra"]["mean"].tolist() == [2, 1, 0] and state["extra"][1] == [2, "a"]
    assert state["scores"] == {"loss": 0.25}
    trainer = begin(tmp_path / "b", steps=99)
    trainer.extra["where"] = Path()
    with pytest.raises(CheckpointError, match="PosixPath"):
        fit(trainer)
    assert not (tmp_path / "b/last.pt").exists()


def test_a_logged_tensor_counts_as_it_was_then(tmp_path):
    trainer = begin(tmp_path, steps=3, log_every=3)
    count = torch.zeros(())
    fit(trainer, after_step=lambda: trainer.log(count=count.add_(1)))
    assert read_log(tmp_path)[0]["count"] == 2


def test_a_notebooks_cells_can_be_run_again(tmp_path):
    model = network()
    optimizer = SGD(model.parameters(), 0.1)
    stale, trainer = (Trainer(model, optimizer, lambda *_: 0.5, out=tmp_path, steps=6, log_every=1) for _ in range(2))
    with pytest.raises(CheckpointError, match="a newer run"):
        fit(stale)
    with pytest.raises(SystemExit, match="130"):
        fit(trainer, after_step=lambda: trainer.steps_done == 1 and os.kill(os.getpid(), signal.SIGINT))
    assert len(fit(trainer)) == 4
    fit(Trainer(model, optimizer, lambda *_: 0.5, out=tmp_path, steps=7, log_every=1))
    assert rates(tmp_path) == pytest.approx([0.05] * 7)


def test_a_signal_in_a_validation_saves_at_once_and_the_validation_stays_due(tmp_path):
    trainer, scored = begin(tmp_path, steps=9, validate_every=2), []
    with pytest.raises(SystemExit, match="143"):
        for _ in trainer.epochs():
            for x in trainer.batches(BATCHES):
                trainer.backward(trainer.model(x).square().mean())
                trainer.step()
                for _ in trainer.held_out(BATCHES) if trainer.validation_due else ():
                    os.kill(os.getpid(), signal.SIGTERM)
                    scored.append(trainer.steps_done)
    assert scored == [2] and begin(tmp_path, steps=9, validate_every=2).validation_due


def test_a_run_without_a_good_update_fails_and_one_without_a_score_says_so(tmp_path, capsys):
    for _ in range(2):
        with pytest.raises(SystemExit, match="2 non-finite updates"):
            fit(begin(tmp_path / "a", steps=2, validate_every=9), [ROWS * torch.nan], score=1.0)
    fit(begin(tmp_path / "b", steps=2), score=float("nan"))
    assert "no finite loss" in capsys.readouterr().err and not list(tmp_path.glob("*/best.pt"))


@pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_recurrences_stay_in_float32_and_onednn_stays_on(kind, precision, tmp_path):
    linear, rnn = nn.Linear(3, 4), kind(4, 4)
    trainer = begin(tmp_path, nn.ModuleList([linear, rnn]), steps=1, precision=precision)
    with trainer.autocast():
        x = linear(ROWS[:, None])
        y, _ = rnn(x)
        packed, _ = rnn(nn.utils.rnn.pack_sequence([x[:, 0]]))
        assert torch.backends.mkldnn.enabled and x.dtype != torch.float32
    assert torch.equal(y, rnn(x.float())[0])
    close(packed.data, y[:, 0])


@pytest.mark.parametrize("name", ["config.json", "log.jsonl", "samples/units.png", "best.pt"])
def test_a_folder_with_the_users_files_is_left_alone(name, tmp_path):
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text(json.dumps({"step": 1, "split": "mine"}))
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(CheckpointError, match=f"{name}: no run wrote it"):
        begin(tmp_path, steps=1)
    assert sorted(tmp_path.rglob("*")) == before and "mine" in (tmp_path / name).read_text()


def test_resuming_into_another_runs_folder_is_refused(tmp_path):
    for name in "ab":
        fit(begin(tmp_path / name, steps=1, config={"data": name}))
    for _ in range(2):
        with pytest.raises(CheckpointError, match="holds a run already"):
            begin(tmp_path / "b", steps=2, config={"data": "a"}, resume=tmp_path / "a/last.pt")
        (tmp_path / "b/last.pt").unlink(missing_ok=True)  # its other checkpoints are as much the user's


def test_two_ranks_with_branches_loaders_and_ddp(tmp_path):
    import two_ranks

    result = subprocess.run([*TORCHRUN, ROOT / "tests/two_ranks.py"], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    found = [torch.load(tmp_path / f"rank{rank}.pt") for rank in (0, 1)]
    assert sorted(found[0]["numbers"] + found[1]["numbers"]) == list(range(12))
    assert "DistributedSampler" in found[0]["unshared"] and "multiply its loss by 0" in found[0]["passed over"]

    model, scale = two_ranks.make()
    untouched = copy.deepcopy(model.unused.state_dict())
    optimizer = SGD([*model.parameters(), scale], 0.1, weight_decay=0.1)
    for ranks in [(0, 1)] * 3:
        optimizer.zero_grad()
        (sum(scale * model(two_ranks.X, rank) for rank in ranks) / 2).backward()
        optimizer.step()
    close(weights(tmp_path / "branches/last.pt"), model.state_dict())
    for each in found:
        close((each["model"], each["scale"]), (model.state_dict(), scale))
    close(model.unused.state_dict(), untouched)
    assert [each["stopped"] for each in found] == [143, 143] and checkpoint.load(tmp_path / "stop/last.pt")["step"] == 1
