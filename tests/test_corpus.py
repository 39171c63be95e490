import json
import os
import re
import unicodedata

import numpy as np
import pytest

from minispeech.data.clips import voice
from minispeech.data.corpus import Corpus, Utterance, read_corpora, read_corpus
from minispeech.errors import InputError

# For each layout: its files (a name, or a name and its text), and the (name, speaker, text, split) it must give.
LAYOUTS = {
    "flat folder": (
        ["a.wav", "B.1.MP3", "._a.wav", ".DS_Store", "Thumbs.db", "__MACOSX/c.wav", "README.txt"],
        [("B.1", "", "", ""), ("a", "", "", "")],
    ),
    "a folder per speaker or word": (
        ["all/ann/x.wav", "all/bo/day 1/x.ogg"],
        [("all/ann/x", "ann", "", ""), ("all/bo/day 1/x", "bo", "", "")],
    ),
    "audio with transcripts beside it": (
        ["a.wav", ("a.txt", "One\r\nline\r\n"), "b.flac", ("b.LAB", "two")],
        [("a", "", "One line", ""), ("b", "", "two", "")],
    ),
    "LJSpeech": (
        [
            "ann/wavs/1.wav",
            ("ann/metadata.csv", "1|In 1908|In nineteen oh eight"),
            "bo/wavs/1.wav",
            ("bo/metadata.csv", "1|Hi"),
        ],
        [("ann/wavs/1", "ann", "In nineteen oh eight", ""), ("bo/wavs/1", "bo", "Hi", "")],
    ),
    "LibriSpeech": (
        [
            "train-clean-100/19/198/19-198-0000.flac",
            ("train-clean-100/19/198/19-198.trans.txt", "19-198-0000 NORTHANGER ABBEY"),
            "dev-clean/84/1/84-1-0001.flac",
            ("dev-clean/84/1/84-1.trans.txt", "84-1-0001 GO"),
            "SPEAKERS.TXT",
        ],
        [
            ("dev-clean/84/1/84-1-0001", "84", "GO", "valid"),
            ("train-clean-100/19/198/19-198-0000", "19", "NORTHANGER ABBEY", "train"),
        ],
    ),
    "LibriTTS": (
        [
            "19/198/19_198_000000_000002.wav",
            ("19/198/19_198_000000_000002.normalized.txt", "Chapter one."),
            ("19/198/19_198_000000_000002.original.txt", "Chapter 1."),
            ("19/198/19_198.trans.tsv", "19_198_000000_000002\ta\tb"),
        ],
        [("19/198/19_198_000000_000002", "19", "Chapter one.", "")],
    ),
    "VCTK": (
        [
            "wav48_silence_trimmed/p225/p225_001_mic1.flac",
            "wav48_silence_trimmed/p225/p225_001_mic2.flac",
            ("txt/p225/p225_001.txt", "Call.\n"),
        ],
        [("wav48_silence_trimmed/p225/p225_001_mic1", "p225", "Call.", "")],
    ),
    "Speech Commands": (
        [
            "no/aa_nohash_0.wav",
            "yes/aa_nohash_0.wav",
            "yes/bb_nohash_1.wav",
            "_background_noise_/tap.wav",
            ("validation_list.txt", "yes/bb_nohash_1.wav\n"),
            ("testing_list.txt", "no\\aa_nohash_0.wav\r\n"),
        ],
        [
            ("no/aa_nohash_0", "aa", "", "test"),
            ("yes/aa_nohash_0", "aa", "", ""),
            ("yes/bb_nohash_1", "bb", "", "valid"),
        ],
    ),
    "Kaldi": (
        [
            "audio/r 1.wav",
            ("wav.scp", "r1 audio/r 1.wav"),
            ("segments", "u1 r1 0 1.5\nu2\tr1  1.5 -1"),
            ("text", "u1 a b\nu2 c"),
            ("utt2spk", "u1 s\nu2 t"),
        ],
        [("u1", "s", "a b", ""), ("u2", "t", "c", "")],
    ),
    "list": (  # Common Voice
        [
            "clips/a.mp3",
            "clips/b.mp3",
            "clips/c.mp3",
            ("clip_durations.tsv", "clip\tduration[ms]\na.mp3\t5"),
            ("train.tsv", 'client_id\tpath\tsentence\tup_votes\nx\ta.mp3\t"Hi\t2'),
            ("dev.tsv", "client_id\tpath\tsentence\ny\tb.mp3\tHo"),
            ("invalidated.tsv", "client_id\tpath\tsentence\nz\tc.mp3\tBad"),
        ],
        [("clips/b", "y", "Ho", "valid"), ("clips/a", "x", '"Hi', "train")],
    ),
    "ready mixtures": (
        ["tr/mix/a.wav", "tr/s1/a.wav", "tr/s2/a.wav", "cv/mix_clean/b.wav", "cv/s1/b.wav", "cv/s2/b.wav"],
        None,
    ),
    "Kaldi mixtures": (
        ["m.wav", "x.wav", "y.wav", ("mix.scp", "k m.wav"), ("spk1.scp", "k x.wav"), ("spk2.scp", "k y.wav")],
        None,
    ),
    "VQ-CPC list": (
        [
            "english/unit/S1_1.wav",
            ("train.json", json.dumps([["english/unit/S1_1", 0.5, 2.0, "2019/english/train/S1/S1_1"]], indent=1)),
        ],
        [("S1_1", "S1", "", "train")],
    ),
}


