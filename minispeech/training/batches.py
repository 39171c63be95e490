"""Which batch comes next on this rank, from a list, a `BatchSource` or a DataLoader, and its way to the device.

No random state is kept. The generators are seeded anew for each batch, from (seed, purpose, epoch, position).
"""

import copy
import dataclasses
import itertools
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset

from ..checkpoint import CheckpointError
from .files import say
from .ranks import Ranks
from .workers import Key, Workers, make_batch

MAKING, TRAINING, VALIDATING, LOADING = 1, 2, 3, 4  # the purposes of random numbers
MAX_EPOCH_BATCHES = 10**8  # their shuffled order is held in memory


class Place(NamedTuple):
    """Where a batch stands in its update. An update takes `accumulate` batches on each rank."""

    opens_update: bool
    closes_update: bool
    in_last_update: bool  # of the epoch


def to_device(batch: Any, device: torch.device) -> Any:
    """Move every tensor in a batch. Containers keep their type, except that a plain tuple becomes a list."""
    if isinstance(batch, Tensor):
        if batch.is_cpu and device.type == "cuda" and not batch.is_sparse:
            # Pinning keeps the strides, and so cannot copy an expanded tensor, whose elements share memory.
            return batch.contiguous().pin_memory().to(device, non_blocking=True)
        return batch.to(device)
    if isinstance(batch, tuple | list) and not isinstance(batch, PackedSequence):  # which has a `to` of its own
        parts = [to_device(part, device) for part in batch]
        return batch._make(parts) if hasattr(batch, "_make") else parts
    if dataclasses.is_dataclass(batch) and not isinstance(batch, type | Mapping):
        moved = copy.copy(batch)
        for field in dataclasses.fields(batch):  # this way serves a frozen one too, and runs no __post_init__
            object.__setattr__(moved, field.name, to_device(getattr(batch, field.name), device))
        return moved
    if isinstance(batch, Mapping):
        mapping = copy.copy(batch) if isinstance(batch, MutableMapping) else {}
        for name, part in batch.items():
            mapping[name] = to_device(part, device)
        return mapping
    return batch.to(device) if callable(getattr(batch, "to", None)) else batch


def is_indexed(source: Any) -> bool:
    """Whether any batch of `source` can be had by its number. If not, it is a loader, which is read in its order."""
    if hasattr(source, "batch"):
        return True
    if isinstance(source, Dataset):
        raise TypeError(
            f"{type(source).__name__} is a Dataset, whose items are not batches; "
            "give DataLoader(dataset, batch_size=N), or batch_size=None if they are"
        )
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def length_of(source: Any) -> int:
    """The number of batches, or 0 if a loader does not know."""
    try:
        return len(source)
    except TypeError:
        return 0


def _samplers(loader: Any) -> list[Any]:
    batch_sampler = getattr(loader, "batch_sampler", None)
    return [getattr(loader, "sampler", None), batch_sampler, getattr(batch_sampler, "sampler", None)]


def _is_one_ranks_share(loader: Any) -> bool:
    return any(hasattr(sampler, "num_replicas") for sampler in _samplers(loader))  # as a DistributedSampler has


