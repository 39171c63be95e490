"""Text files as people save them: any common encoding and line ending."""

import codecs
import re
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError, warn
from ...text import nfc

MAX_LINE_CHARACTERS = 100_000


class Entry(NamedTuple):
    line: int
    value: str


def _encodings(data: bytes) -> list[str]:
    if data.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return ["UTF-32"]
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return ["UTF-16"]
    if data.count(0) > len(data) // 10:
        return ["UTF-16-LE" if data[1::2].count(0) > data[::2].count(0) else "UTF-16-BE"]
    if data.decode(errors="ignore").isascii():
        return ["UTF-8", "Windows-1252"]
    return ["UTF-8"]  # a stray byte among good UTF-8 is damage, not Windows-1252


def decode(path: Path) -> tuple[list[str], str]:
    """Every line, blank ones too, so that numbers in messages match an editor's; and the encoding that was assumed."""
    data = path.read_bytes()
    for encoding in _encodings(data):
        try:
            text = data.decode(encoding)
            break
        except UnicodeDecodeError as error:
            bad_line = data[: error.start].count(b"\n") + 1
    else:
        raise InputError(f"{path}:{bad_line}: not UTF-8, UTF-16 or Windows-1252 text; save it as UTF-8")

    text = text.replace("\ufeff", "").replace("\0", "").rstrip("\x1a")  # byte-order marks, padding, DOS's end of file
    lines = re.split(r"\r*\n|\r", text)
    for number, line in enumerate(lines, 1):
        if len(line) > MAX_LINE_CHARACTERS and path.suffix.lower() != ".json":  # JSON is often one line
            raise InputError(f"{path}:{number}: over {MAX_LINE_CHARACTERS:,} characters in a line; split it")
    return lines, encoding


def encoding_notes(name: object, encoding: str) -> list[str]:
    if encoding == "UTF-8":
        return []
    return [f"{name}: not UTF-8, so read as {encoding}; if any letter comes out wrong, save it as UTF-8"]


def read_lines(path: Path) -> list[str]:
    """The lines of a file, with a warning if it is not UTF-8."""
    lines, encoding = decode(path)
    for note in encoding_notes(path, encoding):
        warn(note)
    return lines


def read_pairs(path: Path) -> dict[str, Entry]:
    """Kaldi's `key value` lines. A missing file has none."""
    pairs: dict[str, Entry] = {}
    for number, line in enumerate(read_lines(path) if path.is_file() else [], 1):
        if not line.strip():
            continue
        key, *rest = line.split(maxsplit=1)
        entry = Entry(number, "".join(rest).strip())
        first = pairs.setdefault(nfc(key), entry)
        if first.value != entry.value:
            raise InputError(f"{path}:{number}: {key} is also on line {first.line} with another value; keep one")
    return pairs
