"""Training curves and DET curves. These need matplotlib."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from .checkpoint import read_log
from .errors import InputError, optional

__all__ = ["plot_det", "plot_runs"]


def _figure(width_inches: float, height_inches: float) -> Any:
    return optional("matplotlib.figure", "plots").Figure((width_inches, height_inches), dpi=80, layout="constrained")


def _save(figure: Any, out: Path) -> None:
    if out.suffix[1:].lower() not in figure.canvas.get_supported_filetypes():
        raise InputError(f"{out}: not the name of a picture; end it in .png, .svg or .pdf")
    out.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(out)


def plot_runs(runs: str | Path | Sequence[str | Path], out: str | Path) -> None:
    """A panel for each logged number and a colour for each run: training faint, validation with dots."""
    logs = {str(run): read_log(Path(run)) for run in ([runs] if isinstance(runs, str | Path) else runs)}
    for run, rows in logs.items():
        if not rows:
            raise InputError(f"{run}: no log.jsonl with entries; give a run folder")
    numbers = (name for rows in logs.values() for row in rows for name in row if isinstance(row[name], float))
    names = [name for name in dict.fromkeys(numbers) if name != "seconds"]
    n_rows = math.ceil(len(names) / 4)
    figure = _figure(12, 2.4 * n_rows + 0.3)
    for panel, name in enumerate(names, 1):
        axes = figure.add_subplot(n_rows, 4, panel, title=name, xlabel="step")
        for index, rows in enumerate(logs.values()):
            for split, style, alpha in (("train", "-", 0.4), ("valid", ".-", 1.0)):
                kept = [row for row in rows if row["split"] == split and row.get(name) is not None]
                steps, values = [row["step"] for row in kept], [row[name] for row in kept]
                axes.plot(steps, values, style, color=f"C{index}", alpha=alpha)
    labels = [run.replace("$", r"\$") for run in logs]  # a name is text, not TeX
    figure.legend(figure.axes[0].lines[1::2], labels, loc="outside lower center", ncols=4)
    _save(figure, Path(out))


def plot_det(scores: Mapping[str, Any], out: str | Path) -> None:
    """Misses against false alarms, from the result of `spot.evaluate`."""
    figure = _figure(5, 3.6)
    axes = figure.add_subplot(xlabel="false alarms an hour", ylabel="misses, %")
    alarms, misses = ([point[name] for point in scores["det"]] for name in ("false_alarms_per_hour", "miss_percent"))
    axes.plot(alarms, misses, ".-", label="one threshold for all", ms=9)
    axes.plot([scores["false_alarms_per_hour"]], [scores["miss_percent"]], "*", label="the thresholds in use", ms=9)
    axes.set_xscale("symlog", linthresh=1)
    axes.set_yscale("symlog", linthresh=1)
    axes.set(xlim=(-0.1, None), ylim=(-0.1, 110))
    axes.grid(alpha=0.3)
    axes.legend()
    _save(figure, Path(out))
