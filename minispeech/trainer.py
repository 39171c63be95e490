"""A passive Trainer. The script owns the loop; this owns what fails silently. It copies out with checkpoint.py.

    trainer = Trainer(model, optimizer, out="run", steps=1000)
    for epoch in trainer.epochs():
        for x, y in trainer.batches(train_set):
            with trainer.autocast():
                loss = (model(x) - y).square().mean()
            trainer.backward(loss)
            trainer.step()
            trainer.log(loss=loss)
            if trainer.validation_due:
                rows = [(len(x), {"loss": (model(x) - y).square().mean()}) for x, y in trainer.held_out(valid_set)]
                trainer.checkpoint(trainer.mean(rows))

A set is a list of batches, a DataLoader, or an object with `__len__` and `batch(index, epoch, progress, rng)` that
draws only from `rng`. Resuming is exact because no random state is kept: each batch, and the dropout on it, is a
function of (seed, epoch, position in the epoch). A loader resumes exactly if it draws from the global generators.
Tensors reach the device inside tuples, lists, dicts and anything with a `to` method.

`continue` passes over a batch, and `break` ends the epoch. A GAN's update is `backward(d_loss, optimizer=d)`,
`step(optimizer=d)`, `backward(g_loss, optimizer=g)`, `step()`. The Trainer averages gradients over ranks itself, so DDP
is not needed. A signal during `held_out` saves the model as it is then, so validate averaged weights in a copy.

Read the class from the top: first the loop's verbs, then one update, then the batches, then the run folder.
"""

import atexit
import contextlib
import copy
import datetime
import functools
import itertools
import json
import math
import operator
import os
import random
import signal
import sys
import textwrap
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import DataLoader, Dataset

from . import checkpoint
from .checkpoint import CheckpointError

PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
MAKING, TRAINING, VALIDATING, LOADING = 1, 2, 3, 4  # the purposes of random numbers
SANITY_BATCHES = 2  # validated before the first step
MAX_SKIPS = 25  # in a row; more than the halvings that take fp16's loss scale from its start to 1
NUMBERED = "step-[0-9][0-9][0-9][0-9][0-9][0-9][0-9][0-9].pt"  # and not a copy that the user has named
RUN_FILES = ("config.json", "log.jsonl", "best.pt", NUMBERED, "samples/*")
_END = object()
HAND_IT_OVER = "give the scheduler as the Trainer's `schedule`, and do not step it yourself"


