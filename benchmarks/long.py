"""Long recordings: python -m benchmarks.long CORPUS CHECKPOINT... (Linux only)

For each checkpoint, its command's peak memory and time on 3 and 30 minutes. For separation, also two-minute
mixtures of each pair of the corpus's first four speakers, against the same audio separated piece by piece.
"""

import argparse
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from minispeech import audio, checkpoint
from minispeech.data.corpus import read_corpus
from minispeech.metrics import si_sdr, si_sdr_improvement
from minispeech.separate import Separator

COMMANDS = dict(cpc="encode", dcnet="separate", kws="spot")
RATE, WINDOW = 8000, 32000


def voices(corpus: Path, rate: int) -> list[np.ndarray]:
    """Two minutes of each of the first four speakers, at one level."""
    found: dict[str, np.ndarray] = {}
    for u in read_corpus(corpus).utterances:
        wave = found.get(u.speaker, np.zeros(0, np.float32))
        if len(wave) < 120 * rate and (u.speaker in found or len(found) < 4):
            found[u.speaker] = np.concatenate([wave, audio.read(u.path, rate)[0]])
    return [0.04 * np.resize(wave, 120 * rate) / wave.std() for wave in found.values()]


def cost(command: list[str]) -> dict[str, float]:
    # A child's peak counts what its parent held, so a small process stands in between.
    report = "import resource as r, subprocess as s, sys; s.run(sys.argv[1:], check=True); "
    report += "print(r.getrusage(r.RUSAGE_CHILDREN).ru_maxrss)"
    started = time.monotonic()
    printed = subprocess.check_output([sys.executable, "-c", report, *command], stderr=subprocess.DEVNULL)
    return dict(seconds=round(time.monotonic() - started, 1), peak_mb=int(printed.split()[-1]) // 1024)


def long_mixture(separator: Separator, sources: np.ndarray) -> dict[str, float]:
    """Mean SI-SDR improvements over 4 s windows, and changes of the better order from one window to the next."""
    pieces = np.split(sources, sources.shape[1] // WINDOW, 1)
    outputs = np.split(separator(sources.sum(0), RATE), len(pieces), 1)
    pairs = zip(outputs, pieces, strict=True)
    gains = np.array([[np.mean(list(map(si_sdr, out[::order], piece))) for order in (1, -1)] for out, piece in pairs])
    gains -= [[np.mean([si_sdr(piece.sum(0), source) for source in piece])] for piece in pieces]  # (windows, order)
    apart = [si_sdr_improvement(separator(piece.sum(0), RATE), piece, piece.sum(0)) for piece in pieces]
    half = sources.shape[1] // 2
    paused = separator(np.insert(sources.sum(0), half, np.zeros(6 * RATE)), RATE)
    paused = np.delete(paused, np.s_[half : half + 6 * RATE], 1)
    sides = ((paused[:, span], sources[:, span]) for span in (slice(half - WINDOW, half), slice(half, half + WINDOW)))
    before, after = (np.trace(out @ piece.T) > np.trace(out[::-1] @ piece.T) for out, piece in sides)
    return dict(
        piece_by_piece_db=np.mean(apart),
        whole_db=gains.max(1).mean(),
        whole_in_one_order_db=gains.mean(0).max(),
        swaps=np.count_nonzero(np.diff(gains.argmax(1))),
        swaps_across_6_s_of_silence=before != after,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="single speakers that the models have not heard")
    parser.add_argument("checkpoints", type=Path, nargs="+", help="of units, separation or keywords")
    args = parser.parse_args()
    mixture = np.sum(voices(args.corpus, 16000)[:2], 0)
    for path in args.checkpoints:
        name = COMMANDS[checkpoint.load(path)["task"]]
        for minutes in (3, 30):
            with tempfile.TemporaryDirectory() as folder:
                audio.write(wav := os.path.join(folder, "long.wav"), np.resize(mixture, minutes * 60 * 16000), 16000)
                command = [sys.executable, "-m", "minispeech", name, str(path), wav]
                command += ["--out", folder] * (name != "spot")
                print(json.dumps(dict(command=name, minutes=minutes) | cost(command)), flush=True)
        for pair in itertools.combinations(voices(args.corpus, RATE), 2) if name == "separate" else ():
            scores = long_mixture(Separator(path), np.stack(pair))
            print(json.dumps({key: round(float(value), 2) for key, value in scores.items()}), flush=True)


if __name__ == "__main__":
    main()
