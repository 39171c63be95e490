"""Checkpoint files: saving them whole, loading them without running their code, and migrating old ones.

A checkpoint is a dict:
  format              an older one is migrated, and a newer one refused
  task, step          such as "cpc"; and the updates done
  config              `model` (the constructor's keywords), `features`, names, and the digest of the data
  flags               the run's, less those that are paths
  model               the state dict, with the statistics of the features
  rows                the names of the rows of speaker, symbol and keyword tensors
  scores, extra       the validation made at this step, if any; and the script's own state, such as thresholds
  optimizer, trainer  for resuming. Without these two, the file still serves the commands and --init.
"""

import contextlib
import math
import os
import shutil
import sqlite3
import textwrap
import uuid
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

FORMAT = 2
KEYS = {"format", "task", "step", "config", "model"}  # what every checkpoint has
WEEK_S = 604_800

Model = TypeVar("Model", bound=nn.Module)


class CheckpointError(ValueError):
    """A checkpoint or run folder cannot be used. The message names it, the cause and the remedy."""


# Writing.


@contextlib.contextmanager
def replacing(path: str | Path) -> Iterator[Path]:
    """Gives a temporary file to write, which then takes the place of `path`. So a file is whole, or as it was."""
    target = Path(os.path.realpath(path))  # a link is written through
    temporary = target.with_name(f".partial-{uuid.uuid4().hex}{Path(path).suffix}")
    if target.exists() and not target.is_file():
        raise OSError(None, "is a folder, a device or a pipe; give the name of a file", str(path))
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        yield temporary
        with temporary.open("ab") as file:
            os.fsync(file)
        if target.exists():
            shutil.copymode(target, temporary)
        temporary.replace(target)
    except OSError as error:
        if error.filename is None or ".partial-" in str(error.filename):  # not one about an input
            raise OSError(error.errno, error.strerror or error, str(path)) from None
        raise
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()


def lock(path: Path, wait: bool = False) -> sqlite3.Connection:
    """Hold `path` until the result is closed or the process dies. SQLite has the standard library's only file lock."""
    try:
        holder = sqlite3.connect(path, timeout=WEEK_S if wait else 0, check_same_thread=False)
        holder.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.Error as error:
        raise CheckpointError(f"{path.parent}: is another run using this folder? ({error}); choose another") from None
    return holder


def save(state: Mapping[str, Any], path: str | Path) -> None:
    """Write a checkpoint, unless it holds something that `load` would refuse."""
    with replacing(path) as temporary:
        try:
            torch.save(_plain(state), temporary)
        except RuntimeError:  # how torch's writer reports a failed write
            raise OSError(None, "could not be written; is the disk full?") from None
        if unsafe := torch.serialization.get_unsafe_globals_in_checkpoint(temporary):
            raise CheckpointError(f"{path}: cannot hold {unsafe}; save numbers, text, arrays, lists and dicts")


def _plain(value: Any) -> Any:
    """NumPy's numbers become Python's, and its arrays tensors, since only those load without running code."""
    if isinstance(value, np.generic):
        return value.item()
    if isinstance(value, np.ndarray):
        return torch.tensor(value.copy())
    kind = type(value)
    if kind in (list, tuple):
        return kind(map(_plain, value))
    if kind is dict:
        return {_plain(key): _plain(item) for key, item in value.items()}
    return value


# Reading.


def read(path: str | Path) -> dict[str, Any]:
    """Any dict that torch saved."""
    if not Path(path).is_file():
        raise CheckpointError(f"{path}: no such file; give a checkpoint such as RUN/best.pt")
    with open(path, "rb") as file, contextlib.suppress(Exception):  # a damaged pickle can raise anything
        if not (zipfile.is_zipfile(file) and zipfile.ZipFile(file).testzip()):  # torch ignores its own checksums
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    raise CheckpointError(f"{path}: damaged, or not a checkpoint of plain tensors; put another in its place")


def load(path: str | Path, task: str | None = None) -> dict[str, Any]:
    """One of our checkpoints, in today's format."""
    return current(read(path), path, task)


def current(state: dict[str, Any], path: str | Path, task: str | None = None) -> dict[str, Any]:
    """Check what was read from `path`, and bring it to today's format."""
    if not state.keys() >= KEYS:
        raise CheckpointError(f"{path}: not one of our checkpoints; give a file such as RUN/best.pt")
    if task and state["task"] != task:
        raise CheckpointError(f"{path}: a {state['task']} checkpoint; this needs a {task} one")
    state = {"flags": {}, "rows": {}, "extra": {}, "scores": {}, **state}  # which a user may have stripped
    with opening(path):
        if state["format"] > FORMAT:
            raise CheckpointError(f"{path}: format {state['format']} is newer than this version's {FORMAT}; upgrade")
        return _from_format_1(state) if state["format"] == 1 else state


