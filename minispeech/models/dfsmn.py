"""DFSMN for far-field keyword spotting, with its loss and decoder.

Zhang et al. 2018, "Deep-FSMN for Large Vocabulary Continuous Speech Recognition", with the channel
selection of ModelScope's far-field keyword model (V2). Departures: `residual` adds a skip round each
unit, the inputs are standardised inside the model, and `keyword_scores` replaces a closed decoder.

Axes: B batch, T frames, C microphones, F features, P memory width, K keywords, S states of a keyword.
Class 0 is filler, and state s of keyword k is class 1 + k·S + s.

>>> model = DFSMN(n_classes=1 + 2 * 4)
>>> logits = model(torch.randn(3, 50, 2, 120))
>>> loss = frame_loss(logits, torch.randint(9, (3, 50)))
>>> scores, starts = keyword_scores(logits[0].log_softmax(-1), n_states=4)
>>> tuple(logits.shape), tuple(scores.shape)
((3, 50, 9), (50, 2))
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["DFSMN", "PRESETS", "detection_loss", "frame_loss", "keyword_scores"]

MAX_GAP_ROWS = 12  # between two states of a keyword, in training and in detection
PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(width=152, memory_width=80, left=6, right=1, n_units=5, select_after=0, residual=True),
    "paper": dict(width=144, memory_width=68, left=16, right=1, n_units=5, select_after=4, residual=False),
}


class Unit(nn.Module):
    """Shrink, add a learnt filter over time for each dimension, expand."""

    present: Tensor

    def __init__(self, width: int, memory_width: int, left: int, right: int, residual: bool) -> None:
        super().__init__()
        self.left, self.right, self.residual = left, right, residual
        self.shrink = nn.Linear(width, memory_width, bias=False)
        self.taps = nn.Parameter(torch.randn(memory_width, 1, left + right) / (3 * (left + right)) ** 0.5)
        self.expand = nn.Linear(memory_width, width)
        itself = torch.eye(left + right)[left - 1]  # the taps that pass the present frame through
        self.register_buffer("present", itself, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, width) -> the same."""
        shrunk = F.pad(self.shrink(x), (0, 0, self.left - 1, self.right))
        kernel = (self.taps + self.present)[..., None]
        # Laid out as a channels-last image, one pixel wide, which needs no copy and has the quickest CPU kernel.
        memory = F.conv2d(shrunk[:, :, None].permute(0, 3, 1, 2), kernel, groups=len(kernel))
        y = self.expand(memory.permute(0, 2, 3, 1).flatten(1, 2)).relu()
        return x + y if self.residual else y

    def stream(self, x: Tensor, real: Tensor, past: Tensor, waiting: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`forward` on (T, C, width), `right` frames late. Frames that are not `real` stand for its zero padding."""
        # On a few frames the time goes in calls, so there is no convolution, and the layers' weights are used directly.
        count, expand = x.shape[0], self.expand
        shrunk, delayed = torch.cat([past, F.linear(x, self.shrink.weight) * real]), torch.cat([waiting, x])
        memory = torch.linalg.vecdot(shrunk.unfold(0, self.left + self.right, 1), (self.taps + self.present).squeeze(1))
        y = F.linear(memory, expand.weight, expand.bias).relu_()
        return delayed[:count] + y if self.residual else y, shrunk[count:], delayed[count:]


class DFSMN(nn.Module):
    mean: Tensor
    std: Tensor

    def __init__(
        self,
        n_features: int = 120,
        n_classes: int = 5,
        width: int = 128,
        memory_width: int = 64,
        left: int = 20,  # frames of memory, the present one included
        right: int = 1,  # frames of look-ahead in each unit
        n_units: int = 5,
        select_after: int = 0,  # the microphones merge after this unit
        residual: bool = False,
    ) -> None:
        super().__init__()
        if not 0 <= select_after < n_units or left < 1:
            raise ValueError(f"select_after must be from 0 to {n_units - 1}, and left at least 1")
        self.select_after, self.delay = select_after, n_units * right
        self.register_buffer("mean", torch.zeros(n_features))
        self.register_buffer("std", torch.ones(n_features))
        self.input = nn.Linear(n_features, width)
        self.units: Any = nn.ModuleList(Unit(width, memory_width, left, right, residual) for _ in range(n_units))
        self.decision = nn.Linear(width, n_classes)

    def forward(self, features: Tensor) -> Tensor:
        """(B, T, C, F) -> logits (B, T, classes). All microphones share the weights."""
        x = self.input((features.transpose(1, 2).flatten(0, 1) - self.mean) / self.std).relu()  # (B·C, T, width)
        for index, unit in enumerate(self.units):
            x = unit(x)
            if index == self.select_after and features.shape[2] > 1:
                x = x.unflatten(0, (len(features), -1)).amax(1)
        return self.decision(x)

    def empty_cache(self, channels: int) -> list[Tensor]:
        cache = [self.mean.new_zeros(self.delay, 1, 1)]  # which of the latest frames were real
        for index, unit in enumerate(self.units):
            mics = channels if index <= self.select_after else 1
            memory_width, width = unit.shrink.weight.shape
            cache += [
                self.mean.new_zeros(unit.left - 1 + unit.right, mics, memory_width),
                self.mean.new_zeros(unit.right, mics, width),
            ]
        return cache

    def stream(self, features: Tensor, real: Tensor, cache: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
        """(T, C, F) -> (T, classes): the logits of `forward`, `self.delay` frames late, and the next cache.

        `real` (T,) is 1 for audio. To get the last logits out, send `self.delay` more frames with `real` 0.
        """
        count, real = features.shape[0], torch.cat([cache[0], real.view(-1, 1, 1)])
        x = self.input((features - self.mean) / self.std).relu()
        new_cache = [real[count:]]
        for index, unit in enumerate(self.units):
            late = self.delay - index * unit.right
            x, *kept = unit.stream(x, real[late : late + count], *cache[1 + 2 * index : 3 + 2 * index])
            if index == self.select_after and features.shape[1] > 1:
                x = x.amax(1, keepdim=True)
            new_cache += kept
        return self.decision(x.squeeze(1)), new_cache


def frame_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """Cross-entropy over frames. Those labelled -100 do not count."""
    return F.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


def keyword_scores(log_posteriors: Tensor, n_states: int, max_gap: int = MAX_GAP_ROWS) -> tuple[Tensor, Tensor]:
    """(..., T, classes) -> scores and start frames, both (..., T, K), of each keyword ending at each frame.

    A score is the best geometric mean of one posterior from each state, the states in order and at most
    `max_gap` frames apart. So it depends on the last (S - 1)·max_gap frames and no others.
    """
    states = log_posteriors[..., 1:].mT.unflatten(-2, (-1, n_states))  # (..., K, S, T)
    best = states[..., 0, :]
    starts = frames = torch.arange(best.shape[-1], device=best.device).expand(best.shape)
    for state in range(1, n_states):
        earlier, offset = F.pad(best, (max_gap, -1), value=-torch.inf).unfold(-1, max_gap, 1).max(-1)
        best = earlier + states[..., state, :]
        starts = starts.gather(-1, (frames - max_gap + offset).clamp(min=0))
    return (best / n_states).exp().mT, starts.mT


def spoken(labels: Tensor, n_classes: int, n_states: int) -> Tensor:
    """(B, T) -> (B, K): the keywords whose last state is among a scene's labels."""
    return (labels[..., None] == torch.arange(n_states, n_classes, n_states, device=labels.device)).any(1)


def detection_loss(logits: Tensor, labels: Tensor, n_states: int) -> Tensor:
    """Binary cross-entropy of each keyword's best score in a scene.

    Frame loss spends itself on state boundaries; this works on the one path that would miss or falsely fire.
    A false alarm weighs five misses, since keywords are far rarer in use than in training.
    """
    best = keyword_scores(logits.float().log_softmax(2), n_states)[0].amax(1).clamp(1e-12, 1 - 1e-6)  # (B, K)
    return -torch.where(spoken(labels, logits.shape[2], n_states), best.log(), 5 * (1 - best).log()).sum(1).mean()
