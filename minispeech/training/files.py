"""Writing files that survive a kill, a full disk and a second process."""

import contextlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from tqdm import tqdm


def say(message: str) -> None:
    """Print a line to standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)


def write_atomically(path: Path, data: bytes | memoryview) -> None:
    """`path` holds its old bytes or all of the new ones, whenever the process dies. For one writer in a folder."""
    partial = path.with_name(".partial")
    try:
        with partial.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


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
                file.close()
                raise BlockingIOError
    import fcntl

    try:
        # Forked processes, such as a DataLoader's, share this lock; see `unlock`.
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        file.close()
        raise
    except OSError as error:  # some network file systems have no locks
        say(f"warning: {path}: cannot be locked ({error.strerror}); start only one run on this folder")
    return file


def unlock(file: IO[bytes]) -> None:
    """Release a `lock`, even while a forked process still has its file open."""
    if sys.platform != "win32" and not file.closed:
        import fcntl

        with contextlib.suppress(OSError):
            fcntl.flock(file, fcntl.LOCK_UN)
    file.close()


@contextlib.contextmanager
def may_fail(what: object) -> Iterator[None]:
    """A full disk must not end a run."""
    try:
        yield
    except OSError as error:
        say(f"warning: could not write {what} ({error.strerror or error}); training goes on")
