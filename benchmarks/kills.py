"""Kill each script at random moments, and check that it ends as an unbroken run does: python -m benchmarks.kills"""

import argparse
import json
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

from minispeech.data import demo

SCRIPTS = {
    "cpc": "train_cpc.py --batch-speakers 4 --set channels=32",
    "dcnet": "train_dcnet.py --batch-size 4 --seconds 0.5 --set hidden=8 pitches=8",
    "tacotron": "train_tts.py --batch-frames 200 --set embedding_width=8 encoder_width=8 decoder_width=8",
    "diffspeech": "train_tts.py --model diffspeech --batch-frames 200 --set width=8 hidden_width=8 denoiser_width=8",
    "kws": "train_kws.py --keywords minami --workers 0 --batch-size 2 --epoch-batches 17 --valid-batches 1 --set "
    "width=16",
    "vocoder": "train_vocoder.py --batch-size 2 --crop-frames 12 --set width=8 pitch_width=8",
    "vc": "train_vc.py --units tests/checkpoints/format-1/cpc.pt --batch-size 2 --crop-frames 32 --set width=8",
}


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
    args = parser.parse_args()
    results = []
    with tempfile.TemporaryDirectory() as scratch:
        data = demo.write(Path(scratch, "data"), phrases=4, keywords=2)
        shared = ["--data", str(data), "--cache", f"{scratch}/cache", "--steps", str(args.steps)]
        shared += ["--save-every", "2", "--validate-every", "25", "--log-every", "1"]
        for name, script in SCRIPTS.items():
            command = [sys.executable, *script.split(), *shared]
            results.append(trial(command, Path(scratch, name), args.kills, args.steps))
            print(json.dumps({"model": name} | results[-1]), flush=True)
    sys.exit(not all(result["identical"] for result in results))


if __name__ == "__main__":
    main()
