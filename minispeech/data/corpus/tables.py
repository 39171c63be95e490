"""The rows of a CSV, TSV, pipe-separated, JSON or one-path-a-line list, and what in it goes unused."""

import csv
import functools
import json
import math
import re
from collections.abc import Callable, Iterable
from difflib import SequenceMatcher
from pathlib import Path
from typing import Any, NamedTuple

from ...audio import is_audio
from ...errors import InputError
from .lists import decode, encoding_notes
from .utterances import some

# Each column's accepted headers. Where a table has several, the earliest here wins.
COLUMNS = {
    "path": "audio_filepath audio_path wav_path file_path filepath path wav_filename file_name filename audio_file "
    "wav_file audio wav file utt_id id",
    "text": "normalized_text normalized_transcription text sentence transcript transcription",
    "speaker": "speaker speaker_id speaker_name client_id spk_id spk",
    "label": "label keyword word",
    "start": "offset start start_s start_time begin begin_time",
    "end": "end end_s end_time stop stop_time",
    "duration": "duration",
    "split": "split",
}
SPAN_IN_OTHER_UNITS = re.compile(r"(start|begin|offset|onset|end|stop).*(ms|msec|millisecond|sample|frame)s?\W*")
SEPARATORS = "|\t;,"
TOP_LINES = 50  # the header or the first file must be among these
COMPARED_ROWS = 200

NamesAudio = Callable[[str], bool]  # whether a cell names a recording that exists
Line = tuple[int, list[str]]  # a line number, and the cells that start on it


class Row(NamedTuple):
    line: int
    cells: dict[str, str]  # by the names in COLUMNS; none is empty


class Table(NamedTuple):
    rows: list[Row]
    notes: list[str]
    is_empty: bool = False  # it has no lines, or only a header


def read_table(path: Path, names_audio: NamesAudio) -> Table:
    """The table in a file. It has no rows if it does not list audio."""
    lines, encoding = decode(path)
    top = [index for index, line in enumerate(lines) if line.strip(" \t,;|[]")][:TOP_LINES]
    if not top:
        return Table([], [], is_empty=True)
    if path.suffix.lower() in (".json", ".jsonl", ".ndjson") or lines[top[0]].lstrip().startswith('{"'):
        table = _json_table(path, lines)
    else:
        first, table = _text_table(path, lines, top, names_audio)
        if first > top[0]:
            table.notes.append(f"{path}: all above line {first + 1} is taken for a title, and not used")
    return table._replace(notes=encoding_notes(path, encoding) + table.notes)


def read_span(where: str, start: str, end: str = "", duration: str = "") -> tuple[float, float | None]:
    """Seconds from the text of a list's cells. An end of None is the recording's end."""
    problem = f"{where}: times {start!r} and {end or duration!r} are not a span; give seconds, start before end"
    try:
        start_s, end_s, duration_s = (
            None if cell in ("", "None") else float(cell.replace(",", ".")) for cell in (start, end, duration)
        )
    except ValueError:
        raise InputError(problem) from None
    if start_s is not None and end_s is None and duration_s is not None:
        end_s = start_s + duration_s
    if end_s == -1:  # as Kaldi writes it
        end_s = None
    start_s = start_s or 0.0
    if not 0 <= start_s < math.inf or (end_s is not None and not start_s < end_s < math.inf):
        raise InputError(problem)
    return start_s, end_s


# Named columns


def _plain(header: str) -> str:
    return re.sub(r"[\s-]+", "_", header.strip().lower())


@functools.lru_cache(maxsize=64)
def _headers_by_column(headers: tuple[str, ...]) -> dict[str, list[str]]:
    """For each column that a table has, its headers, the best first."""
    found = {
        column: [header for name in names.split() for header in headers if _plain(header) == name]
        for column, names in COLUMNS.items()
    }
    return {column: own for column, own in found.items() if own}


def _is_blank(value: object) -> bool:
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))  # NaN, as pandas writes it


