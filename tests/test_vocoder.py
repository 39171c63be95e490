"""The vocoder's signal processing against plain formulas, and what `vocode` promises."""

import json
import re

import numpy as np
import pytest
import scipy.ndimage
import scipy.signal
import soundfile as sf
import torch
from conftest import train
from torch.utils._python_dispatch import TorchDispatchMode

from minispeech import audio, vocode
from minispeech.__main__ import main
from minispeech.data import demo
from minispeech.data.corpus import read_corpus
from minispeech.data.vocoder import VocoderBatches, load_waves
from minispeech.errors import InputError
from minispeech.features import MELS, log_mel, mel_filters, pitch
from minispeech.models import vocoder as dsp
from minispeech.vocode import Vocoder, save_mel

MEL = MELS["16k"]


def model_for(settings):
    names = "rate n_fft window hop n_mels low_hz high_hz floor".split()
    return dsp.SourceFilter(**{name: getattr(settings, name) for name in names}, width=4, layers=1, pitch_layers=1)


def mel_error(wave, reference, settings=MEL):
    return float((log_mel(wave[: len(reference)], settings) - log_mel(reference, settings)).abs().mean())


@pytest.fixture(scope="module")
def vocoder():
    return Vocoder()


@pytest.fixture(scope="module")
def recording(speech):
    """The demo's speech is so regular that it needs some noise to have a recording's grain."""
    return speech + np.random.default_rng(0).normal(0, 0.01, len(speech)).astype(np.float32)


@pytest.mark.parametrize("name", MELS)
def test_the_models_own_mel_is_that_of_the_features(name):
    model, wave = model_for(MELS[name]), torch.randn(1, 20 * MELS[name].hop)
    torch.testing.assert_close(model.to_mels, mel_filters(MELS[name]), atol=1e-6, rtol=1e-3)
    spectrum = torch.stft(wave, model.n_fft, model.hop, len(model.hann), model.hann, return_complex=True).mT
    torch.testing.assert_close(model.mel_magnitudes(wave), spectrum.abs() @ model.to_mels)
    torch.testing.assert_close(model._istft(model._stft(wave), wave.shape[1]), wave)


@pytest.mark.parametrize("hz", [50, 123.4, 800])
def test_pulses_are_a_sum_of_harmonics_under_nyquist(hz):
    f0 = hz / 16000
    phase = f0 * np.arange(4000)
    weights = np.clip(0.49 / f0 - np.arange(1, 200), 0, 1)
    expected = 2 * f0**0.5 * weights @ np.cos(2 * np.pi * np.outer(np.arange(1, 200), phase))
    pulses = dsp.pulse_train(torch.tensor(phase), torch.tensor(f0, dtype=torch.float64))
    np.testing.assert_allclose(pulses, expected, atol=1e-5)
    assert weights.nonzero()[0].max() + 1 < 0.5 / f0 and float(pulses.square().mean()) == pytest.approx(1, abs=0.2)


def test_the_phase_stays_exact_for_a_minute():
    f0_hz = 200 * 2 ** torch.sin(torch.arange(3750.0) / 30)
    exact = np.cumsum(np.exp(np.interp(np.arange(3749 * 256) / 256, np.arange(3750), f0_hz.double().log())) / 16000)
    error = (model_for(MEL).phase(f0_hz[None])[0].numpy() - exact + 0.5) % 1 - 0.5
    assert np.abs(error).max() < 0.01


def test_a_steady_minimum_phase_filter_is_scipys():
    numerator, denominator = [1, 0.5], [1, -1.2, 0.72]  # the zero and the poles lie inside the unit circle
    response = torch.tensor(scipy.signal.freqz(numerator, denominator, 257, include_nyquist=True)[1])
    rebuilt = torch.polar(response.abs(), dsp.minimum_phase(response.abs().log()))
    source = torch.randn(1, 1, 1024, dtype=torch.float64)
    filtered = dsp.apply_filters(source, rebuilt.expand(1, 1, 9, -1), step=128)
    np.testing.assert_allclose(filtered[0], scipy.signal.lfilter(numerator, denominator, source[0, 0]), atol=1e-5)


