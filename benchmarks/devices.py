"""Check every model on a device, with no network: python -m benchmarks.devices --device cuda

For each model and precision, a few steps must agree with the CPU's in fp32, the run must resume, and each command must
work on its checkpoint. Prints a JSON line for each, with the steps a second, and exits 1 if any fails.
"""

import argparse
import contextlib
import importlib
import io
import json
import math
import shlex
import statistics
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from minispeech import arguments, checkpoint
from minispeech.data import demo
from minispeech.training import update
from minispeech.training.batches import Feeder
from minispeech.training.logs import read_log


class Model(NamedTuple):
    """The command that trains a model, and those that use it.

    In them {data} is a corpus, {voice} one speaker's part of it, {wav} a recording, {out} a new folder, and {best} the
    run's checkpoint. The name of a model above, as in {cpc}, is that model's checkpoint.
    """

    train: str
    uses: tuple[str, ...]


EVALUATE = "evaluate {best} --data {data}"
EVALUATE_VOICE = "evaluate {best} --data {voice}"
SYNTHESIZE = "synthesize {best} --text salo --speaker v1 --out {out}"
MODELS = {  # the small presets, in small batches
    "cpc": Model("train_cpc --batch-speakers 4 --crop-frames 64", ("encode {best} {wav} --out {out}", EVALUATE)),
    "dcnet": Model("train_dcnet --batch-size 2 --seconds 1", ("separate {best} {wav} --out {out}", EVALUATE)),
    "tacotron": Model("train_tts --batch-frames 300", (SYNTHESIZE, EVALUATE_VOICE)),
    "diffspeech": Model(
        "train_tts --model diffspeech --batch-frames 300 --diffusion-share 0.5", (SYNTHESIZE, EVALUATE_VOICE)
    ),
    "kws": Model(
        "train_kws --from-scratch --keywords minami --batch-size 2 --valid-batches 1", ("spot {best} {wav}", EVALUATE)
    ),
    "vocoder": Model("train_vocoder --batch-size 2", ("vocode {best} {wav} --out {out}", EVALUATE_VOICE)),
    "vc": Model(
        "train_vc --units {cpc} --batch-size 2", ("convert {best} {wav} --speaker v2 --out {out}", EVALUATE_VOICE)
    ),
}
TOLERANCES = {"fp32": 0.02, "bf16": 0.1, "fp16": 0.1}  # relative; cuDNN's fp32 convolutions round to TF32
COMPARED_STEPS = 4
FP16_LOSS_SCALE = (
    2.0**8
)  # from its usual start the first updates overflow and are skipped, and nothing could be compared
INTERRUPTED = (130, 143)  # the exit codes after Ctrl-C and SIGTERM
TIMED_S = 1.0
MIN_TIMED_STEPS, MAX_TIMED_STEPS = 2, 50


class CpuDraws(TorchFunctionMode):
    """Draws random numbers on the CPU, so that every device gets the same dropout, noise and negatives."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        kwargs = dict(kwargs or {})
        if name in ("rand", "randn", "randint", "randperm") and kwargs.get("generator") is None:
            device = kwargs.pop("device", None)
            dtype = kwargs.pop("dtype", None)
            return function(*args, **kwargs).to(device=device, dtype=dtype)
        if name in ("rand_like", "randn_like", "uniform_", "normal_", "bernoulli_") and args:
            drawn = function(torch.empty(args[0].shape), *args[1:], **kwargs)
            return args[0].copy_(drawn) if name.endswith("_") else drawn.to(args[0])
        if name in ("dropout", "dropout1d", "dropout2d"):
            mask = function(torch.ones(args[0].shape), *args[1:], **kwargs)
            return args[0] * mask.to(args[0])
        return function(*args, **kwargs)


def run(command: str, places: dict[str, Path]) -> None:
    """Run a script, or else a command of minispeech, in this process. What it prints is shown only if it fails."""
    name, *words = (word.format(**places) for word in shlex.split(command))
    is_script = name.startswith("train_")
    main = importlib.import_module(name if is_script else "minispeech.cli").main
    printed = io.StringIO()
    try:
        with contextlib.redirect_stdout(printed), contextlib.redirect_stderr(printed):
            main(words if is_script else [name, *words])
    except (Exception, SystemExit) as error:
        if isinstance(error, SystemExit) and error.code in INTERRUPTED:
            raise
        print(printed.getvalue(), file=sys.stderr)
        raise RuntimeError(f"{name}: {error!r}") from error


def train(model: Model, places: dict[str, Path], device: str, precision: str, steps: int) -> list[dict[str, Any]]:
    """Train or resume, and give a row of the log for each step."""
    flags = f"--device {device} --precision {precision} --steps {steps} --workers 0 --log-every 1 --keep 0"
    validation = Feeder.validation

    def one_batch(feeder: Feeder, source: Any, at_most: int | None) -> Iterator[Any]:  # more would only take time
        return validation(feeder, source, at_most=1)

    with (
        mock.patch.object(update, "MAX_LOSS_SCALE", FP16_LOSS_SCALE),
        mock.patch.object(Feeder, "validation", one_batch),
    ):
        run(f"{model.train} {flags} --data {{data}} --out {{run}}", places)
    return [row for row in read_log(places["run"]) if row["split"] == "train"]


def gap(rows: list[dict[str, Any]], reference: list[dict[str, Any]]) -> float:
    """The largest relative difference: of the first gradient's norm, and of the losses of each step."""
    if "grad_norm" not in rows[0]:  # the update was skipped
        return math.inf
    gaps = [abs(rows[0]["grad_norm"] / reference[0]["grad_norm"] - 1)]
    for row, expected in zip(rows, reference, strict=True):
        for name in (name for name in expected if name.endswith("loss")):
            scale = max(abs(expected[name]), 1.0)  # a loss in logarithms passes through 0
            gaps.append(math.inf if row[name] is None else abs(row[name] - expected[name]) / scale)
    return max(gaps)


