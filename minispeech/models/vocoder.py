"""A source-filter vocoder: small networks choose the pitch and two filters, and signal processing makes the wave.

    mel -> pitch network  -> F0 -> pulse train -> harmonic filter -+
        -> filter network          white noise -> noise filter    -+-> matched to the mel -> wave

The method is that of Liu, Chen and Yu 2020, "Neural Homomorphic Vocoder". Nothing has to learn what a periodic wave
is, so minutes on a CPU are enough. Departures:
- F0 is classified from the mel, as in CREPE (Kim et al. 2018), so that the mel is the only input.
- The filters are minimum-phase, and are given as corrections to the mel's own envelope, not as complex cepstra.
- The wave's STFT is then rescaled until it has the given mel. Training goes through one round of it.
- There is no discriminator. In training the pulses are put where the recording has its own, so that the shortest
  window of the spectral loss can teach the shape of a single period.

Axes: B batch, T frames, M mels, N = (T - 1)·hop samples, J = 2T - 1 filters, F bins, P pitch classes. A mel is the
natural logarithm of mel-weighted magnitudes, and its frame t is centred on sample t·hop. F0 is in Hz.

>>> model, wave = SourceFilter(**PRESETS["small"]), 0.1 * torch.randn(2, 20 * 256)
>>> mel, f0_hz = model.mel_magnitudes(wave).clamp(min=1e-3).log(), torch.full((2, 21), 120.0)
>>> losses = model.losses(mel, wave, f0_hz)
>>> sum(losses.values()).backward()
>>> tuple(model(mel).shape)
(2, 5120)
"""

import math
from functools import partial, reduce
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "paper": {"width": 384, "layers": 8, "pitch_width": 192, "pitch_layers": 3},  # our sizes, for hours on a GPU
}
LOWEST_HZ = 50
HIGHEST_HZ = 800
PITCH_CLASSES = 192  # 25 cents apart
PITCH_BLUR_OCTAVES = 25 / 1200  # the deviation of the soft label round the true F0
PITCH_WEIGHT = 0.03
CYCLE = 2**40  # phase is summed in whole numbers, this many to a cycle
LOSS_WINDOWS_S = (0.004, 0.016, 0.032, 0.064)  # from inside one period to several of the longest
COMPRESSION = 0.15  # the loss compares powers to this exponent (magnitudes to 0.3), as loudness does
HARMONIC_OFFSET = 0.3  # in nepers: how far each filter lies under the mel's envelope before training
NOISE_OFFSET = 1.2
MAX_LOG_GAIN = 4.0
ENVELOPE_HZ = 60  # the deviation of the blur that hides the harmonics: this, and a share of the frequency
ENVELOPE_SHARE = 0.02
NEGLIGIBLE = 3.7e-6  # the blur ends here, at five deviations: tinier weights would be slow denormals
AT_FLOOR = 0.00995  # 1% in nepers: a band this near the floor may have been any amount quieter
MATCH_LIMITS = (-3.0, 2.0)  # in nepers: the most that one round of matching takes from or adds to a band
MATCH_MOMENTUM = 0.5
SHARPEN_FRAMES = 9  # each value moves away from the mean of this many frames,
SHARPEN_IN_TIME = 0.4  # by this share of its distance from it;
SHARPEN_BANDS = 13  # and then likewise across the bands
SHARPEN_IN_FREQUENCY = 0.2
SHARPEN_FORMANTS = 0.45  # the envelope gets this much more, which would make the harmonics harsh
LEVEL_FRAMES = 41  # sharpening keeps the energy of each stretch of this length


# Signal processing. Nothing here is learnt.


def exact_product(values: Tensor, matrix: Tensor) -> Tensor:
    """`values @ matrix`, in full precision even under autocast: half precision is for the networks alone."""
    with torch.autocast(values.device.type, enabled=False):
        return values @ matrix


