"""Kill each script at random moments, and check that it ends as an unbroken run does: python -m benchmarks.kills"""

import argparse
import json
import random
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


def trial(command: list[str], folder: Path, kills: int) -> dict[str, object]:
    def start(name: str) -> tuple[subprocess.Popen[bytes], float]:
        process = subprocess.Popen([*command, "--out", str(folder / name)], stderr=subprocess.PIPE)
        assert process.stderr is not None
        next(line for line in process.stderr if b"parameters" in line)  # imports are over, and the run is open
        return process, time.monotonic()

    process, began = start("whole")
    process.communicate()
    window_s, killed_at = (time.monotonic() - began) / kills, []
    for _ in range(kills):
        process, _ = start("killed")
        time.sleep(random.uniform(0, 2 * window_s))  # a window on average, so that the kills span the run
        process.kill()
        process.communicate()
        last = folder / "killed/last.pt"
        killed_at.append(torch.load(last, weights_only=True)["step"] if last.exists() else 0)
    start("killed")[0].communicate()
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
        for name, script in SCRIPTS.items():
            command = [sys.executable, *script.split(), *shared, "--save-every", "2", "--validate-every", "25"]
            results.append(trial(command, Path(scratch, name), args.kills))
            print(json.dumps({"model": name} | results[-1]), flush=True)
    sys.exit(not all(result["identical"] for result in results))


if __name__ == "__main__":
    main()
