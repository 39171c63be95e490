"""Nothing of the user's is overwritten: a command replaces only files that minispeech wrote and nobody has changed.

What was written is recorded in the cache, so that an output folder holds results and nothing else.
"""

import argparse
import contextlib
import hashlib
import json
import os
from collections.abc import Iterable
from pathlib import Path

from ..data.cache import default_folder
from ..errors import InputError, warn

CHECKPOINT_ENDINGS = (".pt", ".pth", ".ckpt")
UNFINISHED = "unfinished"  # stands for the digest while a file is written, so that a killed command can run again


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**20):
            digest.update(block)
    return digest.hexdigest()


def _identity(path: Path) -> tuple[int, int]:
    """The same for every name that a file has: through links, or in another case."""
    status = path.stat()
    return status.st_dev, status.st_ino


class _Record:
    """The files that minispeech wrote in one folder, as lines of [name, command, digest]. The last line counts."""

    def __init__(self, folder: Path) -> None:
        self.path = default_folder() / "outputs" / f"{hashlib.sha256(os.fsencode(folder)).hexdigest()[:24]}.jsonl"
        self.entries: dict[str, tuple[str, str]] = {}
        with contextlib.suppress(OSError), self.path.open("rb") as lines:
            for line in lines:
                with contextlib.suppress(ValueError, TypeError):  # a full disk may have cut a line short
                    name, command, digest = json.loads(line)
                    self.entries[name] = (command, digest)

    def add(self, name: str, command: str, digest: str) -> None:
        self.entries[name] = (command, digest)
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self.path.open("a") as file:
            file.write(json.dumps([name, command, digest]) + "\n")


class Outputs:
    """The files that one command writes. Each path goes through `claim` first:

        with Outputs(args, inputs=[args.text_file]) as outputs:
            audio.write(outputs.claim(args.out / "0001.wav"), wave, rate)

    `args` gives the command's name, its checkpoint and `--overwrite`.
    """

    def __init__(self, args: argparse.Namespace, inputs: Iterable[Path | None] = ()) -> None:
        self._command: str = args.command
        self._overwrite: bool = getattr(args, "overwrite", False)
        self._inputs: set[tuple[int, int]] = set()
        self._claimed: set[Path] = set()
        self._unfinished: list[Path] = []
        self._users_own: dict[Path, str] = {}  # the digests of the files that --overwrite is to replace
        self._records: dict[Path, _Record] = {}
        self._can_record = True
        self.protect([getattr(args, "checkpoint", None), *inputs])

    def __enter__(self) -> "Outputs":
        return self

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self.finish(failed=kind is not None)

    def protect(self, inputs: Iterable[Path | None]) -> None:
        """Never let these files be replaced or removed, whoever wrote them."""
        self._inputs.update(_identity(path) for path in inputs if path and os.path.isfile(path))

    def claim(self, path: Path) -> Path:
        """Give `path` back, with its folder made, or raise InputError if it may not be written."""
        target = Path(os.path.realpath(path))
        if target in self._claimed:  # such as a.context.npy, from both a.wav and a.context.wav
            raise InputError(f"{path}: another input has written it; rename one of the two")
        if target.is_dir():
            raise InputError(f"{path}: is a folder; choose another name")
        if target.is_file():
            self._check_replaceable(path)
        path.parent.mkdir(parents=True, exist_ok=True)
        self._claimed.add(target)
        self._unfinished.append(target)
        if target.is_file() and not self._writer(target):
            self._users_own[target] = _digest(target)
        else:
            self._note(target, UNFINISHED)
        return path

    def finish(self, failed: bool = False) -> None:
        """Record the claimed files as they now are. Leaving the `with` block does this."""
        for target in self._unfinished:
            digest = _digest(target) if target.is_file() else ""
            if not (failed and digest == self._users_own.get(target)):  # that one is still the user's
                self._note(target, digest)
        self._unfinished.clear()

    def is_earlier_output(self, path: Path) -> bool:
        """Whether this same command wrote the file, and nobody has changed it since."""
        return self._writer(path) == self._command

    def remove_earlier(self, paths: Iterable[Path]) -> int:
        """Delete those of `paths` that an earlier call of this command wrote and this one has not. Gives how many."""
        unclaimed = [path for path in paths if Path(os.path.realpath(path)) not in self._claimed]
        stale = [path for path in unclaimed if self.is_earlier_output(path) and _identity(path) not in self._inputs]
        for path in stale:
            path.unlink()
        return len(stale)

    def _check_replaceable(self, path: Path) -> None:
        if _identity(path) in self._inputs:
            raise InputError(f"{path}: is an input, and would be overwritten; choose another --out")
        if path.suffix.lower() in CHECKPOINT_ENDINGS:
            raise InputError(f"{path}: is a checkpoint, and would be overwritten; choose another name")
        if path.stat().st_size and not self._overwrite and not self._writer(path):
            raise InputError(
                f"{path}: exists, and is not a file that minispeech remembers writing; "
                "choose another place, move it, or add --overwrite"
            )

    def _record(self, folder: Path) -> _Record:
        if folder not in self._records:
            self._records[folder] = _Record(folder)
        return self._records[folder]

    def _writer(self, path: Path) -> str | None:
        """The command that wrote this file, if it is still as written."""
        target = Path(os.path.realpath(path))
        command, digest = self._record(target.parent).entries.get(target.name, (None, ""))
        if command and target.is_file() and digest in (UNFINISHED, _digest(target)):
            return command
        return None

    def _note(self, target: Path, digest: str) -> None:
        if not self._can_record:
            return
        try:
            self._record(target.parent).add(target.name, self._command, digest)
        except OSError as error:
            self._can_record = False
            warn(
                f"{default_folder()}: cannot record what is written ({error.strerror}), so a second call will need "
                "--overwrite; set MINISPEECH_CACHE to a folder that can be written"
            )
