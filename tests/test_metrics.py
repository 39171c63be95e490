import itertools

import librosa
import numpy as np
import pytest
import scipy.fft
import scipy.spatial
import torch

from minispeech import metrics
from minispeech.errors import InputError


def test_si_sdr_improvement_equals_the_judges(judge):
    rng = np.random.default_rng(0)
    for speakers in (2, 3):
        sources = rng.normal(0.1, 1, (speakers, 999))
        estimates = (sources + rng.normal(0, 0.5, sources.shape))[::-1]
        assert metrics.si_sdr_improvement(estimates, sources) == pytest.approx(
            judge.si_sdr_improvement(estimates, sources)
        )


def test_si_sdr_of_orthogonal_noise():
    source, noise = (f(np.arange(1000) * np.pi / 50) for f in (np.sin, np.cos))
    assert metrics.si_sdr(3 * (source + 0.1 * noise), source) == pytest.approx(20)


def test_mel_cepstral_distortion_matches_scipy_and_librosa():
    a, b = (np.random.default_rng(n).normal(size=(n, 80)) for n in (17, 23))
    totals, path = librosa.sequence.dtw(*((scipy.fft.dct(mel)[:, 1:14] / 160).T for mel in (a, b)))
    distortion, ours = metrics.mel_cepstral_distortion(a, b)
    assert distortion == pytest.approx(6.141851 * totals[-1, -1] / len(path)) and np.array_equal(ours, path[::-1])
    assert metrics.mel_cepstral_distortion(a.repeat(2, 0) + 3, a)[0] == pytest.approx(0, abs=1e-9)


def tokens(phone_weight, speaker_weight, rng):
    return [
        (
            phone_weight * np.eye(8)[p]
            + speaker_weight * np.eye(8)[4 + s]
            + rng.normal(0, 0.3, (rng.integers(3, 7), 8)),
            f"p{p}",
            (f"c{c}", "x"),
            f"s{s}",
        )
        for p, s, c, _ in np.ndindex(3, 3, 12, 2)
    ]


@pytest.mark.parametrize("across", [True, False])
def test_abx_is_zero_for_phones_and_chance_for_anything_else(across):
    rng = np.random.default_rng(0)
    assert metrics.abx_error(tokens(3, 1, rng), across) == 0
    assert 42 < metrics.abx_error(tokens(0, 3, rng), across) < 58
    assert metrics.abx_error([(np.ones((3, 2)), *token[1:]) for token in tokens(0, 0, rng)], across) == 50
    assert metrics.abx_error(tokens(1, 1, rng)[:1], across) is None


def test_a_sequence_of_no_frames_is_refused():
    items = tokens(1, 1, np.random.default_rng(0))
    with pytest.raises(InputError, match="no frames"):
        metrics.abx_error([*items, (np.ones((0, 8)), *items[0][1:])])
    with pytest.raises(InputError, match="no frames"):
        metrics.mel_cepstral_distortion(np.ones((0, 80)), np.ones((5, 80)))


def test_abx_agrees_with_the_judge(judge, tmp_path):
    items = tokens(0.35, 0.5, np.random.default_rng(0))
    lines = [
        f"{n} 0 {len(frames)} {phone} {' '.join(context)} {who}"
        for n, (frames, phone, context, who) in enumerate(items)
    ]
    (tmp_path / "item").write_text("\n".join(["#", *lines]))
    theirs = judge.abx_error({str(n): item[0] for n, item in enumerate(items)}, tmp_path / "item", 1)
    assert 10 < theirs < 40 and metrics.abx_error(items) == pytest.approx(theirs, abs=3)  # each draws its own triples


def test_bitrate():
    assert metrics.bitrate(np.array([5, 5, 1, 2])) == 75
    assert metrics.bitrate([[0, 1, 2, 3]]) == 100


def test_si_sdr_improvement_pairs_each_source_with_its_estimate():
    first, second, third = (np.sin(np.arange(1000) * np.pi / period) for period in (50, 25, 10))  # orthogonal
    estimates = np.array([second + 0.1 * third, first + 0.01 * third])
    assert metrics.si_sdr_improvement(estimates, np.array([first, second])) == pytest.approx(30)
    assert metrics.si_sdr(torch.tensor(estimates[0]), torch.tensor(second)) == pytest.approx(20)
    with pytest.raises(InputError, match="one length"):
        metrics.si_sdr(first[1:], second)


def test_abx_equals_a_count_over_every_triple():
    """One token in each cell leaves nothing to draw, and every contrast has as many triples."""
    rng = np.random.default_rng(0)
    frames = {cell: rng.normal(size=(rng.integers(1, 9), 5)) for cell in np.ndindex(4, 3)}  # (phone, speaker)

    def distance(first, second):
        angles = np.arccos(1 - scipy.spatial.distance.cdist(frames[first], frames[second], "cosine"))
        totals, path = librosa.sequence.dtw(C=angles)
        return totals[-1, -1] / len(path)

    errors = [
        distance((a, speaker), (a, other)) > distance((b, speaker), (a, other))
        for a, b in itertools.permutations(range(4), 2)
        for speaker, other in itertools.permutations(range(3), 2)
    ]
    items = [(value, str(phone), ("", ""), str(speaker)) for (phone, speaker), value in frames.items()]
    assert metrics.abx_error(items) == pytest.approx(100 * np.mean(errors))
