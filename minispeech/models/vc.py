"""Voice conversion: a decoder from speech units, a speaker and a pitch contour to mels.

The units of VQ-CPC say what is spoken, and little of who speaks. A decoder that learns to rebuild a speaker's own
mels from them must therefore take the voice from its speaker embedding. Given another person's units, it says their
words in that voice. Training needs no transcripts, and no two people saying the same thing.

The method is that of van Niekerk, Nortje and Kamper 2020, "Vector-quantized neural networks for acoustic unit
discovery in the ZeroSpeech 2020 challenge". Departures:
- The paper's decoder is a recurrent network that draws one sample at a time. This one is convolutional, gives all its
  mel frames at once, and leaves the wave to a vocoder.
- It is given an unbroken F0 contour, much as in Polyak et al. 2021, "Speech Resynthesis from Discrete Disentangled
  Self-Supervised Representations", so the melody is the source's.
- It takes any vectors: the codes of the discrete units or, by default in train_vc.py, the encoder's output before
  quantising. That is clearer but keeps more of the voice, so in training the encoder hears perturbed speech: at
  another speed, in a room and in noise. F0 and the mels to rebuild are those of the plain speech. The script also
  puts the level of the speech beside each vector.

Axes: B batch, U units, D their width, T mel frames, M mels, W width. F0 is in Hz, 0 where unvoiced.

>>> model = Decoder(n_speakers=2, unit_dim=32, **PRESETS["small"])
>>> units, positions = torch.randn(2, 40, 32), torch.linspace(0, 39, 50)
>>> f0_hz, speakers = torch.full((2, 50), 120.0), torch.tensor([0, 1])
>>> model.loss(model(units, positions, f0_hz, speakers), torch.randn(2, 50, 80)).backward()
>>> moved_hz = model.move_pitch(f0_hz[0], speaker=1)
>>> tuple(model(units[:1], positions, moved_hz[None], speakers[1:]).shape)
(1, 50, 80)
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

PRESETS: dict[str, dict[str, Any]] = {
    "small": {},
    "paper": {"width": 512, "content_layers": 6, "voice_layers": 6},  # our sizes, for hours on a GPU
}
MIDDLE_HZ = 150  # pitch is counted in octaves from here
COMB_HZ = (40, 1600)  # the band in which a mel shows single harmonics
COMB_POINTS = 40
FILL_FRAMES = 40  # how far a voiced frame's pitch reaches into a gap
SLIP_OCTAVES = 0.7  # further than this from a recording's median, the tracker has slipped
INTERQUARTILE_RANGE = 1.349  # of a normal distribution, in deviations
MIN_SPREAD = 0.02  # octaves
STRETCH_LIMITS = (0.5, 1.5)  # a monotone source is not made to sing
MAX_DEVIATIONS = 3.0


class Block(nn.Module):
    """As in ConvNeXt: a depthwise convolution mixes five frames, and then two linear layers mix the channels."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(width, width, (1, 5), padding=(0, 2), groups=width)
        self.norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 2 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        """(B, T, W) -> the same."""
        image = x.mT.unsqueeze(2)  # (B, W, 1, T), channels last: the quickest kernel on a CPU
        mixed = x + self.conv(image).squeeze(2).mT
        return x + self.down(F.gelu(self.up(self.norm(mixed))))


