"""Who speaks when, from the outputs of a separator, and the RTTM format (NIST's Rich Transcription) that holds it."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from . import audio
from .vad import FRAMES_PER_SECOND, runs

BLOCK_FRAMES = 100
# In frames of 10 ms:
SYLLABLE = 15  # levels are averaged over this
MAX_PAUSE = 50  # within one turn
MIN_TURN = 25
LEAK_DB = 8  # what lies further under the loudest output at that moment has leaked from it
FAINTEST_DB = 55  # under the recording's loudest syllable
RANGE_DB = 30  # under the speaker's own loudest; lower is their room, or their breath


class Turn(NamedTuple):
    start_s: float
    end_s: float
    speaker: int  # the output, counted from 0


class Diarizer:
    """Listens to separated audio as it passes, and keeps only its level, a hundred times a second."""

    def __init__(self, rate: int) -> None:
        self._hop = round(rate / FRAMES_PER_SECOND)
        self._frame_s = self._hop / rate
        self._powers: list[np.ndarray] = []  # blocks (frames, speakers)

    def listen(self, outputs: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
        """Pass on the blocks (samples, speakers) of `Separator.stream`."""
        size = BLOCK_FRAMES * self._hop
        for block, _ in audio.windows(outputs, size, size):
            n_frames = len(block) // self._hop
            if n_frames:
                frames = block[: n_frames * self._hop].reshape(n_frames, self._hop, -1)
                self._powers.append(frames.var(1))
            yield block

    def turns(self) -> list[Turn]:
        """Each stretch in which a speaker talks, in order of time. Two may overlap."""
        if not self._powers:
            return []
        powers = np.pad(np.concatenate(self._powers), [(SYLLABLE // 2,), (0,)])
        syllables = np.lib.stride_tricks.sliding_window_view(powers, SYLLABLE, 0).mean(2)  # (frames, speakers)
        levels = 10 * np.log10(syllables + 1e-20)
        is_own = levels > levels.max(1, keepdims=True) - LEAK_DB
        floors = np.maximum(levels.max(0, where=is_own, initial=-np.inf) - RANGE_DB, levels.max() - FAINTEST_DB)
        is_talking = is_own & (levels > floors) & (syllables > 0)
        return sorted(
            Turn(start * self._frame_s, end * self._frame_s, speaker)
            for speaker, frames in enumerate(is_talking.T)
            for start, end in runs(frames, MAX_PAUSE)
            if end - start >= MIN_TURN
        )


def rttm(turns: Iterable[Turn], name: str) -> str:
    """A line for each turn. Spaces part the fields, so those in the recording's `name` become underscores."""
    name = "_".join(name.split())
    return "".join(
        f"SPEAKER {name} 1 {start:.3f} {end - start:.3f} <NA> <NA> s{speaker + 1} <NA> <NA>\n"
        for start, end, speaker in turns
    )
