"""Keywords from text, and the synthetic voices that are added to recordings."""

import difflib

import numpy as np
import pytest
from conftest import same_weights

import train_kws
from minispeech import audio, checkpoint, spoken_keywords
from minispeech.data.corpus import read_corpus
from minispeech.data.kws import alignment
from minispeech.data.kws.alignment import transcribe
from minispeech.data.kws.recordings import MARGIN, load_sounds
from minispeech.data.reading import Listener
from minispeech.errors import InputError
from minispeech.spoken_keywords import Voices, add_spoken, is_vowel, pronounce
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer
from minispeech.text import Tokenizer

pytestmark = pytest.mark.usefixtures("light_bundle")
seeded = np.random.default_rng


@pytest.fixture(scope="module")
def voices():
    return Voices()


@pytest.fixture(scope="module")
def recorded(tmp_path_factory):
    """A flat folder of "smart kitchen", said by the whole synthesiser."""
    folder, synthesizer = tmp_path_factory.mktemp("recorded"), Synthesizer("shipped")
    for speaker in ("slt", "bdl", "7312", "19", "61", "260"):
        audio.write(folder / f"{speaker}.wav", np.pad(synthesizer("Smart kitchen.", speaker), 4000), 16000)
    return folder


def run(out, *flags):
    train_kws.main(["--out", str(out), *"--workers 0 --batch-size 8 --valid-batches 4".split(), *map(str, flags)])


def spelt(words):
    return ["".join(word).replace("ˈ", "") for word in words]


def test_english_has_several_accents_and_a_lexicon_holds_in_all():
    first, *others = spelt(pronounce("Smart_Mirror!", "en-us", {}))
    assert first == "smɑːɹt mɪɹɚ" and "smɑːt mɪɹə" in others
    assert set(spelt(pronounce("Siobhan", "en-us", {"siobhan": "/ʃɪˈvɔːnə/"}))) == {"ʃɪvɔːnə"}
    assert spelt(pronounce("Maschine", "de", {})) == ["maʃiːnə"]


def test_a_short_word_is_named(capsys):
    pronounce("computer", "en-us", {})
    assert not capsys.readouterr().err
    pronounce("lamp", "en-us", {})
    assert "'lamp' is too short" in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags, cause",
    [
        (["a"], "has 1 sounds"),
        (["would you please turn on all of the kitchen lights"], "2 to 24"),
        (["你好 computer"], "cannot read"),
        (["computer", "--from-scratch"], "needs a base"),
    ],
)
def test_what_cannot_be_learnt_from_text_is_refused(tmp_path, capsys, flags, cause):
    with pytest.raises(SystemExit, match="2"):
        run(tmp_path, "--keywords", *flags)
    assert cause in capsys.readouterr().err


def test_the_voices_have_every_variant_and_neighbour(voices):
    sounds = " ".join([*spoken_keywords.VARIANTS.values(), *sum(spoken_keywords.NEIGHBOURS, [])]).replace("+", " ")
    assert set(sounds.split()) <= set(voices.symbols)


def test_a_near_miss_is_half_of_the_word_or_differs_in_a_run_of_sounds(voices):
    word, *_ = pronounce("computer", "en-us", {})
    misses = [voices.near_miss(word, seeded(seed)) for seed in range(60)]
    assert word[4:] in misses and word[:5] in misses
    changed = set()
    for miss in (miss for miss in misses if len(miss) == len(word)):
        places = np.flatnonzero(np.array(miss) != word)
        assert 2 <= len(places) == np.ptp(places) + 1 <= 5 and [*map(is_vowel, miss)] == [*map(is_vowel, word)]
        changed.update(places)
    assert changed == set(range(len(word)))


