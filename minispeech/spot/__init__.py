"""Keyword spotting from a checkpoint: a streaming detector, and its scores."""

from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import audio, checkpoint, pretrained
from ..data.corpus import Corpus, Utterance, each_usable, read_corpus
from ..data.kws.recordings import is_one_word, is_unlabelled, keywords_in, plain, signature, split_repeats
from ..errors import InputError, say, warn
from ..features import MelSettings
from ..metrics import rate_interval, share_interval
from ..models.dfsmn import DFSMN
from .peaks import Peak, PeakStream, fire

# The thresholds of the DET curve.
SWEEP = [0.1, 0.15, 0.2, 0.25, 0.3, 0.35, 0.4, 0.45, 0.5, 0.55, 0.6, 0.65, 0.7, 0.75, 0.8, 0.85, 0.9]
SWEEP += [0.93, 0.95, 0.97, 0.98, 0.99]
FILES_TO_JUDGE_A_FOLDER = 20


class Event(NamedTuple):
    """A keyword, the seconds at which it starts and ends, and its score from 0 to 1."""

    keyword: str
    start: float
    end: float
    score: float


def _event(peak: Peak, origin_s: float = 0.0) -> Event:
    return Event(peak.keyword, round(origin_s + peak.start, 3), round(origin_s + peak.end, 3), round(peak.score, 4))


class Detector:
    """Push audio in chunks of any size and get events; `flush` at the end. Memory does not grow.

    `thresholds` overrides the checkpoint's: one number for all keywords, or a mapping for some.
    A dead channel is ignored, and the channels' phases do not matter.
    Calling it, `stream` and `best` each take a whole recording, and leave the audio that was pushed alone.
    """

    def __init__(
        self, path: str | Path, device: str = "cpu", *, thresholds: float | Mapping[str, float] | None = None
    ) -> None:
        state = pretrained.load(path, "kws")
        config = state["config"]
        if "symbols" in config:
            raise InputError(f"{path}: a base, which knows no keyword; give it to train_kws.py as --init")
        self.model = checkpoint.build_model(DFSMN, state, path).to(device)
        with checkpoint.opening(path):
            self.settings = MelSettings(**config["features"])
            self.keywords: list[str] = config["keywords"]
            self.n_states: int = config["n_states"]
            self.thresholds: dict[str, float] = state["extra"]["thresholds"]
            self.training_signatures: list[int] | None = state["extra"].get("recordings")
        if thresholds is not None:
            self.set_thresholds(thresholds)
        self.reset()

    def set_thresholds(self, thresholds: float | Mapping[str, float]) -> None:
        if not isinstance(thresholds, Mapping):
            thresholds = dict.fromkeys(self.keywords, thresholds)
        by_name = {plain(keyword): keyword for keyword in self.keywords}
        for name, value in thresholds.items():
            keyword = by_name.get(plain(name))
            if not keyword:
                raise InputError(f"threshold for {name!r}: no such keyword; choose from {', '.join(self.keywords)}")
            if not 0 < value <= 1:
                raise InputError(f"threshold {value} for {name!r}: scores run from 0 to 1")
            self.thresholds[keyword] = float(value)

    def reset(self) -> None:
        """Forget all audio, and count time from 0 again."""
        self._pushed = self.peak_stream(self.settings.rate)
        self._origin_s = 0.0  # when that stream began
        self._fired_frame = -1  # where its last event ended

    def push(self, wave: np.ndarray, rate: int = 16000) -> list[Event]:
        """`wave` is (samples,) or (samples, channels). A new rate or channel count ends any keyword under way."""
        wave = audio.as_wave(wave, rate)
        events = []
        if len(wave) and (rate, wave.shape[1]) != (self._pushed.rate, self._pushed.channels):
            now_s = self._origin_s + self._pushed.heard_s
            events = self.flush()
            self._pushed = self.peak_stream(rate)
            self._origin_s = now_s
        return events + self._fire(self._pushed.push(wave, self._floor))

    def flush(self) -> list[Event]:
        """End the stream: give the events still held back, and reset."""
        events = self._fire(self._pushed.finish(self._floor))
        self.reset()
        return events

    def __call__(self, wave: np.ndarray, rate: int = 16000) -> list[Event]:
        """All the events of a recording."""
        return list(self.stream([wave], rate))

    def stream(self, waves: Iterable[np.ndarray], rate: int) -> Iterator[Event]:
        """The events of a recording that arrives in pieces, each as soon as it is known."""
        peaks = self.peak_stream(rate).run(waves, self._floor)
        return map(_event, fire(peaks, self.thresholds))

    def best(self, wave: np.ndarray | Iterator[np.ndarray], rate: int = 16000) -> Event | None:
        """The likeliest keyword in a recording or its pieces, whatever the thresholds; None if it is too short."""
        pieces = wave if isinstance(wave, Iterator) else [wave]
        peaks = self.peak_stream(rate).run(pieces, floor=0.0)
        best = max(peaks, key=lambda peak: peak.score, default=None)
        return best and _event(best)

    def peak_stream(self, rate: int) -> PeakStream:
        return PeakStream(self.model, self.settings, self.keywords, self.n_states, rate)

    @property
    def _floor(self) -> float:
        return min(self.thresholds.values())

    def _fire(self, peaks: list[Peak]) -> list[Event]:
        events = []
        for peak in fire(peaks, self.thresholds, self._fired_frame):
            self._fired_frame = peak.last
            events.append(_event(peak, self._origin_s))
        return events


# Scores


class _Heard(NamedTuple):
    """One recording, as a detector heard it."""

    keyword: str | None  # what is said in it
    repeats: list[Utterance]  # each time that it is said
    peaks: list[Peak]
    repeat_of: dict[Peak, Utterance]  # for the peaks that lie in one
    seconds: float
    in_training: bool


