"""The flags that the training scripts share, and the one place where a flag gets its value."""

import argparse
import ast
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from . import pretrained
from .errors import InputError, optional
from .optim import DECAYS, OPTIMIZERS
from .trainer import PRECISIONS, cannot_resume, find_run, join_ranks, on_first_rank, pick_device

Recipes = Mapping[str, Mapping[str, Any]]  # "PRESET", "MODEL PRESET" or "init" -> flags by their argparse names

LARGEST = 1e18  # of any number, so that it fits in 64 bits
BUDGET = {"epochs": None, "steps": None, "minutes": None}
INPUTS = {"data", "keywords"}  # a run that has none of these flags is a demo
DEMO_BUDGET = {"steps": None, "minutes": 1.0}
FIXED = ("model", "preset", "init", "optimizer")  # in any run
FOR_ONE_COMMAND = ("out", "resume", "validate_only", "set")  # the rest are remembered, and --set is in the config


def number(kind: type, low: float, high: float = LARGEST, *, above: bool = False) -> Callable[[str], Any]:
    """An argparse type for a finite number of `kind` (int or float), from `low` (or `above` it) to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not low <= value <= high or (above and value == low):
            raise argparse.ArgumentTypeError(f"{text} must be {'above' if above else 'from'} {low:g}, up to {high:g}")
        return value

    parse.__name__ = kind.__name__  # argparse names it in "invalid int value"
    return parse


def device(name: str) -> str:
    """An argparse type for a device that this machine has."""
    try:
        torch.zeros(1, device=pick_device(name))
    except (RuntimeError, AssertionError, ImportError):
        raise argparse.ArgumentTypeError(f"{name} is not available; give --device cpu, cuda, cuda:N or mps") from None
    return name


def setting(text: str) -> tuple[str, Any]:
    """An argparse type for NAME=VALUE. The value is a Python literal, `true`, `false`, or else text."""
    name, value = text.split("=", 1)
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (ValueError, SyntaxError):
        return name, value


COUNT = number(int, 1)
WHOLE = number(int, 0)
POSITIVE = number(float, 0, above=True)
SIZE = number(float, 0)
SHARE = number(float, 0, 1)
SETTINGS: dict[str, Any] = {"type": setting, "nargs": "+"}  # keywords of `add_argument`, for any number of NAME=VALUE
SWITCH: dict[str, Any] = {"action": argparse.BooleanOptionalAction}  # and for --NAME with --no-NAME


class _Store(argparse.Action):
    """argparse's usual action, except that a list flag which is typed twice keeps both lists."""

    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, flag: str | None = None) -> None:
        if self.nargs == "+":
            values = getattr(namespace, self.dest, []) + values
        setattr(namespace, self.dest, values)


