"""The shipped models on audio that is not like their training: python -m benchmarks.robustness CORPUS NOISE

Noise removal: clean speech, a faint talker between loud ones, and each kind of noise 5 dB under the speech. A file of
NOISE is of the kind that its name has before the first digit. Music is made here, and no model was trained on any.

Units: the share of frames whose unit changes with the microphone or with noise, and the mean cosine between the codes
before and after. A change of unit may be only to a neighbouring code.
"""

import argparse
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from scipy import signal

from benchmarks.long import voices
from benchmarks.runs import report
from minispeech import audio
from minispeech.encode import UnitEncoder
from minispeech.metrics import si_sdr
from minispeech.separate import Separator

RATE = 16000
CLIP = 10 * RATE
CLIPS_EACH = 2
FAINT_DB = 30
NOISE_DB = 5
NOTES_PER_S = 4


def music(rng: np.random.Generator) -> np.ndarray:
    """Chords of three plucked strings."""
    seconds = np.arange(RATE // NOTES_PER_S) / RATE
    hz = 110 * 2 ** (rng.integers(36, size=(CLIP // len(seconds), 3, 1)) / 12)
    partials = [np.sin(2 * np.pi * k * hz * seconds) * np.exp(-4 * k * seconds) / k for k in range(1, 9)]
    return np.sum(partials, (0, 2)).ravel()


def under(speech: np.ndarray, noise: np.ndarray, db: float) -> np.ndarray:
    noise = np.resize(noise, len(speech))
    return (speech + noise * speech.std() / noise.std() / 10 ** (db / 20)).astype(np.float32)


def mean(values: Iterable[float]) -> float:
    return float(np.mean(list(values)))


def denoising(separator: Separator, clips: list[np.ndarray], noises: dict[str, list[np.ndarray]]) -> None:
    kept = [si_sdr(separator(clip, RATE)[0], clip) for clip in clips]
    report(clean_si_sdr=mean(kept), worst=min(kept))

    levels_db, kept = [], []
    for loud, other in zip(clips, np.roll(clips, CLIPS_EACH, 0), strict=True):
        faint = other / 10 ** (FAINT_DB / 20)
        (output,) = separator(np.concatenate([loud[: CLIP // 2], faint, loud[CLIP // 2 :]]), RATE)
        output = output[CLIP // 2 :][:CLIP]
        levels_db.append(20 * np.log10(output.std() / faint.std()))
        kept.append(si_sdr(output, faint))
    report(faint_level_db=mean(levels_db), worst=float(min(levels_db)), faint_si_sdr=mean(kept))

    for kind, waves in noises.items():
        pairs = [(clip, under(clip, waves[n % len(waves)], NOISE_DB)) for n, clip in enumerate(clips)]
        gains = (si_sdr(separator(noisy, RATE)[0], clip) - si_sdr(noisy, clip) for clip, noisy in pairs)
        report(noise=kind, si_sdri=mean(gains))


def units(encoder: UnitEncoder, clips: list[np.ndarray], noises: list[np.ndarray]) -> None:
    def filtered(order: int, hz: float | tuple[float, float], kind: str) -> list[np.ndarray]:
        sections = signal.butter(order, hz, kind, fs=RATE, output="sos")
        return [signal.sosfilt(sections, clip).astype(np.float32) for clip in clips]

    some_noises = noises[:: len(noises) // len(clips) or 1]
    changes = {
        "1 ms later": [np.roll(clip, RATE // 1000) for clip in clips],
        "20 dB quieter": [clip / 10 for clip in clips],
        "thin microphone": filtered(1, 400, "highpass"),
        "dull microphone": filtered(1, 2000, "lowpass"),
        "telephone": filtered(4, (300, 3400), "bandpass"),
        **{f"noise at {db} dB": [*map(under, clips, some_noises, [db] * len(clips))] for db in (30, 20, 10)},
    }
    codes = encoder.codebook / np.linalg.norm(encoder.codebook, axis=1, keepdims=True)
    for name, waves in changes.items():
        pairs = [
            (encoder(clip, RATE).units, encoder(wave, RATE).units) for clip, wave in zip(clips, waves, strict=False)
        ]
        before, after = np.hstack(pairs)
        report(change=name, units_changed=mean(before != after), cosine=mean((codes[before] * codes[after]).sum(1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("corpus", type=Path, help="single speakers that the models have not heard")
    parser.add_argument("noise", type=Path, help="a folder of noise that they have not heard")
    parser.add_argument("--separator", default="shipped", metavar="CHECKPOINT")
    parser.add_argument("--units", default="shipped", metavar="CHECKPOINT")
    args = parser.parse_args()
    clips = [clip for voice in voices(args.corpus, RATE) for clip in voice.reshape(-1, CLIP)[:CLIPS_EACH]]
    recorded = defaultdict(list)
    for path in sorted(args.noise.iterdir()):
        recorded[re.split(r"\W?\d", path.stem)[0]].append(audio.read(path, RATE)[0])
    rng = np.random.default_rng(0)
    made = {"white": [rng.standard_normal(CLIP)], "music": [music(rng) for _ in clips]}
    denoising(Separator(args.separator, speakers=1), clips, recorded | made)
    units(UnitEncoder(args.units), clips, [wave for waves in recorded.values() for wave in waves])


if __name__ == "__main__":
    main()
