import json

import numpy as np
import pytest
import released
import soundfile as sf
import torch
from conftest import train

import train_dcnet
from minispeech import audio, checkpoint
from minispeech.cli import main
from minispeech.errors import InputError
from minispeech.metrics import si_sdr
from minispeech.models.dcnet import Heads
from minispeech.separate import Separator, evaluate


@pytest.mark.parametrize(
    "rate, samples", [(8000, 32640), (8000, 90001), (44100, 200003), (11025, 17), (4000, 20001), (16000, 0)]
)
def test_outputs_keep_rate_length_and_level(trained, rate, samples):
    wave = (0.2 * np.sin(np.arange(samples) * 2000 / rate) * np.hanning(samples)).astype("f")
    outputs = Separator(trained("dcnet"), speakers=3)(wave, rate)
    assert outputs.shape == (3, samples)
    np.testing.assert_allclose(outputs.sum(0), wave, atol=5e-3)


class Fickle(torch.nn.Module):
    """Tells what lies above 2 kHz from what lies below, but in new coordinates at each call."""

    def __init__(self, spectra, passes_high=True, hears_solos=False):
        super().__init__()
        self.is_high = torch.tensor(spectra.band_widths).cumsum(0) * spectra.rate / spectra.n_fft > 2000
        self.mean = torch.zeros(1)
        self.passes_high = passes_high
        self.solo = hears_solos
        self.voiceprints = None

    def forward(self, features, all_heads):
        is_high = self.is_high.expand_as(features)[None]
        embeddings = torch.linalg.qr(torch.randn(3, 3))[0][is_high.long().flatten(1)]
        gains = None if self.passes_high else 1 - is_high.float()
        solo_logits = torch.full(is_high.shape[:2], 9.0) if self.solo else None
        return Heads(embeddings, gains, solo_logits)


def fickle(path, **options):
    separator = Separator(path)
    separator.window.model = Fickle(separator.window.spectra, **options)
    return separator


def tone(hz, seconds, rate):
    return np.sin(2 * np.pi * hz * np.arange(seconds * rate) / rate).astype("f")


def test_speakers_stay_on_their_outputs_across_silence_and_turns(trained):
    time = np.arange(40 * 8000) / 8000
    low = tone(300, 40, 8000) * ((time < 12) | (time > 27))
    high = tone(3000, 40, 8000) * ((time < 9) | (time > 20) & (time < 26) | (time > 33))
    outputs = fickle(trained("dcnet"))(0.1 * (low + high), 8000)
    assert min(max(si_sdr(output, source) for output in outputs) for source in (low, high)) > 20


def test_a_lone_voice_that_k_means_cuts_up_stays_in_one_output(trained):
    is_high = np.arange(12 * 16000) // 4000 % 3 == 0  # a quarter of a second in every three
    voice = np.where(is_high, tone(3400, 12, 16000) + tone(6000, 12, 16000), tone(300, 12, 16000))
    cut, whole = (np.square(fickle(trained("dcnet"), hears_solos=on)(voice, 16000)).sum(1) for on in (False, True))
    assert cut.max() / cut.sum() < 0.6 and whole.max() / whole.sum() > 0.999


def test_each_turn_of_a_conversation_goes_to_its_speakers_output(trained):
    turn = np.searchsorted([3, 5.5, 12, 14, 19, 21], np.arange(26 * 8000) / 8000) % 2
    sources = np.stack([tone(300, 26, 8000) * (turn == 0), tone(3000, 26, 8000) * (turn == 1)])
    outputs = fickle(trained("dcnet"), hears_solos=True)(sources.sum(0), 8000)
    assert min(max(si_sdr(output, source) for output in outputs) for source in sources) > 15


@pytest.mark.parametrize("path", ["new", "released"])
def test_what_lies_above_the_models_band_goes_to_the_speaker_at_its_top(trained, path):
    separator = fickle(trained("dcnet") if path == "new" else released.FOLDER / "format-1/dcnet.pt")
    low = tone(300, 9, 44100)
    high = (tone(3400, 9, 44100) + tone(9000, 9, 44100)) * tone(0.3, 9, 44100)
    outputs = separator(0.1 * (low + high), 44100)
    assert min(max(si_sdr(output, source) for output in outputs) for source in (low, high)) > 30


