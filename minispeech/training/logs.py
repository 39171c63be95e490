"""Numbers on their way to log.jsonl, the terminal and TensorBoard."""

import collections
import json
import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from .files import may_fail, say, write_atomically

BAR_FORMAT = "{percentage:3.0f}%|{bar:20}| {desc}"


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def as_numbers(value: Any) -> Any:
    """A tensor or a NumPy value as Python's numbers, or lists of them."""
    if isinstance(value, list | tuple):
        return [as_numbers(item) for item in value]
    return value.tolist() if isinstance(value, Tensor | np.ndarray | np.generic) else value


def weighted_means(rows: Iterable[tuple[float, Mapping[str, Any]]]) -> dict[str, Any]:
    """The mean of each score, over the (weight, scores) rows that have it."""
    values = collections.defaultdict(list)
    weights = collections.defaultdict(list)
    for weight, scores in rows:
        for name, value in scores.items():
            values[name].append(value)
            weights[name].append(weight)
    return {name: np.average(values[name], axis=0, weights=weights[name]).tolist() for name in values}


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's log. Any other line, such as one cut short by a kill or a full disk, is left out."""
    path = folder / "log.jsonl"
    rows = []
    for line in path.read_bytes().splitlines() if path.exists() else ():
        try:
            row = json.loads(line)
        except (ValueError, RecursionError):
            continue
        if isinstance(row, dict) and isinstance(row.get("step"), int) and isinstance(row.get("split"), str):
            rows.append(row)
    return rows


class Logs:
    """Collects values on every rank. Only the one that is given a `folder` writes and prints them."""

    def __init__(self, folder: Path | None, tensorboard: bool) -> None:
        self._folder = folder
        self._wants_board = tensorboard
        self._values: dict[str, list[Tensor]] = collections.defaultdict(list)
        self._bar: Any = None
        self._board: Any = None

    def add(self, **values: Any) -> None:
        for name, value in values.items():
            # A copy, since a parameter or a buffer will have changed by the time that the mean is taken.
            self._values[name].append(torch.as_tensor(value).detach().to(torch.float32, copy=True))

    def take_means(self) -> dict[str, Tensor]:
        """The means of the finite values that were added since the last call."""
        means = {}
        for name, values in self._values.items():
            stack = torch.stack([value.cpu() for value in values])  # a name may get both numbers and GPU tensors
            means[name] = stack.where(stack.isfinite(), math.nan).nanmean(0)
        self._values.clear()
        return means

    def rewind(self, step: int) -> None:
        """Drop the lines that came after `step`, where the run goes on from."""
        if self._folder is None:
            return
        lines = [json.dumps(row) + "\n" for row in read_log(self._folder) if step and row["step"] <= step]
        with may_fail(self._folder / "log.jsonl"):
            write_atomically(self._folder / "log.jsonl", "".join(lines).encode())
        self._open_board(step + 1)

    def write(self, where: Mapping[str, Any], values: Mapping[str, Any], left_s: float | None) -> None:
        """`where` holds the split, step, epoch and seconds."""
        if self._folder is None:
            return
        split, step = where["split"], where["step"]
        path = self._folder / "log.jsonl"
        row = {**where, **values, **where}  # its keys come first, and no value may replace them
        with may_fail(path), path.open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(row)) + "\n")

        self._open_board(step)
        if self._board:
            for name, value in values.items():
                for index, number in np.ndenumerate(value):  # a vector gets a curve for each element
                    self._board.add_scalar("/".join([split, name, *(str(i + 1) for i in index)]), number, step)

        parts = [f"{split} step {step}"]
        if left_s is not None:
            parts.append(f"{tqdm.format_interval(left_s)} left")
        parts += [f"{name} {value:.4g}" for name, value in values.items() if isinstance(value, float | int)]
        if split == "train" and self._bar is not None and not self._bar.disable:
            self._bar.set_description_str("  ".join(parts))
        else:
            say("  ".join(parts))

    def show_progress(self, spent: float) -> None:
        if self._folder is None:
            return
        if self._bar is None:
            self._bar = tqdm(total=1, disable=None, bar_format=BAR_FORMAT, dynamic_ncols=True)  # on a terminal only
        self._bar.update(spent - self._bar.n)

    def close(self) -> None:
        for display in (self._bar, self._board):
            if display is not None:
                display.close()
        self._bar = None
        self._board = None

    def _open_board(self, first_step: int) -> None:
        if self._wants_board and self._board is None and self._folder is not None:
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(self._folder / "tensorboard", purge_step=first_step)
