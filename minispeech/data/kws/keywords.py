"""The recordings for keyword spotting, sorted into keywords, other speech, noise and measured rooms."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from ... import audio
from ...errors import InputError
from ...vad import find_word, level_db
from ..cache import cached, read_sound
from ..clips import Clips, hold_out
from ..corpus import Corpus, Utterance, read_corpus
from .alignment import align_takes
from .frontend import RATE
from .labels import is_unlabelled, keyword_of, keywords_in, mentions, plain
from .mosaics import Mosaics, find_mosaics
from .repeats import MAX_WORD_SECONDS, MIN_WORD_SECONDS, split_repeats
from .stock import unpack
from .tracks import at_unit_level

MARGIN = RATE // 5  # samples kept on each side of a keyword
HELD_OUT_KEYWORDS = 0.1
HELD_OUT_SPEECH = 0.25  # a threshold needs hours of it
HELD_OUT_NOISE = 0.15
MAX_HELD_OUT_HOURS = 3
FEW_TAKES = 50  # of a keyword, for training
ENOUGH_SPEECH_HOURS = 1  # with less, a base's stock is added
SPEAKERS_TO_HOLD_OUT_BY = 8  # with fewer, recordings are held out instead


@dataclass
class Sounds:
    """What scenes are made of. Each clip's loudest 128 ms have an RMS of 1."""

    keywords: list[Clips]  # for each keyword: the word with MARGIN on both sides
    speech: list[Clips] = field(default_factory=list)  # for each corpus
    noise: list[Clips] = field(default_factory=list)
    hard_negatives: list[Clips] = field(default_factory=list)  # the user's own false alarms
    timing: list[np.ndarray] = field(default_factory=list)  # for each keyword, from `align_takes`; or none
    mosaics: list[Mosaics] = field(default_factory=list)  # for each keyword, if takes are few; or none
    from_stock: set[str] = field(default_factory=set)  # "speech" and "noise", where a base made up for too little

    @property
    def speech_hours(self) -> float:
        return sum(int(clips.lengths.sum()) for clips in self.speech) / RATE / 3600

    @property
    def has_few_takes(self) -> bool:
        """Whether some keyword has too few for a network to learn how voices differ."""
        return min(len(takes) for takes in self.keywords) < FEW_TAKES

    def fingerprint(self) -> list[str]:
        return [clips.fingerprint() for clips in self.keywords + self.speech + self.noise + self.hard_negatives]

    def signatures(self) -> set[int]:
        """The `signature` of each recording but the noise."""
        groups = self.keywords + self.speech + self.hard_negatives
        return {signature(utterance) for clips in groups for utterance in clips.utterances}


