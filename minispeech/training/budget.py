"""How much of a run is done, by epochs, steps or minutes."""

import time
from collections.abc import Mapping
from typing import Any

VALIDATION_MARGIN = 1.5  # times the last validation's duration is kept free for the final one
EXIT_S = 2.5  # for the last save and the exit


class Budget:
    """The limits of a run, and its clock, which stands still between a save and the restart."""

    def __init__(self, limits: dict[str, Any], started: float | None) -> None:
        self.limits = limits  # epochs, steps and minutes; None is no limit
        self.spent = 0.0  # from 0 to 1
        self.finished = False
        self.elapsed_s = 0.0  # at the last update, as rank 0 saw it
        self.setup_s = 0.0  # at the first update
        self.validation_s = 0.0  # what a whole validation takes
        self._started = time.monotonic() if started is None else started
        self._paused_at_s: float | None = None

    def now_s(self) -> float:
        return time.monotonic() - self._started

    def pause(self) -> None:
        self._paused_at_s = self.now_s()

    def go_on(self) -> None:
        if self._paused_at_s is not None:
            self._started = time.monotonic() - self._paused_at_s
            self._paused_at_s = None

    def share(self, steps: int, epochs: float) -> float:
        """What is spent after so many steps and epochs, by the limit that is nearest."""
        shares = [0.0]
        if self.limits["steps"]:
            shares.append(steps / self.limits["steps"])
        if self.limits["epochs"]:
            shares.append(epochs / self.limits["epochs"])
        if self.limits["minutes"] and self.setup_s:
            reserve_s = VALIDATION_MARGIN * self.validation_s + EXIT_S
            usable_s = 60 * self.limits["minutes"] - reserve_s - self.setup_s
            shares.append((self.elapsed_s - self.setup_s) / usable_s if usable_s > 0 else 1.0)
        return min(max(shares), 1.0)

    def advance(self, steps: int, epochs: float) -> None:
        if steps and not self.setup_s:
            self.setup_s = self.elapsed_s
        self.spent = self.share(steps, epochs)
        self.finished = self.spent >= 1

    def left_s(self) -> float | None:
        return (self.elapsed_s - self.setup_s) * (1 / self.spent - 1) if self.spent else None

    def state(self) -> dict[str, Any]:
        return dict(
            finished=self.limits if self.finished else None,
            elapsed_s=self.now_s(),
            setup_s=self.setup_s,
            validation_s=self.validation_s,
        )

    def restore(self, saved: Mapping[str, Any], steps: int, epochs: float) -> None:
        self.elapsed_s = saved["elapsed_s"]
        self.setup_s = saved["setup_s"]
        self.validation_s = saved["validation_s"]
        self._started -= self.elapsed_s
        self.advance(steps, epochs)
        if saved["finished"] == self.limits:  # a quick last validation may have left a little time
            self.finished = True
