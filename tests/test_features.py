import shutil
import subprocess
import sys

import librosa
import numpy as np
import pytest
import torch

from minispeech import features
from minispeech.data import demo
from minispeech.features import MELS, griffin_lim, istft, log_mel, stft


def test_stft_matches_librosa_and_inverts(speech):
    spectrum = stft(torch.from_numpy(speech), 512, 160, 400)
    np.testing.assert_allclose(spectrum.T, librosa.stft(speech, n_fft=512, hop_length=160, win_length=400), atol=1e-4)
    np.testing.assert_allclose(istft(spectrum, 160, len(speech), 400), speech, atol=1e-5)


@pytest.mark.parametrize("name", ["16k", "ttslearn", "natspeech"])
def test_mels_match_librosa(speech, name):
    s = MELS[name]
    mel = librosa.feature.melspectrogram(
        y=speech, sr=s.rate, n_fft=s.n_fft, hop_length=s.hop, win_length=s.window, n_mels=s.n_mels, power=1,
        fmin=s.low_hz, fmax=s.high_hz, pad_mode=s.pad_mode,
    )  # fmt: skip
    np.testing.assert_allclose(
        log_mel(torch.from_numpy(speech), s).T, np.log(mel.clip(s.floor)) / np.log(s.log_base), atol=2e-3
    )


def test_the_hifigan_setting_follows_its_formula(speech):
    spectrum = librosa.stft(np.pad(speech, 384, "reflect"), n_fft=1024, hop_length=256, center=False)
    mel = librosa.filters.mel(sr=22050, n_fft=1024, n_mels=80, fmax=8000) @ np.sqrt(np.abs(spectrum) ** 2 + 1e-9)
    np.testing.assert_allclose(log_mel(torch.from_numpy(speech), MELS["hifigan"]).T, np.log(mel.clip(1e-5)), atol=2e-3)


@pytest.mark.parametrize("name", ["16k", "hifigan", "natspeech"])
@pytest.mark.parametrize("samples", [0, 3, 600, 256_000, 257_024, 257_025, 512_513, 600_000])
def test_streamed_mels_equal_whole_ones(samples, name):
    wave = np.random.default_rng(0).standard_normal(samples).astype("f")
    streamed = torch.cat(list(features.log_mel_stream(np.array_split(wave, 7), MELS[name])))
    torch.testing.assert_close(streamed, log_mel(wave, MELS[name]))


def test_griffin_lim_is_as_good_as_librosas(speech):
    s = MELS["16k"]
    mel = log_mel(torch.from_numpy(speech), s)
    magnitude = librosa.feature.inverse.mel_to_stft(mel.exp().numpy().T, sr=s.rate, n_fft=s.n_fft, power=1)
    theirs = librosa.griffinlim(magnitude, hop_length=s.hop, win_length=s.window, random_state=0)
    errors = [
        (log_mel(w, s)[: len(mel)].exp() - mel.exp()).norm() for w in (griffin_lim(mel, s), torch.from_numpy(theirs))
    ]
    assert errors[0] < 1.1 * errors[1]


@pytest.mark.parametrize("voice", ["v1", "v4"])
def test_pitch_agrees_with_librosa(voice):
    wave = demo.speak("salo minami", voice, np.random.default_rng(0))
    ours = features.pitch(torch.from_numpy(wave), MELS["16k"]).numpy()
    theirs = librosa.yin(wave, fmin=60, fmax=600, sr=16000, frame_length=1024, hop_length=256)
    cents = 1200 * np.abs(np.log2(ours[ours > 0] / theirs[ours > 0]))
    assert len(ours) == len(theirs) and (ours > 0).mean() > 0.5 and np.percentile(cents, 90) < 25
    assert not ours[:15].any()  # silence, then the hiss of "s"


@pytest.mark.parametrize("name", MELS)
def test_pitch_finds_any_tone_in_each_frame_of_the_mel(name):
    s = MELS[name]
    for hz in np.random.default_rng(0).uniform(65, 580, 5):
        wave = np.sin(2 * np.pi * hz * np.arange(s.rate // 2) / s.rate)
        found = features.pitch(wave, s)
        assert len(found) == len(log_mel(wave, s))
        np.testing.assert_allclose(found[3:-3], hz, rtol=2e-3)


@pytest.mark.parametrize("shape", [(0,), (2, 0), (1,), (2, 3, 777)])
def test_the_stft_inverts_with_any_leading_axes(shape):
    wave = torch.randn(shape)
    torch.testing.assert_close(istft(stft(wave, 256, 64), 64, shape[-1]), wave)


def test_the_mel_has_a_finite_gradient_in_silence_and_after_inference():
    settings = features.MelSettings(window=700, n_mels=20)  # not yet cached
    with torch.inference_mode():
        log_mel(torch.zeros(4000), settings)
    wave = torch.cat([torch.zeros(2000), torch.randn(2000)]).requires_grad_()
    with torch.profiler.profile() as profile:
        log_mel(wave, settings).sum().backward()
    assert wave.grad.isfinite().all() and wave.grad.any()
    assert not any("reflection_pad" in event.name for event in profile.events())  # CUDA's is not deterministic


def test_what_would_come_out_wrong_is_refused(speech):
    s = MELS["16k"]
    for call in (
        lambda: griffin_lim(log_mel(speech, s).T, s),
        lambda: log_mel(np.stack([speech] * 2, 1), s),
        lambda: features.pitch(np.int16(32768 * speech), s),
    ):
        with pytest.raises(ValueError, match="transpose"):
            call()


def test_the_file_works_when_copied_out_alone(tmp_path):
    shutil.copy(features.__file__, tmp_path)
    program = "import features, torch; print(*features.log_mel(torch.zeros(2560), features.MELS['16k']).shape)"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path).split() == [b"11", b"80"]
