"""How problems reach the user: one line on standard error, and no traceback."""

import contextlib
import importlib
from collections.abc import Iterator
from types import ModuleType

from .checkpoint import CheckpointError, say

__all__ = ["InputError"]


class InputError(ValueError):
    """Something the user gave us is unusable. The message names the file, the cause and the remedy."""


def warn(message: str) -> None:
    say(f"warning: {message}")


def optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to get it."""
    try:
        return importlib.import_module(module)
    except ImportError:
        package = module.partition(".")[0]
        raise InputError(f"this needs {package} (the [{extra}] extra): pip install {package}") from None


def describe(error: Exception) -> str:
    if isinstance(error, OSError) and error.filename:
        return f"error: {error.filename}: {error.strerror}"
    return f"error: {error}"


@contextlib.contextmanager
def clean_exit() -> Iterator[None]:
    """Decorates a `main`: bad input exits 2."""
    try:
        yield
    except (InputError, CheckpointError, OSError) as error:
        say(describe(error))
        raise SystemExit(2) from None
    except KeyboardInterrupt:
        raise SystemExit(130) from None
