from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from minispeech.data.cache import cached
from minispeech.data.clips import digest, hold_out, speaker_id, split_within_voices
from minispeech.data.corpus import Corpus, Utterance
from minispeech.errors import InputError


@pytest.fixture
def make(tmp_path):
    """Clips of one row a second. A row holds its recording's number and its own second."""

    def make(*fields):
        utterances = [replace(Utterance(str(n), tmp_path / f"{n}.wav"), **own) for n, own in enumerate(fields)]

        def compute(u):
            return np.array([(int(u.path.stem), second) for second in range(int(u.start_s), int(u.end_s or 3))])

        return cached(Corpus(tmp_path, utterances), compute, {}, 1, tmp_path / "cache")

    return make


def names(clips):
    return [u.name for u in clips.utterances]


def seconds(clips):
    return [tuple(row) for index in range(len(clips)) for row in clips[index].tolist()]


def test_a_share_is_held_out_by_name_whatever_the_order(make):
    clips = make(*[{}] * 50)
    train, valid = hold_out(clips, 0.1)
    assert len(valid) == 5 and sorted(names(train + valid)) == sorted(names(clips))
    assert set(names(hold_out(clips.select(range(49, -1, -1)), 0.1)[1])) == set(names(valid))
    assert [len(hold_out(clips, 0.1, **bound)[1]) for bound in ({"at_least": 7}, {"at_most": 2})] == [7, 2]
    with pytest.raises(InputError, match="too few usable recordings"):
        hold_out(clips.select([0]), 0.1)


def test_a_corpus_keeps_its_own_splits(make, capsys):
    clips = make(*({"split": split} for split in ("train", "valid", "test", "", "test")))
    assert list(map(names, hold_out(clips, 0.5))) == [["0", "3"], ["1"]]
    assert "2 in the test split" in capsys.readouterr().err
    hold_out(clips.select([2, 4]), 0.5)
    assert "training on a test split" in capsys.readouterr().err


@pytest.mark.parametrize("lengths, held", [([1000], 20), ([40], 5), ([1000, 500], 30), ([600] * 3 + [3], 36)])
def test_long_recordings_give_their_ends(make, lengths, held):
    clips = make(*({"end_s": length} for length in lengths))
    train, valid = hold_out(clips, 0.02, at_least=2)
    assert len(seconds(valid)) == held and (0, lengths[0] - 1) in seconds(valid)
    assert sorted(seconds(train) + seconds(valid)) == seconds(clips)


def test_many_long_recordings_are_held_out_whole(make):
    assert hold_out(make(*[{"end_s": 40}] * 20), 0.1)[1].lengths.tolist() == [40, 40]


def test_spans_that_overlap_a_held_out_one_are_not_trained_on(make, tmp_path):
    clips = make(*({"path": tmp_path / "0.wav", "start_s": start, "end_s": start + 2} for start in range(30)))
    train, valid = hold_out(clips, 0.1)
    assert len(train) >= 21 and not set(seconds(train)) & set(seconds(valid))


def test_a_held_out_span_without_an_end_is_not_trained_on_either(make, tmp_path):
    shared = {"path": tmp_path / "0.wav"}
    clips = make({**shared, "start_s": 1}, {**shared, "end_s": 1}, {**shared, "end_s": 2})
    order = sorted("abc", key=digest)  # the first is held out
    train, valid = hold_out(clips, 0.1, lambda u: order[int(u.name)])
    assert (names(train), names(valid)) == (["1"], ["0"])


def test_validation_keeps_to_the_voices_in_training(make):
    divide = partial(hold_out, share=0.1)
    clips = make(*[{"speaker": "ann", "split": "train"}] * 10, {"speaker": "bo", "split": "valid"})
    train, valid = split_within_voices(clips, None, divide)
    assert (len(train), len(valid)) == (9, 1) and "10" not in names(train + valid)
    assert names(split_within_voices(train, clips.select([0, 10]), divide)[1]) == ["0"]
    with pytest.raises(InputError, match="no validation speaker is in training"):
        split_within_voices(train, clips.select([10]), divide)


def test_the_fingerprint_follows_labels_and_lengths_but_not_the_place(make, tmp_path):
    changes = [{}, {"path": tmp_path / "moved/0.wav"}, {"text": "a"}, {"speaker": "a"}, {"end_s": 4}]
    first, moved, *others = (make(change).fingerprint() for change in changes)
    assert first == moved and first not in others


def test_speaker_id():
    assert (speaker_id(None, ["ann"]), speaker_id("zoe\u0308", ["ann", "zoë"]), speaker_id(19, ["19"])) == (0, 1, 0)
    for speaker in (None, "cy"):
        with pytest.raises(InputError, match="choose --speaker from .*ann.*bo"):
            speaker_id(speaker, ["ann", "bo"])
