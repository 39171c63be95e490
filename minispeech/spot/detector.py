"""Find keywords in a stream or a recording."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np

from .. import audio
from ..data.kws.frontend import row_span
from ..data.kws.labels import plain
from ..errors import InputError
from .peaks import HOLD_ROWS, Peak, PeakStream, fire, offline_peaks, peak_times, timed_peaks
from .spotter import load


class Event(NamedTuple):
    """A keyword, the seconds at which it starts and ends, and its score from 0 to 1."""

    keyword: str
    start: float
    end: float
    score: float


class Detector:
    """Push audio in chunks of any size and get events; `flush` at the end. Memory does not grow.

    `thresholds` overrides the checkpoint's: one number for all keywords, or a mapping for some.
    A dead channel is ignored, and the channels' phases do not matter.
    """

    def __init__(
        self, path: str | Path, device: str = "cpu", *, thresholds: float | Mapping[str, float] | None = None
    ) -> None:
        self._spotter = load(path, device)
        self.keywords = self._spotter.keywords
        self.thresholds = dict(self._spotter.thresholds)
        if thresholds is not None and not isinstance(thresholds, Mapping):
            thresholds = dict.fromkeys(self.keywords, thresholds)
        by_name = {plain(keyword): keyword for keyword in self.keywords}
        for name, value in (thresholds or {}).items():
            if plain(name) not in by_name:
                raise InputError(f"{path}: no keyword {name!r}; choose from {', '.join(self.keywords)}")
            if not 0 < value <= 1:
                raise InputError(f"threshold {value} for {name!r}: scores run from 0 to 1")
            self.thresholds[by_name[plain(name)]] = float(value)
        self.reset()

    @property
    def latency_s(self) -> float:
        """From the peak of a keyword's score, in its last state, to the event."""
        hop, span = row_span(self._spotter.settings)
        waited_rows = self._spotter.model.delay + HOLD_ROWS
        return (waited_rows * hop + span / 2) / self._spotter.settings.rate

    def reset(self) -> None:
        """Forget all audio, and count time from 0 again."""
        self._stream: PeakStream | None = None
        self._origin_s = 0.0  # when that stream began
        self._fired_row = -1  # where its last event ended

    def push(self, wave: np.ndarray, rate: int = 16000) -> list[Event]:
        """`wave` is (samples,) or (samples, channels). A new rate or channel count ends any keyword under way."""
        wave = audio.as_wave(wave, rate)
        if not len(wave):
            return []
        events = []
        if self._stream and (self._stream.rate, self._stream.channels) != (rate, wave.shape[1]):
            now_s = self._origin_s + self._stream.heard_s
            events = self.flush()
            self._origin_s = now_s
        self._stream = self._stream or PeakStream(self._spotter, rate, wave.shape[1])
        peaks = self._stream.push(wave, self._floor)
        return events + self._fire(peaks, self._stream.heard_s)

    def flush(self) -> list[Event]:
        """End the stream: give the events still held back, and reset."""
        events = self._fire(self._stream.finish(self._floor), self._stream.heard_s) if self._stream else []
        self.reset()
        return events

    def __call__(self, wave: np.ndarray, rate: int = 16000) -> list[Event]:
        """The offline pass: all the events of one recording. It leaves a stream under way alone."""
        wave = audio.as_wave(wave, rate)
        resampled = audio.resample(wave, rate, self._spotter.settings.rate)
        peaks = offline_peaks(self._spotter, resampled, self._floor)
        return [self._event(peak, heard_s=len(wave) / rate) for peak in fire(peaks, self.thresholds)]

    def stream(self, waves: Iterable[np.ndarray], rate: int) -> Iterator[Event]:
        """The events of a recording that arrives in pieces, each as soon as it is known."""
        self.reset()
        for wave in waves:
            yield from self.push(wave, rate)
        yield from self.flush()

    def best(self, wave: np.ndarray | Iterator[np.ndarray], rate: int = 16000) -> Event | None:
        """The likeliest keyword in a recording, whatever the thresholds; None if it is too short to hold one.

        `wave` is an array, or an iterator over its pieces. This leaves a stream under way alone.
        """
        pieces = wave if isinstance(wave, Iterator) else [wave]
        best = None
        best_score = -1.0  # an event's own is rounded
        for peaks, heard_s in timed_peaks(self._spotter, pieces, rate, floor=0.0):
            for peak in peaks:
                if peak.score > best_score:
                    best = self._event(peak, heard_s)
                    best_score = peak.score
        return best

    @property
    def _floor(self) -> float:
        return min(self.thresholds.values())

    def _fire(self, peaks: list[Peak], heard_s: float) -> list[Event]:
        fired = fire(peaks, self.thresholds, self._fired_row)
        if fired:
            self._fired_row = fired[-1].last
        return [self._event(peak, heard_s, self._origin_s) for peak in fired]

    def _event(self, peak: Peak, heard_s: float, origin_s: float = 0.0) -> Event:
        start_s, end_s = peak_times(self._spotter, peak, heard_s)
        return Event(peak.keyword, round(origin_s + start_s, 3), round(origin_s + end_s, 3), round(peak.score, 4))
