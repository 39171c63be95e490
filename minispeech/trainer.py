"""A passive Trainer. The script owns the loop; this owns what fails silently. Copies out with checkpoint.py.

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

Resuming is exact because no random state is kept: each batch, and the dropout on it, is a function of
(seed, epoch, position in the epoch).
"""

import collections
import contextlib
import json
import math
import multiprocessing
import os
import random
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor, nn
from tqdm import tqdm

from . import checkpoint as files
from .checkpoint import CheckpointError
from .training.ranks import pick_device

__all__ = ["BatchSource", "Trainer"]

MAX_SKIPS_IN_A_ROW = 25  # more than the halvings that take the fp16 loss scale from its start to 1
SANITY_BATCHES = 2
PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
Key = tuple[int, int, float, tuple[int, ...]]  # index, epoch, progress, seed


class BatchSource(Protocol):
    """Makes batch `index` of `len(self)` from its arguments alone. A plain list of batches serves too."""

    def __len__(self) -> int: ...

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> Any: ...


def _make_batch(source: Any, key: Key) -> Any:
    return source.batch(*key[:3], np.random.default_rng(key[3])) if hasattr(source, "batch") else source[key[0]]


class _Workers:
    """Makes batches ahead of the loop and in order, in `count` spawned processes; with none, as they are asked for."""

    source: Any = None  # in a worker

    def __init__(self, count: int) -> None:
        self.count = count
        self.pool: ProcessPoolExecutor | None = None

    @classmethod
    def start(cls, source: Any) -> None:
        cls.source = source
        torch.set_num_threads(1)
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer, which saves first

        def leave_with_parent() -> None:
            multiprocessing.parent_process().join()  # type: ignore[union-attr]
            os._exit(0)

        threading.Thread(target=leave_with_parent, daemon=True).start()

    @classmethod
    def work(cls, key: Key) -> Any:
        return _make_batch(cls.source, key)

    def batches(self, source: Any, keys: Iterator[Key]) -> Iterator[Any]:
        if self.count and self.pool is None:
            self.pool = ProcessPoolExecutor(self.count, multiprocessing.get_context("spawn"), self.start, (source,))
        waiting: collections.deque[Key] = collections.deque()
        futures: collections.deque[Future[Any]] = collections.deque()
        try:
            while self.pool and self.count:
                while len(waiting) <= 2 * self.count and (key := next(keys, None)):
                    waiting.append(key)
                    futures.append(self.pool.submit(self.work, key))
                if not waiting:
                    return
                yield futures.popleft().result()
                waiting.popleft()
        except (BrokenProcessPool, EOFError, OSError):  # a scheduler signals every process; we must live to save
            files.say("warning: a data worker died; making the same batches without workers")
            self.count = 0
        for remaining in (waiting, keys):
            yield from (_make_batch(source, key) for key in remaining)

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)


@dataclass
class _Budget:
    """The limits of a run, and its clock, which goes on across restarts."""

    limits: dict[str, Any]  # epochs, steps and minutes; None is no limit
    started: float
    elapsed_s: float = 0.0  # at the last update, as rank 0 saw it
    setup_s: float = 0.0  # at the first update
    validation_s: float = 0.0  # what a whole validation takes

    def now_s(self) -> float:
        return time.monotonic() - self.started

    def spent(self, steps: int, epochs: float) -> float:
        """From 0 to 1, by the limit that is nearest."""
        done = dict(steps=steps, epochs=epochs)
        shares = [count / self.limits[name] for name, count in done.items() if self.limits[name]]
        if self.limits["minutes"] and self.setup_s:
            reserve_s = 1.5 * self.validation_s + 2.5  # for the last validation, the last save and the exit
            usable_s = 60 * self.limits["minutes"] - reserve_s - self.setup_s
            shares.append((self.elapsed_s - self.setup_s) / usable_s if usable_s > 0 else 1.0)
        return min(max(shares, default=0.0), 1.0)


def _summary(values: Mapping[str, Any]) -> str:
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if isinstance(value, float | int))


