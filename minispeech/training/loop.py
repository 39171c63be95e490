"""What the Trainer remembers between its calls: where the script's loop stands, and the best score so far."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from ..checkpoint import CheckpointError
from .batches import Place


@dataclass(frozen=True)
class Plan:
    """The Trainer's keywords that no other part takes."""

    dtype: torch.dtype
    validate_every: int
    save_every: int
    log_every: int
    validate_only: bool


@dataclass
class Loop:
    # The batch and the update in hand.
    place: Place | None = None  # None outside the body of the batch loop
    asked: bool = False  # the script has called `step` in this update
    closed: bool = False  # the update is over
    counted: bool = False  # and it was a step of the budget: some rank had asked
    batch_began: float = 0.0
    busy_s: float = 0.0  # on this update's earlier batches

    # The run.
    idle_batches: int = 0  # since the last step
    unsaved: bool = False
    validating: bool = False  # from `held_out` to `checkpoint`, when the weights stand still and can be saved
    validation_began: float = 0.0
    validation_owed: bool = False  # it fell due where the script could not see it

    def begin_batch(self, place: Place) -> None:
        if place.opens_update:
            self.asked = False
            self.closed = False
            self.counted = False
            self.busy_s = 0.0
        self.place = place
        self.validating = False
        self.idle_batches += 1
        self.batch_began = time.monotonic()


class Best:
    """The score that picks `best.pt`."""

    def __init__(self, name: str, higher_is_better: bool) -> None:
        self.name = name
        self.validated = False  # after a step, in this process
        self._sign = -1 if higher_is_better else 1
        self._lowest = math.inf  # of the score times its sign

    def monitored(self, scores: Mapping[str, Any]) -> float:
        numbers = [name for name, value in scores.items() if isinstance(value, int | float)]
        if self.name not in numbers:
            raise CheckpointError(f"cannot monitor {self.name!r}; the scores are {', '.join(numbers)}")
        return float(scores[self.name])

    def is_beaten_by(self, scores: Mapping[str, Any]) -> bool:
        score = scores.get(self.name)
        return isinstance(score, int | float) and self._sign * score < self._lowest

    def record(self, scores: Mapping[str, Any]) -> None:
        if self.is_beaten_by(scores):
            self._lowest = self._sign * scores[self.name]
