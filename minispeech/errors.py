"""How problems reach the user: one line on standard error, and no traceback."""

import argparse
import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from tqdm import tqdm

from .checkpoint import CheckpointError

EXTRAS = {
    "plots": "matplotlib",
    "tensorboard": "tensorboard",
    "onnx": "onnx onnxscript onnxruntime",
    "text": "phonemizer espeakng-loader",
}
OUT_OF_MEMORY = ("MemoryError", "out of memory", "allocate memory", "not enough memory", "Invalid buffer size")

omissions: list[str] = []  # what `left_out` has told of


class InputError(ValueError):
    """Something the user gave us is unusable. The message names the file, the cause and the remedy."""


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


def say(message: str) -> None:
    """Print a line to standard error, above any progress bar."""
    tqdm.write(message, file=sys.stderr)


def warn(message: str) -> None:
    """Under torchrun every rank meets the same data, and one telling is enough."""
    if is_first_rank():
        say(f"warning: {message}")


def left_out(message: str) -> None:
    """Tell of words or audio that a result lacks. A command does the rest, and then exits 2."""
    warn(message)
    omissions.append(message)


def optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        raise InputError(f"this needs the [{extra}] extra: pip install {EXTRAS[extra]}") from None


def read_lines(path: Path) -> list[str]:
    """The lines of a UTF-8 file, with or without a byte-order mark, and with any line ending."""
    with contextlib.suppress(UnicodeDecodeError):
        text = path.read_text("utf-8-sig")
        if "\0" not in text:  # UTF-16 without a mark decodes, with a zero beside each letter
            return text.removesuffix("\n").split("\n")
    raise InputError(f"{path}: not UTF-8; save it as UTF-8")


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}"
    return str(error)


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Decorates a `main`, as `@clean_exit()`: bad input prints one line and exits 2, with no traceback."""
    try:
        yield
    except (InputError, CheckpointError, OSError, argparse.ArgumentTypeError) as error:
        say(f"error: {describe(error)}")
        raise SystemExit(2) from None
    except (MemoryError, RuntimeError) as error:  # off CUDA, torch has no class for this but only a message
        if not any(words in repr(error) for words in OUT_OF_MEMORY):
            raise
        say("error: out of memory; use a smaller batch (--accumulate makes up for it), model or input")
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
