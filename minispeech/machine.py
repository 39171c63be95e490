"""Settings of the process that make training faster, and change no result."""

import contextlib
import ctypes
import os
import platform
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

M_TRIM_THRESHOLD = -1  # the options of mallopt, from glibc's malloc.h
M_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again can cost a fifth of a step."""
    if platform.libc_ver()[0] != "glibc":
        return
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(M_MMAP_THRESHOLD, 2**25)
    mallopt(M_MMAP_THRESHOLD, 2**30)  # an older glibc refuses this, and keeps the size above
    mallopt(M_TRIM_THRESHOLD, 2**30)
    os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))  # for the workers


def compile_parts(parts: Iterable[nn.Module]) -> None:
    """Validation stays eager, so that its other mode and shapes cost no compiling."""
    for convolution in (torch.conv1d, torch.conv2d):  # Inductor would compile their gradients anew for each length
        with contextlib.suppress(RuntimeError):  # it was left out before
            torch._dynamo.disallow_in_graph(convolution)
    warnings.filterwarnings("ignore", "Dynamo does not know how to trace the builtin .*conv")
    for part in parts:
        part.forward = _compiled_in_training(part)


def _compiled_in_training(part: nn.Module) -> Callable[..., Any]:
    eager = part.forward
    compiled = torch.compile(eager, dynamic=True)

    def forward(*inputs: Any, **keywords: Any) -> Any:
        chosen = compiled if part.training else eager
        return chosen(*inputs, **keywords)

    return forward
