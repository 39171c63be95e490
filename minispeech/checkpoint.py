"""Checkpoint files: reading and writing them safely, and putting their weights in a model. Knows nothing of speech."""

import collections
import contextlib
import copy
import io
import threading
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .training.wrappers import unwrapped

__all__ = ["FORMAT", "CheckpointError", "build_model", "load", "transfer"]

FORMAT = 1
KEYS = dict(format=int, task=str, step=int, config=dict, model=dict)  # what every checkpoint has
MAX_WEIGHTS = 500_000_000  # in a model that is built from a file's or a flag's sizes
MAX_TENSORS = 5000
MAX_CAUSE = 200  # characters of another library's message

Model = TypeVar("Model", bound=nn.Module)


class CheckpointError(ValueError):
    """A checkpoint or run folder cannot be used. The message names it, the cause and the remedy."""


class DamagedError(CheckpointError):
    """The file cannot be read at all, so an older one may stand in for it."""


# Reading.


def load(path: str | Path, task: str | None = None) -> dict[str, Any]:
    """Read one of our checkpoints, refusing a damaged file, a newer format or another task's."""
    return check(read(path), path, task)


def read(path: str | Path) -> dict[str, Any]:
    """Read any dict saved by torch, running none of its code."""
    if not Path(path).is_file():
        cause = "a folder" if Path(path).is_dir() else "no such file"
        raise CheckpointError(f"{path}: {cause}; give a checkpoint such as RUN/best.pt")
    try:
        if zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                if archive.testzip():  # torch never looks at the checksums it writes
                    raise ValueError
        return dict(_load_plain(path))
    except PermissionError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise DamagedError(f"{path}: damaged, or not a checkpoint of plain tensors; give another") from None


def check(state: dict[str, Any], path: str | Path, task: str | None = None) -> dict[str, Any]:
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise CheckpointError(f"{path}: format {state['format']} is newer than this version's {FORMAT}; upgrade")
    has_keys = all(isinstance(state.get(key), kind) for key, kind in KEYS.items())
    if not has_keys or not all(isinstance(state.get(key, {}), dict) for key in ("rows", "scores", "extra")):
        raise CheckpointError(f"{path}: not one of our checkpoints; give a file such as RUN/best.pt")
    if task is not None and state["task"] != task:
        raise CheckpointError(f"{path}: a {state['task']} checkpoint; this needs a {task} one")
    return state


def is_ours(path: Path) -> bool:
    try:
        return KEYS.keys() <= read(path).keys()
    except CheckpointError:
        return False


def _load_plain(file: str | Path | io.BytesIO) -> Any:
    with torch.serialization.safe_globals([collections.Counter]), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return torch.load(file, map_location="cpu", weights_only=True)


# Writing.


def to_bytes(state: Mapping[str, Any]) -> memoryview:
    """The file for `state`. It holds nothing that `read` would refuse."""
    data = io.BytesIO()
    torch.save({key: plain(value, key) for key, value in state.items()}, data)
    return data.getbuffer()


def plain(value: Any, name: str) -> Any:
    """`value` in types that load without running code: NumPy's numbers become Python's, and its arrays tensors."""
    if value is None or type(value) in (bool, int, float, str, Tensor):
        return value
    if isinstance(value, np.generic | np.ndarray):
        is_numbers = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
        return torch.from_numpy(value.copy()) if is_numbers else plain(value.tolist(), name)
    if type(value) in (list, tuple, set):
        return type(value)(plain(item, f"{name}[{index}]") for index, item in enumerate(value))
    if type(value) in (dict, collections.OrderedDict, collections.Counter):
        converted = copy.copy(value)  # a state dict carries its modules' versions as an attribute
        converted.clear()
        for key, item in value.items():
            converted[plain(key, name)] = plain(item, f"{name}[{key!r}]")
        return converted
    try:
        data = io.BytesIO()
        torch.save(value, data)
        _load_plain(io.BytesIO(data.getvalue()))
    except Exception:  # pickling can raise anything
        raise CheckpointError(
            f"cannot save {name}: a {type(value).__name__} could not be read back; "
            "use numbers, text, tensors, arrays, and plain lists and dicts of them"
        ) from None
    return value


# From a checkpoint to a model.