@pytest.mark.parametrize("polarity", [1, -1])
def test_aligned_pulses_fall_on_the_recordings(polarity):
    time = torch.arange(40 * 256.0)[None]
    true_phase = time * 120 / 16000 + 0.3
    wave = polarity * dsp.pulse_train(true_phase, torch.tensor(120 / 16000))
    aligned = dsp.align_phase(time * 121.5 / 16000, wave, 256)  # a tracker's F0, which drifts by a whole cycle
    assert ((aligned - true_phase + 0.5) % 1 - 0.5).abs().max() < 0.06


def test_the_losses_match_their_formulas():
    made, target = torch.randn(2, 1, 2048)
    expected = 0
    for size in (64, 256, 512, 1024):
        window = scipy.signal.get_window("hann", size)
        frames = np.lib.stride_tricks.sliding_window_view(np.r_[made, target], size, 1)[:, :: size // 2]
        loudness = np.abs(np.fft.rfft(frames * window / np.linalg.norm(window))) ** 0.3
        expected += np.abs(loudness[0] - loudness[1]).mean()
    assert float(dsp.spectral_loss(made, target)) == pytest.approx(expected, rel=1e-3)

    # A pitch network that always says 200 Hz, exactly as the labels would.
    model, mel = model_for(MEL), torch.zeros(1, 9, 80)
    cents = 1200 * np.log2(np.geomspace(50, 800, 192) / 200)
    with torch.no_grad():
        model.pitch_network.output.weight.zero_()
        model.pitch_network.output.bias.copy_(torch.tensor(-0.5 * (cents / 25) ** 2))
        f0_hz = torch.tensor([[0, 0, 0, 1, 1, 1, 1, 0, 0.0]])
        assert model.pitch(mel)[0].numpy() == pytest.approx(200, rel=1e-3)
        assert float(model.losses(mel, target, 200 * f0_hz)["pitch"]) == pytest.approx(0, abs=1e-4)
        two_deviations_off = 200 * 2 ** (50 / 1200) * f0_hz  # the divergence of two Gaussians is (shift / σ)² / 2
        assert float(model.losses(mel, target, two_deviations_off)["pitch"]) == pytest.approx(0.03 * 2, rel=0.01)


def test_sharpening_is_unsharp_masking_at_the_same_energy():
    mel = np.random.default_rng(0).normal(size=(30, 60))
    envelope = scipy.ndimage.gaussian_filter1d(mel, 2, axis=1)
    expected = mel + 0.45 * (envelope - scipy.ndimage.uniform_filter1d(envelope, 13, axis=1))
    expected = 1.4 * expected - 0.4 * scipy.ndimage.uniform_filter1d(expected, 9, axis=0)
    expected = 1.2 * expected - 0.2 * scipy.ndimage.uniform_filter1d(expected, 13, axis=1)
    sharp = dsp.sharpen(torch.tensor(mel)[None], torch.tensor(envelope)[None])[0].numpy()
    rest = (sharp - expected)[4:-4, 12:-12]
    assert np.abs(np.diff(np.diff(rest, axis=0), axis=1)).max() < 1e-9  # a gain for each frame, and one for each band
    np.testing.assert_allclose(np.exp(2 * sharp).sum(0), np.exp(2 * mel).sum(0))


def test_each_round_of_matching_comes_nearer(speech):
    model, mel = model_for(MEL), log_mel(speech, MEL)[None]
    waves = (model(mel, torch.full(mel.shape[:2], 125.0), rounds=n).detach() for n in (0, 1, 3, 6))
    errors = [float((log_mel(wave, MEL) - mel).abs().mean()) for wave in waves]
    assert errors == sorted(errors, reverse=True) and errors[-1] < errors[0] / 3


def test_training_uses_no_operation_that_deterministic_cuda_refuses():
    """From the list in the documentation of `torch.use_deterministic_algorithms`."""
    called = set()

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
            is_exact = "cumsum" in str(operation) and not args[0].is_floating_point()
            called.add("" if is_exact else str(operation))
            return operation(*args, **kwargs or {})

    model, wave = model_for(MEL), torch.randn(2, 12 * 256)
    mel = log_mel(wave, MEL)
    with Recorder():
        sum(model.losses(mel, wave, torch.full((2, 13), 120.0)).values()).backward()
    assert "aten.convolution_backward.default" in called
    assert not [name for name in called if re.search("cumsum|reflection_pad|upsample|median|adaptive|bincount", name)]


@pytest.mark.parametrize("seed", range(3))
def test_an_excerpts_pitch_and_mel_are_those_of_its_wave_at_any_speed(seed, corpus):
    source = VocoderBatches(load_waves(read_corpus(corpus), 16000), MEL, batch_size=3, frames=40, speed_spread=0.3)
    for mel, wave, f0_hz in zip(*source.batch(0, 0, 0, np.random.default_rng(seed)), strict=True):
        torch.testing.assert_close(log_mel(wave, MEL)[2:-2], mel[2:-2], atol=1e-3, rtol=0)
        heard = pitch(wave, MEL)
        assert float((heard / f0_hz)[(heard > 0) & (f0_hz > 0)].median()) == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("gain", [1e-6, 0.03, 3e4])
def test_any_level_gives_the_same_sound(gain, vocoder, speech):
    plain = vocoder(speech, 16000)
    assert len(plain) == len(speech) and plain.std() == pytest.approx(speech.std(), rel=0.1)
    assert np.abs(vocoder(gain * speech, 16000) / gain - plain).max() < 0.02 * np.abs(plain).max()


def test_silence_stays_silent_and_a_seed_repeats(vocoder, speech):
    wave = vocoder(np.r_[np.zeros(8000), speech, np.zeros(8000)], 16000)
    assert not wave[:7000].any() and not wave[-7000:].any() and not vocoder(np.zeros(5000), 16000).any()
    assert not vocoder.from_mel(log_mel(torch.zeros(5000), MEL)).any()
    assert np.array_equal(vocoder(speech, 16000), Vocoder()(speech, 16000))
    assert not np.array_equal(vocoder(speech, 16000), Vocoder(seed=1)(speech, 16000))


def whole_and_joined(frames, smooth, vocoder, monkeypatch):
    monkeypatch.setattr(vocode, "LEAST_GRAIN", 1e3 if smooth else 0)
    mel = log_mel(demo.speak("a" * 50, "v3", np.random.default_rng(0))[4000:], MEL)[:frames]
    mel = mel.clamp(max=-0.5)  # one peak in every block, or each would be levelled by another gain
    f0_hz = np.linspace(110, 170, frames)
    monkeypatch.setattr(torch, "randn", lambda shape, generator: torch.zeros(shape))  # blocks draw in another order
    whole = vocoder.from_mel(mel, f0_hz=f0_hz)
    monkeypatch.setattr(vocode, "BLOCK_FRAMES", 100)
    return whole, vocoder.from_mel(mel, f0_hz=f0_hz)


@pytest.mark.parametrize("frames", [0, 1, 2, 100, 164, 165, 265])
def test_blocks_join_without_a_trace(frames, vocoder, monkeypatch):
    whole, joined = whole_and_joined(frames, False, vocoder, monkeypatch)
    assert len(joined) == frames * 256 and np.abs(joined - whole).max(initial=0) <= 0.01 * np.abs(whole).max(initial=0)


def test_the_blocks_of_a_predicted_mel_join_in_phase(vocoder, monkeypatch):
    """Sharpening keeps each block's own long-term spectrum, so the samples differ a little throughout."""
    whole, joined = (wave.reshape(-1, 256) for wave in whole_and_joined(265, True, vocoder, monkeypatch))
    for frame in (*range(126, 138), *range(226, 238)):
        assert np.corrcoef(whole[frame], joined[frame])[0, 1] > 0.98


def test_a_stream_is_answered_before_it_ends(vocoder):
    taken = []

    def endless():
        while True:
            taken.append(1)
            yield np.random.default_rng(0).normal(0, 0.1, 16000)

    assert len(next(vocoder.stream(endless(), 16000))) and len(taken) < 40


def test_a_smooth_mel_is_told_from_a_recordings_and_sharpened(vocoder, recording, monkeypatch):
    mel = log_mel(recording, MEL).numpy()
    blurred = scipy.ndimage.gaussian_filter(mel, 1)
    plain, sharpened = vocoder.from_mel(mel), log_mel(vocoder.from_mel(blurred), MEL)
    monkeypatch.setattr(vocode, "LEAST_GRAIN", 0)
    assert np.array_equal(plain, vocoder.from_mel(mel))
    assert sharpened.std() > 1.1 * log_mel(vocoder.from_mel(blurred), MEL).std()


@pytest.mark.parametrize("name", ["hifigan", "ttslearn", "natspeech"])
def test_other_mel_settings_keep_level_and_timing(name, corpus, speech, tmp_path):
    vocoder = Vocoder(train("vocoder", corpus / "v1", tmp_path, "--steps", 1, "--features", name) / "best.pt")
    wave = audio.resample(speech, 16000, vocoder.rate)
    wave += np.random.default_rng(0).normal(0, 0.01, len(wave)).astype(np.float32)
    wave = wave[: len(wave) // MELS[name].hop * MELS[name].hop]
    made = vocoder.from_mel(log_mel(wave, MELS[name]), f0_hz=pitch(wave, MELS[name]))
    envelopes = [np.convolve(np.abs(x), np.hanning(1024), "same") for x in (made[: len(wave)], wave)]
    delay = scipy.signal.correlate(*envelopes).argmax() - (len(wave) - 1)
    assert abs(delay) < MELS[name].hop / 4 and made.std() == pytest.approx(wave.std(), rel=0.15)


def test_the_command_takes_audio_and_mels_and_refuses_wrong_ones(recording, tmp_path, capsys):
    mel = log_mel(recording, MEL).numpy()
    sf.write(tmp_path / "stereo.flac", audio.resample(np.c_[recording, recording], 16000, 44100), 44100)
    save_mel(tmp_path / "ours.npy", mel, MEL)
    np.testing.assert_array_equal(np.load(tmp_path / "ours.npy"), mel.T)
    np.save(tmp_path / "bare.npy", mel.T)
    save_mel(tmp_path / "other.npy", mel, MELS["hifigan"])
    wrong = dict(
        turned=mel,
        decibels=8.7 * mel.T,
        broken=mel.T * np.nan,
        objects=np.array([{}]),
        empty=np.zeros(0),
        standardised=((mel - mel.mean(0)) / mel.std(0)).T,
        unit_range=(mel.T - mel.min()) / np.ptp(mel),
        symmetric=8 * (mel.T - mel.min()) / np.ptp(mel) - 4,
        magnitudes=np.exp(mel.T),
        of_integers=mel.T + np.log(2**15),
        base_ten=np.pad(mel, ((9, 9), (0, 0)), constant_values=np.log(1e-3)).T / np.log(10),
    )
    for name, array in wrong.items():
        np.save(tmp_path / f"{name}.npy", array)
    with pytest.raises(SystemExit, match="2"):
        main(["vocode", "shipped", *map(str, sorted(tmp_path.iterdir())), "--out", str(tmp_path / "o")])
    printed = capsys.readouterr().err
    assert [name for name in [*wrong, "other"] if f"{tmp_path / name}.npy: " not in printed] == []
    assert "for other mels" in printed
    assert sorted(path.stem for path in (tmp_path / "o").iterdir()) == ["bare", "ours", "stereo"]
    assert all(mel_error(audio.read(path)[0], recording) < 0.2 for path in (tmp_path / "o").iterdir())


def test_wrong_arrays_are_refused_and_loud_speech_is_not(vocoder, speech):
    with pytest.raises(InputError, match=r"\(frames, 80\)"):
        vocoder.from_mel(np.zeros((80, 50)))
    with pytest.raises(InputError, match="normalised"):
        vocoder.from_mel(np.zeros((50, 80)))
    assert vocoder.from_mel(log_mel((4 * speech / speech.max()).clip(-1, 1), MEL)).any()


def test_evaluate_scores_beside_griffin_lim(trained, corpus, capsys):
    main(["evaluate", str(trained("vocoder")), "--data", str(corpus / "v1/wavs/000.wav")])
    scores = json.loads(capsys.readouterr().out)
    assert scores["recordings"] == 1 and 0 < scores["mel_error_db"] < 3 and 0 < scores["griffin_lim"]["spectral"] < 1


def test_the_shipped_vocoder_finds_low_and_high_voices():
    for voice in ("v1", "v4"):
        wave = demo.speak("lumi moro alen", voice, np.random.default_rng(0))
        made = Vocoder()(wave, 16000)
        hz, made_hz = pitch(wave, MEL), pitch(made, MEL)
        assert ((made_hz / hz)[hz > 0] - 1).abs().lt(0.02).float().mean() > 0.9 and mel_error(made, wave) < 0.2
