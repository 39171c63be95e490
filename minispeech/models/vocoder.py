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
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["PRESETS", "SourceFilter", "spectral_loss"]

PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "paper": dict(width=384, layers=8, pitch_width=192, pitch_layers=3),  # no paper's sizes: for hours on a GPU
}
LOWEST_HZ = 50
HIGHEST_HZ = 800
PITCH_CLASSES = 192  # 25 cents apart
PITCH_BLUR_CENTS = 25  # the deviation of the soft label round the true F0
PITCH_WEIGHT = 0.03
LOSS_WINDOWS_S = (0.004, 0.016, 0.032, 0.064)  # from inside one period to several of the longest
COMPRESSION = 0.3  # the loss compares magnitudes to this power, as loudness does
START_GAINS = (-0.3, -1.2)  # of the harmonic and the noise filter over the envelope, in nepers, before training
MAX_LOG_GAIN = 4.0
ENVELOPE_HZ = 60  # the deviation of the blur that hides the harmonics: this, and a share of the frequency
ENVELOPE_SHARE = 0.02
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

    def to_mels(hz: float) -> float:
        return 0.015 * hz if hz < 1000 else 15 + math.log(hz / 1000) / log_step

    mels = torch.linspace(to_mels(low_hz), to_mels(high_hz), n_mels + 2)
    return torch.where(mels < 15, mels / 0.015, 1000 * torch.exp(log_step * (mels - 15)))


def triangles(edges_hz: Tensor, bins_hz: Tensor) -> Tensor:
    """(M, F), with peaks of 1. Between the first peak and the last they sum to 1, so they interpolate bands to bins."""
    low = edges_hz[:-2, None]
    centre = edges_hz[1:-1, None]
    high = edges_hz[2:, None]
    rising = (bins_hz - low) / (centre - low)
    falling = (high - bins_hz) / (high - centre)
    return torch.minimum(rising, falling).clamp(min=0)


def minimum_phase(log_gains: Tensor) -> Tensor:
    """The phase (..., F) of the causal filter that has these log gains (..., F) and rings the least."""
    cepstrum = torch.fft.irfft(log_gains)
    n = torch.arange(cepstrum.shape[-1], device=cepstrum.device)
    folded = cepstrum * (1 + torch.sign(len(n) / 2 - n))  # negative quefrencies are added to the positive ones
    return torch.fft.rfft(folded).imag.contiguous()


def upsample(values: Tensor, factor: int) -> Tensor:
    """(B, T) -> (B, (T - 1)·factor), by linear interpolation."""
    fractions = torch.arange(factor, device=values.device, dtype=values.dtype) / factor
    return torch.lerp(values[:, :-1, None], values[:, 1:, None], fractions).flatten(1)


def pulse_train(phase: Tensor, f0: Tensor) -> Tensor:
    """Equal cosines at every harmonic under the Nyquist frequency, with unit power: a pulse at each whole `phase`.

    Both are (B, N): `phase` in cycles, and `f0` in cycles a sample.
    """
    angle = math.pi * (phase - phase.round())
    angle = torch.where(angle.abs() < 1e-6, 1e-6, angle)
    harmonics = 0.49 / f0 - 1
    whole = harmonics.floor()
    summed = torch.sin((2 * whole + 1) * angle) / torch.sin(angle) - 1  # Dirichlet's closed form of 2 Σ cos(2k·angle)
    last = 2 * torch.cos(2 * (whole + 1) * angle)  # it fades in as F0 falls, which avoids a click
    return (summed + (harmonics - whole) * last) * f0.sqrt()


def align_phase(phase: Tensor, wave: Tensor, hop: int) -> Tensor:
    """Shift `phase` (B, N) slowly, so that its pulses fall on the bursts of energy in `wave` (B, N).

    The high frequencies of a voice peak when the glottis closes. Demodulating their energy at F0 tells where in the
    period that is, whatever the recording's polarity.
    """
    high_passed = F.pad(wave.diff(n=2), (2, 0))
    energy = high_passed.square().unflatten(1, (-1, hop))  # (B, T - 1, hop)
    energy = energy / (energy.mean(2, keepdim=True) + 1e-9).sqrt()  # so that loud frames do not drown the rest
    angle = 2 * math.pi * phase.view_as(energy)
    phasor = torch.stack([(energy * angle.sin()).sum(2), (energy * angle.cos()).sum(2)], 1)  # (B, 2, T - 1)
    # Smooth it over six hops. The even width moves it from the T - 1 hops to the T frames at their ends.
    phasor = F.avg_pool1d(phasor, 3, stride=1, padding=1)
    phasor = F.avg_pool1d(phasor, 4, stride=1, padding=2)  # (B, 2, T)
    offset = torch.atan2(phasor[:, 0], phasor[:, 1]) / (2 * math.pi)  # in cycles
    steps = F.pad(offset, (1, 0)).diff()
    unwrapped = (steps - steps.round()).cumsum(1)
    return phase - upsample(unwrapped, hop)