def one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:MAX_CAUSE]


@contextlib.contextmanager
def opening(path: str | Path) -> Iterator[None]:
    """Wraps code that reads a checkpoint's settings, so that a missing or unknown one is a line that names the file."""
    remedy = "give the checkpoint as training wrote it, or upgrade minispeech"
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path}: {error} is missing or unknown; {remedy}") from None
    except (TypeError, ValueError, RuntimeError, ArithmeticError, AttributeError, IndexError, AssertionError) as error:
        if str(error).startswith(f"{path}: "):  # it is one of ours already
            raise
        raise CheckpointError(f"{path}: has a setting that cannot be used ({one_line(error)}); {remedy}") from None


@contextlib.contextmanager
def bounded_size() -> Iterator[None]:
    """Wraps a model's constructor, and stops it before absurd sizes fill the memory.

    A layer registers each tensor while it is still empty, and so before it takes any memory.
    """
    sizes: list[int] = []
    thread = threading.get_ident()

    def count(module: nn.Module, name: str, tensor: Tensor | None) -> None:
        if tensor is None or threading.get_ident() != thread:  # torch's hooks are global
            return
        sizes.append(tensor.numel())
        if len(sizes) > MAX_TENSORS or sum(sizes) > MAX_WEIGHTS:
            raise ValueError(f"it would have more than {MAX_WEIGHTS:,} weights or {MAX_TENSORS:,} tensors")

    hooks = torch.nn.modules.module
    with (
        hooks.register_module_parameter_registration_hook(count),
        hooks.register_module_buffer_registration_hook(count),
    ):
        yield


def build_model(kind: Callable[..., Model], state: Mapping[str, Any], path: str | Path, prefix: str = "") -> Model:
    """The model of checkpoint `state`, on the CPU and in evaluation mode. Its tensors' names start with `prefix`."""
    with opening(path), bounded_size():
        model = kind(**state["config"]["model"])
        names = [name for name in state["model"] if name.startswith(prefix)]
    load_weights(model, {name.removeprefix(prefix): state["model"][name] for name in names}, path)
    return model.eval()


def load_weights(model: nn.Module, tensors: Mapping[str, Any], path: str | Path) -> None:
    """`load_state_dict`, with one line for tensors that are missing, unknown or of another shape."""
    try:
        if tensors.keys() == model.state_dict().keys():  # version 0.1.0 saved the keys of wrappers
            model.load_state_dict(tensors)
        else:
            with unwrapped(model) as bare:
                bare.load_state_dict(tensors)
    except RuntimeError as error:
        _, _, causes = str(error).partition("\n")
        cause = causes.partition("\n")[0].strip(" .\t")[:MAX_CAUSE]
        raise CheckpointError(f"{path}: does not fit its model ({cause}); give a whole checkpoint") from None


def transfer(model: nn.Module, source: Mapping[str, Any], rows: Mapping[str, Sequence[str]] | None = None) -> list[str]:
    """Load the tensors of checkpoint `source` that fit, and list those that stay fresh.

    `rows` names the rows of some tensors (a speaker each, say). Those are matched by name, not position.
    """
    if model.state_dict().keys() <= source["model"].keys():  # version 0.1.0 saved the keys of wrappers
        return _transfer(model, source, rows or {})
    with unwrapped(model) as bare:
        return _transfer(bare, source, rows or {})


def _transfer(model: nn.Module, source: Mapping[str, Any], rows: Mapping[str, Sequence[str]]) -> list[str]:
    state = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    fresh = []
    for name, tensor in state.items():
        old = source["model"].get(name)
        names = rows.get(name)
        old_names = source.get("rows", {}).get(name)
        if not isinstance(old, Tensor):
            fresh.append(name)
        elif names and old_names and old.shape[1:] == tensor.shape[1:]:
            old_rows = dict(zip(old_names, old, strict=False))
            for index, row in enumerate(names):
                if row in old_rows:
                    tensor[index] = old_rows[row]
                else:
                    fresh.append(f"{name}[{row!r}]")
        elif old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            fresh.append(name)
    if all(name in fresh for name, _ in model.named_parameters()):
        raise CheckpointError("no weight in the checkpoint to start from fits this model; use the same model and sizes")
    model.load_state_dict(state)
    return fresh
