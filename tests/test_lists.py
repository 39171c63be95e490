"""Lists as people save them give the same utterances as clean ones."""

import csv
import io
import json
import random
import unicodedata

import pytest

from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError

ROWS = [
    ("wavs/é one.v2.wav", "Zoë", "Déjà vu, he said; twice."),
    ("wavs/b.WAV", "007", 'A "quoted" word'),
    ("wavs/c.flac", "NA", "=1+1 None"),
]


@pytest.fixture
def read(tmp_path):
    (tmp_path / "wavs").mkdir()
    for path, _, _ in ROWS:
        (tmp_path / path).touch()

    def read(content, name="metadata.csv", encoding="utf-8"):
        (tmp_path / name).write_bytes(content.encode(encoding) if isinstance(content, str) else content)
        corpus = read_corpus(tmp_path)
        assert not corpus.skipped
        return [(u.path.relative_to(tmp_path).as_posix(), u.speaker, u.text) for u in corpus.utterances]

    return read


def table(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n").writerows(rows)
    return text.getvalue()


CLEAN = table([("path", "speaker", "text"), *ROWS])
FORMS = {
    "clean": CLEAN,
    "byte-order mark": CLEAN.encode("utf-8-sig"),
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "CR": CLEAN.replace("\n", "\r"),
    "blank lines": "\n" + CLEAN.replace("\n", "\n\n,,\n"),
    "spaces round separators": "path | speaker | text\n" + "".join(" | ".join(row) + " \n" for row in ROWS),
    "spaces after commas": CLEAN.replace(',"', ', "'),
    "semicolons": table([("path", "speaker", "text"), *ROWS], ";"),
    "tabs": table([("path", "speaker", "text"), *ROWS], "\t"),
    "trailing empty cells": CLEAN.replace("\n", ",,\n"),
    "header in another case": CLEAN.replace("path,speaker,text", "File Name,SPEAKER_ID,Transcript"),
    "title row": "My recordings, March,\n\n" + CLEAN,
    "an index column": table([("", "path", "speaker", "text"), *((n, *row) for n, row in enumerate(ROWS))]),
    "backslashes": CLEAN.replace("wavs/", ".\\wavs\\"),
    "another computer's paths": CLEAN.replace("wavs/", "C:\\Users\\me\\wavs\\"),
    "ids without endings": CLEAN.replace("wavs/", "").replace(".wav", "").replace(".WAV", "").replace(".flac", ""),
    "decomposed accents": unicodedata.normalize("NFD", CLEAN),
    "a repeated row": CLEAN + CLEAN.splitlines()[1],
}


@pytest.mark.parametrize("form", FORMS)
def test_form(read, form):
    assert read(FORMS[form]) == ROWS


def test_unbalanced_quotes_in_a_pipe_separated_transcript_stay(read):
    assert [text for _, _, text in read('b|"Stop, he said|"Stop, he said\nc|and then"|and then"\n')] == [
        '"Stop, he said',
        'and then"',
    ]


@pytest.mark.parametrize("separator", "|\t;,")
def test_no_header(read, separator):
    assert read(table([("b", "Yes, now"), ("c", "No")], separator)) == [
        ("wavs/b.WAV", "", "Yes, now"),
        ("wavs/c.flac", "", "No"),
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        ("path,text\nb,fine\nc,one, two\n", ":3: more cells"),
        ('path,text\nb,"open\nc,next\n', ":2: a quote is not closed"),
        ("b|ann|Hello\nc|ann|Goodbye\n", ":1: no header"),
        ("b|Hello|Remarks\nc|Bye|checked\n", ":1: no header"),
        ("b,Hello, world\nc,Bye\n", ":1: no header"),
        ("b|one\nc|two\nb|three\n", ":3: b.WAV is also listed above"),
        ("path,start,end\nb,3,1\n", ":2: its times"),
        ("b|Mały".encode("cp1250"), ": not UTF-8; save it as UTF-8"),
        (CLEAN.encode("utf-16"), ": not UTF-8"),
        ("b|one".encode("utf-16-le"), ": not UTF-8"),
        ("path,split\nb,holdout\n", ":2: unknown split 'holdout'"),
        ("gone|one\n", ": names no audio"),
        ("b|Well, no, yes\nc|Yes,,\n", ":2: a spreadsheet has added commas"),
        ('{"path": "b"}\n{"path": \n', ":2: not valid JSON"),
    ],
)
def test_what_is_ambiguous_names_file_line_and_cause(read, content, message):
    with pytest.raises(InputError, match="metadata.csv" + message):
        read(content)


