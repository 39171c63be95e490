"""STFT, mel spectrograms, pitch and Griffin-Lim. Tensors out, with time before frequency."""

import functools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .audio import MAX_CHANNELS, windows
from .errors import InputError

__all__ = ["MELS", "MelSettings", "griffin_lim", "istft", "log_mel", "mel_filters", "pitch", "stft"]

HIFIGAN_POWER = 1e-9


@dataclass(frozen=True)
class MelSettings:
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
        return (self.n_fft - self.hop * self.hifigan) // 2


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
def _hann(window: int, n_fft: int, device: torch.device) -> Tensor:
    left = (n_fft - window) // 2
    return F.pad(torch.hann_window(window, device=device), (left, n_fft - window - left))


def _time_last(wave: Tensor | np.ndarray) -> Tensor:
    wave = torch.as_tensor(wave)
    if not wave.is_floating_point() or (wave.ndim == 2 and wave.shape[0] > MAX_CHANNELS >= wave.shape[1]):
        raise InputError(f"give floats (..., samples), not {wave.dtype} {tuple(wave.shape)}; scale or transpose")
    return wave


def _pad(wave: Tensor, left: int, right: int, mode: str) -> Tensor:
    mode = mode if wave.shape[-1] > max(left, right) else "constant"  # a few samples cannot be reflected
    return F.pad(wave[None], (left, right), mode)[0]


