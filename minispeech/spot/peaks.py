"""From audio to the peaks of the keywords' scores, and from peaks to those that fire.

Axes: T frames of the model's input, C channels, F features, K keywords.
"""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import audio
from ..data.kws.frontend import frame_span, input_frames, without_dead_channels
from ..features import MelSettings
from ..models.dfsmn import DFSMN, MAX_GAP, by_state, keyword_scores

HOLD_FRAMES = 4  # a peak must beat the scores of this many frames on each side
IMPOSSIBLE = -1e4  # the log posterior of frames outside the stream


class Peak(NamedTuple):
    keyword: str
    start: float  # in seconds
    end: float
    score: float
    first: int  # the frame of its first state
    last: int  # and of its last


def history_frames(n_states: int) -> int:
    """The earlier frames that a peak depends on: the longest keyword, and those that it must beat on both sides."""
    return (n_states - 1) * MAX_GAP + 2 * HOLD_FRAMES


def decode(log_posteriors: Tensor, n_states: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The decoder of both `PeakStream` and the exported graph: (history + T, classes) -> T frames, HOLD_FRAMES late.

    For each it gives the keywords' scores (T, K), whether the highest is a peak (T,), the frames from that keyword's
    first state to its last (T,), and how many frames the word reaches beyond those at each end (T,).
    """
    scores, starts = keyword_scores(log_posteriors, n_states)  # (history + T, K)
    best, winners = scores.max(1, keepdim=True)
    first = history_frames(n_states) - HOLD_FRAMES
    decided = slice(first, -HOLD_FRAMES)
    lengths = (torch.arange(len(scores)) - starts.gather(1, winners)[:, 0])[decided]
    neighbours = best[first - HOLD_FRAMES :, 0].unfold(0, 2 * HOLD_FRAMES + 1, 1)  # (T, 2·HOLD_FRAMES + 1)
    is_peak = neighbours.argmax(1) == HOLD_FRAMES
    half_states = lengths / (2 * (n_states - 1))
    return scores[decided], is_peak, lengths, half_states.clamp(max=HOLD_FRAMES)


def fire(peaks: Iterable[Peak], thresholds: Mapping[str, float], fired_frame: int = -1) -> Iterator[Peak]:
    """One utterance fires once: a peak counts only if it starts after the end of the last one that did."""
    for peak in peaks:
        if peak.score >= thresholds[peak.keyword] and peak.first > fired_frame:
            fired_frame = peak.last
            yield peak


class PeakStream:
    """Finds the peaks in audio of one format. How it is cut into pieces changes nothing, and memory does not grow."""

    def __init__(self, model: DFSMN, settings: MelSettings, keywords: Sequence[str], n_states: int, rate: int) -> None:
        self.model = model
        self.settings = settings
        self.keywords = keywords
        self.n_states = n_states
        self.rate = rate
        self.channels = 1  # until audio comes
        self.heard_s = 0.0
        self._hop, self._span = frame_span(settings)
        self._resampler = audio.Resampler(rate, settings.rate)
        self._held: list[np.ndarray] = []  # the samples that the next frame begins with
        self._cache: list[Tensor] = []
        self._recent = np.full((history_frames(n_states), model.decision.out_features), IMPOSSIBLE, np.float32)
        self._next_frame = -model.delay  # the one that the model's next output is for

    def run(self, waves: Iterable[np.ndarray], floor: float) -> Iterator[Peak]:
        """The peaks of a whole recording, each as soon as it is certain."""
        for wave in waves:
            yield from self.push(audio.as_wave(wave, self.rate), floor)
        yield from self.finish(floor)

    def push(self, wave: np.ndarray, floor: float) -> list[Peak]:
        """The peaks of at least `floor` that are now certain. `wave` is float32 (samples, channels)."""
        self.heard_s += len(wave) / self.rate
        peaks = []
        for start in range(0, len(wave), audio.BLOCK_SAMPLES):
            self.channels = wave.shape[1]
            block = self._resampler.push(wave[start : start + audio.BLOCK_SAMPLES])
            peaks += self._listen(block, floor)
        return peaks

    def finish(self, floor: float) -> list[Peak]:
        """The peaks that were still waiting for more audio."""
        rest = self._resampler.push(np.zeros((0, self.channels), np.float32), last=True)
        peaks = self._listen(rest, floor)
        padding = self.model.mean.expand(self.model.delay + HOLD_FRAMES, self.channels, -1)
        log_posteriors = self._advance(padding, real=0.0)
        log_posteriors[self.model.delay :] = IMPOSSIBLE
        return peaks + self._peaks(log_posteriors, floor)

    def _listen(self, wave: np.ndarray, floor: float) -> list[Peak]:
        samples = np.concatenate([*self._held, wave])
        n_frames = max((len(samples) - self._span) // self._hop + 1, 0)
        self._held = [samples[n_frames * self._hop :]]
        if not n_frames:
            return []
        # Not in inference mode: the window and filters are cached, and a later caller may need gradients through them.
        features = input_frames(torch.from_numpy(samples.T), self.settings)  # (T, C, F)
        features = without_dead_channels(features, self.settings)
        return self._peaks(self._advance(features, real=1.0), floor)

    @torch.inference_mode()
    def _advance(self, features: Tensor, real: float) -> np.ndarray:
        """(T, C, F) -> the log posteriors (T, classes) of the frames `model.delay` before those."""
        features = features.to(self.model.mean.device)
        cache = self._cache or self.model.empty_cache(self.channels)
        logits, self._cache = self.model.stream(features, features.new_full(features.shape[:1], real), cache)
        return logits.log_softmax(1).cpu().numpy()

    def _peaks(self, log_posteriors: np.ndarray, floor: float) -> list[Peak]:
        log_posteriors[: max(-self._next_frame, 0)] = IMPOSSIBLE  # the first outputs are for frames before the stream
        window = np.concatenate([self._recent, log_posteriors])
        first_decided = self._next_frame - HOLD_FRAMES
        self._recent = window[len(log_posteriors) :]
        self._next_frame += len(log_posteriors)

        # No score can pass the S-th root of its last state's posterior, which rules out most audio cheaply.
        last_states = by_state(window[len(self._recent) - HOLD_FRAMES :], self.n_states)[..., -1]
        if math.exp(last_states.max() / self.n_states) < floor:
            return []

        scores, is_peak, lengths, margins = decode(torch.from_numpy(window), self.n_states)
        best, winners = scores.max(1)
        peaks = []
        for index in np.flatnonzero(is_peak & (best >= floor)).tolist():
            last = first_decided + index
            first = last - int(lengths[index])
            margin = float(margins[index])
            start_s = self._seconds(first - margin)
            end_s = self._seconds(last + margin)
            peaks.append(Peak(self.keywords[int(winners[index])], start_s, end_s, float(best[index]), first, last))
        return peaks

    def _seconds(self, frame: float) -> float:
        """The time of a frame's centre, or the nearest that was heard."""
        centre_s = (frame * self._hop + self._span / 2) / self.settings.rate
        return min(max(centre_s, 0), self.heard_s)
