"""Making the batches of a `BatchSource`, here or in other processes."""

import collections
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from typing import Any, NamedTuple

import numpy as np
import torch

from .files import say

BATCHES_AHEAD = 2  # for each worker
_source: Any = None  # in a worker


class Key(NamedTuple):
    """All that a batch depends on."""

    number: int  # its index in the source
    epoch: int
    progress: float
    seed: tuple[int, ...]


def make_batch(source: Any, key: Key) -> Any:
    if hasattr(source, "batch"):
        return source.batch(key.number, key.epoch, key.progress, np.random.default_rng(key.seed))
    return source[key.number]


def _start_worker(source: Any) -> None:
    global _source
    _source = source
    torch.set_num_threads(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the trainer, which saves first
    threading.Thread(target=_leave_with_parent, daemon=True).start()


def _leave_with_parent() -> None:
    multiprocessing.parent_process().join()  # type: ignore[union-attr]
    os._exit(0)


def _work(key: Key) -> Any:
    return make_batch(_source, key)


class Workers:
    """Makes batches ahead of the loop and in order, in `count` spawned processes; with none, as they are asked for."""

    def __init__(self, count: int) -> None:
        self.count = count
        self.pool: ProcessPoolExecutor | None = None
        self._source: Any = None  # the one that the processes hold

    def batches(self, source: Any, keys: Iterator[Key]) -> Iterator[Any]:
        waiting: collections.deque[Key] = collections.deque()
        if self.count:
            try:
                yield from self._from_pool(source, keys, waiting)
            except (BrokenProcessPool, EOFError, OSError):  # a scheduler signals every process; we must live to save
                say("warning: a data worker died; making the same batches without workers")
                self.count = 0
        for key in waiting:
            yield make_batch(source, key)
        for key in keys:
            yield make_batch(source, key)

    def _from_pool(self, source: Any, keys: Iterator[Key], waiting: collections.deque[Key]) -> Iterator[Any]:
        if self.pool is None or source is not self._source:
            self.close()
            self.pool = ProcessPoolExecutor(self.count, multiprocessing.get_context("spawn"), _start_worker, (source,))
            self._source = source
        futures: collections.deque[Future[Any]] = collections.deque()
        for key in keys:
            waiting.append(key)
            futures.append(self.pool.submit(_work, key))
            if len(futures) > BATCHES_AHEAD * self.count:
                yield futures.popleft().result()
                waiting.popleft()
        while futures:
            yield futures.popleft().result()
            waiting.popleft()

    def close(self) -> None:
        if self.pool:
            self.pool.shutdown(cancel_futures=True)
            self.pool = None
