"""DFSMN for far-field keyword spotting, with its losses and decoder.

Zhang et al. 2018, "Deep-FSMN for Large Vocabulary Continuous Speech Recognition" (arXiv:1803.05030). Each unit
projects its input h down, adds a learnt filter over time to each dimension, and expands again:

    p[t] = V h[t]                                                     the projection
    m[t] = p[t] + Σ a[i] ⊙ p[t - i] + Σ c[j] ⊙ p[t + j]               the memory block: 0 ≤ i ≤ N₁, 1 ≤ j ≤ N₂
    h'[t] = ReLU(U m[t] + d)                                          the next hidden layer

Here N₁ is `left` - 1 and N₂ is `right`. As in ModelScope's far-field keyword model (V2), every microphone goes
through the same first units, and an elementwise maximum then merges them.

Departures from the paper, as in V2: the filters' strides are 1, V has no bias, no skip joins one memory block to the
next, and one linear layer follows the last unit.
Departures from V2: `residual` adds a skip round each unit; the inputs are standardised inside the model; keywords
share no classes; `keyword_scores` replaces a closed decoder; and `detection_loss` is ours.

Axes: B batch, T frames, C microphones, F features, P memory width, K keywords, S states of a keyword.
Class 0 is filler, and state s of keyword k is class 1 + k·S + s.

>>> model = DFSMN(n_classes=1 + 2 * 4)
>>> logits = model(torch.randn(3, 50, 2, 120))
>>> loss = frame_loss(logits, torch.randint(9, (3, 50)))
>>> scores, starts = keyword_scores(logits[0].log_softmax(-1), n_states=4)
>>> tuple(logits.shape), tuple(scores.shape)
((3, 50, 9), (50, 2))
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(width=288, memory_width=128, left=6, right=1, n_units=7, select_after=0, residual=True),
    # ModelScope's V2:
    "paper": dict(width=144, memory_width=68, left=16, right=1, n_units=5, select_after=4, residual=False),
}
FILLER = 0
UNLABELLED = -100  # a frame that `frame_loss` leaves out
MIN_STD = 0.1  # so that a feature which never varies is not blown up
MAX_GAP = 12  # frames between two states of a keyword: 0.48 s at the scripts' 25 frames a second
FALSE_ALARM_WEIGHT = 5  # in misses: keywords are far rarer in use than in training
CERTAIN_LOG_ODDS = 20  # above this, 1 - p equals exp(-log odds) to nine digits


# The network


class Unit(nn.Module):
    """Projection, memory block and expansion."""

    def __init__(self, width: int, memory_width: int, left: int, right: int, residual: bool) -> None:
        super().__init__()
        self.left, self.right, self.residual = left, right, residual
        n_taps = left + right
        self.shrink = nn.Linear(width, memory_width, bias=False)  # V
        self.taps = nn.Parameter(torch.randn(memory_width, 1, n_taps) / math.sqrt(3 * n_taps))  # a, then c, in time
        self.expand = nn.Linear(memory_width, width)  # U and d

    def forward(self, h: Tensor) -> Tensor:
        """(B, T, width) -> the same."""
        p = self.shrink(h)  # (B, T, P)
        padded = F.pad(p, (0, 0, self.left - 1, self.right))  # zeros before and after the recording
        # The memory block is a depthwise convolution over time. As an image one pixel wide, p is already channels-last,
        # which needs no copy and has the quickest CPU kernel.
        image = padded[:, :, None].permute(0, 3, 1, 2)  # (B, P, padded T, 1)
        m = p + F.conv2d(image, self.taps[..., None], groups=len(self.taps)).squeeze(3).mT  # (B, T, P)
        out = self.expand(m).relu()
        return h + out if self.residual else out

    def stream(self, h: Tensor, real: Tensor, past_p: Tensor, past_h: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`forward` on (T, C, width), `right` frames late; then the next `past_p` and `past_h`.

        Frames that are not `real` (T, 1, 1) stand for the zero padding.
        """
        n_frames = h.shape[0]
        p = torch.cat([past_p, self.shrink(h) * real])
        h = torch.cat([past_h, h])  # the skip waits for the look-ahead too
        # On a few frames, a dot product costs less than setting up a convolution.
        windows = p.unfold(0, self.left + self.right, 1)  # (T, C, P, taps)
        m = windows[..., self.left - 1] + torch.linalg.vecdot(windows, self.taps.squeeze(1))  # (T, C, P)
        out = self.expand(m).relu()
        if self.residual:
            out = h[:n_frames] + out
        return out, p[n_frames:], h[n_frames:]


