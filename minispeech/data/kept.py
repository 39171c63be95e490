"""Let the user see and hear what trimming keeps of a corpus's sentences."""

from pathlib import Path

import numpy as np
import torch

from .. import audio
from ..features import MELS, log_mel
from ..pictures import save_picture
from ..vad import find_sentence
from .cache import read_sound
from .clips import Clips

__all__ = ["show_trimming"]

N_SHOWN = 8
MEL = MELS["16k"]
PAUSE = MEL.rate // 2


def show_trimming(folder: Path, clips: Clips) -> None:
    """Write `kept.wav`, `kept.png` and `kept.txt` for a few recordings, from the shortest to the longest.

    The sound holds what is kept of each. The picture has a panel for each whole recording, red where it is cut off.
    The text has lines of start, end and name for the sound, which Audacity imports as labels.
    """
    recorded = clips.where(lambda u: audio.is_audio(u.path))  # a dump of mels has no sound
    if not recorded:
        return
    by_length = np.argsort(recorded.lengths, kind="stable")
    chosen = by_length[np.unique(np.linspace(0, len(recorded) - 1, N_SHOWN).astype(int))]

    sounds, panels, labels = [], [], []
    position = 0
    for utterance in recorded.select(chosen).utterances:
        wave = read_sound(utterance, MEL.rate)
        wave = 0.5 * wave / np.abs(wave).max()
        start, end = find_sentence(wave, MEL.rate)
        sounds.append(np.pad(wave[start:end], (0, PAUSE)))

        panel = log_mel(torch.from_numpy(wave), MEL)[..., None].repeat(1, 1, 3)  # (frames, mels, RGB)
        panel[: start // MEL.hop, :, 0] = panel.max()
        panel[end // MEL.hop + 1 :, :, 0] = panel.max()
        panels.append(panel)

        name = " ".join(utterance.name.split())  # one cell of one line
        labels.append(f"{position / MEL.rate:.3f}\t{(position + end - start) / MEL.rate:.3f}\t{name}\n")
        position += len(sounds[-1])

    folder.mkdir(parents=True, exist_ok=True)
    audio.write(folder / "kept.wav", np.concatenate(sounds), MEL.rate)
    save_picture(folder / "kept.png", *panels)
    (folder / "kept.txt").write_text("".join(labels), "utf-8", "backslashreplace")
