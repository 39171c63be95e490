"""Voice conversion's batches: an excerpt as it was recorded, and the same perturbed, for the encoder to hear.

A decoder that trains on a few voices would otherwise fail on the units of any other voice or room, and would take
the voice from whatever the units still show of it.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from ..features import MelSettings, log_mel
from ..models.cpc import Encoder
from ..models.vc import Decoder
from . import augment, cpc
from .clips import Clips
from .noise import synthetic_noise
from .vocoder import FFT_GRAIN, Excerpts

ROOMS = 64  # these and the noises are made once, so that a batch is only indexing and arithmetic on the device
NOISES = 128
GROUP_SIZE = 4
RT60_S = (0.1, 0.5)
DISTANCE_M = (0.05, 0.5)
SNR_DB = (15, 50)
STATISTICS_CLIPS = 200  # for the mels, and for each speaker's pitch
STATISTICS_SAMPLES = 500_000  # of each, for the mels
LEVEL_WEIGHT = 2.0  # so that this one number is not lost among the vector's


def unit_positions(frames: int, settings: MelSettings, speed: float = 1.0) -> Tensor:
    """Where each mel frame lies (frames,), counted in the units of its wave when that is played at `speed`."""
    centres = settings.hop * torch.arange(frames) + settings.first_centre
    feature_frames = centres / settings.rate / speed * cpc.FRAMES_PER_SECOND
    return (feature_frames - 0.5) / 2  # unit u is centred between feature frames 2u and 2u + 1


@torch.no_grad()
def content(encoder: Encoder, features: Tensor, input_kind: str) -> Tensor:
    """The encoder's features (B, bands, 2U) -> the decoder's input (B, U, D + 1).

    That is the codes of the discrete "units", or the "vectors" that they are chosen for; and last, the level. The
    encoder learns to ignore the level, without which a breath passes for a vowel.
    """
    encoder.eval()  # in training mode it would augment its input
    vectors = encoder.encode(features)[0] if input_kind == "units" else encoder.unquantized(features)
    level = F.avg_pool1d(features.mean(1, keepdim=True), 2).mT  # (B, U, 1)
    return torch.cat([vectors, LEVEL_WEIGHT * level], 2)


class VCBatch(NamedTuple):
    """B excerpts of T mel frames."""

    features: Tensor  # (B, bands, frames): the encoder's input, from the perturbed waves
    positions: Tensor  # (T,): where each mel frame lies among the units
    f0_hz: Tensor  # (B, T): 0 where unvoiced
    speakers: Tensor  # (B,)
    mels: Tensor  # (B, T, mels): of the waves as recorded


@dataclass(kw_only=True)
class VCBatches(Excerpts):
    """Excerpts that the encoder hears in noise, half of them in a room, and at a speed of up to e^±`speed_range`.

    Speed moves pitch and formants together. A range of 0 perturbs nothing. `kind` names the encoder's features.
    """

    kind: str
    speakers: list[str]
    speed_range: float

    def __post_init__(self) -> None:
        self.samples = self.frames * self.settings.hop
        self.voices = np.array([self.speakers.index(u.speaker) for u in self.clips.utterances])
        rng = np.random.default_rng(0)
        responses = [np.ones((1, 1))] * ROOMS  # as many again that leave the speech dry
        for _ in range(ROOMS):
            place_m = rng.uniform(*DISTANCE_M), 0
            responses += augment.random_room([place_m], rng.uniform(*RT60_S), self.settings.rate, rng)
        self.rooms = augment.room_spectra(responses, self.samples, self.device).squeeze(1)  # (rooms, bins)
        noises = [synthetic_noise(2 * self.samples, cpc.RATE, rng) for _ in range(NOISES)]
        self.noises = torch.tensor(np.stack(noises), device=self.device)

    def choose(self, rng: np.random.Generator) -> np.ndarray:
        """Clips in groups of one speaker, so that `_features` has several excerpts of each to standardise over."""
        members = super().choose(rng)
        for group in np.array_split(members, max(self.batch_size // GROUP_SIZE, 1)):
            lengths = self.clips.lengths * (self.voices == self.voices[group[0]])
            group[:] = rng.choice(len(lengths), len(group), p=lengths / lengths.sum())
        return members

    def _perturb(self, waves: Tensor, samples: int, rng: np.random.Generator) -> Tensor:
        """Waves (B, any length) -> (B, samples), in rooms and in noise."""
        rooms = self.rooms[rng.integers(2 * ROOMS, size=self.batch_size)]
        waves = augment.stretch(torch.fft.irfft(torch.fft.rfft(waves) * rooms), samples)
        noises = self.noises[rng.integers(NOISES, size=self.batch_size), :samples]
        return waves + augment.at_snr(noises, waves, SNR_DB, rng)

    def _features(self, waves: Tensor, speakers: np.ndarray) -> Tensor:
        """(B, samples) -> the encoder's input (B, frames, bands)."""
        if self.kind == "upstream":
            return torch.stack([cpc.features([wave], self.kind) for wave in waves.numpy(force=True)])
        # In use, features are standardised over many seconds. Over one excerpt, that would take out its vowels' colour.
        mels = log_mel(waves, cpc.FEATURES[self.kind])
        for speaker in set(speakers):
            own = mels[speakers == speaker]
            mels[speakers == speaker] = cpc.standardise(own.flatten(0, 1)).view_as(own)
        return mels

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> VCBatch:
        """A batch that depends on `rng` alone."""
        settings = self.settings
        waves, f0_hz, members = self.draw(self.samples, rng)
        speakers = self.voices[members]

        # One change of length gives both the speed and the encoder's rate.
        plain_samples = self.samples * cpc.RATE / settings.rate
        wanted_speed = np.exp(rng.uniform(-self.speed_range, self.speed_range))
        samples = FFT_GRAIN * round(plain_samples / wanted_speed / FFT_GRAIN)
        heard = self._perturb(waves, samples, rng) if self.speed_range else augment.stretch(waves, samples)
        return VCBatch(
            features=self._features(heard, speakers).mT,
            positions=unit_positions(self.frames, settings, speed=plain_samples / samples),
            f0_hz=f0_hz[:, settings.first_centre :: settings.hop],
            speakers=torch.from_numpy(speakers),
            mels=log_mel(waves, settings)[:, : self.frames],
        )


def statistics(clips: Clips, settings: MelSettings) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """The decoder's buffers: the mean and deviation of each mel band, and each speaker's range of pitch."""
    some = range(0, len(clips), len(clips) // STATISTICS_CLIPS + 1)
    mels = [log_mel(clips[index][:STATISTICS_SAMPLES, 0].astype(np.float32), settings) for index in some]
    std, mean = torch.std_mean(torch.cat(mels), 0)
    ranges = []
    for _, indices in sorted(clips.groups(lambda u: u.speaker).items()):
        f0_hz = torch.cat([torch.tensor(clips[i][:: settings.hop, 1]) for i in indices[:STATISTICS_CLIPS]]).float()
        if not f0_hz.any():
            raise InputError(f"{clips.utterances[indices[0]].path}: no voiced speech by this speaker; leave them out")
        ranges.append(Decoder.pitch_range(f0_hz[f0_hz > 0]))
    centres, spreads = torch.tensor(ranges).T
    return {"mel_mean": mean, "mel_std": std.clamp(min=cpc.MIN_STD)}, {"pitch_centre": centres, "pitch_spread": spreads}
