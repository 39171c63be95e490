"""The shipped keyword base: its weights, its stock of other sounds, and the alignment of takes that it makes."""

import itertools
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import same_weights, weights

import train_kws
from minispeech import audio, checkpoint
from minispeech.data import demo
from minispeech.data.corpus import read_corpus
from minispeech.data.kws import BASE, alignment, keywords, mosaics, scenes, stock, words
from minispeech.features import log_mel

MAX_SHIPPED_BYTES = 2_500_000


@pytest.fixture(scope="module")
def takes(tmp_path_factory):
    folder = tmp_path_factory.mktemp("takes")
    for seed, voice in enumerate(["v1", "v2", "v3", "v4"]):
        audio.write(folder / f"{voice}.wav", demo.speak("minami", voice, np.random.default_rng(seed)), 16000)
    return folder


@pytest.fixture(scope="module")
def light_base(tmp_path_factory):
    """The shipped base with a little of its stock, which is then quick to unpack."""
    state = checkpoint.load(BASE, "kws")
    for kind in ("speech", "noise"):
        state["extra"]["stock"][kind] = state["extra"]["stock"][kind][:12].clone()
    path = tmp_path_factory.mktemp("base") / "base.pt"
    torch.save(state, path)
    return path


def run(takes, out, *flags):
    shared = "--keywords minami --workers 0 --batch-size 2 --valid-batches 1".split()
    train_kws.main([*shared, "--data", str(takes), "--out", str(out), *map(str, flags)])
    return out / "last.pt"


def test_the_shipped_base_is_small_and_carries_over_an_hour_of_speech():
    state = checkpoint.load(BASE, "kws")
    assert BASE.stat().st_size <= MAX_SHIPPED_BYTES and "optimizer" not in state
    assert len(state["extra"]["stock"]["speech"]) * stock.EXCERPT_S > 3600


def test_a_few_takes_start_from_the_base_keep_its_first_units_and_resume(
    takes, light_base, tmp_path, monkeypatch, capsys
):
    monkeypatch.setattr(train_kws.kws, "BASE", light_base)
    whole = run(takes, tmp_path / "whole", "--steps", 4, "--decay", "constant", "--warmup-steps", 0, "--save-every", 2)
    assert "no --negatives" not in capsys.readouterr().err
    base = weights(BASE)
    kept = {name for name, tensor in weights(whole).items() if torch.equal(tensor, base[name])}
    assert {"input.weight", "units.0.taps", "units.1.expand.bias"} <= kept
    assert not {"units.4.taps", "decision.weight"} & kept

    flags = ["--steps", 4, "--decay", "constant", "--warmup-steps", 0, "--resume", tmp_path / "whole/step-00000002.pt"]
    assert same_weights(whole, run(takes, tmp_path / "resumed", *flags))


@pytest.mark.parametrize("flags, is_near", [("--freeze 0", True), ("--from-scratch", False), ("--set left=5", False)])
def test_the_start_and_what_is_frozen_can_be_chosen(takes, light_base, tmp_path, monkeypatch, flags, is_near):
    monkeypatch.setattr(train_kws.kws, "BASE", light_base)
    trained = weights(run(takes, tmp_path, "--steps", 1, "--lr", 1e-4, *flags.split()))["input.weight"]
    assert not torch.equal(trained, weights(BASE)["input.weight"])
    assert torch.allclose(trained, weights(BASE)["input.weight"], atol=0.01) == is_near


def test_the_stock_is_added_only_to_what_is_lacking(takes, corpus, light_base, monkeypatch):
    def from_stock(negatives=(), noise=()):
        train, held = keywords.load(read_corpus(takes), None, negatives, noise, ["minami"], base=light_base)
        assert train.speech and held.speech and train.noise and held.noise
        return train.from_stock

    assert from_stock() == {"speech", "noise"}
    assert from_stock(negatives=[corpus], noise=[corpus]) == {"speech"}
    monkeypatch.setattr(keywords, "ENOUGH_SPEECH_HOURS", 0.001)
    assert from_stock(negatives=[corpus]) == {"noise"}


def test_packed_sounds_come_back_with_their_own_mels(corpus):
    clips = keywords.load_whole(read_corpus(corpus), None)
    packed = stock.pack_stock([clips], [])
    mels = stock._excerpts([clips], stock.SPEECH_EXCERPTS, torch.Generator().manual_seed(0))
    heard = log_mel(torch.from_numpy(stock._to_wave(packed["speech"][0], packed["codebooks"])).float(), stock.MELS)
    likeness = [np.corrcoef(heard[:190].flatten(), mel[:190].flatten())[0, 1] for mel in mels]
    assert likeness[0] > 0.9 and np.argmax(likeness) == 0


