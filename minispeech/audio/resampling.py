"""Band-limited resampling with a polyphase Kaiser-windowed sinc, of a whole wave or a stream."""

import functools
import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch

from .waves import as_rate, as_wave

ZERO_CROSSINGS = 48  # of the sinc, on each side
KAISER_BETA = 8.6  # about 86 dB of attenuation in the stop band
PASS_BAND = 0.945  # the cutoff as a share of the lower Nyquist frequency, at which the stop band then starts
MIN_PHASES = 64  # a matrix product needs some width to be quick
PHASES_PER_MATRIX = 128  # many more, and most of a matrix would be zeros


class _Filter(NamedTuple):
    """Every `down` inputs give `up` outputs, each from the inputs within `reach` of it."""

    up: int
    down: int
    reach: int
    matrices: list[tuple[int, torch.Tensor]]  # the first input that each reads, and its taps (inputs, outputs)


@functools.lru_cache(maxsize=16)
def _design(from_hz: int, to_hz: int) -> _Filter:
    common = math.gcd(from_hz, to_hz)
    repeats = math.ceil(MIN_PHASES / (to_hz // common))
    up = to_hz // common * repeats
    down = from_hz // common * repeats
    cutoff = PASS_BAND * min(1, to_hz / from_hz)  # of the input's Nyquist frequency
    reach = math.ceil(ZERO_CROSSINGS / cutoff)

    matrices = []
    output_times = torch.arange(up, dtype=torch.float64) * down / up  # in input samples
    for times in output_times.split(PHASES_PER_MATRIX):
        first = int(times[0])
        input_times = torch.arange(first - reach, int(times[-1]) + reach + 1)
        lag = input_times[:, None] - times  # (inputs, outputs)
        arc = (1 - (lag / reach) ** 2).clamp(min=0).sqrt()
        window = torch.i0(KAISER_BETA * arc) / float(np.i0(KAISER_BETA))
        taps = cutoff * torch.sinc(cutoff * lag) * window
        matrices.append((first, taps.masked_fill(lag.abs() > reach, 0).float()))
    return _Filter(up, down, reach, matrices)


class Resampler:
    """Band-limited resampling of a stream of float waves. How it is cut into chunks does not change the output."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self.from_hz = as_rate(from_hz, "the audio to resample")
        self.to_hz = as_rate(to_hz, "the resampled audio")
        self._held: np.ndarray | None = None  # inputs that later outputs still need
        self._taken = 0
        self._given = 0

    def push(self, wave: np.ndarray, last: bool = False) -> np.ndarray:
        """Give the samples that are now certain; with `last`, all the rest."""
        if self.from_hz == self.to_hz:
            return wave
        _, down, reach, matrices = _design(self.from_hz, self.to_hz)

        # Silence lies before the first sample and after the last.
        silence = np.zeros((reach + down, *wave.shape[1:]), np.float32)
        before = silence[:reach] if self._held is None else self._held
        after = silence if last else silence[:0]
        held = np.concatenate([before, wave, after], dtype=np.float32)
        n_spans = max((len(held) - 2 * reach) // down, 0)
        self._held = held[n_spans * down :]
        self._taken += len(wave)
        if not n_spans:
            return held[:0]

        spans = torch.from_numpy(held).movedim(0, -1).unfold(-1, down + 2 * reach, down)  # (..., spans, inputs)
        phases = [spans[..., first : first + len(taps)].contiguous() @ taps for first, taps in matrices]
        out = torch.cat(phases, -1).flatten(-2).movedim(-1, 0).numpy()  # (spans × up, ...)
        due = -(-self._taken * self.to_hz // self.from_hz)  # rounded up
        out = out[: due - self._given]
        self._given += len(out)
        return out


def resample(wave: np.ndarray, from_hz: int, to_hz: int) -> np.ndarray:
    """Give ceil(samples × to_hz / from_hz) samples, with no delay."""
    result = Resampler(from_hz, to_hz).push(as_wave(wave, from_hz), last=True)
    return result[:, 0] if np.ndim(wave) == 1 else result


def resampled(waves: Iterable[np.ndarray], from_hz: int, to_hz: int) -> Iterator[np.ndarray]:
    """`resample` of a stream."""
    resampler = Resampler(from_hz, to_hz)
    wave = None
    for wave in waves:
        yield resampler.push(wave)
    if wave is not None:
        yield resampler.push(wave[:0], last=True)
