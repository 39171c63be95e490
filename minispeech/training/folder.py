"""The run folder: `last.pt`, `best.pt`, the newest `step-N.pt`, `config.json`, `log.jsonl` and `samples/`."""

import contextlib
import json
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from .. import checkpoint
from ..checkpoint import CheckpointError, DamagedError
from .files import lock, may_fail, say, unlock, write_atomically
from .logs import read_log

MAX_CHANGES = 6  # that a refusal lists
_holders: "weakref.WeakValueDictionary[Path, RunFolder]" = weakref.WeakValueDictionary()  # in this process


class RunFolder:
    """Held by one Trainer at a time. In a notebook a new one takes it over, unless the old one is in its loop."""

    def __init__(self, path: Path, keep: int, protected: str | Path | None) -> None:
        self.path = path
        self.in_loop = False
        self._keep = keep
        self._protected = Path(protected).resolve() if protected else None  # --resume's file is never pruned
        self._lock: IO[bytes] | None = None
        self._taken_over = False
        refuse_foreign_files(path)
        (path / "samples").mkdir(parents=True, exist_ok=True)
        earlier = _holders.get(path.resolve())
        if earlier is not None and not earlier.in_loop:
            earlier.release()
            earlier._taken_over = True
        self.hold()
        _holders[path.resolve()] = self

    def hold(self) -> None:
        self._refuse_if_taken_over()
        try:
            self._lock = self._lock or lock(self.path / ".lock")
        except BlockingIOError:
            raise CheckpointError(f"{self.path}: another run is using this folder; stop it or choose another") from None

    def release(self) -> None:
        if self._lock is not None:
            unlock(self._lock)
        self._lock = None
        self.in_loop = False

    def best_scores(self) -> dict[str, Any]:
        if not (self.path / "best.pt").exists():
            return {}
        try:
            return dict(checkpoint.load(self.path / "best.pt").get("scores", {}))
        except DamagedError:
            return {}

    def write_config(self, record: Mapping[str, Any]) -> None:
        text = json.dumps(record, indent=1, ensure_ascii=False, default=str)
        with may_fail(self.path / "config.json"):
            write_atomically(self.path / "config.json", text.encode(errors="backslashreplace"))

    def rewind(self, step: int) -> None:
        """Checkpoints later than `step`, where the run goes on from, move to `superseded/`."""
        for number, path in numbered(self.path).items():
            if number > step:
                (self.path / "superseded").mkdir(exist_ok=True)
                path.replace(self.path / "superseded" / path.name)

    def save_best(self, data: memoryview) -> None:
        self._refuse_if_taken_over()
        write_atomically(self.path / "best.pt", data)

    def save_last(self, data: memoryview, step: int) -> None:
        """Write `last.pt` and `step-N.pt`, and delete the numbered ones that are then too old to keep."""
        self._refuse_if_taken_over()
        write_atomically(self.path / "last.pt", data)
        if self._keep:
            write_atomically(self.path / f"step-{step:08d}.pt", data)
        newest_first = list(reversed(numbered(self.path).values()))
        for path in newest_first[self._keep :]:
            if path.resolve() != self._protected:
                path.unlink()

    def _refuse_if_taken_over(self) -> None:
        if self._taken_over:
            raise CheckpointError(f"{self.path}: a newer Trainer has taken over this folder; use that one")


def read_config(folder: Path) -> dict[str, Any] | None:
    """The folder's config.json, if a Trainer wrote it."""
    try:
        record = json.loads((folder / "config.json").read_bytes())
    except (OSError, ValueError, RecursionError):
        return None
    return record if isinstance(record, dict) and {"task", "config", "rows"} <= record.keys() else None


def refuse_foreign_files(folder: Path) -> None:
    """A run replaces files by name, so any that have its names must be a run's."""
    if read_config(folder) is not None:
        return
    log = folder / "log.jsonl"
    rows = read_log(folder)
    has_our_log = bool(rows) and all({"epoch", "seconds"} <= row.keys() for row in rows)
    foreign = []
    if (folder / "config.json").exists():
        foreign.append("config.json")
    if not has_our_log:
        if log.exists() and log.stat().st_size:
            foreign.append("log.jsonl")
        if any((folder / "samples").glob("*")):
            foreign.append("samples")
        foreign += [path.name for path in checkpoints(folder) if not checkpoint.is_ours(path)]
    if foreign:
        raise CheckpointError(
            f"{folder}: a run would overwrite {', '.join(foreign)}, which no run has written or which is damaged; "
            "choose another folder, or move that away"
        )


def numbered(folder: Path) -> dict[int, Path]:
    """The folder's `step-N.pt` by step, oldest first."""
    digits = {path: path.stem.removeprefix("step-") for path in folder.glob("step-*.pt")}
    return dict(sorted((int(number), path) for path, number in digits.items() if number.isdecimal()))


def checkpoints(folder: Path) -> list[Path]:
    """Newest first."""
    paths = [folder / "last.pt", *reversed(numbered(folder).values()), folder / "best.pt"]
    return [path for path in paths if path.exists()]


def newest(folder: Path, quiet: bool = False) -> dict[str, Any] | None:
    """The newest checkpoint that can be read, or None in a new folder."""
    paths = checkpoints(folder)
    for path in paths:
        try:
            return checkpoint.load(path)
        except DamagedError:
            if not quiet:
                say(f"warning: {path} is damaged; trying the checkpoint before it")
    if paths:
        raise CheckpointError(f"{folder}: every checkpoint is damaged; restore one or choose another folder")
    return None


def find_to_resume(
    folder: Path, resume: str | Path | None, task: str, config: Mapping[str, Any]
) -> dict[str, Any] | None:
    """The checkpoint `resume`, or else the folder's newest. `config` also names the "optimizer"."""
    if not resume:
        state = newest(folder)
        return state and _accept(state, folder, task, config)
    state = _accept(checkpoint.load(resume), resume, task, config)
    with contextlib.suppress(DamagedError):  # another run's folder must not be written over
        for path in checkpoints(folder)[:1]:
            _accept(checkpoint.load(path), folder, task, config)
    return state


def find_to_score(
    folder: Path, resume: str | Path | None, task: str, config: Mapping[str, Any], has_init: bool
) -> dict[str, Any] | None:
    """The checkpoint `resume`, or else `last.pt`, or else None for the starting weights. Other data may be scored."""
    if has_init and not resume and not (folder / "last.pt").exists():
        return None
    state = checkpoint.load(resume or folder / "last.pt")
    return _accept(state, resume or folder, task, config, ignored=("data", "optimizer"))


def _accept(
    state: dict[str, Any], where: str | Path, task: str, config: Mapping[str, Any], ignored: Sequence[str] = ()
) -> dict[str, Any]:
    check_resumable(state, where, task)
    old = dict(state["config"], optimizer=state["trainer"].get("optimizer"))
    changes = differences({key: value for key, value in old.items() if key not in ignored}, config)
    if changes:
        raise cannot_resume(where, changes)
    return state


def check_resumable(state: Mapping[str, Any], where: str | Path, task: str) -> None:
    if not all(isinstance(state.get(key), dict) for key in ("optimizer", "trainer")):
        raise CheckpointError(f"{where}: holds weights but no training state; use --init, with another folder as --out")
    if state["task"] != task:
        raise CheckpointError(f"{where}: holds a {state['task']} run; train in another folder")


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


def cannot_resume(where: str | Path, changes: Sequence[str]) -> CheckpointError:
    return CheckpointError(
        f"{where}: cannot resume, because {'; '.join(changes[:MAX_CHANGES])}. "
        "Undo the change, or train in another folder (--init starts from these weights)"
    )
