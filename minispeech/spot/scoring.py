"""Score a detector on labelled recordings: misses, false alarms, and which keyword it takes for which."""

import bisect
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from .. import audio
from ..data.corpus import Utterance, read_corpus
from ..data.corpus.scoring import warn_of_omissions
from ..data.kws.keywords import signature
from ..data.kws.labels import is_unlabelled, keywords_in
from ..data.kws.repeats import is_one_word, split_repeats
from ..errors import InputError, warn
from .detector import Detector
from .intervals import rate_interval, share_interval
from .peaks import Peak, fire, peak_times, timed_peaks
from .spotter import Spotter

SWEEP = [*(n / 20 for n in range(2, 19)), 0.93, 0.95, 0.97, 0.98, 0.99]  # the thresholds of the DET curve
FILES_TO_JUDGE_A_FOLDER = 20
ENOUGH_HOURS = 1.0  # below this, the rate of false alarms gets a warning


class Span(NamedTuple):
    """Where a keyword is said, in seconds from the start of its recording."""

    keyword: str
    start_s: float
    end_s: float


@dataclass
class _Tally:
    """The errors at one setting of the thresholds, by keyword."""

    thresholds: Mapping[str, float]
    misses: Counter[str] = field(default_factory=Counter)
    false_alarms: Counter[str] = field(default_factory=Counter)

    def add(self, peaks: Sequence[Peak], span_of: Mapping[Peak, Span], spans: Sequence[Span]) -> None:
        """Count one recording. A second event for one utterance is a false alarm."""
        found = set()
        for peak in fire(peaks, self.thresholds):
            span = span_of.get(peak)
            if span and span.keyword == peak.keyword and span not in found:
                found.add(span)
            else:
                self.false_alarms[peak.keyword] += 1
        self.misses.update(span.keyword for span in spans if span not in found)

    def scores(self, keywords: Sequence[str], positives: Counter[str], hours: float) -> dict[str, Any]:
        n_said = sum(positives[keyword] for keyword in keywords)
        misses = sum(self.misses[keyword] for keyword in keywords)
        false_alarms = sum(self.false_alarms[keyword] for keyword in keywords)
        return dict(
            miss_percent=100 * misses / n_said if n_said else None,
            false_alarms=false_alarms,
            false_alarms_per_hour=false_alarms / hours,
            miss_percent_interval=_percent_interval(misses, n_said),
            false_alarms_per_hour_interval=list(rate_interval(false_alarms, hours)),
        )


def evaluate(detector: Detector, data: str | Path, *negatives: str | Path) -> dict[str, Any]:
    """Misses and false alarms at the detector's thresholds; under `det`, the same at a range of others.

    Each rate has a 95% interval beside it. `accuracy_percent` and `confusions` are of the likeliest keyword in each
    utterance of one, whatever the thresholds. `training_files` counts the recordings that training also heard.
    Audio is read in blocks, so a recording may be of any length.
    """
    spotter = detector._spotter
    in_use = _Tally(detector.thresholds)
    sweep = [_Tally(dict.fromkeys(detector.keywords, threshold)) for threshold in SWEEP]
    positives: Counter[str] = Counter()
    confusions: dict[str, Counter[str]] = {keyword: Counter() for keyword in detector.keywords}
    seconds = 0.0
    heard_in_training = []

    for utterance, keyword in _labelled(Path(data), negatives, detector.keywords):
        repeats = split_repeats(utterance) if keyword else []
        floor = 0.0 if keyword else min(SWEEP[0], *detector.thresholds.values())
        try:
            peaks, length_s = _listen(spotter, utterance, floor)
        except InputError as error:
            warn(f"skipped {error}")
            continue
        seconds += length_s
        spans = [_span(keyword, repeat, utterance, length_s) for repeat in repeats] if keyword else []
        span_of = _place(spotter, peaks, spans, length_s)
        for tally in (in_use, *sweep):
            tally.add(peaks, span_of, spans)
        positives.update(span.keyword for span in spans)
        likeliest = {span_of[peak]: peak.keyword for peak in sorted(span_of, key=lambda peak: peak.score)}
        for span, taken_for in likeliest.items():
            confusions[span.keyword][taken_for] += 1
        if spotter.recordings and any(signature(part) in spotter.recordings for part in [utterance, *repeats]):
            heard_in_training.append(utterance.path)

    if not seconds:
        raise InputError(f"{data}: no usable audio")
    hours = seconds / 3600
    n_said = positives.total()
    n_right = sum(confusions[keyword][keyword] for keyword in detector.keywords)
    scores = in_use.scores(detector.keywords, positives, hours) | dict(
        hours=hours,
        positives=n_said,
        training_files=None if spotter.recordings is None else len(heard_in_training),
        accuracy_percent=100 * n_right / n_said if n_said else None,
        accuracy_percent_interval=_percent_interval(n_right, n_said),
        confusions={keyword: dict(taken_for.most_common()) for keyword, taken_for in confusions.items()},
        keywords={
            keyword: dict(threshold=threshold, **in_use.scores([keyword], positives, hours))
            for keyword, threshold in detector.thresholds.items()
        },
        det=[
            dict(threshold=threshold, **tally.scores(detector.keywords, positives, hours))
            for threshold, tally in zip(SWEEP, sweep, strict=True)
        ],
    )
    _warn_of_limits(scores, data, heard_in_training)
    return scores