def parser(description: str | None, monitor: str) -> argparse.ArgumentParser:
    """A parser of the shared flags, for a script to add its own to. `monitor` is the score that picks best.pt."""
    flags = argparse.ArgumentParser(description=description, usage="%(prog)s [FLAG ...]", allow_abbrev=False)
    flags.register("action", None, _Store)

    add = flags.add_argument  # --help leads with these, and with those that a script adds in the same way
    add("--data", type=Path, nargs="+", metavar="CORPUS", help="folders or lists of audio (default: the demo corpus)")
    add("--out", type=Path, metavar="RUN", help="the same command resumes (default: runs/NAME, or runs/NAME-demo)")
    add("--minutes", type=POSITIVE, help="of training (default: no limit; 1 on the demo corpus)")
    add("--steps", type=COUNT, help="updates; the first limit reached ends the run, and any replaces this default")
    add("--init", type=Path, metavar="CHECKPOINT", help="fine-tune these weights, or the word shipped for ours")
    add("--preset", choices=("small", "paper"), default="small", help="the sizes and the recipe")
    add("--device", type=device, default="auto", help="cpu, cuda, cuda:N or mps; auto takes CUDA if there is one")

    add = flags.add_argument_group("data and model").add_argument
    add("--valid", type=Path, nargs="+", metavar="CORPUS", help="validation audio (default: a held-out part of --data)")
    add("--cache", type=Path, metavar="DIR", help="for features (default: $MINISPEECH_CACHE or ~/.cache/minispeech)")
    add("--set", **SETTINGS, default=[], metavar="NAME=VALUE", help="the model's keywords (default: the preset's)")

    add = flags.add_argument_group("optimisation").add_argument
    add("--epochs", type=COUNT, help="passes over the data (default: no limit)")
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, default="adam", help="the update rule")
    add("--lr", type=POSITIVE, default=1e-3, help="the peak learning rate")
    add("--momentum", type=number(float, 0, 0.9999), default=0.9, help="momentum, or Adam's first beta")
    add("--beta2", type=number(float, 0, 0.9999), default=0.999, help="Adam's second beta")
    add("--eps", type=POSITIVE, default=1e-8, help="Adam's epsilon")
    add("--weight-decay", type=SIZE, default=0.0, help="decoupled for adamw and soap, L2 for the rest")
    add("--warmup-steps", type=WHOLE, default=50, help="updates of linear warm-up, at most a tenth of the budget")
    add("--initial-lr", type=SIZE, default=0.0, help="the rate that warm-up starts from")
    add("--decay", choices=DECAYS, default="cosine", help="how the rate falls after warm-up")
    add("--decay-factor", type=SHARE, default=0.5, help="multiplies the rate at each milestone or step")
    add("--decay-every", type=COUNT, default=100_000, metavar="STEPS", help="updates between drops of --decay step")
    add("--milestones", type=SHARE, nargs="+", default=[0.5, 0.75], metavar="SHARE", help="shares of the budget")
    add("--clip-norm", type=SIZE, default=1.0, help="the largest gradient norm; 0 is off")
    add("--clip-value", type=SIZE, default=0.0, help="the largest gradient element, after --clip-norm; 0 is off")
    add("--accumulate", type=COUNT, default=1, metavar="BATCHES", help="batches in an update, on each rank")

    add = flags.add_argument_group("machine").add_argument
    add("--precision", choices=PRECISIONS, default="fp32", help="of the forward pass; fp16 scales the loss")
    add("--workers", type=WHOLE, default=0, help="processes that make batches; none on CUDA unless given")
    add("--seed", type=WHOLE, default=0, help="for weights, batches and dropout")
    add("--deterministic", **SWITCH, default=False, help="allow only repeatable GPU kernels")

    add = flags.add_argument_group("validation, logs and checkpoints").add_argument
    add("--validate-every", type=WHOLE, metavar="STEPS", help="updates; 0, implied by --epochs, is each epoch")
    add("--validate-only", action="store_true", help="print the scores of last.pt or --resume, and do not train")
    add("--monitor", default=monitor, metavar="SCORE", help="the validation score that picks best.pt")
    add("--monitor-mode", choices=("min", "max"), help="which way is better (default: as suits the score)")
    add("--save-every", type=WHOLE, default=0, metavar="STEPS", help="updates between saves; 0 is validations only")
    add("--keep", type=WHOLE, default=2, metavar="N", help="how many of the newest step-N.pt stay")
    add("--resume", type=Path, metavar="CHECKPOINT", help="go on from this checkpoint (default: RUN/last.pt)")
    add("--log-every", type=COUNT, default=50, metavar="STEPS", help="updates between lines of log.jsonl")
    add("--tensorboard", **SWITCH, default=False, help="also log to RUN/tensorboard")
    return flags


