"""Where the speech in a clip begins and ends.

Loudness alone takes a click or a key press for speech. So a clip is first cut into sounds, the stretches that stand
out from its background, and a sound is speech if it holds a vowel or lies close beside one that does.
"""

from typing import NamedTuple

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

FRAMES_PER_SECOND = 100  # every duration below is in these frames, of 10 ms
SILENT_DB = -110  # digital silence, which says nothing of the background
GATED_DB = -200  # the level given to frames that are only background
BACKGROUND_PERCENTILE = 5
MIN_MARGIN_DB = 3  # over the background; in loud noise the margin shrinks to this, so that the speech still stands out

# A vowel is periodic, and holds its level where a knock dies away.
PITCH_RANGE_HZ = (70, 500)
HARMONICS_HZ = (150, 1500)  # above rumble, below hiss
PITCH_WINDOW = 5
MIN_PERIODICITY = 0.5
VOWEL_FRAMES = 5
VOWEL_MAX_FALL_DB = 1.5
VOWEL_MAX_RANGE_DB = 12
# A creaky or whispered vowel is not periodic, so it must hold longer, and far outweigh any periodic one.
CREAKY_FRAMES = 7
CREAKY_MIN_SHARE = 0.5  # of its power, in HARMONICS_HZ
CREAKY_LEAD_DB = 15
STAND_IN_RANGE_DB = 10  # where there is no vowel, the frames so near the loudest stand in for one
STRIKE_FRAMES = 3  # a sound that is loudest so soon after it starts was struck
AS_LOUD_DB = 3  # levels that differ by less count as the same

SAME_SOUND_GAP = 3
CONSONANT_GAP = 20  # the longest closure between a vowel and a consonant of its word
CONSONANT_REACH = 50  # how far from a sound with a vowel such a consonant may start
CONSONANT_LEAD_DB = 10  # how much louder than the loudest vowel a consonant may be
WORD_GAP = 30  # a pause that any speech is joined across
PHRASE_GAP = 80  # a pause that speech about as loud as the rest is joined across
PHRASE_RANGE_DB = 15
MIN_WORD_FRAMES = 15
MAX_PHRASE_FRAMES = 200
FRAMES_BEFORE_SENTENCE = 5
FRAMES_AFTER_SENTENCE = 10


class _Sound(NamedTuple):
    start: int  # frames
    end: int
    peak_db: float  # of the level by which it was found
    loudness_db: float  # the peak of its plain level
    has_vowel: bool
    is_struck: bool