@pytest.mark.parametrize("seed", range(3))
def test_the_path_is_the_cheapest_of_all(seed):
    distances = torch.rand(1, 4, 6, generator=torch.Generator().manual_seed(seed))

    def cost(path):
        steps = np.diff(path)
        if not all(0 <= step < len(alignment.STEP_COSTS) for step in steps):
            return np.inf
        return float(distances[0, range(4), path].sum()) + sum(alignment.STEP_COSTS[step] for step in steps)

    cheapest = min(map(list, itertools.product(range(6), repeat=4)), key=cost)
    assert alignment._cheapest_paths(distances)[0].tolist() == cheapest


def test_a_drawn_out_start_moves_the_middle_of_the_word_later(tmp_path):
    wave = demo.speak("salo fila", "v1", np.random.default_rng(0))
    for index in range(5):
        audio.write(tmp_path / f"even{index}.wav", (1 - index / 10) * wave, 16000)
    loud = np.flatnonzero(np.abs(wave) > 0.05 * np.abs(wave).max())
    middle = (loud[0] + loud[-1]) // 2
    frames = wave[: middle // 320 * 320].reshape(-1, 320)  # each is said twice, which keeps the voice
    audio.write(tmp_path / "slow.wav", np.r_[frames.repeat(2, 0).ravel(), wave[frames.size :]], 16000)

    clips = keywords._load_labelled(labelled(read_corpus(tmp_path)), ["word"], None, word_finder=2)
    aligned, timing = alignment.align_takes(clips, keywords.MARGIN, BASE)
    middles = {u.path.stem: row[alignment.MARKS // 2] for u, row in zip(aligned.utterances, timing, strict=True)}
    assert middles["even0"] == pytest.approx(0.5, abs=0.04) and middles["slow"] > 0.57


def labelled(corpus):
    return replace(corpus, utterances=[replace(u, label="word") for u in corpus.utterances], parts=[])


def test_the_states_follow_a_takes_timing():
    clip = np.ones((10000 + 2 * keywords.MARGIN, 1), np.float16)
    take = words.labelled_take(clip, keyword=0, n_states=2, speed=1, limit=10**5, timing=np.array([0, 0.8, 1]))
    assert np.bincount(take.labels)[1:].tolist() == [8000, 2000]


def test_a_mosaic_is_cut_from_where_other_speech_has_the_words_sounds(takes, tmp_path):
    rng = np.random.default_rng(0)
    for voice in ("v5", "v6"):
        for text in ("minami", "salo fila", "efa salo"):
            audio.write(tmp_path / f"{voice} {text}.wav", demo.speak(text, voice, rng), 16000)
    speech = keywords.load_whole(read_corpus(tmp_path), None)
    own = keywords._load_labelled(labelled(read_corpus(takes)), ["word"], None, word_finder=2)
    own, timing = alignment.align_takes(own, keywords.MARGIN, BASE)
    (found,) = mosaics.find_mosaics([own], [timing], keywords.MARGIN, [speech], BASE)

    holders = b"".join(speech[i].tobytes() for i, u in enumerate(speech.utterances) if "minami" in u.name)
    assert all(waves[0, 100:-100].astype(np.float16).tobytes() in holders for waves in found.matches)
    clip, joins = found.draw(keywords.MARGIN, rng)
    assert len(joins) == mosaics.PIECES + 1 and 0.5 < len(clip) / np.median(own.lengths) < 1.1


def test_with_mosaics_only_a_keyword_has_all_its_states(takes, light_base):
    sounds, held = keywords.load(read_corpus(takes), None, [], [], ["minami"], base=light_base)
    assert sounds.mosaics and not held.mosaics
    source = scenes.Scenes(sounds, 1, 1, 4, scenes.STAGES, 0.5, 2, 0.1, augment=0.5)
    rng = np.random.default_rng(0)
    for kind in 60 * ["keyword", "near miss"]:
        wave, labels = source._word(scenes.STAGES["hard"], kind, rng)
        assert np.isfinite(wave).all() and ({1, 2, 3, 4} <= set(labels.tolist())) == (kind == "keyword")