def test_the_outputs_sum_to_a_full_band_input_however_it_is_cut(trained):
    separator = Separator(trained("dcnet"))
    wave = np.random.default_rng(0).normal(0, 0.1, 5 * 22050 + 7).astype("f")
    whole = separator(wave, 22050)
    np.testing.assert_allclose(whole.sum(0), wave, atol=1e-4)
    blocks = separator.stream(np.split(wave, [0, 1, 900, 90000, 90001]), 22050)
    np.testing.assert_allclose(np.concatenate(list(blocks)).T, whole, atol=2e-3)


def test_several_passes_are_matched_before_they_are_averaged(trained):
    separator = Separator(trained("dcnet"), passes=4)
    separator.window.model = Fickle(separator.window.spectra)
    sources = np.stack([tone(300, 2, 8000), tone(3000, 2, 8000)])
    outputs = separator(sources.sum(0), 8000)
    assert min(max(si_sdr(output, source) for output in outputs) for source in sources) > 30
    np.testing.assert_allclose(outputs.sum(0), sources.sum(0), atol=1e-3)


@pytest.mark.parametrize("path, hard, passes", [("new", False, 2), ("new", True, 1), ("released", False, 1)])
def test_the_checkpoint_says_how_many_passes_are_made(trained, speech, path, hard, passes):
    path = trained("dcnet") if path == "new" else released.FOLDER / "format-1/dcnet.pt"
    outputs = Separator(path, hard=hard)(speech, 16000)
    assert np.array_equal(outputs, Separator(path, hard=hard, passes=passes)(speech, 16000))
    assert not np.array_equal(outputs, Separator(path, passes=3 - passes)(speech, 16000))


def test_noise_goes_to_no_speaker_even_above_the_models_band(trained):
    speech = tone(300, 6, 16000)
    noise = tone(3400, 6, 16000) + tone(6000, 6, 16000)
    outputs = fickle(trained("dcnet"), passes_high=False)(0.1 * (speech + noise), 16000)
    assert si_sdr(outputs.sum(0), speech) > 30