class Trainer:
    """The first of `epochs`, `steps` and `minutes` to run out ends the run. A folder `out` that holds one resumes it.

    `optimizer` may be a list, as for a GAN. `schedule` is a function from (updates done, share of the budget spent) to
    a multiplier of the rate, or a torch scheduler, which is stepped each `schedule_unit`; or a list with one for each
    optimiser. The attribute `extra` is a dict for the script's own state, saved and restored; an array comes back as a
    tensor on the CPU. Parameters outside the model are trained and saved too, but the script puts them on the device.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Any,
        schedule: Any = None,
        *,
        out: str | Path,
        task: str = "custom",
        config: Mapping[str, Any] | None = None,  # goes into checkpoints, and may not change in a run
        flags: Mapping[str, Any] | None = None,  # goes into checkpoints, and may change
        notes: Mapping[str, Any] | None = None,  # goes only into config.json
        init: Mapping[str, Any] | None = None,  # a checkpoint to start from, as in `checkpoint.transfer`
        rows: Mapping[str, Sequence[str]] | None = None,  # likewise
        resume: str | Path | None = None,  # a checkpoint to go on from, in place of last.pt
        monitor: str = "loss",  # the score that picks best.pt
        higher_is_better: bool | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        minutes: float | None = None,  # inside the loop
        device: str = "auto",
        precision: str = "fp32",
        accumulate: int = 1,  # batches in an update, on each rank
        clip_norm: float = 0,
        clip_value: float = 0,
        schedule_unit: str = "step",  # or "epoch"
        seed: int = 0,
        deterministic: bool = False,
        workers: int = 0,  # processes that call `batch`
        validate_every: int = 0,  # updates; 0 validates after each epoch
        validate_only: bool = False,  # print the scores of the last checkpoint, and write nothing
        save_every: int = 0,  # updates; 0 saves only after validations
        log_every: int = 50,
        keep: int = 2,  # of the newest step-N.pt
        tensorboard: bool = False,
    ) -> None:
        if not (epochs or steps or minutes or validate_only) or schedule_unit not in ("step", "epoch"):
            raise ValueError('give a budget (epochs, steps or minutes), and a schedule_unit of "step" or "epoch"')
        if higher_is_better is None and not monitor.endswith(("loss", "error")):
            raise ValueError(f"say which way {monitor!r} improves: give higher_is_better=True or False")
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

        # What a script may read.
        self.device = join_ranks(device)
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.is_writer = self.rank == 0 and not validate_only
        self.out = Path(out)
        self.extra: dict[str, Any] = {}
        self.steps_done = self.epoch = 0
        self.progress = 0.0  # from 0 to 1, for stages: it never falls, even when the budget grows
        self.validation_due = True

        # The model. Checkpoints have its plain keys, so we hold it without torch.compile's or DDP's wrapper.
        model = getattr(model, "_orig_mod", model)
        model = model.module if isinstance(model, (nn.DataParallel, nn.parallel.DistributedDataParallel)) else model
        self.model: nn.Module = getattr(model, "_orig_mod", model).to(self.device)
        if not self.model.training:  # otherwise a submodule that was put in evaluation mode stays so
            self.model.train()

        # The update.
        self._optimizers = optimizer if isinstance(optimizer, Sequence) else [optimizer]
        self._optimizer_name = " + ".join(type(each).__name__ for each in self._optimizers)
        self._schedules = schedule if isinstance(schedule, Sequence) else [schedule] * len(self._optimizers)
        self._schedulers = [each for each in dict.fromkeys(self._schedules) if hasattr(each, "optimizer")]
        self._schedule_unit = schedule_unit
        groups = [group for each in self._optimizers for group in each.state_dict()["param_groups"]]
        self._settings = dict(enumerate(groups))  # the rates and the like, as they were given
        own = set(self.model.parameters())  # an optimiser may train more: a learnt temperature, say
        self._outside = [weight for each in self._optimizers for weight in _weights(each) if weight not in own]
        self._dtype = PRECISIONS[precision]
        for layer in self.model.modules():
            if self._dtype and isinstance(layer, nn.RNNBase):
                layer.forward = functools.partial(_in_float32, self.device.type, layer.forward)
        self._scaler = torch.amp.GradScaler(self.device.type, enabled=precision == "fp16")
        self._accumulate, self._clip_norm, self._clip_value = accumulate, clip_norm, clip_value

        # The plan.
        self._limits = (steps, epochs, minutes)
        self._seed, self._workers = seed, workers
        self._validate_every, self._validate_only = validate_every, validate_only
        self._save_every, self._log_every, self._keep = save_every, log_every, keep
        self._monitor, self._sign = monitor, -1 if higher_is_better else 1
        self._header = _as_json({"task": task, "config": config or {}, "rows": rows or {}, "flags": flags or {}})

        # Where the run stands.
        self._cursor = self._epoch_length = 0  # the epoch's batches over all ranks: those that are done, and all
        self._elapsed_s = 0.0
        self._best = math.inf  # the monitored score times its sign
        self._waiting, self._is_finite = self._optimizers, True  # for their turn in this update; and how it has gone
        self._closes_update = True  # whether the latest batch is the last of its update
        self._skips = 0  # updates in a row that were not finite
        self._signal = 0  # the one that asked us to stop
        self._unsaved = False  # the weights are whole, and newer than last.pt
        self._after_batch: tuple[int, int] | None = None  # the epoch and cursor once the batch in hand is done
        self._buffers: list[tuple[Tensor, Tensor]] = []  # each with its value before the update in hand
        self._logged: list[tuple[float, dict[str, Tensor]]] = []
        self._log = self.out / "log.jsonl"
        self._log_bytes = 0  # so that a resumed run can drop the lines that came after its checkpoint
        self._board: Any = None

        # Resume, or else load `init`.
        state, _ = on_first_rank(find_run, self.out, resume, task)
        if state:
            with checkpoint.opening(resume or self.out):
                self._restore(state, resume or self.out)
        elif init:
            fresh = checkpoint.transfer(self.model, init, rows)
            self.say(f"loaded the starting weights; left fresh: {_briefly(fresh)}")
        elif validate_only:
            raise CheckpointError(f"{self.out}: has no last.pt to score; give the folder of a run")
        self._share([*self.model.parameters(), *self.model.buffers(), *self._outside])
        if self.is_writer:
            self._take_folder(notes or {}, tensorboard)
        self.say(f"{sum(weight.numel() for weight in own):,} parameters on {self.world} x {self.device.type}")

    # The loop's verbs, in the order that a script uses them.

    def epochs(self) -> Iterator[int]:
        """The numbers of the epochs, until the budget is spent. Leaving the loop in any way saves the run."""
        if self._validate_only:
            return
        self.validation_due &= self.steps_done > 0
        self._clock_zero = time.monotonic() - self._elapsed_s
        with self._running():
            while self._spent() < 1:
                epoch, cursor, steps_before = self.epoch, self._cursor, self.steps_done
                yield epoch
                if self.steps_done == steps_before and cursor == 0:
                    raise RuntimeError("an epoch made no update; it needs batches, then backward(loss) and step()")
                if self.epoch == epoch and self._spent() < 1:  # the script left its batches early
                    self._move_to(epoch + 1, 0)
        if self.validation_due or self._best == math.inf:
            self.say(f"warning: the last step has no finite {self._monitor} from a validation, so it is not best.pt")

    def batches(self, source: Any) -> Iterator[Any]:
        """This rank's share of what is left of the epoch, on the device. All but a loader are shuffled."""
        epoch = self.epoch
        for index, batch, is_last in self._shuffled(source) if _is_indexed(source) else self._loaded(source):
            if self._closes_update:  # so this batch opens the next
                self._update_began = time.monotonic()
                self._buffers = [(buffer, buffer.clone()) for buffer in self.model.buffers()]
            self._closes_update = is_last or (index + 1) % self._accumulate == 0
            self._after_batch = (epoch + 1, 0) if is_last else (epoch, (index + 1) * self.world)
            steps_before = self.steps_done
            self._reseed(TRAINING, epoch, index * self.world + self.rank)
            yield _moved(batch, self.device)

            # The loop's body has ended, so all that the script did after `step` is in a save made here.
            self._after_batch = None
            if self.steps_done > steps_before:
                if _is_turn(self.steps_done, self._log_every):
                    self._write_training_log()
                if _is_turn(self.steps_done, self._save_every):
                    with self._may_fail():
                        self._save()
            elif self._closes_update and self.world > 1:
                raise RuntimeError("under torchrun each batch needs a step(); to pass over one, multiply its loss by 0")
            if is_last and self.epoch == epoch:  # the script passed over it
                self._move_to(epoch + 1, 0)
            if self._signal_agreed:
                self._stop(self._signal_agreed)
            if self._spent() >= 1:
                return

    def autocast(self) -> torch.autocast:
        """Runs the forward pass in the chosen precision. The model's recurrent layers stay in float32."""
        return torch.autocast(self.device.type, self._dtype, enabled=bool(self._dtype))

    def backward(self, loss: Tensor, *, optimizer: Optimizer | None = None) -> None:
        """Add the gradients of `loss`; with `optimizer`, only those of its parameters."""
        one = 0 * loss.detach() + 1  # NaN unless the loss is finite, so that the gradients tell every rank
        inputs = [weight for weight in _weights(optimizer) if weight.requires_grad] if optimizer else None
        self._scaler.scale(loss * one / self._accumulate).backward(inputs=inputs)

    def step(self, *, optimizer: Optimizer | None = None) -> None:
        """Update once `accumulate` batches are in. One that is skipped as not finite still counts against the budget.

        With `optimizer`, only that one updates, so that the next loss sees its new weights. A bare `step()` then
        updates the others. The budget counts one step, when all have had their turn.
        """
        if self._after_batch is None:
            raise RuntimeError("step() needs a batch: call it inside `for batch in trainer.batches(loader)`")
        if not self._closes_update:
            return
        self._unsaved = False  # an error from here on leaves the weights half updated
        for each in [optimizer] if optimizer else self._waiting:
            self._update(each)
        self._waiting = [each for each in self._waiting if optimizer not in (None, each)]
        if not self._waiting:
            self._close_update(*self._after_batch)

    def log(self, **values: Tensor | float) -> None:
        """Record scalars or vectors. Their means are written every `log_every` updates."""
        copies = {name: torch.as_tensor(value).detach().clone() for name, value in values.items()}
        self._logged.append((1, copies))

    def held_out(self, source: Any) -> Iterator[Any]:
        """This rank's share of the validation batches, the same each time, in evaluation mode with no gradients."""
        at_most = None if self.steps_done or self._validate_only else SANITY_BATCHES
        indices = range(self.rank, operator.length_hint(source), self.world)
        made = (_make(source, (index, 0, 1.0, (0, VALIDATING, 0, index))) for index in indices)
        batches = made if _is_indexed(source) else self._read(source, epoch=0)

        self._share(self.model.buffers())  # batch statistics differ between ranks; score those that get saved
        modes = {module: module.training for module in self.model.modules()}
        self.model.eval()
        try:
            with torch.no_grad():
                for index, batch in enumerate(itertools.islice(batches, at_most)):
                    if self._signal:  # torchrun kills 30 s after its SIGTERM, so the save cannot wait
                        self._save() if self.world > 1 else self._stop(self._signal)
                    self._reseed(VALIDATING, index, self.rank)  # whatever the script drew for a sample
                    yield _moved(batch, self.device)
        finally:
            for module, training in modes.items():  # parents come first, so a frozen part stays frozen
                module.train(training)

    def gather(self, items: Iterable[Any]) -> list[Any]:
        """The items of all ranks, on all ranks."""
        return _gather(items)

    def mean(self, rows: Iterable[tuple[Any, Mapping[str, Any]]]) -> dict[str, Any]:
        """Average (sample count, scores) rows over all ranks, weighted by count."""
        counts, values = defaultdict(list), defaultdict(list)
        for count, scores in _gather(_as_json(list(rows))):
            for name, value in scores.items():
                counts[name].append(count)
                values[name].append(value)
        return {name: np.average(values[name], axis=0, weights=counts[name]).tolist() for name in values}

    def checkpoint(self, scores: Mapping[str, Any]) -> None:
        """Log a validation's scores, and save; to `best.pt` too if the monitored one is the best so far."""
        scores = _as_json(scores)
        score = scores.get(self._monitor)
        if not isinstance(score, (int, float)):
            raise CheckpointError(f"cannot monitor {self._monitor!r}; the validation's scores are {list(scores)}")
        self.validation_due = False
        if self._validate_only and self.rank == 0:
            print(_json_line(scores))
        self._write_training_log()
        self._write_log("valid", scores)
        if self.steps_done:
            for scheduler in self._schedulers:
                if isinstance(scheduler, ReduceLROnPlateau):
                    scheduler.step(score)
            self._unsaved = True
            with self._may_fail():
                self._save(scores, self._sign * score)

    @contextlib.contextmanager
    def samples(self) -> Iterator[Path]:
        """The folder for things to hear and see, on the rank that `is_writer`. A full disk is only a warning."""
        with self._may_fail():
            yield self.out / "samples"

    def say(self, message: str) -> None:
        """Print a line to standard error, once for all ranks."""
        if self.rank == 0:
            print(message, file=sys.stderr)

    # One update.

    def _update(self, optimizer: Optimizer) -> None:
        """Average over ranks, unscale, check, clip and step."""
        number = self._optimizers.index(optimizer)
        weights = _weights(optimizer)
        if self.world > 1:
            _average_gradients(weights)
        self._scaler.unscale_(optimizer)
        gradients = [weight.grad.to_dense() for weight in weights if weight.grad is not None]
        norm = nn.utils.get_total_norm(gradients)
        if not norm.isfinite():  # the update's one wait for the device
            self._is_finite = False
            return
        if self._clip_norm:
            nn.utils.clip_grads_with_norm_(weights, self._clip_norm, norm)
        if self._clip_value:
            nn.utils.clip_grad_value_(weights, self._clip_value)

        # A function's multiplier holds for this step alone, so the groups keep the peak rate.
        schedule = self._schedules[number]
        multiplier = schedule(self.steps_done, self._spent()) if callable(schedule) else 1
        peaks = [(group, group["lr"]) for group in optimizer.param_groups]
        for group, peak in peaks:
            group["lr"] = peak * multiplier
        suffix = f"_{number + 1}" if number else ""
        self.log(**{f"grad_norm{suffix}": norm, f"lr{suffix}": optimizer.param_groups[0]["lr"]})
        try:
            optimizer.step()
        finally:
            for group, peak in peaks:
                group["lr"] = peak
        optimizer.zero_grad()

    def _close_update(self, epoch: int, cursor: int) -> None:
        """Every optimiser has had its turn. `epoch` and `cursor` are where the run then stands."""
        self.steps_done += 1
        if self._is_finite:
            self._skips = 0
            self._buffers = []
        else:
            self._skips += 1
            self.say(f"warning: step {self.steps_done} skipped, as its loss or a gradient is not finite")
        self._undo_forward_passes()
        self._scaler.update()
        self._step_schedulers("step", self.steps_done)
        self._waiting, self._is_finite = self._optimizers, True
        self.log(step_seconds=time.monotonic() - self._update_began)

        # All ranks decide on the same facts: the latest clock, and any rank's signal.
        clocks, signals = zip(*_gather([(time.monotonic() - self._clock_zero, self._signal)]), strict=True)
        self._elapsed_s, self._signal_agreed = max(clocks), max(signals)
        self.validation_due |= _is_turn(self.steps_done, self._validate_every)
        self._move_to(epoch, cursor)
        if self._skips >= MAX_SKIPS or (self._skips == self.steps_done and self._spent() >= 1):
            self._unsaved = False  # these weights give no finite loss, so last.pt is better as it is
            raise SystemExit(f"error: {self._skips} non-finite updates in a row; lower the learning rate or use fp32")

    def _undo_forward_passes(self) -> None:
        """Drop the gradients; and if no good update followed them, what they did to batch statistics and codebooks."""
        for buffer, before in self._buffers:
            buffer.data.copy_(before)
        self._buffers = []
        for holder in (self.model, *self._optimizers):
            holder.zero_grad()

    def _step_schedulers(self, unit: str, count: int) -> None:
        for scheduler in self._schedulers:
            if unit == self._schedule_unit and not isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step()
                if getattr(scheduler, "last_epoch", 0) > count:
                    raise ValueError(f"the scheduler is stepped twice; {HAND_IT_OVER}")

    def _move_to(self, epoch: int, cursor: int) -> None:
        if epoch > self.epoch:
            self._step_schedulers("epoch", epoch)
            self.validation_due |= not self._validate_every
        self.epoch, self._cursor = epoch, cursor
        self.progress = max(self.progress, self._spent())
        self.validation_due |= self._spent() >= 1
        self._unsaved = True

    def _spent(self, more_steps: int = 0, more_batches: int = 0) -> float:
        """The share of the budget that is spent, by the limit that is nearest."""
        cursor = self._cursor + more_batches
        share_of_epoch = cursor / max(self._epoch_length, cursor + 1) if self._epoch_length else 0
        done = (self.steps_done + more_steps, self.epoch + share_of_epoch, self._elapsed_s / 60)
        shares = [amount / limit for amount, limit in zip(done, self._limits, strict=True) if limit]
        return min(max(shares, default=1.0), 1.0)

    # The batches. Each of these two gives (index on this rank, batch, whether it is the epoch's last).

    def _shuffled(self, source: Any) -> Iterator[tuple[int, Any, bool]]:
        """Batches that are too few for every rank to have one sit the epoch out."""
        epoch = self.epoch
        order = np.random.default_rng([self._seed, epoch]).permutation(len(source))
        count = len(order) and max(len(order) // self.world, 1)
        self._epoch_length = count * self.world
        indices = range(self._cursor // self.world, count)

        def key(index: int) -> tuple[Any, ...]:  # workers run ahead, so progress is that of the batch's own update
            ahead = index - self._cursor // self.world
            progress = max(self.progress, self._spent(ahead // self._accumulate, ahead * self.world))
            position = index * self.world + self.rank
            return int(order[position % len(order)]), epoch, progress, (self._seed, MAKING, epoch, position)

        # The keys go through a DataLoader, whose `collate_fn` makes the batch, here or in a worker.
        loader: DataLoader[Any] = DataLoader(
            _Keys(),
            batch_size=None,
            sampler=map(key, indices),
            collate_fn=functools.partial(_make, source),
            num_workers=self._workers,
            worker_init_fn=_leave_process_group,
        )
        for index, batch in zip(indices, loader, strict=True):
            yield index, batch, index + 1 == count

    def _loaded(self, loader: Iterable[Any]) -> Iterator[tuple[int, Any, bool]]:
        """A resumed epoch is read from its start, and what is done already is dropped."""
        self._epoch_length = operator.length_hint(loader) * self.world
        batches = itertools.chain(self._read(loader, self.epoch), [_END])  # only the next can tell that the epoch ends
        for index, (batch, following) in enumerate(itertools.pairwise(batches)):
            if index >= self._cursor // self.world:
                yield index, batch, following is _END

    def _read(self, loader: Any, epoch: int) -> Iterator[Any]:
        """A loader's batches, with its shuffling and its random transforms seeded."""
        parts = [getattr(loader, name, None) for name in ("batch_sampler", "sampler", "dataset")]
        sharded: list[Any] = [
            part for part in (*parts, getattr(parts[0], "sampler", None)) if hasattr(part, "set_epoch")
        ]
        if self.world > 1 and not sharded:
            raise ValueError(
                "under torchrun every rank would get the same batches; give the loader a DistributedSampler"
            )
        for part in sharded:
            part.set_epoch(epoch)
        self._reseed(LOADING, epoch, 0, self.rank)
        for index, batch in enumerate(loader, 1):
            yield batch
            self._reseed(LOADING, epoch, index, self.rank)

    def _reseed(self, *key: int) -> None:
        seed = np.random.SeedSequence([self._seed, *key]).generate_state(1).item()
        for reseed in (torch.manual_seed, np.random.seed, random.seed):
            reseed(seed)

    def _share(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values that rank 0 has."""
        if self.world > 1:
            for tensor in tensors:
                dist.broadcast(tensor.data, 0)

    # The run folder. Rank 0 alone touches it, so the ranks need no shared file system.

    def _restore(self, state: dict[str, Any], where: str | Path) -> None:
        saved = state["trainer"]
        if self._validate_only:
            state["config"].pop("data", None)  # other data may be scored
        changes = differences(state["config"], self._header["config"])
        changes += differences(saved["optimizer"], self._optimizer_name, "optimizer.")
        new_settings = differences(saved["settings"], self._settings, "the optimiser's group ")
        if saved["schedulers"]:  # whose state would bring back the old rate
            changes += new_settings
        if "initial_lr" in state["optimizer"]["param_groups"][0] and not self._schedulers:
            changes.append(f"its scheduler would start again; {HAND_IT_OVER}")
        if changes:
            raise cannot_resume(where, changes)

        # The optimisers' moments always come back. So do their rates, unless new ones were given.
        for optimizer, old in zip(self._optimizers, [state["optimizer"], *saved["more_optimizers"]], strict=True):
            given = optimizer.state_dict()
            optimizer.load_state_dict(old)  # which refuses other groups of parameters
            if new_settings:
                optimizer.load_state_dict({**given, "state": old["state"]})
        count = state["step"] if self._schedule_unit == "step" else saved["epoch"]
        for scheduler, old in itertools.zip_longest(self._schedulers, saved["schedulers"]):
            scheduler.load_state_dict(old or scheduler.state_dict() | {"last_epoch": count})  # if the script stepped it
        if saved["scaler"]:
            self._scaler.load_state_dict(saved["scaler"])

        self.model.load_state_dict(state["model"])
        for weight, values in zip(self._outside, saved["outside"], strict=False):
            weight.data.copy_(values)
        self.steps_done, self.extra = state["step"], state["extra"]
        self.epoch, self._cursor = saved["epoch"], saved["cursor"]
        self.progress, self._elapsed_s, self._log_bytes = saved["progress"], saved["elapsed_s"], saved["log_bytes"]
        is_finished = self._spent() >= 1
        self.validation_due = saved["validation_due"] or self._validate_only or (is_finished and not state["scores"])
        self.say(f"step {self.steps_done}: {'finished; a larger budget continues' if is_finished else 'resuming'}")

    def _take_folder(self, notes: Mapping[str, Any], tensorboard: bool) -> None:
        """Write config.json, and set aside what came after the step that the run goes on from."""
        (self.out / "samples").mkdir(parents=True, exist_ok=True)
        with contextlib.closing(checkpoint.lock(self.out / ".lock")):
            for path in self.out.glob("best.pt"):
                self._best = self._sign * checkpoint.load(path)["scores"].get(self._monitor, self._sign * math.inf)
            self._record = json.dumps({**self._header, "started": time.time(), **notes}, indent=1, default=str)
            with checkpoint.replacing(self.out / "config.json") as temporary:
                temporary.write_text(self._record)
            with self._log.open("a") as file:
                self._log_bytes = file.truncate(min(file.tell(), self._log_bytes))
            for path in self.out.glob(NUMBERED):
                if path.name > self._numbered_name():
                    aside = self.out / "superseded"
                    while (aside / path.name).exists():  # from an earlier rewind
                        aside /= "superseded"
                    os.renames(path, aside / path.name)
        if tensorboard:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.out / "tensorboard", purge_step=self.steps_done + 1)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        """Round the loop: hold the folder, turn Ctrl-C and SIGTERM into a request to stop, and save at the end."""

        def ask_to_stop(number: int, frame: object) -> None:
            if self._signal == number == signal.SIGINT and self.world == 1:  # torchrun repeats the terminal's Ctrl-C
                raise KeyboardInterrupt
            self._signal = number

        self._signal = self._signal_agreed = 0
        with contextlib.ExitStack() as on_exit:
            if self.is_writer:
                on_exit.callback(checkpoint.lock(self.out / ".lock").close)
                self._check_owner()
            with contextlib.suppress(ValueError):  # only the main thread gets signals
                for number in (signal.SIGINT, signal.SIGTERM):
                    on_exit.callback(signal.signal, number, signal.signal(number, ask_to_stop))
            try:
                yield
            finally:
                self._undo_forward_passes()
                self._save()

    def _check_owner(self) -> None:
        if (self.out / "config.json").read_text() != self._record:
            raise CheckpointError(f"{self.out}: a newer run has taken over this folder; use that one")

    def _stop(self, signal_number: int) -> None:
        self._save()
        self.say(f"stopped and saved at step {self.steps_done}; the same command resumes")
        raise SystemExit(128 + signal_number)

    def _save(self, scores: Mapping[str, Any] | None = None, signed_score: float = math.inf) -> None:
        """Write last.pt and step-N.pt, and delete the numbered ones that are then too old to keep."""
        if not (self.is_writer and self._unsaved):
            return
        self._check_owner()
        first, *more = (optimizer.state_dict() for optimizer in self._optimizers)
        trainer = {
            "optimizer": self._optimizer_name,
            "more_optimizers": more,
            "settings": self._settings,
            "schedulers": [scheduler.state_dict() for scheduler in self._schedulers],
            "scaler": self._scaler.state_dict(),
            "outside": self._outside,
            "epoch": self.epoch,
            "cursor": self._cursor,
            "elapsed_s": self._elapsed_s,
            "progress": self.progress,
            "log_bytes": self._log_bytes,
            "validation_due": self.validation_due,
        }
        state = {
            **self._header,
            "format": checkpoint.FORMAT,
            "step": self.steps_done,
            "model": self.model.state_dict(),
            "extra": self.extra,
            "scores": scores or {},
            "optimizer": first,
            "trainer": trainer,
        }
        # The best goes first: a run killed in between repeats this validation and writes the same file.
        if signed_score < self._best:
            checkpoint.save(state, self.out / "best.pt")
            self._best = signed_score
        checkpoint.save(state, self.out / "last.pt")
        if self._keep:
            checkpoint.save(state, self.out / self._numbered_name())
        self._unsaved = False
        for path in sorted(self.out.glob(NUMBERED), reverse=True)[self._keep :]:
            path.unlink()

    def _numbered_name(self) -> str:
        return f"step-{self.steps_done:08d}.pt"

    def _write_training_log(self) -> None:
        if means := self.mean(self._logged):
            self._write_log("train", means)
        self._logged = []

    def _write_log(self, split: str, values: Mapping[str, Any]) -> None:
        if not self.is_writer:
            return
        where = {"split": split, "step": self.steps_done, "epoch": self.epoch, "seconds": round(self._elapsed_s, 1)}
        with self._may_fail(), self._log.open("a") as file:
            print(_json_line({**where, **values, **where}), file=file)  # no value may replace those four
            self._log_bytes = file.tell()
        line = f"{split} step {self.steps_done}  {self._spent():.0%}"
        for name, value in values.items():
            if isinstance(value, (int, float)):
                line += f"  {name} {value:.4g}"
                if self._board:
                    self._board.add_scalar(f"{split}/{name}", value, self.steps_done)
        if self._board:
            self._board.flush()
        self.say(line)

    @contextlib.contextmanager
    def _may_fail(self) -> Iterator[None]:
        """A full disk must not end a run, as long as its last save succeeds."""
        try:
            yield
        except OSError as error:
            self.say(f"warning: {error}; training goes on")


# Run folders.


def find_run(out: Path, resume: str | Path | None, task: str) -> tuple[dict[str, Any] | None, dict[str, Any]]:
    """The checkpoint that a run in `out` goes on from, if any, and the config.json of the run that wrote it.

    A run replaces files by name, so a folder in which those are not a run's is refused.
    """
    last = out / "last.pt"
    if not _read_record(out):
        for path in _found(out, ["config.json"] if last.exists() else RUN_FILES):
            raise CheckpointError(f"{path}: no run wrote it, and one would replace it; move it or train elsewhere")
    source = Path(resume or last)
    for path in _found(out, ["last.pt", NUMBERED, "best.pt"]):
        if source.parent.resolve() != out.resolve():
            raise CheckpointError(f"{out}: holds a run already; leave out --resume to go on with it, or choose another")
        if not source.exists():
            raise CheckpointError(f"{source}: no such file; go on with --resume {path}, or choose another folder")
    if not (resume or last.exists()):
        return None, {}
    state = checkpoint.load(source, task)
    if "trainer" not in state:
        raise CheckpointError(f"{source}: holds weights but no training state; use --init, and another --out")
    return state, _read_record(source.parent)


def _read_record(folder: Path) -> dict[str, Any]:
    """The folder's config.json, if a run wrote it."""
    with contextlib.suppress(FileNotFoundError, ValueError, AttributeError):
        record = json.loads((folder / "config.json").read_bytes())
        if record.keys() >= {"task", "config", "rows"}:
            return record
    return {}


def _found(folder: Path, patterns: Iterable[str]) -> list[Path]:
    return [path for pattern in patterns for path in folder.glob(pattern)]


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """What differs between two configs. A setting that the old one lacks is newer than it, and so no change."""
    if isinstance(old, dict) and isinstance(new, dict):
        return [line for key in old for line in differences(old[key], new.get(key), f"{name}{key}.")]
    return [] if old == new else [f"{name[:-1]} was {old!r}, is now {new!r}"]


def cannot_resume(where: str | Path, changes: Sequence[str]) -> CheckpointError:
    remedy = "Undo the change, or train in another folder (--init starts from these weights)"
    return CheckpointError(f"{where}: cannot resume, because {_briefly(changes)}. {remedy}")


# The processes of one run, as torchrun starts them. With a single process, nothing here sends a message.


def pick_device(name: str = "auto") -> torch.device:
    """The device of this rank: "cuda" gives each rank on a machine a GPU of its own."""
    own_gpu = f"cuda:{os.getenv('LOCAL_RANK', '0')}"
    meanings = {"cuda": own_gpu, "auto": own_gpu if torch.cuda.is_available() else "cpu"}
    return torch.device(meanings.get(name, name))


def join_ranks(name: str) -> torch.device:
    """Pick the device, and join the other processes, if there are any, until this one exits."""
    device = pick_device(name)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # NCCL refuses two ranks on one GPU
    if os.getenv("WORLD_SIZE", "1") != "1" and not dist.is_initialized():
        patience = datetime.timedelta(hours=24)  # a rank may wait while another machine decodes the corpus
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=patience)
        atexit.register(dist.destroy_process_group)
        atexit.register(time.sleep, 0.5)  # first, or torch 2.6 holds the lock that Gloo's threads need to end
    return device


def on_first_rank(function: Callable[..., Any], *arguments: Any) -> Any:
    """Call `function` on rank 0 alone, and give its result, or raise its error, on every rank."""
    try:
        own = [] if dist.is_initialized() and dist.get_rank() else [function(*arguments)]
    except (CheckpointError, OSError) as error:
        own = [error]
    (result,) = _gather(own)
    if isinstance(result, Exception):
        raise result
    return result


def _gather(items: Iterable[Any]) -> list[Any]:
    own = list(items)
    if not dist.is_initialized():
        return own
    everyone = [own] * dist.get_world_size()
    dist.all_gather_object(everyone, own)
    return sum(everyone, [])


def _average_gradients(weights: list[Tensor]) -> None:
    """Ranks may have run different branches. Each sends zeros where only others have a gradient."""
    reached = set(_gather(index for index, weight in enumerate(weights) if weight.grad is not None))
    for index in sorted(reached):
        weight = weights[index]
        weight.grad = torch.zeros_like(weight) if weight.grad is None else weight.grad / dist.get_world_size()
        dist.all_reduce(weight.grad)


# Batches.


class _Keys(Dataset[Any]):
    def __getitem__(self, key: Any) -> Any:
        return key


def _make(source: Any, key: tuple[Any, ...]) -> Any:
    index, epoch, progress, seed = key
    if hasattr(source, "batch"):
        return source.batch(index, epoch, progress, np.random.default_rng(seed))
    return source[index]


def _leave_process_group(worker: int) -> None:
    """Ctrl-C and torchrun signal the whole group, and a worker must live until the Trainer has saved."""
    if sys.platform != "win32":
        os.setpgrp()


def _is_indexed(source: Any) -> bool:
    """Whether any batch of `source` can be had by its number. If not, it is a loader, which is read in its order."""
    if isinstance(source, Dataset):
        raise TypeError("a Dataset's items are not batches; give DataLoader(dataset, batch_size=N)")
    return hasattr(source, "batch") or hasattr(source, "__getitem__")


def _moved(batch: Any, target: torch.device | torch.dtype) -> Any:
    """Call `to` on all in a batch that has it, through tuples, lists and dicts, which keep their type."""
    if hasattr(batch, "to"):
        return batch.to(target)
    if isinstance(batch, (tuple, list)):
        return getattr(batch, "_make", type(batch))(_moved(part, target) for part in batch)
    if isinstance(batch, dict):
        batch = copy.copy(batch)
        batch.update({name: _moved(part, target) for name, part in batch.items()})
    return batch


# Small things.


def _in_float32(device_type: str, forward: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
    """For recurrent layers. cuDNN would run them in fp16 even under bf16, with no loss scale; oneDNN's mostly raise."""
    with torch.autocast(device_type, enabled=False):
        return forward(*_moved(inputs, torch.float32), **_moved(keywords, torch.float32))


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]


def _is_turn(step: int, every: int) -> bool:
    return every > 0 and step % every == 0


def _briefly(names: Iterable[str]) -> str:
    return textwrap.shorten(", ".join(names), 400) or "nothing"


def _as_json(value: Any) -> Any:
    """Tensors and NumPy's values become Python's numbers, and tuples lists."""
    return json.loads(json.dumps(value, default=operator.methodcaller("tolist")))


def _json_line(row: Mapping[str, Any]) -> str:
    """JSON has no NaN or infinity, so they become null."""
    return json.dumps(json.loads(json.dumps(row), parse_constant=lambda _: None))