def _named_rows(path: Path, records: Iterable[tuple[int, dict[str, Any]]]) -> Table:
    """Rows from (line number, {header: value})."""
    rows = []
    filled: dict[str, None] = {}  # the headers that have a value, in order
    used = set()
    for number, record in records:
        values = {header: value for header, value in record.items() if not _is_blank(value)}
        filled |= dict.fromkeys(values)
        cells = {}
        for column, headers in _headers_by_column(tuple(values)).items():
            value = values[headers[0]]
            if isinstance(value, list | dict) and column != "path" and "path" in cells:
                raise InputError(f"{path}:{number}: {headers[0]} holds several values; give one text or number")
            cells[column] = str(value).strip()
            if column != "duration" or ("start" in cells and "end" not in cells):
                used.add(headers[0])
        rows.append(Row(number, cells))
    if not any("path" in row.cells for row in rows):
        return Table([], [], is_empty=not rows)

    unused = [header for header in filled if header not in used]
    has_spans = any("start" in row.cells for row in rows)
    for header in unused:
        if SPAN_IN_OTHER_UNITS.fullmatch(_plain(header)) and not has_spans:
            raise InputError(f"{path}: column {header} is not in seconds; give spans as start and end, in seconds")
    return Table(rows, [f"{path}: columns that are not used: {some(unused, 30)}"] if unused else [])


def _json_table(path: Path, lines: list[str]) -> Table:
    try:
        whole = json.loads("\n".join(lines))
        items = list(enumerate(whole if isinstance(whole, list) else [whole], 1))
    except (ValueError, RecursionError):
        items = [(number, _json_line(f"{path}:{number}", line)) for number, line in enumerate(lines, 1) if line.strip()]

    if items and all(isinstance(item, list) and len(item) == 4 for _, item in items):
        return Table([Row(number, _vq_cpc_cells(item)) for number, item in items], [])
    # Anything but an object is a row that names no audio, and is reported as one.
    return _named_rows(path, ((number, item if isinstance(item, dict) else {}) for number, item in items))


def _json_line(where: str, line: str) -> Any:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        raise InputError(f"{where}: not valid JSON; write one object a line") from None


def _vq_cpc_cells(item: list[Any]) -> dict[str, str]:
    in_path, start, duration, out_path = map(str, item)
    speaker = Path(out_path.replace("\\", "/")).parent.name
    return dict(path=in_path, start=start, duration=duration, dump=out_path, speaker=speaker)


# Cells between separators


def _text_table(path: Path, lines: list[str], top: list[int], names_audio: NamesAudio) -> tuple[int, Table]:
    """The index of the line on which the table starts, and the table. It starts with a header, or with a file."""
    for index in top:
        line = lines[index]
        separators = [separator for separator in SEPARATORS if separator in line]
        for separator in separators:
            header = [cell.strip(' "\t') for cell in line.split(separator)]
            if _is_header(header):
                body = _trimmed(_split(path, lines, index + 1, separator, names_audio))
                return index, _table_under_header(path, body, header, index + 1)

        # Lines above the first file that look like its line are files gone missing, and must be reported.
        if names_audio(line.strip().strip('"')):
            first = next(i for i in top if i == index or is_audio(Path(lines[i].strip())))
            numbered = enumerate(lines[first:], first + 1)
            return first, Table([Row(n, {"path": text.strip(' \t"')}) for n, text in numbered if text.strip()], [])
        for separator in separators:
            if names_audio(line.strip().split(separator)[0].strip(' "')):
                alike = [i for i in top if separator in "|\t" and separator in lines[i].strip().strip("|")]
                first = min([index, *alike])
                return first, _headerless_table(path, _split(path, lines, first, separator, names_audio), separator)
    return 0, Table([], [])


def _is_header(cells: list[str]) -> bool:
    columns = _headers_by_column(tuple(cells))
    return "path" in columns and (len(columns) > 1 or _plain(columns["path"][0]) != "id")


def _split(path: Path, lines: list[str], skip: int, separator: str, names_audio: NamesAudio) -> list[Line]:
    """The rows after the first `skip` lines."""
    if separator in ",;":
        return _csv_rows(path, [""] * skip + lines[skip:], separator, names_audio)
    return [(number, _literal_cells(line, separator)) for number, line in enumerate(lines[skip:], skip + 1)]


