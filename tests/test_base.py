"""Bases: training one, the shipped one and the bundled negatives, and what a keyword run makes of them."""

import itertools
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from conftest import same_weights, weights

import train_kws
import train_kws_base
from minispeech import audio, checkpoint, pretrained
from minispeech.data import demo
from minispeech.data.corpus import read_corpus
from minispeech.data.kws import alignment, batches, recordings
from minispeech.data.kws.frontend import FEATURES
from minispeech.features import log_mel

BASE = pretrained.WEIGHTS / "kws-base.pt"
BUNDLE = recordings.BUNDLED_NEGATIVES
seeded = np.random.default_rng


@pytest.fixture(scope="module")
def positives(tmp_path_factory):
    folder = tmp_path_factory.mktemp("positives")
    for seed, voice in enumerate(["v1", "v2", "v3", "v4"]):
        audio.write(folder / f"{voice}.wav", demo.speak("minami", voice, seeded(seed)), 16000)
    return folder


pytestmark = pytest.mark.usefixtures("light_bundle")


@pytest.fixture(scope="module")
def network():
    return alignment.hidden_layers(pretrained.load("shipped", "kws"))


def run(positives, out, *flags):
    shared = "--keywords minami --workers 0 --batch-size 2 --valid-batches 1".split()
    train_kws.main([*shared, "--data", str(positives), "--out", str(out), *map(str, flags)])
    return out / "last.pt"


def run_base(corpus, out, steps=1):
    flags = f"--steps {steps} --workers 0 --batch-size 1 --valid-batches 1 --set width=8 memory_width=4 n_units=2"
    train_kws_base.main([*flags.split(), "--data", str(corpus), "--out", str(out)])
    return out / "base.pt"


def numbers_in(value):
    return sum(map(numbers_in, value.values())) if isinstance(value, dict) else torch.is_tensor(value) and value.numel()


# Training a base


def test_a_base_holds_only_weights_and_an_old_one_starts_a_run_too(corpus, positives, tmp_path):
    base = run_base(corpus, tmp_path / "base")
    for path in (base, BASE):
        assert numbers_in(torch.load(path, weights_only=True) | {"model": {}}) == 0

    old = torch.load(Path(__file__).parent / "checkpoints/version-0.2.0/base.pt", weights_only=True)
    old["extra"]["stock"] = {"speech": torch.zeros(1, 200, 5, dtype=torch.uint8)}
    torch.save(old, tmp_path / "old.pt")
    for path in (base, tmp_path / "old.pt"):
        state = checkpoint.load(run(positives, tmp_path / f"from-{path.stem}", "--steps", 1, "--init", path))
        assert torch.equal(state["model"]["input.weight"], weights(path)["input.weight"])
        assert numbers_in(state["extra"]) == numbers_in(weights(path))


def test_a_run_replaces_its_own_base_and_no_other(corpus, tmp_path, capsys):
    base = run_base(corpus, tmp_path / "run")
    run_base(corpus, tmp_path / "run", steps=2)
    assert same_weights(base, tmp_path / "run/best.pt")
    (tmp_path / "new").mkdir()
    for folder in ("run", "new"):
        shutil.copy(BASE, tmp_path / folder / "base.pt")
        with pytest.raises(SystemExit, match="2"):
            run_base(corpus, tmp_path / folder, steps=3)
        assert (tmp_path / folder / "base.pt").read_bytes() == BASE.read_bytes()
        assert "base.pt is not this run's" in capsys.readouterr().err


def test_scenes_hold_the_sentences_that_their_targets_spell(corpus):
    clips = recordings.load_sentences(read_corpus(corpus), batches.LONG_SCENE, None)
    spelt = {u.text: [ord(letter) for letter in train_kws_base.spell(u.text, None)] for u in clips.utterances}
    sounds = recordings.Sounds(speech=[clips])
    source = batches.SentenceBatches(
        sounds=sounds, targets=spelt, alignments={}, n_batches=1, batch_size=2, stages=batches.STAGES
    )
    batch = source.batch(0, 0, 0, seeded(0))
    sentences = "|".join(text.replace(" ", "") for text in spelt)
    for targets in batch.targets.split(batch.target_lengths.tolist()):
        assert re.fullmatch(f"({sentences}){{3,}}", "".join(map(chr, targets)))


