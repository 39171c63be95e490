"""STFT, mel spectrograms, Griffin-Lim and pitch. Tensors out, with time before frequency.

This file imports nothing of ours, so that it copies out alone.
"""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

HIFIGAN_POWER = 1e-9
KNEE_HZ, KNEE_MELS = 1000, 15  # Slaney's mel scale is linear up to its knee, and logarithmic above
LOG_STEP = math.log(6.4) / 27
STREAM_FRAMES = 1000
LEAST_SQUARES_ROUNDS = 20
GRIFFIN_LIM_MOMENTUM = 0.99
# YIN's dips run from 0 for a perfect period to about 1 for noise.
NEARLY_DEEPEST = 0.1
DEEPEST_UNVOICED = 0.35
QUIETEST_VOICED = 1e-4  # of the loudest frame's energy


@dataclass(frozen=True)
class MelSettings:
    """How a wave becomes a log mel. `MELS` has the named ones. Lengths are in samples."""

    rate: int = 16000
    n_fft: int = 1024
    window: int = 1024  # samples of a periodic Hann window
    hop: int = 256
    n_mels: int = 80
    low_hz: float = 0
    high_hz: float = 8000
    floor: float = 1e-5  # of the mel magnitude, before the logarithm
    log_base: float = math.e
    pad_mode: str = "reflect"  # or "constant", for zeros
    hifigan: bool = False  # HiFi-GAN pads by half a hop less, and adds 1e-9 to the power

    @property
    def padding(self) -> int:
        """The samples added at each end of a wave."""
        return (self.n_fft - self.hop) // 2 if self.hifigan else self.n_fft // 2

    @property
    def first_centre(self) -> int:
        """The sample that the first frame is centred on."""
        return self.n_fft // 2 - self.padding


MELS = {
    "16k": MelSettings(window=800, floor=1e-3),
    "hifigan": MelSettings(rate=22050, hifigan=True),
    "ttslearn": MelSettings(24000, 2048, 1200, 300, high_hz=12000, floor=1e-3, log_base=10, pad_mode="constant"),
    "natspeech": MelSettings(22050, low_hz=80, high_hz=7600, floor=1e-6, log_base=10, pad_mode="constant"),
}


