"""Kill each script at random moments, and check that it ends as an unbroken run does: python -m benchmarks.kills"""

import argparse
import random
import re
import subprocess
import sys
import time
from pathlib import Path

import torch

from benchmarks import runs
from benchmarks.runs import MODELS

SHARED_FLAGS = "--data {data} --workers 0 --save-every 2 --validate-every 25 --log-every 1"


def kill_after(command: list[str], step: int) -> None:
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        for line in process.stderr or ():
            logged = re.match(r"train step (\d+)", line)
            if logged and int(logged[1]) >= step:
                break
        time.sleep(random.uniform(0, 0.05))  # into a step, a validation or a save
        process.kill()


def same_weights(first: Path, second: Path) -> bool:
    expected = torch.load(first, weights_only=True)["model"]
    found = torch.load(second, weights_only=True)["model"]
    return all(torch.equal(expected[name], found[name]) for name in expected)


def trial(command: list[str], folder: Path, kills: int, steps: int) -> dict[str, object]:
    whole = folder / "whole"
    killed = folder / "killed"
    subprocess.run([*command, "--out", str(whole)], check=True, capture_output=True)
    saved_steps = []
    for target in sorted(random.sample(range(1, steps), kills)):
        kill_after([*command, "--out", str(killed)], target)
        last = killed / "last.pt"
        saved_steps.append(torch.load(last, weights_only=True)["step"] if last.exists() else 0)
    subprocess.run([*command, "--out", str(killed)], check=True, capture_output=True)
    identical = all(same_weights(whole / name, killed / name) for name in ("last.pt", "best.pt"))
    return dict(identical=identical, killed_after_step=saved_steps)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="for each script (default: 20)")
    parser.add_argument("--steps", type=int, default=120, help="in each run (default: 120)")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS, help="(default: all)")
    args = parser.parse_args()
    results = []
    with runs.scratch(phrases=4, keywords=2) as places:
        for name in args.models:
            script, small_batches, _ = MODELS[name]
            command = runs.words(f"-m {script} {small_batches} {SHARED_FLAGS} --steps {args.steps}", places)
            results.append(trial([sys.executable, *command], places["root"] / name, args.kills, args.steps))
            runs.report(model=name, **results[-1])
    sys.exit(not all(result["identical"] for result in results))


if __name__ == "__main__":
    main()
