"""What a training script's flags turn into: its corpus, sizes, optimiser and Trainer. train_cpc.py shows each."""

import argparse
import inspect
import shlex
import subprocess
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch import nn

from . import checkpoint, machine, upstream
from .data import demo
from .data.corpus import Corpus, read_corpora
from .errors import InputError, is_first_rank, say, warn_of_data
from .optim import make_optimizer, make_schedule
from .trainer import Trainer
from .training.folder import cannot_resume, differences
from .training.ranks import pick_device

__all__ = ["Run"]

MAX_SIZE = 1_000_000  # of a number after --set
RISING_SCORES = ("accuracy", "si_sdri", "alignment", "perplexity", "codes_in_use")  # for all others, lower is better
TRAINER_FLAGS = """out task epochs steps minutes started device precision accumulate clip_norm clip_value seed
    deterministic workers validate_every validate_only monitor save_every log_every keep resume tensorboard""".split()
NOT_FLAGS = ("given", "started", "resumed", "recipe")  # what `flags.parse` adds to them


class Run:
    """One training command, made from the result of `flags.parse`. Making it seeds torch.

    `inherited` is the config of the run that is being resumed, or else that of --init, or else empty. `resuming` tells
    the first case from the others. `data_device` is where to make batches that are computed: a CUDA GPU, unless
    workers make them.
    """

    def __init__(self, args: argparse.Namespace) -> None:
        self._args = args
        self._init: dict[str, Any] | None = None
        self._source = args.init  # of what is inherited
        self.resuming = args.resumed is not None
        self.inherited: dict[str, Any] = {}
        if self.resuming:
            self._source = args.resume or args.out
            self.inherited = args.resumed
            if "init" in args.given:
                self.warn(f"--init is not used, since {self._source} holds a run; to start afresh, give another --out")
        elif args.init:
            self._init = upstream.load(args.init, args.task)
            self.inherited = self._init["config"]

        device = pick_device(args.device)
        self.data_device = str(device) if device.type == "cuda" and not args.workers else "cpu"
        torch.manual_seed(args.seed)
        torch.set_num_threads(max(torch.get_num_threads() - args.workers, 1))  # a thread without a core stalls the rest
        machine.keep_freed_memory()

    def corpus(self) -> Corpus:
        """The corpora after --data as one, with their speakers kept apart. Without --data, the demo corpus."""
        if self._args.data:
            return read_corpora(self._args.data)
        if is_first_rank():
            say("no --data: training on the demo corpus, which is synthetic speech and no good for real audio")
        return read_corpora([demo.write(self._args.cache / "demo")])

    def valid_corpus(self) -> Corpus | None:
        """The corpora after --valid as one, or None if the script is to hold out a part of its own."""
        return read_corpora(self._args.valid) if self._args.valid else None

    def inherit(self, key: str, value: Any, *, flag: str | None = None) -> Any:
        """A setting that belongs with the weights: `inherited[key]` if there is one, and otherwise `value`.

        `key` may have dots, as in "features.rate". If `value` came from a `flag` such as "--features", and the user
        typed that flag, it is never dropped in silence: beside --init there is a warning, and a resumed run refuses.
        """
        kept: Any = self.inherited
        for part in key.split("."):
            if not isinstance(kept, dict) or part not in kept:
                return value
            kept = kept[part]
        unknown = kept.keys() - value.keys() if isinstance(kept, dict) and isinstance(value, dict) else ()
        if unknown or (isinstance(value, dict | str) and not isinstance(kept, type(value))):
            raise InputError(
                f"{self._source}: {key} holds {unknown or kept}, which this version does not know; upgrade"
            )
        typed = flag is not None and flag.removeprefix("--").replace("-", "_") in self._args.given
        changes = differences(kept, value, key) if typed else []
        if changes and self._args.init:
            self.warn(f"{flag} is not used, since the weights of {self._source} keep their own ({changes[0]})")
        elif changes:
            raise cannot_resume(self._source, changes)
        return kept

    def sizes(self, model: type, presets: Mapping[str, Mapping[str, Any]], **fixed: Any) -> dict[str, Any]:
        """Every keyword of the class `model`: the preset's, then --set, then those `fixed` by the data.

        A resumed run has its own in place of the preset's. So has --init, unless --preset is given.
        """
        args = self._args
        parameters = inspect.signature(model).parameters
        defaults = {name: parameter.default for name, parameter in parameters.items() if name not in fixed}
        inherits = self.resuming or (bool(self.inherited) and not args.preset)
        with checkpoint.opening(self._source or args.out):
            sizes = defaults | dict(self.inherited["model"] if inherits else presets[args.preset or "small"])

        before = dict(sizes)
        for name, value in args.set or []:
            if name not in defaults:
                cause = "the data decide it" if name in fixed else f"{model.__name__} has no such setting"
                raise InputError(f"--set {name}: {cause}; choose from {', '.join(defaults)}")
            if not _is_like(value, defaults[name]):
                limits = f", from 0 to {MAX_SIZE:,}" if type(defaults[name]) in (int, float) else ""
                raise InputError(f"--set {name}={value}: give a value like the present one, {sizes[name]!r}{limits}")
            sizes[name] = value
        changes = differences(before, sizes, "model")
        if self.resuming and changes:
            raise cannot_resume(self._source, changes)

        sizes |= fixed
        if changes or inherits:
            _try_sizes(model, sizes, blame="--set" if changes else self._source)
        return sizes

    def compile(self, parts: Iterable[nn.Module]) -> None:
        """Under --compile, run these layers through torch.compile while they train. Their tensors keep their names."""
        if self._args.compile:
            machine.compile_parts(parts)

    def optimizer(self, model: nn.Module, **changes: Any) -> torch.optim.Optimizer:
        """The optimiser that the flags ask for. `changes` are keywords of `optim.make_optimizer`."""
        args = self._args
        options = dict(name=args.optimizer, lr=args.lr, momentum=args.momentum, beta2=args.beta2)
        options |= dict(weight_decay=args.weight_decay, eps=args.eps)
        return make_optimizer(model, **options | changes)

    def schedule(self, **changes: Any) -> Callable[[int, float], float]:
        """The schedule that the flags ask for. `changes` are keywords of `optim.make_schedule`."""
        args = self._args
        options = dict(decay=args.decay, warmup_steps=args.warmup_steps, factor=args.decay_factor)
        options |= dict(milestones=args.milestones, every_steps=args.decay_every)
        return make_schedule(**options | changes)

    def trainer(
        self,
        model: nn.Module,
        optimizer: Any,
        schedule: Any,
        *,
        config: Mapping[str, Any],
        rows: Mapping[str, Sequence[str]] | None = None,
    ) -> Trainer:
        """A `Trainer` with these arguments, and all its others from the flags. It loads --init, or resumes."""
        args = self._args
        rises = args.monitor.endswith(RISING_SCORES)
        return Trainer(
            model,
            optimizer,
            schedule,
            config=self._across_readers(dict(config, recipe=args.recipe)),
            rows=rows,
            init=self._init,
            higher_is_better=args.monitor_mode == "max" if args.monitor_mode else rises,
            notes={"flags": {name: value for name, value in vars(args).items() if name not in NOT_FLAGS}},
            **{name: getattr(args, name) for name in TRAINER_FLAGS},
        )

    def _across_readers(self, config: dict[str, Any]) -> dict[str, Any]:
        """Let a run of version 0.1.0 resume, though its corpus may now be read more correctly than it was then.

        Such a run keeps its old digest under "data". Today's goes under "data_now", and may not change again.
        """
        old = self.inherited
        is_of_old_reader = "unrecorded" in old.get("recipe", {}) or "data_now" in old
        if not (self.resuming and is_of_old_reader and "data" in old and "data" in config):
            return config
        changes = differences(old["data"], config["data"], "data")
        if changes and "data_now" not in old:
            self.warn(
                f"{self._source}: goes on, though {changes[0]}. Either the corpus has changed, or version 0.1.0 "
                "read it differently. Validation scores before and after this step may not be comparable"
            )
        return config | dict(data=old["data"], data_now=config["data"]) if changes or "data_now" in old else config

    def warn(self, message: str) -> None:
        """Print a warning to standard error, once for all ranks."""
        warn_of_data(message)

    def how_to_use(self, command: str, *arguments: object) -> str:
        """A line for the end of a run: `minispeech COMMAND RUN/best.pt ARGUMENTS`, quoted for this system's shell."""
        words = [str(word) for word in (sys.executable, "-m", "minispeech", command, self._args.out / "best.pt")]
        words += [str(argument) for argument in arguments]
        quote = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        return f"use it: {quote(words)}"


def _is_like(value: Any, default: Any) -> bool:
    """Whether a value from --set is of the kind that the constructor takes."""
    if default is None:
        return True
    if type(default) is int:
        return type(value) is int and 0 <= value <= MAX_SIZE
    if type(default) is float:
        return type(value) in (int, float) and 0 <= value <= MAX_SIZE
    return isinstance(value, type(default))


def _try_sizes(model: type, sizes: Mapping[str, Any], blame: object) -> None:
    try:
        with torch.random.fork_rng([]), checkpoint.bounded_size(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            if not all(weight.numel() for weight in model(**sizes).parameters()):
                raise ValueError("a size is 0")
    except (ValueError, TypeError, RuntimeError, ArithmeticError, LookupError, AssertionError) as error:
        raise InputError(f"{blame}: these settings make no {model.__name__} ({checkpoint.one_line(error)})") from None
