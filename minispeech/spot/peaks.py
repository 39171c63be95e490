"""From audio to the peaks of the keywords' scores, and from peaks to those that fire."""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import audio
from ..data.kws.frontend import row_span, rows, without_dead_channels
from ..models.dfsmn import MAX_GAP_ROWS, by_state, keyword_scores
from .spotter import Spotter

HOLD_ROWS = 4  # a peak must beat the scores this many rows to each side
IMPOSSIBLE = -1e4  # the log posterior of rows outside the stream


class Peak(NamedTuple):
    keyword: str
    first: int  # the row of its first state
    last: int  # the row of its last state
    score: float


def fire(peaks: Iterable[Peak], thresholds: Mapping[str, float], fired_row: int = -1) -> list[Peak]:
    """One utterance fires once: a peak counts only if it starts after the end of the last one that did."""
    fired = []
    for peak in peaks:
        if peak.score >= thresholds[peak.keyword] and peak.first > fired_row:
            fired.append(peak)
            fired_row = peak.last
    return fired


def peak_times(spotter: Spotter, peak: Peak, heard_s: float) -> tuple[float, float]:
    """The seconds at which the word starts and ends: half a state beyond the rows of its first and last state."""
    hop, span = row_span(spotter.settings)
    state_rows = (peak.last - peak.first) / (spotter.n_states - 1)
    half_state = min(state_rows / 2, HOLD_ROWS)
    start_s = ((peak.first - half_state) * hop + span / 2) / spotter.settings.rate
    end_s = ((peak.last + half_state) * hop + span / 2) / spotter.settings.rate
    return max(start_s, 0), min(end_s, heard_s)


def history_rows(n_states: int) -> int:
    """The earlier rows that a peak depends on: the longest keyword, and the rows that it must beat on both sides."""
    return (n_states - 1) * MAX_GAP_ROWS + 2 * HOLD_ROWS


@torch.no_grad()
def offline_peaks(spotter: Spotter, wave: np.ndarray, floor: float) -> list[Peak]:
    """The peaks of at least `floor` in a whole recording (samples, channels), at the model's rate."""
    _, span = row_span(spotter.settings)
    if len(wave) < span:
        return []
    logits = spotter.model(_features(spotter, torch.tensor(wave.T))[None])[0]
    log_posteriors = logits.log_softmax(1).cpu().numpy()
    window = np.pad(log_posteriors, ((HOLD_ROWS, HOLD_ROWS), (0, 0)), constant_values=IMPOSSIBLE)
    return _find_peaks(spotter, window, first_row=-HOLD_ROWS, begin=HOLD_ROWS, floor=floor)


class PeakStream:
    """The peaks of `offline_peaks`, for audio of one format that arrives in pieces. Memory does not grow."""

    def __init__(self, spotter: Spotter, rate: int, channels: int) -> None:
        self.spotter = spotter
        self.rate = rate
        self.channels = channels
        self.heard_s = 0.0
        self._resampler = audio.Resampler(rate, spotter.settings.rate)
        self._samples = np.zeros((0, channels), np.float32)  # those that the next row begins with
        self._cache = spotter.model.empty_cache(channels)
        history = history_rows(spotter.n_states)
        self._recent = np.full((history, spotter.model.decision.out_features), IMPOSSIBLE, np.float32)
        self._first_row = -history - spotter.model.delay  # the row of _recent[0]

    def push(self, wave: np.ndarray, floor: float) -> list[Peak]:
        """The peaks of at least `floor` that are now certain. `wave` is float32 (samples, channels)."""
        peaks = []
        for start in range(0, len(wave), audio.BLOCK_SAMPLES):
            piece = wave[start : start + audio.BLOCK_SAMPLES]
            self.heard_s += len(piece) / self.rate
            peaks += self._decode(self._listen(self._resampler.push(piece)), floor)
        return peaks

    def finish(self, floor: float) -> list[Peak]:
        """The peaks that were still waiting for more audio."""
        parts = self._listen(self._resampler.push(self._samples[:0], last=True))
        model = self.spotter.model
        if model.delay:
            parts.append(self._advance(model.mean.expand(model.delay, self.channels, -1), real=0.0))
        parts.append(np.full_like(self._recent[:HOLD_ROWS], IMPOSSIBLE))
        return self._decode(parts, floor)

    def _listen(self, wave: np.ndarray) -> list[np.ndarray]:
        """The log posteriors that these samples complete, if any."""
        hop, span = row_span(self.spotter.settings)
        samples = np.concatenate([self._samples, wave])
        n_rows = max((len(samples) - span) // hop + 1, 0)
        self._samples = samples[n_rows * hop :]
        if not n_rows:
            return []
        # Not in inference mode: the window and filters are cached, and a later caller may need gradients through them.
        features = _features(self.spotter, torch.from_numpy(samples.T))
        return [self._advance(features, real=1.0)]

    @torch.inference_mode()
    def _advance(self, features: Tensor, real: float) -> np.ndarray:
        """Rows (T, C, F) -> as many log posteriors, of earlier rows."""
        flags = features.new_full(features.shape[:1], real)
        logits, self._cache = self.spotter.model.stream(features, flags, self._cache)
        return logits.log_softmax(1).cpu().numpy()

    def _decode(self, parts: list[np.ndarray], floor: float) -> list[Peak]:
        if not parts:
            return []
        history = len(self._recent)
        window = np.concatenate([self._recent, *parts])
        window[: max(-self._first_row, 0)] = IMPOSSIBLE  # the model's first outputs are for rows before the stream
        peaks = _find_peaks(self.spotter, window, self._first_row, begin=history - HOLD_ROWS, floor=floor)
        self._recent = window[-history:]
        self._first_row += len(window) - history
        return peaks


def timed_peaks(
    spotter: Spotter, waves: Iterable[np.ndarray], rate: int, floor: float
) -> Iterator[tuple[list[Peak], float]]:
    """For each piece of a recording, and then for its end: the new peaks, and the seconds heard so far."""
    stream = None
    for piece in waves:
        wave = audio.as_wave(piece, rate)
        stream = stream or PeakStream(spotter, rate, wave.shape[1])
        yield stream.push(wave, floor), stream.heard_s
    if stream:
        yield stream.finish(floor), stream.heard_s


def _features(spotter: Spotter, wave: Tensor) -> Tensor:
    """(channels, samples) -> (rows, channels, features), on the model's device."""
    features = without_dead_channels(rows(wave, spotter.settings), spotter.settings)
    return features.to(spotter.model.mean.device)


def _find_peaks(spotter: Spotter, window: np.ndarray, first_row: int, begin: int, floor: float) -> list[Peak]:
    """In log posteriors that start at `first_row`: the peaks from index `begin` that have HOLD_ROWS after them."""
    # No score can pass the S-th root of its last state's posterior, which rules out most audio cheaply.
    last_states = by_state(window[begin:], spotter.n_states)[..., -1]
    if math.exp(last_states.max() / spotter.n_states) < floor:
        return []
    scores, starts = keyword_scores(torch.from_numpy(window), spotter.n_states)  # (rows, K)
    best = scores.numpy().max(1)
    peaks = []
    for index in (begin + np.flatnonzero(best[begin:-HOLD_ROWS] >= floor)).tolist():
        if best[index - HOLD_ROWS : index + HOLD_ROWS + 1].argmax() == HOLD_ROWS:
            winner = int(scores[index].argmax())
            first = first_row + int(starts[index, winner])
            peaks.append(Peak(spotter.keywords[winner], first, first_row + index, float(best[index])))
    return peaks
