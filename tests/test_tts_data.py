from dataclasses import replace

import numpy as np
import pytest
import soundfile as sf
import torch

from minispeech.data import tts
from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError
from minispeech.features import MELS
from minispeech.text import Tokenizer


@pytest.fixture
def clips(corpus):
    return tts.load(read_corpus(corpus), MELS["16k"], Tokenizer())


def glides(folder, octaves, rate=16000):
    """Three clips of a buzz whose pitch climbs evenly through so many octaves."""
    folder.mkdir(parents=True)
    hz = 120 * 2 ** np.linspace(0, octaves, 2 * rate)
    wave = sum(np.sin(2 * np.pi * harmonic * hz.cumsum() / rate) / harmonic for harmonic in range(1, 8))
    wave = np.pad(wave / 4, rate // 4) + np.random.default_rng(0).normal(0, 1e-3, len(wave) + rate // 2)  # in a room
    for name in "abc":
        sf.write(folder / f"{name}.wav", wave, rate)
        (folder / f"{name}.txt").write_text(name)


def test_batches_hold_every_sentence_once_within_the_frame_limit(clips):
    tokenizer = Tokenizer()
    tokenizer.learn(u.text for u in clips.utterances)
    source = tts.SentenceBatches(clips, tokenizer, [f"v{n}" for n in range(1, 9)], max_frames=500)
    lengths = {}
    for epoch in (0, 3, 0):
        batches = [source.batch(index, epoch, 0, None) for index in range(len(source))]
        found = torch.cat([batch.mel_lengths for batch in batches]).tolist()
        assert sorted(found) == sorted(clips.lengths) and lengths.setdefault(epoch, found) == found
        assert max(batch.f0_hz.numel() for batch in batches) <= 500 * 1.07
    assert lengths[0] != lengths[3]


def test_transcripts_without_punctuation_still_give_a_comma_to_train(clips):
    tokenizer = Tokenizer(language="en-us")
    tokenizer.learn(u.text for u in clips.utterances)
    source = tts.SentenceBatches(clips, tokenizer, [f"v{n}" for n in range(1, 9)], max_frames=500)
    assert [tokenizer.symbols[token] for token in source.batch(0, 0, 0, None).gap_tokens] == [" ", ","]


def test_mel_statistics_are_those_of_all_frames(clips):
    mels = np.concatenate([clips[index][:, :-1] for index in range(len(clips))]).astype(float)
    expected = [mels.mean(0), mels.std(0).clip(0.1), mels.min(0), mels.max(0)]
    np.testing.assert_allclose(np.stack([*tts.mel_statistics(clips).values()]), expected, atol=1e-3)


def test_each_speaker_has_their_own_pitch_range(tmp_path):
    glides(tmp_path / "flat", 0.25)
    glides(tmp_path / "lively", 1)
    clips = tts.load(read_corpus(tmp_path), MELS["16k"], Tokenizer())
    spans = 2.56 * tts.pitch_deviations(clips, ["lively", "flat"])
    assert spans.tolist() == pytest.approx([0.8, 0.2], rel=0.05)


def test_neither_hum_nor_a_whistle_is_taken_for_the_voice():
    hz = np.repeat([180, 60, 180, 550, 180], [8000, 4000, 8000, 2000, 8000])
    f0_hz = tts.analyse(np.sin(2 * np.pi * hz.cumsum() / 16000).astype(np.float32), MELS["16k"])[:, -1]
    assert (f0_hz > 0).sum() > 80 and 120 < f0_hz[f0_hz > 0].min() <= f0_hz.max() < 270


@pytest.mark.parametrize("rate", [8000, 16000])
def test_recordings_under_the_models_rate_are_named(tmp_path, capsys, rate):
    glides(tmp_path / "voice", 1, rate)
    tts.load(read_corpus(tmp_path), MELS["16k"], Tokenizer())
    assert ("a.wav: recorded at 8000 Hz" in capsys.readouterr().err) == (rate == 8000)


def test_a_normalised_dump_is_restored_or_refused(tmp_path, capsys):
    mel = np.random.default_rng(0).normal(size=(30, 80)).astype(np.float32)
    for part, array in (("in", np.array([3, 4, 5])), ("out", mel)):
        (folder := tmp_path / f"norm/train/{part}_tacotron").mkdir(parents=True)
        np.save(folder / "a-feats.npy", array)

    def load(cache):
        return tts.load(read_corpus(tmp_path / "norm"), MELS["ttslearn"], Tokenizer(phonemes=True), tmp_path / cache)

    with pytest.raises(InputError, match="out_tacotron_scaler_mean.npy"):
        load("cache")
    np.save(tmp_path / "norm/out_tacotron_scaler_mean.npy", np.full(80, -2.0))
    np.save(tmp_path / "norm/out_tacotron_scaler_scale.npy", np.full(80, 0.5))
    np.testing.assert_allclose(load("cache")[0][:, :-1], mel / 2 - 2, atol=1e-2)


def test_validation_speakers_must_be_in_training(clips, capsys):
    clips.utterances = [replace(u, split="valid" if u.speaker == "v8" else "train") for u in clips.utterances]
    train, valid = tts.split(clips)
    assert "not in training" in capsys.readouterr().err
    assert len(valid) and len(train) + len(valid) == 42 and "v8" not in (train + valid).groups(lambda u: u.speaker)
