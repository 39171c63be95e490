"""The user's own pronunciations: words, each with a respelling or with phonemes."""

import re
import unicodedata
from collections.abc import Iterator, Mapping
from pathlib import Path

from ..errors import InputError, read_lines
from .prose import tidy

PLAIN = str.maketrans("‘’“”„«»–—", '\'\'"""""--')  # typographic marks
# Slashes, or IPA's own letters and marks. Schwa is left out, since it is also a letter of Azerbaijani.
IPA = re.compile(r"^/.+/$|[ɐ-ɘɚ-ʯˈˌː]")
# "don't" holds neither "don" nor "t", but "Don's" holds "Don".
AT_APOSTROPHE = re.compile(r"(?<=\w)'(?!s\b)\w|(?<=\w')\w")

COMMENT = re.compile(r"(?:^|\s)(?:#(?!\d)|//|;|-- ).*|^#.*")  # but #1 is a pause among Mandarin phonemes
ENTRY = re.compile(
    r"""(?: ["“]([^"”]+)["”] \s*[\s|=,;:] | '([^']+)' \s*[\s|=,;:]  # a word or a phrase in quotes,
        | ([^\t|=→]+?) (?:[\t|→]|=>?|->)                             # or before a separator,
        | (\S+?) [,;:]? \s (?:[-–—:]\s)? )                           # or the first word
        \s* (["“'])? (/[^/]+/ | \[[^]]+] | (?:(?!\s\s|\#[a-z])[^\t|=,;"“”/()\[\]])+?) (?(5)["”']?)""",
    re.VERBOSE,
)
HEADER = re.compile(r"(?i)(word|term|grapheme)s?\W+(pronunciation|respelling|ipa|phoneme|say)\w*\W*")


def lower(text: str, dotless_i: bool = False) -> str:
    """Lower case. Turkish pairs I with ı and İ with i; `str.lower` gives i for both, and a stray dot for İ."""
    if dotless_i:
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()


def read_lexicon(path: str | Path) -> dict[str, str]:
    """A file of `word pronunciation` lines. In quotes, or before a tab, | or =, the word may be a phrase."""
    entries: dict[str, str] = {}
    for number, line in enumerate(read_lines(Path(path)), 1):
        line = COMMENT.sub("", line).strip()
        if not line or HEADER.fullmatch(line):
            continue
        entry = ENTRY.fullmatch(line)
        if not entry:
            raise InputError(f"{path}:{number}: {line[:40]!r} is not a word and how to say it; write just those two")
        *forms, _, said = map(tidy, entry.groups(""))
        word = "".join(forms)
        if entries.setdefault(word, said) != said:
            raise InputError(f"{path}:{number}: {word!r} already has another pronunciation; keep one of the two")
    return entries


def _inside_word(text: str, index: int) -> bool:
    """Chinese and Japanese have no spaces, so their words may end anywhere."""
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
        self.lengths = sorted(set(map(len, self.exact)) - {0}, reverse=True)

    def split(self, text: str) -> Iterator[tuple[str, str | None]]:
        """The text in stretches: (a word, its pronunciation), or (what lies between such words, None)."""
        text = text.replace("’", "'")
        done = 0
        for start in range(len(text) if self.lengths else 0):
            if start < done or _inside_word(text, start):
                continue
            for length in self.lengths:
                word = text[start : start + length].translate(PLAIN)
                said = self.exact.get(word) or self.caseless.get(lower(word, self.dotless_i))
                if said and not _inside_word(text, start + len(word)):
                    yield text[done:start], None
                    yield word, said
                    done = start + len(word)
                    break
        yield text[done:], None
