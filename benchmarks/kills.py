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
}


def trial(command: list[str], folder: Path, kills: int, steps: int) -> dict[str, object]:
    subprocess.run([*command, "--out", str(folder / "whole")], check=True, capture_output=True)
    command, killed_at = [*command, "--out", str(folder / "killed")], []
    for target in sorted(random.sample(range(1, steps), kills)):
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
            for line in process.stderr or ():
                if (logged := re.match(r"train step (\d+)", line)) and int(logged[1]) >= target:
                    break
            time.sleep(random.uniform(0, 0.05))  # into a step, a validation or a save
            process.kill()
        last = folder / "killed/last.pt"
        killed_at.append(torch.load(last, weights_only=True)["step"] if last.exists() else 0)
    subprocess.run(command, check=True, capture_output=True)
    pairs = [
        [torch.load(folder / run / name, weights_only=True)["model"] for run in ("whole", "killed")]
        for name in ("last.pt", "best.pt")
    ]
    return dict(identical=all(torch.equal(a[key], b[key]) for a, b in pairs for key in a), killed_after_step=killed_at)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=20, help="for each script (default: 20)")
    parser.add_argument("--steps", type=int, default=120, help="in each run (default: 120)")
    args, results = parser.parse_args(), []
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
