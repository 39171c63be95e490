"""The cache's files: one of float16 rows, and an index that vouches for it."""

import contextlib
import json
import os
import time
import uuid
import zlib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..audio import replacing
from ..checkpoint import lock
from ..errors import InputError

SAMPLED_BLOCKS = 256  # a file of up to 64 MB is checked whole, and a larger one at so many places
BLOCK_BYTES = 2**18
ABANDONED_AFTER_S = 600


class Stored(NamedTuple):
    rows: int
    width: int
    checksum: int  # of the recording


Entry = Stored | str  # an utterance's array, or why it has none
Result = tuple[np.ndarray, int] | str  # a float16 array (rows, width) with its recording's checksum, or why not


def load_or_build(data: Path, results: Callable[[], Iterable[Result]]) -> list[Entry]:
    """The entries of the file `data`, which is written from `results()` unless it is there and sound."""
    entries = _load(data)
    if entries is not None:  # a complete cache needs no lock, and so may be read-only
        return entries
    try:
        data.parent.mkdir(parents=True, exist_ok=True)
        with contextlib.closing(lock(data.with_suffix(".lock"), wait=True)):  # of several ranks, one builds and the rest wait
            return _load(data) or _build(data, results())
    except OSError as error:
        remedy = "free some space, or choose another folder with --cache"
        raise InputError(f"{data.parent}: cannot write the cache ({error.strerror}); {remedy}") from None


def _seal(data: Path, entries: object) -> int:
    """A checksum of the index's entries, the data's size, and blocks spread evenly over the data."""
    size = data.stat().st_size
    seal = zlib.crc32(json.dumps([entries, size]).encode())
    with data.open("rb") as file:
        for start in range(0, size, max(size // SAMPLED_BLOCKS, BLOCK_BYTES)):
            file.seek(start)
            seal = zlib.crc32(file.read(BLOCK_BYTES), seal)
    return seal


def _load(data: Path) -> list[Entry] | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        index = json.loads(data.with_suffix(".json").read_bytes())
        if index["seal"] == _seal(data, index["entries"]):
            return [entry if isinstance(entry, str) else Stored(*entry) for entry in index["entries"]]
    return None


def _build(data: Path, results: Iterable[Result]) -> list[Entry]:
    # Where the file system has no locks, several ranks may build at once, so each writes under a name of its own.
    for other in data.parent.glob(f"{data.stem}.*.partial"):
        with contextlib.suppress(OSError):
            if time.time() - other.stat().st_mtime > ABANDONED_AFTER_S:
                other.unlink()
    partial = data.with_suffix(f".{uuid.uuid4().hex[:12]}.partial")

    entries: list[Entry] = []
    try:
        with partial.open("wb") as file:
            for result in results:
                if isinstance(result, str):
                    entries.append(result)
                    continue
                array, checksum = result
                entries.append(Stored(rows=len(array), width=array.shape[1], checksum=checksum))
                file.write(array.data)
            file.flush()
            os.fsync(file.fileno())
        seal = _seal(partial, entries)
        partial.replace(data)
    finally:
        partial.unlink(missing_ok=True)
    with replacing(data.with_suffix(".json")) as index:
        index.write_text(json.dumps(dict(entries=entries, seal=seal)))
    return entries
