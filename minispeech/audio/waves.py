"""Waves in memory: their limits, their channels, and streams of them."""

import numbers
from collections.abc import Iterable, Iterator

import numpy as np
import torch

from ..errors import InputError

MIN_RATE_HZ = 1000
MAX_RATE_HZ = 768_000
MAX_ODD_RATE_HZ = 100_000  # a resampling filter grows with rate / gcd(rates), so higher rates must be round
MAX_CHANNELS = 64
MAX_AMPLITUDE = 2.0**32  # allows floats on the scale of 32-bit integers; far above it, float32 spectra overflow
OPPOSED_CORRELATION = -0.7  # two channels below this are one sound in opposite phase
MIN_PHASE_SAMPLES = 2048  # fewer than this can be opposed by chance


def as_rate(rate: float, name: object = "audio") -> int:
    """Check a sample rate and give it as an int. 16000.0 is 16000."""
    if isinstance(rate, np.ndarray | torch.Tensor) and rate.ndim == 0:
        rate = rate.item()
    if not isinstance(rate, numbers.Real) or not MIN_RATE_HZ <= float(rate) <= MAX_RATE_HZ or rate % 1:
        raise InputError(f"{name}: a rate of {rate} Hz; it must be a whole number from {MIN_RATE_HZ} to {MAX_RATE_HZ}")
    if rate > MAX_ODD_RATE_HZ and rate % 100:
        raise InputError(f"{name}: a rate of {rate} Hz; above {MAX_ODD_RATE_HZ} Hz, convert it to a multiple of 100")
    return int(rate)


def check_format(rate: int, channels: int, name: object) -> None:
    as_rate(rate, name)
    if not 1 <= channels <= MAX_CHANNELS:
        raise InputError(f"{name}: {channels} channels; convert it to between 1 and {MAX_CHANNELS}")


def check_samples(wave: np.ndarray, name: object) -> None:
    peak = float(np.abs(wave).max(initial=0))
    if not np.isfinite(peak):
        raise InputError(f"{name}: non-finite samples (NaN or infinity); export it again")
    if peak > MAX_AMPLITUDE:
        raise InputError(f"{name}: samples as large as {peak:.1e}, where full scale is 1; export it again")


def as_wave(wave: np.ndarray, rate: int) -> np.ndarray:
    """Check a caller's array and give it as float32 (samples, channels). Integers are read as PCM."""
    wave = wave.numpy(force=True) if isinstance(wave, torch.Tensor) else np.asarray(wave)
    if wave.ndim not in (1, 2):
        raise InputError(f"audio must be (samples,) or (samples, channels), not {wave.shape}")
    if wave.ndim == 1:
        wave = wave[:, None]
    if wave.shape[1] > MAX_CHANNELS >= len(wave):
        raise InputError(f"audio must be (samples, channels), not {wave.shape}; transpose it")
    check_format(rate, wave.shape[1], f"audio of shape (samples, channels) = {wave.shape}")

    if wave.dtype.kind not in "iu":
        check_samples(wave, "audio")
        return wave.astype(np.float32, copy=False)
    if wave.itemsize == 8:  # such as a list of Python integers
        raise InputError("audio of 64-bit integers has no known scale; give int16, int32 or floats")
    scaled = wave.astype(np.float32) / 2.0 ** (8 * wave.itemsize - 1)
    return scaled - 1 if wave.dtype.kind == "u" else scaled


def _polarities(covariance: np.ndarray) -> np.ndarray:
    """1 or -1 for each channel, so that none is in opposite phase to the loudest. The first keeps its sign."""
    power = covariance.diagonal()
    loudest = power.argmax()
    opposed = covariance[loudest] < OPPOSED_CORRELATION * np.sqrt(power * power[loudest])
    return np.where(opposed == opposed[0], 1.0, -1.0)


def mono_stream(waves: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Average the channels of each block, after inverting any that would cancel the rest, judged by all so far."""
    covariance = np.zeros(())
    n_samples = 0
    for wave in waves:
        if wave.ndim == 1 or wave.shape[1] == 1:
            yield wave.reshape(len(wave))
            continue
        if len(wave):
            rows = np.ascontiguousarray(wave.T)  # (channels, samples)
            centred = rows - rows.mean(1, keepdims=True)
            covariance = covariance + (centred @ centred.T).astype(float)  # (channels, channels)
            n_samples += len(wave)
        n_channels = wave.shape[1]
        signs = _polarities(covariance) if n_samples >= MIN_PHASE_SAMPLES else np.ones(n_channels)
        yield wave @ (signs / n_channels).astype(wave.dtype)


def mono(wave: np.ndarray) -> np.ndarray:
    """`mono_stream` of one whole wave."""
    return next(mono_stream([wave]))


def windows(waves: Iterable[np.ndarray], size: int, hop: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Recut a stream into (window, is it the last): `size` samples every `hop`. The last holds what is left."""
    held = np.zeros(0, np.float32)
    for wave in waves:
        held = np.concatenate([held, wave])
        while len(held) > size:
            yield held[:size], False
            held = held[hop:]
    yield held, True
