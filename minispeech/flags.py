"""The flags that the training scripts share, and what they turn into."""

import argparse
import ast
import contextlib
import ctypes
import inspect
import math
import os
import platform
import shlex
import sys
import time
import warnings
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from .data import cache, demo
from .data.corpus import Corpus, read_corpus
from .errors import InputError, optional, say
from .optim import DECAYS, OPTIMIZERS, make_optimizer, make_schedule
from .trainer import PRECISIONS, pick_device

STARTED = time.monotonic() - time.process_time()  # about when the process began: importing torch counts too
Recipes = Mapping[str, Mapping[str, Any]]  # preset -> defaults of flags, by their argparse names


def number(kind: type, low: float, high: float = math.inf, *, above: bool = False) -> Callable[[str], Any]:
    """An argparse type for a finite number from `low` (or `above` it) to `high`."""

    def parse(text: str) -> Any:
        value = kind(text)
        if not (low <= value <= high and math.isfinite(value)) or (above and value == low):
            upper = f" and at most {high:g}" if high < math.inf else ""
            raise argparse.ArgumentTypeError(f"{text} must be {'above' if above else 'at least'} {low:g}{upper}")
        return value

    parse.__name__ = kind.__name__
    return parse


COUNT, WHOLE = number(int, 1), number(int, 0)
POSITIVE, SIZE, SHARE = number(float, 0, above=True), number(float, 0), number(float, 0, 1)


def device(name: str) -> str:
    try:
        torch.zeros(1, device=pick_device(name))
    except (RuntimeError, AssertionError, ImportError):
        raise argparse.ArgumentTypeError(f"{name!r} is not available here; choose cpu, cuda, cuda:N or mps") from None
    return name


def setting(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    try:
        return name, ast.literal_eval(value.capitalize() if value in ("true", "false") else value)
    except (ValueError, SyntaxError):
        return name, value


SETTINGS = dict[str, Any](type=setting, nargs="+", action="extend")  # for a flag that takes any number of NAME=VALUE


def parser(description: str | None, monitor: str) -> argparse.ArgumentParser:
    flags = argparse.ArgumentParser(description=description, allow_abbrev=False)
    add = flags.add_argument_group("data and model").add_argument
    add("--data", type=Path, metavar="CORPUS", help="a folder or list of audio (default: the synthetic demo corpus)")
    add("--valid", type=Path, metavar="CORPUS", help="validation audio (default: a held-out part of --data)")
    add("--out", type=Path, metavar="RUN", help="the same command resumes (default: runs/NAME, or runs/NAME-demo)")
    add("--cache", type=Path, metavar="DIR", help="for features (default: $MINISPEECH_CACHE or ~/.cache/minispeech)")
    add("--preset", choices=("small", "paper"), help="sizes and recipe (default: small, with the sizes of --init)")
    add("--set", **SETTINGS, metavar="NAME=VALUE", help="keywords of the model's constructor (default: the preset's)")
    add("--init", type=Path, metavar="CHECKPOINT", help="fine-tune these weights (default: random ones)")

    add = flags.add_argument_group("budget: the first limit reached ends the run").add_argument
    add("--epochs", type=COUNT, help="passes over the data (default: no limit)")
    add("--steps", type=COUNT, help="updates; the default holds when no limit is given")
    add("--minutes", type=POSITIVE, help="for the whole process (default: no limit; 1 on the demo corpus)")

    add = flags.add_argument_group("optimisation").add_argument
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, default="adam", help="the update rule")
    add("--lr", type=POSITIVE, default=1e-3, help="the peak learning rate")
    add("--momentum", type=number(float, 0, 0.9999), default=0.9, help="momentum, or Adam's first beta")
    add("--beta2", type=number(float, 0, 0.9999), default=0.999, help="Adam's second beta")
    add("--eps", type=POSITIVE, default=1e-8, help="Adam's epsilon")
    add("--weight-decay", type=SIZE, default=0.0, help="decoupled for adamw and soap, L2 for the rest")
    add("--warmup-steps", type=WHOLE, default=50, help="updates of linear warm-up, at most a tenth of the budget")
    add("--decay", choices=DECAYS, default="cosine", help="how the rate falls after warm-up")
    add("--decay-factor", type=SHARE, default=0.5, help="multiplies the rate at each milestone or step")
    add("--decay-every", type=COUNT, default=100_000, metavar="STEPS", help="updates between drops of --decay step")
    add("--milestones", type=SHARE, nargs="+", default=[0.5, 0.75], metavar="SHARE", help="shares of the budget")
    add("--clip-norm", type=SIZE, default=1.0, help="the largest gradient norm; 0 is off")
    add("--clip-value", type=SIZE, default=0.0, help="the largest gradient element, after --clip-norm; 0 is off")
    add("--accumulate", type=COUNT, default=1, metavar="BATCHES", help="batches in an update, on each rank")

    add = flags.add_argument_group("machine").add_argument
    add("--device", type=device, default="auto", help="cpu, cuda, cuda:N or mps; auto takes CUDA if there is one")
    add("--precision", choices=PRECISIONS, default="fp32", help="of the forward pass; fp16 scales the loss")
    add("--workers", type=WHOLE, help="processes that make batches (default: 0, or 1 for small keyword runs off CUDA)")
    add("--compile", action="store_true", help="torch.compile the model's loop-free layers (default: off)")
    add("--seed", type=WHOLE, default=0, help="for weights, batches and dropout")
    add("--deterministic", action="store_true", help="allow only repeatable GPU kernels (default: off)")

    add = flags.add_argument_group("validation, logs and checkpoints").add_argument
    add("--validate-every", type=WHOLE, metavar="STEPS", help="updates; 0, implied by --epochs, is each epoch")
    add("--validate-only", action="store_true", help="print the scores of last.pt or --resume (default: train)")
    add("--monitor", default=monitor, metavar="SCORE", help="the validation score that picks best.pt")
    add("--monitor-mode", choices=("min", "max"), help="which way is better (default: as suits the score)")
    add("--save-every", type=WHOLE, default=0, metavar="STEPS", help="updates between saves; 0 is validations only")
    add("--keep", type=WHOLE, default=2, metavar="N", help="how many of the newest step-N.pt stay")
    add("--resume", type=Path, metavar="CHECKPOINT", help="go on from this checkpoint (default: the newest in --out)")
    add("--log-every", type=COUNT, default=50, metavar="STEPS", help="updates between lines of log.jsonl")
    add("--tensorboard", action="store_true", help="also log to RUN/tensorboard (default: off)")
    return flags


