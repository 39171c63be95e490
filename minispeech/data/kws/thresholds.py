"""Choose a keyword's threshold from held-out scenes, and say in plain words what a finished run can promise."""

import math
from typing import Any

import torch
from torch import Tensor

from ...metrics import rate_interval, share_interval
from .recordings import Sounds

TAIL_SCORES = 32  # the highest scores that the fit rests on
HARDLY_FIRES = 0.999  # few true keywords score above this
BUNDLED_MARGIN = 2  # new speech gives up to this many times the false alarms of the coarse, bundled speech
FEW_STEPS = 500
MIN_SPEECH_HOURS = 0.05  # less held-out speech than this says nothing of conversation
MANY_POSITIVES = 100  # of a keyword
FEW_MISSES_PERCENT = 5


def lowest_threshold(train: Sounds, held: Sounds) -> float:
    """`calibrate` is trusted below 0.5 only with a base, many positives, and 15 minutes of held-out speech."""
    return 0.2 if train.marks and not train.has_few_positives and held.speech_hours >= 0.25 else 0.5


def aimed_rate(false_alarms: float, held: Sounds) -> float:
    """The false alarms an hour to allow in the held-out scenes, so that new speech gives `false_alarms`."""
    return false_alarms if set(held.speech) <= set(held.own()) else false_alarms / BUNDLED_MARGIN


def calibrate(negative_scores: Tensor, allowed_alarms: float, lowest: float) -> float:
    """The threshold at which as many fresh scenes as gave `negative_scores` are expected to give `allowed_alarms`.

    The few highest scores alone would make it a lottery. So the top of their logits is taken to fall off
    exponentially, and the threshold is read from that fit (the peaks-over-threshold method). It is at least `lowest`.
    """
    ranked, _ = negative_scores.double().logit(eps=1e-6).sort(descending=True)
    count = min(max(TAIL_SCORES, int(allowed_alarms) + 1), len(ranked) - 1)
    if count < 1:
        return lowest
    mean_excess = ranked[:count].mean() - ranked[count]
    # log((count + 1) / allowed_alarms) if the fit were exact; this also allows for its being made from few scores.
    multiple = count * (((count + 1) / allowed_alarms) ** (1 / count) - 1)
    return max(torch.sigmoid(ranked[count] + multiple * mean_excess).item(), lowest)


def report(state: dict[str, Any], train: Sounds, held: Sounds, scene_hours: float, false_alarms: float) -> str:
    """The misses and false alarms to expect of a checkpoint, the audio that this rests on, and what would help most.

    Its thresholds were set for `false_alarms` an hour, on `scene_hours` of scenes that were made of `held`.
    """
    # Each recording is in many scenes, so the recordings, not the scenes, limit what is known of new ones.
    miss_percent = state["scores"]["miss_percent"]
    n_held = sum(map(len, held.positives))
    misses = f"{miss_percent:.0f}% in noisy, echoing rooms, and fewer in quiet ones. "
    if math.isnan(miss_percent):
        misses = "unknown, since no held-out scene had a keyword in it; raise --valid-batches"
    elif all(held.positives):
        low, high = share_interval(miss_percent / 100 * n_held, n_held)
        misses += (
            f"With {n_held} of the recordings held out, the truth may be from {low:.0%} to {high:.0%}; "
            "other voices and microphones are missed more"
        )
    else:
        misses += "That rests on synthetic voices only, and real people may be missed more"

    # Nor is the same speech in another room new evidence, so the count is scaled down to the speech that there is.
    hours = min(held.speech_hours, scene_hours)
    alarms = "unknown, and perhaps hundreds an hour in conversation, since hardly any speech was held out"
    if hours >= MIN_SPEECH_HOURS:
        _, high = rate_interval(round(state["scores"]["false_alarms"] * hours / scene_hours), hours)
        alarms = (
            f"the thresholds are set for {false_alarms:g} an hour. That rests on {60 * hours:.0f} minutes of held-out "
            f"speech, which cannot rule out {high:.0f} an hour; other languages, music and television may give more"
        )

    own = train.own()
    remedies = {  # each with whether it is called for, the most useful first
        "a longer run: this one is too short to judge": state["step"] < FEW_STEPS,
        "some hours of speech without the keywords, as --negatives": false_alarms * hours < 0.5,
        "recordings of the noise where it will listen, as --noise": not any(clips in own for clips in train.noise),
        "more recordings of each keyword, by those who will say it": min(map(len, train.positives)) < MANY_POSITIVES,
        "a longer run, or a larger --false-alarms": miss_percent >= FEW_MISSES_PERCENT,
        "its own false alarms: collect them with spot --save, and give them back as --hard-negatives": True,
    }
    thresholds = state["extra"]["thresholds"]
    lines = [
        f"thresholds: {', '.join(f'{value:.3f} for {keyword!r}' for keyword, value in thresholds.items())}",
        f"misses: {misses}",
        f"false alarms: {alarms}",
        f"what would help most: {next(filter(remedies.get, remedies))}",
    ]
    lines += [
        f"warning: {keyword!r} will hardly ever fire at its threshold of {threshold:.4f}; look for the word among the "
        "negatives, or train with more of them or a larger --false-alarms"
        for keyword, threshold in thresholds.items()
        if threshold >= HARDLY_FIRES
    ]
    return "\n".join(lines)
