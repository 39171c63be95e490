import os
import pickle
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile as sf

from minispeech.data import cache
from minispeech.data.cache import cached, read_sound
from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError

posix = pytest.mark.skipif(os.name != "posix", reason="needs modes, signals and limits")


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


def assert_right(clips):
    assert len(clips) == 9
    for index, u in enumerate(clips.utterances):
        np.testing.assert_allclose(clips[index][:, 0], sf.read(u.path)[0], atol=3e-4)


def files_in_cache(folder):
    return sorted(path.name for path in (folder.parent / "cache").rglob("*") if path.is_file())


def test_bad_files_are_skipped_and_listed(folder, capsys):
    (folder / "empty.wav").touch()
    (folder / "text.ogg").write_text("not audio")
    sf.write(folder / "silent.wav", np.zeros(8000), 8000)
    sf.write(folder / "short.wav", [0.1, -0.1], 8000)
    sf.write(folder / "nan.wav", np.full(8000, np.nan), 8000, "FLOAT")
    for _ in ("cold", "warm"):
        assert_right(load(folder))
        printed = capsys.readouterr().err
        assert "9 files, 0.01 h, 5 skipped" in printed
        for line in ("empty.wav: ", "text.ogg: ", "silent.wav: silent", "short.wav: too short", "nan.wav: "):
            assert line in printed
    for n in range(5):
        (folder / f"{n}.flac").unlink()
    with pytest.raises(InputError, match="only 4 entries"):
        load(folder)


def test_the_cache_is_keyed_by_settings_and_file_state(folder):
    calls = []
    pickled = pickle.dumps(load(folder, calls))
    assert_right(pickle.loads(pickled))
    assert len(pickled) < 5000
    assert load(folder, calls) and len(calls) == 9
    assert load(folder, calls, {"other": 1}) and len(calls) == 18
    sf.write(folder / "3.flac", np.random.default_rng(0).uniform(-0.5, 0.5, 20003), 8000)
    assert_right(load(folder))


@pytest.mark.parametrize("kept", [0, 5, 100_000, -1])
def test_a_file_that_was_cut_short_is_built_again(folder, kept):
    cached(read_corpus(folder), lambda u: np.full(20000, 5.0), {}, 8000, folder.parent / "cache")
    (path,) = folder.parent.glob("cache/*/rows.f16")
    path.write_bytes(path.read_bytes()[:kept])
    assert_right(load(folder))


@posix
def test_a_killed_build_leaves_nothing_behind_the_next(folder):
    program = f"""
import os
from minispeech.data.cache import cached
from minispeech.data.corpus import read_corpus
cached(read_corpus({str(folder)!r}), lambda u: os.kill(os.getpid(), 9), {{}}, 8000, {str(folder.parent / "cache")!r})
"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -signal.SIGKILL
    assert files_in_cache(folder)[0].startswith(".partial-")
    assert_right(load(folder))
    assert files_in_cache(folder) == ["rows.f16", "rows.lock"]


@posix
def test_a_full_disk_is_named_and_leaves_no_cut_file(folder):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, limits[1]))
    try:
        with pytest.raises(InputError, match="cache: cannot write the cache .* --cache"):
            load(folder)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert files_in_cache(folder) == ["rows.lock"]
    assert_right(load(folder))


def test_of_several_runs_one_builds(folder):
    calls = []
    with ThreadPoolExecutor(3) as pool:
        for clips in pool.map(lambda _: load(folder, calls), range(3)):
            assert_right(clips)
    assert len(calls) == 9


def test_a_whole_cache_may_be_read_only(folder, monkeypatch):
    def refuse(*_, **__):  # chmod would not stop root
        raise PermissionError(13, "Permission denied")

    load(folder)
    monkeypatch.setattr(cache, "lock", refuse)
    assert_right(load(folder))
    with pytest.raises(InputError, match=r"cannot write the cache \(Permission denied\)"):
        load(folder, settings={"other": 1})


def test_a_cache_inside_the_corpus_is_not_taken_for_part_of_it(folder):
    before = read_corpus(folder)
    cached(before, lambda u: np.ones(4), {}, 1, folder / "cache")
    assert read_corpus(folder) == before


@posix
@pytest.mark.parametrize("others", [[], ["notes.txt"]])
def test_only_its_owner_can_read_the_cache_and_the_users_things_keep_their_modes(folder, others):
    root = folder.parent / "cache"
    root.mkdir()
    root.chmod(0o755)
    for name in ("a" * 24 + ".f16", "a" * 24 + ".json", *others):  # as version 0.2.0 left them
        (root / name).touch()
        (root / name).chmod(0o644)
    load(folder)
    still_open = {path.name for path in (root, *root.rglob("*")) if path.stat().st_mode & 0o077}
    assert still_open == ({"cache", *others} if others else set())