def stft(wave: Tensor | np.ndarray, n_fft: int, hop: int, window: int | None = None, center: bool = True) -> Tensor:
    """(..., samples) -> complex (..., frames, bins). Centred frames see zeros past the ends."""
    wave = _time_last(wave)
    wave = F.pad(wave, (n_fft // 2, n_fft // 2)) if center else wave
    return torch.fft.rfft(wave.float().unfold(-1, n_fft, hop) * _hann(window or n_fft, n_fft, wave.device))


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    parts = F.pad(frames, (0, -frames.shape[-1] % hop)).unflatten(-1, (-1, hop))  # (..., frames, parts, hop)
    count, overlap = parts.shape[-3:-1]
    total = frames.new_zeros(*frames.shape[:-2], count + overlap - 1, hop)
    for k in range(overlap):
        total[..., k : k + count, :] += parts[..., k, :]
    return total.flatten(-2)


def istft(spectrum: Tensor, hop: int, samples: int, window: int | None = None) -> Tensor:
    """The least-squares inverse of the centred `stft`."""
    frames = torch.fft.irfft(spectrum)
    n_fft = frames.shape[-1]
    hann = _hann(window or n_fft, n_fft, frames.device)
    wave = _overlap_add(frames * hann, hop) / _overlap_add(hann.square().expand(frames.shape[-2:]), hop).clamp(min=1e-8)
    return wave[..., n_fft // 2 :][..., :samples]


def power(spectrum: Tensor) -> Tensor:
    return torch.addcmul(spectrum.real.square(), spectrum.imag, spectrum.imag)  # several times quicker than abs()


@functools.lru_cache
def mel_filters(settings: MelSettings, device: torch.device | str = "cpu") -> Tensor:
    """(bins, mels): triangles of unit area on Slaney's scale, which is linear below 1 kHz and logarithmic above."""
    log_step = math.log(6.4) / 27
    limits_hz = settings.low_hz, settings.high_hz
    first, last = (0.015 * hz if hz < 1000 else 15 + math.log(hz / 1000) / log_step for hz in limits_hz)
    mels = torch.linspace(first, last, settings.n_mels + 2, dtype=torch.float64)
    hz = torch.where(mels < 15, mels / 0.015, 1000 * torch.exp(log_step * (mels - 15)))
    low, centre, high = hz[:-2], hz[1:-1], hz[2:]
    bins_hz = torch.fft.rfftfreq(settings.n_fft, 1 / settings.rate, dtype=torch.float64)[:, None]
    triangles = torch.minimum((bins_hz - low) / (centre - low), (high - bins_hz) / (high - centre)).clamp(min=0)
    return (triangles * 2 / (high - low)).float().to(device)


def log_mel(wave: Tensor | np.ndarray, settings: MelSettings, center: bool = True) -> Tensor:
    """(..., samples) -> (..., frames, mels): the logarithm of mel-weighted magnitudes."""
    wave = _time_last(wave)
    if center:
        wave = _pad(wave, settings.padding, settings.padding, settings.pad_mode)
    if wave.shape[-1] < settings.n_fft:
        return wave.new_zeros(*wave.shape[:-1], 0, settings.n_mels)
    squared = power(stft(wave, settings.n_fft, settings.hop, settings.window, center=False))
    if settings.hifigan:
        squared = squared + HIFIGAN_POWER
    elif squared.requires_grad:  # the root's slope is infinite at 0, which would make the gradient NaN
        squared = squared.clamp(min=torch.finfo(squared.dtype).tiny)
    magnitude = squared.sqrt()
    mels = magnitude @ mel_filters(settings, wave.device)
    logs = mels.clamp(min=settings.floor).log()
    return logs if settings.log_base == math.e else logs / math.log(settings.log_base)


def log_mel_stream(waves: Iterable[np.ndarray], settings: MelSettings) -> Iterator[Tensor]:
    """The frames of `log_mel`, for a wave that arrives in pieces."""

    def padded() -> Iterator[np.ndarray]:
        size, overlap, first = 2**18, settings.n_fft, True  # the overlap leaves the last piece enough to reflect
        for wave, last in windows(waves, size + overlap, size):
            piece = torch.from_numpy(wave if last else wave[:size])
            yield _pad(piece, settings.padding * first, settings.padding * last, settings.pad_mode).numpy()
            first = False

    for wave, _ in windows(padded(), 999 * settings.hop + settings.n_fft, 1000 * settings.hop):
        if len(wave) >= settings.n_fft:
            yield log_mel(wave, settings, center=False)


def griffin_lim(mel: Tensor | np.ndarray, settings: MelSettings, iterations: int = 32, seed: int = 0) -> Tensor:
    """(frames, mels) from `log_mel` -> frames × hop samples, by fast Griffin-Lim (Perraudin et al. 2013)."""
    filters, target = mel_filters(settings), settings.log_base ** torch.as_tensor(mel).float().cpu()
    if target.shape[1:] != (settings.n_mels,):
        raise InputError(f"a mel must be (frames, {settings.n_mels}), not {tuple(target.shape)}; transpose it")
    wanted = magnitude = target @ filters.T
    for _ in range(20):  # non-negative least squares, by multiplicative updates
        magnitude = magnitude * wanted / (magnitude @ filters @ filters.T).clamp(min=1e-20)
    angles = 2 * math.pi * torch.rand(magnitude.shape, generator=torch.Generator().manual_seed(seed))
    spectrum, previous = torch.polar(magnitude, angles), torch.zeros(())
    samples = len(mel) * settings.hop
    for _ in range(iterations):
        wave = istft(spectrum, settings.hop, samples, settings.window)
        consistent = stft(wave, settings.n_fft, settings.hop, settings.window)[: len(mel)]
        ahead, previous = consistent - 0.99 / 1.99 * previous, consistent  # momentum 0.99; only the phase is kept
        spectrum = ahead * (magnitude * (power(ahead) + 1e-20).rsqrt())
    return istft(spectrum, settings.hop, samples, settings.window)


def pitch(wave: Tensor | np.ndarray, settings: MelSettings, low_hz: float = 60, high_hz: float = 600) -> Tensor:
    """(samples,) -> F0 in Hz for each frame of `log_mel`, 0 where unvoiced: YIN (de Cheveigné and Kawahara 2002)."""
    shortest, longest = int(settings.rate / high_hz), math.ceil(settings.rate / low_hz) + 1  # periods in samples
    wave, width = _time_last(wave), 3 * longest // 2
    count = (len(wave) + 2 * settings.padding - settings.n_fft) // settings.hop + 1
    before = (width + longest // 2) // 2 - (settings.n_fft // 2 - settings.padding)
    frames = F.pad(wave, (before, width + longest)).unfold(0, width + longest, settings.hop)[:count]
    n_fft = 2 ** math.ceil(math.log2(width + longest))
    product = torch.fft.irfft(torch.fft.rfft(frames, n_fft) * torch.fft.rfft(frames[:, :width], n_fft).conj())
    running = F.pad(frames.square().cumsum(1), (1, 0))
    energy = running[:, width:] - running[:, :-width]  # (frames, lags)
    difference = (energy[:, :1] + energy - 2 * product[:, : longest + 1]).clamp(min=0)
    dip = (difference * torch.arange(longest + 1) + 1e-9) / (difference.cumsum(1) + 1e-9)
    left, middle, right = dip[:, shortest - 1 : -2], dip[:, shortest:-1], dip[:, shortest + 1 :]
    # The first dip that is nearly the deepest: the later ones are multiples of the period.
    lag = ((middle <= middle.amin(1, keepdim=True) + 0.1) & (middle <= right)).int().argmax(1, keepdim=True)
    a, b, c = (values.gather(1, lag)[:, 0] for values in (left, middle, right))
    period = shortest + lag[:, 0] + (0.5 * (a - c) / (a - 2 * b + c).clamp(min=1e-9)).clamp(-1, 1)
    hz = settings.rate / period * ((b < 0.35) & (energy[:, 0] > 1e-4 * energy[:, 0].max()))
    return F.pad(hz, (1, 1)).unfold(0, 3, 1).median(1).values  # removes one-frame slips
