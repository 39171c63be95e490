import json

import numpy as np
import pytest
import torch
from conftest import same_weights, train

from minispeech import audio
from minispeech.__main__ import main
from minispeech.data import cpc
from minispeech.data.clips import Clips
from minispeech.data.corpus import read_corpus
from minispeech.encode import UnitEncoder, merge_runs
from minispeech.plot import read_log
from minispeech.synthesize import Synthesizer


@pytest.mark.parametrize("samples", [159_839, 159_999, 160_000, 160_160, 330_001])
def test_long_files_give_the_units_of_one_pass(trained, speech, samples):
    encoder, wave = UnitEncoder(trained("cpc")), np.resize(speech, samples)
    result = encoder.stream(np.array_split(wave, 5), 16000, context=True)
    _, context, units = encoder._model.encode(cpc.features([wave], "normalised").T[None])
    np.testing.assert_array_equal(result.units, units[0])
    np.testing.assert_allclose(result.context, context[0], atol=1e-5)


def test_the_shipped_units_follow_the_words_more_than_the_voice():
    synthesizer, encoder = Synthesizer("shipped"), UnitEncoder("shipped")
    sentences = "She sees six sheep.", "Roll more warm marble."
    means = [encoder(synthesizer(text, voice), 16000).vectors.mean(0) for text in sentences for voice in ("slt", "bdl")]
    cosines = np.corrcoef(means)
    assert min(cosines[0, 1], cosines[2, 3]) > max(cosines[0, 2], cosines[1, 3]) + 0.2


def test_evaluate_asks_which_shipped_model_is_meant(corpus, capsys):
    command = ["evaluate", "shipped", "--data", str(corpus / "v1")]
    with pytest.raises(SystemExit, match="2"):
        main(command)
    assert "Give --task" in capsys.readouterr().err
    main([*command, "--task", "cpc"])
    assert json.loads(capsys.readouterr().out)["codes"] == 512


def test_level_does_not_change_the_features(speech):
    for kind in cpc.FEATURES:
        torch.testing.assert_close(cpc.features([speech], kind), cpc.features([speech / 64], kind), atol=1e-3, rtol=0)


def test_every_output(trained, speech, tmp_path):
    audio.write(tmp_path / "a.wav", speech[:16000], 16000)
    main(f"encode {trained('cpc')} {tmp_path} --out {tmp_path} --context --unquantized --merge --zerospeech".split())
    vectors, before, context = (np.load(tmp_path / f"a{kind}.npy") for kind in ("", ".unquantized", ".context"))
    name, ids = (tmp_path / "units.txt").read_text().split("\t")
    units, codebook = np.array(ids.split(), int), UnitEncoder(trained("cpc")).codebook
    assert name == "a" and len(units) == len(context) == 50 and np.array_equal(vectors, codebook[units])
    assert np.array_equal(np.linalg.norm(before[:, None] - codebook, axis=2).argmin(1), units)
    np.testing.assert_allclose(np.loadtxt(tmp_path / "zerospeech/a.txt"), vectors, atol=1e-6)
    runs = np.array([run.split(":") for run in (tmp_path / "merged.txt").read_text().split()[1:]], int)
    assert np.array_equal(runs[:, 0].repeat(runs[:, 1]), units) and merge_runs(np.array([4, 4, 1])) == [(4, 2), (1, 1)]


def test_evaluate(trained, corpus, tmp_path, capsys):
    lines = [
        f"{voice}/wavs/00{n} {start} {start + 0.1} {phone} l r {voice}"
        for voice in ("v1", "v2")
        for n in (0, 1)
        for phone, start in (("sil", 0.02), ("a", 0.5))
    ]
    (tmp_path / "item").write_text("#file onset offset #phone prev-phone next-phone speaker\n" + "\n".join(lines))
    main(f"evaluate {trained('cpc')} --data {corpus} --items {tmp_path}/item".split())
    scores = json.loads(capsys.readouterr().out)
    assert (
        scores["abx_across"] < 25
        and scores["abx_within"] < 25
        and 0 < scores["bitrate"] <= 200
        and scores["codes_in_use"] > 4
    )


def test_batches_group_speakers_and_an_epoch_covers_the_audio(corpus):
    class Marked(Clips):
        def __getitem__(self, index):
            return np.full((self.lengths[index], 40), int(self.utterances[index].speaker[1:]))

    source = cpc.CPCBatches(clips := cpc.load(read_corpus(corpus), "normalised"), 3, 2, 48)
    for own in source.voices:
        own.__class__ = Marked
    voices = source.batch(0, 0, 0, np.random.default_rng(0))[:, 0, 0].view(3, 2)
    assert torch.equal(voices[:, 0], voices[:, 1]) and len(voices.unique()) > 1
    assert 0 <= len(source) * 3 * 2 * 48 - clips.lengths.sum() < 3 * 2 * 48


