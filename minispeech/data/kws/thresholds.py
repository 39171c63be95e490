"""Choose a threshold from the scores of audio that holds no keyword."""

import math

import numpy as np
import torch

MIN_THRESHOLD = 0.5
TAIL_SCORES = 16  # the highest scores that the fit rests on


def calibrate(negative_scores: np.ndarray, allowed_alarms: float, *, lowest: float = MIN_THRESHOLD) -> float:
    """The threshold at which as many fresh scenes as gave `negative_scores` are expected to give `allowed_alarms`.

    The few highest scores alone would make it a lottery. So the top of their logits is taken to fall off
    exponentially, and the threshold is read from that fit (the peaks-over-threshold method). It is at least `lowest`.
    """
    logits = torch.logit(torch.as_tensor(negative_scores).double(), eps=1e-6)
    ranked = logits.sort(descending=True).values
    count = min(max(TAIL_SCORES, math.ceil(allowed_alarms)), len(ranked) - 1)
    if count < 1:
        return lowest
    base = ranked[count]
    mean_excess = (ranked[:count] - base).mean()
    # log((count + 1) / allowed_alarms) if the fit were exact; this also allows for its being made from few scores.
    multiple = count * (((count + 1) / allowed_alarms) ** (1 / count) - 1)
    threshold = torch.sigmoid(base + multiple * mean_excess)
    return max(float(threshold), lowest)
