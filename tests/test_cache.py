import contextlib
import pickle
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile as sf

from minispeech.data import store
from minispeech.data.cache import cached, read_sound
from minispeech.data.clips import hold_out
from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "corpus").mkdir()
    for n in range(9):
        sf.write(tmp_path / f"corpus/{n}.flac", np.random.default_rng(n).uniform(-0.5, 0.5, 20000 + n), 8000)
    return tmp_path / "corpus"


def load(folder, calls=None, settings=None):
    def compute(utterance):
        if calls is not None:
            calls.append(utterance.name)
        return read_sound(utterance, 8000)

    return cached(read_corpus(folder), compute, settings or {}, 8000, folder.parent / "cache")


def test_bad_files_are_skipped_and_listed(folder, capsys):
    (folder / "empty.wav").touch()
    (folder / "text.ogg").write_text("not audio")
    sf.write(folder / "silent.wav", np.zeros(8000), 8000)
    sf.write(folder / "short.wav", [0.1, -0.1], 8000)
    sf.write(folder / "nan.wav", np.full(8000, np.nan), 8000, "FLOAT")
    data = (folder / "0.flac").read_bytes()
    (folder / "rotten.flac").write_bytes(data[:9000] + bytes(3000) + data[12000:])  # its header is good
    for _ in ("cold", "warm"):
        assert len(load(folder)) == 9
        printed = capsys.readouterr().err
        assert "flat folder, no named speakers, 9 files, 0.01 h, 6 skipped" in printed
        for line in (
            "empty.wav: cannot",
            "text.ogg: cannot",
            "silent.wav: silent",
            "short.wav: too short",
            "nan.wav: non-f",
            "rotten.flac: ",
        ):
            assert line in printed
    for n in range(5):
        (folder / f"{n}.flac").unlink()
    with pytest.raises(InputError, match="only 4 of 10"):
        load(folder)


def test_the_cache_is_keyed_by_settings_and_file_state(folder):
    before, calls = sorted(folder.iterdir()), []
    clips = load(folder, calls)
    np.testing.assert_allclose(pickle.loads(pickle.dumps(clips))[3][:, 0], sf.read(folder / "3.flac")[0], atol=3e-4)
    assert len(pickle.dumps(clips)) < 5000 and sorted(folder.iterdir()) == before
    assert load(folder, calls) and len(calls) == 9
    assert load(folder, calls, {"other": 1}) and len(calls) == 18
    sf.write(folder / "3.flac", np.random.default_rng(0).uniform(-0.5, 0.5, 20003), 8000)
    assert not np.array_equal(load(folder)[3], clips[3]) and load(folder).fingerprint() != clips.fingerprint()


def test_an_interrupted_or_damaged_cache_is_rebuilt(folder):
    def interrupted(utterance):
        if utterance.name == "7":
            raise KeyboardInterrupt
        return np.zeros(5)

    with pytest.raises(KeyboardInterrupt):
        cached(read_corpus(folder), interrupted, {}, 8000, folder.parent / "cache")
    assert load(folder).lengths.min() == 20000
    (data,) = (folder.parent / "cache").glob("*.f16")
    data.write_bytes(b"cut")
    assert load(folder)[8].any()


def test_of_several_ranks_one_builds(folder):
    calls = []
    with ThreadPoolExecutor(3) as pool:
        assert [len(clips) for clips in pool.map(lambda _: load(folder, calls), range(3))] == [9, 9, 9]
    assert len(calls) == 9


def test_the_cache_stays_out_of_the_corpus(folder):
    with pytest.raises(InputError, match="inside the corpus"):
        cached(read_corpus(folder), np.zeros, {}, 1, folder / "cache")


def test_holding_out(folder):
    clips = load(folder)
    train, valid = hold_out(clips, 0.01)
    assert (len(train), len(valid)) == (8, 1) and valid.utterances[0] not in train.utterances
    assert (
        hold_out(load(shutil.copytree(folder, folder.parent / "moved")), 0.01)[1].fingerprint() == valid.fingerprint()
    )
    with pytest.raises(InputError, match=r"too few usable recordings \(1\)"):
        hold_out(valid, 0.1)
    (folder / "metadata.csv").write_text("path,split\n0,train\n1,dev\n2,test\n3,train")
    assert [[u.name for u in part.utterances] for part in hold_out(load(folder), 0.5)] == [["0", "3"], ["1"]]


@pytest.mark.parametrize("damage", ["zeroed", "one byte", "null", "[null]", '{"entries": null, "seal": 0}'])
def test_damage_that_keeps_the_size_is_noticed(folder, damage):
    expected = load(folder)[4].copy()
    (data,) = (folder.parent / "cache").glob("*.f16")
    if damage in ("zeroed", "one byte"):
        with data.open("r+b") as file:
            file.seek(0 if damage == "zeroed" else 170_000)
            file.write(bytes(data.stat().st_size) if damage == "zeroed" else b"\x7f")
    else:
        data.with_suffix(".json").write_text(damage)
    calls = []
    assert np.array_equal(load(folder, calls)[4], expected) and len(calls) == 9


def test_a_complete_cache_may_be_read_only(folder, monkeypatch):
    def refuse(*_, **__):  # chmod would not stop root
        raise PermissionError(13, "Permission denied")

    load(folder)
    monkeypatch.setattr(store, "lock", refuse)
    assert len(load(folder)) == 9
    with pytest.raises(InputError, match=r"cannot write the cache \(Permission denied\)"):
        load(folder, settings={"other": 1})


def test_ranks_without_locks_all_succeed(folder, monkeypatch):
    monkeypatch.setattr(store, "lock", lambda *_, **__: contextlib.nullcontext())
    with ThreadPoolExecutor(3) as pool:
        for clips in pool.map(lambda _: load(folder), range(3)):
            np.testing.assert_allclose(clips[8][:, 0], sf.read(folder / "8.flac")[0], atol=3e-4)
    assert sorted(path.suffix for path in (folder.parent / "cache").iterdir()) == [".f16", ".json"]


def test_training_on_a_test_split_is_announced(folder, capsys):
    (folder / "test.csv").write_text("0|a\n1|b\n2|c")
    hold_out(load(folder), 0.1)
    printed = capsys.readouterr().err
    assert "splits: 3 test" in printed and "training on a test split" in printed
