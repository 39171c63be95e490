import numpy as np
import pytest
import torch

from minispeech import audio
from minispeech.data import dcnet as mixtures
from minispeech.data.corpus import read_corpus
from minispeech.data.dcnet import Mixtures
from minispeech.data.spectra import Spectra
from minispeech.errors import InputError
from minispeech.models.dcnet import mask_error

SMALL = Spectra(n_fft=384, hop=192, normalise=True, knee_hz=1200)


@pytest.fixture(scope="module")
def clips(corpus):
    return mixtures.load(read_corpus(corpus), 8000)


def items(clips, n_speakers=2, **options):
    return Mixtures(clips, SMALL, n_speakers, 12, 1.0, **options).waves(0, np.random.default_rng(0))


@pytest.mark.parametrize("rate", [8000, 16000, 22050, 44100, 48000])
def test_frames_last_as_long_at_any_rate_and_bands_cover_the_bins(rate):
    spectra = SMALL.at_rate(rate)
    assert spectra.n_fft / rate == pytest.approx(0.048, rel=1e-3) and spectra.n_fft == 2 * spectra.hop
    assert sum(spectra.band_widths) == spectra.n_fft // 2 + 1 and len(spectra.band_widths) < 150
    wave = torch.randn(5001)
    ones = torch.ones(1, 5001 // spectra.hop + 1, len(spectra.band_widths))
    np.testing.assert_allclose(spectra.apply_masks(spectra.spread(ones), wave)[0], wave, atol=1e-4)


def test_a_masks_error_over_bands_is_its_error_over_their_bins():
    sources = torch.randn(2, 2, 5, 193, dtype=torch.cfloat)
    mixture = sources.sum(1) + torch.randn(2, 5, 193, dtype=torch.cfloat)
    masks = torch.rand(2, 2, 5, len(SMALL.band_widths))
    pooled = SMALL.pool(torch.cat([mixture[:, None], sources], 1))
    bin_masks = masks.repeat_interleave(torch.tensor(SMALL.band_widths), -1)
    error = (bin_masks * mixture[:, None] - sources).abs().square().sum((2, 3))
    floor = 1e-3 * mixture.abs().square().sum((1, 2))[:, None]
    expected = ((error + floor) / (sources.abs().square().sum((2, 3)) + floor)).log10().mean(1)
    torch.testing.assert_close(mask_error(masks, pooled[:, 0], pooled[:, 1:]), expected)


def test_noise_lies_at_its_level_in_the_mixture_and_in_no_source(clips, tmp_path):
    audio.write(tmp_path / "hiss.wav", np.random.default_rng(0).normal(0.1, 0.1, 6000), 16000)  # shorter than a crop
    noise = mixtures.load_noise([tmp_path], 8000)
    for clean, noisy in zip(items(clips), items(clips, noise=noise, snr_range_db=(7, 7)), strict=True):
        assert torch.equal(clean[1:], noisy[1:])
        assert 20 * (clean[0].std() / (noisy[0] - clean[0]).std()).log10() == pytest.approx(7, abs=0.01)
    train, valid = mixtures.split_noise(noise)
    np.testing.assert_array_equal(np.concatenate([train[0], valid[0]]), noise[0])


def test_a_share_of_the_mixtures_is_in_a_room_with_its_sources(clips):
    pairs = zip(items(clips), items(clips, reverb=0.5), strict=True)
    changed = [(dry, wet) for dry, wet in pairs if not torch.equal(dry, wet)]
    assert 2 <= len(changed) <= 10
    for dry, wet in changed:
        torch.testing.assert_close(wet[0], wet[1:].sum(0))
        torch.testing.assert_close(wet[1:].std(1), dry[1:].std(1))
        assert (wet[1:] - dry[1:]).std() > 0.3 * dry[1:].std()


@pytest.mark.parametrize("n_speakers", [2, 3])
def test_speakers_in_turns_overlap_little_and_some_talk_alone(clips, n_speakers):
    waves = torch.stack(items(clips, n_speakers, turns=1.0))
    torch.testing.assert_close(waves[:, 0], waves[:, 1:].sum(1))
    n_talking = (waves[:, 1:] != 0).sum(1)  # (B, samples)
    assert n_talking.min() == 1 and 0 < (n_talking > 1).float().mean() < 0.3
    assert (waves[:, -1] == 0).all(1).any()


def test_one_speaker_is_refused_with_the_count(clips):
    with pytest.raises(InputError, match="1 speakers cannot make mixtures of 2"):
        Mixtures(clips.where(lambda u: u.speaker == "v1"), Spectra(), 2, 4, 1.0)
