"""The flags that the training scripts share. `script.Run` turns them into a corpus, an optimiser and a Trainer."""

import argparse
import time
from pathlib import Path
from typing import Any

from .arguments import Parser, device, number, setting
from .data import cache
from .errors import optional
from .optim import DECAYS, OPTIMIZERS
from .recipes import Recipes, choose_recipe, find_resumed
from .training.precision import PRECISIONS
from .training.ranks import Ranks, pick_device, refuse_a_shared_gpu

__all__ = ["COUNT", "POSITIVE", "SETTINGS", "SHARE", "SIZE", "WHOLE", "number", "parse", "parser"]

# Types for `add_argument`.
COUNT = number(int, 1)
WHOLE = number(int, 0)
POSITIVE = number(float, 0, above=True)
SIZE = number(float, 0)
SHARE = number(float, 0, 1)
SETTINGS = dict[str, Any](type=setting, nargs="+", action="extend")  # keywords, for any number of NAME=VALUE

DEMO_MINUTES = 1.0
MAX_WORKERS = 256
MAX_ACCUMULATE = 100_000
MAX_IMPORT_S = 30  # a process that has worked for longer is a notebook, and that work is not ours
_process_began = [time.monotonic() - min(time.process_time(), MAX_IMPORT_S)]  # the first command takes it


def parser(description: str | None, monitor: str) -> argparse.ArgumentParser:
    """A parser of the shared flags, for a script to add its own to. `monitor` is the score that picks best.pt."""
    flags = Parser(description=description, allow_abbrev=False)
    add = flags.add_argument_group("data and model").add_argument
    add("--data", type=Path, nargs="+", metavar="CORPUS", help="folders or lists of audio (default: the demo corpus)")
    add("--valid", type=Path, nargs="+", metavar="CORPUS", help="validation audio (default: a held-out part of --data)")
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
    add(
        "--accumulate",
        type=number(int, 1, MAX_ACCUMULATE),
        default=1,
        metavar="BATCHES",
        help="batches in an update, on each rank",
    )

    add = flags.add_argument_group("machine").add_argument
    add("--device", type=device, default="auto", help="cpu, cuda, cuda:N or mps; auto takes CUDA if there is one")
    add("--precision", choices=PRECISIONS, default="fp32", help="of the forward pass; fp16 scales the loss")
    add(
        "--workers",
        type=number(int, 0, MAX_WORKERS),
        help="processes that make batches (default: 0, or the preset's off CUDA)",
    )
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


def parse(flags: argparse.ArgumentParser, argv: list[str] | None, task: str, recipes: Recipes) -> argparse.Namespace:
    """Parse `argv`, or the command line if it is None. Flags that are not given come from the preset's recipe.

    `recipes` maps "small" and "paper" to defaults by their argparse names; with a --model flag the keys are
    "MODEL PRESET". A resumed run keeps the recipe that it began with. `args.given` holds the names of the flags that
    were typed with a value.
    """
    is_whole_process = argv is None and _process_began
    started = _process_began.pop() if is_whole_process else time.monotonic()
    _add_defaults_to_help(flags, recipes)
    args = flags.parse_args(argv)
    args.task = task
    args.started = started

    name = getattr(args, "model", task)
    args.out = args.out or Path("runs") / (name if args.data else f"{name}-demo")
    if args.out.is_file():
        flags.error(f"--out {args.out} is a file; give a folder")
    args.cache = args.cache or cache.default_folder()
    if args.tensorboard:
        optional("tensorboard", "tensorboard")

    refuse_a_shared_gpu(args.device)
    args.resumed = Ranks(pick_device(args.device)).from_first(lambda: find_resumed(args))
    args.recipe = choose_recipe(args, recipes)
    if args.resumed:
        args.preset = args.recipe["preset"]
    for flag, value in args.recipe["defaults"].items():
        if flag not in args.given and getattr(args, flag, None) == flags.get_default(flag):
            setattr(args, flag, value)
    _settle_implied_flags(args)
    return args


def _add_defaults_to_help(flags: argparse.ArgumentParser, recipes: Recipes) -> None:
    for action in flags._actions:
        if not action.help or "(default" in action.help or action.dest == "help":
            continue
        values = {name: str(recipe.get(action.dest, action.default)) for name, recipe in recipes.items()}
        defaults = list(set(values.values()))
        if len(defaults) > 1:
            defaults = [f"{value} for {name}" for name, value in values.items()]
        action.help += f" (default: {', '.join(defaults)})"


def _settle_implied_flags(args: argparse.Namespace) -> None:
    if not args.data and not (args.epochs or args.minutes or "steps" in args.given):
        args.minutes = DEMO_MINUTES
    if (args.epochs or args.minutes) and "steps" not in args.given:
        args.steps = None
    if args.epochs and "validate_every" not in args.given:
        args.validate_every = 0
    if "workers" not in args.given:
        args.workers = 0 if pick_device(args.device).type == "cuda" else args.workers or 0
