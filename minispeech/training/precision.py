"""Mixed precision, with the model's recurrent layers left in float32.

Autocast mishandles those on both kinds of device. cuDNN's run in fp16 even under bf16, where no loss scale guards their
gradients from underflow. oneDNN's LSTM raises on a CPU that lacks the instructions for the lower precision.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


@contextlib.contextmanager
def autocast(model: nn.Module, device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    if dtype == torch.float32:
        yield
        return
    recurrent = [layer for layer in model.modules() if _is_plain_recurrence(layer)]
    for layer in recurrent:  # an attribute hides the class's method until it is deleted
        layer.forward = functools.partial(_in_float32, layer.forward, device.type)
    try:
        with torch.autocast(device.type, dtype):
            yield
    finally:
        for layer in recurrent:
            del layer.forward


def _is_plain_recurrence(layer: nn.Module) -> bool:
    if not isinstance(layer, nn.RNNBase) or "forward" in vars(layer):
        return False
    return all(weight.dtype == torch.float32 for weight in layer.parameters())


def _in_float32(forward: Callable[..., Any], device_type: str, /, *inputs: Any, **keywords: Any) -> Any:
    with torch.autocast(device_type, enabled=False):
        return forward(*_widened(inputs), **{name: _widened(value) for name, value in keywords.items()})


def _widened(value: Any) -> Any:
    if isinstance(value, PackedSequence) or (isinstance(value, Tensor) and value.is_floating_point()):
        return value.float()
    return tuple(_widened(part) for part in value) if isinstance(value, tuple) else value
