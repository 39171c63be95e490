"""A passive Trainer. The script owns the loop; this owns what fails silently.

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

This file says when things happen. The files in training/ say how, and each can be read alone: the budget, batches,
ranks, the update, rates, precision, logs, the run folder and signals. It copies out with them and checkpoint.py.

Resuming is exact because no random state is kept: each batch, and the dropout on it, is a function of
(seed, epoch, position in the epoch).
"""

import contextlib
import json
import os
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from . import checkpoint
from .training import folder as folders
from .training.batches import Feeder, Place, length_of
from .training.budget import Budget
from .training.files import may_fail, say
from .training.logs import Logs, as_numbers, finite, weighted_means
from .training.loop import Best, Loop, Plan
from .training.precision import PRECISIONS, autocast
from .training.ranks import Ranks, pick_device, refuse_a_shared_gpu
from .training.rates import rates_for
from .training.signals import StopRequest
from .training.update import News, Updater
from .training.wrappers import evaluating, unwrapped, without_ddp_messages

__all__ = ["BatchSource", "Trainer"]

SANITY_BATCHES = 2  # validated before the first step
MAX_IDLE_BATCHES = 100  # a loop that makes no update in a whole epoch, and in this many batches, never will

Schedule = Callable[[int, float], float] | LRScheduler | None


class BatchSource(Protocol):
    """Makes batch `index` of `len(self)` from its arguments alone. A list of batches or a DataLoader serves too."""

    def __len__(self) -> int: ...

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> Any:
        """`progress` is the share of the run that is done, for stages. Draw random numbers only from `rng`."""


