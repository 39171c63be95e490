"""The processes of one run, as torchrun starts them. With a single process, all of this does nothing."""

import atexit
import os
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from ..checkpoint import CheckpointError


def pick_device(name: str = "auto") -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(f"cuda:{os.environ.get('LOCAL_RANK', 0)}" if name == "cuda" else name)


def _leave() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()


class Ranks:
    """Joins the other processes, if there are any."""

    def __init__(self, device: torch.device) -> None:
        if device.type == "cuda":
            torch.cuda.set_device(device)
        if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
            dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
            atexit.register(_leave)
        self.rank = dist.get_rank() if dist.is_initialized() else 0
        self.world = dist.get_world_size() if dist.is_initialized() else 1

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
