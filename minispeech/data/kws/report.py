"""What a finished run can promise, in plain words."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ... import checkpoint
from ...metrics import rate_interval, share_interval
from .keywords import Sounds
from .scenes import Scenes

HARDLY_FIRES = 0.999  # few true keywords score above this
MANY_RECORDINGS = 100  # of a keyword
FEW_MISSES_PERCENT = 5
FEW_STEPS = 500  # a budget in minutes can go on reading the audio, and leave no more than this
MIN_SPEECH_HOURS = 0.05  # less held-out speech than this says nothing of conversation


def threshold_warnings(thresholds: Mapping[str, float]) -> list[str]:
    """A line for each threshold that is too near to 1 to be of use."""
    return [
        f"the threshold of {keyword!r} is {threshold:.4f}, so it will hardly ever fire; look for the word among the "
        "negatives, train again with more of them or a larger --false-alarms, or give spot a --threshold"
        for keyword, threshold in thresholds.items()
        if threshold >= HARDLY_FIRES
    ]


def report(path: str | Path, train_set: Scenes, valid_set: Scenes, *, false_alarms: float) -> str:
    """The misses and false alarms to expect of a checkpoint, the audio that this rests on, and what would help most.

    The scenes are those of its run, and `false_alarms` is the rate an hour that its thresholds were set for.
    """
    state = checkpoint.load(path, "kws")
    scores = state["scores"]
    thresholds = state["extra"]["thresholds"]
    n_held_out = sum(len(clips) for clips in valid_set.sounds.keywords)
    speech_hours = min(valid_set.sounds.speech_hours, valid_set.hours)
    lines = [
        f"What to expect of {path}:",
        f"  Misses: {_misses(scores['miss_percent'], n_held_out)}",
        f"  False alarms: {_false_alarms(scores, false_alarms, speech_hours, valid_set.hours)}",
        f"  What would help most: {_advice(scores, train_set.sounds, false_alarms, speech_hours)}",
    ]
    if state["step"] < FEW_STEPS:
        lines.append(f"warning: it is from step {state['step']}, too early to judge; first give it a longer budget")
    lines += [f"warning: {line}" for line in threshold_warnings(thresholds)]
    return "\n".join(lines)


def _misses(miss_percent: float, n_recordings: int) -> str:
    if not miss_percent >= 0:  # NaN
        return "unknown, since no held-out scene had a keyword in it; raise --valid-batches."
    # Each recording is in many scenes, so the recordings, not the scenes, limit what is known of new ones.
    low, high = share_interval(miss_percent / 100 * n_recordings, n_recordings)
    recordings = "1 held-out recording" if n_recordings == 1 else f"{n_recordings} held-out recordings"
    return (
        f"{miss_percent:.0f}% in noisy, echoing rooms, and fewer in quiet ones. That rests on {recordings}, "
        f"so the truth may be from {low:.0%} to {high:.0%}; other voices and microphones are missed more."
    )


def _false_alarms(scores: Mapping[str, Any], wanted: float, speech_hours: float, scene_hours: float) -> str:
    if speech_hours < MIN_SPEECH_HOURS:
        return (
            f"unknown, and perhaps hundreds an hour in conversation, since only {3600 * speech_hours:.0f} s of other "
            "speech were held out to set the thresholds."
        )
    # The same speech in another room is no new evidence, so the count is scaled down to the speech that there is.
    count = round(scores.get("false_alarms", wanted * scene_hours) * speech_hours / scene_hours)
    _, high = rate_interval(count, speech_hours)
    return (
        f"the thresholds are set for {wanted:g} an hour. That rests on {60 * speech_hours:.0f} minutes of held-out "
        f"speech, which cannot rule out {high:.0f} an hour; other languages, music and television may give more."
    )


def _advice(scores: Mapping[str, Any], sounds: Sounds, wanted: float, speech_hours: float) -> str:
    fewest = min(len(clips) for clips in sounds.keywords)
    misses_often = not scores["miss_percent"] < FEW_MISSES_PERCENT
    if "speech" in sounds.from_stock or speech_hours < MIN_SPEECH_HOURS or wanted * speech_hours < 0.5:
        return "some hours of speech without the keywords, as --negatives."
    if "noise" in sounds.from_stock or not sounds.noise:
        return "recordings of the noise where it will listen, as --noise."
    if fewest < MANY_RECORDINGS:
        return f"more than {fewest} training recordings of each keyword, by those who will say it, on its microphone."
    if misses_often:
        return "a longer run, or a larger --false-alarms if some more would not matter."
    return "its own false alarms: collect them with spot --save, and give them back as --hard-negatives."