class Trainer:
    """The first of `epochs`, `steps` and `minutes` to run out ends the run. A folder `out` that holds one resumes it.

    `optimizer` may be a list, as for a GAN. `schedule` is a function from (updates done, share of the budget spent) to
    a multiplier of the rate, or a torch scheduler, which is stepped each `schedule_unit`; or a list with one for each
    optimiser. `config` must match on resume; `notes` only goes to config.json. `rows` and `init` are as in
    `checkpoint.transfer`. The attribute `extra` is a dict for the script's own state, saved and restored.
    docs/training.md explains the other keywords, as flags.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer | Sequence[Optimizer],
        schedule: Schedule | Sequence[Schedule] = None,
        *,
        out: str | Path,
        task: str = "custom",
        config: Mapping[str, Any] | None = None,
        notes: Mapping[str, Any] | None = None,
        rows: Mapping[str, Sequence[str]] | None = None,
        monitor: str = "loss",
        higher_is_better: bool = False,
        epochs: int | None = None,
        steps: int | None = None,
        minutes: float | None = None,
        started: float | None = None,  # time.monotonic() from which `minutes` counts
        device: str = "auto",
        precision: str = "fp32",
        accumulate: int = 1,
        clip_norm: float = 0,
        clip_value: float = 0,
        seed: int = 0,
        deterministic: bool = False,
        workers: int = 0,
        validate_every: int = 0,  # updates; 0 validates after each epoch
        save_every: int = 0,  # updates; 0 saves only after validations
        log_every: int = 50,
        keep: int = 2,
        resume: str | Path | None = None,
        init: Mapping[str, Any] | None = None,
        validate_only: bool = False,
        tensorboard: bool = False,
        schedule_unit: str = "step",  # or "epoch"
    ) -> None:
        if not (epochs or steps or minutes or validate_only):
            raise ValueError("give a budget: epochs, steps or minutes")
        refuse_a_shared_gpu(device)
        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)

        # What a script may read.
        self.device = pick_device(device)
        self._ranks = Ranks(self.device)
        self.rank = self._ranks.rank
        self.world = self._ranks.world
        self.is_writer = self.rank == 0 and not validate_only
        self.model = model.to(self.device)
        self.optimizer = optimizer
        self.out = Path(out)
        self.extra: dict[str, Any] = {}
        self.steps_done = 0
        self.epoch = 0
        self.progress = 0.0  # from 0 to 1, for stages: it never falls, even when the budget grows
        self.validation_due = True
        if not model.training:  # otherwise a submodule that was put in evaluation mode stays so
            model.train()

        # The parts.
        self._budget = Budget(dict(epochs=epochs, steps=steps, minutes=minutes), started)
        self._feeder = Feeder(self._ranks, seed, accumulate, workers)
        self._logs = Logs(self.out if self.is_writer else None, tensorboard)
        self._updater = Updater(
            model,
            rates_for(optimizer, schedule, schedule_unit),
            self._ranks,
            self._logs.add,
            accumulate=accumulate,
            scales_loss=precision == "fp16",
            clip_norm=clip_norm,
            clip_value=clip_value,
        )
        self._stop = StopRequest()
        self._folder: folders.RunFolder | None = None  # on the writer

        header = dict(task=task, config=config or {}, rows=rows or {})
        self._header = json.loads(json.dumps(header, default=_for_json))
        self._plan = Plan(PRECISIONS[precision], validate_every, save_every, log_every, validate_only)
        self._best = Best(monitor, higher_is_better)
        self._loop = Loop()
        try:
            self._open(keep, resume, init, notes or {})
        except BaseException:
            self.close()
            raise
        self.say(f"{sum(p.numel() for p in model.parameters()):,} parameters on {self.world} x {self.device.type}")

    # The loop's verbs, in the order that a script uses them.

    def epochs(self) -> Iterator[int]:
        """The numbers of the epochs, until the budget is spent. Leaving the loop, by `break` too, saves the run."""
        if self._folder:
            self._folder.hold()
            self._folder.in_loop = True
        self._budget.go_on()
        try:
            with self._stop.listening(self._save_if_validating, alone=self.world == 1):
                yield from self._epochs()
        finally:
            self._budget.pause()
            self.close()

    def batches(self, source: BatchSource | Iterable[Any]) -> Iterator[Any]:
        """This rank's share of what is left of the epoch, on the device. All but a loader are shuffled.

        `continue` passes over a batch, and `break` ends the epoch.
        """
        if self._budget.finished:
            return
        for rate in self._updater.rates:
            rate.check()
        loop = self._loop
        with without_ddp_messages(self.model):
            for batch, place in self._feeder.training(source, self.epoch, self._progress_after):
                if place.opens_update:
                    self._updater.begin()
                loop.begin_batch(place)
                yield batch
                self._after_batch(place)
                if self._budget.finished:
                    break
        self.validation_due |= loop.validation_owed  # for a script that validates after its batches

    def autocast(self) -> contextlib.AbstractContextManager[None]:
        """Runs the forward pass in the chosen precision. The model's recurrent layers stay in float32."""
        return autocast(self.model, self.device, self._plan.dtype)

    def backward(self, loss: Tensor, *, optimizer: Optimizer | None = None) -> None:
        """Add the gradients of `loss`; with `optimizer`, only those of its parameters."""
        self._updater.backward(loss, optimizer)

    def step(self, *, optimizer: Optimizer | None = None) -> None:
        """Update once `accumulate` batches are in. One that is skipped as not finite still counts against the budget.

        With `optimizer`, only that one updates, so that the next loss sees its new weights. A bare `step()` then
        updates the others. The budget counts one step, when all have had their turn.
        """
        loop = self._loop
        if loop.place is None:
            raise RuntimeError("step() needs a batch: call it inside `for batch in trainer.batches(loader)`")
        if not loop.closed:
            self.validation_due = False
        loop.asked = True
        if loop.place.closes_update:
            self._update(self._updater.pending if optimizer is None else [optimizer], loop.place)
        elif optimizer is None:
            loop.busy_s += time.monotonic() - loop.batch_began

    def log(self, **values: Tensor | float) -> None:
        """Record scalars or vectors. Their means are written every `log_every` updates."""
        self._logs.add(**values)

    def held_out(self, source: BatchSource | Iterable[Any]) -> Iterator[Any]:
        """This rank's share of the validation batches, the same each time, in evaluation mode with no gradients."""
        is_sanity_check = not (self.steps_done or self._plan.validate_only)
        began = time.monotonic()
        self._ranks.share(self.model.buffers())  # batch statistics differ between ranks; score those that get saved
        self._loop.validation_began = began
        self._loop.validating = not self._updater.is_open()
        try:
            with evaluating(self.model), without_ddp_messages(self.model), torch.no_grad():
                for batch in self._feeder.validation(source, SANITY_BATCHES if is_sanity_check else None):
                    if self._stop.number:
                        self._save_if_validating()
                        break
                    yield batch
        finally:  # after the script's own `break` too, or the other ranks would wait here
            self._stop.agreed = any(self.gather([self._stop.number]))
        if self._stop.agreed:
            self._save_and_exit()
        if is_sanity_check:  # as if it had been whole
            whole = max(length_of(source) / SANITY_BATCHES, 1)
            self._loop.validation_began -= (time.monotonic() - began) * (whole - 1)

    def gather(self, items: Iterable[Any]) -> list[Any]:
        """The items of all ranks, on all ranks."""
        return self._ranks.gather(items)

    def mean(self, rows: Iterable[tuple[float | Tensor, Mapping[str, Any]]]) -> dict[str, Any]:
        """Average (sample count, scores) rows over all ranks, weighted by count."""
        own = [(float(n), {name: torch.as_tensor(value).tolist() for name, value in row.items()}) for n, row in rows]
        return weighted_means(self.gather(own))

    def checkpoint(self, scores: Mapping[str, Any]) -> None:
        """Log a validation's scores, and save; to `best.pt` too if the monitored one is the best so far."""
        self._loop.validating = False
        scores = {name: as_numbers(value) for name, value in scores.items()}
        score = self._best.monitored(scores)
        self.validation_due = False
        self._loop.validation_owed = False
        if self._plan.validate_only:
            if self.rank == 0:
                print(json.dumps(finite(scores)))
            return
        self._write_training_log()
        self._write_log("valid", scores)
        if self.steps_done:
            for rate in self._updater.rates:
                rate.after("validation", score)
            self._best.validated = True
            self._save(scores, must=self._budget.finished)
        if self._loop.validation_began:
            self._budget.validation_s = time.monotonic() - self._loop.validation_began

    @contextlib.contextmanager
    def samples(self) -> Iterator[Path]:
        """The folder for things to hear and see, on the rank that `is_writer`. A full disk is only a warning."""
        with may_fail(self.out / "samples"):
            yield self.out / "samples"

    def say(self, message: str) -> None:
        """Print a line to standard error, once for all ranks."""
        if self.rank == 0:
            say(message)

    def close(self) -> None:
        """Release the folder and the workers, without saving. The end of `epochs` does this."""
        self._feeder.workers.close()
        self._logs.close()
        if self._folder:
            self._folder.release()

    # Epochs, batches and updates.

    def _epochs(self) -> Iterator[int]:
        try:
            while not self._budget.finished:
                epoch, steps_before = self.epoch, self.steps_done
                yield epoch
                self._after_epoch(epoch, steps_before)
        except GeneratorExit:  # `break`, or an error in the loop's body
            if not (self._updater.torn or self._stop.urgent):
                self._leave_update()
                if self._loop.unsaved and self._folder and self._folder.in_loop:
                    self._save()
            raise
        if self._loop.unsaved:
            self._save(must=True)
        if not self._plan.validate_only:
            self._check_the_outcome()

    def _after_epoch(self, epoch: int, steps_before: int) -> None:
        self._leave_update()
        if self._stop.agreed:
            self._save_and_exit()
        if self.epoch == epoch and not self._budget.finished:  # the script left its batches early
            self._loop.idle_batches += 1
            self._advance(ends_epoch=True, stepped=False, unseen=True)
            self.validation_due = self._loop.validation_owed
        if self.steps_done == steps_before and self._loop.idle_batches >= MAX_IDLE_BATCHES:
            raise RuntimeError("a whole epoch made no update; call trainer.backward(loss) and then trainer.step()")

    def _leave_update(self) -> None:
        self._updater.abandon()
        self._loop.place = None
        self._loop.validating = False

    def _after_batch(self, place: Place) -> None:
        """The loop's body has ended, so whatever the script does after `step` is in a save made here."""
        loop = self._loop
        loop.validating = False
        if place.closes_update:
            if not loop.closed:  # this rank passed over the batch, but the others wait for its message
                self._update(self._updater.pending, place, unseen=True)
            if loop.counted:
                self._updater.drop_gradients()
                if self.steps_done % self._plan.log_every == 0:
                    self._write_training_log()
                if loop.unsaved and self._plan.save_every and self.steps_done % self._plan.save_every == 0:
                    self._save()
            if self._stop.agreed:
                self._save_and_exit()
        loop.place = None

    def _update(self, optimizers: Sequence[Optimizer], place: Place, unseen: bool = False) -> None:
        """`unseen` is for an update that the script did not ask for, and so cannot follow with a validation."""
        loop, budget = self._loop, self._budget
        news = News(
            asked=float(loop.asked),
            watching=float(not unseen),
            signalled=float(self._stop.number > 0),
            elapsed_s=budget.now_s() if self.rank == 0 else 0.0,
            validation_s=budget.validation_s if self.rank == 0 else 0.0,
        )
        news = self._updater.apply(optimizers, news, self.steps_done, budget.spent)
        if self._updater.pending:
            return
        self._updater.end(self.steps_done, asked=news.asked > 0)
        if loop.closed:  # a second update on one batch is no second step
            return
        loop.closed = True
        loop.counted = news.asked > 0
        budget.elapsed_s = news.elapsed_s
        budget.validation_s = news.validation_s
        self._stop.agreed = news.signalled > 0
        if loop.counted:
            self.log(step_seconds=loop.busy_s + time.monotonic() - loop.batch_began)  # without the wait for batches
        unseen = news.watching < self.world or self._stop.agreed  # a validation is for all ranks or none
        self._feeder.advance()
        self._advance(ends_epoch=place.in_last_update, stepped=loop.counted, unseen=unseen)

    def _advance(self, ends_epoch: bool, stepped: bool, unseen: bool) -> None:
        loop = self._loop
        if stepped:
            self.steps_done += 1
            loop.idle_batches = 0
            if self.steps_done == 1:  # what cannot be saved should show now, not hours later
                checkpoint.plain(self.extra, "extra")
        if ends_epoch:
            self.epoch += 1
            self._feeder.cursor = 0
            for rate in self._updater.rates:
                rate.after("epoch")
        self._budget.advance(self.steps_done, self.epoch + self._feeder.share_of_epoch())
        self.progress = max(self.progress, self._budget.spent)
        self._logs.show_progress(self._budget.spent)
        loop.unsaved = self.steps_done > 0

        every = self._plan.validate_every
        interval_ended = (stepped and self.steps_done % every == 0) if every else ends_epoch
        due = interval_ended or self._budget.finished or loop.validation_owed
        loop.validation_owed = due and unseen
        self.validation_due = due and not unseen

    def _progress_after(self, more_steps: int, epochs: float) -> float:
        return max(self.progress, self._budget.share(self.steps_done + more_steps, epochs))

    def _check_the_outcome(self) -> None:
        if not self._updater.good_updates:
            raise SystemExit("error: the run made no good update; check the warnings, the data and the learning rate")
        if self._best.validated and not self._ranks.from_first((self.out / "best.pt").exists):
            raise SystemExit(
                f"error: {self.out}: no best.pt was saved, since {self._best.name} was never finite; "
                "check the validation data, or monitor another score"
            )
        if self._loop.validation_owed:
            self.say("warning: the last batch made no step, so a validation is still due; run it after the loop")

    # Logs and checkpoints.

    def _write_training_log(self) -> None:
        means = self.mean([(1, self._logs.take_means())])
        if means:
            self._write_log("train", means)

    def _write_log(self, split: str, values: Mapping[str, Any]) -> None:
        where = dict(split=split, step=self.steps_done, epoch=self.epoch, seconds=round(self._budget.elapsed_s, 1))
        self._logs.write(where, values, self._budget.left_s())

    def _save_if_validating(self) -> None:
        """torchrun kills 30 s after its SIGTERM, which may be less than one validation batch. So this runs at once."""
        if self._loop.validating and self._loop.unsaved:
            self._save(must=True)

    def _save_and_exit(self) -> None:
        self._leave_update()
        if self._loop.unsaved:
            self._save(must=True)
        self.say(f"stopped and saved at step {self.steps_done}; the same command resumes")
        raise SystemExit(self._stop.exit_code())

    def _save(self, scores: dict[str, Any] | None = None, must: bool = False) -> None:
        """Unless it `must` succeed, a failure to write is only a warning."""
        self._loop.unsaved = False  # first, so that a signal starts no second save inside this one
        if not self._folder:
            return
        with unwrapped(self.model) as model:
            weights = model.state_dict()
        position = dict(
            epoch=self.epoch,
            cursor=self._feeder.cursor,
            epoch_length=self._feeder.epoch_length,
            progress=self.progress,
            validation_due=self.validation_due or self._loop.validation_owed,
        )
        state = dict(
            format=checkpoint.FORMAT,
            **self._header,
            step=self.steps_done,
            model=weights,
            extra=self.extra,
            scores=scores or {},
            optimizer=self._updater.optimizers[0].state_dict(),
            trainer=position | self._budget.state() | self._updater.state(),
        )
        data = checkpoint.to_bytes(state)
        written = False
        with contextlib.nullcontext() if must else may_fail(f"the checkpoint of step {self.steps_done}"):
            # The best goes first: a run killed in between repeats this validation and writes the same file.
            if scores and self._updater.good_updates and self._best.is_beaten_by(scores):
                self._folder.save_best(data)
                self._best.record(scores)
            self._folder.save_last(data, self.steps_done)
            written = True
        self._loop.unsaved = not written

    def _open(
        self, keep: int, resume: str | Path | None, init: Mapping[str, Any] | None, notes: Mapping[str, Any]
    ) -> None:
        """Rank 0 alone touches the folder and tells the others, so the ranks need no shared file system."""
        state, best_scores = self._ranks.from_first(lambda: self._find(keep, resume, has_init=bool(init)))
        self._best.record(best_scores)
        if state:
            with checkpoint.opening(resume or self.out):
                self._restore(state, resume or self.out)
            if self._budget.finished and not (state["scores"] and best_scores):  # the last validation is missing
                self.validation_due = True
            if init:
                self.say(f"warning: init is not used, since {resume or self.out} holds a run")
        elif init:
            fresh = checkpoint.transfer(self.model, init, self._header["rows"])
            self.say(f"loaded the starting weights; left fresh: {_briefly(fresh)}")
        self._ranks.share([*self.model.parameters(), *self.model.buffers(), *self._updater.outside()])
        if self._plan.validate_only:
            self.validation_due = True
            self._budget.finished = True
        if self._folder:
            self._folder.write_config(self._header | dict(notes))
            self._folder.rewind(self.steps_done)
            self._logs.rewind(self.steps_done)

    def _find(self, keep: int, resume: str | Path | None, has_init: bool) -> tuple[Any, dict[str, Any]]:
        """The checkpoint to go on from, if any, and the scores of `best.pt`."""
        task, config = self._header["task"], self._header["config"]
        if self._plan.validate_only:
            return folders.find_to_score(self.out, resume, task, config, has_init), {}
        self._folder = folders.RunFolder(self.out, keep, protected=resume)
        state = folders.find_to_resume(self.out, resume, task, dict(config, optimizer=self._updater.name()))
        return state, self._folder.best_scores()

    def _restore(self, state: dict[str, Any], where: str | Path) -> None:
        saved = state["trainer"]
        checkpoint.load_weights(self.model, state["model"], where)
        self._updater.restore_outside(saved)
        self.steps_done = state["step"]
        self.extra = state["extra"]
        self.epoch = saved["epoch"]
        self.validation_due = saved["validation_due"]
        self._feeder.cursor = saved["cursor"]
        self._feeder.epoch_length = saved["epoch_length"]
        self._budget.restore(saved, self.steps_done, self.epoch + self._feeder.share_of_epoch())
        self.progress = max(saved["progress"], self._budget.spent)
        if not self._plan.validate_only:
            self._updater.restore(state, where)
            news = "finished; a larger budget continues" if self._budget.finished else "resuming"
            self.say(f"step {self.steps_done}: {news}")


def _briefly(names: Sequence[str], at_most: int = 6) -> str:
    more = f" and {len(names) - at_most} more" if len(names) > at_most else ""
    return ", ".join(names[:at_most]) + more or "nothing"


def _for_json(value: Any) -> Any:
    if isinstance(value, np.generic | np.ndarray | Tensor):
        return value.tolist()
    raise TypeError(f"a config holds numbers, text, and lists and dicts of them, not a {type(value).__name__}")
