"""Where the speech in a clip begins and ends."""

import numpy as np


def level_db(wave: np.ndarray, hop: int) -> np.ndarray:
    """The power about the mean of each whole `hop` samples."""
    return 10 * np.log10(wave[: len(wave) // hop * hop].reshape(-1, hop).var(1) + 1e-12)


def trim_silence(wave: np.ndarray, rate: int) -> np.ndarray:
    """Keep 50 ms before the first and 100 ms after the last sound within 35 dB of the loudest."""
    hop = rate // 100
    level = level_db(wave, hop)
    loud = np.flatnonzero(level > level.max(initial=-200) - 35)
    return wave[max(loud[0] - 5, 0) * hop : (loud[-1] + 11) * hop] if len(loud) else wave


def find_word(wave: np.ndarray, rate: int) -> tuple[int, int]:
    """The first and last sample of the strongest burst of sound, with pauses of up to 0.3 s inside it."""
    hop = rate // 100
    # Half pre-emphasis keeps rumble from passing for speech, and lifts weak consonants.
    level = np.maximum(level_db(wave, hop) - 12, level_db(np.diff(wave, prepend=wave[:1]), hop))
    level = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(level, 2, "edge"), 5), axis=1)  # no clicks
    peak, background = level.max(), np.percentile(level, 10)
    loud = np.flatnonzero(level >= min(max(peak - 30, background + 10), peak - 10))
    bursts = np.split(loud, np.flatnonzero(np.diff(loud) > 30) + 1)
    word = max(bursts, key=lambda burst: (10 ** (level[burst] / 20)).sum())
    return int(word[0] * hop), int((word[-1] + 1) * hop)