def test_a_frame_has_its_nearest_phoneme_and_that_ones_neighbours_within_a_phrase():
    alignment = np.array([(0, -(10**6)), (7, 1000), (8, 3000), (9, 20000)])
    labels = batches.triphones(alignment, np.array([0, 2100, 10000, 21000]))
    assert labels.tolist() == [[7, 0, 8], [8, 7, 0], [0, 0, 0], [9, 0, 0]]


def test_frame_labels_lie_on_their_sounds_at_any_speed(tmp_path):
    wave = np.zeros(48000)
    wave[38000:42000] = 0.3 * np.sin(np.arange(4000))
    audio.write(tmp_path / "beep.wav", wave, 16000)
    clips = recordings.load_whole(corpus := read_corpus(tmp_path), corpus.utterances, None)
    quiet = batches.STAGES["hard"] | {"snr_db": (90, 90), "level_db": (-20, -20), "rt60_s": (0.05, 0.05)}
    quiet |= {"sir_db": (90, 90), "ser_db": (90, 90)}
    source = batches.SentenceBatches(
        sounds=recordings.Sounds(speech=[clips]), targets={"": [1]}, alignments={clips.first: np.array([[5, 40000]])},
        n_batches=1, batch_size=2, stages={"hard": quiet},
    )  # fmt: skip
    features, _, _, labels = source.batch(0, 0, 1, seeded(0))
    level = features[:, :, 0, 40:80].amax(2)
    is_loud, is_labelled = level > level.amax(1, keepdim=True) - 2, labels[..., 0] == 5
    assert (is_loud & is_labelled).sum() > 0.7 * (is_loud | is_labelled).sum()


def test_a_base_learns_sounds_without_stress():
    assert train_kws_base.spell("Knight, PHASE!", "en-us") == ["n", "aɪ", "t", "f", "eɪ", "z"]


def test_ctc_sums_every_path_that_spells_the_target():
    logits = torch.randn(1, 4, 3)
    p = logits[0].softmax(1)
    paths = itertools.product(range(3), repeat=4)
    spelling = [path for path in paths if [symbol for symbol, _ in itertools.groupby(path) if symbol] == [2, 1]]
    expected = -sum(p[range(4), path].prod() for path in spelling).log() / 2
    torch.testing.assert_close(train_kws_base.ctc_loss(logits, torch.tensor([2, 1]), torch.tensor([2])), expected)


# Starting from one


def test_few_positives_keep_the_first_units_and_resume_alike_under_another_shipped_base(
    positives, tmp_path, monkeypatch
):
    last = run(positives, tmp_path, "--steps", 3, "--save-every", 1, "--keep", 3, "--no-synthetic")
    base = weights(BASE)
    kept = {name for name, tensor in weights(last).items() if torch.equal(tensor, base[name])}
    assert {"input.weight", "units.0.taps", "units.4.expand.bias"} <= kept
    assert not {"units.5.taps", "decision.weight"} & kept

    whole = last.rename(tmp_path / "whole")
    monkeypatch.setitem(pretrained.SHIPPED, "kws", "gone.pt")
    train_kws.main(["--out", str(tmp_path), "--resume", str(tmp_path / "step-00000001.pt")])
    assert same_weights(whole, last)


@pytest.mark.parametrize("flags, is_near", [("--freeze 0", True), ("--from-scratch", False), ("--set left=5", False)])
def test_the_start_and_what_is_frozen_can_be_chosen(positives, tmp_path, flags, is_near):
    trained = weights(run(positives, tmp_path, "--steps", 1, "--lr", 1e-4, *flags.split()))["input.weight"]
    assert not torch.equal(trained, weights(BASE)["input.weight"])
    assert torch.allclose(trained, weights(BASE)["input.weight"].float(), atol=0.01) == is_near