def mel_band_edges(n_mels: int, low_hz: float, high_hz: float) -> Tensor:
    """(M + 2,) frequencies, even on Slaney's scale. Band m rises from edge m to edge m + 1 and falls to edge m + 2."""
    log_step = math.log(6.4) / 27  # the scale is linear up to 15 mels at 1 kHz, and logarithmic above
    low, high = (0.015 * hz if hz < 1000 else 15 + math.log(hz / 1000) / log_step for hz in (low_hz, high_hz))
    mels = torch.linspace(low, high, n_mels + 2)
    above_knee_hz = 1000 * torch.exp(log_step * (mels - 15))
    return torch.where(mels < 15, mels / 0.015, above_knee_hz)


def triangles(peaks_hz: Tensor, bins_hz: Tensor) -> Tensor:
    """(peaks, F): the weights that interpolate linearly from peaks to bins. The first and last hold beyond the ends."""
    passed = (bins_hz[:, None] - peaks_hz[:-1]) / peaks_hz.diff()  # (F, peaks - 1): how much of each gap lies below
    passed = F.pad(passed.clamp(0, 1), (1, 0), value=1)  # all that comes before the first peak lies below
    passed = F.pad(passed, (0, 1))  # and none of what comes after the last
    return -passed.diff().T


def minimum_phase(log_gains: Tensor) -> Tensor:
    """The phase (..., F) of the causal filter that has these log gains (..., F) and rings the least."""
    cepstrum = torch.fft.irfft(log_gains)
    positive, _ = cepstrum.chunk(2, dim=-1)  # the negative quefrencies mirror these, and are folded onto them
    return 2 * torch.fft.rfft(positive, cepstrum.shape[-1]).imag


def upsample(values: Tensor, hop: int) -> Tensor:
    """(B, T) -> (B, N), by linear interpolation."""
    fractions = torch.arange(hop).to(values) / hop
    return torch.lerp(values[:, :-1, None], values[:, 1:, None], fractions).flatten(1)


def pulse_train(phase: Tensor, f0: Tensor) -> Tensor:
    """Equal cosines at every harmonic under the Nyquist frequency, with unit power: a pulse at each whole `phase`.

    Both are (B, N): `phase` in cycles, and `f0` in cycles a sample.
    """
    angle = math.pi * (phase - phase.round())
    angle = angle.abs().clamp(min=1e-6)  # half the phase's angle; a pulse is symmetric
    harmonics = 0.49 / f0
    top = harmonics.floor()
    doubled = 2 * top * angle
    below_top = torch.sin(doubled - angle) / angle.sin() - 1  # Dirichlet's closed form of 2 Σ cos(2k·angle)
    at_top = 2 * (harmonics - top) * doubled.cos()  # it fades in as F0 falls, which avoids a click
    return (below_top + at_top) * f0.sqrt()


def align_phase(phase: Tensor, wave: Tensor, hop: int) -> Tensor:
    """Shift `phase` (B, N) slowly, so that its pulses fall on the bursts of energy in `wave` (B, N).

    The high frequencies of a voice peak when the glottis closes. Demodulating their energy at F0 tells where in the
    period that is, whatever the recording's polarity.
    """
    high_passed = F.pad(wave.diff(n=2), (2, 0))
    energy = high_passed.square().unflatten(1, (-1, hop))  # (B, T - 1, hop)
    energy /= (energy.mean(2, keepdim=True) + 1e-9).sqrt()  # so that loud frames do not drown the rest
    phasors = torch.polar(energy, math.tau * phase.view_as(energy)).sum(2)  # (B, T - 1)
    # Smooth them over six hops. The even width moves them from the T - 1 hops to the T frames at their ends.
    phasors = F.pad(phasors, (3, 3)).unfold(1, 6, 1) @ phasors.new_tensor([1, 2, 3, 3, 2, 1])  # (B, T)
    offset = phasors.angle() / math.tau  # in cycles
    wraps = F.pad(offset, (1, 0)).diff().round().long()
    return phase - upsample(offset - wraps.cumsum(1), hop)


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """(B, frames, size) -> (B, samples): the sum of the frames, each `hop` samples after the one before."""
    parts = frames.split(hop, dim=2)
    last = len(parts) - 1
    delayed = (F.pad(part, (0, hop - part.shape[2], delay, last - delay)) for delay, part in enumerate(parts))
    return reduce(torch.add, delayed).flatten(1)


