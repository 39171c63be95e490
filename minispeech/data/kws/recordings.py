"""The recordings that keyword scenes are made of: which is of what, where its word lies, and which are held out."""

import hashlib
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from ... import audio
from ...errors import InputError, warn
from ...features import griffin_lim
from ...pretrained import WEIGHTS
from ...vad import find_word, level_db, runs
from ..cache import cached, read_sound
from ..clips import Clips, hold_out
from ..corpus import Corpus, Utterance, read_corpus, split_of
from ..corpus.utterances import apart_from
from ..preview import write_preview
from .frontend import FEATURES, RATE

HOUR = 3600 * RATE
MARGIN = RATE // 5  # samples kept on each side of a keyword
MIN_WORD_S, MAX_WORD_S = 0.1, 2.0
FEW_POSITIVES = 50  # of a keyword: too few for a network to learn how voices differ
HELD_OUT = {"positives": 0.1, "speech": 0.25, "noise": 0.15}  # a threshold needs hours of speech,
MAX_HELD_OUT = 3 * HOUR  # but no more than this of one corpus
SPEAKERS_TO_HOLD_OUT_BY = 8  # with fewer, recordings are held out instead
BUNDLED_NEGATIVES = WEIGHTS / "kws-negatives.pt"
EXAMPLES = 10  # of a keyword in synthetic voices, for the user to hear
NO_CLIPS = Clips([], [])
NOT_THE_WORD = {"not", "non", "neg", "negative", "negatives", "other", "others", "noise", "background", "unknown"}

# For cutting a recording into its repeats. Lengths are in frames of 10 ms.
FRAMES_PER_S = 100
PAUSES = ((60, 2), (25, 3))  # between two repeats, and how many make that believable: a phrase can hold one short pause
CLICK = 4  # a sound as short as this is smoothed away
OVER_BACKGROUND_DB = 10  # sound is this far over the quietest tenth,
UNDER_PEAK_DB = (30, 10)  # as long as that puts its threshold in this range under the peak
REPEAT_LENGTH_RATIO = 1.8  # repeats are this near to the typical one in length,
REPEAT_LEVEL_DB = 15  # and this near in level. That leaves out clicks, breaths and distant voices.


@dataclass
class Sounds:
    """What scenes are made of. Each clip's loudest 128 ms have an RMS of 1."""

    positives: list[Clips] = field(default_factory=list)  # for each keyword: the word, with MARGIN on both sides
    speech: list[Clips] = field(default_factory=list)  # for each corpus: negatives
    noise: list[Clips] = field(default_factory=list)
    hard_negatives: list[Clips] = field(default_factory=list)  # the user's own false alarms
    # These two are synthetic, from spoken_keywords.py. With them, a keyword's positives may be empty.
    spoken: dict[int, Clips] = field(default_factory=dict)  # by the keyword's number; cut as positives are
    near_misses: list[Clips] = field(default_factory=list)
    marks: dict[Utterance, np.ndarray] = field(default_factory=dict)  # from alignment.py, if there is a base

    @property
    def speech_hours(self) -> float:
        return sum(int(clips.lengths.sum()) for clips in self.speech) / HOUR

    @property
    def has_few_positives(self) -> bool:
        return min(map(len, self.positives)) < FEW_POSITIVES

    def words(self, keyword: int) -> Clips:
        """All the clips of a keyword: its recordings, and then any synthetic ones."""
        return self.positives[keyword] + self.spoken.get(keyword, NO_CLIPS)

    def own(self) -> list[Clips]:
        """The user's recordings. A run knows its data by these alone, since a release may bundle other negatives."""
        groups = self.positives + self.speech + self.noise + self.hard_negatives
        return [clips for clips in groups if clips and clips.first.path != BUNDLED_NEGATIVES]

    def utterances(self) -> list[Utterance]:
        return [utterance for clips in self.own() for utterance in clips.utterances]

    def marks_of(self, clips: Clips, index: int) -> np.ndarray:
        """Samples that cut a positive's word into like parts, from its start to its end. Unaligned, it is one part."""
        return self.marks.get(clips.utterances[index], np.array([MARGIN, clips.lengths[index] - MARGIN]))


