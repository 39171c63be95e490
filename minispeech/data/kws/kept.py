"""Let the user see and hear what was kept of each keyword recording."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch

from ... import audio
from ...features import log_mel
from ...pictures import save_picture
from ..clips import Clips
from .frontend import FEATURES, RATE
from .keywords import MARGIN, Sounds

MOST_SHOWN = 100  # of a keyword's recordings; beyond that, the shortest and the longest, which are the likeliest faults
PAUSE = RATE // 2
WORDS_A_PANEL = 5


def show_kept(folder: Path, keywords: Sequence[str], train: Sounds, valid: Sounds) -> str:
    """Write `kept-N.wav`, `.png` and `.txt` for the Nth keyword, and give a line about each to print.

    The sound and the picture hold the words alone, shortest first. The text names the recording behind each, as
    lines of start, end and name, which Audacity imports as labels.
    """
    lines = []
    for index, keyword in enumerate(keywords):
        clips = train.keywords[index] + valid.keywords[index]
        order = np.argsort(clips.lengths, kind="stable").tolist()
        if len(order) > MOST_SHOWN:
            order = order[: MOST_SHOWN // 2] + order[-MOST_SHOWN // 2 :]
        path = folder / f"kept-{index + 1}.wav"
        _write(path, clips.select(order))
        seconds = (clips.lengths - 2 * MARGIN) / RATE
        lines.append(f"{keyword!r}: {len(clips)} takes of {seconds.min():.2f} to {seconds.max():.2f} s; hear {path}")
    return "\n".join(lines)


def _write(path: Path, clips: Clips) -> None:
    words = [clips[index][MARGIN:-MARGIN, 0].astype(np.float32) for index in range(len(clips))]
    words = [0.5 * word / np.abs(word).max() for word in words]
    audio.write(path, np.concatenate([np.pad(word, (0, PAUSE)) for word in words]), RATE)

    labels = []
    start = 0
    for word, utterance in zip(words, clips.utterances, strict=True):
        name = " ".join(utterance.name.split())  # one cell of one line
        labels.append(f"{start / RATE:.3f}\t{(start + len(word)) / RATE:.3f}\t{name}\n")
        start += len(word) + PAUSE
    path.with_suffix(".txt").write_text("".join(labels), "utf-8", "backslashreplace")

    # Every word gets a cell of the same width, so that an odd one stands out.
    n_panels = math.ceil(len(words) / WORDS_A_PANEL)
    cells = torch.zeros(n_panels * WORDS_A_PANEL, max(map(len, words)) + RATE // 10)
    for cell, word in zip(cells, words, strict=False):
        cell[: len(word)] = torch.from_numpy(word)
    save_picture(path.with_suffix(".png"), *log_mel(cells.view(n_panels, -1), FEATURES))