def _trimmed(rows: list[Line]) -> list[Line]:
    """Each row with content, less its empty cells at the end."""
    for _, cells in rows:
        while cells and not cells[-1]:
            cells.pop()
    return [(number, cells) for number, cells in rows if cells]


def _csv_rows(path: Path, lines: list[str], separator: str, names_audio: NamesAudio) -> list[Line]:
    reader = csv.reader((line + "\n" for line in lines), delimiter=separator, skipinitialspace=True)
    rows = []
    number = 1
    try:
        for cells in reader:
            # A cell may span lines. But if it takes in the name of a recording, it has swallowed the rows below.
            for cell in (cell for cell in cells if "\n" in cell):
                is_odd = "".join(lines[number - 1 : reader.line_num]).count('"') % 2
                if is_odd or any(names_audio(piece.strip()) for piece in re.split(f"[\n{separator}]", cell)[1:]):
                    raise csv.Error
            rows.append((number, [cell.strip() for cell in cells]))
            number = reader.line_num + 1
    except csv.Error:
        raise InputError(f"{path}:{number}: a quote is never closed; close it, or separate cells by |") from None
    return rows


def _literal_cells(line: str, separator: str) -> list[str]:
    """With | or tabs, quotes belong to the transcript, unless a spreadsheet has plainly added them."""
    cells = [cell.strip() for cell in line.split(separator)]
    all_quoted = cells[0].startswith('"')
    for index, cell in enumerate(cells):
        if (all_quoted or '""' in cell) and re.fullmatch(r'"(?:[^"]|"")*"', cell):
            cells[index] = cell[1:-1].replace('""', '"').strip()
    return cells


def _table_under_header(path: Path, body: list[Line], header: list[str], header_line: int) -> Table:
    known = [_plain(name) for names in _headers_by_column(tuple(header)).values() for name in names]
    for name in known:
        if known.count(name) > 1:
            raise InputError(f"{path}:{header_line}: two columns are called {name}; rename or remove one")
    width = max(index for index, name in enumerate(header) if name) + 1
    for number, cells in body:
        if len(cells) > width:
            raise InputError(f"{path}:{number}: more cells than the header has names; quote text with a separator")

    names = [name or f"column {index}" for index, name in enumerate(header, 1)]
    records = ((number, dict(zip(names, cells, strict=False))) for number, cells in body if cells != header)
    return _named_rows(path, records)


def _alike(text: str, normalised: str) -> bool:
    text, normalised = text.lower(), normalised.lower()
    share_a_word = bool(set(text.split()) & set(normalised.split()))
    return not text or share_a_word or SequenceMatcher(None, text, normalised).ratio() > 0.5


def _headerless_table(path: Path, rows: list[Line], separator: str) -> Table:
    """LJSpeech's `id|text` or `id|text|normalised text`."""
    remedy = f"add a header row such as path{separator}speaker{separator}text, and quote or remove stray separators"
    has_pairs = any(len(cells) == 2 and all(cells) for _, cells in rows)
    body = _trimmed(rows)
    triples = [(number, cells) for number, cells in body if len(cells) == 3]
    fewer, more = sorted(len({cells[column] for _, cells in triples}) for column in (1, 2))
    if triples and 2 * fewer <= more:
        raise InputError(f"{path}:{triples[0][0]}: one column repeats like a speaker's name; {remedy}")

    compared = triples[:COMPARED_ROWS]
    unlike = [(number, cells) for number, cells in compared if not _alike(cells[1], cells[2])]
    tolerated = 0 if separator in ",;" else len(compared) // 2  # a comma may be the transcript's own
    unclear = [(number, cells) for number, cells in body if len(cells) > 3]
    if len(unlike) > tolerated:
        unclear += unlike
    if separator in ",;" and has_pairs:  # among rows of two cells, "a.wav,I know, I do" is one text cut in two
        unclear += triples
    if unclear:
        number, cells = unclear[0]
        raise InputError(f"{path}:{number}: {len(cells)} cells, and no header says what they are; {remedy}")

    return Table([Row(n, {"path": cells[0], "text": cells[-1] if len(cells) > 1 else ""}) for n, cells in body], [])