def load_sounds(
    data: Corpus | None, valid: Corpus | None, keywords: Sequence[str], *,
    negatives: Sequence[Path] = (), noise: Sequence[Path] = (), hard_negatives: Sequence[Path] = (),
    cache: Path | None = None,
) -> tuple[Sounds, Sounds]:  # fmt: skip
    """Cache the recordings, and give the sounds for training and those held out for validation.

    The two share no recording, and no speaker where enough are named. What `data` holds besides the keywords is other
    speech, like `negatives`. All of `hard_negatives` goes to training, but for what is held out already.
    """
    if len(set(map(plain, keywords)) - {""}) < len(keywords):
        raise InputError(f"--keywords {keywords}: each needs a name of its own")
    train, held = Sounds(), Sounds()
    add_noise(train, held, data, noise, cache)
    used = train.utterances() + held.utterances()  # audio that is given twice could be on both sides
    own = _load_labelled(data, keywords, used, cache) if data else {}
    given = _load_labelled(valid, keywords, used, cache) if valid else {}
    for keyword in keywords:
        if not data:
            train.positives.append(NO_CLIPS)
            held.positives.append(given.get(keyword, NO_CLIPS))
        elif keyword not in own or (len(own[keyword]) < 2 and keyword not in given):
            names = sorted({u.label or u.text for u in data.utterances})[:20]
            raise InputError(f"{data.title}: put at least 2 recordings in a folder named {keyword!r}. Found: {names}")
        else:
            divide(own[keyword], train.positives, held.positives, HELD_OUT["positives"], given.get(keyword))
    if "" in own:
        divide(own[""], train.speech, held.speech, HELD_OUT["speech"], given.get(""))
    elif "" in given:
        held.speech.append(given[""])

    used += [u for corpus in (data, valid) if corpus for u in corpus.utterances]
    for corpus in map(read_corpus, negatives):
        others = [u for u, keyword in keywords_in(corpus, keywords).items() if not keyword]
        if not others:
            raise InputError(f"{corpus.root}: holds only keywords; give other speech as --negatives")
        if new := apart_from(used, others):
            divide(load_whole(corpus, new, cache), train.speech, held.speech, HELD_OUT["speech"])
            used += new
    for corpus in map(read_corpus, hard_negatives):
        if new := apart_from(held.utterances(), corpus.utterances):
            train.hard_negatives.append(load_whole(corpus, new, cache).trainable())
    return train, held


def load_sentences(corpus: Corpus, longest: int, cache: Path | None) -> Clips:
    """The transcribed recordings of at most `longest` samples. In a corpus of single words, the label is the text."""
    # A folder's name may stand for both the label and the speaker, and is then no word.
    texts = {u: u.text or (u.label if u.label != u.speaker else "") for u in corpus.utterances}
    clips = load_whole(corpus, [replace(u, text=text) for u, text in texts.items() if plain(text)], cache)
    clips = clips.select(np.flatnonzero(clips.lengths <= longest))
    needs = f"a base learns from transcribed recordings of up to {longest / RATE:.1f} s"
    if not clips:
        raise InputError(f"{corpus.title}: {needs}, and there are none")
    if len(clips) < len(texts):
        warn(f"{corpus.title}: {needs}, so only {len(clips)} of {len(texts)} are used")
    return clips


def add_noise(train: Sounds, held: Sounds, data: Corpus | None, paths: Sequence[Path], cache: Path | None) -> None:
    """Add the noise at `paths`, and any that comes with `data`."""
    own = [Corpus(data.root, data.noise, {"background noise"})] if data and data.noise else []
    used: list[Utterance] = []  # noise that is given twice could be on both sides
    for corpus in (*map(read_corpus, paths), *own):
        if new := apart_from(used, corpus.utterances):
            divide(load_whole(corpus, new, cache), train.noise, held.noise, HELD_OUT["noise"])
            used += new


def add_bundled_negatives(train: Sounds, held: Sounds, keywords: Sequence[str], cache: Path | None) -> None:
    """Add the shipped speech to less than an hour of the user's own, and the shipped noise to none."""
    if train.speech_hours + held.speech_hours < 1:
        divide(_load_bundled("speech", keywords, cache), train.speech, held.speech, HELD_OUT["speech"])
    if not train.noise:
        divide(_load_bundled("noise", keywords, cache), train.noise, held.noise, HELD_OUT["noise"])