class Trainer:
    """The first of `epochs`, `steps` and `minutes` to run out ends the run. docs/training.md has the rest.

    `config` must match on resume; `notes` only goes to config.json. `extra` is a dict for the script's own
    state, saved and restored. `rows` and `init` are as in `checkpoint.transfer`.
    """

    def __init__(
        self,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        schedule: Callable[[int, float], float] = lambda step, spent: 1.0,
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
    ) -> None:
        if not (epochs or steps or minutes or validate_only):
            raise ValueError("give a budget: epochs, steps or minutes")
        self.model, self.optimizer, self.schedule, self.out = model, optimizer, schedule, Path(out)
        self.device = pick_device(device)
        self.extra: dict[str, Any] = {}
        self.steps_done = self.epoch = 0
        self.progress = 0.0  # from 0 to 1, for stages: it never falls, even when the budget grows
        self.validation_due = True
        self._header = json.loads(json.dumps(dict(task=task, config=config or {}, rows=rows or {})))
        self._monitor, self._sign, self._best = monitor, -1 if higher_is_better else 1, math.inf
        limits = dict(epochs=epochs, steps=steps, minutes=minutes)
        self._budget = _Budget(limits, time.monotonic() if started is None else started)
        self._dtype = PRECISIONS[precision]
        self._accumulate = accumulate
        self._clip = (clip_norm, clip_value)
        self._seed, self._workers, self._validate_only = seed, _Workers(workers), validate_only
        self._validate_every, self._save_every, self._log_every = validate_every, save_every, log_every
        self._rates = [group["lr"] for group in optimizer.param_groups]
        self._loss_scale = 2.0**16 if precision == "fp16" else 1.0
        self._cursor = self._epoch_length = 0  # in batches, over all ranks
        self._micro_step = self._skips = self._signal = 0
        self._spent = 0.0  # the share of the present budget, for the schedule
        self._validation_began = self._batch_began = self._step_s = 0.0
        self._finished = self._unsaved = False
        self._loss: Tensor | float = 0.0
        self._buffers: list[Tensor] = []  # as they were before this update, in case it is skipped
        self._logged: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._bar: Any = None
        self._board: Any = None
        self._folder: files.RunFolder | None = None

        if deterministic:
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
        if self.device.type == "cuda":
            torch.cuda.set_device(self.device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if self.device.type == "cuda" else "gloo")
        self.rank, self.world = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
        self.is_writer = self.rank == 0 and not validate_only
        model.to(self.device).train()
        self._open(keep, resume, init)
        self._share([*model.parameters(), *model.buffers()])
        if self.is_writer:
            record = json.dumps(self._header | dict(notes or {}), indent=1, ensure_ascii=False, default=str)
            with files.may_fail(self.out / "config.json"):
                files.write_atomically(self.out / "config.json", record.encode(errors="backslashreplace"))
        if tensorboard and self.is_writer:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self.out / "tensorboard", purge_step=self.steps_done + 1)
        self.say(f"{sum(p.numel() for p in model.parameters()):,} parameters on {self.world} x {self.device.type}")

    # The loop's verbs, in the order that a script uses them.

    def epochs(self) -> Iterator[int]:
        handlers = {}
        if threading.current_thread() is threading.main_thread():
            handlers = {number: signal.signal(number, self._on_signal) for number in (signal.SIGINT, signal.SIGTERM)}
        quiet = None if self.rank == 0 and not self._finished else True  # None: a bar on a terminal only
        self._bar = tqdm(total=1, disable=quiet, bar_format="{percentage:3.0f}%|{bar:20}| {desc}", dynamic_ncols=True)
        try:
            while not self._finished:
                yield self.epoch
            if self._unsaved:
                self._save(must=True)
        finally:
            for number, handler in handlers.items():
                signal.signal(number, handler)
            self.close()

    def batches(self, source: BatchSource | Sequence[Any]) -> Iterator[Any]:
        """This rank's share of what is left of the epoch, shuffled and on the device."""
        if not len(source):
            raise ValueError("the training set has no batches")
        epoch, per_update = self.epoch, self.world * self._accumulate
        updates = max(len(source) // per_update, 1)  # a remainder sits this epoch out, so that all ranks step alike
        self._epoch_length = updates * per_update
        self._cursor = min(self._cursor // per_update, updates - 1) * per_update  # matters if the world has changed
        order = np.random.default_rng([self._seed, epoch]).permutation(len(source))
        positions = range(self._cursor + self.rank, self._epoch_length, self.world)
        first_step = self.steps_done - self._cursor // per_update

        def key(position: int) -> Key:  # workers run ahead, so progress is that of the batch's own update
            update = position // per_update
            progress = max(self.progress, self._budget.spent(first_step + update, epoch + update / updates))
            return int(order[position % len(order)]), epoch, progress, (self._seed, 1, epoch, position)

        for position, batch in zip(positions, self._workers.batches(source, map(key, positions)), strict=True):
            if self._micro_step == 0:
                self._buffers = [buffer.clone() for buffer in self.model.buffers()]
            self._reseed(2, epoch, position)
            batch, self._batch_began = self._to_device(batch), time.monotonic()
            yield batch
            if self._micro_step == 0:
                if self.steps_done % self._log_every == 0:
                    self._write_log()
                if self._unsaved and self._save_every and self.steps_done % self._save_every == 0:
                    self._save()
            if self._finished:
                return

    @contextlib.contextmanager
    def autocast(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._dtype != torch.float32:
                stack.enter_context(torch.autocast(self.device.type, self._dtype))
                # Under autocast, oneDNN's LSTM raises on CPUs that lack half-precision instructions.
                stack.callback(setattr, torch.backends.mkldnn, "enabled", torch.backends.mkldnn.enabled)
                torch.backends.mkldnn.enabled = False  # type: ignore[assignment]
            yield

    def backward(self, loss: Tensor) -> None:
        self._loss = self._loss + loss.detach().float()
        (loss * (self._loss_scale / self._accumulate / self.world)).backward()

    def step(self) -> None:
        """Update once `accumulate` batches are in. A skipped update still counts against the budget."""
        self.validation_due = False
        self._micro_step = (self._micro_step + 1) % self._accumulate
        if self._micro_step:
            self._step_s += time.monotonic() - self._batch_began
            return
        gradients = [p.grad for p in self.model.parameters() if p.grad is not None]
        clock = [self._budget.now_s(), self._budget.validation_s] if self.rank == 0 else [0.0, 0.0]
        news = [float(self._signal > 0), *clock]
        loss = torch.as_tensor(self._loss).reshape(1)
        if self.world > 1:  # one message sums the gradients and lets all ranks decide on the same facts
            flat = torch.cat([*(g.flatten() for g in gradients), loss, torch.tensor(news).to(loss, non_blocking=True)])
            dist.all_reduce(flat)
            *sums, loss = flat.split([g.numel() for g in gradients] + [4])
            torch._foreach_copy_(gradients, [total.view(g.shape) for total, g in zip(sums, gradients, strict=True)])
        if self._loss_scale != 1:
            torch._foreach_div_(gradients, self._loss_scale)  # before clipping, which needs true sizes
        norm = nn.utils.get_total_norm(gradients)
        norm_value, loss_value, *shared = torch.cat([norm[None], loss]).tolist()  # the step's one host synchronisation
        if math.isfinite(norm_value) and math.isfinite(loss_value):
            self._update(gradients, norm_value)
        else:
            self._skip(loss_value)
        self.optimizer.zero_grad()
        self.log(step_seconds=self._step_s + time.monotonic() - self._batch_began)  # without the wait for batches
        self._loss = self._step_s = 0.0
        stop, self._budget.elapsed_s, self._budget.validation_s = shared or news
        self._advance()
        if stop:
            self._save(must=True)
            self.say(f"stopped and saved at step {self.steps_done}; the same command resumes")
            raise SystemExit(128 + (self._signal or signal.SIGTERM))

    def log(self, **values: Tensor | float) -> None:
        """Record scalars or vectors. Their means are written every `log_every` updates."""
        for name, value in values.items():
            self._logged[name].append(torch.as_tensor(value).detach().float())

    def held_out(self, source: BatchSource | Sequence[Any]) -> Iterator[Any]:
        """This rank's share of the validation batches, the same each time, in evaluation mode with no gradients."""
        count = len(source) if self.steps_done or self._validate_only else min(len(source), SANITY_BATCHES)
        self._validation_began = began = time.monotonic()
        self._share(self.model.buffers())  # batch statistics differ between ranks; score the ones that get saved
        self.model.eval()
        try:
            with torch.no_grad():
                for index in range(self.rank, count, self.world):
                    self._reseed(3, 0, index)
                    yield self._to_device(_make_batch(source, (index, 0, 1.0, (0, 3, 0, index))))
        finally:
            self.model.train()
        self._validation_began -= (time.monotonic() - began) * (len(source) / count - 1)  # as if it had been whole

    def gather(self, items: Iterable[Any]) -> list[Any]:
        """The items of all ranks, on all ranks."""
        everyone: list[Any] = [list(items)] * self.world
        if self.world > 1:
            dist.all_gather_object(everyone, everyone[0])
        return [item for part in everyone for item in part]

    def mean(self, rows: Iterable[tuple[float, Mapping[str, Any]]]) -> dict[str, Any]:
        """Average (sample count, scores) rows over all ranks, weighted by count."""
        rows = self.gather((float(n), {k: torch.as_tensor(v).tolist() for k, v in row.items()}) for n, row in rows)
        names = dict.fromkeys(name for _, row in rows for name in row)
        columns = {name: [(n, row[name]) for n, row in rows if name in row] for name in names}
        return {k: np.average([v for _, v in c], 0, [n for n, _ in c]).tolist() for k, c in columns.items()}

    def checkpoint(self, scores: Mapping[str, Any]) -> None:
        """Log a validation's scores, and save; to `best.pt` too if the monitored one is the best so far."""
        numbers = [name for name, value in scores.items() if not isinstance(value, list)]
        if self._monitor not in numbers:
            raise CheckpointError(f"cannot monitor {self._monitor!r}; the scores are {', '.join(numbers)}")
        self.validation_due = False
        if self._validate_only:
            if self.rank == 0:
                print(json.dumps(files.finite(dict(scores))))
            return
        self._write_log()
        self._record("valid", scores)
        if self.steps_done:
            self._save(dict(scores), must=self._finished)
        if self._validation_began:
            self._budget.validation_s = time.monotonic() - self._validation_began

    @contextlib.contextmanager
    def samples(self) -> Iterator[Path]:
        """The folder for things to hear and see, on the rank that `is_writer`. A full disk is only a warning."""
        with files.may_fail(self.out / "samples"):
            yield self.out / "samples"

    def say(self, message: str) -> None:
        if self.rank == 0:
            files.say(message)

    def close(self) -> None:
        """Release the folder and the workers. The end of `epochs` does this."""
        for resource in (self._workers, self._bar, self._board, self._folder.lock if self._folder else None):
            if resource is not None:
                resource.close()

    # Updates and the budget.

    def _update(self, gradients: list[Tensor], norm: float) -> None:
        clip_norm, clip_value = self._clip
        if 0 < clip_norm < norm:
            torch._foreach_mul_(gradients, clip_norm / norm)
        if clip_value:
            nn.utils.clip_grad_value_(self.model.parameters(), clip_value)
        for group, rate in zip(self.optimizer.param_groups, self._rates, strict=True):
            group["lr"] = rate * self.schedule(self.steps_done, self._spent)
        self.optimizer.step()
        self._skips = 0
        self.log(grad_norm=norm, lr=self.optimizer.param_groups[0]["lr"])
        if self._dtype == torch.float16 and (self.steps_done + 1) % 2000 == 0:
            self._loss_scale = min(2 * self._loss_scale, 2.0**16)

    def _skip(self, loss: float) -> None:
        for buffer, before in zip(self.model.buffers(), self._buffers, strict=True):
            buffer.copy_(before)
        self._skips += 1
        self._loss_scale = max(self._loss_scale / 2, 1.0)
        names = [n for n, p in self.model.named_parameters() if p.grad is not None and not p.grad.isfinite().all()]
        listed = ", ".join(names[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
        cause = f"loss {loss:.4g}, non-finite gradients in {listed or 'none'}"
        self.say(f"warning: step {self.steps_done + 1} skipped: {cause}")
        if self._skips >= MAX_SKIPS_IN_A_ROW:
            raise SystemExit(f"error: {self._skips} non-finite updates in a row; lower the learning rate or use fp32")

    def _advance(self) -> None:
        self._budget.setup_s = self._budget.setup_s or self._budget.elapsed_s
        self.steps_done += 1
        self._cursor += self.world * self._accumulate
        if self._cursor >= self._epoch_length:
            self.epoch, self._cursor = self.epoch + 1, 0
        self._spent = self._budget.spent(self.steps_done, self.epoch + self._cursor / self._epoch_length)
        self.progress = max(self.progress, self._spent)
        self._finished = self._spent >= 1
        self._unsaved = True
        interval_ended = self.steps_done % self._validate_every == 0 if self._validate_every else self._cursor == 0
        self.validation_due = interval_ended or self._finished
        if self._bar is not None:
            self._bar.update(self._spent - self._bar.n)

    def _on_signal(self, number: int, frame: object) -> None:
        if self._signal == number == signal.SIGINT and self.world == 1:  # torchrun repeats the terminal's Ctrl-C
            raise KeyboardInterrupt
        self._signal = number

    # Batches.

    def _reseed(self, *key: int) -> None:
        seed = int(np.random.SeedSequence([self._seed, *key]).generate_state(1)[0])
        (torch.default_generator if self.device.type == "cpu" else torch).manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)

    def _to_device(self, batch: Any) -> Any:
        if isinstance(batch, tuple | list):
            return [self._to_device(part) for part in batch]
        if isinstance(batch, dict):
            return {name: self._to_device(part) for name, part in batch.items()}
        if isinstance(batch, Tensor) and batch.is_cpu and self.device.type == "cuda":
            return batch.pin_memory().to(self.device, non_blocking=True)
        return batch.to(self.device) if isinstance(batch, Tensor) else batch

    def _share(self, tensors: Iterable[Tensor]) -> None:
        for tensor in tensors if self.world > 1 else ():
            dist.broadcast(tensor.detach(), 0)

    # Logs and checkpoints.

    def _write_log(self) -> None:
        if self._logged:
            stacks = {name: torch.stack(values) for name, values in self._logged.items()}
            means = {name: stack.where(stack.isfinite(), math.nan).nanmean(0) for name, stack in stacks.items()}
            self._record("train", self.mean([(1, means)]))
            self._logged.clear()

    def _record(self, split: str, values: Mapping[str, Any]) -> None:
        if not self._folder:
            return
        seconds = round(self._budget.elapsed_s, 1)
        self._folder.log(dict(split=split, step=self.steps_done, epoch=self.epoch, seconds=seconds, **values))
        for name, value in values.items() if self._board else ():
            for index, number in np.ndenumerate(value):
                self._board.add_scalar("/".join([split, name, *(str(i + 1) for i in index)]), number, self.steps_done)
        left_s = (self._budget.elapsed_s - self._budget.setup_s) * (1 / self._spent - 1) if self._spent else None
        left = "" if left_s is None else f"{tqdm.format_interval(left_s)} left  "
        line = f"{split} step {self.steps_done}  {left}{_summary(values)}"
        if split == "train" and self._bar is not None and not self._bar.disable:
            self._bar.set_description_str(line)
        else:
            self.say(line)

    def _save(self, scores: dict[str, Any] | None = None, must: bool = False) -> None:
        self._unsaved = False
        if not self._folder:
            return
        score = self._sign * scores[self._monitor] if scores else math.inf
        state = dict(format=files.FORMAT, **self._header, step=self.steps_done, model=self.model.state_dict())
        state |= dict(extra=self.extra, scores=scores or {}, optimizer=self.optimizer.state_dict())
        state["trainer"] = dict(
            optimizer=type(self.optimizer).__name__,
            epoch=self.epoch,
            cursor=self._cursor,
            epoch_length=self._epoch_length,
            progress=self.progress,
            loss_scale=self._loss_scale,
            validation_due=self.validation_due,
            finished=self._budget.limits if self._finished else None,
            elapsed_s=self._budget.now_s(),
            setup_s=self._budget.setup_s,
            validation_s=self._budget.validation_s,
        )
        with contextlib.nullcontext() if must else files.may_fail(f"the checkpoint of step {self.steps_done}"):
            self._folder.save(state, best=score < self._best)
            self._best = min(self._best, score)

    def _open(self, keep: int, resume: str | Path | None, init: Mapping[str, Any] | None) -> None:
        """Rank 0 alone touches the folder and tells the others, so the ranks need no shared file system."""
        found: list[Any] = [None]
        if self.rank == 0:
            try:
                self._folder = files.RunFolder(self.out, keep) if self.is_writer else None
                if resume or (self._validate_only and (not init or (self.out / "last.pt").exists())):
                    found[0] = files.load(resume or self.out / "last.pt")
                elif self._folder:
                    found[0] = files.newest(self.out)
                self._refuse_changes(found[0], resume or self.out)
            except CheckpointError as error:
                found[0] = error
        if self.world > 1:
            dist.broadcast_object_list(found, 0)
        if isinstance(found[0], CheckpointError):
            self.close()
            raise found[0]
        if found[0]:
            self._restore(found[0])
        elif init:
            fresh = files.transfer(self.model, init, self._header["rows"])
            self.say(f"loaded the starting weights; left fresh: {', '.join(fresh) or 'nothing'}")
        if self._validate_only:
            self.validation_due = self._finished = True
        if self._folder:
            self._folder.protected = Path(resume).resolve() if resume else None
            self._folder.rewind(self.steps_done)
            self._best = self._sign * self._folder.best_scores().get(self._monitor, self._sign * math.inf)

    def _refuse_changes(self, state: dict[str, Any] | None, where: str | Path) -> None:
        if state is None:
            return
        files.check_resumable(state, where, self._header["task"])
        old = dict(state["config"], optimizer=state["trainer"]["optimizer"])
        new = dict(self._header["config"], optimizer=type(self.optimizer).__name__)
        if self._validate_only:  # other data may be scored
            old, new = ({k: v for k, v in side.items() if k not in ("data", "optimizer")} for side in (old, new))
        if changes := files.differences(old, new):
            raise files.cannot_resume(where, changes)

    def _restore(self, state: dict[str, Any]) -> None:
        saved = state["trainer"]
        files.load_weights(self.model, state["model"], self.out)
        if not self._validate_only:  # the moments come from the file; rate, momentum and decay from this command
            self.optimizer.load_state_dict(self.optimizer.state_dict() | {"state": state["optimizer"]["state"]})
        self.steps_done = state["step"]
        self.extra = state["extra"]
        self.epoch = saved["epoch"]
        self._cursor = saved["cursor"]
        clock = {name: saved[name] for name in ("elapsed_s", "setup_s", "validation_s")}
        self._budget = _Budget(self._budget.limits, self._budget.started - saved["elapsed_s"], **clock)
        self._loss_scale = saved["loss_scale"] if self._dtype == torch.float16 else 1.0
        self._spent = self._budget.spent(self.steps_done, self.epoch + self._cursor / saved["epoch_length"])
        self.progress = max(saved["progress"], self._spent)
        self.validation_due = saved["validation_due"]
        self._finished = self._spent >= 1 or saved["finished"] == self._budget.limits
        self.validation_due |= self._finished and not state["scores"]  # the budget ran out before a last validation
        if not self._validate_only:
            news = "finished; a larger budget continues" if self._finished else "resuming"
            self.say(f"step {self.steps_done}: {news}")
