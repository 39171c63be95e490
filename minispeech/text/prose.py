"""Where the sentences, paragraphs and sections of a text end."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

MAX_SENTENCE_CHARACTERS = 1000  # text with no full stops is cut at a space, so that memory stays bounded

# These lead into the next word, so their full stop never ends a sentence.
LEADING = set(
    "mr mrs ms mx messrs mme mlle prof rev fr hon gov sen pres gen col maj capt lt sgt cpl adm mt vs cf e.g i.e "
    "approx sra srta z.b bzw".split()
)
# These may close a sentence too, as may initials.
CLOSING = set(
    "dr st jr sr etc inc ltd co corp bros ave blvd rd dept univ vol vols ch pp al ph.d ft lb lbs oz sq "
    "jan feb apr jun jul aug sep sept oct nov dec mon tue tues thu thur thurs fri".split()
)
# These are ordinary words unless a number follows.
NUMBERING = set("no nos fig figs art sec mar ca est".split())
INITIALS = re.compile(r"([^\W\d_]\.)+")
# After an abbreviation, a capital may be a name's. These words are taken for the start of a sentence.
OPENERS = re.compile(
    r"[\"'“‘(]*(A|An|The|This|That|These|Those|There|Then|I|It|Its|He|She|We|You|They|His|Her|Our|My|Your|Their|"
    r"And|But|So|Yet|If|In|On|At|As|For|By|When|What|Who|Why|How|Where|After|Before|However|Now|Please)\b(?!\.)"
)
ORDINAL_DOT_LANGUAGES = set("bs cs da de et fi fo hr hu is lv nb pl sk sl sr tr".split())

# Latin marks need a space after them, unlike those of Chinese and Japanese. Closing quotes go with the sentence.
SENTENCE_END = re.compile(r"[.!?…।؟]+[\"'”’»)\]*_]* |[。！？]+[」』”）]* ?")
RULE = re.compile(r"([*#=_~•·⁂—–-] ?){3,}|[⁂*#]")
LINK = re.compile(r"!?\[([^\[\]]*)\]\([^() ]*\)|\[\d+\]")  # Markdown's, of which the words are read; or a footnote's
HEADING = re.compile(r"#{1,6} ")
BULLET = re.compile(r"[-*+•] |(?=\d{1,2}[.)] )")


class Sentence(NamedTuple):
    text: str  # empty for a break alone
    ends: str  # the largest thing that ends with it: "clause", "sentence", "paragraph" or "section"


def _bare(word: str) -> str:
    return word.lower().lstrip("\"'“‘([*_-—").removesuffix(".")


def is_abbreviation(word: str) -> bool:
    """Whether the word ends in a full stop that shortens it, as in "Mr.", "U.S." or an initial."""
    if not word.endswith("."):
        return False
    bare = _bare(word)
    return bare in LEADING or bare in CLOSING or INITIALS.fullmatch(bare + ".") is not None


def leads_on(word: str) -> bool:
    """Whether this is an abbreviation that the next word probably belongs to, such as a title or an initial."""
    return is_abbreviation(word) and _bare(word) not in CLOSING - {"dr", "st"}


def is_ordinal(word: str, language: str | None) -> bool:
    """Whether this is a number such as the German "3." in "am 3. Mai"."""
    return language in ORDINAL_DOT_LANGUAGES and re.fullmatch(r"\d{1,2}\.", word) is not None


def _starts_in_lower_case(text: str) -> bool:
    return text.lstrip("\"'“‘([")[:1].islower()


def _ends_sentence(sentence: str, following: str, language: str | None) -> bool:
    """Whether the mark at the end of `sentence` really ends it, given the text `following`."""
    word = sentence.split()[-1]
    if _starts_in_lower_case(following) and not _starts_in_lower_case(sentence):  # "Why?" he asked.
        return False
    if _bare(word) in LEADING and word.endswith("."):
        return False
    if _bare(word) in NUMBERING and following[:1].isdigit():
        return False
    if is_ordinal(word, language):
        return False
    if is_abbreviation(word):
        return OPENERS.match(following) is not None
    return True


def _split(text: str, language: str | None) -> Iterator[str]:
    """The sentences of one paragraph with single spaces. The last may be unfinished."""
    start = 0
    for mark in SENTENCE_END.finditer(text):
        sentence = text[start : mark.end()].rstrip()
        following = text[mark.end() : mark.end() + 20]
        if following and _ends_sentence(sentence, following, language):
            yield sentence
            start = mark.end()
    yield text[start:]


def _bounded(text: str, ends: str) -> Iterator[Sentence]:
    start = 0
    while len(text) - start > MAX_SENTENCE_CHARACTERS:
        window = text[start : start + MAX_SENTENCE_CHARACTERS]
        gaps = list(re.finditer(", ", window)) or list(re.finditer(r"[^.] ", window))  # not after "Mr."
        length = gaps[-1].end() if gaps else len(window)
        yield Sentence(window[:length].strip(), "clause")
        start += length
    yield Sentence(text[start:].strip(), ends)


def split_sentences(text: str, language: str | None = None) -> list[str]:
    """The sentences of a line."""
    return list(_split(" ".join(text.split()), language))


def _join(held: str, line: str) -> str:
    """Undo a line wrap."""
    if not held or re.search(r"\w-$", held):  # the wrap came at a word's hyphen
        return held + line
    return f"{held} {line}"


def sentences(lines: Iterable[str], language: str | None = None) -> Iterator[Sentence]:
    """The sentences of an article, each as soon as the next has begun.

    Wrapped lines are joined. A blank line, a Markdown heading or a list item begins a paragraph, and a line such as
    `* * *` a section.
    """
    held = ""  # a sentence that the next line may continue
    for line in (line for chunk in lines for line in chunk.splitlines() or [""]):
        line = " ".join(LINK.sub(r"\1", line).split())
        rule = RULE.fullmatch(line)
        marker = HEADING.match(line) or BULLET.match(line)
        if held and (rule or marker or not line):
            yield Sentence(held, "paragraph")
            held = ""
        if rule:
            yield Sentence("", "section")
            continue
        if marker:
            line = line[marker.end() :]
        found = [part for text in _split(_join(held, line), language) for part in _bounded(text, "sentence")]
        yield from found[:-1]
        held = found[-1].text
        if held and marker and marker.re is HEADING:
            yield Sentence(held, "paragraph")
            held = ""
    if held:
        yield Sentence(held, "paragraph")