@pytest.mark.parametrize("speakers", [["a", "b"], ["a"], [""]])
def test_it_trains_with_two_speakers_one_or_no_labels(corpus, tmp_path, speakers):
    rows = [f"{path}|{speakers[n % len(speakers)]}" for n, path in enumerate(sorted(corpus.glob("v1/wavs/*")))]
    (tmp_path / "list.csv").write_text("\n".join(["path|speaker", *rows]))
    run = train("cpc", tmp_path / "list.csv", tmp_path / "run", "--steps", 3, "--crop-frames", 1000)
    for row in read_log(run):
        assert {"cpc_loss", "vq_loss", "perplexity", "codes_in_use"} < row.keys() and len(row["step_accuracy"]) > 1


def test_noise_gives_each_clip_a_noisy_copy_which_the_encoder_learns_from(corpus, speech, tmp_path):
    hiss = np.random.default_rng(0).normal(0, 0.1, 8000)  # shorter than the speech
    audio.write(tmp_path / "noise/hiss.wav", hiss, 16000)
    noise = read_corpus(tmp_path / "noise")
    plain, both = (cpc.load(read_corpus(corpus / "v1"), "normalised", noise=given) for given in (None, noise))
    clean, noisy = np.hsplit(both[0], 2)
    assert np.array_equal(clean, plain[0]) and 0.3 < np.corrcoef(clean.ravel(), noisy.ravel())[0, 1] < 0.99

    added = [cpc.in_noise(speech, [hiss], np.random.default_rng(seed)) - speech for seed in range(50)]
    snrs_db = 20 * np.log10(speech.std() / np.std(added, 1))
    assert 10 <= snrs_db.min() < 13 and 32 < snrs_db.max() <= 35

    with_noise = train("cpc", corpus, tmp_path / "a", "--steps", 2, "--noise", tmp_path / "noise")
    without = train("cpc", corpus, tmp_path / "b", "--steps", 2)
    assert any(row.get("noise_loss") for row in read_log(with_noise))
    assert not same_weights(with_noise / "last.pt", without / "last.pt")


def test_clips_shorter_than_a_crop_are_all_used(speech, tmp_path):
    for index, samples in enumerate([2400, 3200, 4800, 9000]):
        audio.write(tmp_path / f"ann/{index}.wav", speech[4000 : 4000 + samples], 16000)
    clips = cpc.load(read_corpus(tmp_path), "normalised")
    batch = cpc.CPCBatches(clips, n_speakers=8, n_crops=8, frames=128).batch(0, 0, 0, np.random.default_rng(0))
    drawn = set(map(bytes, batch.mT.flatten(0, 1).numpy()))
    assert len(clips) == 4 and batch.shape == (64, 40, 40)
    assert all(drawn & set(map(bytes, clips[index].astype(np.float32))) for index in range(4))


def test_a_second_encode_into_a_folder_never_mixes_two_lists(trained, speech, tmp_path, capsys):
    for name in "ab":
        audio.write(tmp_path / f"{name}.wav", speech, 16000)
    command = f"encode {trained('cpc')} --out {tmp_path}/units {tmp_path}/"
    main(f"{command}a.wav".split())
    with pytest.raises(SystemExit, match="2"):
        main(f"{command}b.wav".split())
    assert "units.txt exists" in capsys.readouterr().err and not (tmp_path / "units/b.npy").exists()
    main(f"{command}b.wav --overwrite".split())
    assert (tmp_path / "units/units.txt").read_text().count("\t") == 1 and (tmp_path / "units/a.npy").exists()


def test_a_collapse_is_announced(corpus, tmp_path, capsys):
    train("cpc", corpus, tmp_path, "--steps", 3, "--set", "revive=False", "n_codes=256", "channels=1")
    assert "codebook is collapsing" in capsys.readouterr().err


@pytest.mark.parametrize("samples", [0, 1, 159, 161, 400])
def test_a_few_samples_give_one_unit(trained, speech, samples):
    result = UnitEncoder(trained("cpc"))(speech[5000 : 5000 + samples], 16000.0, context=True, unquantized=True)
    assert [len(array) for array in result] == [1] * 4