def on_device(array: np.ndarray, device: str) -> Tensor:
    """From pinned memory the copy to a GPU does not wait for the work queued there."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(device, non_blocking=True) if device.startswith("cuda") else tensor.to(device)


@functools.lru_cache
@torch.inference_mode(False)  # or what inference cached would later stop a gradient
def _hann(window: int, n_fft: int, device: torch.device) -> Tensor:
    zeros = n_fft - window
    return F.pad(torch.hann_window(window, device=device), (zeros // 2, (zeros + 1) // 2))


def _time_last(wave: Tensor | np.ndarray) -> Tensor:
    wave = torch.as_tensor(wave)
    is_stereo = wave.ndim == 2 and wave.shape[0] > 64 >= wave.shape[1]  # as audio files are laid out
    if is_stereo or not wave.is_floating_point():
        raise ValueError(f"give floats (..., samples), not {wave.dtype} {wave.shape}; scale or transpose")
    return wave.float()


def _pad(wave: Tensor, left: int, right: int, mode: str) -> Tensor:
    if mode == "constant" or wave.shape[-1] <= max(left, right):  # a few samples cannot be reflected
        return F.pad(wave, (left, right))
    before = wave.narrow(-1, 1, left).flip(-1)  # F.pad's own reflection has no deterministic gradient on CUDA
    after = wave.narrow(-1, -1 - right, right).flip(-1)
    return torch.cat([before, wave, after], -1)


def stft(wave: Tensor | np.ndarray, n_fft: int, hop: int, window: int | None = None, center: bool = True) -> Tensor:
    """(..., samples) -> complex (..., frames, bins). Centred frames see zeros past the ends."""
    wave = _time_last(wave)
    if center:
        wave = F.pad(wave, 2 * [n_fft // 2])
    return torch.fft.rfft(wave.unfold(-1, n_fft, hop) * _hann(window or n_fft, n_fft, wave.device))


def istft(spectrum: Tensor, hop: int, samples: int, window: int | None = None) -> Tensor:
    """Complex (..., frames, bins) -> (..., samples): the least-squares inverse of the centred `stft`."""
    *batch, n_frames, n_bins = spectrum.shape
    n_fft = 2 * (n_bins - 1)
    hann = _hann(window or n_fft, n_fft, spectrum.device)
    waves = torch.istft(spectrum.reshape(-1, n_frames, n_bins).mT, n_fft, hop, window=hann, length=samples or 1)
    return waves[:, :samples].view(*batch, samples)


def power(spectrum: Tensor) -> Tensor:
    return torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)  # several times quicker than abs()


@functools.lru_cache
@torch.inference_mode(False)
def mel_filters(settings: MelSettings, device: torch.device | str = "cpu") -> Tensor:
    """(bins, mels): triangles of unit area, evenly spaced on Slaney's scale."""
    low_mel, high_mel = (
        hz * KNEE_MELS / KNEE_HZ if hz < KNEE_HZ else KNEE_MELS + math.log(hz / KNEE_HZ) / LOG_STEP
        for hz in (settings.low_hz, settings.high_hz)
    )
    mels = np.linspace(low_mel, high_mel, settings.n_mels + 2)
    edges_hz = KNEE_HZ * np.where(mels < KNEE_MELS, mels / KNEE_MELS, np.exp(LOG_STEP * (mels - KNEE_MELS)))
    bins_hz = np.fft.rfftfreq(settings.n_fft, 1 / settings.rate)
    corners_hz = np.lib.stride_tricks.sliding_window_view(edges_hz, 3)  # (mels, 3)
    triangles = [np.interp(bins_hz, corners, (0, 2 / np.ptp(corners), 0)) for corners in corners_hz]
    return torch.tensor(np.stack(triangles, 1), dtype=torch.float32, device=device)


def log_mel(wave: Tensor | np.ndarray, settings: MelSettings, center: bool = True) -> Tensor:
    """(..., samples) -> (..., frames, mels): the logarithm of mel-weighted magnitudes."""
    wave = _time_last(wave)
    if center:
        wave = _pad(wave, settings.padding, settings.padding, settings.pad_mode)
    *batch, n_samples = wave.shape
    if n_samples < settings.n_fft:
        return wave.new_zeros(*batch, 0, settings.n_mels)
    squared = power(stft(wave, settings.n_fft, settings.hop, settings.window, center=False))
    least_power = HIFIGAN_POWER if settings.hifigan else 1e-37  # at 0 the root's slope would make the gradient NaN
    mels = squared.add_(least_power).sqrt() @ mel_filters(settings, wave.device)
    return mels.clamp(min=settings.floor).log() / math.log(settings.log_base)


def log_mel_stream(waves: Iterable[np.ndarray], settings: MelSettings) -> Iterator[Tensor]:
    """The frames of `log_mel`, in blocks, for a wave that arrives in pieces."""
    step = STREAM_FRAMES * settings.hop
    held = torch.zeros(0)
    left = settings.padding
    for wave in waves:
        held = torch.cat([held, torch.as_tensor(wave)])
        while len(held) > step + settings.n_fft:  # which leaves the last block enough to reflect
            if left:
                held, left = _pad(held, left, 0, settings.pad_mode), 0
            yield log_mel(held[: step + settings.n_fft - 1], settings, center=False)
            held = held[step:]
    yield log_mel(_pad(held, left, settings.padding, settings.pad_mode), settings, center=False)