def _labelled(
    data: Path, negatives: Sequence[str | Path], keywords: Sequence[str]
) -> list[tuple[Utterance, str | None]]:
    """The recordings to score, each with its keyword or None."""
    labelled: list[tuple[Utterance, str | None]] = []
    for index, path in enumerate([data, *negatives]):
        corpus = read_corpus(path)
        warn_of_omissions(corpus)
        found = keywords_in(corpus, keywords)
        utterances = [utterance for utterance in corpus.test_part() if utterance in found]
        may_be_the_word = index == 0 and len(keywords) == 1 and is_unlabelled(corpus) and not any(found.values())
        if may_be_the_word and _are_words(utterances):
            warn(f"{path}: taken for recordings of {keywords[0]!r}, as in training; give other audio as --negatives")
            found = dict.fromkeys(utterances, keywords[0])
        labelled += [(utterance, found[utterance]) for utterance in utterances]
    return labelled


def _are_words(utterances: Sequence[Utterance]) -> bool:
    """Whether most of the recordings hold a word or its repeats, as training demands, and not running speech."""
    sample = utterances[:FILES_TO_JUDGE_A_FOLDER]
    words = [utterance for utterance in sample if is_one_word(split_repeats(utterance)[0])]
    return 2 * len(words) >= len(sample)


def _listen(spotter: Spotter, utterance: Utterance, floor: float) -> tuple[list[Peak], float]:
    """A recording's peaks, and its seconds."""
    blocks = audio.blocks(utterance.path, utterance.start_s, utterance.end_s)
    found = list(timed_peaks(spotter, blocks, audio.sample_rate(utterance.path), floor))
    peaks = [peak for new_peaks, _ in found for peak in new_peaks]
    _, seconds = found[-1]
    return peaks, seconds


def _span(keyword: str, repeat: Utterance, recording: Utterance, length_s: float) -> Span:
    end_s = length_s if repeat.end_s is None else repeat.end_s - recording.start_s
    return Span(keyword, repeat.start_s - recording.start_s, end_s)


def _place(spotter: Spotter, peaks: Sequence[Peak], spans: Sequence[Span], length_s: float) -> dict[Peak, Span]:
    """The span in which each peak has its middle, for those that lie in one."""
    span_of = {}
    for peak in peaks:
        middle_s = sum(peak_times(spotter, peak, length_s)) / 2
        index = bisect.bisect_right(spans, middle_s, key=lambda span: span.start_s) - 1
        if index >= 0 and middle_s <= spans[index].end_s:
            span_of[peak] = spans[index]
    return span_of


def _percent_interval(count: int, total: int) -> list[float] | None:
    return [100 * share for share in share_interval(count, total)] if total else None


def _warn_of_limits(scores: Mapping[str, Any], data: str | Path, heard_in_training: Sequence[Path]) -> None:
    if not scores["positives"]:
        warn(f"{data}: no folder is named after a keyword, so every detection counts as a false alarm")
    if heard_in_training:
        warn(
            f"training also heard {len(heard_in_training)} of these recordings, such as {heard_in_training[0]}; "
            "the scores are too good, so make new recordings to test on"
        )
    if scores["hours"] < ENOUGH_HOURS:
        low, high = scores["false_alarms_per_hour_interval"]
        warn(
            f"{60 * scores['hours']:.1f} minutes of audio show only that the false alarms are between {low:,.1f} and "
            f"{high:,.1f} an hour; add hours of --negatives"
        )
