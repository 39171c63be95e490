"""How problems reach the user: one line on standard error, and no traceback."""

import contextlib
import importlib
import os
from collections.abc import Iterator
from types import ModuleType

from .checkpoint import CheckpointError
from .training.files import say as say

__all__ = ["InputError", "clean_exit"]

EXTRAS = {
    "plots": "matplotlib",
    "tensorboard": "tensorboard",
    "onnx": "onnx onnxscript onnxruntime",
    "text": "phonemizer espeakng-loader",
}
OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "Invalid buffer size")


class InputError(ValueError):
    """Something the user gave us is unusable. The message names the file, the cause and the remedy."""


def is_first_rank() -> bool:
    """Under torchrun every rank meets the same data, and one telling is enough."""
    return os.environ.get("RANK", "0") == "0"


def warn(message: str) -> None:
    say(f"warning: {message}")


def warn_of_data(message: str) -> None:
    if is_first_rank():
        warn(message)


def optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"this needs the [{extra}] extra: pip install {EXTRAS[extra]}") from None


def is_out_of_memory(error: Exception) -> bool:
    """torch has a class for this on CUDA, but on the CPU and on MPS only a message."""
    return isinstance(error, MemoryError) or any(words in str(error) for words in OUT_OF_MEMORY)


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    return f"error: {error}"


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Decorates a `main`, as `@clean_exit()`: bad input prints one line and exits 2, with no traceback."""
    try:
        yield
    except (InputError, CheckpointError, OSError) as error:
        say(describe(error))
        raise SystemExit(2) from None
    except (MemoryError, RuntimeError) as error:
        if not is_out_of_memory(error):
            raise
        say("error: out of memory; use a smaller batch (--accumulate makes up for it), model or input")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
