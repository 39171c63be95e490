import librosa
import numpy as np
import pytest
import torch

from minispeech import features
from minispeech import vad as endpoints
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


@pytest.mark.parametrize("samples", [0, 3, 600, 255_999, 256_000, 256_001, 2**18 + 1025, 600_000])
def test_streamed_mels_equal_whole_ones(samples):
    wave = np.random.default_rng(0).standard_normal(samples).astype("f")
    streamed = torch.cat(list(features.log_mel_stream(np.array_split(wave, 7), MELS["16k"])))
    torch.testing.assert_close(streamed, log_mel(torch.from_numpy(wave), MELS["16k"]))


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


def test_the_word_is_found_among_noise_and_a_click():
    rng = np.random.default_rng(0)
    wave = 0.003 * rng.standard_normal(48000)
    wave[20000:26000] += 0.2 * np.sin(np.arange(6000) * 0.2)
    wave[28000:32000] += 0.1 * np.sin(np.arange(4000) * 0.3)
    wave[4000:4040] = 0.9
    np.testing.assert_allclose(endpoints.find_word(wave, 16000), (20000, 32000), atol=320)