def divide(clips: Clips, train: list[Clips], held: list[Clips], share: float, valid: Clips | None = None) -> None:
    """Append a `share` of `clips` to `held` and the rest to `train`. With `valid`, that is what is held out."""
    if len(clips) == 1 and not valid:  # one long recording gives its end
        clips, valid = clips.cut(0, share)
    else:
        by_speaker = len({u.speaker for u in clips.utterances}) >= SPEAKERS_TO_HOLD_OUT_BY
        share = min(share, MAX_HELD_OUT / clips.lengths.sum())
        clips, valid = hold_out(clips, share, lambda u: u.speaker if by_speaker else u.name, given=valid)
    train.append(clips)
    held.append(valid)


def measured_rooms(path: Path) -> list[np.ndarray]:
    """The impulse responses (mics, taps) in a folder or file, each a second long from just before its direct sound."""
    responses = []
    for utterance in read_corpus(path).utterances:
        response, _ = audio.read(utterance.path, RATE, channels=True, end_s=10)
        if not response.any():
            raise InputError(f"{utterance.path}: silent; an impulse response is needed")
        first = max(np.abs(response).max(1).argmax() - RATE // 40, 0)
        responses.append(response[first : first + RATE].T)
    return responses


def preview(folder: Path, keywords: Sequence[str], train: Sounds, held: Sounds) -> str:
    """Write the trim preview of the Nth keyword as `kept-N.wav` and its examples as `spoken-N.wav`, and say so."""

    def trim(clips: Clips, index: int) -> tuple[np.ndarray, int, int]:
        start, *_, end = train.marks_of(clips, index)
        return clips[index].ravel(), start, end

    lines = []
    for index, keyword in enumerate(keywords):
        recordings = train.positives[index] + held.positives[index]
        path = folder / f"kept-{index + 1}.wav"
        if recordings:
            write_preview(path, recordings, partial(trim, recordings), count=100)
            lines.append(f"{keyword!r}: {len(recordings)} recordings; check that {path} holds the whole word of each")
        if spoken := held.spoken.get(index):
            path = folder / f"spoken-{index + 1}.wav"
            examples = spoken.select(range(len(spoken))[:EXAMPLES])
            write_preview(path, examples, partial(trim, examples), EXAMPLES)
            lines.append(f"{keyword!r}: check that the voices in {path} say it as you do")
    return "\n".join(lines)


# Caching


def at_unit_level(wave: np.ndarray) -> np.ndarray:
    """The loudest 128 ms gets an RMS of 1, so a ratio of two sounds does not depend on their pauses."""
    power = 10 ** (level_db(wave, 256) / 10)  # of each 16 ms
    loudest_rms = np.sqrt(np.convolve(power, [1 / 8] * 8).max())
    return (wave - wave.mean()) / max(loudest_rms, 1e-3 * np.abs(wave).max())


def load_whole(corpus: Corpus, utterances: list[Utterance], cache: Path | None) -> Clips:
    """These utterances of a corpus, untrimmed."""
    return cached(replace(corpus, utterances=utterances), _read_whole, {"task": "kws"}, RATE, cache)


def _read_whole(utterance: Utterance) -> np.ndarray:
    return at_unit_level(read_sound(utterance, RATE, min_seconds=0.15))


def _read_labelled(utterance: Utterance) -> np.ndarray:
    """A positive is cut to its word."""
    wave = _read_whole(utterance)
    if not utterance.label:
        return wave
    start, end = find_word(wave, RATE)
    seconds = (end - start) / RATE
    if not MIN_WORD_S <= seconds <= MAX_WORD_S:
        raise InputError(
            f"{utterance.path}: its sound lasts {seconds:.2f} s; a keyword takes {MIN_WORD_S:g} to {MAX_WORD_S:g} s, "
            "and repeats need a second's pause between them"
        )
    return np.pad(wave, MARGIN)[start : end + 2 * MARGIN]


def _load_labelled(
    corpus: Corpus, keywords: Sequence[str], noise: list[Utterance], cache: Path | None
) -> dict[str, Clips]:
    """The clips of each keyword that is there, and under "" those of other speech, which the `noise` is not."""
    found = keywords_in(corpus, keywords)
    if len(keywords) == 1 and is_unlabelled(corpus):
        found = dict.fromkeys(found, *keywords)
    # The reader takes a folder's name for both the word and the speaker.
    folders_are_words = any(keyword and plain(u.speaker) == plain(keyword) for u, keyword in found.items())
    utterances = []
    for utterance in apart_from(noise, [*found]):
        keyword = found[utterance]
        labelled = replace(utterance, label=keyword, speaker="" if folders_are_words else utterance.speaker)
        utterances += split_repeats(labelled) if keyword else [labelled]
    settings = {"task": "kws", "labels": [u.label for u in utterances]}
    clips = cached(replace(corpus, utterances=utterances), _read_labelled, settings, RATE, cache)
    return {label: clips.select(indices) for label, indices in clips.groups(lambda u: u.label).items()}


def _load_bundled(kind: str, keywords: Sequence[str], cache: Path | None) -> Clips:
    """The shipped "speech" or "noise", less the excerpts that say a keyword.

    A threshold that is safe in conversation takes an hour of conversation to find, which as audio is too large to ship.
    So the file keeps only what the network hears: mel frames, each as five bytes of residual vector quantisation.
    Griffin-Lim turns those back into something that can be put in a room. It sounds like a hoarse whisper.
    """
    bundle = torch.load(BUNDLED_NEGATIVES, weights_only=True)
    codes = {f"{kind}/{4 * index}": excerpt for index, excerpt in enumerate(bundle[kind])}  # named by their seconds

    def decode(utterance: Utterance) -> np.ndarray:
        vectors = bundle["codebooks"][range(5), codes[utterance.name].long()]  # (frames, 5, mels)
        mel = vectors.float().sum(1)
        # The frames hardly overlap, which would make the wave flutter. So put another between each two.
        (doubled,) = F.interpolate(mel.T[None], 2 * len(mel) - 1, mode="linear", align_corners=True)
        wave = griffin_lim(doubled.T, replace(FEATURES, hop=FEATURES.hop // 2), iterations=3)
        return at_unit_level(wave.numpy())

    corpus = Corpus(BUNDLED_NEGATIVES, [Utterance(name, BUNDLED_NEGATIVES) for name in codes], {"one file"})
    texts = dict(zip(codes, bundle["words"].splitlines(), strict=False)) if kind == "speech" else {}
    clips = cached(corpus, decode, {"task": f"bundled {kind}"}, RATE, cache)
    return clips.where(lambda u: not mentions(texts.get(u.name, ""), keywords))


# Which recording is of which keyword. `evaluate` goes by the same rules.


def plain(text: str) -> str:
    """`Smart_Mirror!` and `smart mirror` are one keyword."""
    characters = [
        " " if unicodedata.category(c).startswith("P") else c for c in unicodedata.normalize("NFC", text).casefold()
    ]
    return " ".join("".join(characters).split())


def is_unlabelled(corpus: Corpus) -> bool:
    """Whether it is a flat folder or a bare list, in which nothing tells one recording from another."""
    return not any(u.label or u.text for u in corpus.utterances)


def keywords_in(corpus: Corpus, keywords: Sequence[str]) -> dict[Utterance, str]:
    """Each recording's keyword, or "" for other speech. Speech that only mentions a keyword is left out."""
    by_name = {plain(keyword): keyword for keyword in keywords}
    by_place: dict[tuple[Path, float], str] = {}
    for part in corpus.parts or [corpus]:  # each is judged by its own folders, as if it had been given alone
        found = {u: _keyword_of(u, by_name) for u in part.utterances}
        keyword = by_name.get(plain(part.root.resolve().name))
        if keyword and not any(found.values()):  # the keyword's own folder, with one inside for each speaker, say
            found |= {u: keyword for u in found if not u.text}
            for folder in {u.label for u in found}:
                if NOT_THE_WORD.intersection(plain(folder).split()):
                    raise InputError(f"{part.root}: {folder!r} may not hold the word; put that in a folder {keyword!r}")
        by_place |= {(u.path, u.start_s): keyword for u, keyword in found.items()}

    found = {u: by_place[u.path, u.start_s] for u in corpus.utterances}
    return {u: word for u, word in found.items() if word or not mentions(u.text, keywords)}


def mentions(text: str, keywords: Sequence[str]) -> bool:
    """Only Latin letters make a longer word of a keyword, since some other scripts put no spaces between words."""
    return any(re.search(f"(?<![a-z]){re.escape(plain(keyword))}(?![a-z])", plain(text)) for keyword in keywords)


def _keyword_of(utterance: Utterance, by_name: dict[str, str]) -> str:
    """The keyword that is this recording's label, its whole transcript, or the name of the nearest folder round it."""
    folders = [folder for folder in utterance.name.split("/")[-2::-1] if not (utterance.split and split_of(folder))]
    names = map(plain, [utterance.label, utterance.text, utterance.path.absolute().parent.name, *folders])
    return next((by_name[name] for name in names if name in by_name), "")


def signature(utterance: Utterance) -> int:
    """A number by which to know a recording again under any name: from its size, its middle bytes and its start."""
    size = utterance.path.stat().st_size
    with utterance.path.open("rb") as file:
        file.seek(max(size // 2 - 2**15, 0))
        content = f"{size} {utterance.start_s:.3f}".encode() + file.read(2**16)
    return int.from_bytes(hashlib.blake2b(content, digest_size=7).digest(), "big")


# A recording in which the keyword is said several times


def split_repeats(utterance: Utterance) -> list[Utterance]:
    """The repeats in a recording, each with some of the pause on both sides; or else the recording itself."""
    level = _level(utterance)
    for pause, fewest in PAUSES:
        repeats = _words_in(level, pause)
        if len(repeats) >= fewest and np.ptp(repeats) > MAX_WORD_S * FRAMES_PER_S:  # any shorter, it may be one phrase
            spans = (repeats + np.array([-0.5, 0.5]) * pause).clip(0, len(level))
            spans_s = utterance.start_s + spans / FRAMES_PER_S
            return [
                replace(utterance, name=f"{utterance.name} ({number})", start_s=start_s, end_s=end_s)
                for number, (start_s, end_s) in enumerate(spans_s.tolist(), 1)
            ]
    return [utterance]


def is_one_word(utterance: Utterance) -> bool:
    """Whether a recording's sounds are about as long as a keyword, as against running speech."""
    return _words_in(_level(utterance), pause=PAUSES[0][0]).size > 0


def _level(utterance: Utterance) -> np.ndarray:
    """Decibels in each frame, without clicks. The audio is never held whole."""
    try:
        blocks, rate = audio.stream(utterance.path, utterance.start_s, utterance.end_s)
        seconds = audio.windows(audio.mono_at(blocks, rate, RATE), RATE, RATE)
        level = np.concatenate([level_db(wave, RATE // FRAMES_PER_S) for wave, _ in seconds])
        return np.median(sliding_window_view(np.pad(level, CLICK, "edge"), 2 * CLICK + 1), axis=1)
    except (InputError, ValueError):  # unreadable or empty: whoever reads it next will say so
        return np.zeros(1)


def _words_in(level: np.ndarray, pause: int) -> np.ndarray:
    """(words, 2): the start and end of each sound that is like the typical one, if that is as long as a keyword."""
    threshold = np.clip(np.percentile(level, 10) + OVER_BACKGROUND_DB, *level.max() - np.array(UNDER_PEAK_DB))
    sounds = np.array(runs(level >= threshold, pause))
    lengths = np.ptp(sounds, axis=1)
    levels = [level[start:end] for start, end in sounds]
    peaks = np.array([own.max() for own in levels])

    # The typical sound is the median by strength, weighted by strength, so that many faint ones count for little.
    strengths = np.array([np.sum(10 ** (own / 20)) for own in levels])
    order = strengths.argsort()
    typical = order[strengths[order].cumsum().searchsorted(strengths.sum() / 2)]
    is_word = MIN_WORD_S <= lengths[typical] / FRAMES_PER_S <= MAX_WORD_S
    ratios = lengths / lengths[typical]
    as_long = np.maximum(ratios, 1 / ratios) <= REPEAT_LENGTH_RATIO
    as_loud = peaks >= peaks[typical] - REPEAT_LEVEL_DB
    return sounds[is_word & as_long & as_loud]
