import shutil

import numpy as np
import pytest
import torch

from minispeech import audio
from minispeech.data import dcnet as mixtures
from minispeech.data.corpus import read_corpora, read_corpus
from minispeech.data.dcnet import Mixtures, Spectra
from minispeech.data.noise import synthetic_noise
from minispeech.errors import InputError
from minispeech.models.dcnet import mask_error

SMALL = Spectra(n_fft=384, hop=192, normalise=True, knee_hz=1200)


@pytest.fixture(scope="module")
def clips(corpus):
    return mixtures.load(read_corpus(corpus), 8000)


def items(clips, n_speakers=2, **options):
    return list(Mixtures(clips, SMALL, n_speakers, 12, 1.0, **options).waves(0, np.random.default_rng(0)))


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
def test_frames_last_as_long_at_any_rate_and_bands_cover_the_bins(rate):
    spectra = SMALL.at_rate(rate)
    assert spectra.n_fft / rate == pytest.approx(0.048, rel=1e-3) and spectra.n_fft == 2 * spectra.hop
    assert sum(spectra.band_widths) == spectra.n_fft // 2 + 1 and len(spectra.band_widths) < 150
    wave = torch.randn(5001)
    ones = torch.ones(1, 5001 // spectra.hop + 1, len(spectra.band_widths))
    np.testing.assert_allclose(spectra.apply_masks(ones @ spectra.bands(wave.device), wave)[0], wave, atol=1e-4)


def test_a_masks_error_over_bands_is_its_error_over_their_bins():
    sources = torch.randn(2, 2, 5, 193, dtype=torch.cfloat)
    mixture = sources.sum(1) + torch.randn(2, 5, 193, dtype=torch.cfloat)
    masks = torch.rand(2, 2, 5, len(SMALL.band_widths))
    pooled = torch.stack([SMALL.pool(item) for item in torch.cat([mixture[:, None], sources], 1)])
    bin_masks = masks.repeat_interleave(torch.tensor(SMALL.band_widths), -1)
    error = (bin_masks * mixture[:, None] - sources).abs().square().sum((2, 3))
    floor = 1e-3 * mixture.abs().square().sum((1, 2))[:, None]
    expected = ((error + floor) / (sources.abs().square().sum((2, 3)) + floor)).log10().mean(1)
    torch.testing.assert_close(mask_error(masks, pooled[:, 0], pooled[:, 1:]), expected)


def test_noise_lies_at_its_level_in_the_mixture_and_in_no_source(clips, tmp_path):
    audio.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0.1, 0.1, 6000), 16000)  # shorter than a crop
    noise = mixtures.load_sounds(read_corpus(tmp_path), 8000)
    for clean, noisy in zip(items(clips), items(clips, noise=noise, snr_range_db=(7, 7)), strict=True):
        assert torch.equal(clean[1:], noisy[1:])
        assert 20 * (clean[0].std() / (noisy[0] - clean[0]).std()).log10() == pytest.approx(7, abs=0.01)
    train, valid = mixtures.split_noise(noise)
    np.testing.assert_array_equal(np.concatenate([train[0], valid[0]]), noise[0])


def test_varied_noise_is_at_times_absent_and_else_at_its_level(clips, tmp_path):
    tones(tmp_path, ["hum"])
    noise = mixtures.load_sounds(read_corpus(tmp_path), 8000)
    batches = Mixtures(clips, SMALL, 2, 60, 1.0, noise=noise, snr_range_db=(7, 7), vary_noise=True)
    waves = torch.stack([*batches.waves(0, np.random.default_rng(0))])
    speech = waves[:, 1:].sum(1)
    noises = waves[:, 0] - speech
    is_clean = noises.std(1) < 1e-6
    assert 4 < is_clean.sum() < 24 and len(pitches(noises).unique()) > 20
    np.testing.assert_allclose(20 * (speech.std(1) / noises.std(1))[~is_clean].log10(), 7, atol=0.01)


@pytest.mark.parametrize("rate, samples", [(8000, 512), (16000, 30001), (48000, 48000)])
def test_synthetic_noise_is_at_unit_level_and_both_tonal_and_broad(rate, samples):
    rng = np.random.default_rng(0)
    waves = np.stack([synthetic_noise(samples, rate, rng) for _ in range(30)])
    np.testing.assert_allclose(waves.std(1), 1, rtol=1e-3)
    spectra = np.abs(np.fft.rfft(waves)) ** 2
    peak_shares = spectra.max(1) / spectra.sum(1)
    assert peak_shares.min() < 0.05 and peak_shares.max() > 0.3


def test_a_share_of_the_mixtures_is_in_a_room_with_its_sources(clips):
    pairs = zip(items(clips), items(clips, reverb=0.5), strict=True)
    changed = [(dry, wet) for dry, wet in pairs if not torch.equal(dry, wet)]
    assert 2 <= len(changed) <= 10
    for dry, wet in changed:
        torch.testing.assert_close(wet[0], wet[1:].sum(0))
        torch.testing.assert_close(wet[1:].norm(dim=1), dry[1:].norm(dim=1))
        assert (wet[1:] - dry[1:]).std() > 0.3 * dry[1:].std()