def check(
    model: Model, places: dict[str, Path], device: str, precision: str, reference: list[dict[str, Any]]
) -> dict[str, Any]:
    with CpuDraws():
        rows = train(model, places, device, precision, COMPARED_STEPS)
    difference = gap(rows, reference)

    # Resume with the device's own random numbers, and time those steps.
    affordable = int(TIMED_S / rows[-1]["step_seconds"])
    steps = COMPARED_STEPS + min(max(affordable, MIN_TIMED_STEPS), MAX_TIMED_STEPS)
    resumed = train(model, places, device, precision, steps)
    step_s = statistics.median(row["step_seconds"] for row in resumed[COMPARED_STEPS:])
    resumes = resumed[:COMPARED_STEPS] == rows and checkpoint.load(places["run"] / "last.pt")["step"] == steps

    # The commands always work in fp32, so the slow one is tried on one checkpoint.
    commands = [command for command in model.uses if precision == "fp32" or not command.startswith("evaluate")]
    for index, command in enumerate(commands):
        outputs = dict(best=places["run"] / "best.pt", out=places["run"] / f"output-{index}")
        run(f"{command} --device {device}", places | outputs)
    return dict(
        ok=resumes and difference <= TOLERANCES[precision],
        gap=float(f"{difference:.2g}"),
        tolerance=TOLERANCES[precision],
        resumes=resumes,
        steps_per_second=float(f"{1 / step_s:.3g}"),
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--device", type=arguments.device, default="cpu", help="cpu, cuda, cuda:N or mps (default: cpu)"
    )
    parser.add_argument("--models", nargs="+", choices=MODELS, default=list(MODELS), help="(default: all)")
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=list(TOLERANCES), help="(default: all)")
    args = parser.parse_args(argv)

    results = []
    with tempfile.TemporaryDirectory() as scratch, mock.patch.dict("os.environ", MINISPEECH_CACHE=f"{scratch}/cache"):
        data = demo.write(Path(scratch, "data"), phrases=2, keywords=1)
        places = dict(data=data, voice=data / "v1", wav=min(data.rglob("*.wav")))
        for name, model in MODELS.items():
            is_needed = any(f"{{{name}}}" in str(MODELS[chosen]) for chosen in args.models)
            if name not in args.models and not is_needed:
                continue
            with CpuDraws():
                reference = train(model, places | dict(run=Path(scratch, name)), "cpu", "fp32", COMPARED_STEPS)
            places[name] = Path(scratch, name, "best.pt")
            for precision in args.precisions if name in args.models else ():
                folder = Path(scratch, f"{name}-{precision}")
                try:
                    result = check(model, places | dict(run=folder), args.device, precision, reference)
                except RuntimeError as error:
                    result = dict(ok=False, error=str(error))
                results.append(result)
                print(json.dumps(dict(model=name, device=args.device, precision=precision, **result)), flush=True)
    if not all(result["ok"] for result in results):
        sys.exit(1)


if __name__ == "__main__":
    main()