def power(spectrum: Tensor) -> Tensor:
    return (spectrum * spectrum.conj()).real  # several times quicker than abs()


def apply_filters(sources: Tensor, responses: Tensor, step: int) -> Tensor:
    """Filter each source (B, sources, N) by its response (B, sources, J, F), which changes every `step` samples.

    The result (B, N) is their sum. Each filter takes a windowed piece of two steps, and has two more to ring in.
    """
    size = 2 * step
    window = torch.hann_window(size).to(sources)
    pieces = F.pad(sources, (step, step)).unfold(2, size, step) * window  # (B, sources, J, size)
    spectra = torch.fft.rfft(pieces, 2 * size) * responses
    filtered = overlap_add(torch.fft.irfft(spectra.sum(1)), step)
    return filtered.narrow(1, step, sources.shape[2])


def sharpen(mel: Tensor, envelope: Tensor) -> Tensor:
    """A postfilter for predicted mels (B, T, M), which keeps their level and colour. `envelope` has no harmonics.

    A model that is trained on mean errors hedges: its formants are too broad and its changes too slow. This is unsharp
    masking: of the formants, in time, and in frequency.
    """

    def local_mean(x: Tensor, size: int) -> Tensor:
        return F.avg_pool1d(x, size, stride=1, padding=size // 2, count_include_pad=False)

    def level(x: Tensor) -> Tensor:
        energy = x.exp().square().sum(2, keepdim=True)  # (B, T, 1)
        return local_mean(energy.mT, LEVEL_FRAMES).mT

    def colour(x: Tensor) -> Tensor:
        return (2 * x).logsumexp(1, keepdim=True)  # (B, 1, M): the long-term spectrum, by which a voice is known

    formants = envelope - local_mean(envelope, SHARPEN_BANDS)
    sharp = mel + SHARPEN_FORMANTS * formants
    sharp = sharp.lerp(local_mean(sharp.mT, SHARPEN_FRAMES).mT, -SHARPEN_IN_TIME)
    sharp = sharp.lerp(local_mean(sharp, SHARPEN_BANDS), -SHARPEN_IN_FREQUENCY)
    sharp = sharp + (level(mel) / level(sharp)).log() / 2
    return sharp + (colour(mel) - colour(sharp)) / 2


def spectral_loss(wave: Tensor, target: Tensor, rate: int = 16000) -> Tensor:
    """The L1 distance between compressed STFT magnitudes of two waves (B, N), summed over several resolutions."""

    def loudness(x: Tensor, size: int) -> Tensor:
        window = F.normalize(torch.hann_window(size, device=x.device), dim=0)
        spectrum = torch.fft.rfft(x.unfold(1, size, size // 2) * window)  # (B, frames, F)
        log_power = (power(spectrum) + 1e-8).log()
        return torch.exp(COMPRESSION * log_power)

    sizes = (2 ** round(math.log2(seconds * rate)) for seconds in LOSS_WINDOWS_S)
    return reduce(torch.add, (F.l1_loss(loudness(wave, size), loudness(target, size)) for size in sizes))


# The networks.


class Block(nn.Module):
    """As in ConvNeXt: a depthwise convolution mixes five frames, and then two linear layers mix the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, (1, 5), padding=(0, 2), groups=width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, width) -> the same."""
        image = x.mT.unsqueeze(2)  # (B, width, 1, T), channels last: the quickest kernel on a CPU
        mixed = x + self.conv(image).squeeze(2).mT
        return x + self.down(F.gelu(self.up(self.norm(mixed))))


class Network(nn.Module):
    """(B, T, n_in) -> (B, T, n_out). Each layer sees two more frames on each side."""

    def __init__(self, n_in: int, n_out: int, width: int, layers: int) -> None:
        super().__init__()
        self.input = nn.Linear(n_in, width)
        self.blocks = nn.Sequential(*(Block(width) for _ in range(layers)))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, n_out)

    def forward(self, x: Tensor) -> Tensor:
        hidden = self.norm(self.blocks(self.input(x)))
        return self.output(hidden).to(x.dtype)


class SourceFilter(nn.Module):
    """Mel in, wave out. The keywords up to `floor` say how the mel was made; its filters are Slaney's, as librosa's.

    `hop` and `window` must be even, and `window` from twice the hop to `n_fft`.
    """

    def __init__(
        self,
        rate: int = 16000,
        n_fft: int = 1024,
        window: int = 800,
        hop: int = 256,
        n_mels: int = 80,
        low_hz: float = 0.0,
        high_hz: float = 8000.0,
        floor: float = 1e-3,  # of a mel's magnitudes, before the logarithm
        width: int = 128,
        layers: int = 4,
        pitch_width: int = 128,
        pitch_layers: int = 2,
    ) -> None:
        super().__init__()
        self.rate = rate
        self.n_fft = n_fft
        self.window = window
        self.hop = hop
        self.log_floor = math.log(floor)
        self.pitch_network = Network(2 * n_mels + 1, PITCH_CLASSES, pitch_width, pitch_layers)
        self.filter_network = Network(2 * n_mels + 2, 4 * n_mels, width, layers)
        for parameter in self.filter_network.output.parameters():
            nn.init.zeros_(parameter)  # so training starts from the mel's own envelope

        edges_hz = mel_band_edges(n_mels, low_hz, high_hz)
        low, centres, high = edges_hz.unfold(0, 3, 1).T  # each (M,)
        bins_hz = torch.fft.rfftfreq(n_fft, 1 / rate)
        filter_bins_hz = torch.fft.rfftfreq(2 * hop, 1 / rate)
        distances = (centres[:, None] - centres) / (ENVELOPE_HZ + ENVELOPE_SHARE * centres)
        nearness = F.threshold(torch.exp(distances.square() / -2), NEGLIGIBLE, 0)

        constant = partial(nn.Buffer, persistent=False)
        self.hann = constant(torch.hann_window(window))
        self.to_mels = constant(triangles(edges_hz, bins_hz)[1:-1].T * 2 / (high - low))  # (F, M), of unit area
        self.to_bins = constant(triangles(centres, bins_hz))  # (M, F)
        self.to_envelope = constant(nearness / nearness.sum(0))  # (M, M): a blur that hides the harmonics
        self.to_filter_gain = constant(triangles(centres, filter_bins_hz))  # (M, F)
        self.to_filter_phase = constant(minimum_phase(self.to_filter_gain))  # the phase is linear in the log gains
        self.class_octaves = constant(torch.linspace(math.log2(LOWEST_HZ), math.log2(HIGHEST_HZ), PITCH_CLASSES))

    # Analysis. This STFT and its inverse take half the time of torch's own pair.

    def _stft(self, wave: Tensor) -> Tensor:
        """(B, N) -> complex (B, T, F)."""
        half = self.window // 2
        # The ends are reflected by hand, since on CUDA the gradient of torch's reflection is not deterministic.
        before = wave.narrow(1, 1, half).flip(1)
        after = wave[:, -half - 1 : -1].flip(1)
        frames = torch.cat([before, wave, after], 1).unfold(1, self.window, self.hop)
        return torch.fft.rfft(frames * self.hann, self.n_fft)

    def _istft(self, spectrum: Tensor, samples: int) -> Tensor:
        """Complex (B, T, F) -> the wave (B, N) whose STFT is nearest to it."""
        frames = torch.fft.irfft(spectrum)[..., : self.window] * self.hann
        weights = self.hann.square().expand_as(frames[:1])
        wave, weight = (overlap_add(x, self.hop).narrow(1, self.window // 2, samples) for x in (frames, weights))
        return wave / weight

    def _bands(self, spectrum: Tensor) -> Tensor:
        """Complex (B, T, F) -> mel magnitudes (B, T, M)."""
        return exact_product((power(spectrum) + 1e-18).sqrt(), self.to_mels)

    def mel_magnitudes(self, wave: Tensor) -> Tensor:
        """(B, N) -> (B, T, M): a mel before its floor and logarithm."""
        return self._bands(self._stft(wave))

    def _envelope(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, M) -> the same with the harmonics blurred away, and its mean (B, T, 1)."""
        envelope = exact_product(mel.exp(), self.to_envelope).log()
        return envelope, envelope.mean(2, keepdim=True)

    # The source.

    def pitch(self, mel: Tensor) -> tuple[Tensor, Tensor]:
        """(B, T, M) -> F0 (B, T), and its logits (B, T, P). Unvoiced frames get one, but no harmonics."""
        envelope, level = self._envelope(mel)
        ripple = torch.expm1(mel - envelope)  # the harmonics, in the bands narrow enough to show them
        features = [2 * ripple, (envelope - level) / 2, level / 2 + 2]  # each about ±1
        logits = self.pitch_network(torch.cat(features, 2))

        # F0 is the mean within a semitone of the likeliest class, so that no other octave pulls.
        near = logits.argmax(2, keepdim=True) + torch.arange(-4, 5, device=mel.device)
        near = near.clamp(0, PITCH_CLASSES - 1)  # (B, T, 9)
        weights = logits.detach().gather(2, near).softmax(2)  # only the pitch loss trains the pitch network
        octaves = (weights * self.class_octaves[near]).sum(2)
        return 2**octaves, logits

    def _cycles_per_sample(self, f0_hz: Tensor) -> Tensor:
        """(B, T) -> (B, N), gliding evenly in octaves."""
        log_hz = f0_hz.clamp(LOWEST_HZ, HIGHEST_HZ).log()
        return upsample(log_hz, self.hop).exp() / self.rate

    def phase(self, f0_hz: Tensor) -> Tensor:
        """F0 (B, T) -> its integral (B, N), in cycles from 0 to 1. A sum of floats would soon lose its precision."""
        steps = (CYCLE * self._cycles_per_sample(f0_hz)).long()
        return (steps.cumsum(1) % CYCLE).to(f0_hz) / CYCLE

    # The filters.

    def _filters(self, mel: Tensor, f0_hz: Tensor, pulses: Tensor) -> Tensor:
        """The complex responses (B, 2, J, F) of the harmonic and the noise filter, twice a frame."""
        envelope, level = self._envelope(mel)
        # The network compares the mel's ripple with that of bare pulses, and so tells how much of a band is harmonic.
        pulse_mel = self.mel_magnitudes(pulses)
        pulse_ripple = (pulse_mel / exact_product(pulse_mel, self.to_envelope) + 0.05).log()
        octaves = (f0_hz[..., None] / 150).log2()
        features = [mel - envelope.lerp(level, 0.5), pulse_ripple / 2, level / 2 + 2, octaves]  # each about ±1
        corrections = self.filter_network(torch.cat(features, 2))  # (B, T, 2 times × 2 sources × M)

        # Each frame has a filter for the point halfway from the frame before, and one for its own centre.
        halfway = envelope.lerp(envelope.roll(1, dims=1), 0.5)
        starts = [start - offset for start in (halfway, envelope) for offset in (HARMONIC_OFFSET, NOISE_OFFSET)]
        log_gains = (torch.cat(starts, 2) + corrections).clamp(max=MAX_LOG_GAIN)
        batch, _, n_mels = mel.shape
        log_gains = log_gains.view(batch, -1, 2, n_mels)[:, 1:].transpose(1, 2)  # (B, 2, J, M)
        gain = exact_product(log_gains, self.to_filter_gain).exp()  # (B, 2, J, F)
        angle = exact_product(log_gains, self.to_filter_phase)
        return torch.complex(gain * angle.cos(), gain * angle.sin())

    # Matching.

    def _match_bands(self, wave: Tensor, mel: Tensor, rounds: int) -> Tensor:
        """Move a wave (B, N) towards one that has this mel.

        A round multiplies each band of the wave's STFT by what it lacks. Frames overlap, so that leaves some error for
        the next. This is fast Griffin-Lim (Perraudin et al. 2013) with a mel as its constraint; it keeps the voice
        natural because it starts from the pulses' phases, not from random ones.
        """
        at_floor = mel < self.log_floor + AT_FLOOR
        ahead = wave
        for index in range(rounds):
            spectrum = self._stft(ahead)
            lack = mel - self._bands(spectrum).log()  # (B, T, M)
            lack = torch.where(at_floor, lack.clamp(max=0), lack).clamp(*MATCH_LIMITS)
            gains = exact_product(lack, self.to_bins).exp()
            previous = wave
            wave = self._istft(spectrum * gains, wave.shape[1])
            ahead = wave.lerp(previous, -MATCH_MOMENTUM) if index else wave
        return wave

    # Use and training.

    def forward(
        self,
        mel: Tensor,
        f0_hz: Tensor | None = None,
        *,
        phase: Tensor | None = None,
        noise: Tensor | None = None,
        rounds: int = 6,
        smooth: bool = False,
    ) -> Tensor:
        """(B, T, M) -> a wave (B, N), after this many `rounds` of matching.

        F0 (B, T), the pulses' phase (B, N) and the white noise (B, N) are found or drawn unless they are given.
        `smooth` is for a mel that a model has predicted. It is sharpened first.
        """
        f0_hz = self.pitch(mel)[0] if f0_hz is None else f0_hz
        phase = self.phase(f0_hz) if phase is None else phase
        noise = torch.randn_like(phase) if noise is None else noise
        if smooth:
            mel = sharpen(mel, self._envelope(mel)[0]).clamp(min=self.log_floor)
        pulses = pulse_train(phase, self._cycles_per_sample(f0_hz))  # (B, N)
        responses = self._filters(mel, f0_hz, pulses)
        wave = apply_filters(torch.stack([pulses, noise], 1), responses, self.hop // 2)
        return self._match_bands(wave, mel, rounds)

    def losses(self, mel: Tensor, wave: Tensor, f0_hz: Tensor) -> dict[str, Tensor]:
        """The terms to add up for a mel (B, T, M), its wave (B, N), and a tracker's F0 (B, T), 0 where unvoiced."""
        voiced = f0_hz > 0

        # Pitch: the divergence from a narrow Gaussian round the tracker's F0, on voiced frames.
        own_hz, logits = self.pitch(mel)
        octaves = f0_hz.clamp(LOWEST_HZ, HIGHEST_HZ).log2()
        deviations = (octaves[..., None] - self.class_octaves) / PITCH_BLUR_OCTAVES  # (B, T, P)
        log_labels = (deviations.square() / -2).log_softmax(2)
        divergence = F.kl_div(logits.log_softmax(2), log_labels, reduction="none", log_target=True).sum(2)
        pitch_loss = (divergence * voiced).sum() / voiced.sum().clamp(min=1)

        # Filters: they get the tracker's F0 where it has one, so that the two networks learn apart.
        f0_hz = torch.where(voiced, f0_hz, own_hz)
        phase = align_phase(self.phase(f0_hz), wave, self.hop)
        made = self(mel, f0_hz, phase=phase, rounds=1)
        return {"spectral": spectral_loss(made, wave, self.rate), "pitch": PITCH_WEIGHT * pitch_loss}
