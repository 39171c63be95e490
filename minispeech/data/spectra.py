"""How a separation model hears a wave: its frames, its bands and its features.

Axes: T frames, F bands, K speakers.
"""

import functools
from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..features import istft, power, stft

__all__ = ["Spectra"]

MAGNITUDE_FLOOR = 1e-3  # of normalised features: 60 dB below the mean power


@dataclass(frozen=True)
class Spectra:
    """The settings that a checkpoint keeps as "features". The defaults are the paper's.

    With `knee_hz`, neighbouring bins are pooled into bands that share a mask: a band that starts at f Hz holds
    (f / knee_hz)² bins, and at least one. Most of speech's energy and its resolved harmonics lie low, so little is
    lost, and a higher rate costs the model few more bands.
    """

    rate: int = 8000
    n_fft: int = 256
    hop: int = 64
    normalise: bool = False  # make the features independent of level
    knee_hz: float = 0  # 0 leaves each bin a band of its own

    def at_rate(self, rate: int) -> "Spectra":
        """The same, with frames that last as long at another rate."""
        hop = round(self.hop * rate / self.rate)
        return replace(self, rate=rate, hop=hop, n_fft=hop * self.n_fft // self.hop)

    @property
    def band_widths(self) -> tuple[int, ...]:
        """How many bins each band holds, from low to high."""
        n_bins = self.n_fft // 2 + 1
        if not self.knee_hz:
            return (1,) * n_bins
        widths = []
        first = 0
        while first < n_bins:
            hz = first * self.rate / self.n_fft
            width = max(int((hz / self.knee_hz) ** 2), 1)
            widths.append(min(width, n_bins - first))
            first += width
        return tuple(widths)

    def stft(self, wave: Tensor) -> Tensor:
        """(..., samples) -> complex (..., T, bins)."""
        return stft(wave, self.n_fft, self.hop)

    def features(self, spectrum: Tensor, lengths: Tensor | None = None) -> Tensor:
        """The network's input (..., T, F), from a complex spectrum (..., T, bins) that is zero past `lengths`."""
        bin_power = power(spectrum)
        band_power = bin_power
        if self.knee_hz:
            membership = _membership(self, spectrum.device)
            band_power = bin_power @ membership / membership.sum(0)  # the mean of each band's bins
        magnitude = band_power.sqrt()
        if not self.normalise:
            return magnitude.clamp(min=torch.finfo(torch.float32).eps).log()
        n_frames = spectrum.shape[-2] if lengths is None else lengths.to(spectrum.device)
        mean_power = bin_power.mean(-1).sum(-1) / n_frames
        gain = (mean_power + 1e-20).rsqrt()[..., None, None]
        return (magnitude * gain + MAGNITUDE_FLOOR).log()

    def pool(self, spectra: Tensor) -> Tensor:
        """Complex (..., 1 + K, T, bins), a mixture and then its sources if any -> complex (..., 1 + K, T, F).

        The error of one mask over a band depends only on each signal's energy there, and on each source's inner
        product with the mixture. One complex number a band keeps both, so the losses need not know about bands.
        """
        if not self.knee_hz:
            return spectra
        membership = _membership(self, spectra.device)
        mixture = spectra[..., :1, :, :]
        energy = power(spectra) @ membership
        product = torch.addcmul(spectra.real * mixture.real, spectra.imag, mixture.imag) @ membership
        along = product * (energy[..., :1, :, :] + 1e-30).rsqrt()  # the part that is in phase with the mixture
        across = (energy - along.square()).clamp(min=0).sqrt()
        across[..., 0, :, :] = 0  # the mixture's own, which would be only the root of a rounding error
        return torch.complex(along, across)

    def spread(self, masks: Tensor) -> Tensor:
        """(..., F) -> (..., bins): each bin takes its band's value."""
        return masks @ _membership(self, masks.device).T if self.knee_hz else masks

    def apply_masks(self, masks: Tensor, mixture: Tensor) -> Tensor:
        """Masks (K, T, bins) and a wave (samples,) -> waves (K, samples)."""
        # One more frame with the last mask, so that no sample lies only under the thin edge of a window.
        spectrum = self.stft(F.pad(mixture, (0, self.hop)))
        masks = torch.cat([masks, masks[:, -1:]], 1)
        return istft(spectrum * masks, self.hop, len(mixture))


@functools.lru_cache
def _membership(spectra: Spectra, device: torch.device) -> Tensor:
    """(bins, F), with a 1 where the bin is in the band."""
    band_of_bin = torch.repeat_interleave(torch.tensor(spectra.band_widths))
    return F.one_hot(band_of_bin).float().to(device)
