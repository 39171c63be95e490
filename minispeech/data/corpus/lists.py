"""Corpora that a list describes: CSV, TSV, pipe-separated, JSON, one path a line, or Kaldi's files."""

import contextlib
import csv
import json
import math
import os
import re
from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from typing import Any

from ...errors import InputError, read_lines
from .files import find_audio, folders_around, name_in
from .utterances import ALL_SPLIT_WORDS, Corpus, Utterance, nfc, split_of, tidy

# Each column's accepted headers. Where a row has several, the last here wins.
HEADERS = {
    "path": "id utt_id file wav audio wav_file audio_file filename file_name wav_filename path filepath file_path "
    "wav_path audio_path audio_filepath",
    "text": "transcription transcript sentence text normalized_transcription normalized_text",
    "speaker": "spk spk_id client_id speaker_name speaker_id speaker",
    "label": "word keyword label",
    "start": "begin_time begin start_time start_s start offset",
    "end": "stop_time stop end_time end_s end",
    "duration": "duration",
    "split": "split",
}
COLUMN_OF = {header: column for column, headers in HEADERS.items() for header in headers.split()}

SPAN_IN_OTHER_UNITS = r"\b(start|begin|offset|onset|end|stop)[^,]*(ms|msec|millisecond|sample|frame)s?\b"
NOT_WORDS = r"(?i).*\.(txt|lab|textgrid|json|npy|pt|wav|flac|mp3|ogg)|\d+\.\d+|\d{5,}"  # a file, or a length
SWALLOWED_ROW = r"\n.*(\S[,;]\S|\.(wav|flac|mp3|ogg|opus)\b)"  # in a quoted cell
TOP_LINES = 50  # a header must be among these


@dataclass
class Row:
    """What a list says about one utterance: a cell for each column of HEADERS, and then what reading it has found."""

    where: str  # the file and line, for messages
    path: str = ""
    text: str = ""
    speaker: str = ""
    label: str = ""
    start: str = ""
    end: str = "-1"  # as Kaldi writes that there is none
    duration: str = "inf"
    split: str = ""
    name: str = ""  # of the utterance, if not the audio's
    audio: Path | None = None
    sources: tuple[Any, ...] = ()
    dump: str = ""  # VQ-CPC's mels, without their ending
    unused: Collection[str] = ()  # the headers of its other cells
    unclear: bool = False  # it has cells that only a header could explain


def _filled_lines(path: Path) -> list[tuple[str, str]]:
    """Where each line is, and its text."""
    lines = enumerate(read_lines(path), 1)
    return [(f"{path}:{number}", text.strip(" \ufeff")) for number, text in lines if text.strip(" \t,;|")]


# From rows to utterances


def _span(row: Row) -> tuple[float, float | None]:
    """(start, end) in seconds. An end of None is the recording's."""

    def seconds(cell: str) -> float:
        return float(cell.replace(",", "."))

    with contextlib.suppress(ValueError):
        start_s = seconds(row.start or "0")
        end_s = seconds(row.end)
        if end_s == -1:  # a duration without a start is only the file's length
            end_s = start_s + seconds(row.duration) if row.start else math.inf
        if 0 <= start_s < end_s:
            return start_s, None if end_s == math.inf else end_s
    raise InputError(f"{row.where}: its times are not a span; give them in seconds, the start before the end")


def _utterances(rows: list[Row], root: Path, corpus: Corpus, split: str = "") -> Iterator[Utterance]:
    """Each row whose audio was found, named by its path from `root` unless it has a name."""
    n_rows = Counter(row.audio for row in rows)
    seen: dict[object, object] = {}
    for row in rows:
        if not row.audio:
            corpus.skipped.append(f"{row.where}: no audio named {row.path!r}; check the name")
            continue
        start_s, end_s = _span(row)
        said = speaker, text, label = [*map(tidy, (row.speaker, row.text, row.label))]
        if seen.setdefault((row.audio, start_s, end_s), said) != said:
            raise InputError(f"{row.where}: {row.audio.name} is also listed above with other values; keep one")
        own_split = split_of(row.split, ALL_SPLIT_WORDS)
        if row.split and not own_split:
            raise InputError(
                f"{row.where}: unknown split {row.split!r}; write train, dev or test, or rename the column"
            )
        name = name_in(root, row.audio)
        if row.start and n_rows[row.audio] > 1:
            name += f"-{start_s:.2f}"
        yield Utterance(
            row.name or name,
            row.audio,
            speaker,
            text,
            label,
            split=own_split or split,
            start_s=start_s,
            end_s=end_s,
            sources=row.sources,
            listed=True,
        )


# Tables


def _separator(text: str) -> str:
    """A line's first | or tab, or else its first semicolon or comma. A path alone may hold those two."""
    mark = re.search(r"[|\t]|[;,](?!.*[|\t])(?!.*\.(wav|flac|mp3|ogg)$)", text)
    return mark[0] if mark else "|"