def keep_freed_memory() -> None:
    """glibc hands each large tensor back to the kernel, and faulting it in again can cost a fifth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mmap_threshold, trim_threshold = -3, -1
        for option, size in (mmap_threshold, 2**25), (mmap_threshold, 2**30), (trim_threshold, 2**30):
            ctypes.CDLL(None).mallopt(option, size)  # an older glibc refuses the second, and keeps the first
        os.environ.update(MALLOC_MMAP_THRESHOLD_=str(2**25), MALLOC_TRIM_THRESHOLD_=str(2**30))  # for the workers


def parse(flags: argparse.ArgumentParser, argv: list[str] | None, task: str, recipes: Recipes) -> argparse.Namespace:
    """Parse, with the preset's recipe for defaults. A recipe is named `PRESET`, or `MODEL PRESET`."""
    for action in flags._actions:
        if action.help and "(default" not in action.help and action.dest != "help":
            values = {name: recipe.get(action.dest, action.default) for name, recipe in recipes.items()}
            each = [f"{value} for {name}" for name, value in values.items()]
            distinct = set(map(str, values.values()))
            action.help += f" (default: {', '.join(each if len(distinct) > 1 else distinct)})"
    given = flags.parse_args(argv)
    name = " ".join(filter(None, [getattr(given, "model", None), given.preset or "small"]))
    flags.set_defaults(**recipes[name])
    args = flags.parse_args(argv)
    if given.steps is None and (args.epochs or args.minutes or not args.data):
        args.steps, args.minutes = None, args.minutes or (None if args.epochs else 1.0)
    if given.validate_every is None and args.epochs:
        args.validate_every = 0
    if given.workers is None:
        args.workers = 0 if pick_device(args.device).type == "cuda" else args.workers or 0
    if args.tensorboard:
        optional("tensorboard", "tensorboard")
    args.task = task
    args.out = args.out or Path("runs") / (getattr(args, "model", task) + "-demo" * (not args.data))
    if args.out.is_file():
        flags.error(f"--out {args.out} is a file; give a folder")
    args.cache = args.cache or cache.default_folder()
    torch.manual_seed(args.seed)
    torch.set_num_threads(max(torch.get_num_threads() - args.workers, 1))  # a thread without a core stalls the rest
    keep_freed_memory()
    return args


