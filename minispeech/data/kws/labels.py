"""Which recordings are of which keyword. Training and `evaluate` go by the same rules."""

import re
import unicodedata
from collections.abc import Sequence
from pathlib import Path

from ...errors import InputError, warn
from ...text import nfc
from ..corpus import Corpus, Utterance
from ..corpus.utterances import split_of

NOT_THE_WORD = {"not", "non", "neg", "negative", "negatives", "other", "others", "noise", "background", "unknown"}


def plain(text: str) -> str:
    """`Smart_Mirror!` and `smart mirror` are one keyword."""
    characters = [" " if unicodedata.category(c).startswith("P") else c for c in nfc(text).casefold()]
    return " ".join("".join(characters).split())


def keyword_of(utterance: Utterance, keywords: Sequence[str]) -> str | None:
    """The keyword that is this recording's label, its whole transcript, or the name of a folder that holds it."""
    by_name = {plain(keyword): keyword for keyword in keywords}
    folders = [folder for folder in utterance.name.split("/")[:-1] if not (utterance.split and split_of(folder))]
    folders = [utterance.path.absolute().parent.name, *reversed(folders)]  # the nearest first
    for name in map(plain, [utterance.label, utterance.text, *folders]):
        if name in by_name:
            return by_name[name]
    return None


def mentions(utterance: Utterance, keywords: Sequence[str]) -> bool:
    """Speech that holds a keyword somewhere is neither a keyword clip nor a negative."""
    text = plain(utterance.text)
    # Only Latin letters make a longer word of it, since some other scripts put no spaces between words.
    return any(re.search(rf"(?<![a-z]){re.escape(plain(keyword))}(?![a-z])", text) for keyword in keywords)


def is_unlabelled(corpus: Corpus) -> bool:
    """Whether it is a flat folder or a bare list, in which nothing tells one recording from another."""
    return not any(utterance.label or utterance.text for utterance in corpus.utterances)


def keywords_in(corpus: Corpus, keywords: Sequence[str]) -> dict[Utterance, str | None]:
    """Each recording's keyword, or None for other speech. Speech that only mentions a keyword is left out."""
    by_place: dict[tuple[Path, float], str | None] = {}
    for part in corpus.parts or [corpus]:  # each is judged by its own folders, as if it had been given alone
        by_place |= {(u.path, u.start_s): keyword for u, keyword in _keywords_in_one(part, keywords).items()}
    found = {u: by_place[u.path, u.start_s] for u in corpus.utterances}
    return {utterance: keyword for utterance, keyword in found.items() if keyword or not mentions(utterance, keywords)}


def _keywords_in_one(corpus: Corpus, keywords: Sequence[str]) -> dict[Utterance, str | None]:
    found = {utterance: keyword_of(utterance, keywords) for utterance in corpus.utterances}
    for keyword in keywords:
        if plain(corpus.root.resolve().name) == plain(keyword) and not any(found.values()):
            found |= dict.fromkeys(_under_own_folder(corpus.root, corpus.utterances, keyword), keyword)
    return found


def _under_own_folder(root: Path, utterances: Sequence[Utterance], keyword: str) -> list[Utterance]:
    """The recordings in a keyword's folder that has folders of its own, such as one for each language or speaker."""
    untranscribed = [utterance for utterance in utterances if not utterance.text]
    folders = sorted({utterance.label for utterance in untranscribed} - {""})
    for folder in folders:
        if NOT_THE_WORD & set(plain(folder).split()):
            raise InputError(
                f"{root}: its folder {folder!r} may not hold {keyword!r}; "
                f"put the word's recordings in a folder {keyword!r} beside it"
            )
    if len(folders) > 1:
        warn(f"{root}: everything in {', '.join(folders[:20])} is taken for {keyword!r}")
    return untranscribed