def signature(utterance: Utterance) -> int:
    """A number by which to know a recording again under any name: from its size, its middle bytes and its start."""
    size = utterance.path.stat().st_size
    digest = hashlib.blake2b(f"{size} {utterance.start_s:.3f}".encode(), digest_size=7)
    with utterance.path.open("rb") as file:
        file.seek(max(size // 2 - 2**15, 0))
        digest.update(file.read(2**16))
    return int.from_bytes(digest.digest(), "big")


def load(
    data: Corpus,
    valid: Corpus | None,
    negatives: Sequence[Path],
    noise: Sequence[Path],
    keywords: Sequence[str],
    folder: Path | None = None,
    *,
    hard_negatives: Sequence[Path] = (),
    word_finder: int = 2,
    base: Path | None = None,
) -> tuple[Sounds, Sounds]:
    """Cache the recordings in `folder`, and give the sounds for training and for validation.

    The two share no recording, and no speaker where enough are named. What `data` holds besides the keywords is other
    speech, like `negatives`. All of `hard_negatives` goes to training. `word_finder` 1 cuts clips as version 0.1.0 did.
    A `base` lines the takes up. Its stock of speech is added to less than an hour of other speech, and its noise to
    none. If the takes are few, it also finds the pieces for mosaics.
    """
    if len({plain(keyword) for keyword in keywords} - {""}) < len(keywords):
        raise InputError(f"--keywords {list(keywords)}: each needs a name of its own")
    if len(keywords) == 1 and is_unlabelled(data):
        data = replace(data, utterances=[replace(u, label=keywords[0]) for u in data.utterances], parts=[])
    own = _load_labelled(data, keywords, folder, word_finder)
    given = _load_labelled(valid, keywords, folder, word_finder) if valid else own.select([])

    train = Sounds(keywords=[])
    held = Sounds(keywords=[])
    for keyword in keywords:
        own_takes = _with_label(own, keyword)
        given_takes = _with_label(given, keyword)
        if not own_takes or len(own_takes) + len(given_takes) < 2:
            names = sorted({u.label or u.text for u in data.utterances} - {""})[:20]
            raise InputError(
                f"{data.title}: {len(own_takes)} recordings of {keyword!r}; "
                f"put at least 2 in a folder of that name. Found: {names}"
            )
        _share_out(own_takes, HELD_OUT_KEYWORDS, train.keywords, held.keywords, given_takes)

    own_speech = _with_label(own, "")
    if own_speech:
        _share_out(own_speech, HELD_OUT_SPEECH, train.speech, held.speech, _with_label(given, ""))
    for path in negatives:
        _share_out(_load_others(read_corpus(path), keywords, folder), HELD_OUT_SPEECH, train.speech, held.speech)
    train.noise, held.noise = load_noise(data, noise, keywords, folder)
    train.hard_negatives = [_load_others(read_corpus(path), keywords, folder).trainable() for path in hard_negatives]

    if base:
        _line_up(train, held, base)
        _add_stock(train, held, base, folder)
        if train.has_few_takes and train.speech:
            train.mosaics = find_mosaics(train.keywords, train.timing, MARGIN, train.speech, base)
    return train, held


def _line_up(train: Sounds, held: Sounds, base: Path) -> None:
    """Align each keyword's takes, those of both sides together."""
    for keyword, (train_takes, held_takes) in enumerate(zip(train.keywords, held.keywords, strict=True)):
        takes, timing = align_takes(train_takes + held_takes, MARGIN, base)
        for sounds, indices in (train, range(len(train_takes))), (held, range(len(train_takes), len(takes))):
            sounds.keywords[keyword] = takes.select(indices)
            sounds.timing.append(timing[indices])


def _add_stock(train: Sounds, held: Sounds, base: Path, folder: Path | None) -> None:
    if train.speech_hours + held.speech_hours < ENOUGH_SPEECH_HOURS:
        for clips in unpack(base, "speech", folder):
            _share_out(clips, HELD_OUT_SPEECH, train.speech, held.speech)
            train.from_stock.add("speech")
    if not train.noise:
        for clips in unpack(base, "noise", folder):
            _share_out(clips, HELD_OUT_NOISE, train.noise, held.noise)
            train.from_stock.add("noise")


def load_noise(
    data: Corpus, paths: Sequence[Path], keywords: Sequence[str], folder: Path | None
) -> tuple[list[Clips], list[Clips]]:
    """(training, validation) from the noise at `paths`, and any that comes with `data`."""
    corpora = [read_corpus(path) for path in paths]
    if data.noise:
        corpora.append(Corpus(data.root, data.noise, {"background noise"}))
    train: list[Clips] = []
    held: list[Clips] = []
    for corpus in corpora:
        _share_out(_load_others(corpus, keywords, folder), HELD_OUT_NOISE, train, held)
    return train, held


def measured_rooms(path: Path) -> list[np.ndarray]:
    """The impulse responses (mics, samples) in a folder or file, each cut to a second."""
    responses = []
    for utterance in read_corpus(path).utterances:
        response = audio.read(utterance.path, RATE, channels=True, end_s=10)[0].T
        if not response.any():
            raise InputError(f"{utterance.path}: silent; an impulse response is needed")
        direct_sound = int(np.abs(response).max(0).argmax())
        first = max(direct_sound - RATE // 40, 0)
        responses.append(response[:, first : first + RATE].copy())
    return responses


# Holding out


def _with_label(clips: Clips, label: str) -> Clips:
    return clips.where(lambda utterance: utterance.label == label)


def _share_out(clips: Clips, share: float, train: list[Clips], held: list[Clips], given: Clips | None = None) -> None:
    """Add `clips` to the list `train`, but for a `share` that goes to `held`; or all of them, if `held` is `given`."""
    kept, held_out = (clips.trainable(), given) if given else split(clips, share)
    train.append(kept)
    held.append(held_out)


def split(clips: Clips, share: float) -> tuple[Clips, Clips]:
    """(training, validation), by speaker where enough are named."""
    if len(clips) == 1:  # one long recording gives its end
        length = int(clips.lengths[0])
        kept = int(length * (1 - share))
        return clips.cut(0, 0, kept), clips.cut(0, kept, length - kept)
    share = min(share, MAX_HELD_OUT_HOURS * 3600 * RATE / clips.lengths.sum())
    if len(clips.groups(lambda u: u.speaker)) >= SPEAKERS_TO_HOLD_OUT_BY:
        return hold_out(clips, share, lambda u: u.speaker)
    return hold_out(clips, share, lambda u: u.name)


# Caching


def _load_labelled(corpus: Corpus, keywords: Sequence[str], folder: Path | None, word_finder: int) -> Clips:
    """Clips whose label is their keyword, or empty for other speech."""
    found = keywords_in(corpus, keywords)
    # The reader takes a folder's name for both the word and the speaker.
    folders_are_words = any(keyword and plain(u.speaker) == plain(keyword) for u, keyword in found.items())
    utterances = []
    for utterance, keyword in found.items():
        labelled = replace(utterance, label=keyword or "", speaker="" if folders_are_words else utterance.speaker)
        utterances += split_repeats(labelled) if keyword and word_finder > 1 else [labelled]

    def compute(utterance: Utterance) -> np.ndarray:
        return _word(utterance, word_finder) if utterance.label else levelled(utterance)

    settings = dict(task="kws", words=[u.name for u in utterances if u.label], word_finder=word_finder)
    return cached(replace(corpus, utterances=utterances), compute, settings, RATE, folder)


def _load_others(corpus: Corpus, keywords: Sequence[str], folder: Path | None) -> Clips:
    """The clips that hold no keyword."""
    others = [
        replace(u, label="") for u in corpus.utterances if not keyword_of(u, keywords) and not mentions(u, keywords)
    ]
    if not others:
        raise InputError(f"{corpus.root}: holds only keywords; give other sounds")
    return load_whole(replace(corpus, utterances=others), folder)


def load_whole(corpus: Corpus, folder: Path | None) -> Clips:
    return cached(corpus, levelled, dict(task="kws", words=[]), RATE, folder)


def levelled(utterance: Utterance) -> np.ndarray:
    return at_unit_level(read_sound(utterance, RATE, min_seconds=0.15))


def _word(utterance: Utterance, word_finder: int) -> np.ndarray:
    wave = levelled(utterance)
    first, last = find_word(wave, RATE) if word_finder > 1 else _strongest_burst(wave)
    seconds = (last - first) / RATE
    if not MIN_WORD_SECONDS <= seconds <= MAX_WORD_SECONDS:
        raise InputError(
            f"{utterance.path}: its sound lasts {seconds:.2f} s; a keyword takes {MIN_WORD_SECONDS:g} to "
            f"{MAX_WORD_SECONDS:g} s, and repeats need a second's pause between them"
        )
    return np.pad(wave, MARGIN)[first : last + 2 * MARGIN]


def _strongest_burst(wave: np.ndarray) -> tuple[int, int]:
    """Word finder 1. It must not change: a run resumes only if the same clips pass for keywords."""
    hop = RATE // 100
    emphasised = np.diff(wave, prepend=wave[:1])
    level = np.maximum(level_db(wave, hop) - 12, level_db(emphasised, hop))
    level = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(level, 2, "edge"), 5), axis=1)
    threshold = min(max(level.max() - 30, np.percentile(level, 10) + 10), level.max() - 10)
    loud = np.flatnonzero(level >= threshold)
    bursts = np.split(loud, np.flatnonzero(np.diff(loud) > 30) + 1)
    word = max(bursts, key=lambda burst: (10 ** (level[burst] / 20)).sum())
    return int(word[0] * hop), int((word[-1] + 1) * hop)
