"""The trim preview: lets the user hear and see what trimming keeps of their sentences or keywords."""

import math
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from .. import audio
from ..checkpoint import replacing
from ..features import MELS, log_mel
from ..pictures import save_picture
from .clips import Clips

MEL = MELS["16k"]
RATE = MEL.rate
PAUSE = RATE // 2
PEAK = 0.5
MAX_PANELS = 20  # more recordings than this share panels

Trim = Callable[[int], tuple[np.ndarray, int, int]]  # a clip's index -> its untrimmed wave at RATE, and the span kept


def write_preview(path: Path, clips: Clips, trim: Trim, count: int = 8) -> None:
    """Write NAME.wav, .png and .txt for `count` clips: the shortest and the longest, which are the likeliest faults.

    The sound holds what is kept of each. The picture shows each whole, red where it is cut off. The text names the
    parts of the sound, as lines of start, end and name, which Audacity imports as labels.
    """
    chosen = np.argsort(clips.lengths, kind="stable").tolist()
    del chosen[count // 2 : -count // 2]

    sounds, pictures, labels = [], [], []
    start_s = 0.0
    for index in chosen:
        wave, start, end = trim(index)
        wave = PEAK * wave.astype(np.float32) / abs(wave).max()
        sounds.append(np.pad(wave[start:end], (0, PAUSE)))

        picture = torch.stack([log_mel(wave, MEL)] * 3, 2)  # (frames, mels, RGB)
        red = picture.select(2, 0)
        red[: start // MEL.hop] = red[end // MEL.hop + 1 :] = red.max()
        pictures.append(picture)

        name = " ".join(clips.utterances[index].name.split())  # one cell of one line
        end_s = start_s + (end - start) / RATE
        labels.append(f"{start_s:.3f}\t{end_s:.3f}\t{name}\n")
        start_s = end_s + PAUSE / RATE

    audio.write(path, np.concatenate(sounds), RATE)
    step = math.ceil(len(chosen) / MAX_PANELS)
    panels = [torch.cat(pictures[first : first + step]) for first in range(0, len(chosen), step)]
    save_picture(path.with_suffix(".png"), *panels)
    with replacing(path.with_suffix(".txt")) as partial:
        partial.write_text("".join(labels), "utf-8", "backslashreplace")
