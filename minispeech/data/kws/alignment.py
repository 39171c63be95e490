"""Line the takes of a keyword up with each other, so that a state is the same sound in all of them.

Loudness alone may take a click or an echo for part of the word, and equal parts of a hurried take and a drawn-out one
hold different sounds. A base hears phonemes whoever says them, so dynamic time warping of its last hidden layer finds
a few typical takes in each of the others.

Axes: N takes, T their rows, R the rows of a template, W the width of the layer.
"""

from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ... import checkpoint
from ...models.dfsmn import DFSMN
from ..clips import Clips
from .frontend import FEATURES, RATE, row_span, rows
from .repeats import MIN_WORD_SECONDS

MARKS = 13  # evenly spaced through the word, from its start to its end
TEMPLATES = 7
TEMPLATE_QUANTILES = (0.2, 0.6)  # of the takes' lengths: a wrong cut is more often too long than too short
CONTEXT_ROWS = 2  # of the pause on each side of a template, which hold its edges in place
STEP_COSTS = (0.1, 0.0, 0.1, 0.3)  # for a take to move on by 0 to 3 rows while the template moves by one
EVEN_SHARE = 0.25  # the marks move this far back towards even spacing, so that no state is left without a row
GAIN = 0.05  # brings a clip to a usual level
HISS = 0.01  # under the word, so that digital silence sounds like any pause


def align_takes(clips: Clips, margin: int, base: Path) -> tuple[Clips, np.ndarray]:
    """The clips cut closer, and (N, MARKS): how far through its word, from 0 to 1, each reaches the same points.

    Each clip holds its word with `margin` samples on both sides, before and after.
    """
    evenly = np.linspace(0, 1, MARKS)
    takes = []
    timing = []
    for index, marks in enumerate(_find_marks(clips, margin, base)):
        length = int(clips.lengths[index])
        marks = marks.clip(margin, length - margin)
        if marks[-1] - marks[0] < MIN_WORD_SECONDS * RATE:  # it is like none of the others
            marks = margin + evenly * (length - 2 * margin)
        start = int(marks[0]) - margin
        takes.append(clips.cut(index, start, int(marks[-1]) + margin - start))
        shares = (marks - marks[0]) / (marks[-1] - marks[0])
        timing.append(shares + EVEN_SHARE * (evenly - shares))
    return sum(takes[1:], takes[0]), np.stack(timing)


def _find_marks(clips: Clips, margin: int, base: Path) -> np.ndarray:
    """(N, MARKS) in samples: the median of where each template's marks fall."""
    hop, span = row_span(FEATURES)
    heard = hidden_layer(clips, base)
    padded = pad_sequence(heard, batch_first=True)  # (N, T, W)
    is_padding = ~padded.any(2)

    by_length = clips.lengths.argsort(kind="stable")
    ranks = np.linspace(*TEMPLATE_QUANTILES, TEMPLATES) * (len(clips) - 1)
    guesses = []
    for template in np.unique(by_length[ranks.round().astype(int)]):
        mark_rows = (np.linspace(margin, clips.lengths[template] - margin, MARKS) - span / 2) / hop
        first = max(int(mark_rows[0]) - CONTEXT_ROWS, 0)
        frames = heard[template][first : int(mark_rows[-1]) + CONTEXT_ROWS + 2]  # (R, W)
        distances = (1 - frames @ padded.mT).masked_fill(is_padding[:, None], torch.inf)  # (N, R, T)
        paths = _cheapest_paths(distances).numpy()  # (N, R)
        guesses.append([np.interp(mark_rows - first, np.arange(len(frames)), path) for path in paths])
    return np.median(guesses, 0) * hop + span / 2


@torch.no_grad()
def hidden_layer(clips: Clips, base: Path) -> list[Tensor]:
    """For each clip (T, W): unit vectors, less what all the rows have in common."""
    model = checkpoint.build_model(DFSMN, checkpoint.load(base, "kws"), base)
    model.set_submodule("decision", nn.Identity())
    generator = torch.Generator().manual_seed(0)
    layers = []
    for index in range(len(clips)):
        wave = torch.tensor(clips[index].T).float()  # (1, samples)
        wave = GAIN * (wave + HISS * torch.randn(wave.shape, generator=generator))
        layers.append(model(rows(wave, FEATURES)[None])[0])
    mean = torch.cat(layers).mean(0)
    return [F.normalize(layer - mean, dim=1) for layer in layers]


def _cheapest_paths(distances: Tensor) -> Tensor:
    """(N, R, T) -> (N, R): the take's row for each row of the template. A path may begin and end anywhere."""
    n_rows = distances.shape[2]
    totals = distances[:, 0]  # (N, T): of the cheapest path so far that is at each row
    steps = []
    for row_distances in distances.unbind(1)[1:]:
        arrivals = [
            F.pad(totals, (step, 0), value=torch.inf)[:, :n_rows] + cost for step, cost in enumerate(STEP_COSTS)
        ]
        cheapest, step = torch.stack(arrivals).min(0)
        totals = cheapest + row_distances
        steps.append(step)

    path = [totals.argmin(1, keepdim=True)]
    for step in reversed(steps):
        path.append(path[-1] - step.gather(1, path[-1]))
    return torch.cat(path[::-1], 1)