def build(folder, files):
    for entry in files:
        name, text = (entry, "") if isinstance(entry, str) else entry
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(text.encode())
    return folder


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(tmp_path, layout):
    files, expected = LAYOUTS[layout]
    corpus = read_corpus(build(tmp_path, files))
    assert not corpus.skipped
    if expected:
        assert sorted((u.name, u.speaker, u.text, u.split) for u in corpus.utterances) == sorted(expected)
    else:
        assert {len(set(u.sources)) for u in corpus.utterances} == {2}
    if layout == "Speech Commands":
        assert sorted(u.label for u in corpus.utterances) == ["no", "yes", "yes"]
        assert [u.path.name for u in corpus.noise] == ["tap.wav"]
    if layout in ("Kaldi", "VQ-CPC list"):
        spans = [(0, 1.5), (1.5, None)] if layout == "Kaldi" else [(0.5, 2.5)]
        assert [(u.start_s, u.end_s) for u in corpus.utterances] == spans


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_corpus_reads_the_same_from_inside_it(tmp_path, monkeypatch, layout):
    outside = read_corpus(build(tmp_path, LAYOUTS[layout][0]))
    monkeypatch.chdir(tmp_path)
    assert [(u.name, u.speaker, u.split) for u in read_corpus(".").utterances] == [
        (u.name, u.speaker, u.split) for u in outside.utterances
    ]


def test_a_nemo_manifest(tmp_path):
    rows = [dict(audio_filepath=str(tmp_path / "a.wav"), offset=n, duration=1.5, text="t", speaker=0) for n in (0, 2)]
    build(
        tmp_path,
        [
            "a.wav",
            "b.wav",
            ("lists/m.json", "\n".join(map(json.dumps, [*rows, dict(audio_filepath="../b.wav", duration=9)]))),
        ],
    )
    found = [(u.name, u.speaker, u.start_s, u.end_s) for u in read_corpus(tmp_path / "lists/m.json").utterances]
    assert found == [("a-0.00", "0", 0, 1.5), ("a-2.00", "0", 2, 3.5), ("b", "", 0, None)]


def test_upstream_dumps(tmp_path):
    rng = np.random.default_rng(0)
    build(tmp_path, [("tts/data/spk2id", "jvs001:1\n")])
    for split, key in (("train", "u0"), ("train", "u1"), ("dev", "u2")):
        folder = build(tmp_path / "tts/dump/jvs/norm" / split, ["in_tacotron/.keep", "out_tacotron/.keep"])
        np.save(folder / f"in_tacotron/{key}-feats.npy", [1, 12, 9, 2])
        np.save(folder / f"in_tacotron/{key}-spk.npy", [1])
        np.save(folder / f"out_tacotron/{key}-feats.npy", rng.normal(size=(41, 80)).astype("f"))
    found = [(u.path.name[:2], u.speaker, u.text, u.split) for u in read_corpus(folder.parent).utterances]
    assert found == [
        (key, "jvs001", "1 12 9 2", split) for key, split in (("u2", "valid"), ("u0", "train"), ("u1", "train"))
    ]

    rows = [[f"gone/{n}", 0, 1, f"english/train/S{n % 2}/{n}"] for n in range(4)]
    build(
        tmp_path,
        [("datasets/english/train.json", json.dumps(rows)), *(f"datasets/english/train/S{n}/.keep" for n in (0, 1))],
    )
    for row in rows:
        np.save(tmp_path / f"datasets/{row[3]}.mel.npy", rng.normal(size=(80, 90)))
    found = [(u.path.name, u.speaker) for u in read_corpus(tmp_path / "datasets/english").utterances]
    assert found == [(f"{n}.mel.npy", f"S{n % 2}") for n in range(4)]


