"""Whole voices and who speaks when: on made-up pieces, and with the shipped separator on the shipped voices."""

import itertools

import numpy as np
import pytest
from pyannote.core import Annotation, Segment, Timeline
from pyannote.database.util import load_rttm
from pyannote.metrics.diarization import DiarizationErrorRate

from minispeech import audio
from minispeech.cli import main
from minispeech.diarize import Diarizer
from minispeech.metrics import si_sdr
from minispeech.separate import Separator
from minispeech.synthesize import Synthesizer
from minispeech.turns import Piece, TurnTaker, viterbi

RATE = 16000


@pytest.mark.parametrize("first", [None, 2])
def test_viterbi_finds_the_best_of_all_sequences(first):
    rng = np.random.default_rng(0)
    for evidence, costs in zip(rng.random((10, 5, 3)), rng.random((10, 5)) / 2, strict=True):

        def worth(states, evidence=evidence, costs=costs):
            changes = np.diff([states[0] if first is None else first, *states]) != 0
            return evidence[range(5), states].sum() - costs[changes].sum()

        assert tuple(viterbi(evidence, costs, first)) == max(itertools.product(range(3), repeat=5), key=worth)


@pytest.mark.parametrize("noise, solo, n_people", [(0, 1, 2), (0.5, 1, 1), (0.5, 0.5, 1)])
def test_noise_that_moves_a_lone_voiceprint_or_casts_doubt_on_a_solo_does_not_split_it(noise, solo, n_people):
    prints = np.repeat([[1, 0.5], [0, 0.87]], 200, 1)  # two stretches, with a cosine of 0.5
    halves = np.full((2, 400), 0.5)
    piece = Piece(halves, halves[..., None], halves, np.full(400, solo), prints, np.full(400, 1 + noise))
    (taken,) = TurnTaker(hop=1, frames_per_s=40, hard=False)([piece])
    assert np.count_nonzero(taken.outputs.sum(1) > 4) == n_people


@pytest.mark.parametrize("n_speakers", [2, 3])
def test_people_keep_their_outputs_for_minutes_though_each_piece_is_in_any_order(n_speakers):
    """A sample is a frame. The first person talks alone for 100 s, and each overlap lies within a piece."""
    rng = np.random.default_rng(0)
    starts = [0, *range(4050, 12000, 300)]
    sources = np.zeros((n_speakers, 12000), np.float32)
    for turn, (start, end) in enumerate(itertools.pairwise([*starts, 12000])):
        sources[turn % n_speakers, max(start - 10, 0) : end + 10] = 1
    prints = rng.normal(0, 0.3, (8, 12000)) + np.eye(8)[:, :n_speakers] @ sources
    pieces = []
    for part, own_prints in zip(np.split(sources, 120, 1), np.split(prints, 120, 1), strict=True):
        solo = np.float32(np.convolve(part.sum(0) > 1, np.ones(13), "same") == 0)  # as `solo_loss` teaches it
        separated = rng.permutation(part) if solo.min() == 0 else rng.dirichlet([1] * n_speakers, 100).T
        pieces.append(Piece(separated, separated[..., None], separated, solo, own_prints, separated.sum(0)))
    taken = list(TurnTaker(hop=1, frames_per_s=40, hard=False)(pieces))
    outputs = np.hstack([piece.outputs for piece in taken])
    np.testing.assert_allclose(outputs.sum(0), sources.sum(0), atol=1e-5)
    np.testing.assert_allclose(np.hstack([piece.masks[..., 0] for piece in taken]), outputs, atol=1e-5)
    assert si_sdr(outputs[0], sources[0]) > 25
    assert min(max(si_sdr(output, source) for output in outputs) for source in sources) > 25


def turns_of(outputs, rate):
    diarizer = Diarizer(rate)
    passed = np.concatenate([*diarizer.listen(np.array_split(outputs, 7))])
    np.testing.assert_array_equal(passed, outputs)
    return diarizer.turns()


@pytest.mark.parametrize("rate", [8000, 22050])
def test_turns_bridge_short_pauses_and_leave_out_leaks_and_clicks_but_not_a_faint_talker(rate):
    seconds = np.arange(12 * rate) / rate
    levels = np.zeros((2, len(seconds)))
    for speaker, start, end, level in (0, 1, 2, 1), (0, 2.3, 4, 1), (1, 3.5, 5, 1), (1, 7, 7.02, 1), (0, 9, 11, 0.2):
        levels[speaker, (seconds > start) & (seconds < end)] = level
    levels[1] *= np.where(seconds > 6, 1, 0.7)
    outputs = (levels + 0.1 * levels[::-1]).T * np.sin(2000 * seconds)[:, None]
    np.testing.assert_allclose(turns_of(outputs, rate), [(1, 4, 0), (3.5, 5, 1), (9, 11, 0)], atol=0.1)
    assert turns_of(0 * outputs, rate) == []
    faint = np.stack([seconds < 4, 0.03 * (seconds > 6)], 1) * np.sin(2000 * seconds)[:, None]
    np.testing.assert_allclose(turns_of(faint, rate), [(0, 4, 0), (6, 12, 1)], atol=0.1)
    assert turns_of(np.ones((5, 2)), rate) == []