def test_clips_vary_and_hold_the_word_between_their_margins(voices, tmp_path, monkeypatch):
    monkeypatch.setattr(spoken_keywords, "VARIANT_CHANCE", 0)
    clips = voices.clips(pronounce("smart kitchen", "en-us", {})[:1], "keywords", tmp_path / "cache")
    assert clips.seconds.std() > 0.05 and len({u.speaker for u in clips.utterances}) == len(clips)
    for index, clip in enumerate(clips):
        audio.write(tmp_path / f"cut/{index}.wav", 0.1 * np.pad(clip[MARGIN:-MARGIN, 0], 4000).astype("f"), 16000)
    listener = Listener(Tokenizer(language="en-us"))
    heard = [listener.hear(u)[0].argmax(0) for u in read_corpus(tmp_path / "cut").utterances]
    ends = [[listener.symbols[index] for index in best[best > 0][[0, -1]]] for best in heard]
    assert sum(first == "s" for first, _ in ends) >= 6 and sum(last in "nmŋ" for _, last in ends) >= 5


def test_recordings_are_transcribed(recorded):
    train, _ = load_sounds(read_corpus(recorded), None, ["word"])
    words = spelt(transcribe(train.positives[0]))
    likeness = [difflib.SequenceMatcher(None, word, "smɑːɹtkɪtʃən").ratio() for word in words]
    assert np.median(likeness) > 0.8 and min(likeness) > 0.6


def test_a_keyword_without_speech_sounds_names_the_remedy(recorded, monkeypatch):
    train, _ = load_sounds(read_corpus(recorded), None, ["word"])
    monkeypatch.setattr(alignment, "BLANK_PENALTY", -100)  # so that nothing is heard
    with pytest.raises(InputError, match="--no-synthetic"):
        transcribe(train.positives[0])


@pytest.mark.parametrize(
    "name, has_extra, told", [("smart kitchen", True, ""), ("positives", True, "is not what"), ("x", False, "[text]")]
)
def test_recordings_get_voices_that_say_what_they_do(recorded, capsys, monkeypatch, name, has_extra, told):
    monkeypatch.setattr(spoken_keywords, "find_spec", lambda _: has_extra)
    train, held = load_sounds(read_corpus(recorded), None, [name])
    add_spoken(train, held, [name], "en-us", {}, None)
    printed = capsys.readouterr().err
    assert told in printed and ("warning" in printed) == bool(told)
    assert "smˈɑː" in printed.split("listening for")[1] and "pˈɑːz" not in printed
    assert not {u.speaker for u in train.spoken[0].utterances} & {u.speaker for u in held.spoken[0].utterances}


def test_a_run_from_text_says_what_it_rests_on_and_resumes(tmp_path, capsys):
    (tmp_path / "words.txt").write_text("Siobhan\t/ʃɪˈvɔːn/\n", "utf-8")
    run(tmp_path / "run", "--keywords", "hey Siobhan", "computer", "--lexicon", tmp_path / "words.txt", "--steps", 1)
    printed = capsys.readouterr().err
    assert "listening for /hˈeɪ ʃɪvˈɔːn/" in printed and "demo" not in printed
    assert all(part in printed for part in ("thresholds: ", "synthetic voices only", "evaluate", "spoken-2.wav"))
    assert Detector(tmp_path / "run/best.pt").keywords == ["hey Siobhan", "computer"]
    run(tmp_path / "run", "--steps", 2)
    assert checkpoint.load(tmp_path / "run/last.pt")["step"] == 2


@pytest.mark.parametrize("flags, drops_out", [([], True), (["--freeze", 0], False)])
def test_only_a_run_that_freezes_layers_has_dropout(tmp_path, monkeypatch, flags, drops_out):
    flags = ["--keywords", "computer", "--steps", 2, "--optimizer", "adam", *flags]
    run(tmp_path / "default", *flags)
    monkeypatch.setattr(train_kws, "DROPOUT", 0)
    run(tmp_path / "none", *flags)
    assert same_weights(tmp_path / "default/last.pt", tmp_path / "none/last.pt") != drops_out


def test_only_a_run_with_neither_text_nor_data_is_a_demo(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    demo, text = train_kws.parse([]), train_kws.parse(["--keywords", "computer"])
    assert (demo.out.name, demo.minutes, demo.from_text) == ("kws-demo", 1, False)
    assert (text.out.name, text.minutes, text.from_text) == ("kws", None, True)