class Feeder:
    """Gives this rank its batches, and knows how far the epoch has come."""

    def __init__(self, ranks: Ranks, seed: int, accumulate: int, workers: int) -> None:
        self.cursor = 0  # the epoch's batches that are done, over all ranks
        self.epoch_length = 0  # in the same batches; 0 until a loader without a length has ended once
        self.workers = Workers(workers)
        self._ranks = ranks
        self._seed = seed
        self._accumulate = accumulate
        self._per_update = accumulate * ranks.world

    def share_of_epoch(self) -> float:
        if not self.epoch_length:
            return 0.0
        return self.cursor / max(self.epoch_length, self.cursor + 1)  # a loader's length may be an estimate

    def advance(self) -> None:
        self.cursor += self._per_update

    def training(self, source: Any, epoch: int, progress: Callable[[int, float], float]) -> Iterator[tuple[Any, Place]]:
        """What is left of the epoch. `progress(updates from now, epochs done)` is what a `BatchSource` is told.

        Batches that do not fill a last update sit the epoch out, so that all ranks step alike.
        """
        self.cursor -= self.cursor % self._per_update  # matters if the number of ranks has changed
        batches = self._shuffled(source, epoch, progress) if is_indexed(source) else self._loaded(source, epoch)
        for position, batch, in_last_update in batches:
            turn = position % self._per_update // self._ranks.world
            self._reseed(TRAINING, epoch, position)
            place = Place(turn == 0, turn == self._accumulate - 1, in_last_update)
            yield to_device(batch, self._ranks.device), place

    def validation(self, source: Any, at_most: int | None) -> Iterator[Any]:
        """This rank's share of the first `at_most` batches, the same each time."""
        rank, world = self._ranks.rank, self._ranks.world
        if is_indexed(source):
            if not len(source):
                raise ValueError("the validation set has no batches")
            for index in range(len(source))[rank:at_most:world]:
                self._reseed(VALIDATING, 0, index)
                batch = make_batch(source, Key(index, epoch=0, progress=1.0, seed=(0, VALIDATING, 0, index)))
                yield to_device(batch, self._ranks.device)
            return
        takes_all = _is_one_ranks_share(source)
        for index, batch in enumerate(itertools.islice(self._read(source, epoch=0), at_most)):
            if takes_all or index % world == rank:
                self._reseed(VALIDATING, 0, index)
                yield to_device(batch, self._ranks.device)

    def _shuffled(
        self, source: Any, epoch: int, progress: Callable[[int, float], float]
    ) -> Iterator[tuple[int, Any, bool]]:
        if not len(source):
            raise ValueError("the training set has no batches")
        if len(source) > MAX_EPOCH_BATCHES:
            raise CheckpointError(f"an epoch of {len(source):,} batches is too long; use at most {MAX_EPOCH_BATCHES:,}")
        per_update = self._per_update
        n_updates = max(len(source) // per_update, 1)
        self.epoch_length = n_updates * per_update
        last_update = self.epoch_length - per_update
        self.cursor = min(self.cursor, last_update)
        order = np.random.default_rng([self._seed, epoch]).permutation(len(source))
        positions = range(self.cursor + self._ranks.rank, self.epoch_length, self._ranks.world)

        def key(position: int) -> Key:  # workers run ahead, so progress is that of the batch's own update
            update = position // per_update
            reached = progress(update - self.cursor // per_update, epoch + update / n_updates)
            return Key(int(order[position % len(order)]), epoch, reached, (self._seed, MAKING, epoch, position))

        for position, batch in zip(positions, self.workers.batches(source, map(key, positions)), strict=True):
            yield position, batch, position >= last_update

    def _loaded(self, loader: Iterable[Any], epoch: int) -> Iterator[tuple[int, Any, bool]]:
        """A resumed epoch is read from its start, and what is done already is dropped."""
        rank, world = self._ranks.rank, self._ranks.world
        sharers = 1 if _is_one_ranks_share(loader) else world
        if sharers > 1 and rank == 0 and epoch == 0:
            say(f"the loader has no DistributedSampler, so each rank reads all of it and keeps one batch in {world}")
        group_size = self._accumulate * sharers
        self.epoch_length = length_of(loader) // group_size * self._per_update or self.epoch_length

        batches = self._read(loader, epoch)
        group = list(itertools.islice(batches, group_size))
        if not group:
            raise ValueError("the training set has no batches; a generator must be made anew for each epoch")
        group = list(itertools.islice(itertools.cycle(group), group_size))  # a tiny set still fills one update
        first = 0
        while len(group) == group_size:
            following = list(itertools.islice(batches, group_size))  # only this can tell that the epoch ends
            is_last = len(following) < group_size
            if is_last:
                self.epoch_length = first + self._per_update
                self.cursor = min(self.cursor, first)
            if first >= self.cursor:
                for turn, batch in enumerate(group[rank % sharers :: sharers]):
                    yield first + turn * world + rank, batch, is_last
            group = following
            first += self._per_update

    def _read(self, loader: Any, epoch: int) -> Iterator[Any]:
        """A loader's batches, with its shuffling and its random transforms seeded."""
        for part in (*_samplers(loader), getattr(loader, "dataset", None)):
            if part is not None and hasattr(part, "set_epoch"):
                part.set_epoch(epoch)
        stream = self._ranks.rank if _is_one_ranks_share(loader) else 0  # ranks that share it must see one order
        self._reseed(LOADING, epoch, 0, stream)
        for index, batch in enumerate(loader, 1):
            yield batch
            self._reseed(LOADING, epoch, index, stream)

    def _reseed(self, *key: int) -> None:
        seed = int(np.random.SeedSequence([self._seed, *key]).generate_state(1)[0])
        if self._ranks.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # far quicker than seeding every kind of device
        else:
            torch.manual_seed(seed)
        random.seed(seed)
        np.random.seed(seed)
