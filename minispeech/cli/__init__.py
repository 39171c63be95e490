"""Put a checkpoint to work. To train one, see the minispeech-train-* commands."""

import argparse

from .. import __version__
from ..arguments import Parser
from ..errors import clean_exit
from . import evaluate, export, plot
from .tasks import TASKS


def parser() -> argparse.ArgumentParser:
    """A command is a module of this package: its docstring is the summary, and it has `add_flags` and `run`."""
    top = Parser("minispeech", description=__doc__)
    top.add_argument("--version", action="version", version=__version__)
    commands = top.add_subparsers(required=True, metavar="COMMAND")
    for module in (*TASKS.values(), evaluate, plot, export):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__, allow_abbrev=False)
        command.set_defaults(run=module.run, command=name)
        module.add_flags(command)
    return top


@clean_exit()
def main(argv: list[str] | None = None) -> None:
    args = parser().parse_args(argv)
    args.run(args)