def overlap_add(frames: Tensor, hop: int) -> Tensor:
    """(B, frames, size) -> (B, samples): the sum of the frames, each `hop` samples after the one before."""
    parts = frames.split(hop, dim=2)
    total = frames.new_zeros(len(frames), frames.shape[1] + len(parts) - 1, hop)
    for delay, part in enumerate(parts):
        total[:, delay : delay + frames.shape[1], : part.shape[2]] += part
    return total.flatten(1)


def power(spectrum: Tensor) -> Tensor:
    return (spectrum * spectrum.conj()).real


def apply_filters(sources: Tensor, responses: Tensor) -> Tensor:
    """Filter each source (B, sources, N) by its changing response (B, sources, J, F), and sum them: (B, N).

    Each filter takes a Hann-windowed piece of two steps, which leaves it two more to ring in.
    """
    step = (responses.shape[3] - 1) // 2
    window = torch.hann_window(2 * step, device=sources.device, dtype=sources.dtype)
    pieces = F.pad(sources, (step, step)).unfold(2, 2 * step, step) * window  # (B, sources, J, 2·step)
    spectra = torch.fft.rfft(pieces, 4 * step) * responses
    filtered = overlap_add(torch.fft.irfft(spectra.sum(1)), step)
    return filtered[:, step : step + sources.shape[2]]


