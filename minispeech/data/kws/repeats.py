"""Cut a recording in which a keyword is said several times into one utterance for each."""

from dataclasses import replace

import numpy as np

from ... import audio
from ...errors import InputError
from ...vad import level_db
from ..corpus import Utterance

MIN_WORD_SECONDS = 0.1
MAX_WORD_SECONDS = 2.0
FRAME_S = 0.01
# The pause that parts two repeats, and how many repeats make it believable. A phrase can hold one short pause.
PAUSES = ((0.6, 2), (0.25, 3))
CLICK_FRAMES = 4  # a sound as short as this is smoothed away
BACKGROUND_PERCENTILE = 10
OVER_BACKGROUND_DB = 10  # sound is this far over the background,
UNDER_PEAK_DB = (10, 30)  # as long as that puts its threshold in this range under the peak
LENGTH_RATIO = 1.8  # repeats are this near to the typical one in length,
LEVEL_DB = 15  # and this near in level. That leaves out clicks, breaths and distant voices.


def split_repeats(utterance: Utterance) -> list[Utterance]:
    """The repeats in a recording, cut in the pauses; or else the recording itself."""
    try:
        level, frame_s = _levels(utterance)
    except InputError:  # whoever reads it next will say why
        return [utterance]
    for pause_s, fewest in PAUSES:
        bursts = _bursts(level, pause_s)
        repeats = _alike(bursts, level)
        if len(repeats) < fewest:
            continue
        whole_s = (bursts[repeats[-1], 1] - bursts[repeats[0], 0]) * frame_s
        if whole_s <= MAX_WORD_SECONDS:  # it may be one phrase
            continue
        pauses = (bursts[:-1, 1] + bursts[1:, 0]) // 2
        cuts_s = utterance.start_s + frame_s * np.r_[0, pauses, len(level)]
        spans = [(round(float(cuts_s[index]), 3), round(float(cuts_s[index + 1]), 3)) for index in repeats]
        return [
            replace(utterance, name=f"{utterance.name} ({number})", start_s=start_s, end_s=end_s)
            for number, (start_s, end_s) in enumerate(spans, 1)
        ]
    return [utterance]


def is_one_word(utterance: Utterance) -> bool:
    """Whether a recording's sound is about as long as a keyword."""
    try:
        level, frame_s = _levels(utterance)
    except InputError:
        return False
    bursts = _bursts(level, pause_s=PAUSES[0][0])
    if not len(bursts):
        return False
    first, last = bursts[_strengths(bursts, level).argmax()]
    return bool((last - first) * frame_s <= MAX_WORD_SECONDS)


def _levels(utterance: Utterance) -> tuple[np.ndarray, float]:
    """The level in dB of each frame's loudest channel, and a frame's seconds. The audio is never held whole."""
    rate = audio.sample_rate(utterance.path)
    hop = round(FRAME_S * rate)
    levels = []
    left_over = None
    for block in audio.blocks(utterance.path, utterance.start_s, utterance.end_s):
        samples = block if left_over is None else np.concatenate([left_over, block])
        levels.append(np.max([level_db(channel, hop) for channel in samples.T], 0))
        left_over = samples[len(samples) // hop * hop :]
    return np.concatenate(levels), hop / rate


def _bursts(level: np.ndarray, pause_s: float) -> np.ndarray:
    """(bursts, 2): the first frame and the end of each stretch of sound with no pause as long as `pause_s`."""
    if not len(level):
        return np.zeros((0, 2), int)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(level, CLICK_FRAMES, "edge"), 2 * CLICK_FRAMES + 1)
    smooth = np.median(windows, axis=1)
    background = np.percentile(smooth, BACKGROUND_PERCENTILE)
    highest, lowest = (smooth.max() - db for db in UNDER_PEAK_DB)
    threshold = np.clip(background + OVER_BACKGROUND_DB, lowest, highest)
    loud = np.flatnonzero(smooth >= threshold)
    groups = np.split(loud, np.flatnonzero(np.diff(loud) > pause_s / FRAME_S) + 1)
    return np.array([(group[0], group[-1] + 1) for group in groups])


def _strengths(bursts: np.ndarray, level: np.ndarray) -> np.ndarray:
    """Each burst's amplitude, summed over its frames."""
    return np.array([(10 ** (level[first:last] / 20)).sum() for first, last in bursts])


def _alike(bursts: np.ndarray, level: np.ndarray) -> list[int]:
    """The indices of the bursts that are like the typical one, if that is as long as a keyword."""
    if not len(bursts):
        return []
    # The typical burst is the median by strength, weighted by strength, so that many faint ones count for little.
    strengths = _strengths(bursts, level)
    order = strengths.argsort()
    typical = order[np.searchsorted(strengths[order].cumsum(), strengths.sum() / 2)]
    seconds = FRAME_S * (bursts[:, 1] - bursts[:, 0])
    if not MIN_WORD_SECONDS <= seconds[typical] <= MAX_WORD_SECONDS:
        return []
    peaks = np.array([level[first:last].max() for first, last in bursts])
    as_long = np.abs(np.log(seconds / seconds[typical])) <= np.log(LENGTH_RATIO)
    as_loud = peaks >= peaks[typical] - LEVEL_DB
    return np.flatnonzero(as_long & as_loud).tolist()
