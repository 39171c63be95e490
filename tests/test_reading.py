"""Aligning text with audio: against a search of every path, on made-up odds, and on recordings."""

import itertools
import json
import tracemalloc
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from conftest import ROOT, train

from minispeech import audio
from minispeech.data import demo, reading
from minispeech.data.corpus import read_corpus
from minispeech.data.reading import TranscriptCheck, cut_readings
from minispeech.errors import InputError
from minispeech.text import Tokenizer, prose

pytest.importorskip("phonemizer")


@pytest.fixture(scope="module")
def english():
    return Tokenizer(language="en-us")


@pytest.fixture(scope="module")
def sentences():
    """Twelve of the demo voice, as (wave, text). Its letters sound as in Spanish."""
    rng = np.random.default_rng(0)
    texts = [" ".join(rng.permutation(demo.WORDS)[:9]) for _ in range(12)]
    return [(demo.speak(text, "v3", rng), f"{text.capitalize()}.") for text in texts]


@pytest.mark.parametrize("anywhere", [False, True])
@pytest.mark.parametrize("seed", range(5))
def test_the_path_is_the_cheapest_of_all(seed, anywhere):
    rng = np.random.default_rng(seed)
    odds = rng.normal(0, 6, (4, 10))
    odds[0] = 0
    phonemes = rng.integers(1, 4, 3).tolist()

    def cost(path, frame_cost):
        heard = dict(zip(path, phonemes, strict=True))
        frames = range(path[0], path[-1] + 1) if anywhere else range(10)
        losses = [odds[:, t].max() - odds[heard.get(t, 0), t] for t in frames]
        capped = [min(loss, reading.MAX_COST) if t in heard else loss for t, loss in zip(frames, losses, strict=True)]
        return sum(capped) + frame_cost * len(frames)

    best = min(itertools.combinations(range(10), 3), key=lambda path: cost(path, reading.FRAME_COST))
    path, total = reading.align(odds, phonemes, anywhere)
    assert cost(path, reading.FRAME_COST) == pytest.approx(cost(best, reading.FRAME_COST))
    assert total == pytest.approx(cost(path, 0))


def odds_of(heard):
    odds = np.full((30, len(heard)), -6, np.float32)
    odds[heard, range(len(heard))] = 4
    odds[0] = 0
    return odds


def spoken(phonemes):
    return [0] * 8 + [frame for phoneme in phonemes for frame in (phoneme, 0)]


@pytest.mark.parametrize("seed", range(5))
def test_sentences_are_found_among_false_starts_skips_asides_and_refrains(seed):
    rng = np.random.default_rng(seed)
    spellings = [rng.integers(1, 30, rng.integers(15, 60)).tolist() for _ in range(40)]
    spellings[5] = spellings[20] = spellings[35] = rng.integers(1, 30, 70).tolist()
    heard, expected, slips = [], {}, set()
    for index, phonemes in enumerate(spellings):
        trouble = rng.choice(["none", "false start", "skip", "aside", "slip"]) if len(phonemes) < 70 else "none"
        if trouble == "skip":
            continue
        heard += spoken({"false start": phonemes[:9], "aside": rng.integers(1, 30, 80)}.get(trouble, []))
        if trouble == "slip" and len(phonemes) > 45:
            phonemes = phonemes[:30] + phonemes[18:]
            slips.add(index)
        expected[index] = len(heard) + 8, len(heard) + 6 + 2 * len(phonemes)
        heard += spoken(phonemes)
    found = reading.find_sentences(odds_of(heard), spellings, max_misfit=0.65)[1:-1]
    assert {match.sentence: (match.first, match.last) for match in found} == expected
    assert {match.sentence for match in found if match.slip > 8} == slips


def test_an_hour_is_aligned_in_little_memory():
    spellings = np.random.default_rng(0).integers(1, 30, (250, 26)).tolist()
    odds = odds_of([frame for phonemes in spellings for frame in spoken(phonemes) + [0] * 300])
    assert odds.shape[1] == 3600 * reading.FRAMES_PER_SECOND
    tracemalloc.start()
    found = reading.find_sentences(odds, spellings, max_misfit=0.65)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert len(found) == 252 and peak < 100e6