def test_a_piped_command_is_refused_and_not_run(tmp_path):
    with pytest.raises(InputError, match="wav.scp: 'touch .* is a piped command"):
        read_corpus(build(tmp_path, ["a.wav", ("wav.scp", f"a a.wav\nb touch {tmp_path}/ran |")]))
    assert not (tmp_path / "ran").exists()


def test_missing_audio_is_listed_and_no_namesake_stands_in(tmp_path):
    corpus = read_corpus(build(tmp_path, ["ann/1.wav", ("metadata.csv", "bo/1.wav|gone\nann/1.wav|here")]))
    assert [u.text for u in corpus.utterances] == [
        "here"
    ] and "metadata.csv:1: no audio named 'bo/1.wav'" in corpus.skipped[0]


@pytest.mark.parametrize(
    "files, message",
    [
        (["ann/1.wav", "bo/1.wav", ("metadata.csv", "1|text")], "metadata.csv: '1' could be"),
        (["1.wav", ("a.csv", "1|x"), ("b.csv", "1|y")], "b.csv: a list beside it also names audio"),
        (["notes.txt"], "no audio found"),
    ],
)
def test_refusals(tmp_path, files, message):
    with pytest.raises(InputError, match=message):
        read_corpus(build(tmp_path, files))


def test_decomposed_file_names_links_and_a_word_called_test(tmp_path):
    build(
        tmp_path,
        [
            unicodedata.normalize("NFD", "zoë/é.wav"),
            ("zoë/é.txt", "oui"),
            "test/a.wav",
            "run/config.json",
            "run/.lock",
            "run/x.wav",
        ],
    )
    (tmp_path / "zoë/é.txt").rename(tmp_path / unicodedata.normalize("NFD", "zoë") / "é.txt")
    (tmp_path / "test/loop").symlink_to(tmp_path)
    assert [(u.name, u.label, u.text, u.split) for u in read_corpus(tmp_path).utterances] == [
        ("test/a", "test", "", ""),
        ("zoë/é", "zoë", "oui", ""),
    ]


def test_several_corpora_keep_their_speakers_and_names_apart(tmp_path):
    build(tmp_path, ["a/train/ann/1.wav", "a/train/bo/1.wav", "b/train/ann/1.wav", "c/train/1.wav", "d/train/1.wav"])
    paths = [tmp_path / name / "train" for name in "abcd"]
    assert [(u.name, u.speaker, voice(u), u.label) for u in read_corpora(paths).utterances] == [
        ("a/ann/1", "a/ann", "a/ann", "ann"),
        ("a/bo/1", "bo", "bo", "bo"),
        ("b/ann/1", "b/ann", "b/ann", "ann"),
        ("c/1", "c", "c/1", ""),
        ("d/1", "d", "d/1", ""),
    ]
    assert read_corpora(paths[:1]) == read_corpora([paths[0], paths[0]]) == read_corpus(paths[0])


def test_a_recording_in_two_corpora_is_used_once_and_stays_held_out(tmp_path):
    build(tmp_path, ["c/train/1.wav", "c/test/2.wav"])
    corpus = read_corpora([tmp_path / "c/test", tmp_path / "c"])
    assert [(u.path.name, u.split) for u in corpus.utterances] == [("2.wav", "test"), ("1.wav", "train")]
    assert "used once" in corpus.notes[0]


def splits(corpus):
    return [(u.name, u.split) for u in corpus.utterances]


def test_kaldi_paths_may_start_at_the_root_and_its_audio_is_not_found_twice(tmp_path):
    build(tmp_path, ["WAVE/a.wav", "WAVE/b.wav", ("train/wav.scp", "a WAVE/a.wav"), ("test/wav.scp", "b WAVE/b.wav")])
    corpus = read_corpus(tmp_path)
    assert splits(corpus) == [("test/b", "test"), ("train/a", "train")]
    corpus = read_corpus(tmp_path / "train")
    assert corpus.utterances[0].path == tmp_path / "WAVE/a.wav" and f"start from {tmp_path}" in corpus.notes[0]


