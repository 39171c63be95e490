"""Text as a list of symbols: characters or the user's own phonemes, and where to cut a list that is too long."""

import re
import unicodedata
from collections.abc import Iterable

from .prose import leads_on

SPECIAL = ("<pad>", "<s>", "</s>")
PLAIN = str.maketrans("‘’“”„«»–—", '\'\'"""""--', "\u00ad\u200b")  # typographic marks; soft hyphen, zero-width space
SENTENCE_MARK = re.compile(r"[.!?…。！？।؟]")
CLAUSE_MARK = re.compile(r"[,;:、，；：،-]")
ACCENT = re.compile("[\u0300-\u036f]")  # other scripts' combining marks are vowels, or change the consonant
# Latin letters that Unicode does not take apart into a base and an accent.
BASE_LETTERS = {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "ı": "i", "ħ": "h"}


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    """The text in Unicode's composed form, with single spaces."""
    return " ".join(nfc(text).split())


def lower(text: str, dotless_i: bool = False) -> str:
    """Lower case. Turkish pairs I with ı and İ with i; `str.lower` gives i for both, and a stray dot for İ."""
    if dotless_i:
        text = text.replace("I", "ı")
    return text.replace("İ", "i").lower()


def has_dotless_i(texts: Iterable[str]) -> bool:
    """Whether a corpus is written as Turkish is. There ı is over half as common as i; a few names do not count."""
    joined = "".join(texts)
    turkish = joined.count("ı") + joined.count("İ")
    ordinary = joined.count("i") + joined.count("I")
    return turkish > ordinary / 10


def split_symbols(text: str, phonemes: bool, dotless_i: bool = False) -> list[str]:
    """Space-separated phonemes as they are, or lower-case characters."""
    if phonemes:
        return tidy(text).split()
    return list(tidy(lower(nfc(text).translate(PLAIN), dotless_i)))


def ordered(symbols: set[str]) -> list[str]:
    return [*SPECIAL, *sorted(symbols - set(SPECIAL))]


def speakable(symbols: Iterable[str]) -> bool:
    """Whether there is more than punctuation, spaces and control characters."""
    return any(unicodedata.category(character)[0] not in "PZC" for symbol in symbols for character in symbol)


def plainer_character(character: str) -> str:
    """What to read for a character that a model has not learnt: a letter without its accent, or a space for a mark."""
    kind = unicodedata.category(character)[0]
    if character == "'" or kind == "C":  # these sit inside a word, which a space would cut in two
        return ""
    if kind in "PS":
        return " "
    letters = ACCENT.sub("", unicodedata.normalize("NFKD", character)).lower()
    return nfc("".join(BASE_LETTERS.get(letter, letter) for letter in letters))


def _best_cut(window: list[str], written: bool) -> int:
    """How many of these symbols to take. The last is only there to show what follows."""
    limit = len(window) - 1
    spaced = written and " " in window
    sentence_ends, clause_ends, word_ends = [], [], []
    word = ""  # the symbols since the last space
    for end, symbol in enumerate(window[:limit], 1):
        following = window[end]
        if symbol == " ":
            if not leads_on(word):
                word_ends.append(end)
            word = ""
            continue
        word += symbol
        inside_word = spaced and symbol.isascii() and len(following) == 1 and following != " "  # as in 3.14
        if inside_word or (spaced and leads_on(word)):
            continue
        if SENTENCE_MARK.fullmatch(symbol):
            sentence_ends.append(end)
        elif CLAUSE_MARK.fullmatch(symbol):
            clause_ends.append(end)
    return (sentence_ends or clause_ends or word_ends or [limit])[-1]


def pieces(symbols: list[str], limit: int, written: bool = True) -> list[list[str]]:
    """Cut into runs of at most `limit` symbols: at a sentence's end if there is one, else a clause's or a word's.

    In `written` text, unlike in phonemes, a mark may lie inside a word or end an abbreviation.
    """
    runs = []
    start = 0
    while len(symbols) - start > limit:
        end = start + _best_cut(symbols[start : start + limit + 1], written)
        runs.append(symbols[start:end])
        start = end
    runs.append(symbols[start:])
    return [strip(run) for run in runs if speakable(run)]


def strip(symbols: list[str]) -> list[str]:
    """Without a space at either end."""
    if symbols[:1] == [" "]:
        symbols = symbols[1:]
    return symbols[:-1] if symbols[-1:] == [" "] else symbols
