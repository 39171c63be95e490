"""Checkpoint files, and the run folder that holds them. Knows nothing of speech; needs only torch and tqdm."""

import collections
import contextlib
import io
import json
import math
import os
import sys
import warnings
import zipfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any, TypeVar

import torch
from torch import Tensor, nn
from tqdm import tqdm

__all__ = ["FORMAT", "CheckpointError", "load", "transfer"]

FORMAT = 1
Model = TypeVar("Model", bound=nn.Module)


class CheckpointError(ValueError):
    """A checkpoint or run folder cannot be used. The message names it, the cause and the remedy."""


class DamagedError(CheckpointError):
    """The file cannot be read at all, so an older one may stand in for it."""


def say(message: str) -> None:
    tqdm.write(message, file=sys.stderr)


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
        with torch.serialization.safe_globals([collections.Counter]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return dict(torch.load(path, map_location="cpu", weights_only=True))
    except PermissionError:
        raise
    except Exception:  # a damaged pickle can raise anything
        raise DamagedError(f"{path}: damaged, or not a checkpoint of plain tensors; give another") from None


def check(state: dict[str, Any], path: str | Path, task: str | None = None) -> dict[str, Any]:
    if isinstance(state.get("format"), int) and state["format"] > FORMAT:
        raise CheckpointError(f"{path}: format {state['format']} is newer than this version's {FORMAT}; upgrade")
    if not {"format", "task", "step", "config", "model"} <= state.keys():
        raise CheckpointError(f"{path}: not one of our checkpoints; give a file such as RUN/best.pt")
    if task is not None and state["task"] != task:
        raise CheckpointError(f"{path}: a {state['task']} checkpoint; this needs a {task} one")
    return state


def load(path: str | Path, task: str | None = None) -> dict[str, Any]:
    """Read one of our checkpoints, refusing a damaged file, a newer format or another task's."""
    return check(read(path), path, task)


@contextlib.contextmanager
def opening(path: str | Path) -> Iterator[None]:
    """Wraps code that reads a checkpoint's config, so that a missing or unknown setting is one line with its file."""
    remedy = "give the checkpoint as training wrote it, or upgrade minispeech"
    try:
        yield
    except KeyError as error:
        raise CheckpointError(f"{path}: {error} is missing or unknown; {remedy}") from None
    except (TypeError, ValueError, RuntimeError, ArithmeticError, AttributeError, IndexError, AssertionError) as error:
        if str(path) in str(error):  # it is one of ours already
            raise
        cause = " ".join(str(error).split())[:200]
        raise CheckpointError(f"{path}: has a setting that cannot be used ({cause}); {remedy}") from None


def build_model(kind: Callable[..., Model], state: Mapping[str, Any], path: str | Path, prefix: str = "") -> Model:
    """The model of checkpoint `state`, on the CPU and in evaluation mode. Its tensors' names start with `prefix`."""
    with opening(path):
        model = kind(**state["config"]["model"])
        tensors = {
            name.removeprefix(prefix): value for name, value in state["model"].items() if name.startswith(prefix)
        }
    load_weights(model, tensors, path)
    return model.eval()


def load_weights(model: nn.Module, tensors: Mapping[str, Any], path: str | Path) -> None:
    """`load_state_dict`, with one line for tensors that are missing, unknown or of another shape."""
    try:
        model.load_state_dict(tensors)
    except RuntimeError as error:
        cause = " ".join(str(error).split("\n")[1:2]).strip(" .\t")[:200]
        raise CheckpointError(f"{path}: does not fit its model ({cause}); give a whole checkpoint") from None


def numbered(folder: Path) -> dict[int, Path]:
    """The folder's `step-N.pt` by step, oldest first."""
    found = {int(path.stem[5:]): path for path in folder.glob("step-*.pt") if path.stem[5:].isdecimal()}
    return dict(sorted(found.items()))


def newest(folder: Path, quiet: bool = False) -> dict[str, Any] | None:
    """The newest checkpoint that can be read, or None in a new folder."""
    paths = [folder / "last.pt", *reversed(numbered(folder).values()), folder / "best.pt"]
    paths = [path for path in paths if path.exists()]
    for path in paths:
        try:
            return load(path)
        except DamagedError:
            if not quiet:
                say(f"warning: {path} is damaged; trying the checkpoint before it")
    if paths:
        raise CheckpointError(f"{folder}: every checkpoint is damaged; restore one or choose another folder")
    return None


def check_resumable(state: Mapping[str, Any], where: str | Path, task: str) -> None:
    if not {"optimizer", "trainer"} <= state.keys():
        raise CheckpointError(f"{where}: holds weights but no training state; start from it with --init")
    if state["task"] != task:
        raise CheckpointError(f"{where}: holds a {state['task']} run; train in another folder")


def cannot_resume(where: str | Path, changes: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"{where}: cannot resume, because {'; '.join(changes[:6])}. "
        "Undo the change, or train in another folder (--init starts from these weights)"
    )


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """`path` holds its old bytes or all of the new ones, whenever the process dies."""
    partial = path.with_name(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def transfer(model: nn.Module, source: Mapping[str, Any], rows: Mapping[str, Sequence[str]] | None = None) -> list[str]:
    """Load the tensors of checkpoint `source` that fit, and list those that stay fresh.

    `rows` names the rows of some tensors (a speaker each, say). Those are matched by name, not position.
    """
    state, fresh = {name: tensor.clone() for name, tensor in model.state_dict().items()}, []
    for name, tensor in state.items():
        old: Tensor | None = source["model"].get(name)
        names, old_names = (rows or {}).get(name), source.get("rows", {}).get(name)
        if old is not None and names and old_names and old.shape[1:] == tensor.shape[1:]:
            for index, row in enumerate(names):
                if row in old_names:
                    tensor[index] = old[old_names.index(row)]
                else:
                    fresh.append(f"{name}[{row!r}]")
        elif old is not None and old.shape == tensor.shape:
            tensor.copy_(old)
        else:
            fresh.append(name)
    if all(name in fresh for name, _ in model.named_parameters()):
        raise CheckpointError("no weight in the checkpoint to start from fits this model; use the same model and sizes")
    model.load_state_dict(state)
    return fresh


def differences(old: Any, new: Any, name: str = "") -> list[str]:
    """What differs between two configs. A setting that the old one lacks is newer than it, and so no change.

    That does not hold under "data", where a new entry that is not empty is new audio.
    """
    if not (isinstance(old, dict) and isinstance(new, dict)):
        return [] if old == new else [f"{name} was {old!r}, is now {new!r}"]
    keys = list(old)
    if name == "data":
        keys += [key for key in new if key not in old and new[key]]
    prefix = f"{name}." if name else ""
    return [line for key in keys for line in differences(old.get(key), new.get(key), f"{prefix}{key}")]


def lock(path: Path, wait: bool = False) -> IO[bytes]:
    """Hold `path` until the returned file closes or the process dies. Raises BlockingIOError if it is taken."""
    file = path.open("ab")
    if sys.platform == "win32":
        import msvcrt

        while True:
            with contextlib.suppress(OSError):  # LK_LOCK gives up after ten seconds
                msvcrt.locking(file.fileno(), msvcrt.LK_LOCK if wait else msvcrt.LK_NBLCK, 1)
                return file
            if not wait:
                raise BlockingIOError
    import fcntl

    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        file.close()
        raise
    except OSError as error:  # some network file systems have no locks
        say(f"warning: {path}: cannot be locked ({error.strerror}); start only one run on this folder")
    return file


@contextlib.contextmanager
def may_fail(what: object) -> Iterator[None]:
    """A full disk must not end a run."""
    try:
        yield
    except OSError as error:
        say(f"warning: could not write {what} ({error.strerror or error}); training goes on")


class RunFolder:
    """`last.pt`, `best.pt`, the newest `step-N.pt`, `config.json`, `log.jsonl` and `samples/`."""

    def __init__(self, path: Path, keep: int) -> None:
        self.path, self.keep = path, keep
        self.protected: Path | None = None  # the checkpoint that the command line names is never pruned
        (path / "samples").mkdir(parents=True, exist_ok=True)
        try:
            self.lock = lock(path / ".lock")
        except BlockingIOError:
            raise CheckpointError(f"{path}: another run is using this folder; stop it or choose another") from None

    def best_scores(self) -> dict[str, Any]:
        try:
            return dict(load(self.path / "best.pt").get("scores", {}))
        except CheckpointError:
            return {}

    def rewind(self, step: int) -> None:
        """Make the folder tell one story, up to `step`. Later checkpoints move to `superseded/`."""
        for path in (path for number, path in numbered(self.path).items() if number > step):
            (self.path / "superseded").mkdir(exist_ok=True)
            path.replace(self.path / "superseded" / path.name)
        rows = [json.dumps(row) + "\n" for row in read_log(self.path) if step and row["step"] <= step]
        with may_fail(self.path / "log.jsonl"):
            write_atomically(self.path / "log.jsonl", "".join(rows).encode())

    def save(self, state: dict[str, Any], best: bool) -> None:
        data = io.BytesIO()
        torch.save(state, data)
        # `best.pt` goes first: a run killed in between repeats this validation and writes the same file.
        for name in ["best.pt"] * best + ["last.pt"] + [f"step-{state['step']:08d}.pt"] * (self.keep > 0):
            write_atomically(self.path / name, data.getbuffer())
        for path in list(reversed(numbered(self.path).values()))[self.keep :]:
            if path.resolve() != self.protected:
                path.unlink()

    def log(self, row: dict[str, Any]) -> None:
        with may_fail(self.path / "log.jsonl"), (self.path / "log.jsonl").open("a", encoding="utf-8") as file:
            file.write(json.dumps(finite(row)) + "\n")


def finite(value: Any) -> Any:
    """JSON has no NaN or infinity, so they become null."""
    if isinstance(value, dict):
        return {key: finite(item) for key, item in value.items()}
    if isinstance(value, list):
        return [finite(item) for item in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_log(folder: Path) -> list[dict[str, Any]]:
    rows = []
    if (folder / "log.jsonl").exists():
        for line in (folder / "log.jsonl").read_bytes().splitlines():
            with contextlib.suppress(ValueError):  # a line cut short by a kill or a full disk
                rows.append(json.loads(line))
    return rows