@pytest.mark.parametrize(
    "name, text", [("metadata.csv", "wavs/1.wav|a\nwavs/2.wav|b"), ("wav.scp", "a wavs/1.wav\nb wavs/2.wav")]
)
def test_paths_start_in_the_working_folder_for_a_whole_list_or_not_at_all(tmp_path, monkeypatch, name, text):
    build(tmp_path, ["wavs/1.wav", "wavs/2.wav", "own/wavs/2.wav", (f"own/{name}", text), (f"apart/{name}", text)])
    monkeypatch.chdir(tmp_path)
    corpus = read_corpus("own")
    assert [u.path.as_posix() for u in corpus.utterances] == ["own/wavs/2.wav"] and name in corpus.skipped[0]
    corpus = read_corpus("apart")
    assert len(corpus.utterances) == 2 and "its paths are taken to start from" in corpus.notes[0]


@pytest.mark.parametrize("name", ["eval_sentences10.tsv", "favourites.tsv"])
def test_a_side_list_beside_split_folders_adds_to_the_corpus(tmp_path, name):
    corpus = read_corpus(build(tmp_path, ["train/a.wav", "train/b.wav", "test/c.wav", (name, "c\tSome words")]))
    assert splits(corpus) == [("test/c", "test"), ("train/a", "train"), ("train/b", "train")]
    assert corpus.utterances[0].text == "Some words"


def test_languages_called_like_splits_keep_their_own(tmp_path):
    for language in ("tr", "tt"):
        for split in ("train", "dev", "test"):
            build(tmp_path / language, [f"clips/{split}.mp3", (f"{split}.tsv", f"path\tsentence\n{split}.mp3\tHi")])
        (tmp_path / language / "validated.tsv").write_bytes(b"\xc3\xa9\xff")  # opening it would be an error
    corpus = read_corpus(tmp_path)
    assert sorted(splits(corpus)) == [
        (f"{language}/clips/{name}", split)
        for language in ("tr", "tt")
        for name, split in (("dev", "valid"), ("test", "test"), ("train", "train"))
    ]


@pytest.mark.parametrize("prefix", ["cv", "tr", "tt"])
def test_a_prefix_that_looks_like_a_split_gives_way_to_a_whole_word(tmp_path, prefix):
    build(tmp_path, [f"{prefix}_{split}/{split}.wav" for split in ("dev", "test", "train")])
    assert [u.split for u in read_corpus(tmp_path).utterances] == ["test", "valid", "train"]


@pytest.mark.parametrize(
    "files, expected",
    [
        ([("train.csv", "a|x\nb|y"), ("test.csv", "b|y")], [("train/a", "train"), ("test/b", "test")]),
        ([("train.csv", "path,split\na,\nb,test")], [("train/a", "train"), ("test/b", "test")]),
        ([("metadata.csv", "a|x\nb|y")], [("train/a", "train"), ("test/b", "test")]),
        ([("metadata.csv", "a|x\nb|y"), ("dev.csv", "a")], [("train/a", "valid"), ("test/b", "test")]),
    ],
    ids=["in both lists", "a column in train.csv", "one list over both folders", "a split's list beside it"],
)
def test_test_audio_stays_in_the_test_split(tmp_path, files, expected):
    assert set(splits(read_corpus(build(tmp_path, ["train/a.wav", "test/b.wav", *files])))) == set(expected)


@pytest.mark.parametrize(
    "files, note",
    [
        (["a.wav", "b.wav", ("metadata.csv", "a|x")], "1 files such as .*b.wav are not read"),
        (["a.wav", ("a.txt", "x"), ("b.txt", "y")], "b.txt are not read"),
        (["a1.wav", ("transcripts.txt", "a1 hello")], "transcripts.txt"),
        (["wav/a1.wav", ("etc/txt.done.data", '( a1 "Hello" )')], "txt.done.data"),
        (["a.wav", ("training_log.csv", "step,loss\n1,2.5")], "training_log.csv"),
        (["a.wav", "metadata.xlsx"], "metadata.xlsx"),
        (["en/a.wav", "noises/metadata.csv"], "metadata.csv"),
        (["en/a.wav", ("noises/metadata.csv", "gone|x")], "metadata.csv"),
        (["a.wav", ("testing_list.txt", "b.wav")], "testing_list.txt"),
    ],
)
def test_what_is_not_used_is_named(tmp_path, files, note):
    assert re.search(note, "\n".join(read_corpus(build(tmp_path, files)).notes))


