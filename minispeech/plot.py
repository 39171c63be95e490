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


def read_log(folder: Path) -> list[dict[str, Any]]:
    """The rows of a run's log, less any line that a kill or a full disk cut short."""
    rows = []
    for line in (folder / "log.jsonl").read_bytes().splitlines():
        with contextlib.suppress(ValueError):
            rows.append(json.loads(line))
    return rows


def _figure(width_inches: float, height_inches: float) -> Any:
    return optional("matplotlib.figure", "plots").Figure((width_inches, height_inches), dpi=80, layout="constrained")


def _as_text(name: str) -> str:
    return name.replace("$", r"\$")  # or matplotlib would read it as TeX


def _save(figure: Any, out: Path) -> None:
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{out}: not the name of a picture; end it in .png, .svg or .pdf")
    with replacing(out) as temporary:
        figure.savefig(temporary)


def plot_runs(runs: str | Path | Sequence[str | Path], out: str | Path) -> None:
    """A panel for each logged number and a colour for each run: training faint, validation with dots."""
    folders = [runs] if isinstance(runs, str | Path) else runs
    logs = {str(run): read_log(Path(run)) for run in folders}
    names: list[str] = []
    for run, rows in logs.items():
        found = [name for row in rows for name, value in row.items() if isinstance(value, float) and name != "seconds"]
        if not found:
            raise InputError(f"{run}: no log.jsonl with entries; give a run folder")
        names = list(dict.fromkeys(names + found))
    if not names:
        raise InputError("no run to plot; give a run folder")

    n_rows = math.ceil(len(names) / COLUMNS)
    figure = _figure(width_inches=12, height_inches=2.4 * n_rows + 0.3)
    for panel, name in enumerate(names, 1):
        axes = figure.add_subplot(n_rows, COLUMNS, panel, title=_as_text(name), xlabel="step")
        for index, rows in enumerate(logs.values()):
            for split, style, alpha in (("train", "-", 0.4), ("valid", ".-", 1.0)):
                kept = [row for row in rows if row["split"] == split and isinstance(row.get(name), int | float)]
                steps = [row["step"] for row in kept]
                values = [row[name] for row in kept]
                axes.plot(steps, values, style, color=f"C{index}", alpha=alpha)
    validation_lines = figure.axes[0].lines[1::2]
    figure.legend(validation_lines, [_as_text(run) for run in logs], loc="outside lower center", ncols=COLUMNS)
    _save(figure, Path(out))


def plot_det(scores: Mapping[str, Any], out: str | Path) -> None:
    """Misses against false alarms, from the result of `spot.evaluate`."""
    figure = _figure(5, 3.6)
    axes = figure.add_subplot(xlabel="false alarms an hour", ylabel="misses, %")
    alarms = [point["false_alarms_per_hour"] for point in scores["det"]]
    misses = [point["miss_percent"] for point in scores["det"]]
    axes.plot(alarms, misses, ".-", label="one threshold for all", ms=9)
    axes.plot([scores["false_alarms_per_hour"]], [scores["miss_percent"]], "*", label="the thresholds in use", ms=9)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_yscale("symlog", linthresh=1)
    axes.set(xlim=(-0.1, None), ylim=(-0.1, 110))
    axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, Path(out))
