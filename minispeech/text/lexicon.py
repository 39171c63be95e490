"""The user's own pronunciations: words, each with a respelling or with phonemes."""

import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping

from ..errors import InputError
from .symbols import PLAIN, lower, tidy

# IPA's own letters and marks. Schwa is left out, since it is also a letter of Azerbaijani.
IPA_LETTER = re.compile(r"[ɐ-ɘɚ-ʯˈˌː]")
ARPABET = re.compile(r"(?=.*[A-Z][012])([A-Z]{1,2}[012]?( |$))+")
# "don't" holds neither "don" nor "t", but "Don's" holds "Don".
AT_APOSTROPHE = re.compile(r"(?<=\w)'(?!s\b)\w|(?<=\w')\w")


def is_ipa(pronunciation: str) -> bool:
    return re.fullmatch(r"/.+/", pronunciation) is not None or IPA_LETTER.search(pronunciation) is not None


def parse_lexicon(lines: Iterable[str], source: object) -> dict[str, str]:
    """Lines of `word pronunciation`. After a tab, | or = in place of that space, the word may be a phrase."""
    entries: dict[str, str] = {}
    for number, line in enumerate(lines, 1):
        line = line.strip()
        if not line or line.startswith(("#", ";;;")):
            continue
        cells = re.split(r"[\t|=]", line, maxsplit=1)
        if len(cells) < 2:
            cells = line.split(maxsplit=1)
        cells = [tidy(cell) for cell in cells]
        if len(cells) < 2 or not all(cells):
            raise InputError(f"{source}:{number}: {line[:40]!r} is not a word and how to say it; write both")
        word, pronunciation = cells
        if entries.setdefault(word, pronunciation) != pronunciation:
            raise InputError(f"{source}:{number}: {word!r} already has another pronunciation; keep one of the two")
    return entries


def merge_lexicons(old: Mapping[str, str], new: Mapping[str, str]) -> dict[str, str]:
    """The entries of both. Where both have a word, in whatever case, the new one counts."""
    replaced = {lower(word) for word in new}
    return {word: said for word, said in old.items() if lower(word) not in replaced} | dict(new)


def _joined(text: str, index: int) -> bool:
    """Whether `index` lies inside a word. Chinese and Japanese have no spaces, so their words may end anywhere."""
    if not 0 < index < len(text):
        return False
    if AT_APOSTROPHE.match(text, index):
        return True
    pair = text[index - 1 : index + 1]
    return all(unicodedata.category(c)[0] in "LMN" and unicodedata.east_asian_width(c) != "W" for c in pair)


class Lexicon:
    """Finds whole words in any case. The longest entry wins, and then the one in the text's own case."""

    def __init__(self, entries: Mapping[str, str], dotless_i: bool = False) -> None:
        self.dotless_i = dotless_i
        self.exact = {tidy(word).translate(PLAIN): said for word, said in entries.items()}
        self.caseless = {lower(word, dotless_i): said for word, said in self.exact.items()}
        self.lengths = sorted({len(word) for word in self.exact}, reverse=True)

    def _entry_at(self, text: str, start: int) -> tuple[str, str] | None:
        for length in self.lengths:
            word = text[start : start + length]
            plain = word.translate(PLAIN)
            said = self.exact.get(plain) or self.caseless.get(lower(plain, self.dotless_i))
            if said and not _joined(text, start + len(word)):
                return word, said
        return None

    def split(self, text: str) -> Iterator[tuple[str, str | None]]:
        """The text in stretches: (a word, its pronunciation), or (what lies between such words, None)."""
        text = text.replace("’", "'")
        done = position = 0
        while self.lengths and position < len(text):
            entry = None if _joined(text, position) else self._entry_at(text, position)
            if entry is None:
                position += 1
                continue
            yield text[done:position], None
            yield entry
            done = position = position + len(entry[0])
        yield text[done:], None
