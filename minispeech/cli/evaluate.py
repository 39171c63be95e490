"""Print a checkpoint's standard scores, as JSON."""

import argparse
import json
from pathlib import Path

from .. import upstream
from ..errors import InputError
from . import options
from .tasks import TASKS

TASK_FLAGS = {flag: option for module in TASKS.values() for flag, option in module.EVALUATE_FLAGS.items()}


def add_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("checkpoint", **options.CHECKPOINT)
    add("--device", **options.DEVICE)
    add("--data", type=Path, required=True, metavar="CORPUS", help="what to score; only its test split if it has one")
    add("--cache", type=Path, metavar="DIR", help="separation and speech: for features (default: the scripts')")
    for flag, option in TASK_FLAGS.items():
        add(flag, **option)
    add("--overwrite", **options.OVERWRITE)


def run(args: argparse.Namespace) -> None:
    task = upstream.load(args.checkpoint)["task"]
    if task not in TASKS:
        raise InputError(f"{args.checkpoint}: a {task} checkpoint; evaluate scores {', '.join(TASKS)}")
    for flag in TASK_FLAGS:
        owners = [name for name, module in TASKS.items() if flag in module.EVALUATE_FLAGS]
        given = getattr(args, flag.removeprefix("--").replace("-", "_")) is not None
        if given and task not in owners:
            raise InputError(f"{args.checkpoint}: a {task} checkpoint; {flag} is for {' and '.join(owners)}")
    print(json.dumps(TASKS[task].evaluate(args)))
