"""One take of a keyword with a label for each sample, and the near misses that are made from it."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ...models.dfsmn import FILLER, state_class
from ..clips import Clips
from .keywords import MARGIN
from .stages import Range
from .tracks import at_speed, fill

CUT_SHARES = (0.35, 0.65)  # where a near miss cuts the word
PATCH_SHARE = 0.4  # of the word, replaced by other speech
PATCH_STARTS = (0, 0.3, 0.6)
MIDDLE_STARTS = (0.2, 0.4)  # of the word, in a near miss that keeps only its middle
MIDDLE_SHARES = (0.3, 0.4)
ENDING_SAMPLES = (3200, 9600)  # of the other speech that follows that middle
WEAK_SHARES = (0.1, 0.3)  # of the word, in a weak first syllable
WEAK_DB = 20
CLIPPED_SHARE = 0.12  # at most: half of the first of four states
ATTACK_SAMPLES = 400
RELEASE_SAMPLES = 1600


class Take(NamedTuple):
    wave: np.ndarray  # (samples,)
    labels: np.ndarray  # (samples,): classes
    margin: int  # samples before the word, and after it

    @property
    def word_length(self) -> int:
        return len(self.wave) - 2 * self.margin


def labelled_take(
    clip: np.ndarray, keyword: int, n_states: int, speed: float, limit: int, timing: np.ndarray | None = None
) -> Take:
    """A cached clip at `speed`, or faster if it must be to fit in `limit` samples.

    The states are equal parts of the word, or with `timing` from `align_takes`, of a typical take of it.
    """
    wave = at_speed(clip, max(speed, len(clip) / limit), limit)
    take = Take(wave, np.full(len(wave), FILLER, np.int16), margin=MARGIN * len(wave) // len(clip))
    edges = take.word_length * np.arange(n_states + 1) // n_states
    if timing is not None:
        shares = np.interp(np.linspace(0, 1, n_states + 1), np.linspace(0, 1, len(timing)), timing)
        edges = (take.word_length * shares).astype(int)
    for state, (first, last) in enumerate(itertools.pairwise(take.margin + edges)):
        take.labels[first:last] = state_class(keyword, state, n_states)
    return take


def weaken_onset(take: Take, rng: np.random.Generator) -> None:
    """Fade the first syllable in, as hurried speech does, or cut its start off, as a noise gate does."""
    if rng.random() < 0.5:
        length = int(take.word_length * rng.uniform(*WEAK_SHARES))
        gain = 10 ** (np.linspace(-WEAK_DB, 0, length) / 20)
        take.wave[: take.margin] *= 10 ** (-WEAK_DB / 20)
        take.wave[take.margin : take.margin + length] *= gain
    else:
        first = take.margin + int(take.word_length * rng.uniform(0, CLIPPED_SHARE))
        take.wave[:first] = 0


def faded(wave: np.ndarray) -> np.ndarray:
    """A cut from running speech, made to begin and die away as a phrase does."""
    samples = np.arange(len(wave))
    return wave * np.minimum(samples / ATTACK_SAMPLES, samples[::-1] / RELEASE_SAMPLES).clip(max=1)


def random_cut(take: Take, n_states: int, rng: np.random.Generator) -> int:
    """A sample in the middle of the word, and before its last state."""
    latest = min(CUT_SHARES[1], 1 - 1 / n_states)
    cut = take.margin + int(take.word_length * rng.uniform(CUT_SHARES[0], latest))
    return min(cut, int(take.labels.argmax()))  # the last state has the highest class


def near_miss(take: Take, kind: str, cut: int) -> tuple[np.ndarray, np.ndarray]:
    """A wave that must not fire, and its labels. A state keeps its label only after all those before it."""
    wave, labels, margin = take
    filler = np.full_like(labels, FILLER)
    if kind == "start":
        return wave[:cut], labels[:cut]
    if kind == "end":
        return wave[cut:], filler[cut:]
    if kind == "reversed":
        return wave[::-1], filler
    head = slice(margin, cut)
    tail = slice(cut, len(wave) - margin)
    if kind == "swapped":
        return np.r_[wave[tail], wave[head]], np.r_[filler[tail], labels[head]]
    if kind == "start twice":
        return np.r_[wave[head], wave[head]], np.r_[labels[head], labels[head]]
    assert kind == "end twice", kind
    return np.r_[wave[tail], wave[tail]], np.r_[filler[tail], filler[tail]]


def patched(
    take: Take, speech: Sequence[Clips], speed: Range, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The near miss in which other speech replaces a part of the word."""
    first = take.margin + int(take.word_length * rng.choice(PATCH_STARTS))
    patch = take.wave[first : first + int(PATCH_SHARE * take.word_length)]
    patch[:] = 0
    fill(patch, speech, speed, rng)
    take.labels[first:] = FILLER
    return take.wave, take.labels


def middle_only(
    take: Take, speech: Sequence[Clips], speed: Range, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """The near miss that shares only a middle syllable with the word, as "abuse" does with "computer"."""
    first = take.margin + int(take.word_length * rng.uniform(*MIDDLE_STARTS))
    last = first + int(take.word_length * rng.uniform(*MIDDLE_SHARES))
    wave = np.zeros_like(take.wave)
    wave[first:last] = take.wave[first:last]
    if rng.random() < 0.5:
        fill(wave[take.margin : first], speech, speed, rng)
    fill(wave[last : last + rng.integers(*ENDING_SAMPLES)], speech, speed, rng)
    return wave, np.full_like(take.labels, FILLER)