def _plain(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip(' "').lower())


def _row(where: str, record: dict[str, Any]) -> Row:
    """A record's cells under our names for the columns."""
    cells = {_plain(header): str(value) for header, value in record.items() if value not in ("", None)}
    known: dict[str, Any] = {column: cells[header] for header, column in COLUMN_OF.items() if header in cells}
    return Row(where, **known, unused=cells.keys() - COLUMN_OF)


def _json_rows(path: Path, lines: list[tuple[str, str]]) -> Iterator[Row]:
    """One record a line, or else one list of records."""
    if not re.fullmatch(r"{.*}\s*", lines[0][1]):
        lines = [(str(path), "\n".join(read_lines(path)))]
    for where, text in lines:
        try:
            # pandas writes NaN for no value, and 3.0 for speaker 3.
            value = json.loads(text, parse_constant=lambda _: None, parse_float=lambda text: text.removesuffix(".0"))
        except ValueError as error:
            raise InputError(f"{where}: not valid JSON ({error}); write one object a line") from None
        for record in value if isinstance(value, list) else [value]:
            match record:
                case [str(name), start, duration, str(out_path)]:  # VQ-CPC's
                    dump = Path(out_path)
                    yield Row(
                        where,
                        name,
                        speaker=dump.parent.name,
                        start=f"{start}",
                        duration=f"{duration}",
                        name=dump.name,
                        dump=out_path,
                    )
                case {"text": list() | dict()}:
                    raise InputError(f"{where}: its text holds several values; give one string")
                case dict():
                    yield _row(where, record)
                case _:
                    yield Row(where)


def _literal(cell: str, line: str) -> str:
    """With | or tabs, quotes belong to the transcript, unless a spreadsheet has plainly added them."""
    quoted = re.fullmatch(r' *"(([^"]|"")*)" *', cell)
    if quoted and (line.startswith('"') or '""' in cell):
        return quoted[1].replace('""', '"')
    return cell


def _cells(lines: list[tuple[str, str]], separator: str) -> Iterator[tuple[str, list[str]]]:
    """Where each row starts, and its cells less the empty ones at its end."""
    remaining = iter(lines)
    further = (f"\n{text}" for _, text in remaining)  # taken only while a quote is open
    for where, text in remaining:
        if separator in "|\t":
            if text.endswith((",,", ";;")):
                raise InputError(f"{where}: a spreadsheet has added commas; mend the list in a text editor")
            cells = [_literal(cell, text) for cell in text.split(separator)]
        else:
            reader = csv.reader(chain([text], further), delimiter=separator, skipinitialspace=True, strict=True)
            try:
                cells = next(reader)
                if re.search(SWALLOWED_ROW, " ".join(cells)):
                    raise csv.Error
            except csv.Error:
                raise InputError(f"{where}: a quote is not closed at a cell's end; mend it, or separate by |") from None
        cells = [cell.strip() for cell in cells]
        while cells[1:] and not cells[-1]:
            cells.pop()
        yield where, cells


def _rows_under_header(lines: list[tuple[str, str]], separator: str) -> Iterator[Row]:
    (where, header), *body = _cells(lines, separator)
    names = [*map(_plain, header)]
    for name in COLUMN_OF:
        if names.count(name) > 1:
            raise InputError(f"{where}: two columns are called {name}; rename or remove one")
    for where, cells in body:
        if len(cells) > len(header):
            raise InputError(f"{where}: more cells than the header has names; quote text that holds a separator")
        if cells != header:  # lists that were joined repeat it
            yield _row(where, dict(zip(header, cells, strict=False)))


def _rows_without_header(lines: list[tuple[str, str]]) -> Iterator[Row]:
    """LJSpeech's `id|text` or `id|text|normalised text`, or paths alone. A row with other cells is "unclear"."""
    votes = [_separator(text) for _, text in lines]
    separator = max("|\t;,", key=votes.count)
    rows = list(_cells(lines, separator))

    wide = [cells for _, cells in rows if len(cells) > 2]
    n_alike = sum(_share_a_word(text, normalised) for _, text, normalised, *_ in wide)
    needed = len(rows) if separator in ",;" else len(wide) / 2  # a comma may be the transcript's own
    for where, (name, *texts) in rows:
        unclear = len(texts) > (2 if n_alike >= needed else 1)
        yield Row(where, name, texts.pop() if texts else "", unclear=unclear)


def _share_a_word(text: str, normalised: str) -> bool:
    words, others = (set(re.findall(r"\w+", cell.lower())) for cell in (text, normalised))
    return not words or bool(words & others)


