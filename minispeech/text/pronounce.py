"""A written sentence as phonemes, with a token for each gap between words: a space, or the mark that stands there."""

import re
from collections.abc import Iterator

from . import english, prose
from .lexicon import Lexicon, is_ipa
from .phonemes import STRESSES, VOWELS, parse_ipa, phonemize
from .symbols import lower

Word = tuple[str, ...]  # phonemes

MARKS = tuple("?!.;:,")  # the tokens for punctuation; of several in a row, the earliest here is kept
OTHER_MARKS = str.maketrans("。।！？؟，、،؛；：—–()[]{}（）", "..!??,,,;;:,,,,,,,,,,", "\u00ad\u200b\ufeff")
DASH_OR_ELLIPSIS = re.compile(r" -+ |--+|(…|\.\.+)(?=.*\w)")
SILENT = re.compile(r"""[\x00-\x1f\ud800-\udfff"“”„«»「」『』¡¿…*_`<>|]|(?<!\w)['‘’]|['‘’](?!\w)""")
PAUSE = re.compile(r"(?:[?!;]|(?<!\d)[,:]|[,:](?!\d)|\.(?!\w))(?: ?[?!.;:,](?!\w))*")  # not in 1,000 or example.org
# Holds the place of a word that the lexicon gives in IPA. To the English rules it looks like a name.
PLACEHOLDER = "Qxqxq"
MIN_CAPITAL_WORDS = 3  # fewer may be initialisms


def _clauses(sentence: str, language: str) -> Iterator[tuple[str, str]]:
    """(words, the mark after them). espeak drops punctuation, so it is given a clause at a time."""
    sentence = DASH_OR_ELLIPSIS.sub(", ", sentence.rstrip(")]）")).translate(OTHER_MARKS)
    sentence = " ".join(SILENT.sub(" ", sentence).split())
    start = 0
    for pause in PAUSE.finditer(sentence):
        word = sentence[: pause.start() + 1].split()[-1]
        shortens = prose.is_abbreviation(word) or prose.is_ordinal(word, language)
        marks = pause[0][1:] if shortens else pause[0]
        if mark := next((mark for mark in MARKS if mark in marks), None):
            yield sentence[start : pause.start()], mark
            start = pause.end()
    yield sentence[start:], "."


def _possessive(word: Word) -> Word:
    if word[-1] in ("s", "z", "ʃ", "ʒ", "tʃ", "dʒ"):
        return (*word, "ɪ", "z")
    return (*word, "s" if word[-1] in ("p", "t", "k", "f", "θ") else "z")


def _words(clause: str, given: Iterator[Word], language: str) -> list[Word]:
    """The clause's words, with the next of `given` for each placeholder."""
    words: list[Word] = []
    start = 0
    for place in re.finditer(rf"(?i){PLACEHOLDER}('s\b)?", clause):
        word = next(given)
        # "a" and "the" depend on the next word, so espeak gets one that begins alike, which is then cut off.
        carrier = "otto" if word[0].lstrip(STRESSES)[0] in VOWELS else "toto"
        carried = phonemize(f"{clause[start : place.start()]} {carrier}", language)
        words += carried[: -len(phonemize(carrier, language))]
        words.append(_possessive(word) if place[1] else word)
        start = place.end()
    return [*words, *phonemize(clause[start:].strip(), language)]


def pronounce(sentence: str, language: str, lexicon: Lexicon) -> list[str]:
    """The symbols of one sentence. They end in a mark, which is a full stop if the sentence has none."""
    in_capitals = sentence.isupper() and len(sentence.split()) >= MIN_CAPITAL_WORDS
    given = []
    text = ""
    for written, said in lexicon.split(re.sub(f"(?i){PLACEHOLDER}|https?://", "", sentence)):
        if said and is_ipa(said):
            given.append(parse_ipa(said, language))
            text += PLACEHOLDER
        elif said:
            text += said
        else:  # espeak would spell out IT and US
            text += lower(written, lexicon.dotless_i) if in_capitals else written
    if language.startswith("en"):
        text = english.write_out(text)

    symbols: list[str] = []
    remaining = iter(given)
    for clause, mark in _clauses(text, language):
        words = _words(clause, remaining, language)
        for word in words:
            symbols += [*word, " "]
        if words:
            symbols[-1] = mark
    return symbols
