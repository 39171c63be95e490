"""The processes of one run, as torchrun starts them. With a single process, nothing here sends a message."""

import atexit
import datetime
import os
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from ..checkpoint import CheckpointError

# A rank with a warm cache waits while one on another machine decodes the corpus; torch's 10 or 30 minutes are too few.
PATIENCE = datetime.timedelta(hours=24)
LAST_MESSAGE_S = 0.5


def pick_device(name: str = "auto") -> torch.device:
    """The device of this rank: "cuda" gives each rank on a machine a GPU of its own."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    if str(name) == "cuda":
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    return torch.device(name)


def _leave() -> None:
    if dist.is_initialized():
        # Gloo's threads need the interpreter lock to free their last tensors, and torch 2.6 holds it while it waits
        # for them to end. Sleeping lets them have it first. A barrier would hang when one rank leaves on an error.
        time.sleep(LAST_MESSAGE_S)
        dist.destroy_process_group()


class Ranks:
    """Joins the other processes, if there are any, until this one exits."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=PATIENCE)
            atexit.register(_leave)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world = dist.get_world_size() if dist.is_initialized() else 1
        if device.type == "cuda":
            torch.cuda.set_device(device)

    def from_first(self, find: Callable[[], Any]) -> Any:
        """Call `find` on rank 0 alone, and give its result, or raise its error, on every rank."""
        if self.world == 1:
            return find()
        found: list[Any] = [None]
        if self.rank == 0:
            try:
                found[0] = find()
            except (CheckpointError, OSError) as error:
                found[0] = error
        dist.broadcast_object_list(found, 0)
        if isinstance(found[0], Exception):
            raise found[0]
        return found[0]

    def gather(self, items: Iterable[Any]) -> list[Any]:
        """The items of all ranks, on all ranks."""
        everyone: list[Any] = [list(items)] * self.world
        if self.world > 1:
            dist.all_gather_object(everyone, everyone[0])
        return [item for part in everyone for item in part]

    def share(self, tensors: Iterable[Tensor]) -> None:
        """Give every rank the values that rank 0 has."""
        if self.world > 1:
            for tensor in tensors:
                dist.broadcast(tensor.detach(), 0)


def refuse_a_shared_gpu(name: str) -> None:
    """`cuda:N` would put all the ranks of a machine on one GPU, unless each was given the number of its own."""
    device = pick_device(name)
    if device.type != "cuda" or int(os.environ.get("LOCAL_WORLD_SIZE", 1)) == 1:
        return
    if device.index != int(os.environ.get("LOCAL_RANK", 0)):
        raise CheckpointError(
            f"device {name} would put every rank on one GPU; give cuda, and choose GPUs with CUDA_VISIBLE_DEVICES"
        )
