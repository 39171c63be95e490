"""Check every model on a device, with no network: python -m benchmarks.devices --device cuda

For each model and precision, a few steps must agree with the CPU's in fp32, the run must resume, and each command must
work on its checkpoint. Prints a JSON line for each, with the steps a second, and exits 1 if any fails.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch.overrides import TorchFunctionMode

from benchmarks import runs
from benchmarks.runs import MODELS, Log, Model, Places
from minispeech import checkpoint, flags

TOLERANCES = {"fp32": 0.02, "bf16": 0.1, "fp16": 0.1}  # relative; cuDNN's fp32 convolutions round to TF32
COMPARED_STEPS = 4
FP16_LOSS_SCALE = 256.0  # from its usual start the first updates overflow and are skipped, so none could be compared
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


def train(model: Model, out: Path, places: Places, device: str, precision: str, steps: int) -> Log:
    command = f"{model.script} {model.small_batches} --device {device} --precision {precision} --steps {steps}"
    with mock.patch("torch.amp.GradScaler", functools.partial(torch.amp.GradScaler, init_scale=FP16_LOSS_SCALE)):
        return runs.train(command, out, places)


def gap(rows: Log, reference: Log) -> float:
    """The largest relative difference: of the first gradient's norm, and of the losses of each step."""
    if "grad_norm" not in rows[0]:  # the update was skipped
        return math.inf
    gaps = [abs(rows[0]["grad_norm"] / reference[0]["grad_norm"] - 1)]
    for row, expected in zip(rows, reference, strict=True):
        for name in (name for name in expected if name.endswith("loss")):
            scale = max(abs(expected[name]), 1.0)  # a loss in logarithms passes through 0
            gaps.append(math.inf if row[name] is None else abs(row[name] - expected[name]) / scale)
    return max(gaps)


def check(model: Model, out: Path, places: Places, device: str, precision: str, reference: Log) -> dict[str, Any]:
    with CpuDraws():
        rows = train(model, out, places, device, precision, COMPARED_STEPS)
    difference = gap(rows, reference)

    # Resume with the device's own random numbers, and time those steps.
    affordable = int(TIMED_S / rows[-1]["step_seconds"])
    steps = COMPARED_STEPS + min(max(affordable, MIN_TIMED_STEPS), MAX_TIMED_STEPS)
    resumed = train(model, out, places, device, precision, steps)
    resumes = resumed[:COMPARED_STEPS] == rows and checkpoint.load(out / "last.pt")["step"] == steps

    # The commands always work in fp32, so the slow one is tried on one checkpoint.
    places = places | dict(best=out / "best.pt", out=out / "output")
    runs.run(f"{model.use} --device {device}", places)
    if precision == "fp32":
        corpus = "{data}" if model.use.startswith(("encode", "separate", "spot")) else "{voice}"
        runs.run(f"evaluate {{best}} --data {corpus} --device {device}", places)
    return dict(
        ok=resumes and difference <= TOLERANCES[precision],
        gap=difference,
        tolerance=TOLERANCES[precision],
        resumes=resumes,
        steps_per_second=runs.steps_per_second(resumed[COMPARED_STEPS:]),
    )


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=flags.device, default="cpu", help="cpu, cuda, cuda:N or mps (default: cpu)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="(default: all)")
    parser.add_argument("--precisions", nargs="+", choices=TOLERANCES, default=TOLERANCES, help="(default: all)")
    args = parser.parse_args(argv)

    all_ok = True
    with runs.scratch(phrases=2, keywords=1) as places:
        for name in args.models:
            with CpuDraws():
                reference = train(MODELS[name], places["root"] / name, places, "cpu", "fp32", COMPARED_STEPS)
            for precision in args.precisions:
                out = places["root"] / f"{name}-{precision}"
                try:
                    result = check(MODELS[name], out, places, args.device, precision, reference)
                except RuntimeError as error:
                    result = dict(ok=False, error=str(error))
                all_ok &= result["ok"]
                runs.report(model=name, device=args.device, precision=precision, **result)
    if not all_ok:
        sys.exit(1)


if __name__ == "__main__":
    main()
