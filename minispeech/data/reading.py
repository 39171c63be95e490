"""Does this audio say this text? Cut a long reading into its sentences, and find clips with wrong transcripts.

The shipped keyword base hears phonemes. A text's cost is how much less likely its best alignment is than whatever the
base would have heard by itself. That also depends on the voice, the room and the language, so it is divided by the cost
of the same phonemes backwards. This misfit is about 0.15 for a right text in English, 0.3 in a hard voice, 0.6 in
another language, and 0.95 for a wrong text.

Axes: T frames, 25 a second; C classes, of which 0 is CTC's blank; N phonemes of a text. Costs are in nats.
"""

import contextlib
import itertools
import json
import re
from bisect import bisect
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch

from .. import audio, checkpoint, pretrained
from ..errors import InputError, read_lines, warn
from ..features import log_mel_stream
from ..models.dfsmn import DFSMN
from ..text import Tokenizer, prose
from ..text.phonemes import in_phonemes
from .corpus import Corpus, Utterance
from .kws.frontend import FEATURES, stack_mels

FRAMES_PER_SECOND = 25
RANGE_NEPERS = 9  # a recording's log mel ends this far under its loudest, so that digital silence is a faint hiss
MARGIN_FRAMES = 5  # of silence at each end, for the base's context
MARGIN = torch.full((11, FEATURES.n_mels), -100.0)  # the mel frames that make them
MAX_COST = 12  # of one phoneme, such as one that the speaker left out

LONG_CHARACTERS = 500  # over half a minute of speech: a recording with more text than this is a reading
PIECE = re.compile(r"\S.{0,250}$|\S.{60,250}[,;:](?= )|\S.{0,200}(?= )|\S+")  # a long sentence is cut, best at a comma
FRAME_COST = 0.3  # in the search for a sentence, so that it does not reach back over a pause into a false start
FOUND_MISFIT = {True: 0.65, False: 0.85}  # a sentence with more was not read; by whether it is in English
SLIP_FRAMES = 50
SLIP_PHONEMES = 4.5  # a slip this far over the usual one means that words were repeated, added or skipped
REACH_FRAMES = 10  # a cut is the quietest frame this near the first or the last phoneme
LEAST_KEPT = 0.25  # of a reading

SAMPLE_CLIPS = 30
FEWEST_CHARACTERS = 10  # in a clip of the sample
FEWEST_CLIPS = 8  # with fewer, a hard voice cannot be told from wrong texts
DOUBT = 10  # is added to a clip's cost backwards, so that a word or two is not enough to condemn it
WRONG_MISFIT = {True: 0.6, False: 0.85}  # if the usual clip has more, most texts are wrong
LIMITS = (0.53, 1.28)  # a clip with more is left out: where the corpus's lower quartile is 0, and where it is 1


