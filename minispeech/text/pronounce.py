"""A written sentence as phonemes, with a token for each gap between words: a space, or the mark that stands there."""

import re
import unicodedata
from collections.abc import Iterator

from .lexicon import IPA, Lexicon, lower
from .normalize import write_out
from .phonemes import STRESSES, VOWELS, can_read, parse_ipa, phonemize
from .prose import FULL_STOPS, PLACEHOLDER, clean

Word = tuple[str, ...]  # phonemes

MARKS = ("?", "!", ".", ";", ":", ",")  # the tokens for punctuation; of several in a row, the earliest here is kept
OTHER_MARKS = {
    "? ": r"[？؟፧⁇⁈⁉]",
    "! ": r"[！‼]",
    ". ": rf"[{FULL_STOPS}]",
    "; ": r"[；؛፤]",
    ": ": r"[：፥፦]",
    ", ": r"[，、､،፣၊՝—―–‒()\[\]{}（）•]|· | -+ |--+|(?:…|\.\.+)(?=\W{,9}\w)",
}
SILENT = re.compile(rf"""["“”„«»‹›「」『』《》〈〉【】¡¿…*_`|]|(?<![\w{PLACEHOLDER}])['‘’]|['‘’](?!\w)""")
# A full stop is a pause only at the end, since `prose` has found that any other shortens a word. 1,000 has no pause.
PAUSE = re.compile(r"((?:[?!;]|(?<!\d)[,:]|[,:](?!\d)|\.(?=\W*$))(?: ?[?!.;:,](?!\w))*)")
DOUBTFUL = re.compile(rf"[^ -;?-~{PLACEHOLDER}]|[$%+]")  # the characters that espeak may be unable to read
GREEK_WORD = re.compile("[Ά-ώἀ-ῼ]{3,}")  # in English espeak names each letter, which is right only for α or μ
WORD = re.compile(r"""(?<!\S)[("“]?(?:[^\W\d]|['’])+[.,;:!?)"”]*(?!\S)""")  # not AT&T or F-16
MIN_CAPITAL_WORDS = 3  # fewer may be initialisms
# Latin letters that Unicode does not take apart into a base and an accent.
BASE_LETTERS = str.maketrans(
    {"ß": "ss", "æ": "ae", "œ": "oe", "ø": "o", "ł": "l", "đ": "d", "ð": "d", "þ": "th", "ı": "i", "ħ": "h"}
)


def without_accents(text: str) -> str:
    """Plain small letters. The combining marks of scripts other than Latin, Greek and Cyrillic are vowels, and stay."""
    letters = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text))
    return unicodedata.normalize("NFC", letters.lower().translate(BASE_LETTERS))


def _readable(text: str, language: str) -> tuple[str, list[str]]:
    """The text in characters that espeak reads, and a symbol such as "<山>" for each that had to be left out."""
    greek = "".join(GREEK_WORD.findall(text)) if language.startswith("en") else ""
    left_out = []
    for character in dict.fromkeys(DOUBTFUL.findall(text)):
        kind = unicodedata.category(character)
        stand_in = without_accents(character)
        if character not in greek and can_read(character, language):  # against a word, a sign may be dropped
            stand_in = f" {character} " if kind in ("Sm", "Sc", "So") else character
        elif language.startswith("en") and kind in ("Sm", "Sc"):
            stand_in = f" {unicodedata.name(character).lower().removesuffix(' sign')} "
        elif not re.fullmatch("[a-z]*", stand_in):
            stand_in = " "
            left_out.append(f"<{character}>")
        text = text.replace(character, stand_in)
    return text, left_out


def _possessive(word: Word) -> Word:
    *_, last = word
    if last in ("s", "z", "ʃ", "ʒ", "tʃ", "dʒ"):
        return (*word, "ɪ", "z")
    return (*word, "s" if last in ("p", "t", "k", "f", "θ") else "z")


def _words(clause: str, given: Iterator[Word], language: str) -> list[Word]:
    """The clause's words, with the next of `given` for each placeholder."""
    words: list[Word] = []
    *parts, rest = re.split(rf"{PLACEHOLDER}('s\b)?", clause)
    for before, ending in zip(parts[::2], parts[1::2], strict=True):
        word = next(given)
        # "a" and "the" depend on the next word, so espeak gets one that begins alike, which is then cut off.
        carrier = "otto" if re.match(f"[{STRESSES}{VOWELS}]", word[0]) else "toto"
        words += phonemize(f"{before} {carrier}", language)[: -len(phonemize(carrier, language))]
        words.append(_possessive(word) if ending else word)
    return [*words, *phonemize(rest, language)]


def pronounce(sentence: str, language: str, lexicon: Lexicon) -> list[str]:
    """The symbols of one clean sentence. They end in a mark, which is a full stop if the sentence has none."""
    in_capitals = sentence.isupper() and len(WORD.findall(sentence)) >= MIN_CAPITAL_WORDS
    given = []
    text = ""
    for written, said in lexicon.split(sentence):
        if said and IPA.search(said):
            given.append(parse_ipa(said, language))
            text += PLACEHOLDER
        elif said:
            text += clean(said)
        else:  # espeak would spell out IT and US
            text += lower(written, lexicon.dotless_i) if in_capitals else written

    text = re.sub(r"(?![0-9])\d", lambda digit: str(int(digit[0])), text)  # the digits of other scripts
    text = write_out(text, language).rstrip(")]）")
    for mark, others in OTHER_MARKS.items():
        text = re.sub(others, mark, text)
    if language == "el":
        text = text.replace(";", "?")
    text, symbols = _readable(SILENT.sub(" ", text), language)

    remaining = iter(given)
    parts = PAUSE.split(text)
    for clause, marks in zip(parts[::2], [*parts[1::2], "."], strict=True):
        mark = min(marks.replace(" ", ""), key=MARKS.index)
        words = _words(clause, remaining, language)
        if mark in ",." and re.fullmatch(" *[A-Z]{3} *", clause) and not text.isupper():
            _, *words = phonemize(f"toto {clause}", language)  # espeak spells an initialism only among small letters
        for word in words:
            symbols += [*word, " "]
        if words:
            symbols[-1] = mark
    return symbols
