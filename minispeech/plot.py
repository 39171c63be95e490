"""Training curves and DET curves. These need matplotlib."""

import contextlib
import json
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .checkpoint import replacing
from .errors import InputError, optional

COLUMNS = 4  # of panels


def read_log(folder: str | Path) -> list[dict[str, Any]]:
    """The rows of a run's log, less any line that a kill or a full disk cut short."""
    rows = []
    for line in Path(folder, "log.jsonl").read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def _figure(width_inches: float, height_inches: float) -> Any:
    return optional("matplotlib.figure", "plots").Figure((width_inches, height_inches), dpi=80, layout="constrained")


def _save(figure: Any, out: str | Path) -> None:
    if Path(out).suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{out}: not the name of a picture; end it in .png, .svg or .pdf")
    with replacing(out) as temporary:
        figure.savefig(temporary)


def plot_runs(runs: Sequence[Path], out: str | Path) -> None:
    """A panel for each logged number and a colour for each run: training faint, validation with dots."""
    logs = [read_log(run) for run in runs]
    numbers = (name for rows in logs for row in rows for name, value in row.items() if isinstance(value, float))
    names = [name for name in dict.fromkeys(numbers) if name != "seconds"]
    if not names:
        raise InputError("no log.jsonl has entries yet; give the folder of a run that has begun to train")

    n_rows = math.ceil(len(names) / COLUMNS)
    figure = _figure(width_inches=12, height_inches=2.5 * n_rows)
    for panel, name in enumerate(names, 1):
        axes = figure.add_subplot(n_rows, COLUMNS, panel, title=name, xlabel="step")
        for index, rows in enumerate(logs):
            for split, style, alpha in (("train", "-", 0.4), ("valid", ".-", 1.0)):
                points = {row["step"]: row[name] for row in rows if row["split"] == split and name in row}
                axes.plot(points.keys(), points.values(), style, color=f"C{index}", alpha=alpha)
    validation_lines = axes.lines[1::2]
    labels = [str(run).replace("$", r"\$") for run in runs]  # or matplotlib would read a name as TeX
    figure.legend(validation_lines, labels, loc="outside lower center", ncols=COLUMNS)
    _save(figure, out)


def plot_det(scores: Mapping[str, Any], out: str | Path) -> None:
    """Misses against false alarms, from the result of `spot.evaluate`."""
    figure = _figure(5, 3.6)
    axes = figure.add_subplot(xlabel="false alarms an hour", ylabel="misses, %", xscale="symlog", yscale="symlog")
    for points, style, label in ((scores["det"], ".-", "one threshold for all"), ([scores], "*", "thresholds in use")):
        alarms = [point["false_alarms_per_hour"] for point in points]
        misses = [point["miss_percent"] for point in points]
        axes.plot(alarms, misses, style, label=label, ms=9)
    axes.set(xlim=(-0.1, None), ylim=(-0.1, 110))
    axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, out)
