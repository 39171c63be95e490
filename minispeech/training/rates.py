"""Who sets an optimiser's learning rate: a function of the budget, a torch scheduler, or the script itself."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from torch.optim import Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from ..checkpoint import CheckpointError
from .files import say

HAND_IT_OVER = (
    "give the scheduler as the Trainer's `schedule` and do not step it yourself; "
    'with schedule_unit="epoch" it is stepped each epoch, not each update'
)


def rates_for(optimizer: Any, schedule: Any, unit: str) -> list["Rate"]:
    """A `Rate` for each optimiser, from the Trainer's arguments. Either may be a list."""
    optimizers = list(optimizer) if isinstance(optimizer, Sequence) else [optimizer]
    schedules = list(schedule) if isinstance(schedule, Sequence) else [schedule] * len(optimizers)
    schedulers = [each for each in schedules if hasattr(each, "optimizer")]
    if unit not in ("step", "epoch"):
        raise ValueError(f'schedule_unit is "step" or "epoch", not {unit!r}')
    if len(schedules) != len(optimizers) or any(each.optimizer not in optimizers for each in schedulers):
        raise ValueError("give one schedule, or a list with one for each of the Trainer's optimisers")

    rates: list[Rate] = []
    for optimizer, schedule in zip(optimizers, schedules, strict=True):
        own = [scheduler for scheduler in schedulers if scheduler.optimizer is optimizer]
        if own:
            rates.append(SchedulerRate(optimizer, own[0], unit))
        else:
            rates.append(FunctionRate(optimizer, schedule) if callable(schedule) else Rate(optimizer))
    return rates


class Rate:
    """With no schedule, the rate is left to the script. If it has moved, a resumed run gets it back."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._first = self._rates()
        self._restored = False
        self._lost_scheduler = False
        self._warned = False

    def check(self) -> None:
        """Before an epoch's batches. We cannot save a scheduler that we were not given."""
        if not self._has_scheduler() or self._warned:
            return
        if self._lost_scheduler:
            raise CheckpointError(f"cannot resume, because the scheduler would start again from 0; {HAND_IT_OVER}")
        say(f"warning: the optimiser's scheduler is not saved, so this run cannot be resumed with it; {HAND_IT_OVER}")
        self._warned = True

    def before_update(self, step: int, spent: float) -> None:
        pass

    def after(self, event: str, score: float | None = None) -> None:
        """`event` is "step", "epoch" or "validation", which has a `score`."""

    def state(self) -> dict[str, Any]:
        return dict(moved=self._restored or self._rates() != self._first, lost_scheduler=self._has_scheduler())

    def restore(self, saved: Mapping[str, Any], groups: list[dict[str, Any]], done: Mapping[str, int]) -> None:
        """`groups` are the optimiser's as they were saved; `done` counts the steps and epochs."""
        self._lost_scheduler = saved.get("lost_scheduler", False)
        self._restored = saved.get("moved", False)
        if self._restored:
            for group, old in zip(self.optimizer.param_groups, groups, strict=True):
                group["lr"] = old["lr"]

    def _rates(self) -> list[float]:
        return [float(group["lr"]) for group in self.optimizer.param_groups]

    def _has_scheduler(self) -> bool:
        return "initial_lr" in self.optimizer.param_groups[0]  # torch's schedulers leave this


class FunctionRate(Rate):
    """The peak rate times `schedule(updates done, share of the budget spent)`. It has no state."""

    def __init__(self, optimizer: Optimizer, schedule: Any) -> None:
        super().__init__(optimizer)
        self._schedule = schedule
        # The peak is kept in the groups, or a second Trainer on this optimiser would take a decayed rate for it.
        for group in optimizer.param_groups:
            if group.get("scheduled_lr") != group["lr"]:
                group["peak_lr"] = group["scheduled_lr"] = float(group["lr"])

    def check(self) -> None:
        pass

    def before_update(self, step: int, spent: float) -> None:
        multiplier = float(self._schedule(step, spent))
        for group in self.optimizer.param_groups:
            if group["lr"] != group.get("scheduled_lr", group["lr"]):
                raise ValueError(
                    "the learning rate was changed outside the Trainer, whose `schedule` would overwrite it; "
                    "leave `schedule` out, or give it your torch scheduler"
                )
            peak = group.setdefault("peak_lr", float(group["lr"]))
            group["lr"] = group["scheduled_lr"] = peak * multiplier

    def state(self) -> dict[str, Any]:
        return {}

    def restore(self, saved: Mapping[str, Any], groups: list[dict[str, Any]], done: Mapping[str, int]) -> None:
        pass


class SchedulerRate(Rate):
    """A torch scheduler, stepped after each update or epoch; ReduceLROnPlateau, with each monitored score."""

    def __init__(self, optimizer: Optimizer, scheduler: Any, unit: str) -> None:
        super().__init__(optimizer)
        self._scheduler = scheduler
        self._event = "validation" if isinstance(scheduler, ReduceLROnPlateau) else unit
        self._count = self._present_count()

    def check(self) -> None:
        if self._present_count() != self._count:
            raise ValueError(f"the scheduler is stepped both by the Trainer and by the script; {HAND_IT_OVER}")

    def before_update(self, step: int, spent: float) -> None:
        self.check()

    def after(self, event: str, score: float | None = None) -> None:
        if event != self._event:
            return
        self.check()
        if event == "validation":
            self._scheduler.step(score)
        else:
            self._scheduler.step()
        self._count = self._present_count()

    def state(self) -> dict[str, Any]:
        return dict(scheduler=self._scheduler.state_dict())

    def restore(self, saved: Mapping[str, Any], groups: list[dict[str, Any]], done: Mapping[str, int]) -> None:
        if "scheduler" in saved:
            self._scheduler.load_state_dict(saved["scheduler"])
            for group, old in zip(self.optimizer.param_groups, groups, strict=True):  # some move the momentum too
                group.update({name: old[name] for name in ("lr", "momentum", "betas") if name in old})
        else:  # the run began without handing it over, so it catches up
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # that it is stepped before the optimiser
                for _ in range(done.get(self._event, 0) - (self._count or 0)):
                    self._scheduler.step()
        self._count = self._present_count()

    def _present_count(self) -> int | None:
        return getattr(self._scheduler, "last_epoch", None)
