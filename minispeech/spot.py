"""Keyword spotting from a checkpoint: a streaming detector, its thresholds and its scores."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, checkpoint
from .data.corpus import read_corpus
from .data.kws.keywords import keyword_of, mentions, plain
from .data.kws.scenes import row_span, rows
from .errors import InputError, warn
from .features import MelSettings
from .metrics import detection_errors
from .models.dfsmn import DFSMN, MAX_GAP_ROWS, keyword_scores

__all__ = ["Detector", "Event", "evaluate"]

HOLD_ROWS = 4  # a peak must beat the scores this many rows to each side
MIN_THRESHOLD, TAIL_SCORES = 0.5, 16
IMPOSSIBLE = -1e4  # the log posterior of rows outside the stream


class Event(NamedTuple):
    keyword: str
    start: float  # seconds
    end: float
    score: float


class Peak(NamedTuple):
    keyword: str
    first: int  # the rows of its first and last state
    last: int
    score: float


def _fire(peaks: Iterable[Peak], thresholds: Mapping[str, float], fired_row: int) -> list[Peak]:
    """One utterance fires once: a peak counts only if it starts after the last one that did."""
    fired = []
    for peak in peaks:
        if peak.score >= thresholds[peak.keyword] and peak.first > fired_row:
            fired.append(peak)
            fired_row = peak.last
    return fired


def calibrate(negative_scores: np.ndarray, allowed_alarms: float) -> float:
    """The threshold at which audio as long as the held-out audio is expected to give `allowed_alarms`.

    The few highest scores alone would make it a lottery. So the top of their logits is taken to fall off
    exponentially, and the threshold is read from that fit (the peaks-over-threshold method).
    """
    ranked = torch.logit(torch.as_tensor(negative_scores).double(), eps=1e-6).sort(descending=True).values
    count = min(max(TAIL_SCORES, math.ceil(allowed_alarms)), len(ranked) - 1)
    if count < 1:
        return MIN_THRESHOLD
    # log((count + 1) / allowed_alarms) if the fit were exact; this also allows for its being made from few scores.
    multiple = count * (((count + 1) / allowed_alarms) ** (1 / count) - 1)
    logit = ranked[count] + multiple * (ranked[:count] - ranked[count]).mean()
    return max(float(logit.sigmoid()), MIN_THRESHOLD)


def load(path: str | Path) -> tuple[DFSMN, dict[str, Any], dict[str, float]]:
    """A checkpoint's model, config and thresholds."""
    state = checkpoint.load(path, "kws")
    if "thresholds" not in state.get("extra", {}):
        raise InputError(f"{path}: has no thresholds under its key 'extra'; give the whole checkpoint")
    model = DFSMN(**state["config"]["model"]).eval()
    model.load_state_dict(state["model"])
    return model, state["config"], dict(state["extra"]["thresholds"])


