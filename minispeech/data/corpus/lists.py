"""Text files as people save them: any common encoding, line ending, separator and header."""

import codecs
import csv
import json
import re
from collections.abc import Callable
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any

from ...audio import ENDINGS
from ...errors import InputError
from ...text import nfc

MAX_LINE_CHARACTERS = 100_000
Row = tuple[int, dict[str, str]]  # the line number, and cells by the names in COLUMNS

# Each column's accepted headers. Where a table has several, the earliest here wins.
COLUMNS = {
    "path": "audio_filepath audio_path wav_path file_path filepath path wav_filename file_name filename audio_file "
    "wav_file audio wav file utt_id id",
    "text": "normalized_text normalized_transcription text sentence transcript transcription",
    "speaker": "speaker speaker_id speaker_name client_id spk_id spk",
    "label": "label keyword word",
    "start": "offset start start_s",
    "end": "end end_s",
    "duration": "duration",
    "split": "split",
}


def read_lines(path: Path) -> list[str]:
    """Every line, blank ones too, so that numbers in messages match an editor's."""
    data = path.read_bytes()
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        encodings = ["utf-32"]
    elif data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encodings = ["utf-16"]
    elif data.count(0) > len(data) // 10:
        encodings = ["utf-16-le" if data[1::2].count(0) > data[::2].count(0) else "utf-16-be"]
    else:  # a stray byte among good UTF-8 is damage, not Windows-1252
        encodings = ["utf-8", "cp1252"] if data.decode(errors="ignore").isascii() else ["utf-8"]
    for encoding in encodings:
        try:
            lines = re.split(r"\r*\n|\r", data.decode(encoding).replace("\ufeff", "").replace("\0", "").rstrip("\x1a"))
            break
        except UnicodeDecodeError as error:
            bad_line = data[: error.start].count(b"\n") + 1
    else:
        raise InputError(f"{path}:{bad_line}: not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS and path.suffix.lower() != ".json":  # JSON is often one line
            raise InputError(f"{path}:{number}: over {MAX_LINE_CHARACTERS:,} characters in a line; split it")
    return lines


def read_pairs(path: Path) -> dict[str, tuple[int, str]]:
    """Kaldi's `key value` lines, as {key: (line number, value)}. A missing file has none."""
    pairs: dict[str, tuple[int, str]] = {}
    for number, line in enumerate(read_lines(path) if path.is_file() else [], 1):
        if parts := line.split(maxsplit=1):
            key, value = nfc(parts[0]), "".join(parts[1:]).strip()
            if pairs.setdefault(key, (number, value))[1] != value:
                raise InputError(f"{path}:{number}: {key} is also on line {pairs[key][0]} with another value; keep one")
    return pairs


def _named(cells: dict[Any, Any]) -> dict[str, str]:
    found = {re.sub(r"[\s-]+", "_", str(name).strip().lower()): value for name, value in cells.items()}
    columns = {
        column: [found[n] for n in names.split() if found.get(n) not in (None, "")] for column, names in COLUMNS.items()
    }
    return {column: str(values[0]).strip() for column, values in columns.items() if values}


def _split(path: Path, lines: list[str], skip: int, separator: str) -> list[tuple[int, list[str]]]:
    """(line number, cells) for each row with content, less its empty cells at the end."""
    rows, lines = [], [""] * skip + lines[skip:]
    if separator in ",;":
        reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
        number = 1
        try:
            for cells in reader:
                if "".join(lines[number - 1 : reader.line_num]).count('"') % 2 and "\n" in "".join(cells):
                    raise csv.Error
                rows.append((number, cells))
                number = reader.line_num + 1
        except csv.Error:
            raise InputError(f"{path}:{number}: a quote is never closed; close it, or separate cells by |") from None
    else:  # quotes belong to the transcript, unless a spreadsheet has plainly added them
        for number, line in enumerate(lines, 1):
            cells = [cell.strip() for cell in line.split(separator)]
            quoted = [re.fullmatch(r'"(?:[^"]|"")*"', c) and ('""' in c or cells[0][:1] == '"') for c in cells]
            rows.append((number, [c[1:-1].replace('""', '"') if q else c for c, q in zip(cells, quoted, strict=True)]))
    for _, cells in rows:
        cells[:] = [cell.strip() for cell in cells]
        while cells and not cells[-1]:
            cells.pop()
    return [(number, cells) for number, cells in rows if cells]


def _json_rows(path: Path, lines: list[str]) -> list[Row]:
    try:
        whole = json.loads("\n".join(lines))
        items = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    except (ValueError, RecursionError):
        items = []
        for number, line in enumerate(lines, 1):
            try:
                items += [(number, json.loads(line))] if line.strip() else []
            except (ValueError, RecursionError):
                raise InputError(f"{path}:{number}: not valid JSON; write one object a line") from None
    rows = []
    for number, item in items:
        if isinstance(item, list) and len(item) == 4:  # VQ-CPC's [in_path, start, duration, out_path]
            cells = dict(zip(("path", "start", "duration", "dump"), map(str, item), strict=True))
            rows.append((number, cells | {"speaker": Path(cells["dump"].replace("\\", "/")).parent.name}))
        elif isinstance(item, dict):
            rows.append((number, _named(item)))
    return rows if any("path" in cells for _, cells in rows) else []


def _alike(text: str, normalised: str) -> bool:
    first, second = text.lower(), normalised.lower()
    share_a_word = bool(set(first.split()) & set(second.split()))
    return not first or share_a_word or SequenceMatcher(None, first, second).ratio() > 0.5


def _headerless_rows(path: Path, rows: list[tuple[int, list[str]]], separator: str) -> list[Row]:
    """LJSpeech's `id|text` or `id|text|normalised text`."""
    remedy = f"add a header row such as path{separator}speaker{separator}text, and quote or remove stray separators"
    triples = [(number, cells) for number, cells in rows if len(cells) == 3]
    fewer, more = sorted(len({cells[k] for _, cells in triples}) for k in (1, 2))
    if triples and 2 * fewer <= more:
        raise InputError(f"{path}:{triples[0][0]}: one column repeats like a speaker's name; {remedy}")
    unlike = [(number, cells) for number, cells in triples[:200] if not _alike(*cells[1:])]
    tolerated = 0 if separator in ",;" else len(triples[:200]) // 2  # a comma may be the transcript's own
    for number, cells in [row for row in rows if len(row[1]) > 3] + (unlike if len(unlike) > tolerated else []):
        raise InputError(f"{path}:{number}: {len(cells)} cells, and no header says what they are; {remedy}")
    return [(number, {"path": cells[0], "text": cells[-1] if len(cells) > 1 else ""}) for number, cells in rows]


def _rows_under_header(path: Path, rows: list[tuple[int, list[str]]], header: list[str]) -> list[Row]:
    width = max(index for index, name in enumerate(header) if name) + 1
    for number, cells in rows:
        if len(cells) > width:
            raise InputError(
                f"{path}:{number}: more cells than the header has names; quote text that holds the separator"
            )
    return [(number, _named(dict(zip(header, cells, strict=False)))) for number, cells in rows if cells != header]


def read_table(path: Path, is_audio: Callable[[str], bool]) -> list[Row]:
    """The rows of a CSV, TSV, pipe-separated, JSON or one-path-a-line list; none if it does not list audio."""
    lines = read_lines(path)
    top = [(index, line.strip()) for index, line in enumerate(lines) if line.strip(" \t,;|")][:50]
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or (top and top[0][1].startswith('{"')):
        return _json_rows(path, lines)
    for start, line in top:  # whatever comes before the header or the first file is a title
        for separator in (separator for separator in "|\t;," if separator in lines[start]):
            header = [cell.strip(' "\t') for cell in lines[start].split(separator)]
            known = _named({name: name for name in header})
            if "path" in known and (len(known) > 1 or known["path"].lower() != "id"):
                return _rows_under_header(path, _split(path, lines, start + 1, separator), header)
        if is_audio(line.strip('"')):
            first = min(n for n, text in top if n == start or Path(text).suffix.lower() in ENDINGS)
            return [
                (n, {"path": text.strip(' \t"')}) for n, text in enumerate(lines[first:], first + 1) if text.strip()
            ]
        for separator in "|\t;,":
            if separator in lines[start] and is_audio(line.split(separator)[0].strip(' "')):
                # Rows above it that look like it are files gone missing, and must be reported.
                first = min(n for n, text in top if n == start or (separator in "|\t" and separator in text.strip("|")))
                return _headerless_rows(path, _split(path, lines, first, separator), separator)
    return []