def data_device(args: argparse.Namespace) -> str:
    """Where mixtures and scenes are made: on a CUDA GPU, unless workers make them."""
    chosen = pick_device(args.device)
    return str(chosen) if chosen.type == "cuda" and not args.workers else "cpu"


def corpus(args: argparse.Namespace) -> Corpus:
    if args.data:
        return read_corpus(args.data)
    say("no --data: training on the demo corpus, which is synthetic speech and no good for real audio")
    return read_corpus(demo.write(args.cache / "demo"))


def sizes(
    args: argparse.Namespace, model: type, presets: Recipes, inherited: Mapping[str, Any] | None, **fixed: Any
) -> dict[str, Any]:
    """Every keyword of `model`: the preset's or those `inherited` from --init, then --set, then the `fixed`."""
    defaults = {name: p.default for name, p in inspect.signature(model).parameters.items() if name not in fixed}
    chosen = defaults | dict(inherited if inherited and not args.preset else presets[args.preset or "small"])
    for name, value in args.set or []:
        if name not in defaults:
            cause = "the data decide it" if name in fixed else f"{model.__name__} has no such setting"
            raise InputError(f"--set {name}: {cause}; choose from {', '.join(defaults)}")
        kind = type(defaults[name])
        if not isinstance(value, (int, float) if kind is float else kind) or (kind in (int, float) and value < 0):
            raise InputError(f"--set {name}={value}: give a value like the present one, {chosen[name]!r}")
        chosen[name] = value
    try:
        with torch.random.fork_rng([]), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if args.set and not all(weight.numel() for weight in model(**chosen | fixed).parameters()):
                raise ValueError("a size is 0")
    except (ValueError, RuntimeError, ZeroDivisionError) as error:
        raise InputError(f"--set: these settings make no {model.__name__} ({error})") from None
    return chosen | fixed


def compile_parts(parts: Iterable[nn.Module]) -> None:
    """For --compile. Validation stays eager, so that its other mode and shapes cost no compiling."""
    for convolution in (torch.conv1d, torch.conv2d):  # Inductor would compile their gradients anew for each length
        with contextlib.suppress(RuntimeError):  # it was left out before
            torch._dynamo.disallow_in_graph(convolution)
    warnings.filterwarnings("ignore", "Dynamo does not know how to trace the builtin .*conv")

    def switching(part: nn.Module) -> Callable[..., Any]:
        eager, compiled = part.forward, torch.compile(part.forward, dynamic=True)
        return lambda *inputs: (compiled if part.training else eager)(*inputs)

    for part in parts:
        part.forward = switching(part)


def optimization(
    args: argparse.Namespace, model: nn.Module
) -> tuple[torch.optim.Optimizer, Callable[[int, float], float]]:
    optimizer = make_optimizer(model, args.optimizer, args.lr, args.momentum, args.weight_decay, args.beta2, args.eps)
    return optimizer, make_schedule(args.decay, args.warmup_steps, args.decay_factor, args.milestones, args.decay_every)


def trainer_options(args: argparse.Namespace) -> dict[str, Any]:
    names = """out task epochs steps minutes device precision accumulate clip_norm clip_value seed deterministic workers
        validate_every validate_only monitor save_every log_every keep resume tensorboard""".split()
    rises = args.monitor.endswith(("accuracy", "si_sdri", "alignment", "perplexity", "codes_in_use"))
    higher = args.monitor_mode == "max" if args.monitor_mode else rises
    options = {name: getattr(args, name) for name in names}
    return dict(options, higher_is_better=higher, started=STARTED, notes={"flags": vars(args)})


def how_to_use(command: str, args: argparse.Namespace, *rest: object) -> str:
    words = [sys.executable, "-m", "minispeech", command, args.out / "best.pt", *rest]
    return f"use it: {shlex.join(map(str, words))}"