class Detector:
    """Push audio in chunks of any size and get events; `flush` at the end. Memory does not grow.

    `thresholds` overrides the checkpoint's: one number for all keywords, or a mapping for some.
    """

    def __init__(
        self, path: str | Path, device: str = "cpu", *, thresholds: float | Mapping[str, float] | None = None
    ) -> None:
        model, config, self.thresholds = load(path)
        self._model, self._device = model.to(device), device
        self._settings, self._n_states = MelSettings(**config["features"]), config["n_states"]
        self.keywords: list[str] = config["keywords"]
        names = {plain(keyword): keyword for keyword in self.keywords}
        if thresholds is not None and not isinstance(thresholds, Mapping):
            thresholds = dict.fromkeys(self.keywords, thresholds)
        for name, value in (thresholds or {}).items():
            if plain(name) not in names:
                raise InputError(f"{path}: no keyword {name!r}; choose from {', '.join(self.keywords)}")
            if not 0 < value <= 1:
                raise InputError(f"threshold {value} for {name!r}: scores run from 0 to 1")
            self.thresholds[names[plain(name)]] = float(value)
        self.reset()

    @property
    def latency_s(self) -> float:
        """From the peak of a keyword's score, in its last state, to the event."""
        hop, span = row_span(self._settings)
        return ((self._model.delay + HOLD_ROWS) * hop + span / 2) / self._settings.rate

    def reset(self) -> None:
        """Forget all audio, and count time from 0 again."""
        self._format: tuple[int, int] | None = None  # rate and channels
        self._origin_s = self._heard_s = 0.0

    def _begin(self, rate: int, channels: int) -> None:
        self._format, self._resampler = (rate, channels), audio.Resampler(rate, self._settings.rate)
        self._samples = np.zeros((0, channels), np.float32)
        self._cache = self._model.empty_cache(channels)
        history = (self._n_states - 1) * MAX_GAP_ROWS + 2 * HOLD_ROWS
        self._recent = np.full((history, self._model.decision.out_features), IMPOSSIBLE, np.float32)
        self._first_row, self._fired_row = -history - self._model.delay, -1  # the row of _recent[0]; of the last event

    def push(self, wave: np.ndarray, rate: int = 16000) -> list[Event]:
        """`wave` is (samples,) or (samples, channels). A new rate or channel count ends any keyword under way."""
        wave, events = audio.as_wave(wave, rate), []
        if len(wave) and self._format != (rate, wave.shape[1]):
            origin_s, events = self._origin_s + self._heard_s, self.flush()
            self._origin_s = origin_s
            self._begin(rate, wave.shape[1])
        for start in range(0, len(wave), audio.BLOCK_SAMPLES):
            self._heard_s += len(piece := wave[start : start + audio.BLOCK_SAMPLES]) / rate
            events += self._listen(self._resampler.push(piece), last=False)
        return events

    def flush(self) -> list[Event]:
        """End the stream: give the events still held back, and reset."""
        events = self._listen(self._resampler.push(self._samples[:0], last=True), last=True) if self._format else []
        self.reset()
        return events

    def __call__(self, wave: np.ndarray, rate: int = 16000) -> list[Event]:
        """The offline pass: all the events of one recording. It leaves a stream under way alone."""
        wave = audio.as_wave(wave, rate)
        peaks, _ = self._offline_peaks(audio.resample(wave, rate, self._settings.rate), min(self.thresholds.values()))
        return [self._event(peak, 0.0, len(wave) / rate) for peak in _fire(peaks, self.thresholds, -1)]

    @torch.no_grad()
    def _offline_peaks(self, wave: np.ndarray, floor: float) -> tuple[list[Peak], int]:
        if len(wave) < row_span(self._settings)[1]:
            return [], 0
        logits = self._model(rows(torch.tensor(wave.T), self._settings)[None].to(self._device))[0].cpu()
        window = F.pad(logits.log_softmax(1), (0, 0, HOLD_ROWS, HOLD_ROWS), value=IMPOSSIBLE)
        return self._peaks(window.numpy(), -HOLD_ROWS, HOLD_ROWS, floor), len(logits)

    @torch.inference_mode()
    def _listen(self, wave: np.ndarray, last: bool) -> list[Event]:
        (hop, span), samples = row_span(self._settings), np.concatenate([self._samples, wave])
        count = max((len(samples) - span) // hop + 1, 0)
        self._samples, parts, history = samples[count * hop :], [self._recent], len(self._recent)
        if count:
            parts.append(self._advance(rows(torch.from_numpy(samples.T), self._settings), real=1.0))
        if last and self._model.delay:
            parts.append(self._advance(self._model.mean.expand(self._model.delay, wave.shape[1], -1), real=0.0))
        window = np.concatenate(parts + [np.full_like(self._recent[:HOLD_ROWS], IMPOSSIBLE)] * last)
        window[: max(-self._first_row, 0)] = IMPOSSIBLE  # the model's first outputs are for rows before the stream
        peaks = self._peaks(window, self._first_row, history - HOLD_ROWS, min(self.thresholds.values()))
        fired = _fire(peaks, self.thresholds, self._fired_row)
        self._recent, self._first_row = window[-history:], self._first_row + len(window) - history
        self._fired_row = fired[-1].last if fired else self._fired_row
        return [self._event(peak, self._origin_s, self._heard_s) for peak in fired]

    def _advance(self, features: Tensor, real: float) -> np.ndarray:
        """Rows (T, C, F) -> as many log posteriors, of earlier rows."""
        flags = torch.full(features.shape[:1], real, device=self._device)
        logits, self._cache = self._model.stream(features.to(self._device), flags, self._cache)
        return logits.log_softmax(1).cpu().numpy()

    def _peaks(self, window: np.ndarray, first_row: int, begin: int, floor: float) -> list[Peak]:
        """In log posteriors that start at `first_row`: the peaks from index `begin` that have HOLD_ROWS after them."""
        # No score can pass the S-th root of its last state's posterior, which rules out most audio cheaply.
        if math.exp(window[begin:, self._n_states :: self._n_states].max() / self._n_states) < floor:
            return []
        scores, starts = (values.numpy() for values in keyword_scores(torch.from_numpy(window), self._n_states))
        best, winner = scores.max(1), scores.argmax(1)
        return [
            Peak(self.keywords[winner[at]], first_row + int(starts[at, winner[at]]), first_row + at, float(best[at]))
            for at in (begin + np.flatnonzero(best[begin:-HOLD_ROWS] >= floor)).tolist()
            if best[at - HOLD_ROWS : at + HOLD_ROWS + 1].argmax() == HOLD_ROWS
        ]

    def _event(self, peak: Peak, origin_s: float, heard_s: float) -> Event:
        hop, span = row_span(self._settings)
        half_state = min((peak.last - peak.first) / (self._n_states - 1) / 2, HOLD_ROWS)
        start_s = max(((peak.first - half_state) * hop + span / 2) / self._settings.rate, 0)
        end_s = min(((peak.last + half_state) * hop + span / 2) / self._settings.rate, heard_s)
        return Event(peak.keyword, round(origin_s + start_s, 3), round(origin_s + end_s, 3), round(peak.score, 4))

    def stream(self, waves: Iterable[np.ndarray], rate: int) -> Iterable[Event]:
        """The events of a recording that arrives in pieces, each as soon as it is known."""
        self.reset()
        for wave in waves:
            yield from self.push(wave, rate)
        yield from self.flush()


def evaluate(detector: Detector, data: str | Path, *negatives: str | Path) -> dict[str, Any]:
    """Misses and false alarms at the detector's thresholds; under `det`, the same at a range of others."""
    peaks: list[Peak] = []
    truths, row, seconds = [], 0, 0.0
    for u in [u for path in (data, *negatives) for u in read_corpus(path).test_part()]:
        keyword = keyword_of(u, detector.keywords)
        if keyword is None and mentions(u, detector.keywords):
            continue
        try:
            wave, rate = audio.read(u.path, detector._settings.rate, channels=True, start_s=u.start_s, end_s=u.end_s)
        except InputError as error:
            warn(f"skipped {error}")
            continue
        found, count = detector._offline_peaks(wave, floor=min(0.1, *detector.thresholds.values()))
        peaks += [Peak(word, row + first, row + last, score) for word, first, last, score in found]
        truths += [(keyword, row, row + count)] if keyword else []
        row, seconds = row + count + 1, seconds + len(wave) / rate
    if not seconds:
        raise InputError(f"{data}: no usable audio")
    if not truths:
        warn(f"{data}: no folder is named after a keyword, so every detection counts as a false alarm")

    def errors(thresholds: Mapping[str, float], keywords: Sequence[str] = detector.keywords) -> dict[str, Any]:
        wanted = [truth for truth in truths if truth[0] in keywords]
        fired = [(peak.keyword, peak.last) for peak in _fire(peaks, thresholds, -1) if peak.keyword in keywords]
        misses, alarms = detection_errors(fired, wanted)
        miss_percent = 100 * misses / len(wanted) if wanted else None
        return dict(miss_percent=miss_percent, false_alarms=alarms, false_alarms_per_hour=3600 * alarms / seconds)

    sweep = [*(n / 20 for n in range(2, 19)), 0.93, 0.95, 0.97, 0.98, 0.99]
    return errors(detector.thresholds) | dict(
        hours=seconds / 3600,
        positives=len(truths),
        keywords={
            k: dict(threshold=value, **errors(detector.thresholds, [k])) for k, value in detector.thresholds.items()
        },
        det=[dict(threshold=value, **errors(dict.fromkeys(detector.keywords, value))) for value in sweep],
    )
