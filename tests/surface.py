"""What is public, as lines of text. `python tests/surface.py` adds any new ones to tests/public.txt."""

import argparse
import contextlib
import importlib
import inspect
import pkgutil
from pathlib import Path
from unittest import mock

import minispeech
from minispeech import cli, flags

PROMISED = Path(__file__).with_name("public.txt")


def parameters(function):
    """Names in order, with = after one that may be left out and * before one that is passed only by name."""
    listed = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    optional = {p.name for p in listed if p.default is not p.empty or p.kind in (p.VAR_POSITIONAL, p.VAR_KEYWORD)}
    by_name = (inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.VAR_KEYWORD)
    return " ".join("*" * (p.kind in by_name) + p.name + "=" * (p.name in optional) for p in listed)


def names():
    for found in pkgutil.walk_packages(minispeech.__path__, "minispeech."):
        module = importlib.import_module(found.name)
        for name in getattr(module, "__all__", ()):
            value, full_name = getattr(module, name), f"{found.name}.{name}"
            is_class = inspect.isclass(value)
            has_own_call = (
                inspect.isfunction(value.__init__) or hasattr(value, "_fields") if is_class else callable(value)
            )
            yield full_name, parameters(value) if has_own_call and name != "BatchSource" else ""
            for member, item in vars(value).items() if is_class else ():
                if (member == "__call__" or member[0] != "_") and (callable(item) or isinstance(item, property)):
                    yield f"{full_name}.{member}", parameters(item) if callable(item) else ""


def options():
    (table,) = (action for action in cli.parser()._actions if isinstance(action, argparse._SubParsersAction))
    parsers = {f"minispeech {name}": parser for name, parser in table.choices.items()}
    for script in (path.stem for path in sorted(PROMISED.parents[1].glob("train_*.py"))):
        with mock.patch.object(flags, "parse", side_effect=SystemExit) as parse, contextlib.suppress(SystemExit):
            importlib.import_module(script).parse([])
        parsers[script] = parse.call_args.args[0]
    for name, parser in parsers.items():
        yield name, " ".join(f"*{flag}=" for flag in parser._option_string_actions if flag not in ("-h", "--help"))


def surface():
    return {name: listed.split() for name, listed in (*names(), *options())}


def promised():
    pairs = (line.split(":") for line in PROMISED.read_text().splitlines())
    return {name: listed.split() for name, listed in pairs}


def keeps(old, new):
    """Whether every call that the `old` parameters allowed still works with the `new`."""
    bare = [name.strip("*=") for name in new]
    for position, name in enumerate(old):
        if name.strip("*=") not in bare:
            return False
        now = bare.index(name.strip("*="))
        if (name[0] != "*" and (now != position or new[now][0] == "*")) or (name[-1] == "=" and new[now][-1] != "="):
            return False
    return all(name[-1] == "=" for name in new if name.strip("*=") not in [known.strip("*=") for known in old])


if __name__ == "__main__":
    before, now = promised(), surface()
    if broken := [name for name, old in before.items() if name not in now or not keeps(old, now[name])]:
        raise SystemExit(f"error: these would break released programs: {', '.join(broken)}")
    PROMISED.write_text("".join(" ".join([f"{name}:", *listed]) + "\n" for name, listed in now.items()))