def sharpen(mel: Tensor, envelope: Tensor) -> Tensor:
    """A postfilter for predicted mels (B, T, M), which keeps their level and colour. `envelope` has no harmonics.

    A model that is trained on mean errors hedges: its formants are too broad and its changes too slow. This is unsharp
    masking: of the formants, in time, and in frequency.
    """

    def local_mean(x: Tensor, size: int) -> Tensor:
        return F.avg_pool1d(x, size, stride=1, padding=size // 2, count_include_pad=False)

    def log_level(x: Tensor) -> Tensor:
        energy = (2 * x).exp().sum(2)[:, None]  # (B, 1, T)
        return local_mean(energy, LEVEL_FRAMES).log().mT / 2

    def log_colour(x: Tensor) -> Tensor:
        return (2 * x).logsumexp(1, keepdim=True) / 2  # (B, 1, M): the long-term spectrum, by which a voice is known

    sharp = mel + SHARPEN_FORMANTS * (envelope - local_mean(envelope, SHARPEN_BANDS))
    sharp = sharp + SHARPEN_IN_TIME * (sharp - local_mean(sharp.mT, SHARPEN_FRAMES).mT)
    sharp = sharp + SHARPEN_IN_FREQUENCY * (sharp - local_mean(sharp, SHARPEN_BANDS))
    sharp = sharp + log_level(mel) - log_level(sharp)
    return sharp + log_colour(mel) - log_colour(sharp)


def spectral_loss(wave: Tensor, target: Tensor, rate: int = 16000) -> Tensor:
    """The L1 distance between compressed STFT magnitudes of two waves (B, N), summed over several resolutions."""

    def loudness(x: Tensor, size: int) -> Tensor:
        window = torch.hann_window(size, device=x.device, dtype=x.dtype)
        spectrum = torch.fft.rfft(x.unfold(1, size, size // 2) * (window / window.norm()))  # (B, frames, F)
        return torch.exp(COMPRESSION / 2 * (power(spectrum) + 1e-8).log())

    sizes = [2 ** round(math.log2(seconds * rate)) for seconds in LOSS_WINDOWS_S]
    return torch.stack([F.l1_loss(loudness(wave, size), loudness(target, size)) for size in sizes]).sum()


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
        image = x[:, None].permute(0, 3, 1, 2)  # (B, width, 1, T), channels last: the quickest kernel on a CPU
        mixed = x + self.conv(image).permute(0, 2, 3, 1).flatten(1, 2)  # (B, T, width)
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
        return self.output(self.norm(self.blocks(self.input(x)))).to(x.dtype)


class SourceFilter(nn.Module):
    """Mel in, wave out. The keywords up to `floor` say how the mel was made; its filters are Slaney's, as librosa's."""

    hann: Tensor
    to_mels: Tensor
    to_bins: Tensor
    to_envelope: Tensor
    to_filter_gain: Tensor
    to_filter_phase: Tensor
    class_octaves: Tensor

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
        if hop % 2 or not 2 * hop <= window <= n_fft:
            raise ValueError("hop must be even, and window from twice the hop to n_fft")
        self.rate = rate
        self.n_fft = n_fft
        self.hop = hop
        self.floor = floor
        self.pitch_network = Network(2 * n_mels + 1, PITCH_CLASSES, pitch_width, pitch_layers)
        self.filter_network = Network(2 * n_mels + 2, 4 * n_mels, width, layers)
        nn.init.zeros_(self.filter_network.output.weight)  # so training starts from the mel's own envelope
        nn.init.zeros_(self.filter_network.output.bias)

        edges_hz = mel_band_edges(n_mels, low_hz, high_hz)
        centres_hz = edges_hz[1:-1]
        bins_hz = torch.fft.rfftfreq(n_fft, 1 / rate)
        filter_bins_hz = torch.fft.rfftfreq(2 * hop, 1 / rate)
        to_filter_gain = triangles(edges_hz, filter_bins_hz.clamp(centres_hz[0], centres_hz[-1]))
        distances = (centres_hz[:, None] - centres_hz) / (ENVELOPE_HZ + ENVELOPE_SHARE * centres_hz)
        nearness = torch.exp(-0.5 * distances.square()) * (distances.abs() < 5)  # tiny weights would be slow denormals
        constants = dict(
            hann=torch.hann_window(window),
            to_mels=triangles(edges_hz, bins_hz).T * 2 / (edges_hz[2:] - edges_hz[:-2]),  # (F, M), of unit area
            to_bins=triangles(edges_hz, bins_hz.clamp(centres_hz[0], centres_hz[-1])),  # (M, F)
            to_envelope=nearness / nearness.sum(0),  # (M, M): a blur that hides the harmonics
            to_filter_gain=to_filter_gain,  # (M, F)
            to_filter_phase=minimum_phase(to_filter_gain),  # (M, F): the phase is linear in the log gains
            class_octaves=torch.linspace(math.log2(LOWEST_HZ), math.log2(HIGHEST_HZ), PITCH_CLASSES),
        )
        for name, constant in constants.items():
            self.register_buffer(name, constant, persistent=False)

    # Analysis.

    def _stft(self, wave: Tensor) -> Tensor:
        """(B, N) -> complex (B, T, F). With `_istft`, it takes half the time of torch's own pair."""
        window = len(self.hann)
        padded = F.pad(wave, (window // 2, window - window // 2), mode="reflect")
        return torch.fft.rfft(padded.unfold(1, window, self.hop) * self.hann, self.n_fft)

    def _istft(self, spectrum: Tensor) -> Tensor:
        """Complex (B, T, F) -> the wave (B, N) whose STFT is nearest to it."""
        window = len(self.hann)
        frames = torch.fft.irfft(spectrum, self.n_fft)[..., :window] * self.hann
        weights = self.hann.square().expand(1, frames.shape[1], window)
        inside = slice(window // 2, window // 2 + (frames.shape[1] - 1) * self.hop)
        return overlap_add(frames, self.hop)[:, inside] / overlap_add(weights, self.hop)[:, inside]

    def _bands(self, spectrum: Tensor) -> Tensor:
        """Complex (B, T, F) -> mel magnitudes (B, T, M)."""
        return exact_product((power(spectrum) + 1e-18).sqrt(), self.to_mels)

    def mel_magnitudes(self, wave: Tensor) -> Tensor:
        """(B, N) -> (B, T, M): a mel before its floor and logarithm."""
        return self._bands(self._stft(wave))

    def _envelope(self, magnitudes: Tensor) -> Tensor:
        """Mel magnitudes (B, T, M) -> their logarithm (B, T, M) with the harmonics blurred away."""
        return exact_product(magnitudes, self.to_envelope).log()

    # The source.

    def _pitch_logits(self, mel: Tensor) -> Tensor:
        """(B, T, M) -> (B, T, P)."""
        envelope = self._envelope(mel.exp())
        level = envelope.mean(2, keepdim=True)
        ripple = (mel - envelope).exp() - 1  # the harmonics, in the bands narrow enough to show them
        return self.pitch_network(torch.cat([2 * ripple, (envelope - level) / 2, level / 2 + 2], 2))

    def _expected_f0(self, logits: Tensor) -> Tensor:
        """(B, T, P) -> (B, T): the mean within a semitone of the likeliest class, so that no other octave pulls."""
        offsets = torch.arange(-4, 5, device=logits.device)
        near = (logits.argmax(2, keepdim=True) + offsets).clamp(0, PITCH_CLASSES - 1)  # (B, T, 9)
        weights = logits.detach().gather(2, near).softmax(2)  # only the pitch loss trains the pitch network
        return 2 ** (weights * self.class_octaves[near]).sum(2)

    def pitch(self, mel: Tensor) -> Tensor:
        """(B, T, M) -> F0 (B, T). Unvoiced frames get one too; the harmonic filter shuts there."""
        return self._expected_f0(self._pitch_logits(mel))

    def _cycles_per_sample(self, f0_hz: Tensor) -> Tensor:
        """(B, T) -> (B, N), gliding evenly in octaves."""
        return upsample(f0_hz.clamp(LOWEST_HZ, HIGHEST_HZ).log(), self.hop).exp() / self.rate

    def phase(self, f0_hz: Tensor) -> Tensor:
        """F0 (B, T) -> its integral (B, N), in cycles from 0 to 1."""
        # Whole cycles are dropped after each frame: one long sum would soon outgrow float32's precision.
        within_frame = self._cycles_per_sample(f0_hz).unflatten(1, (-1, self.hop)).cumsum(2)  # (B, T - 1, hop)
        at_start = F.pad(within_frame[:, :-1, -1].frac().cumsum(1), (1, 0)).frac()  # (B, T - 1)
        return (at_start[..., None] + within_frame).frac().flatten(1)

    # The filters.

    def _filters(self, mel: Tensor, f0_hz: Tensor, pulses: Tensor) -> Tensor:
        """The complex responses (B, 2, J, F) of the harmonic and the noise filter, twice a frame."""
        envelope = self._envelope(mel.exp())
        level = envelope.mean(2, keepdim=True)
        # The network compares the mel's ripple with that of bare pulses, and so tells how much of a band is harmonic.
        pulse_mel = self.mel_magnitudes(pulses)
        pulse_ripple = (pulse_mel / exact_product(pulse_mel, self.to_envelope) + 0.05).log()
        octaves = (f0_hz[..., None] / 150).log2()
        features = [mel - (envelope + level) / 2, pulse_ripple / 2, level / 2 + 2, octaves]  # each about ±1
        corrections = self.filter_network(torch.cat(features, 2))  # (B, T, 2 times × 2 sources × M)

        # Each frame has a filter for its own centre, and one for the point halfway from the frame before.
        halfway = (envelope + envelope.roll(1, dims=1)) / 2
        envelopes = torch.stack([halfway, envelope], 2).flatten(1, 2)[:, 1:]  # (B, J, M)
        harmonic, noise = corrections.unflatten(2, (2, -1)).flatten(1, 2)[:, 1:].chunk(2, dim=2)  # each (B, J, M)
        log_gains = torch.stack([envelopes + harmonic + START_GAINS[0], envelopes + noise + START_GAINS[1]], 1)
        log_gains = log_gains.clamp(max=MAX_LOG_GAIN)  # (B, 2, J, M)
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
        at_floor = mel < math.log(1.01 * self.floor)  # such a band may have been any amount quieter
        ahead = wave
        for index in range(rounds):
            spectrum = self._stft(ahead)
            lack = mel - self._bands(spectrum).log()  # (B, T, M)
            log_gains = torch.where(at_floor, lack.clamp(max=0), lack).clamp(*MATCH_LIMITS)
            previous = wave
            wave = self._istft(spectrum * exact_product(log_gains, self.to_bins).exp())
            ahead = wave + MATCH_MOMENTUM * (wave - previous) if index else wave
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
        f0_hz = self.pitch(mel) if f0_hz is None else f0_hz
        phase = self.phase(f0_hz) if phase is None else phase
        noise = torch.randn_like(phase) if noise is None else noise
        if smooth:
            mel = sharpen(mel, self._envelope(mel.exp())).clamp(min=math.log(self.floor))
        pulses = pulse_train(phase, self._cycles_per_sample(f0_hz))  # (B, N)
        responses = self._filters(mel, f0_hz, pulses)
        wave = apply_filters(torch.stack([pulses, noise], 1), responses)
        return self._match_bands(wave, mel, rounds)

    def losses(self, mel: Tensor, wave: Tensor, f0_hz: Tensor) -> dict[str, Tensor]:
        """The terms to add up for a mel (B, T, M), its wave (B, N), and a tracker's F0 (B, T), 0 where unvoiced."""
        voiced = f0_hz > 0

        # Pitch: the divergence from a narrow Gaussian round the tracker's F0, on voiced frames.
        logits = self._pitch_logits(mel)  # (B, T, P)
        cents = 1200 * (f0_hz.clamp(LOWEST_HZ, HIGHEST_HZ).log2()[..., None] - self.class_octaves)
        log_labels = (-0.5 * (cents / PITCH_BLUR_CENTS).square()).clamp(min=-30).log_softmax(2)
        divergence = F.kl_div(logits.log_softmax(2), log_labels, reduction="none", log_target=True).sum(2)
        pitch_loss = (divergence * voiced).sum() / voiced.sum().clamp(min=1)

        # Filters: they get the tracker's F0 where it has one, so that the two networks learn apart.
        f0_hz = torch.where(voiced, f0_hz, self._expected_f0(logits))
        phase = align_phase(self.phase(f0_hz), wave, self.hop)
        made = self(mel, f0_hz, phase=phase, rounds=1)
        return dict(spectral=spectral_loss(made, wave, self.rate), pitch=PITCH_WEIGHT * pitch_loss)