class Decoder(nn.Module):
    """Units, pitch and a speaker to log mels. Set the four buffers from the corpus before training."""

    def __init__(
        self,
        n_speakers: int = 1,
        unit_dim: int = 64,
        n_mels: int = 80,
        width: int = 160,
        content_layers: int = 3,  # these hear only the units, so that what they learn serves every voice
        voice_layers: int = 3,
    ) -> None:
        super().__init__()
        self.mel_mean = nn.Buffer(torch.zeros(n_mels))
        self.mel_std = nn.Buffer(torch.ones(n_mels))
        self.pitch_centre = nn.Buffer(torch.zeros(n_speakers))  # this and the spread are from `pitch_range`
        self.pitch_spread = nn.Buffer(torch.full((n_speakers,), 0.2))
        self.input = nn.Linear(unit_dim, width)
        self.content = nn.Sequential(*(Block(width) for _ in range(content_layers)))
        self.speakers = nn.Embedding(n_speakers, width)
        self.pitch = nn.Linear(1 + COMB_POINTS, width)
        self.voice = nn.Sequential(*(Block(width) for _ in range(voice_layers)))
        self.norm = nn.LayerNorm(width)
        self.output = nn.Linear(width, n_mels)

    def forward(self, units: Tensor, positions: Tensor, f0_hz: Tensor, speakers: Tensor) -> Tensor:
        """Units (B, U, D), F0 (B, T) and speaker ids (B,) -> log mels (B, T, M).

        Units and mels have different rates. `positions` (T,) says where each mel frame lies, counted in units.
        """
        x = self.content(self.input(units))  # (B, U, W)
        x = interpolate(x, positions)  # (B, T, W)
        x = x + self.speakers(speakers)[:, None]
        x = x + self.pitch(pitch_features(fill_pitch(f0_hz)))
        standardised = self.output(self.norm(self.voice(x)))  # (B, T, M)
        return standardised * self.mel_std + self.mel_mean

    def loss(self, predicted: Tensor, mels: Tensor) -> Tensor:
        """The mean absolute error of log mels (B, T, M), in deviations of each band."""
        return ((predicted - mels).abs() / self.mel_std).mean()

    @staticmethod
    def pitch_range(f0_hz: Tensor) -> tuple[Tensor, Tensor]:
        """The centre and the deviation of some voiced frames' F0 (frames,), in octaves from MIDDLE_HZ.

        Both come from quartiles, since a pitch tracker's slips are an octave off.
        """
        quartiles = f0_hz.new_tensor([0.25, 0.5, 0.75])
        lower, median, upper = to_octaves(f0_hz).quantile(quartiles, interpolation="higher")
        spread = (upper - lower) / INTERQUARTILE_RANGE
        return median, spread.clamp(min=MIN_SPREAD)

    def move_pitch(self, f0_hz: Tensor, speaker: int, semitones: float = 0.0) -> Tensor:
        """F0 (T,) -> the same melody in this speaker's range, and then `semitones` higher. Slips become 0."""
        voiced = f0_hz > 0
        if not voiced.any():
            return f0_hz
        centre, spread = self.pitch_range(f0_hz[voiced])
        melody = to_octaves(f0_hz) - centre
        voiced &= melody.abs() < SLIP_OCTAVES

        own_spread = self.pitch_spread[speaker]
        stretch = (own_spread / spread).clamp(*STRETCH_LIMITS)
        reach = MAX_DEVIATIONS * own_spread  # the decoder has heard little of the voice beyond this
        melody = (stretch * melody).clamp(-reach, reach)
        octaves = self.pitch_centre[speaker] + melody + semitones / 12
        return voiced * MIDDLE_HZ * 2**octaves


def to_octaves(f0_hz: Tensor) -> Tensor:
    return torch.log2(f0_hz.clamp(min=1) / MIDDLE_HZ)


def interpolate(x: Tensor, positions: Tensor) -> Tensor:
    """(B, U, W) at fractional positions (T,) -> (B, T, W)."""
    positions = positions.clamp(0, x.shape[1] - 1)
    before = x.index_select(1, positions.long())
    after = x.index_select(1, positions.ceil().long())
    return torch.lerp(before, after, positions.frac()[:, None].to(x.dtype))


def fill_pitch(f0_hz: Tensor) -> Tensor:
    """(B, T) -> an unbroken contour (B, T): each frame takes a mean of the voiced ones, in which the nearest dominate.

    A tracker loses a stranger's voice in noise or creak far more often than it loses the training voices. So the
    decoder is not told where it did, and takes voicing from the units.
    """
    distance = torch.arange(-FILL_FRAMES, FILL_FRAMES + 1, device=f0_hz.device)
    nearness = 1 / (1 + distance**2) ** 2
    near_hz = F.pad(f0_hz, (FILL_FRAMES, FILL_FRAMES)).unfold(1, len(distance), 1)  # (B, T, distances)
    weights = F.normalize(nearness * (near_hz > 0), p=1, dim=2)
    return MIDDLE_HZ * 2 ** (weights * to_octaves(near_hz)).sum(2)


def pitch_features(f0_hz: Tensor) -> Tensor:
    """An unbroken contour (B, T) -> (B, T, 1 + COMB_POINTS): its octaves, and a comb with a peak at each harmonic.

    The comb is a picture of the harmonics, so that drawing them in the mel takes no more than a linear map. Its
    points are 40 Hz apart, about as a mel's lowest bands are, so neither can show the harmonics of an F0 under 80 Hz.
    """
    hz = f0_hz[..., None]  # (B, T, 1)
    comb_hz = torch.linspace(*COMB_HZ, COMB_POINTS, device=hz.device)
    comb = torch.cos(math.tau * comb_hz / hz)
    return torch.cat([to_octaves(hz), comb], 2)