def parse(
    flags: argparse.ArgumentParser,
    argv: list[str] | None,
    task: str,
    recipes: Recipes,
    inherited: Sequence[str] = (),
    fixed: Sequence[str] = (),
) -> argparse.Namespace:
    """Settle every flag: as typed, else as in the run that is resumed, else as in the recipe, else its default.

    The `inherited` flags belong with the weights, so they come from --init too, and neither they nor the `fixed` ones
    may change in a run. `args.start` is the checkpoint that is resumed (`args.resuming`) or fine-tuned, if any.
    """
    defaults = {action.dest: action.default for action in flags._actions if action.dest != "help"}
    for action in flags._actions:
        _show_default(action, recipes)
        action.default = argparse.SUPPRESS  # so that parsing gives only what was typed
    typed = vars(flags.parse_args(argv))
    if typed.keys() & BUDGET:  # a budget replaces the whole of another
        typed = BUDGET | typed
    if "monitor" in typed:  # the direction of another score is not this one's
        typed.setdefault("monitor_mode", None)

    # What is kept from the run that is resumed, or from --init.
    command = argparse.Namespace(**defaults | typed)
    name = getattr(command, "model", task)
    out = command.out or Path("runs", name if command.resume or typed.keys() & INPUTS else f"{name}-demo")
    join_ranks(command.device)
    resumed, record = on_first_rank(find_run, out, command.resume, task)
    start = resumed or (command.init and pretrained.load(command.init, task))
    saved = start["flags"] if start else {}
    kept = {name: saved[name] for name in (*inherited, "model") if name in saved}
    if resumed:  # `record` is config.json. It wins over the checkpoint, as it has the latest command and the paths.
        kept = _remembered(flags, saved | record.get("flags", {}), {**defaults, **saved, **BUDGET}) | kept
    for name in [*inherited, *fixed, *FIXED] if resumed else inherited:
        if name in typed and name in kept:
            was, now = as_text(kept[name]), as_text(typed[name])
            if was != now:
                change = f"--{name.replace('_', '-')} was {was}, is now {now}"
                raise cannot_resume(out, [change]) if resumed else InputError(f"{command.init}: {change}; leave it out")

    # The recipe gives the rest.
    chosen = argparse.Namespace(**{**defaults, **kept, **typed})
    model = getattr(chosen, "model", None)
    recipe = dict(recipes[f"{model} {chosen.preset}" if model else chosen.preset])
    follows_init = chosen.init and "preset" not in typed
    if follows_init:
        recipe |= recipes.get("init", {})
    if not any(map(vars(chosen).get, INPUTS)):
        recipe |= DEMO_BUDGET
    if chosen.epochs:
        recipe["validate_every"] = 0
    if pick_device(device(chosen.device)).type == "cuda":  # which makes batches faster than a worker would
        recipe["workers"] = 0
    if chosen.tensorboard:
        optional("tensorboard", "tensorboard")
    settled = {**defaults, **recipe, **kept, **typed, "out": out}
    keeps_sizes = resumed or (follows_init and model == kept.get("model"))
    return argparse.Namespace(
        **settled,
        settled=settled,
        typed=typed,
        task=task,
        start=start,
        resuming=bool(resumed),
        keeps_sizes=bool(keeps_sizes),
    )


def as_text(value: Any) -> str:
    return json.dumps(value, default=str, ensure_ascii=False)


def _remembered(flags: argparse.ArgumentParser, values: Mapping[str, Any], unset: Mapping[str, Any]) -> dict[str, Any]:
    """The `values` of a run's flags, as parsing would give them. One that is None takes its value in `unset`."""
    remembered = {}
    for action in flags._actions:
        name = action.dest
        if name in values and name not in FOR_ONE_COMMAND:
            value = unset[name] if values[name] is None else values[name]
            if value and action.type is Path:  # JSON has made text of it
                value = list(map(Path, np.ravel(value))) if action.nargs else Path(value)
            remembered[name] = value
    return remembered


def _show_default(action: argparse.Action, recipes: Recipes) -> None:
    """Add to a flag's help the default that each recipe gives it."""
    # "init" is laid over another recipe, so it has only its own.
    usual = {
        name: str(recipe.get(action.dest, action.default))
        for name, recipe in recipes.items()
        if name != "init" or action.dest in recipe
    }
    shown = set(usual.values())
    text = (action.help or "").removesuffix(" (default: %(default)s)")  # which Python 3.10 adds to a switch's
    if "(default" not in text and not shown <= {"None", argparse.SUPPRESS}:
        each = [f"{value} for {name}" for name, value in usual.items()]
        action.help = text + f" (default: {', '.join(each if len(shown) > 1 else shown)})"