def test_links_neither_stop_a_corpus_nor_repeat_it(tmp_path):
    build(tmp_path, ["bo/a.wav"])
    (tmp_path / "ann").symlink_to("bo")
    (tmp_path / "loop").symlink_to("loop")
    corpus = read_corpus(tmp_path)
    assert splits(corpus) == [("bo/a", "")] and "loop" in corpus.notes[0] and "used once" in corpus.notes[1]


def test_a_folder_that_may_not_be_read_is_named_and_left_out(tmp_path, monkeypatch):
    def listdir(folder, listdir=os.listdir):  # chmod would not stop root
        if folder.name in ("private", "lost+found"):
            raise PermissionError(13, "Permission denied")
        return listdir(folder)

    build(tmp_path, ["a.wav", "private/b.wav", "lost+found/c.wav"])
    with monkeypatch.context() as patch:
        patch.setattr(os, "listdir", listdir)
        corpus = read_corpus(tmp_path)
    assert splits(corpus) == [("a", "")]
    assert corpus.skipped == [f"{tmp_path / 'private'}: cannot be read (Permission denied); check its permissions"]


def test_a_kind_of_mixture_is_chosen_by_its_path(tmp_path):
    build(tmp_path, [f"{folder}/a.wav" for folder in ("mix_clean", "mix_both", "s1", "s2", "noise")])
    assert read_corpus(tmp_path).utterances[0].path.parent.name == "mix_clean"
    (u,) = read_corpus(tmp_path / "mix_both").utterances
    assert (u.name, [path.parent.name for path in (u.path, *u.sources)]) == ("a", ["mix_both", "s1", "s2"])


def test_a_vctk_like_corpus_keeps_speakers_whose_files_have_the_same_names(tmp_path):
    recordings = ["wav48/ann/001.wav", "wav48/bo/001.wav", "wav48/cy/001.wav"]
    corpus = read_corpus(build(tmp_path, [*recordings, ("txt/ann/001.txt", "One"), ("txt/bo/001.txt", "Two")]))
    assert [(u.speaker, u.text) for u in corpus.utterances] == [("ann", "One"), ("bo", "Two"), ("cy", "")]


def test_names_that_differ_only_in_case_keep_their_own_transcripts(tmp_path):
    build(tmp_path, ["aB.wav", ("aB.TXT", "One"), "ab.wav", ("ab.txt", "Two"), "AB.wav"])
    if len(os.listdir(tmp_path)) < 5:
        pytest.skip("this file system ignores case")
    assert {u.name: u.text for u in read_corpus(tmp_path).utterances} == {"aB": "One", "ab": "Two", "AB": ""}


def test_kaldi_segments_find_a_recording_whose_id_has_decomposed_accents(tmp_path):
    key = unicodedata.normalize("NFD", "zoë")
    corpus = read_corpus(build(tmp_path, ["a.wav", ("wav.scp", f"{key} a.wav"), ("segments", f"one {key} 1 2")]))
    assert [(u.name, u.start_s, u.end_s) for u in corpus.utterances] == [("one", 1, 2)]


def speakers_and_splits(folder, files):
    return sorted((u.speaker, u.split) for u in read_corpus(build(folder, files)).utterances)


@pytest.mark.parametrize("names", ["ab tr tt", "tr tt", "cv tr", "ab cv tr tt", "tr_1 tt_2", "ann dev val", "bo test"])
def test_speakers_whose_names_look_like_splits_are_speakers(tmp_path, names):
    files = [f"{name}/1.wav" for name in names.split()]
    assert speakers_and_splits(tmp_path / "alone", files) == [(name, "") for name in names.split()]
    inside = [f"train/{file}" for file in files]
    assert speakers_and_splits(tmp_path / "split", inside) == [(name, "train") for name in names.split()]


@pytest.mark.parametrize("other, n_notes", [("ann", 1), ("wavs", 1), ("dev", 0), ("train", 0)])
def test_a_test_folder_that_is_no_split_is_named(tmp_path, other, n_notes):
    corpus = read_corpus(build(tmp_path, [f"{other}/1.wav", "test-clean/1.wav"]))
    assert [note.partition(";")[0] for note in corpus.notes] == ["the folder test-clean is no split"] * n_notes