def _from_format_1(state: dict[str, Any]) -> dict[str, Any]:
    """Format 1, of versions 0.1 and 0.2, kept no flags, and left out the settings that had their first value."""
    task, extra = state["task"], state["extra"]
    first_values: dict[str, dict[str, Any]] = {
        "tts": {"language": None, "lexicon": {}, "rare_symbols": [], "dotless_i": False},
        "kws": {"frozen_units": 0},
        "dcnet": {"passes": 1, "silence_db": 40.0},
    }
    config = first_values.get(task, {}) | state["config"]
    # A recipe names the preset, and the other flags are in the run's config.json. Before recipes, these two were off.
    flags = config.pop("recipe", {"augment": 0.0, "turns": 0.0})
    as_flags = {
        "architecture": "model", "n_states": "states", "frozen_units": "freeze", "features": "features",
        "language": "language", "keywords": "keywords", "loss": "loss", "input": "input",
    }  # fmt: skip
    flags |= {flag: config[key] for key, flag in as_flags.items() if key in config}
    flags |= {"align": False, "synthetic": False}  # no run had these
    for key in ("word_finder", "frozen_units", "data", "data_now"):  # the same corpus now has another digest
        config.pop(key, None)
    extra.pop("stock", None)  # excerpts of a keyword base's training speech
    features = config.get("features")
    if task in ("tts", "vocoder", "vc"):
        names = {(16000, 1e-3): "16k", (22050, 1e-5): "hifigan", (24000, 1e-3): "ttslearn", (22050, 1e-6): "natspeech"}
        flags["features"] = names[features["rate"], features["floor"]]
    if task == "dcnet":
        flags["rate"] = features["rate"]
        config["model"] = {"denoise": False, "find_solos": False, **config["model"]}
    if flags.get("model") == "diffspeech":  # whose FastSpeech was an attribute
        for part in ("model", "rows"):
            state[part] = {name.removeprefix("auxiliary."): value for name, value in state[part].items()}
        state["model"]["pitch_std"] = torch.zeros(len(config["speakers"]))
        del state["model"]["denoiser_trained"]
    if "n_states" in config:
        extra["base"] = "shipped" if config.pop("from_base", False) else None

    if old := state.get("trainer"):
        rates = old.get("rates", [])
        schedulers = [rate["scheduler"] for rate in rates if "scheduler" in rate]
        # The saved rate is a point on the schedule, and of no use, unless a torch scheduler or the script had set it.
        settings = {} if schedulers or any(rate.get("moved") for rate in rates) else {0: None}
        added = {"more_optimizers": [], "outside": [], "scaler": {}, "schedulers": schedulers, "settings": settings}
        state["trainer"] = {**added, **old, "log_bytes": math.inf}
    return {**state, "format": FORMAT, "config": config, "flags": flags}


# From a checkpoint to a model.


@contextlib.contextmanager
def opening(path: str | Path) -> Iterator[None]:
    """Wraps code that reads a checkpoint's settings, so that a missing or unknown one is a line that names the file."""
    try:
        yield
    except (LookupError, TypeError, ValueError, RuntimeError, ArithmeticError, AttributeError) as error:
        if str(error).startswith(str(path)):  # it is one of ours already
            raise
        cause = textwrap.shorten(f"{type(error).__name__}: {error}", 200)
        raise CheckpointError(f"{path}: cannot be used ({cause}); give it as training wrote it, or upgrade") from None


def build_model(kind: Callable[..., Model], state: Mapping[str, Any], path: str | Path, prefix: str = "") -> Model:
    """The model of checkpoint `state`, on the CPU and in evaluation mode. Its tensors' names start with `prefix`."""
    with opening(path):
        model = kind(**state["config"]["model"])
        own = {name.removeprefix(prefix): tensor for name, tensor in state["model"].items() if name.startswith(prefix)}
        model.load_state_dict(own)
    return model.eval()


def transfer(model: nn.Module, source: Mapping[str, Any], rows: Mapping[str, Sequence[str]] | None = None) -> list[str]:
    """Load the tensors of checkpoint `source` that fit, and list those that stay fresh.

    `rows` names the rows of some tensors (a speaker each, say). Those are matched by name, not position.
    """
    fresh = []
    for name, tensor in model.state_dict().items():  # these share their memory with the model
        old = source["model"].get(name)
        if rows and name in rows and name in source["rows"] and old.shape[1:] == tensor.shape[1:]:
            old_rows = dict(zip(source["rows"][name], old, strict=False))
            for label, row in zip(rows[name], tensor, strict=False):
                if label in old_rows:
                    row.copy_(old_rows[label])
                else:
                    fresh.append(f"{name}[{label!r}]")
        elif old is not None and old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            fresh.append(name)
    if all(name in fresh for name, _ in model.named_parameters()):
        raise CheckpointError("no weight in the checkpoint to start from fits this model; use the same model and sizes")
    return fresh
