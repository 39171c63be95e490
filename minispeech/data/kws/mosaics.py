"""A keyword in voices that never said it, pieced together from other speech.

Ten takes hold ten voices at most, whereas hours of other speech hold each sound of the word many times over. A base
hears phonemes whoever says them. So each quarter of the word is looked for in its last hidden layer, and a mosaic
joins one good match for each quarter, as a unit-selection synthesiser would (Hunt and Black 1996).

Axes: T rows of other speech, R the rows of a piece, W the width of the layer.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..clips import Clips
from .alignment import hidden_layer
from .frontend import FEATURES, RATE, row_span
from .tracks import at_unit_level

PIECES = 4
MATCHES = 60  # for each piece
RUNNING_SPEECH = 0.8  # a sound lasts about this much as long in a sentence as in a word that is said alone
MIN_PIECE_ROWS = 2
PEAK_ROWS = 4  # a match must beat those this many rows to each side
SEARCHED_SAMPLES = 3 * 3600 * RATE  # of each corpus, at most
SEARCHED_CLIP_SAMPLES = 600 * RATE  # and of each recording
FADE = np.linspace(0, 1, RATE // 200, dtype=np.float32)


@dataclass
class Mosaics:
    """For each piece of one keyword, its best matches in other speech: (matches, samples)."""

    matches: list[np.ndarray]

    def draw(self, margin: int, rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        """A clip (samples, 1) with `margin` on both sides, and how far through the word its pieces meet, 0 to 1."""
        pieces = [waves[rng.integers(len(waves))] for waves in self.matches]
        joins = np.cumsum([0, *map(len, pieces)])
        word = at_unit_level(np.concatenate(pieces))
        return np.pad(word, margin)[:, None], joins / joins[-1]


def find_mosaics(
    keywords: Sequence[Clips], timing: Sequence[np.ndarray], margin: int, speech: Sequence[Clips], base: Path
) -> list[Mosaics]:
    """Search `speech` for the pieces of each keyword, given its takes and their timing from `align_takes`."""
    searched = [clips.cut(index, 0, length) for clips in speech for index, length in _within_budget(clips)]
    sources = sum(searched[1:], searched[0])
    layers = hidden_layer(sources, base)
    found = []
    for takes, shares in zip(keywords, timing, strict=True):
        templates = _templates(takes, shares, margin, base)
        found.append(Mosaics([_best_matches(template, layers, sources) for template in templates]))
    return found


def _within_budget(clips: Clips) -> list[tuple[int, int]]:
    """(index, samples) of what to search, from all over a corpus."""
    lengths = clips.lengths.clip(max=SEARCHED_CLIP_SAMPLES)
    stride = -(-int(lengths.sum()) // SEARCHED_SAMPLES)
    return [(index, int(lengths[index])) for index in range(0, len(clips), stride)]


def _templates(takes: Clips, timing: np.ndarray, margin: int, base: Path) -> list[Tensor]:
    """For each piece (R, W): the takes' mean hidden layer there, at the pace of running speech."""
    hop, span = row_span(FEATURES)
    layers = hidden_layer(takes, base)
    marks = np.linspace(0, 1, timing.shape[1])
    shares = np.array([np.interp(np.linspace(0, 1, PIECES + 1), marks, take) for take in timing])
    edges = margin + shares * (takes.lengths[:, None] - 2 * margin)  # (takes, PIECES + 1), in samples

    templates = []
    for starts, ends in zip(edges.T, edges.T[1:], strict=False):
        n_rows = max(round(RUNNING_SPEECH * float(np.median(ends - starts)) / hop), MIN_PIECE_ROWS)
        centres = starts[:, None] + (ends - starts)[:, None] * (np.arange(n_rows) + 0.5) / n_rows  # (takes, R)
        rows = torch.from_numpy((centres - span / 2) / hop).round().long()
        heard = torch.stack([layer[own.clamp(0, len(layer) - 1)] for layer, own in zip(layers, rows, strict=True)])
        templates.append(F.normalize(heard.mean(0), dim=1))
    return templates


def _best_matches(template: Tensor, layers: list[Tensor], sources: Clips) -> np.ndarray:
    """The waves (matches, samples) whose hidden layer is most like `template` (R, W), faded in and out."""
    hop, span = row_span(FEATURES)
    candidates = []  # (score, clip, first row)
    for index, layer in enumerate(layers):
        if len(layer) < len(template):
            continue
        cosines = layer @ template.T  # (T, R)
        scores = cosines.unfold(0, len(template), 1).diagonal(dim1=1, dim2=2).mean(1)  # of the R rows from each row on
        nearby = F.max_pool1d(scores[None], 2 * PEAK_ROWS + 1, stride=1, padding=PEAK_ROWS)[0]
        (peaks,) = torch.where(scores == nearby)
        candidates += [(score, index, row) for score, row in zip(scores[peaks].tolist(), peaks.tolist(), strict=True)]

    waves = []
    for _, index, row in sorted(candidates, reverse=True)[:MATCHES]:
        first = row * hop + (span - hop) // 2  # a row stands for the hop at its centre
        waves.append(sources[index][first : first + len(template) * hop, 0])
    faded = np.array(waves, np.float32)
    faded[:, : len(FADE)] *= FADE
    faded[:, -len(FADE) :] *= FADE[::-1]
    return faded
