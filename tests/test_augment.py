import numpy as np
import pytest
import scipy.signal
import torch

from minispeech.data import augment

RATE = 16000
SIZE_M, SOURCE_M = np.array([5.0, 4.0, 3.0]), np.array([1.0, 1.3, 1.6])
MICS_M = np.array([[3.5, 2.5, 1.1], [3.6, 2.5, 1.1]])


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def test_early_echoes_match_pyroomacoustics(rng):
    pra = pytest.importorskip("pyroomacoustics")
    rt60_s = 0.4
    surface = 2 * (SIZE_M @ np.roll(SIZE_M, 1))
    absorption = 1 - np.exp(-24 * np.log(10) * SIZE_M.prod() / (343 * surface * rt60_s))  # Eyring
    room = pra.ShoeBox(SIZE_M, fs=RATE, materials=pra.Material(absorption), max_order=12)
    room.add_source(SOURCE_M).add_microphone_array(MICS_M.T).compute_rir()
    delay = pra.constants.get("frac_delay_length") // 2
    band = scipy.signal.butter(4, (200, 5000), "bandpass", fs=RATE, output="sos")  # each has a sinc of its own
    responses = augment.impulse_response(SIZE_M, SOURCE_M, MICS_M, rt60_s, RATE, rng)
    for ours, (theirs,) in zip(responses, room.rir, strict=True):
        ours, theirs = (scipy.signal.sosfilt(band, taps[:800]) for taps in (ours, theirs[delay:]))
        assert np.corrcoef(ours, theirs)[0, 1] > 0.99


def test_the_direct_sound_arrives_on_time_at_one_over_the_distance(rng):
    responses = augment.impulse_response(SIZE_M, SOURCE_M, MICS_M, 0.3, RATE, rng)
    for response, distance_m in zip(responses, np.linalg.norm(MICS_M - SOURCE_M, axis=1), strict=True):
        delay = distance_m / 343 * RATE
        direct = response[: round(delay) + 10]
        assert direct.argmax() == round(delay) and direct.sum() == pytest.approx(1 / distance_m, rel=0.02)


@pytest.mark.parametrize("rt60_s", [0.25, 0.5, 0.9])
def test_a_room_rings_for_its_reverberation_time(rt60_s, rng):
    response = augment.impulse_response(SIZE_M, SOURCE_M, MICS_M, rt60_s, RATE, rng)[0]
    remaining = np.cumsum(response[::-1].astype(float) ** 2)[::-1]  # Schroeder's integral
    start, end = (np.argmax(remaining < remaining[0] * 10 ** (-db / 10)) for db in (15, 35))
    assert 3 * (end - start) / RATE == pytest.approx(rt60_s, rel=0.15)


def test_random_rooms_follow_the_seed_and_keep_the_power():
    for seed in range(10):
        first, second = (
            augment.random_room([(1, 0.3), (20, 9)], 0.3, RATE, np.random.default_rng(seed), n_mics=3, spacing_m=0.05)
            for _ in range(2)
        )
        assert all(np.array_equal(a, b) and len(a) == 3 for a, b in zip(first, second, strict=True))
        responses = torch.fft.irfft(augment.room_spectra(first, 8192))
        np.testing.assert_allclose(responses.square().sum(2).mean(1), 1, rtol=1e-4)


@pytest.mark.parametrize("speed", [0.8, 1, 1.25])
def test_pitch_follows_the_speed(speed):
    def tone(cycles_per_sample, samples):
        return np.sin(2 * np.pi * cycles_per_sample * np.arange(samples))

    wave, samples = tone(0.01, 4000), round(4000 / speed)
    expected = tone(0.01 * speed, samples)
    np.testing.assert_allclose(augment.stretch(torch.tensor(wave), samples), expected, atol=1e-6)
    rough = augment.at_speed(wave, speed)
    assert len(rough) == samples
    centres = (np.arange(samples) + 0.5) * speed - 0.5  # where the middle of each new sample lies among the old
    np.testing.assert_allclose(rough, np.sin(2 * np.pi * 0.01 * centres.clip(0, 3999)), atol=1e-3)


def test_crops_reach_both_ends_and_keep_a_short_clip(rng):
    assert {tuple(augment.random_crop(np.arange(4), 2, rng)) for _ in range(50)} == {(0, 1), (1, 2), (2, 3)}
    assert augment.random_crop(np.arange(3), 5, rng).tolist() == [0, 1, 2]


def test_noise_lies_at_its_snr_and_a_pause_is_not_raised(rng):
    speech = torch.randn(40, 4000) * torch.rand(40, 1)
    noise = augment.at_snr(torch.randn(40, 4000), speech, (5, 15), rng)
    snr_db = 20 * (speech.std(1) / noise.std(1)).log10()
    assert 5 <= snr_db.min() < 7 and 13 < snr_db.max() <= 15
    pause = augment.at_snr(1e-6 * torch.randn(40, 4000), speech, (0, 0), rng, min_rms=1e-3)
    np.testing.assert_allclose(pause.std(1) / speech.std(1), 1e-3, rtol=0.1)


def test_microphone_responses_are_smooth_and_centred(rng):
    responses = augment.microphone_responses(200, 2, 40, rng)
    assert responses.shape == (200, 2, 40) and abs(responses.mean()) < 0.03
    assert 0.3 < responses.std() < 0.45 and responses.diff().std() < 0.12


def test_warping_moves_a_formant_a_little_and_muffling_spares_the_bass(rng):
    mels = torch.zeros(100, 2, 40)
    mels[:, 1, 14] = 1
    assert torch.equal(augment.warp_and_muffle(mels, 0, rng), mels)
    flat, formant = augment.warp_and_muffle(mels, 1, rng).unbind(1)
    assert not flat[:, :16].any() and (flat.diff() <= 0).all() and (flat[:, -1] < 0).all()
    assert {13, 14, 15} <= set(formant.argmax(1).tolist()) <= {12, 13, 14, 15, 16}
