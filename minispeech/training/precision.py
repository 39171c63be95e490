"""Mixed precision, with recurrent layers left in float32."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
RECURRENCES = ("lstm", "gru", "rnn_tanh", "rnn_relu")  # the functions behind nn.LSTM, nn.GRU and nn.RNN


def _widened(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return type(value)(_widened(part) for part in value)
    if isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16):
        return value.float()
    return value


class _Float32Recurrences(TorchFunctionMode):
    """Autocast mishandles whole-sequence recurrences on both kinds of device.

    cuDNN's run in fp16 even under bf16, where no loss scale guards their gradients from underflow. oneDNN's LSTM raises
    on a CPU that has no half-precision instructions.
    """

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if getattr(function, "__name__", "") not in RECURRENCES:
            return function(*args, **(kwargs or {}))
        with torch.autocast(args[0].device.type, enabled=False):
            return function(*_widened(args), **(kwargs or {}))


@contextlib.contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    if dtype == torch.float32:
        yield
        return
    with torch.autocast(device.type, dtype), _Float32Recurrences():
        yield
