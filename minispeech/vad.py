"""Where the speech in a clip begins and ends.

Loudness alone takes a click or a key press for speech. So a clip is first cut into sounds, the stretches that stand
out from its background, and a sound is speech if it holds a vowel or lies close beside one that does.
"""

from typing import Literal

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view

from .features import power

FRAMES_PER_SECOND = 100  # every duration below is in these frames, of 10 ms
SILENT_DB = -110  # digital silence, which says nothing of the background
GATED_DB = -200  # the level given to frames that are only background
RUMBLE_HZ = 130  # wind, handling noise and mains hum lie mostly below this, and can be far louder than the speech
BACKGROUND_PERCENTILE = 5
MIN_MARGIN_DB = 3  # over the background; in loud noise the margin shrinks to this, so that the speech still stands out

# A vowel is periodic, and holds its level where a knock dies away.
LAG_RATE = 8000  # only the bins below 4 kHz are transformed back, so lags are counted at this rate
PERIODS = slice(16, 114)  # in such lags: pitches from 500 down to 70 Hz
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
SENTENCE_MARGINS = (-5, 10)


def level_db(wave: np.ndarray, hop: int) -> np.ndarray:
    """The power about the mean of each whole `hop` samples."""
    frames = wave[: len(wave) // hop * hop].reshape(-1, hop)
    return 10 * np.log10(frames.var(1) + 1e-12)


def runs(mask: np.ndarray, max_gap: int) -> list[tuple[int, int]]:
    """(start, end) of each run of True, joined across gaps of up to `max_gap`."""
    frames = np.flatnonzero(mask)
    starts = frames[np.diff(frames, prepend=-np.inf) > max_gap + 1]
    ends = frames[np.diff(frames, append=np.inf) > max_gap + 1] + 1
    return list(zip(starts.tolist(), ends.tolist(), strict=True))


def _around(values: np.ndarray, n_frames: int, mode: Literal["edge", "constant"] = "edge") -> np.ndarray:
    """(frames,) -> (frames, n_frames): each frame amid its neighbours."""
    return sliding_window_view(np.pad(values, n_frames // 2, mode), n_frames)


def _without_rumble(wave: np.ndarray, rate: int) -> np.ndarray:
    """A high-pass filter with no delay, which falls by 48 dB an octave."""
    n_fft = 2 ** len(wave).bit_length()
    steepness = torch.fft.rfftfreq(n_fft, RUMBLE_HZ / rate) ** 8
    spectrum = torch.fft.rfft(torch.tensor(wave, dtype=torch.float32), n_fft)
    return torch.fft.irfft(spectrum * (steepness / (1 + steepness)))[: len(wave)].numpy()


def _smoothed(level: np.ndarray) -> np.ndarray:
    """The median of 50 ms, which removes clicks."""
    return np.median(_around(level, 5), axis=1)


def _gated(level: np.ndarray, margin_db: float) -> np.ndarray:
    """The level of the frames that are `margin_db` above the background, and GATED_DB for the rest."""
    smooth = _smoothed(level)
    audible = smooth[smooth > SILENT_DB]
    background_db = np.percentile(audible, BACKGROUND_PERCENTILE) if audible.size else SILENT_DB
    contrast_db = smooth.max() - background_db
    if contrast_db < MIN_MARGIN_DB:  # one steady sound, with no background to tell from it
        return level
    margin_db = np.clip(contrast_db / 2, MIN_MARGIN_DB, margin_db)
    return np.where(smooth >= background_db + margin_db, level, GATED_DB)


def _voicing(wave: np.ndarray, rate: int) -> np.ndarray:
    """(2, frames): periodicity, and the share of the power in HARMONICS_HZ. Both are near 1 in a vowel.

    Periodicity is the highest autocorrelation at a pitch period, over that of the window (Boersma 1993).
    """
    hop = rate // FRAMES_PER_SECOND
    size = PITCH_WINDOW * hop
    n_fft = 2 * size
    padded = torch.from_numpy(np.pad(wave, (size - hop) // 2))
    window = torch.hann_window(size, periodic=False)
    hz = torch.fft.rfftfreq(n_fft, 1 / rate)
    band = hz == hz.clamp(*HARMONICS_HZ)

    def autocorrelation(spectrum: torch.Tensor) -> torch.Tensor:
        lags = torch.fft.irfft(spectrum, round(n_fft * LAG_RATE / rate))
        return lags[..., PERIODS] / (lags[..., :1] + 1e-20)

    of_window = autocorrelation(power(torch.fft.rfft(window, n_fft)))
    blocks = []
    for frames in padded.unfold(0, size, hop).split(1000):  # each centred on its 10 ms; in blocks, to bound the memory
        spectra = power(torch.fft.rfft(frames * window, n_fft))  # (frames, bins)
        in_band = band * spectra
        periodicity = (autocorrelation(in_band) / of_window).amax(1)
        share = in_band.sum(1) / spectra.sum(1)  # NaN in silence, which exceeds no threshold
        blocks.append(np.stack([periodicity, share]))
    return np.hstack(blocks)


def _vowel_frames(wave: np.ndarray, rate: int, level: np.ndarray, plain: np.ndarray) -> np.ndarray:
    """Which frames are in a vowel. If none is, loudness is all there is to go by, and the loudest frames stand in."""

    def held(mask: np.ndarray, n_frames: int) -> np.ndarray:
        """Whether each frame stands out, amid `n_frames` that are all in `mask`, at a level that is not dying away."""
        levels = _around(plain, n_frames)
        fall_db = levels[:, :2].max(1) - levels[:, -1]  # a strike may start late in the first frame
        is_steady = (fall_db < VOWEL_MAX_FALL_DB) & (np.ptp(levels, axis=1) < VOWEL_MAX_RANGE_DB)
        return _around(mask, n_frames, "constant").all(1) & is_steady & (level > SILENT_DB)

    periodicity, share = _voicing(wave, rate)
    periodic = held(periodicity > MIN_PERIODICITY, VOWEL_FRAMES)
    creaky = held(share > CREAKY_MIN_SHARE, CREAKY_FRAMES)
    loudest_periodic_db = level.max(where=periodic, initial=GATED_DB)
    is_vowel = periodic | (creaky & (level > loudest_periodic_db + CREAKY_LEAD_DB))
    return is_vowel if is_vowel.any() else level > level.max() - STAND_IN_RANGE_DB


def _speech_frames(wave: np.ndarray, rate: int, level: np.ndarray, range_db: float) -> np.ndarray:
    """Of the sounds within `range_db` of the loudest speech, those with a vowel and the consonants beside them."""
    plain = level_db(wave, rate // FRAMES_PER_SECOND)
    is_vowel = _vowel_frames(wave, rate, level, plain)

    def sounds_near(top_db: float) -> tuple[list[slice], list[slice]]:
        """All the sounds, and those that hold a vowel."""
        sounds = [slice(*run) for run in runs(level >= top_db - range_db, SAME_SOUND_GAP)]
        return sounds, [sound for sound in sounds if is_vowel[sound].any()]

    # The loudest vowel places the speech, whose loudest frame may be a consonant beside it.
    vowel_db = level[is_vowel].max()
    sounds, voiced = sounds_near(vowel_db)
    peak_db = level[np.r_[tuple(voiced)]].max()
    sounds, voiced = sounds_near(min(peak_db, vowel_db + CONSONANT_LEAD_DB))

    # A sound that is struck, and louder than the speech, is no consonant.
    too_loud_db = plain[np.r_[tuple(voiced)]].max() + AS_LOUD_DB
    consonants = []
    for sound in sounds:
        own = level[sound]
        is_struck = own[:STRIKE_FRAMES].max() > own.max() - AS_LOUD_DB
        if not (is_vowel[sound].any() or (is_struck and plain[sound].max() > too_loud_db)):
            consonants.append(sound)

    is_speech = np.zeros_like(is_vowel)
    for sound in voiced:
        start, stop = sound.start, sound.stop
        for after in consonants:
            if stop <= after.start <= min(stop + CONSONANT_GAP, sound.stop + CONSONANT_REACH):
                stop = after.stop
        for before in reversed(consonants):
            if start >= before.stop >= max(start - CONSONANT_GAP, sound.start - CONSONANT_REACH):
                start = before.start
        is_speech[start:stop] = True
    return is_speech


def find_sentence(wave: np.ndarray, rate: int) -> tuple[int, int]:
    """The samples from 50 ms before the first speech to 100 ms after the last, down to 35 dB below its loudest."""
    hop = rate // FRAMES_PER_SECOND
    if len(wave) < hop:
        return 0, len(wave)
    wave = _without_rumble(wave, rate)
    level = _gated(level_db(wave, hop), margin_db=6)
    (span,) = runs(_speech_frames(wave, rate, level, range_db=35), max_gap=level.size)
    start, end = (hop * np.add(span, SENTENCE_MARGINS)).clip(0, len(wave)).tolist()
    return start, end


def find_word(wave: np.ndarray, rate: int) -> tuple[int, int]:
    """The start and end, in samples, of the strongest word or short phrase, with pauses of up to 0.8 s inside it."""
    hop = rate // FRAMES_PER_SECOND
    if len(wave) < hop:
        return 0, len(wave)
    wave = _without_rumble(wave, rate)
    # Pre-emphasis lifts weak consonants; the plain level stands out from hiss.
    emphasised, plain = (_gated(level_db(form, hop), margin_db=10) for form in (np.diff(wave, prepend=wave[0]), wave))
    level = _smoothed(np.maximum(emphasised, plain - 12))
    words = runs(_speech_frames(wave, rate, level, range_db=30), WORD_GAP)
    amplitude = 10 ** (level / 20)
    start, end = max(words, key=lambda word: amplitude[slice(*word)].sum())

    # Take in the neighbouring words, nearest first, while the whole could still be one phrase.
    faintest_db = level[start:end].max() - PHRASE_RANGE_DB
    for first, last in sorted(words, key=lambda word: max(word[0] - end, start - word[1])):
        pause = max(first - end, start - last)
        wider_start, wider_end = min(start, first), max(end, last)
        is_a_word = last - first >= MIN_WORD_FRAMES and level[first:last].max() >= faintest_db
        if is_a_word and pause <= PHRASE_GAP and wider_end - wider_start <= MAX_PHRASE_FRAMES:
            start, end = wider_start, wider_end
    return start * hop, end * hop