def level_db(wave: np.ndarray, hop: int) -> np.ndarray:
    """The power about the mean of each whole `hop` samples."""
    frames = wave[: len(wave) // hop * hop].reshape(-1, hop)
    return 10 * np.log10(frames.var(1) + 1e-12)


def _smoothed(level: np.ndarray) -> np.ndarray:
    """The median of 50 ms, which removes clicks."""
    return np.median(sliding_window_view(np.pad(level, 2, "edge"), 5), axis=1)


def _gated(level: np.ndarray, margin_db: float) -> np.ndarray:
    """The level of the frames that are `margin_db` above the background, and GATED_DB for the rest."""
    smooth = _smoothed(level)
    audible = smooth[smooth > SILENT_DB]
    if not len(audible):
        return level
    background_db = np.percentile(audible, BACKGROUND_PERCENTILE)
    contrast_db = smooth.max() - background_db
    if contrast_db < MIN_MARGIN_DB:  # one steady sound, with no background to tell from it
        return level
    margin_db = np.clip(contrast_db / 2, MIN_MARGIN_DB, margin_db)
    return np.where(smooth >= background_db + margin_db, level, GATED_DB)


def _voicing(wave: np.ndarray, rate: int) -> tuple[np.ndarray, np.ndarray]:
    """For each frame, its periodicity and the share of its power in HARMONICS_HZ. Both are near 1 in a vowel.

    Periodicity is the highest autocorrelation at a pitch period, over that of the window (Boersma 1993).
    """
    hop = rate // FRAMES_PER_SECOND
    size = PITCH_WINDOW * hop
    padded = torch.from_numpy(np.pad(wave, (size - hop) // 2 + 1)).float()
    frames = padded.unfold(0, size, hop)[: len(wave) // hop]  # (frames, size), each centred on its 10 ms
    window = torch.hann_window(size, periodic=False)

    # Only the bins below 4 kHz are transformed back, so lags are counted at 8 kHz whatever the rate.
    lag_rate = 8000
    n_lags = round(2 * size * lag_rate / rate)
    periods = slice(lag_rate // PITCH_RANGE_HZ[1], lag_rate // PITCH_RANGE_HZ[0])
    hz = torch.fft.rfftfreq(2 * size, 1 / rate)
    band = (HARMONICS_HZ[0] <= hz) & (hz <= HARMONICS_HZ[1])

    def power_spectrum(windowed: torch.Tensor) -> torch.Tensor:
        spectrum = torch.fft.rfft(windowed, 2 * size)
        return spectrum.real.square() + spectrum.imag.square()

    def autocorrelation(power: torch.Tensor) -> torch.Tensor:
        lags = torch.fft.irfft(power, n_lags)
        return lags[..., periods] / (lags[..., :1] + 1e-20)

    of_window = autocorrelation(power_spectrum(window))
    periodicity, share = [], []
    for block in frames.split(1000):  # in blocks, to bound the memory
        power = power_spectrum(block * window)  # (frames, bins)
        in_band = band * power
        periodicity.append((autocorrelation(in_band) / of_window).amax(1))
        share.append(in_band.sum(1) / (power.sum(1) + 1e-20))
    return torch.cat(periodicity).numpy(), torch.cat(share).numpy()


def _held(mask: np.ndarray, level: np.ndarray, n_frames: int) -> np.ndarray:
    """Whether each frame is the middle of `n_frames` that are all in `mask`, at a level that is not dying away."""
    masks = sliding_window_view(np.pad(mask, n_frames // 2), n_frames)  # (frames, n_frames)
    levels = sliding_window_view(np.pad(level, n_frames // 2, "edge"), n_frames)
    fall_db = levels[:, :2].max(1) - levels[:, -1]  # a strike may start late in the first frame
    return masks.all(1) & (fall_db < VOWEL_MAX_FALL_DB) & (np.ptp(levels, axis=1) < VOWEL_MAX_RANGE_DB)


def _vowel_frames(wave: np.ndarray, rate: int, level: np.ndarray) -> np.ndarray:
    """Which frames are in a vowel. If none is, loudness is all there is to go by, and the loudest frames stand in."""
    periodicity, share = _voicing(wave, rate)
    stands_out = level > SILENT_DB
    plain = level_db(wave, rate // FRAMES_PER_SECOND)
    periodic = _held(periodicity > MIN_PERIODICITY, plain, VOWEL_FRAMES) & stands_out
    creaky = _held(share > CREAKY_MIN_SHARE, plain, CREAKY_FRAMES) & stands_out
    loudest_periodic_db = level[periodic].max(initial=-np.inf)
    is_vowel = periodic | (creaky & (level > loudest_periodic_db + CREAKY_LEAD_DB))
    return is_vowel if is_vowel.any() else level > level.max() - STAND_IN_RANGE_DB


def _runs(mask: np.ndarray, max_gap: int) -> list[tuple[int, int]]:
    """(start, end) of each run of True, joined across gaps of up to `max_gap`."""
    frames = np.flatnonzero(mask)
    groups = np.split(frames, np.flatnonzero(np.diff(frames) > max_gap + 1) + 1)
    return [(int(group[0]), int(group[-1]) + 1) for group in groups if len(group)]


def _sounds(wave: np.ndarray, rate: int, level: np.ndarray, range_db: float) -> list[_Sound]:
    """The stretches whose level is within `range_db` of the loudest speech."""
    is_vowel = _vowel_frames(wave, rate, level)
    loudest_vowel_db = level[is_vowel].max()
    plain = level_db(wave, rate // FRAMES_PER_SECOND)

    def above(threshold_db: float) -> list[_Sound]:
        sounds = []
        for start, end in _runs(level >= threshold_db, SAME_SOUND_GAP):
            own = level[start:end]
            is_struck = own[:STRIKE_FRAMES].max() > own.max() - AS_LOUD_DB
            has_vowel = bool(is_vowel[start:end].any())
            sounds.append(_Sound(start, end, own.max(), plain[start:end].max(), has_vowel, is_struck))
        return sounds

    # The loudest vowel places the speech, whose loudest frame may be a consonant beside it.
    loudest_db = max(sound.peak_db for sound in above(loudest_vowel_db - range_db) if sound.has_vowel)
    return above(min(loudest_db, loudest_vowel_db + CONSONANT_LEAD_DB) - range_db)


def _speech(sounds: list[_Sound]) -> list[_Sound]:
    """The sounds with a vowel, each widened by the consonants beside it. A strike louder than the speech is none."""
    loudest_db = max(sound.loudness_db for sound in sounds if sound.has_vowel)
    unvoiced = [sound for sound in sounds if not sound.has_vowel]
    consonants = [sound for sound in unvoiced if not (sound.is_struck and sound.loudness_db > loudest_db + AS_LOUD_DB)]
    widened = []
    for voiced in (sound for sound in sounds if sound.has_vowel):
        start, end = voiced.start, voiced.end
        for sound in consonants:
            if 0 <= sound.start - end <= CONSONANT_GAP and sound.start - voiced.end <= CONSONANT_REACH:
                end = sound.end
        for sound in reversed(consonants):
            if 0 <= start - sound.end <= CONSONANT_GAP and voiced.start - sound.end <= CONSONANT_REACH:
                start = sound.start
        widened.append(voiced._replace(start=start, end=end))
    return widened


def find_sentence(wave: np.ndarray, rate: int) -> tuple[int, int]:
    """The samples from 50 ms before the first speech to 100 ms after the last, down to 35 dB below its loudest."""
    hop = rate // FRAMES_PER_SECOND
    if len(wave) < hop:
        return 0, len(wave)
    level = _gated(level_db(wave, hop), margin_db=6)
    speech = _speech(_sounds(wave, rate, level, range_db=35))
    start = (speech[0].start - FRAMES_BEFORE_SENTENCE) * hop
    end = (speech[-1].end + FRAMES_AFTER_SENTENCE) * hop
    return max(start, 0), min(end, len(wave))


def trim_silence(wave: np.ndarray, rate: int) -> np.ndarray:
    """The part of a wave that `find_sentence` gives."""
    start, end = find_sentence(wave, rate)
    return wave[start:end]


def find_word(wave: np.ndarray, rate: int) -> tuple[int, int]:
    """The start and end, in samples, of the strongest word or short phrase, with pauses of up to 0.8 s inside it."""
    hop = rate // FRAMES_PER_SECOND
    if len(wave) < hop:
        return 0, len(wave)
    # Pre-emphasis lifts weak consonants and stands out from rumble; the plain level stands out from hiss.
    emphasised = _gated(level_db(np.diff(wave, prepend=wave[:1]), hop), margin_db=10)
    plain = _gated(level_db(wave, hop), margin_db=10)
    level = _smoothed(np.maximum(emphasised, plain - 12))

    is_speech = np.zeros(len(level), bool)
    for sound in _speech(_sounds(wave, rate, level, range_db=30)):
        is_speech[sound.start : sound.end] = True
    words = _runs(is_speech, WORD_GAP)
    amplitude = 10 ** (level / 20)
    start, end = max(words, key=lambda word: amplitude[word[0] : word[1]].sum())

    # Take in the neighbouring words, nearest first, while the whole could still be one phrase.
    faintest_db = level[start:end].max() - PHRASE_RANGE_DB
    for first, last in sorted(words, key=lambda word: max(word[0] - end, start - word[1])):
        pause = max(first - end, start - last)
        length = max(end, last) - min(start, first)
        is_a_word = last - first >= MIN_WORD_FRAMES and level[first:last].max() >= faintest_db
        if is_a_word and pause <= PHRASE_GAP and length <= MAX_PHRASE_FRAMES:
            start, end = min(start, first), max(end, last)
    return start * hop, end * hop
