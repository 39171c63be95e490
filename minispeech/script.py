"""What a training script's flags turn into: its corpora, model config, optimiser and Trainer. See train_cpc.py."""

import argparse
import inspect
import shlex
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import NoneType
from typing import Any

import torch
from torch import nn

from . import checkpoint
from .data import demo
from .data.cache import default_folder
from .data.corpus import Corpus, read_corpora
from .errors import InputError, warn
from .optim import make_optimizer, make_schedule
from .trainer import Trainer, pick_device

# The endings of the scores' names for which higher is better, and for which lower is.
RISING = ("accuracy", "si_sdri", "alignment", "perplexity", "codes_in_use")
FALLING = ("loss", "error", "spectral", "miss_percent")
# What --set takes for a keyword, where that is more than its default's type.
SETTABLE_AS: dict[type, Any] = {float: (int, float), tuple: (tuple, list), NoneType: object}
TRAINER_FLAGS = """out task epochs steps minutes device precision accumulate clip_norm clip_value seed deterministic
    workers validate_every validate_only monitor save_every log_every keep resume tensorboard""".split()


class Run:
    """One training command, made from the result of `flags.parse`. Making it seeds torch.

    `start` is the checkpoint of the run that is being resumed, or else that of --init, or else None. A script may put
    shipped weights in `args.start` first, as train_kws.py does. `inherited` is the config of `start`, and `resuming`
    tells the first case from the others. `data_device` is where to make batches that are computed: a CUDA GPU, unless
    workers make them. `fixed_shapes` says that batches come in few sizes, so that cuDNN can time its kernels on each.
    """

    def __init__(self, args: argparse.Namespace, *, fixed_shapes: bool = False) -> None:
        if not (args.monitor_mode or args.monitor.endswith(RISING + FALLING)):
            raise InputError(f"--monitor {args.monitor}: say which way is better, with --monitor-mode min or max")
        self._args = args
        self.resuming: bool = args.resuming
        self.start: dict[str, Any] | None = args.start
        self.inherited: dict[str, Any] = args.start["config"] if args.start else {}
        device = pick_device(args.device)
        self.data_device = str(device) if device.type == "cuda" and not args.workers else "cpu"
        torch.backends.cudnn.benchmark = fixed_shapes and not args.deterministic  # timings may pick other kernels
        torch.manual_seed(args.seed)
        torch.set_num_threads(max(torch.get_num_threads() - args.workers, 1))  # a thread without a core stalls the rest

    def corpora(self) -> tuple[Corpus, Corpus | None]:
        """Those after --data as one, or else the demo corpus; and those after --valid, which are never trained on."""
        args = self._args
        if not args.data:
            warn("no --data: training on the demo corpus, which is synthetic speech and no good for real audio")
        corpus = read_corpora(args.data or [demo.write((args.cache or default_folder()) / "demo")])
        if not args.valid:
            return corpus, None
        valid = read_corpora(args.valid)
        return corpus.without(valid), valid

    def model_config(self, model: type, presets: Mapping[str, Mapping[str, Any]], **from_data: Any) -> dict[str, Any]:
        """Every keyword of the class `model`: the preset's, then --set, then those that the data decide.

        A resumed run has its own in place of the preset's. So has --init, unless --preset is given.
        """
        args = self._args
        keywords = [one for kind in reversed(model.__mro__) for one in inspect.signature(kind).parameters.values()]
        defaults = {one.name: one.default for one in keywords if one.default is not one.empty}
        config = {**defaults, **(self.inherited["model"] if args.keeps_sizes else presets[args.preset])}
        for name, value in args.set:
            if name not in defaults or name in from_data:
                raise InputError(f"--set {name}: unknown, or the data decide it; choose from {', '.join(defaults)}")
            kind = type(defaults[name])
            if not isinstance(value, SETTABLE_AS.get(kind, kind)):
                raise InputError(f"--set {name}={value}: give a value like the present one, {config[name]!r}")
            config[name] = value
        config |= from_data

        # A trial, so that settings which make no model end in one line. It leaves the seeded generator as it was.
        with checkpoint.opening("--set" if args.set else args.init or args.out), torch.random.fork_rng([]):
            if not all(weight.numel() for weight in model(**config).parameters()):
                raise ValueError("a size is 0")
        return config

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """The optimiser that the flags ask for."""
        args = self._args
        return make_optimizer(
            model,
            args.optimizer,
            lr=args.lr,
            momentum=args.momentum,
            beta2=args.beta2,
            eps=args.eps,
            weight_decay=args.weight_decay,
        )

    def schedule(self, **changes: Any) -> Callable[[int, float], float]:
        """The schedule that the flags ask for. `changes` are keywords of `optim.make_schedule`."""
        args = self._args
        options = {
            "decay": args.decay,
            "warmup_steps": args.warmup_steps,
            "initial": args.initial_lr / args.lr,
            "factor": args.decay_factor,
            "milestones": args.milestones,
            "every_steps": args.decay_every,
        }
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
        return Trainer(
            model,
            optimizer,
            schedule,
            config=config,
            rows=rows,
            init=args.start,
            higher_is_better=args.monitor_mode == "max" if args.monitor_mode else args.monitor.endswith(RISING),
            # A checkpoint is handed on, so the user's paths go only into config.json.
            flags={name: value for name, value in args.settled.items() if not _is_path(value)},
            notes={"flags": args.settled},
            **{name: getattr(args, name) for name in TRAINER_FLAGS},
        )

    def how_to_use(self, command: str, *arguments: object, lead: str = "use it:") -> str:
        """A line for the end of a run: `minispeech COMMAND RUN/best.pt ARGUMENTS`, quoted for this system's shell."""
        words = map(str, (sys.executable, "-m", "minispeech", command, self._args.out / "best.pt", *arguments))
        quote = subprocess.list2cmdline if sys.platform == "win32" else shlex.join
        return f"{lead} {quote(words)}"


def _is_path(value: Any) -> bool:
    return any(map(_is_path, value)) if isinstance(value, list) else isinstance(value, Path)