def griffin_lim(mel: Tensor | np.ndarray, settings: MelSettings, iterations: int = 32, seed: int = 0) -> Tensor:
    """(frames, mels) from `log_mel` -> frames × hop samples, by fast Griffin-Lim (Perraudin et al. 2013)."""
    target = settings.log_base ** torch.as_tensor(mel, dtype=torch.float32, device="cpu")
    if target.shape[1:] != (settings.n_mels,):
        raise ValueError(f"a mel must be (frames, {settings.n_mels}), not {target.shape}; transpose it")

    # The magnitudes (frames, bins): non-negative least squares, by multiplicative updates (Lee and Seung 2001).
    filters = mel_filters(settings)
    magnitude = wanted = target @ filters.T
    for _ in range(LEAST_SQUARES_ROUNDS):
        magnitude = magnitude * wanted / (magnitude @ filters @ filters.T).clamp(min=1e-20)

    angles = math.tau * torch.rand(magnitude.shape, generator=torch.Generator().manual_seed(seed))
    samples = len(mel) * settings.hop
    wave = istft(torch.polar(magnitude, angles), settings.hop, samples, settings.window)
    previous: Tensor | float = 0.0
    for _ in range(iterations):
        # Go to the nearest spectrum that a wave can have, step on past it, and keep only the phase.
        consistent = stft(wave, settings.n_fft, settings.hop, settings.window)[:-1]
        ahead = consistent - GRIFFIN_LIM_MOMENTUM / (1 + GRIFFIN_LIM_MOMENTUM) * previous
        previous = consistent
        spectrum = ahead * (magnitude * (power(ahead) + 1e-20).rsqrt())
        wave = istft(spectrum, settings.hop, samples, settings.window)
    return wave


def pitch(wave: Tensor | np.ndarray, settings: MelSettings, low_hz: float = 60, high_hz: float = 600) -> Tensor:
    """(samples,) -> F0 in Hz for each frame of `log_mel`, 0 where unvoiced: YIN (de Cheveigné and Kawahara 2002)."""
    wave = _time_last(wave).cpu()
    shortest = int(settings.rate / high_hz)  # periods, in samples
    longest = math.ceil(settings.rate / low_hz) + 1
    width = 3 * longest // 2
    size = width + longest

    # Each frame is centred, at a middling lag, where the mel's frame is.
    n_frames = (len(wave) + 2 * settings.padding - settings.n_fft) // settings.hop + 1
    before = (width + longest // 2) // 2 - settings.first_centre
    frames = F.pad(wave, (before, size)).unfold(0, size, settings.hop)[:n_frames]

    # Σ (x[n] - x[n + lag])² over `width` samples, divided by its mean over the shorter lags: (frames, lags).
    n_fft = 2 ** size.bit_length()
    cross_spectrum = torch.fft.rfft(frames, n_fft) * torch.fft.rfft(frames[:, :width], n_fft).conj()
    correlation = torch.fft.irfft(cross_spectrum)[:, : longest + 1]
    running = F.pad(frames.square().cumsum(1), (1, 0))
    energies = running[:, width:] - running[:, :-width]  # of the window at each lag
    energy = energies[:, :1]
    difference = (energy + energies - 2 * correlation).clamp(min=0)
    dips = (difference * torch.arange(longest + 1) + 1e-9) / (difference.cumsum(1) + 1e-9)

    # The period is the first dip that is nearly the deepest: the later ones are its multiples.
    around = dips[:, shortest - 1 :].unfold(1, 3, 1)  # (frames, lags, 3): each candidate between its neighbours
    _, candidates, following = around.unbind(2)
    is_deep = candidates <= candidates.amin(1, keepdim=True) + NEARLY_DEEPEST
    best = (is_deep & (candidates <= following)).int().argmax(1)  # (frames,)

    # A parabola through the dip and its neighbours places it between two samples.
    left, middle, right = around[range(n_frames), best].T
    curvature = (left - 2 * middle + right).clamp(min=1e-9)
    period = shortest + best + (0.5 * (left - right) / curvature).clamp(-1, 1)

    is_loud = energy.flatten() > QUIETEST_VOICED * energy.max()
    hz = torch.where(is_loud & (middle < DEEPEST_UNVOICED), settings.rate / period, 0)
    return F.pad(hz, (1, 1)).unfold(0, 3, 1).median(1).values  # removes one-frame slips