@pytest.mark.parametrize(
    "files, expected",
    [
        (["tr/1.wav", "cv/1.wav", "tt/1.wav"], ["test", "train", "valid"]),
        ([f"{split}/{part}/1.wav" for split in ("tr", "tt") for part in ("mix", "s1", "s2")], ["test", "train"]),
        (["dev-clean/1.wav", "test-clean/1.wav"], ["test", "valid"]),
        (
            ["wavs/1.wav", "wavs/2.wav", ("train/a.csv", "../wavs/1.wav"), ("test/a.csv", "../wavs/2.wav")],
            ["test", "train"],
        ),
    ],
)
def test_folders_that_are_splits_name_nobody(tmp_path, files, expected):
    assert speakers_and_splits(tmp_path, files) == [("", split) for split in expected]


def test_a_list_of_paths_beside_the_corpus_list_holds_out_and_keeps_the_text(tmp_path):
    corpus = read_corpus(build(tmp_path, ["a.wav", "b.wav", ("metadata.csv", "a|One\nb|Two"), ("test.csv", "b.wav")]))
    assert [(u.name, u.text, u.split) for u in corpus.utterances] == [("b", "Two", "test"), ("a", "One", "")]


def test_a_training_span_that_overlaps_a_test_span_is_left_out(tmp_path):
    lists = [("train.csv", "path,start,end\na,0,2\na,2,5"), ("test.csv", "path,start,end\na,4,6")]
    corpus = read_corpus(build(tmp_path, ["a.wav", *lists]))
    assert [(u.start_s, u.split) for u in corpus.utterances] == [(4, "test"), (0, "train")]


@pytest.mark.parametrize("given", ["", "reading.v2.ogg"])
def test_one_long_reading_is_one_utterance(tmp_path, given):
    page = "\ufeffA heading\r\n\r\n" + "One sentence, of\r\ntwo lines. " * 5000
    (u,) = read_corpus(build(tmp_path, ["reading.v2.ogg", ("reading.v2.txt", page)]) / given).utterances
    assert (u.name, u.text) == ("reading.v2", "A heading" + " One sentence, of two lines." * 5000)


def test_a_transcript_that_is_not_utf8_is_named_and_never_guessed(tmp_path):
    build(tmp_path, ["a.wav", "SA1.WAV", ("SA1.TXT", "0 46797 She had.")])
    (tmp_path / "a.txt").write_bytes("Да".encode("cp1251"))
    corpus = read_corpus(tmp_path)
    assert [u.text for u in corpus.utterances] == ["She had.", ""]
    assert "a.txt: not UTF-8; save it as UTF-8" in corpus.notes[0]


@pytest.mark.parametrize("way", ["inside", "dots", "folder link", "file link", "hard link", "list"])
def test_without_knows_a_file_however_it_is_reached(tmp_path, way):
    build(tmp_path, ["c/ann/1.wav", "c/bo/1.wav", ("v/list.txt", "../c/bo/1.wav")])
    (tmp_path / "v/folder").symlink_to(tmp_path / "c/bo")
    (tmp_path / "v/soft.wav").symlink_to(tmp_path / "c/bo/1.wav")
    os.link(tmp_path / "c/bo/1.wav", tmp_path / "v/hard.wav")
    valid = {
        "inside": "c/bo",
        "dots": "v/../c/./bo",
        "folder link": "v/folder",
        "file link": "v/soft.wav",
        "hard link": "v/hard.wav",
        "list": "v/list.txt",
    }[way]
    whole = read_corpus(tmp_path / "c")
    kept = whole.without(read_corpus(tmp_path / valid))
    assert splits(kept) == [("ann/1", "")] and "1 recordings are also in" in kept.notes[0]
    with pytest.raises(InputError, match="all of it is also in"):
        kept.without(whole)


@pytest.mark.parametrize("seed", range(10))
def test_without_keeps_exactly_the_spans_that_share_no_second(tmp_path, seed):
    rng = np.random.default_rng(seed)
    paths = [build(tmp_path, [name]) / name for name in ("a.wav", "b.wav")]

    def spans(count):
        drawn = rng.integers([0, 0, 1], [2, 30, 5], (count, 3))
        return [Utterance("", paths[n], start_s=start, end_s=start + length) for n, start, length in drawn]

    def seconds(u):
        return {(u.path, second) for second in range(u.start_s, u.end_s)}

    train, valid = spans(30), spans(4)
    taken = set().union(*map(seconds, valid))
    kept = Corpus(tmp_path, train).without(Corpus(tmp_path, valid)).utterances
    assert kept == [u for u in train if not seconds(u) & taken]