def test_bundled_negatives_are_added_only_to_what_is_lacking(positives, corpus, monkeypatch):
    def bundled(**own):
        train, held = recordings.load_sounds(read_corpus(positives), None, ["minami"], **own)
        before = train.own()
        recordings.add_bundled_negatives(train, held, ["minami"], None)
        assert train.own() == before and held.speech and held.noise
        return [clips.utterances[0].name.split("/")[0] for clips in train.speech + train.noise if clips not in before]

    assert bundled() == ["speech", "noise"]
    assert bundled(negatives=[corpus], noise=[corpus]) == ["speech"]
    monkeypatch.setattr(recordings.Sounds, "speech_hours", 0.6)
    assert bundled(negatives=[corpus]) == ["noise"]


def test_bundled_speech_that_says_a_keyword_is_no_negative():
    bundle = torch.load(BUNDLE, weights_only=True)
    texts = bundle["words"].splitlines()
    assert len(texts) == len(bundle["speech"])
    phrase = " ".join(texts[3].split()[1:4])
    kept = recordings._load_bundled("speech", ["minami", phrase.title()], None)
    assert [u.name for u in kept.utterances] == [f"speech/{4 * index}" for index in range(12) if index != 3]


def test_the_bundle_holds_over_an_hour_of_speech_and_decodes_to_its_own_mels():
    bundle = torch.load(BUNDLE, weights_only=True)
    assert bundle["speech"][..., 0].numel() * FEATURES.hop > recordings.HOUR
    mels = [
        sum(book[codes.long()] for book, codes in zip(bundle["codebooks"], excerpt.T, strict=True))
        for excerpt in bundle["speech"][:12]
    ]
    heard = log_mel(torch.tensor(recordings._load_bundled("speech", [], None)[3][:, 0]).float(), FEATURES)
    likeness = [np.corrcoef(heard[:190].flatten(), mel[:190].flatten())[0, 1] for mel in mels]
    assert likeness[3] > 0.9 and np.argmax(likeness) == 3


# Alignment


@pytest.mark.parametrize("seed", range(3))
def test_the_path_is_the_cheapest_of_all(seed):
    distances = torch.rand(1, 4, 6, generator=torch.Generator().manual_seed(seed))

    def cost(path):
        steps = np.diff(path)
        if not all(0 <= step < len(alignment.STEP_COSTS) for step in steps):
            return np.inf
        return float(distances[0, range(4), path].sum()) + sum(alignment.STEP_COSTS[step] for step in steps)

    cheapest = min(map(list, itertools.product(range(6), repeat=4)), key=cost)
    assert alignment.dynamic_time_warping(distances)[0].tolist() == cheapest


def test_a_drawn_out_start_moves_the_middle_of_the_word_later(network, tmp_path):
    wave = demo.speak("salo fila", "v1", seeded(0))
    for index in range(5):
        audio.write(tmp_path / f"even{index}.wav", (1 - index / 10) * wave, 16000)
    loud = np.flatnonzero(np.abs(wave) > 0.05 * np.abs(wave).max())
    middle = (loud[0] + loud[-1]) // 2
    frames = wave[: middle // 320 * 320].reshape(-1, 320)  # each is said twice, which keeps the voice
    audio.write(tmp_path / "slow.wav", np.r_[frames.repeat(2, 0).ravel(), wave[frames.size :]], 16000)

    marks = alignment.align(*recordings.load_sounds(read_corpus(tmp_path), None, ["word"]), network)
    middles = {u.path.stem: (np.median(own) - own[0]) / np.ptp(own) for u, own in marks.items()}
    assert middles["even0"] == pytest.approx(0.5, abs=0.04) and middles["slow"] > 0.57