def _rows(path: Path, corpus: Corpus) -> Iterator[Row]:
    lines = _filled_lines(path)
    if lines and ("json" in path.suffix.lower() or lines[0][1].startswith('{"')):
        return _json_rows(path, lines)
    for index, (where, line) in enumerate(lines[:TOP_LINES]):
        separator = _separator(line)
        headers = map(_plain, line.split(separator))
        if "path" in map(COLUMN_OF.get, headers):
            if index:
                corpus.notes.append(f"{where}: all above this header is taken for a title, and not used")
            return _rows_under_header(lines[index:], separator)
    return _rows_without_header(lines)


def _mel_dump(row: Row, table: Path) -> Path | None:
    """VQ-CPC's mels, for when the audio is gone. Their path starts at the folder of the datasets, or further up."""
    dumps = (folder / f"{row.dump}.mel.npy" for folder in table.absolute().parents if row.dump)
    return next(filter(os.path.isfile, dumps), None)


def _check_columns(rows: list[Row], path: Path, corpus: Corpus) -> None:
    """Refuse what would be misread, and name what is not used."""
    for row in rows:
        if row.unclear:
            raise InputError(f"{row.where}: no header says what its cells are; add one such as path|speaker|text")
    if unused := ", ".join(sorted({header for row in rows for header in row.unused})):
        match = re.search(SPAN_IN_OTHER_UNITS, unused)
        if match and not rows[0].start:
            raise InputError(f"{path}: column {match[0]} is not in seconds; give spans as start and end, in seconds")
        corpus.notes.append(f"{path}: columns that are not used: {unused}")
    odd = [row for row in rows if re.fullmatch(NOT_WORDS, row.text)]
    if len(odd) > len(rows) / 2:
        corpus.notes.append(f"{path}: its texts are file names or lengths, and are not used; list the words themselves")
        for row in odd:
            row.text = ""


def read_table(path: Path, origins: list[Path], corpus: Corpus, split: str = "") -> list[Utterance]:
    """What a table lists, or nothing if it names no audio that exists. `split` is for rows that give none."""
    rows = [*_rows(path, corpus)]
    for row, found in zip(rows, find_audio((row.path for row in rows), path, origins, corpus), strict=True):
        row.audio = found or _mel_dump(row, path)
    folders = {os.path.abspath(row.audio.parent) for row in rows if row.audio}
    if not folders:
        return []
    _check_columns(rows, path, corpus)
    corpus.layouts.add(path.name)

    common = Path(os.path.commonpath([*folders]))
    if not common.is_relative_to(os.path.abspath(path.parent)):  # as when test/list.csv names files of ../wavs
        split = split or split_of(os.path.relpath(path.parent, corpus.root))
    root = corpus.root if common.is_relative_to(os.path.abspath(corpus.root)) else common
    return [*_utterances(rows, root, corpus, split)]


# Kaldi


def read_pairs(path: Path) -> dict[str, str]:
    """Kaldi's `key value` lines. A missing file has none."""
    pairs: dict[str, str] = {}
    for where, line in _filled_lines(path) if path.is_file() else []:
        key, *rest = line.strip().split(maxsplit=1)
        value = "".join(rest)
        if pairs.setdefault(nfc(key), value) != value:
            raise InputError(f"{where}: {key} is also on an earlier line with another value; keep one")
    return pairs


def _recordings(scp: Path, corpus: Corpus) -> dict[str, Path | None]:
    names = read_pairs(scp)
    paths = find_audio(names.values(), scp, folders_around(scp), corpus)
    return dict(zip(names, paths, strict=True))


def read_kaldi(scp: Path, corpus: Corpus) -> Iterator[Utterance]:
    """`wav.scp` or `mix.scp`, with the `text`, `utt2spk`, `segments` and `spkN.scp` beside it."""
    folder = scp.parent
    recordings = _recordings(scp, corpus)
    source_lists = [_recordings(path, corpus) for path in sorted(folder.glob("spk[0-9].scp"))]
    texts, speakers, segments = (read_pairs(folder / name) for name in ("text", "utt2spk", "segments"))

    rows = []
    for key in segments or recordings:
        file_name = re.sub(r"[/\\:]|^\.+", "_", key)  # commands name their outputs after it
        name = name_in(corpus.root, folder / f"{file_name}.wav")
        row = Row(f"{scp} ({key})", key, texts.get(key, ""), speakers.get(key, ""), name=name)
        recording = key
        if segments:
            try:
                recording, row.start, row.end = nfc(segments[key]).split()
            except ValueError:
                raise InputError(f"{folder}/segments: after {key}, give only a recording, a start and an end") from None
        row.sources = tuple(paths.get(recording) for paths in source_lists)
        row.audio = recordings.get(recording) if all(row.sources) else None
        rows.append(row)
    corpus.layouts.add("Kaldi")
    return _utterances(rows, corpus.root, corpus)
