"""Log mels as .npy files of (mels, frames), the layout that other vocoders take.

A second array follows the first in the file, and holds the settings as JSON. `numpy.load` reads only the first.
"""

import json
from dataclasses import asdict
from pathlib import Path

import numpy as np

from ..errors import InputError
from ..features import MelSettings


def save_mel(path: Path, mel: np.ndarray, settings: MelSettings) -> None:
    """Write a log mel (frames, mels)."""
    with path.open("wb") as file:
        np.save(file, np.ascontiguousarray(mel.T))
        np.save(file, json.dumps(asdict(settings)))


def load_mel(path: Path) -> tuple[np.ndarray, MelSettings | None]:
    """A memory-mapped log mel (frames, mels), and its settings if the file has them."""
    try:
        mel = np.lib.format.open_memmap(path, mode="r")
        with path.open("rb") as file:
            file.seek(mel.offset + mel.nbytes)
            settings = MelSettings(**json.loads(np.load(file).item())) if file.peek(1) else None
    except (ValueError, TypeError, EOFError) as error:
        raise InputError(f"{path}: not a readable array of numbers ({error}); save the mel again") from None
    return mel.T, settings