@pytest.fixture(scope="module")
def said():
    """Three sentences in each of two voices."""
    synthesizer = Synthesizer("shipped")
    sentences = (
        "The ferry leaves at seven, so we had better pack tonight.",
        "Nobody in the village could remember a colder morning.",
        "Bring the yellow map and a jar of honey for your aunt.",
    )
    return [[synthesizer(sentence, speaker) for sentence in sentences] for speaker in ("slt", "bdl")]


@pytest.mark.parametrize("speaker, lead_s", [(0, 0), (1, 0), (1, 65)])
def test_shipped_leaves_a_lone_voice_in_the_first_output_even_after_a_minute_of_hiss(said, speaker, lead_s):
    voice = np.concatenate([np.zeros(lead_s * RATE, np.float32), *said[speaker]])
    hiss = np.random.default_rng(0).normal(0, 0.003, len(voice)).astype("f")
    first, second = Separator("shipped", passes=1)(voice + hiss, RATE)
    assert second.var() < 0.01 * first.var() and si_sdr(first, voice) > 15


def test_shipped_removes_noise_and_harms_neither_clean_nor_faint_speech(said):
    (loud, *_), (other, *_) = said
    clean = Separator("shipped", speakers=1)
    assert si_sdr(clean(loud, RATE)[0], loud) > 25
    (both,) = clean(np.concatenate([loud, other / 30, loud]), RATE)
    assert both[len(loud) : -len(loud)].std() > 0.7 * other.std() / 30

    voice = audio.resample(other, RATE, 44100)
    noisy = voice + np.random.default_rng(0).normal(0, voice.std(), len(voice)).astype("f")
    (output,) = clean(noisy, 44100)
    assert si_sdr(output, voice) > si_sdr(noisy, voice) + 8


def test_pyannote_reads_who_spoke_when_in_a_conversation(said, tmp_path):
    reference, waves = Annotation(), []
    for turn, wave in enumerate(itertools.chain(*zip(*said, strict=True))):
        start = sum(map(len, waves)) / RATE
        reference[Segment(start, start + len(wave) / RATE)] = turn % 2
        waves.append(wave)
    audio.write(tmp_path / "our talk.wav", np.concatenate(waves), RATE)
    main(["separate", "shipped", str(tmp_path / "our talk.wav"), "--out", str(tmp_path / "out"), "--rttm"])
    found = load_rttm(tmp_path / "out/our talk.rttm")["our_talk"]
    assert found.labels() == ["s1", "s2"]
    whole = Timeline([reference.get_timeline().extent()])
    assert DiarizationErrorRate(collar=0.5)(reference, found, uem=whole) < 0.05


@pytest.mark.parametrize("n_turns, n_people", [(2, 1), (12, 2)])
def test_like_voices_are_two_people_if_they_take_turns_and_one_if_they_change_once(n_turns, n_people):
    voices = np.array([[1, 0, 0], [0.7, 0.714, 0]])  # a cosine of 0.7
    truth = np.arange(2400) * n_turns // 2400 % 2
    prints = voices[truth].T + np.random.default_rng(0).normal(0, 0.1, (3, 2400))
    owners = np.array(TurnTaker(384, 40, hard=False).find_owners(prints, 2, speech_share=1))
    expected = truth * (n_people - 1)
    assert max(np.mean(owners == expected), np.mean(owners != expected)) > 0.98


def test_two_who_overlap_stay_apart_though_each_pauses_and_their_voiceprints_are_alike():
    is_solo = np.arange(160) % 80 < 36  # 45% of four seconds, which is as much as noise may leave of a lone voice
    sources = np.stack([np.ones(160), 1 - is_solo])
    solo = np.where(is_solo, 0.99, 0.01)
    piece = Piece(sources, sources[..., None], sources, solo, np.ones((2, 160)), sources.sum(0))
    (taken,) = TurnTaker(hop=1, frames_per_s=40, hard=False)([piece])
    np.testing.assert_allclose(taken.outputs, sources, atol=0.01)
