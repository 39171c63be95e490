"""The speech in a clip is found whatever else the microphone heard."""

import re

import numpy as np
import pytest
import scipy.signal

from minispeech import audio
from minispeech.data import demo
from minispeech.vad import find_sentence, find_word, runs

RATE = 16000


def hiss(seconds, level=1e-4):
    return np.random.default_rng(0).normal(0, level, round(seconds * RATE))


def dying(wave, time_constant_s):
    return wave * np.exp(-np.arange(len(wave)) / RATE / time_constant_s)


def said(text):
    wave = demo.speak(text, "v3", np.random.default_rng(0))
    first, last = np.flatnonzero(np.abs(wave) > 0.01)[[0, -1]]
    return wave[first:last] / 5


NOT_SPEECH = {
    "click": dying(hiss(0.01, 0.3), 0.003),
    "key press": dying(hiss(0.15, 0.3), 0.07),
    "knock": dying(0.8 * np.sin(2 * np.pi * 220 * np.arange(4000) / RATE), 0.05),
}


@pytest.mark.parametrize("sound", NOT_SPEECH.values(), ids=NOT_SPEECH)
@pytest.mark.parametrize("rate", [8000, 22050])
def test_louder_sounds_before_and_after_are_not_speech(sound, rate):
    word = said("minami")
    wave = audio.resample(np.r_[sound, hiss(0.4), word, hiss(0.15), sound, hiss(0.5)], RATE, rate)
    truth_s = (len(sound) + np.array([0, len(word)])) / RATE + 0.4
    np.testing.assert_allclose(np.array(find_word(wave, rate)) / rate, truth_s, atol=0.04)
    np.testing.assert_allclose(np.array(find_sentence(wave, rate)) / rate, truth_s + [-0.05, 0.1], atol=0.04)


@pytest.mark.parametrize("pole", [0, 0.97], ids=["hiss", "rumble"])
def test_background_noise_is_not_speech(pole):
    word = said("alen osa")
    noise = scipy.signal.lfilter([1], [1, -pole], hiss(2 + len(word) / RATE))
    wave = np.pad(word, RATE) + noise * word.std() / noise.std() / 6  # 16 dB below
    wave = np.pad(wave, (0, 2 * RATE))  # digital silence is not the background
    for find in (find_word, find_sentence):
        np.testing.assert_allclose(find(wave, RATE), (RATE, RATE + len(word)), atol=0.15 * RATE)


@pytest.mark.parametrize("hz, swell_hz", [(20, 0.7), (35, 1.3), (50, 0.1), (60, 0.9)])
def test_rumble_that_is_louder_than_the_speech_is_not_speech(hz, swell_hz):
    wave = np.r_[hiss(1.2), said("minami") / 3, hiss(1.2)]
    time = np.arange(len(wave)) / RATE
    rumble = 0.1 * np.sin(2 * np.pi * hz * time) * np.sin(2 * np.pi * swell_hz * time) ** 4
    for find in (find_word, find_sentence):
        np.testing.assert_allclose(find(wave + rumble, RATE), find(wave, RATE), atol=0.03 * RATE)


@pytest.mark.parametrize("pause_s, gain, is_joined", [(0.6, 0.5, True), (1.2, 0.5, False), (0.6, 0.08, False)])
def test_a_phrase_may_pause_but_a_far_or_faint_word_is_no_part_of_it(pause_s, gain, is_joined):
    first, second = said("moro"), gain * said("alen")
    wave = np.r_[hiss(0.5), first, hiss(pause_s), second, hiss(0.5)]
    end = len(wave) - 8000 if is_joined else 8000 + len(first)
    np.testing.assert_allclose(find_word(wave, RATE), (8000, end), atol=0.05 * RATE)


def test_a_consonant_after_a_closure_is_kept():
    wave = np.r_[hiss(0.5), said("moro"), hiss(0.1), hiss(0.1, 0.005), hiss(0.5)]
    assert abs(find_word(wave, RATE)[1] - (len(wave) - 8000)) < 400


@pytest.mark.parametrize("wave", [np.zeros(0), np.zeros(170), np.zeros(8000), hiss(0.5, 0.1), np.sin(np.arange(8000))])
def test_a_clip_with_nothing_to_tell_apart_is_kept_whole(wave):
    assert len(wave[slice(*find_sentence(wave, RATE))]) == len(wave)
    assert np.ptp(find_word(wave, RATE)) > len(wave) - 160


def test_a_word_of_two_tones_is_found_among_noise_and_a_click():
    wave = hiss(3, 0.003)
    wave[20000:26000] += 0.2 * np.sin(np.arange(6000) * 0.2)
    wave[28000:32000] += 0.1 * np.sin(np.arange(4000) * 0.3)
    wave[4000:4040] = 0.9
    np.testing.assert_allclose(find_word(wave, RATE), (20000, 32000), atol=320)


@pytest.mark.parametrize("max_gap", [0, 1, 3])
def test_runs_are_those_that_a_regular_expression_finds(max_gap):
    for mask in np.random.default_rng(0).random((50, 12)) < 0.25:
        text = "".join(map(str, mask.astype(int)))
        assert runs(mask, max_gap) == [found.span() for found in re.finditer(f"1(0{{,{max_gap}}}1)*", text)]