def test_a_reading_is_cut_trained_on_and_read_back(sentences, english, tmp_path, capsys):
    waves = [np.pad(wave, 4000) for wave, _ in sentences]
    texts = [text for _, text in sentences]
    del waves[7]
    audio.write(tmp_path / "data/reading.wav", np.concatenate(waves), 16000)
    (tmp_path / "data/reading.txt").write_text("Chapter the twelfth\n\n" + " ".join(texts))
    run = train("fastspeech", tmp_path / "data", tmp_path / "run", "--steps", 1, "--language", "es")
    printed = capsys.readouterr().err
    assert "kept 11 of 13 sentences" in printed and "'Chapter the twelfth'" in printed and texts.pop(7) in printed

    cuts = read_corpus(run / "cuts.jsonl").utterances
    edges = np.cumsum([0, *map(len, waves)]) / 16000
    assert [u.text for u in cuts] == texts
    for u, start, end in zip(cuts, edges, edges[1:], strict=False):
        assert abs(u.start_s - start) < 0.45 and abs(u.end_s - end) < 0.45

    # What was held out stays so when the cuts are given as --data.
    corpus = read_corpus(tmp_path / "data")
    corpus.utterances = [replace(u, split="test") for u in corpus.utterances]
    cut_readings(corpus, english, tmp_path / "held.jsonl")
    assert {u.split for u in read_corpus(tmp_path / "held.jsonl").utterances} == {"test"}

    # The user's edits are never replaced.
    (run / "cuts.jsonl").write_text(edited := json.dumps({"path": "mine.wav"}))
    with pytest.raises(InputError, match="holds other cuts"):
        cut_readings(read_corpus(tmp_path / "data"), english, run / "cuts.jsonl")
    assert (run / "cuts.jsonl").read_text() == edited

    (tmp_path / "data/reading.txt").write_text((ROOT / "docs/reading.txt").read_text()[:900])
    with pytest.raises(InputError, match="give the text that was read"):
        cut_readings(read_corpus(tmp_path / "data"), english, tmp_path / "other.jsonl")


def test_wrong_transcripts_are_named_and_stop_training_if_they_are_most(tmp_path, capsys):
    others = [sentence.text for sentence in prose.sentences([(ROOT / "docs/reading.txt").read_text()])]
    rng = np.random.default_rng(0)
    for index in range(12):
        text = " ".join(rng.choice(demo.WORDS, 6))
        wave = demo.speak(text, "v1", rng)
        for folder, n_wrong in (("few", 2), ("most", 10)):
            audio.write(tmp_path / folder / f"{index}.wav", wave, 16000)
            (tmp_path / folder / f"{index}.txt").write_text(others[index][:30] if index < n_wrong else text)
    flags = "--steps", 1, "--language", "en-us"
    train("fastspeech", tmp_path / "few", tmp_path / "a", *flags)
    printed = capsys.readouterr().err
    assert {0} <= {index for index in range(12) if f"/{index}.wav: does not say" in printed} <= {0, 1}
    with pytest.raises(SystemExit, match="2"):
        train("fastspeech", tmp_path / "most", tmp_path / "b", *flags)
    assert "most transcripts do not fit" in capsys.readouterr().err
    assert (train("fastspeech", tmp_path / "most", tmp_path / "b", *flags, "--no-check-text") / "best.pt").exists()


def test_characters_of_an_unknown_language_are_not_judged(corpus):
    assert TranscriptCheck(read_corpus(corpus), Tokenizer()).limit is None


@pytest.mark.parametrize("language", ["en-us", None])
def test_real_clips_fit_their_own_texts_only(language, shared):
    corpus = read_corpus(shared / "data/own-voice/clips")
    clips = corpus.utterances[:30]
    check = TranscriptCheck(replace(corpus, utterances=clips), Tokenizer(language=language))
    shuffled = [replace(u, text=other.text) for u, other in itertools.pairwise(clips)]
    assert max(map(check.misfit, clips)) < check.limit < min(map(check.misfit, shuffled))
    with pytest.raises(InputError, match="most transcripts"):
        TranscriptCheck(replace(corpus, utterances=shuffled), Tokenizer(language=language))


def test_a_real_reading_gives_the_sentences_that_it_was_joined_from(shared, english, tmp_path):
    cuts = cut_readings(read_corpus(shared / "data/own-voice/reading"), english, tmp_path / "cuts.jsonl").utterances
    assert len(cuts) > 95 and {u.text for u in cuts} < {
        u.text for u in read_corpus(shared / "data/own-voice/clips").utterances
    }


def test_the_text_to_read_has_every_sound_and_both_kinds_of_question(english):
    text = (ROOT / "docs/reading.txt").read_text()
    counts = Counter(symbol.lstrip("ˈˌ") for symbol in english.split(text))
    sounds = "p b t d k ɡ f v θ ð s z ʃ ʒ h tʃ dʒ m n ŋ l ɹ w j ɾ iː ɪ eɪ ɛ æ ɑː ɔː oʊ ʊ uː ʌ ɜː ə ɚ aɪ aʊ ɔɪ"
    assert min(counts[sound] for sound in sounds.split()) >= 5 and 700 < len(text.split()) < 800
    questions = [sentence.text for sentence in prose.sentences([text]) if sentence.text.endswith("?")]
    assert min(Counter(prose.rises(question, "en-us") for question in questions).values()) >= 7