def test_a_transcript_is_not_cut_at_its_comma_when_the_halves_share_a_word(read):
    with pytest.raises(InputError, match="metadata.csv:1: no header"):
        read("b,I know, I do\nc,Bye\n")
    assert [text for _, _, text in read("b,In 1908,In nineteen oh eight\nc,Bye,Bye\n")] == [
        "In nineteen oh eight",
        "Bye",
    ]


@pytest.mark.parametrize("seed", range(60))
def test_random_tables_come_back_as_written(read, seed):
    rng, separator = random.Random(seed), ",;\t|J"[seed % 5]
    letters = "abcé'\"#\\,;.?ßЖ中ع🙂" + "|" * (separator in ",;J")

    def words():
        text = " ".join("x" + "".join(rng.choices(letters, k=rng.randrange(6))) for _ in range(rng.randint(1, 4)))
        return text.rstrip(",;")  # several at the end are a spreadsheet's, and refused

    rows, order = [(path, words(), words()) for path, _, _ in ROWS], rng.sample(range(3), 3)
    cells = [[row[i] for i in order] for row in [("path", "speaker", "text"), *rows]]
    if separator == "J":
        text = "".join(
            json.dumps(dict(zip(cells[0], row, strict=True)), ensure_ascii=seed % 2) + "\n" for row in cells[1:]
        )
    else:
        text = table(cells, separator) if separator in ",;" else "".join(separator.join(row) + "\n" for row in cells)
    text = unicodedata.normalize(rng.choice(["NFC", "NFD"]), text).replace("\n", rng.choice(["\n", "\r\n", "\n\n"]))
    assert read(text, "manifest.jsonl" if separator == "J" else "list.csv", rng.choice(["utf-8", "utf-8-sig"])) == rows


@pytest.mark.parametrize("seed", range(40))
def test_damaged_lists_never_crash(read, tmp_path, seed):
    rng = random.Random(seed)
    for name, clean in (("metadata.csv", CLEAN), ("wav.scp", "k1 wavs/b.WAV\nk2 wavs/c.flac\n")):
        data = bytearray(clean.encode())
        for _ in range(4):
            data[rng.randrange(len(data))] = rng.choice(b'\0\n",|; /\\.\xff')
        (tmp_path / name).write_bytes(data)
        try:
            assert all(u.path.is_file() for u in read_corpus(tmp_path).utterances)
        except InputError as error:
            assert str(tmp_path) in str(error)


@pytest.mark.parametrize(
    "content, message",
    [
        ('path,text\nb,"one\nc,"two\n', ":2: a quote is not closed"),
        ('path,text\nb,"one\nc,two"\n', ":2: a quote is not closed"),
        ("path,text,Text\nb,one,two\n", ":1: two columns are called text"),
        ("path,start_ms,end_ms\nb,0,500\n", ": column end_ms is not in seconds"),
        ("path,start,end\nb,inf,\n", ":2: its times"),
        ('{"path": "b", "text": ["one", "two"]}', ":1: its text holds several values"),
    ],
)
def test_what_would_be_misread_is_refused(read, content, message):
    with pytest.raises(InputError, match="metadata.csv" + message):
        read(content)


def test_a_quoted_cell_may_span_lines_and_nan_is_no_value(read):
    assert read('text,path\n"one\ntwo",b\n') == [("wavs/b.WAV", "", "one two")]
    assert read('{"path": "b", "speaker": NaN}') == [("wavs/b.WAV", "", "")]
    assert read('{"path": "b", "speaker": 30.0}') == [("wavs/b.WAV", "30", "")]


@pytest.mark.parametrize(
    "content, note",
    [
        ("id,path,words,duration,empty\n1,b,Hi,2,\n", "columns that are not used: words"),
        ("Take two\npath,text\nb,Ho\n", "taken for a title, and not used"),
    ],
)
def test_what_a_list_says_in_vain_is_named(read, tmp_path, content, note):
    read(content)
    assert read_corpus(tmp_path).notes[0].endswith(note)


@pytest.mark.parametrize("cell", ["txt/b.txt", "b.TextGrid", "2.56", "48000"])
def test_a_file_name_or_a_length_is_not_a_transcript(read, tmp_path, cell):
    assert read(f"b,{cell}") == [("wavs/b.WAV", "", "")]
    assert "metadata.csv: its texts are file names or lengths" in read_corpus(tmp_path).notes[0]


@pytest.mark.parametrize("header", ["start_time,end_time", "start,stop", "Begin,End"])
def test_spans_under_other_names(read, tmp_path, header):
    read(f"path,{header}\nb,0.5,1.5\n")
    assert [(u.start_s, u.end_s) for u in read_corpus(tmp_path).utterances] == [(0.5, 1.5)]