@pytest.mark.parametrize("n_speakers", [2, 3])
def test_speakers_in_turns_overlap_little_and_some_talk_alone(clips, n_speakers):
    waves = torch.stack(items(clips, n_speakers, turns=1.0))
    torch.testing.assert_close(waves[:, 0], waves[:, 1:].sum(1))
    n_talking = (waves[:, 1:] != 0).sum(1)  # (B, samples)
    assert (n_talking == 1).float().mean() > 0.5 and 0 < (n_talking > 1).float().mean() < 0.3
    assert (waves[:, -1] == 0).all(1).any()


def test_the_papers_features_are_log_magnitudes_and_ours_do_not_depend_on_level():
    wave = torch.randn(3000)
    spectrum = torch.stft(wave, 256, 64, window=torch.hann_window(256), pad_mode="constant", return_complex=True).T
    torch.testing.assert_close(Spectra().features(Spectra().stft(wave)), spectrum.abs().log(), atol=1e-3, rtol=0)
    torch.testing.assert_close(SMALL.features(SMALL.stft(wave / 1000)), SMALL.features(SMALL.stft(wave)))


def tones(folder, names):
    """A recording for each name, of a tone at 400 Hz, 800 Hz and so on."""
    for number, name in enumerate(names, 1):
        audio.write(folder / f"{name}.wav", 0.5 * np.sin(np.arange(16000) * number * 400 * 2 * np.pi / 8000), 8000)


def pitches(sources):
    return torch.fft.rfft(sources).abs().argmax(-1) * 8000 / sources.shape[-1]


def test_fresh_mixtures_join_other_speakers_within_5_db_and_the_range_of_speeds(tmp_path):
    tones(tmp_path, ["ann/a", "bo/a"])
    clips = mixtures.load(read_corpus(tmp_path), 8000)
    sources = torch.stack(items(clips, speed_range=0.2))[:, 1:]
    speeds = pitches(sources).sort().values / torch.tensor([400, 800])
    assert 0.01 < speeds.log().abs().max() < 0.21
    assert 1 < (20 * sources.std(2).log10()).diff().abs().max() < 5


def test_recordings_that_name_nobody_are_never_mixed_with_each_other(tmp_path):
    tones(tmp_path, ["mine/a", "mine/b", "mine/c", "yours/a"])
    clips = mixtures.load(read_corpora([tmp_path / "mine", tmp_path / "yours"]), 8000)
    assert all(pitches(waves[1:]).max() == pytest.approx(1600, abs=5) for waves in items(clips))
    with pytest.raises(InputError, match="need 2 speakers, but there are 1; give a folder for each speaker"):
        items(mixtures.load(read_corpus(tmp_path / "mine"), 8000))


@pytest.mark.parametrize("n_speakers, own_speakers", [(3, False), (40, True)])
def test_validation_shares_no_recording_and_among_many_no_speaker(tmp_path, n_speakers, own_speakers):
    tones(tmp_path / "p0", "ab")
    for number in range(1, n_speakers):
        shutil.copytree(tmp_path / "p0", tmp_path / f"p{number}")
    train, valid = mixtures.split(mixtures.load(read_corpus(tmp_path), 8000), 2)
    assert len({u.path for u in train.utterances + valid.utterances}) == len(train) + len(valid) == 2 * n_speakers
    assert {u.speaker for u in train.utterances}.isdisjoint(u.speaker for u in valid.utterances) == own_speakers


@pytest.mark.parametrize("hiss", [0, 0.01])
def test_ready_mixtures_come_once_an_epoch_padded_and_with_their_noise(tmp_path, hiss):
    rng = np.random.default_rng(0)
    for n in range(5):
        first, second, noise = rng.normal(0, 1, (3, 3000 + 500 * n)) * [[0.1], [0.1], [hiss]]
        for name, wave in {"s1": first, "s2": second, "mix": first + second + noise}.items():
            audio.write(tmp_path / f"{name}/{n}.wav", wave, 8000)
    ready = Mixtures(mixtures.load(read_corpus(tmp_path), 8000), SMALL, 2, 3, 9.0)
    batches = [ready.batch(index, 1, 0, rng) for index in range(len(ready))]
    assert sorted(waves.shape[1] for batch in batches for waves in batch.waves) == [3000, 3500, 4000, 4500, 5000]
    for sources, length in zip(batches[0].sources, batches[0].lengths, strict=True):
        assert sources[:, :length].all() and not sources[:, length:].any()
    assert ready.survey()[2] == bool(hiss)
    with pytest.raises(InputError, match="a mixture of 2 speakers, but the model is for 3"):
        Mixtures(ready.clips, SMALL, 3, 3, 9.0)


def test_validation_takes_only_the_ends_of_a_few_long_recordings(tmp_path):
    for name in ("ann/a", "ann/b", "bo/a", "bo/b"):
        audio.write(tmp_path / f"{name}.wav", np.random.default_rng(0).normal(0, 0.1, 60 * 8000), 8000)
    train, valid = mixtures.split(mixtures.load(read_corpus(tmp_path), 8000), 2)
    assert train.seconds.sum() > 200 and {u.speaker for u in valid.utterances} == {"ann", "bo"}