class DFSMN(nn.Module):
    """Labels each frame of any number of microphones as filler or as a state of a keyword.

    Call `standardize` before training. `delay` is the look-ahead, in frames.
    """

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        n_features: int = 120,
        n_classes: int = 5,
        width: int = 152,
        memory_width: int = 80,
        left: int = 6,  # frames of memory, the present one included
        right: int = 1,  # frames of look-ahead in each unit
        n_units: int = 5,
        select_after: int = 0,  # the microphones merge after this unit, counted from 0
        residual: bool = True,
    ) -> None:
        super().__init__()
        if not 0 <= select_after < n_units or left < 1:
            raise ValueError(f"select_after must be from 0 to {n_units - 1}, and left at least 1")
        self.select_after = select_after
        self.delay = n_units * right
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("std", torch.ones(n_features))
        self.input = nn.Linear(n_features, width)
        self.units: Any = nn.ModuleList(Unit(width, memory_width, left, right, residual) for _ in range(n_units))
        self.decision = nn.Linear(width, n_classes)

    def forward(self, features: Tensor) -> Tensor:
        """(B, T, C, F) -> logits (B, T, classes). All microphones share the weights."""
        _, _, n_mics, _ = features.shape
        x = features.transpose(1, 2).flatten(0, 1)  # (B·C, T, F)
        h = self._embed(x)  # (B·C, T, width)
        for index, unit in enumerate(self.units):
            h = unit(h)
            if index == self.select_after:
                h = h.unflatten(0, (-1, n_mics)).amax(1)  # (B, T, width): channel selection, as in `stream`
        return self.decision(h)

    def _embed(self, features: Tensor) -> Tensor:
        return self.input((features - self.mean) / self.std).relu()

    def standardize(self, sample: Tensor) -> None:
        """Set the mean and deviation by which inputs are standardised, from typical features (frames, F)."""
        self.mean.copy_(sample.mean(0))
        self.std.copy_(sample.std(0).clamp(min=MIN_STD))

    def empty_cache(self, channels: int) -> list[Tensor]:
        """The cache for the first call of `stream`: which of the latest frames were real, then two tensors a unit."""
        cache = [self.mean.new_zeros(self.delay, 1, 1)]
        for index, unit in enumerate(self.units):
            n_mics = channels if index <= self.select_after else 1
            past_p = self.mean.new_zeros(unit.left - 1 + unit.right, n_mics, unit.shrink.out_features)
            past_h = self.mean.new_zeros(unit.right, n_mics, unit.shrink.in_features)
            cache += [past_p, past_h]
        return cache

    def stream(self, features: Tensor, real: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """(T, C, F) -> (T, classes): the logits of `forward`, `self.delay` frames late, and the next cache.

        `real` (T,) is 1 for audio. To get the last logits out, send `self.delay` more frames with `real` 0.
        """
        n_frames, _, _ = features.shape
        pasts = iter(cache)
        real = torch.cat([next(pasts), real.view(-1, 1, 1)])  # (delay + T, 1, 1)
        next_cache = [real[n_frames:]]
        h = self._embed(features)  # (T, C, width)
        for index, unit in enumerate(self.units):
            first = self.delay - index * unit.right  # each unit runs `right` frames behind the one before it
            h, *past = unit.stream(h, real[first : first + n_frames], next(pasts), next(pasts))
            next_cache += past
            if index == self.select_after:
                h = h.amax(1, keepdim=True)  # (T, 1, width)
        return self.decision(h.squeeze(1)), next_cache


def frame_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy of logits (B, T, classes) against labels (B, T)."""
    return F.cross_entropy(_at_least_float32(logits).flatten(0, 1), labels.flatten(), ignore_index=UNLABELLED)


def _at_least_float32(x: Tensor) -> Tensor:
    return x.to(torch.promote_types(x.dtype, torch.float32))


# The classes. Nothing else knows their order.


def class_names(keywords: Sequence[str], n_states: int) -> list[str]:
    """A name for each class, in order: filler, then the states of each keyword in turn."""
    states = [f"{keyword} {state + 1}/{n_states}" for keyword in keywords for state in range(n_states)]
    return ["filler", *states]


def state_classes(keyword: int, n_states: int) -> range:
    """The classes of one keyword, counted from 0."""
    first = 1 + keyword * n_states
    return range(first, first + n_states)


def by_state(values: Any, n_states: int) -> Any:
    """A tensor or array (..., classes) -> (..., K, S), without the filler."""
    return values[..., 1:].reshape(*values.shape[:-1], -1, n_states)


def spoken(labels: Tensor, n_classes: int, n_states: int) -> Tensor:
    """(B, T) -> (B, K): the keywords whose last state is among a scene's labels."""
    last_states = torch.arange(n_states, n_classes, n_states, device=labels.device)  # (K,)
    return (labels[..., None] == last_states).any(1)


# Our decoder, and a loss on what it finds


def keyword_scores(log_posteriors: Tensor, n_states: int, max_gap: int = MAX_GAP) -> tuple[Tensor, Tensor]:
    """(..., T, classes) -> scores and start frames, both (..., T, K), of each keyword ending at each frame.

    A score is the best geometric mean of one posterior from each state, the states in order and at most
    `max_gap` frames apart. So it depends on the last (S - 1)·max_gap frames and no others.
    """
    totals, (starts, *_) = _viterbi(log_posteriors, n_states, max_gap)
    return (totals / n_states).exp().mT, starts.mT


def _viterbi(log_posteriors: Tensor, n_states: int, max_gap: int) -> tuple[Tensor, list[Tensor]]:
    """The best sum of log posteriors that ends at each frame, (..., K, T); and the frame of each state on that path."""
    totals, *later_states = by_state(log_posteriors, n_states).movedim(-3, -1).unbind(-2)
    frames = torch.arange(totals.shape[-1], device=totals.device).expand_as(totals)
    path = [frames]
    for state in later_states:
        padded = F.pad(totals, (max_gap, 0), value=-math.inf)[..., :-1]
        windows = padded.unfold(-1, max_gap, 1)  # (..., K, T, max_gap): frames t - max_gap to t - 1
        best_before, offset = windows.max(-1)
        totals = best_before + state
        before = (frames - max_gap + offset).clamp(min=0)
        path = [*(earlier.gather(-1, before) for earlier in path), frames]
    return totals, path


def detection_loss(logits: Tensor, labels: Tensor, n_states: int) -> Tensor:
    """Binary cross-entropy of each keyword's best score in a scene, for logits (B, T, classes) and labels (B, T).

    Frame loss spends itself on state boundaries; this works on the one path that would miss or falsely fire.
    A false alarm weighs `FALSE_ALARM_WEIGHT` misses.
    """
    logits = _at_least_float32(logits)
    n_scenes, _, n_classes = logits.shape

    # Find each keyword's best path.
    totals, paths = _viterbi(logits.detach().log_softmax(2), n_states, MAX_GAP)
    best_end = totals.argmax(2, keepdim=True)  # (B, K, 1)
    path = torch.cat([frames.gather(2, best_end) for frames in paths], 2)  # (B, K, S): frames

    # Score it by log odds, log p - log(1 - p), which stay exact where p itself rounds to 0 or 1.
    scenes = torch.arange(n_scenes, device=logits.device)[:, None, None]
    on_path = logits[scenes, path]  # (B, K, S, classes)
    classes = torch.arange(n_classes, device=logits.device)
    is_own = classes == by_state(classes, n_states)[..., None]  # (K, S, classes)
    own = on_path.where(is_own, 0).sum(3)
    others = on_path.masked_fill(is_own, -math.inf).logsumexp(3)
    log_odds = own - others  # (B, K, S)
    log_score = F.logsigmoid(log_odds).mean(2)

    # For log(1 - score): once every state is certain, raising all the log odds by x lowers it by x. Take that part out.
    excess = (log_odds.detach().amin(2) - CERTAIN_LOG_ODDS).relu()
    log_lowered_score = F.logsigmoid(log_odds - excess[..., None]).mean(2)
    false_alarm = excess - torch.log(-torch.expm1(log_lowered_score))

    said = spoken(labels, n_classes, n_states)  # (B, K)
    return torch.where(said, -log_score, FALSE_ALARM_WEIGHT * false_alarm).sum() / n_scenes
