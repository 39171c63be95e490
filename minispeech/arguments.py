"""What the scripts and the commands add to argparse: checked values, and a parser that drops no flag in silence."""

import argparse
import ast
import math
from collections.abc import Callable
from typing import Any

import torch

from .errors import warn_of_data
from .training.ranks import pick_device

LARGEST = {int: 2**63 - 1, float: 1e38}  # what torch's int64 and float32 hold


class _Store(argparse.Action):
    """Keeps a flag's last value, as argparse does, but says so when that drops an earlier one."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        given = vars(namespace).setdefault("given", set())
        if self.dest in given and getattr(namespace, self.dest) != values:
            remedy = f"to use several, write {flag} A B" if self.nargs in ("+", "*") else "it takes one value"
            warn_of_data(f"{flag} is given more than once, and only the last is used; {remedy}")
        given.add(self.dest)
        setattr(namespace, self.dest, values)


class Parser(argparse.ArgumentParser):
    """Warns of a repeated flag, and lists in `args.given` the flags that were typed with a value."""

    def __init__(self, *positional: Any, **keywords: Any) -> None:
        super().__init__(*positional, **keywords)
        self.register("action", None, _Store)
        self.register("action", "store", _Store)

    def parse_args(self, args: Any = None, namespace: Any = None) -> Any:
        parsed = super().parse_args(args, namespace)
        vars(parsed).setdefault("given", set())
        return parsed


def number(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[str], Any]:
    """An argparse type for a finite number of `kind` (int or float), from `low` (or `above` it) to `high`."""

    def parse(text: str) -> Any:
        """The number that a flag's text gives, if it is in range."""
        value = kind(text)
        in_range = low < value <= high if above else low <= value <= high
        if in_range and value > LARGEST[kind]:
            raise argparse.ArgumentTypeError(f"{text[:30]} is too large; the limit is {LARGEST[kind]:g}")
        if not in_range:
            lower = f"above {low:g}" if above else f"at least {low:g}"
            upper = f" and at most {high:g}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text} must be {lower}{upper}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in "invalid int value"
    return parse


def device(name: str) -> str:
    """An argparse type for a device that this machine has."""
    try:
        torch.zeros(1, device=pick_device(name))
    except (RuntimeError, AssertionError, ImportError):
        raise argparse.ArgumentTypeError(f"{name!r} is not available here; choose cpu, cuda, cuda:N or mps") from None
    return name


def setting(text: str) -> tuple[str, Any]:
    """An argparse type for NAME=VALUE. The value is a Python literal, `true`, `false`, or else text."""
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    if value in ("true", "false"):
        return name, value == "true"
    try:
        return name, ast.literal_eval(value)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return name, value