def test_the_command(trained, speech, tmp_path, capsys):
    audio.write(tmp_path / "a.wav", np.tile(speech, 5), 16000)
    main(f"separate {trained('dcnet')} {tmp_path}/a.wav --out {tmp_path}/out --hard --masks --picture --rttm".split())
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "a.png",
        "a.rttm",
        "a_masks.npy",
        "a_s1.wav",
        "a_s2.wav",
    ]
    masks, info = np.load(tmp_path / "out/a_masks.npy"), sf.info(tmp_path / "out/a_s2.wav")
    spectra = Separator(trained("dcnet")).window.spectra
    assert set(np.unique(masks)) == {0, 1}
    assert masks.shape == (2, 5 * len(speech) // 2 // spectra.hop + 1, spectra.n_fft // 2 + 1)
    assert (info.frames, info.samplerate) == (5 * len(speech), 16000)


def test_a_refusal_changes_no_file(trained, speech, tmp_path, capsys):
    audio.write(tmp_path / "a.wav", speech, 16000)
    command = f"separate {trained('dcnet')} {tmp_path}/a.wav --out {tmp_path}/out".split()
    main([*command, "--speakers", "3"])
    before = {path: path.read_bytes() for path in tmp_path.rglob("*.*")}
    for flags, cause in ([], "add --overwrite"), (["--overwrite"], "a_s3.wav: would pass for one of the new outputs"):
        with pytest.raises(SystemExit, match="2"):
            main([*command, *flags])
        assert cause in capsys.readouterr().err
    assert len(before) == 4 and before == {path: path.read_bytes() for path in tmp_path.rglob("*.*")}


@pytest.mark.parametrize(
    "options", [{"speakers": 0}, {"speakers": 1}, {"speakers": 7}, {"passes": -1}, {"hard": True, "passes": 2}]
)
def test_impossible_options_are_refused(trained, options):
    with pytest.raises(InputError, match="cannot"):
        Separator(trained("dcnet"), **options)


def test_upstreams_weights_separate_and_are_fine_tuned(shared, speech, corpus, tmp_path, monkeypatch):
    monkeypatch.setattr("train_dcnet.VALID_BATCHES", 1)
    path = shared / "upstream/vectors/dcnet.1.pkl"
    np.testing.assert_allclose(Separator(path)(speech, 16000).sum(0), speech, atol=1e-4)
    train_dcnet.main(f"--data {corpus} --out {tmp_path} --init {path} --steps 1 --seconds 0.5".split())
    assert Separator(tmp_path / "last.pt").window.spectra == Separator(path).window.spectra


def test_the_silence_threshold_reaches_the_loss_and_the_clustering(corpus, speech, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("train_dcnet.VALID_BATCHES", 1)
    flags = "--steps 1 --preset paper --set pitches=0 --silence-db".split()
    narrow, wide = (train("dcnet", corpus, tmp_path / db, *flags, db) / "last.pt" for db in ("10", "40"))
    assert "the paper preset departs from the paper" in capsys.readouterr().err
    assert checkpoint.load(narrow)["scores"]["loss"] < checkpoint.load(wide)["scores"]["loss"] / 3
    separator = Separator(narrow)
    outputs = separator(speech, 16000)
    assert separator.window.config["silence_db"] == 10
    separator.window.config["silence_db"] = 40
    assert not np.allclose(separator(speech, 16000), outputs, atol=1e-5)

    with pytest.raises(SystemExit, match="2"):
        train("dcnet", corpus, tmp_path / "kmeans", "--silence-db", 10)
    assert "is for --loss classic" in capsys.readouterr().err


def test_ready_mixtures_of_three_with_unequal_lengths(corpus, tmp_path, capsys):
    for n in range(6):
        sources = [audio.read(corpus / f"v{k + 1}/wavs/00{n}.wav")[0][: 6000 + 900 * n] / 2 for k in range(3)]
        for name, wave in zip(("mix", "s1", "s2", "s3"), (sum(sources), *sources), strict=True):
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            audio.write(tmp_path / f"data/{name}/{n}.wav", wave, 16000)
    flags = "--steps 2 --loss classic --seconds 9 --set rnn=gru".split()
    run = train("dcnet", tmp_path / "data", tmp_path / "run", *flags)
    assert not checkpoint.load(run / "best.pt")["config"]["model"]["denoise"]
    main(f"evaluate {run}/best.pt --data {tmp_path}/data".split())
    scores = json.loads(capsys.readouterr().out)
    assert scores["mixtures"] == 6 and scores["ideal_binary_mask_si_sdri"] > max(5, scores["si_sdri"])


def test_noisy_ready_mixtures_are_scored_and_train_gains(corpus, trained, tmp_path):
    rng = np.random.default_rng(0)
    for n in range(3):
        first, second = (audio.read(corpus / f"v{k}/wavs/00{n}.wav")[0][:8000] / 2 for k in (1, 2))
        noise = rng.normal(0, 0.03, 8000)
        waves = dict(s1=first, s2=second, noise=noise, mix_clean=first + second, mix_both=first + second + noise)
        for name, wave in waves.items():
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            audio.write(tmp_path / f"data/{name}/{n}.wav", wave, 16000)
    scores = evaluate(Separator(trained("dcnet")), tmp_path / "data/mix_both")
    assert scores["mixtures"] == 3 and scores["ideal_binary_mask_si_sdri"] > 8

    run = train("dcnet", tmp_path / "data/mix_both", tmp_path / "run", "--steps", 1)
    assert checkpoint.load(run / "best.pt")["config"]["model"]["denoise"]


def test_training_at_another_rate_in_noise_and_rooms(corpus, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("train_dcnet.VALID_BATCHES", 1)
    (noise := tmp_path / "noise").mkdir()
    audio.write(noise / "hiss.wav", np.random.default_rng(0).normal(0, 0.1, 30000), 44100)
    run = train("dcnet", corpus, tmp_path / "run", "--steps", 1, "--rate", 16000, "--noise", noise, "--reverb", 0.5)
    separator = Separator(run / "best.pt")
    assert separator.rate == 16000 and sf.info(run / "samples/mixture_s1.wav").samplerate == 16000
    loud, faint = (evaluate(separator, corpus, count=2, noise=[noise], snr_db=db, reverb=1) for db in (-10, 40))
    assert 15 < loud["ideal_binary_mask_si_sdri"] < faint["ideal_binary_mask_si_sdri"] - 10
    assert "warning" not in capsys.readouterr().err

    with pytest.raises(SystemExit, match="2"):
        train("dcnet", corpus, run, "--steps", 2, "--rate", 8000)
    assert "--rate was 16000" in capsys.readouterr().err
    train("dcnet", corpus, run, "--steps", 2)  # the rate, the noise and the rooms are remembered
    assert checkpoint.load(run / "last.pt")["config"] == checkpoint.load(run / "best.pt")["config"]


def test_a_noise_level_without_noise_is_refused(corpus, trained, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(f"evaluate {trained('dcnet')} --data {corpus} --snr 5".split())
    assert "give --noise" in capsys.readouterr().err
