"""Text to token ids: a symbol table made from the corpus, and the splitting of long text."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

SPECIAL = ("<pad>", "<s>", "</s>")
PLAIN = str.maketrans("‘’“”„«»–—", '\'\'"""""--', "\u00ad\u200b")  # typographic marks; soft hyphen, zero-width space
BREAKS = (r"[.!?…。！？।؟]", r"[,;:、，；：،-]", r" ")  # where to cut, best first


def nfc(text: str) -> str:
    return unicodedata.normalize("NFC", text)


def tidy(text: str) -> str:
    return " ".join(nfc(text).split())


def split_symbols(text: str, phonemes: bool) -> list[str]:
    """Space-separated phonemes as they are, or lower-case characters."""
    return tidy(text).split() if phonemes else list(tidy(text.translate(PLAIN).lower()))


def symbol_table(texts: Iterable[str], phonemes: bool, inherited: Sequence[str] = ()) -> list[str]:
    found = {symbol for text in texts for symbol in split_symbols(text, phonemes)}
    return [*SPECIAL, *sorted((found | set(inherited)) - set(SPECIAL))]


def to_tokens(symbols: Sequence[str], table: Sequence[str]) -> list[int]:
    """Ids between the start and end tokens, which take the silence around the speech."""
    ids = {symbol: index for index, symbol in enumerate(table)}
    return [1, *(ids[symbol] for symbol in symbols), 2]


def speakable(symbols: Iterable[str]) -> bool:
    return any(unicodedata.category(character)[0] not in "PZC" for symbol in symbols for character in symbol)


def pieces(symbols: list[str], limit: int) -> list[list[str]]:
    """Cut into runs of at most `limit` symbols: at a sentence's end if there is one, else a clause's or a word's."""
    done, start = [], 0
    while len(symbols) - start > limit:
        window = symbols[start : start + limit + 1]
        inside_word = [
            a.isascii() and len(a) == len(b) == 1 and b != " " and " " in window
            for a, b in zip(window, window[1:], strict=False)
        ]
        cuts = (
            [i + 1 for i in range(limit) if re.fullmatch(p, window[i]) and (p == " " or not inside_word[i])]
            for p in BREAKS
        )
        cut = next(filter(None, cuts), [limit])[-1]
        done.append(window[:cut])
        start += cut
    stripped = [piece[piece[:1] == [" "] : len(piece) - (piece[-1:] == [" "])] for piece in [*done, symbols[start:]]]
    return list(filter(speakable, stripped))
