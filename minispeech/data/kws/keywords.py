"""The recordings for keyword spotting, sorted into keywords, other speech, noise and measured rooms."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ... import audio
from ...endpoints import find_word, level_db
from ...errors import InputError
from ...text import nfc
from ..cache import cached, read_sound
from ..clips import Clips, hold_out
from ..corpus import Corpus, Utterance, read_corpus

RATE = 16000
MARGIN = RATE // 5  # samples kept on each side of a keyword
MAX_WORD_SECONDS = 2.0


@dataclass
class Sounds:
    keywords: list[Clips]  # for each keyword: the word with MARGIN on both sides
    speech: list[Clips] = field(default_factory=list)  # for each corpus
    noise: list[Clips] = field(default_factory=list)

    def fingerprint(self) -> list[str]:
        return [clips.fingerprint() for clips in self.keywords + self.speech + self.noise]


def plain(text: str) -> str:
    """`Smart_Mirror!` and `smart mirror` are one keyword."""
    return " ".join("".join(" " if unicodedata.category(c)[0] == "P" else c for c in nfc(text).casefold()).split())


def keyword_of(utterance: Utterance, keywords: Sequence[str]) -> str | None:
    names = {plain(name) for name in (utterance.label, utterance.text, utterance.path.absolute().parent.name)}
    return next((keyword for keyword in keywords if plain(keyword) in names), None)


def mentions(utterance: Utterance, keywords: Sequence[str]) -> bool:
    """Speech that holds a keyword somewhere is neither a keyword clip nor a negative."""
    text = plain(utterance.text)
    return any(re.search(rf"(?<![a-z]){re.escape(plain(keyword))}(?![a-z])", text) for keyword in keywords)


def _levelled(utterance: Utterance) -> np.ndarray:
    """The loudest 128 ms gets an RMS of 1, so a ratio of two sounds does not depend on their pauses."""
    wave = read_sound(utterance, RATE, min_seconds=0.15)
    loudest_power = np.convolve(10 ** (level_db(wave, 256) / 10), np.ones(8) / 8).max()
    return (wave - wave.mean()) / max(float(np.sqrt(loudest_power)), 1e-3 * float(np.abs(wave).max()))


def _word(utterance: Utterance) -> np.ndarray:
    wave = _levelled(utterance)
    first, last = find_word(wave, RATE)
    if not 0.1 <= (last - first) / RATE <= MAX_WORD_SECONDS:
        raise InputError(
            f"{utterance.path}: its sound lasts {(last - first) / RATE:.2f} s; "
            f"a keyword takes 0.1 to {MAX_WORD_SECONDS:g} s"
        )
    return np.pad(wave, MARGIN)[first : last + 2 * MARGIN]


def _load(corpus: Corpus, keywords: Sequence[str], folder: Path | None) -> Clips:
    found = {u: keyword_of(u, keywords) for u in corpus.utterances}
    words_not_speakers = any(k and plain(u.speaker) == plain(k) for u, k in found.items())  # what its folders name
    labelled = [
        replace(u, label=k or "", speaker="" if words_not_speakers else u.speaker)
        for u, k in found.items()
        if k or not mentions(u, keywords)
    ]
    settings = dict(task="kws", words=[u.name for u in labelled if u.label])
    corpus = replace(corpus, utterances=labelled)
    return cached(corpus, lambda u: _word(u) if u.label else _levelled(u), settings, RATE, folder)


def _split(clips: Clips, share: float) -> tuple[Clips, Clips]:
    if len(clips) == 1:  # one long recording gives its end
        kept = int(clips.lengths[0] * (1 - share))
        return clips.cut(0, 0, kept), clips.cut(0, kept, int(clips.lengths[0]) - kept)
    by_speaker = len(clips.groups(lambda u: u.speaker)) >= 8
    share = min(share, 3 * 3600 * RATE / clips.lengths.sum())  # three hours at most
    return hold_out(clips, share, lambda u: u.speaker if by_speaker else u.name)


def load(
    data: Corpus,
    valid: Corpus | None,
    negatives: Sequence[Path],
    noise: Sequence[Path],
    keywords: Sequence[str],
    folder: Path | None = None,
) -> tuple[Sounds, Sounds]:
    """(training, validation). They share no recording, and no speaker where enough are named."""
    if len(set(map(plain, keywords)) - {""}) < len(keywords):
        raise InputError(f"--keywords {list(keywords)}: each needs a name of its own")
    if len(keywords) == 1 and not any(u.label or u.text for u in data.utterances):  # one word, in a flat folder
        data = replace(data, utterances=[replace(u, label=keywords[0]) for u in data.utterances])
    clips = _load(data, keywords, folder)
    given = _load(valid, keywords, folder) if valid else clips.select([])

    def parts(label: str, share: float) -> list[tuple[Clips, Clips]]:
        own, held = (source.where(lambda u: u.label == label) for source in (clips, given))
        if label and (not own or len(own) + len(held) < 2):
            names = sorted({u.label or u.text for u in data.utterances} - {""})[:20]
            raise InputError(
                f"{data.root}: {len(own)} recordings of {label!r}; "
                f"put at least 2 in a folder of that name. Found: {names}"
            )
        return [(own.trainable(), held) if held else _split(own, share)] if own else []

    def others(corpus: Corpus, share: float) -> tuple[Clips, Clips]:
        if not (kept := [u for u in corpus.utterances if not keyword_of(u, keywords) and not mentions(u, keywords)]):
            raise InputError(f"{corpus.root}: holds only keywords; give other sounds")
        return _split(_load(replace(corpus, utterances=kept), (), folder), share)

    words = [pair for keyword in keywords for pair in parts(keyword, 0.1)]
    speech = parts("", 0.25) + [others(read_corpus(path), 0.25) for path in negatives]
    bundled = [Corpus(data.root, data.noise, {"background noise"})] if data.noise else []
    sounds = [others(corpus, 0.15) for corpus in [*map(read_corpus, noise), *bundled]]
    train, held = (Sounds(*([pair[side] for pair in kind] for kind in (words, speech, sounds))) for side in (0, 1))
    return train, held


def measured_rooms(path: Path) -> list[np.ndarray]:
    """Impulse responses (mics, samples), each cut to a second."""
    responses = []
    for utterance in read_corpus(path).utterances:
        response = audio.read(utterance.path, RATE, channels=True, end_s=10)[0].T
        if not response.any():
            raise InputError(f"{utterance.path}: silent; an impulse response is needed")
        responses.append(response[:, max(int(np.abs(response).max(0).argmax()) - 400, 0) :][:, :RATE].copy())
    return responses