class Listener:
    """Turns audio and text into the base's phonemes. A tokenizer with no language is taken to read English."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        state = pretrained.load("shipped", "kws")
        self._model = checkpoint.build_model(DFSMN, state, "shipped").requires_grad_(False)
        self.symbols = state["config"]["symbols"]
        self._tokenizer = tokenizer if tokenizer.language else Tokenizer(language="en-us")
        self.is_english = str(self._tokenizer.language).startswith("en")

    def spell(self, text: str) -> list[int]:
        """The classes (N,) that sound most like a text."""
        return [*map(self.symbols.index, in_phonemes(self._tokenizer.split(text), self.symbols))]

    def hear(self, u: Utterance) -> tuple[np.ndarray, np.ndarray]:
        """The log odds (C, T) that each phoneme begins at each frame, and the frames' levels (T,), with margins."""
        waves = audio.mono_at(*audio.stream(u.path, u.start_s, u.end_s), FEATURES.rate)
        mels = torch.cat([MARGIN, *log_mel_stream(waves, FEATURES), MARGIN])
        mels = (mels - mels.max()).clamp(min=-RANGE_NEPERS) - 1  # at a level that the base knows well
        frames = stack_mels(mels[None])  # (T, 1, features)
        (logits,) = self._model(frames[None])
        blank, phonemes = logits[:, : len(self.symbols)].softmax(1).T.tensor_split([1])  # (1, T) and (C - 1, T)

        # No phoneme begins where there is a blank, or the last frame's phoneme again.
        none = blank + (phonemes * phonemes.roll(1, 1)).sum(0)
        odds = torch.cat([none, phonemes]) / none
        return odds.log().numpy(), frames.mean((1, 2)).numpy()

    def hear_with_text(self, u: Utterance, text: str) -> tuple[np.ndarray, list[int]]:
        """The log odds of a clip, and as many of a text's classes as it has frames. No text is one blank."""
        odds, _ = self.hear(u)
        return odds, self.spell(text)[: odds.shape[1]] or [0]

    def alignment(self, u: Utterance) -> np.ndarray:
        """(N, 2): each phoneme of a clip's text, and the sample at which it is heard."""
        odds, phonemes = self.hear_with_text(u, u.text)
        path, _ = align(odds, phonemes, anywhere=False)
        return np.stack([phonemes, (path - MARGIN_FRAMES) * FEATURES.rate // FRAMES_PER_SECOND], 1)


def align(odds: np.ndarray, phonemes: list[int], anywhere: bool) -> tuple[np.ndarray, float]:
    """The frame of each phoneme on the cheapest path through log odds (C, T), and its cost. N is from 1 to T.

    The path covers all the frames, or with `anywhere` only those from its first phoneme to its last. This is Viterbi's
    search, a phoneme at a time, so that each step is one running maximum over the whole recording.
    """
    best = odds.max(0)  # (T,): what the base would have heard by itself
    gains = np.maximum(odds[phonemes], best - MAX_COST)  # (N, T)
    spared = anywhere * np.cumsum(best + FRAME_COST, dtype=float)  # what the frames so far would cost inside the path

    # For each phoneme, the score of the best path that has it at each frame.
    scores = []
    before = np.append(0, spared)  # (T + 1,): that of the best path that ends before each frame
    for gain in gains:
        score = before[:-1] + gain
        before = np.append(-np.inf, np.maximum.accumulate(score))
        scores.append(score)

    # Back from the best end, `first` is the frame of the earliest phoneme so far.
    first = last = np.argmax(scores.pop() - spared)
    path = [last]
    for score in reversed(scores):
        first = score[:first].argmax()
        path.insert(0, first)
    covered = best[first : last + 1] if anywhere else best
    return np.array(path), covered.sum() - gains[range(len(path)), path].sum()


class Match(NamedTuple):
    """Where a sentence of the text was read."""

    sentence: int
    first: int  # frame
    last: int
    slip: float = 0  # the most by which the phonemes heard in any SLIP_FRAMES differ in number from the text's


def find_sentences(odds: np.ndarray, spellings: list[list[int]], max_misfit: float) -> list[Match]:
    """Those that were read, in order, between two matches that stand for the recording's ends.

    The longest is the surest, so it is found first, and every other is looked for only between its found neighbours.
    Memory grows with the recording's length, and time hardly faster. A refrain comes last, as it has several places.
    """
    found = [Match(-1, 0, 0), Match(len(spellings), odds.shape[1], 0)]
    ranks = [(spellings.count(phonemes), -len(phonemes), hash(tuple(phonemes))) for phonemes in spellings]
    # The hash scatters ties, so that the gaps soon shrink.
    for _, index, phonemes in sorted(zip(ranks, itertools.count(), spellings)):
        place = bisect(found, (index,))
        start = found[place - 1].last + 1
        between = odds[:, start : found[place].first]
        if not 0 < len(phonemes) <= between.shape[1]:
            continue
        path, cost = align(between, phonemes, anywhere=True)
        _, cost_backwards = align(between, phonemes[::-1], anywhere=True)
        if cost < max_misfit * cost_backwards:
            first, last = path[[0, -1]]
            surplus = 1 - 1 / np.exp(between[:, first : last + 1]).sum(0)  # the chance that some phoneme begins
            surplus[path - first] -= 1
            slip = abs(np.convolve(surplus, np.ones(SLIP_FRAMES))).max()
            found.insert(place, Match(index, start + first, start + last, slip))
    return found


def _cut(u: Utterance, listener: Listener, language: str | None, notes: list[str]) -> list[Utterance]:
    """The sentences of a reading that were read without a slip. What is left out goes into `notes`."""
    odds, levels = listener.hear(u)
    beside = u.path.with_suffix(".txt")  # it has the paragraphs, which tell a heading from the sentence after it
    lines = read_lines(beside) if beside.exists() and not u.listed else [u.text]
    texts = [piece for sentence in prose.sentences(lines, language) for piece in PIECE.findall(sentence.text)]
    found = find_sentences(odds, [*map(listener.spell, texts)], FOUND_MISFIT[listener.is_english])

    def quietest_s(start: int, end: int) -> float:
        frame = start + levels[start : end + 1].argmin() - MARGIN_FRAMES
        return round(u.start_s + frame.clip(0) / FRAMES_PER_SECOND, 2)

    max_slip = np.median([match.slip for match in found]) + SLIP_PHONEMES
    cuts = {}
    kept_s = 0.0
    for before, (index, first, last, slip), after in zip(found, found[1:], found[2:], strict=False):
        if slip < max_slip:
            start_s = quietest_s(max(first - REACH_FRAMES, before.last), first)
            end_s = quietest_s(last, min(last + REACH_FRAMES, after.first))
            cuts[index] = replace(u, name=f"{u.name}/{index}", text=texts[index], start_s=start_s, end_s=end_s)
            kept_s += end_s - start_s

    seconds = len(levels) / FRAMES_PER_SECOND
    kept = f"{len(cuts)} of {len(texts)} sentences, {kept_s:.0f} of {seconds:.0f} s"
    if kept_s < LEAST_KEPT * seconds:
        raise InputError(f"{u.path}: only {kept} fit; give the text that was read, and its --language")
    notes.append(f"{u.path}: kept {kept}")
    notes += [f"left out, as not read or misread: {text!r}" for index, text in enumerate(texts) if index not in cuts]
    return [*cuts.values()]


def cut_readings(corpus: Corpus, tokenizer: Tokenizer, listing: Path) -> Corpus:
    """The corpus with each reading cut into sentences. `listing` gets the result, as a list that --data reads."""
    if tokenizer.phonemes or all(len(u.text) <= LONG_CHARACTERS for u in corpus.utterances):
        return corpus
    listener = Listener(tokenizer)
    utterances, skipped = [], [*corpus.skipped]
    notes = [f"the cuts are in {listing}; to change them, edit it and give it as --data", *corpus.notes]
    for u in corpus.utterances:
        try:
            utterances += _cut(u, listener, tokenizer.language, notes) if len(u.text) > LONG_CHARACTERS else [u]
        except InputError as error:
            skipped.append(str(error))
    if not utterances:
        raise InputError(skipped[-1])

    lines = []
    for u in utterances:
        row = {"start": u.start_s, "end": u.end_s, "text": u.text, "speaker": u.speaker, "path": u.path.absolute()}
        if u.split:
            row["split"] = u.split
        lines.append(json.dumps(row, ensure_ascii=False, default=str))
    if listing.exists() and read_lines(listing) != lines:
        raise InputError(f"{listing} holds other cuts; give it as --data, or move it away")
    with checkpoint.replacing(listing) as temporary:
        temporary.write_text("\n".join(lines) + "\n", "utf-8")
    return replace(corpus, utterances=utterances, notes=notes, skipped=skipped)


class TranscriptCheck:
    """`TranscriptCheck(corpus, tokenizer)(utterance)` raises an InputError if its text does not fit its audio.

    A sample of the corpus sets the `limit`, so a hard voice or language gets a looser one. Making it raises if most of
    the sample does not fit. There is no limit where there is no telling how the text sounds.
    """

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self.limit: float | None = None
        telling = [u for u in corpus.utterances if len(u.text) > FEWEST_CHARACTERS]
        sample = telling[:: len(telling) // SAMPLE_CLIPS + 1]
        words = " ".join(u.text for u in sample).lower().split()
        looks_english = sum(map(words.count, ("the", "and", "of"))) > len(words) / 30
        if not (sample and tokenizer.language or looks_english and find_spec("phonemizer")):
            return
        self._listener = Listener(tokenizer)
        misfits = []
        for u in sample:
            with contextlib.suppress(InputError):  # the cache names a file that cannot be read
                misfits.append(self.misfit(u))
        good, usual = np.percentile(misfits or 0, [25, 50])
        problem = f"{corpus.title}: most transcripts do not fit their audio; match them up, and check --language"
        if usual < WRONG_MISFIT[self._listener.is_english]:
            self.limit = round(np.interp(good, (0, 1), LIMITS), 2)
        elif len(misfits) < FEWEST_CLIPS:
            warn(problem)
        else:
            raise InputError(f"{problem}. If they are right, add --no-check-text")

    def misfit(self, u: Utterance) -> float:
        odds, phonemes = self._listener.hear_with_text(u, u.text)
        _, cost = align(odds, phonemes, anywhere=False)
        _, cost_backwards = align(odds, phonemes[::-1], anywhere=False)
        return cost / (cost_backwards + DOUBT)

    def __call__(self, u: Utterance) -> None:
        if self.limit and self.misfit(u) > self.limit:
            raise InputError(f"{u.path}: does not say {u.text[:60]!r}; mend its transcript, or add --no-check-text")