def _hear(detector: Detector, said: Mapping[Utterance, str | None], utterance: Utterance) -> _Heard:
    keyword = said[utterance]
    repeats = split_repeats(utterance) if keyword else []
    floor = 0.0 if keyword else min(*SWEEP, *detector.thresholds.values())
    blocks, rate = audio.stream(utterance.path, utterance.start_s, utterance.end_s)
    stream = detector.peak_stream(rate)
    peaks = list(stream.run(blocks, floor))

    repeat_of = {}
    for peak in peaks:
        middle_s = utterance.start_s + (peak.start + peak.end) / 2
        for repeat in repeats:
            if repeat.start_s <= middle_s <= (repeat.end_s or middle_s):
                repeat_of[peak] = repeat
    trained_on = detector.training_signatures or []
    in_training = any(signature(part) in trained_on for part in [utterance, *repeats])
    return _Heard(keyword, repeats, peaks, repeat_of, stream.heard_s, in_training)


def _percent(name: str, count: int, total: int) -> dict[str, Any]:
    """A percentage and its interval, or None for both if there is nothing to count."""
    if not total:
        return {name: None, f"{name}_interval": None}
    interval = [100 * share for share in share_interval(count, total)]
    return {name: 100 * count / total, f"{name}_interval": interval}


def _errors(
    recordings: Sequence[_Heard], thresholds: Mapping[str, float], keywords: Collection[str], hours: float
) -> dict[str, Any]:
    """The misses and false alarms of these keywords. A second event for one utterance is a false alarm."""
    n_said = misses = false_alarms = 0
    for heard in recordings:
        fired = [peak for peak in fire(heard.peaks, thresholds) if peak.keyword in keywords]
        hits = {heard.repeat_of.get(peak) for peak in fired if peak.keyword == heard.keyword} - {None}
        false_alarms += len(fired) - len(hits)
        if heard.keyword in keywords:
            n_said += len(heard.repeats)
            misses += len(heard.repeats) - len(hits)
    return dict(
        _percent("miss_percent", misses, n_said),
        false_alarms=false_alarms,
        false_alarms_per_hour=false_alarms / hours,
        false_alarms_per_hour_interval=rate_interval(false_alarms, hours),
    )


def _confusions(recordings: Sequence[_Heard], keywords: Sequence[str]) -> dict[str, Counter[str]]:
    """For each keyword, how often each was the likeliest where it was said."""
    confusions: dict[Any, Counter[str]] = {keyword: Counter() for keyword in keywords}
    for heard in recordings:
        rising = sorted(heard.repeat_of, key=lambda peak: peak.score)
        likeliest = {heard.repeat_of[peak]: peak.keyword for peak in rising}
        for keyword in likeliest.values():
            confusions[heard.keyword][keyword] += 1
    return confusions


def _holds_single_words(corpus: Corpus) -> bool:
    """Whether it is a flat folder of words and their repeats, as training takes, and not of running speech."""
    sample = corpus.utterances[:FILES_TO_JUDGE_A_FOLDER]
    words = [utterance for utterance in sample if is_one_word(split_repeats(utterance)[0])]
    return is_unlabelled(corpus) and 2 * len(words) >= len(sample)


def evaluate(detector: Detector, data: str | Path, *negatives: str | Path) -> dict[str, Any]:
    """Misses and false alarms at the detector's thresholds and (`det`) at a range of others; by `keywords` too.

    `data` is read as in training, in blocks. Each repeat in a file is one of the `positives`, and a second event in one
    is a false alarm. `accuracy_percent` and the counts `confusions[said][heard]` go by each one's likeliest keyword.
    `training_files` counts unconverted copies of training recordings. Each `..._interval` is for 95%: Wilson's for a
    share, and the exact Poisson one for a rate.
    """
    keywords = detector.keywords
    recordings = []
    for path in (data, *negatives):
        corpus = read_corpus(path)
        said = keywords_in(corpus, keywords)
        if path is data and len(keywords) == 1 and _holds_single_words(corpus):
            say(f"{data}: taken for recordings of the keyword, as in training; other audio goes in --negatives")
            said = dict.fromkeys(said, *keywords)
        corpus = replace(corpus, utterances=list(said))
        recordings += [heard for _, heard in each_usable(corpus, partial(_hear, detector, said))]

    hours = sum(heard.seconds for heard in recordings) / 3600
    n_said = sum(len(heard.repeats) for heard in recordings)
    n_in_training = sum(heard.in_training for heard in recordings)
    if not n_said:
        warn(f"{data}: no folder is named after a keyword, so every detection counts as a false alarm")
    if n_in_training:
        warn(f"training also heard {n_in_training} of these recordings, which flatters the scores; test on new ones")

    confusions = _confusions(recordings, keywords)
    n_right = sum(confusions[keyword][keyword] for keyword in keywords)
    n_choices = n_said if len(keywords) > 1 else 0  # a lone keyword is always the likeliest
    return dict(
        _errors(recordings, detector.thresholds, keywords, hours),
        hours=hours,
        positives=n_said,
        training_files=None if detector.training_signatures is None else n_in_training,
        **_percent("accuracy_percent", n_right, n_choices),
        confusions=confusions,
        keywords={
            keyword: dict(threshold=threshold, **_errors(recordings, detector.thresholds, [keyword], hours))
            for keyword, threshold in detector.thresholds.items()
        },
        det=[
            dict(threshold=threshold, **_errors(recordings, dict.fromkeys(keywords, threshold), keywords, hours))
            for threshold in SWEEP
        ],
    )
