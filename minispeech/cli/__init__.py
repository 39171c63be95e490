"""Put a checkpoint to work. To train one, see the minispeech-train-* commands."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path

from .. import __version__, pretrained
from ..errors import InputError, clean_exit, omissions
from ..plot import plot_runs
from . import common, convert, encode, export, separate, spot, synthesize, vocode

# Each module is the command for its task's checkpoints: its docstring is the summary, and it has `add_flags` and `run`.
# It also has `evaluate`, which gives their scores, and `EVALUATE_FLAGS`, the flags that this reads.
TASKS = {"cpc": encode, "dcnet": separate, "tts": synthesize, "kws": spot, "vocoder": vocode, "vc": convert}
TASK_FLAGS = {flag: option for module in TASKS.values() for flag, option in module.EVALUATE_FLAGS.items()}


def evaluate(args: argparse.Namespace) -> None:
    """Print a checkpoint's standard scores, as JSON."""
    task = pretrained.load(args.checkpoint, args.task)["task"]
    if task not in TASKS:
        raise InputError(f"{args.checkpoint}: a {task} checkpoint; evaluate scores {', '.join(TASKS)}")
    module = TASKS[task]
    for flag in TASK_FLAGS.keys() - module.EVALUATE_FLAGS:
        if getattr(args, flag.removeprefix("--").replace("-", "_")) is not None:
            raise InputError(f"{args.checkpoint}: a {task} checkpoint, which {flag} is not for")
    print(json.dumps(module.evaluate(args)))


def plot(args: argparse.Namespace) -> None:
    """Draw and compare training curves."""
    out = args.out or args.runs[0] / "curves.png"
    common.check_outputs(args, [out])
    plot_runs(args.runs, out)
    print(out)


def parser() -> argparse.ArgumentParser:
    top = argparse.ArgumentParser("minispeech", description=__doc__)
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")

    def command(name: str, summary: str | None, run: Callable[[argparse.Namespace], None]) -> argparse.ArgumentParser:
        one = commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)
        one.set_defaults(run=run)
        return one

    for module in (*TASKS.values(), export):
        module.add_flags(command(module.__name__.rpartition(".")[2], module.__doc__, module.run))

    add = command("evaluate", evaluate.__doc__, evaluate).add_argument
    add("checkpoint", **common.CHECKPOINT)
    add("--data", type=Path, required=True, metavar="CORPUS", help="what to score; only its test split if it has one")
    add("--task", choices=TASKS, help="which model is meant by shipped (default: the checkpoint's)")
    add("--device", **common.DEVICE)
    add("--cache", type=Path, metavar="DIR", help="separation and speech: for features (default: the scripts')")
    for flag, option in TASK_FLAGS.items():
        add(flag, **option)
    add("--overwrite", **common.OVERWRITE)

    add = command("plot", plot.__doc__, plot).add_argument
    add("runs", type=Path, nargs="+", metavar="RUN", help="a run folder")
    add("--out", type=Path, metavar="PNG", help="the picture (default: curves.png in the first run)")
    add("--overwrite", **common.OVERWRITE)
    return top


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parser().parse_args(argv)
    omissions.clear()
    args.run(args)
    if omissions:
        raise InputError(f"{len(omissions)} left out, as told above; the rest is done")
