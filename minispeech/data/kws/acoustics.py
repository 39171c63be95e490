"""What a device hears of a talker: a background, a room, a line of microphones and their responses."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...features import MelSettings, on_device
from ..clips import Clips
from .frontend import FEATURES, SPLICE, rows
from .rooms import random_room
from .stages import Stage
from .tracks import AS_RECORDED, fill, gain_below

BACKGROUNDS = {"noise": 0.74, "talker": 0.08, "echo": 0.08, "quiet": 0.1}  # and their chances
RECORDED_NOISE_CHANCE = 0.9  # otherwise the noise is hiss
NO_ROOM_CHANCE = 0.05  # in training
NO_ROOM_CHANCE_FOR_ONE_MIC = 0.35  # such as a phone or a headset
TEMPOS = (0.85, 0.92, 1, 1.08, 1.17)
WIDER_TEMPOS = (0.8, 1, 1.17, 1.28, 1.4)  # for sentences
WORD_TEMPOS = (0.6, 0.7, 0.8, 1.17, 1.28, 1.4)  # a word that is said alone may also be drawn out
RESPONSE_KNOTS = 7
RESPONSE_NEPERS = 0.45  # the standard deviation at each knot: 4 dB
WARP_BANDS = 1.5  # about 12% of the frequency
BAND_AT_1_KHZ = 12  # where the mel scale turns from linear to logarithmic
MUFFLED_FROM_BANDS = (16, 36)  # 1.3 to 6 kHz
MUFFLED_NEPERS_PER_BAND = 0.25  # about 20 dB an octave

Talk = Callable[[int, np.ndarray], None]  # writes the talker's track of the scene with this index


@dataclass(frozen=True)
class Acoustics:
    speech: Sequence[Clips]  # for a second talker and for playback
    noise: Sequence[Clips]
    single_rate: float  # the share of batches with one microphone
    n_mics: int
    spacing_m: float
    measured: Sequence[np.ndarray]  # impulse responses; with none, rooms are simulated
    scenes_per_room: int
    augment: float  # the share of scenes with another vocal tract and a muffled microphone
    training: bool
    device: str  # for the convolutions and the features
    wider_tempos: Sequence[float] = WIDER_TEMPOS  # for the share `augment` of the batches

    def record(
        self, talk: Talk, n_scenes: int, samples: int, stage: Stage, rng: np.random.Generator
    ) -> tuple[Tensor, MelSettings]:
        """Features (scenes, rows, mics, features) of what `talk` says, and the settings that made them."""
        n_mics = 1 if rng.random() < self.single_rate else self.n_mics
        settings = FEATURES
        if self.training:  # another hop changes the tempo but not the pitch
            tempos = self.wider_tempos if self.augment and rng.random() < self.augment else TEMPOS
            settings = replace(FEATURES, hop=int(FEATURES.hop * rng.choice(tempos)))

        parts = []
        for scenes in np.array_split(np.arange(n_scenes), math.ceil(n_scenes / self.scenes_per_room)):
            tracks = np.zeros((len(scenes), 2, samples), np.float32)
            is_playback = []
            for scene, (talker, background) in zip(scenes, tracks, strict=True):
                talk(int(scene), talker)
                is_playback.append(self._add_background(background, stage, rng) == "echo")
            level_db = rng.uniform(*stage.level_db, (len(scenes), 1, 1))
            tracks *= (10 ** (level_db / 20)).astype(np.float32)
            parts.append(rows(self._in_room(tracks, is_playback, stage, n_mics, rng), settings))
        features = torch.cat(parts)

        if self.training:
            if self.augment:
                features = self._warp_and_muffle(features, rng)
            features = features + self._microphone_responses(n_scenes, n_mics, rng)
            features = features.clamp(min=math.log(settings.floor))
        return features, settings

    def _add_background(self, track: np.ndarray, stage: Stage, rng: np.random.Generator) -> str:
        """Write one of BACKGROUNDS, and say which."""
        kind = str(rng.choice(list(BACKGROUNDS), p=list(BACKGROUNDS.values())))
        if kind == "quiet":
            return kind
        if kind == "talker":
            fill(track, self.speech, AS_RECORDED, rng)
            track *= gain_below(stage.sir_db, rng)
        elif kind == "echo":
            fill(track, self.speech, AS_RECORDED, rng)
            np.tanh(track, out=track)  # a small loudspeaker clips
            track *= gain_below(stage.ser_db, rng)

        if kind != "echo" and self.noise and rng.random() < RECORDED_NOISE_CHANCE:
            speed = stage.speed if rng.random() < 0.5 else AS_RECORDED
            fill(track, self.noise, speed, rng, gain=gain_below(stage.snr_db, rng))
        else:
            track += gain_below(stage.snr_db, rng) * (rng.random(len(track), np.float32) - 0.5)
        return kind

    def _in_room(
        self, tracks: np.ndarray, is_playback: list[bool], stage: Stage, n_mics: int, rng: np.random.Generator
    ) -> Tensor:
        """The talker's and the background's tracks (scenes, 2, samples) -> waves (scenes, mics, samples)."""
        no_room = self.training and rng.random() < NO_ROOM_CHANCE
        if no_room or (n_mics == 1 and rng.random() < NO_ROOM_CHANCE_FOR_ONE_MIC):
            return on_device(tracks.sum(1, keepdims=True), self.device).expand(-1, n_mics, -1)

        # The convolution is circular: the reverberation of a scene's end stands for sound before its start.
        from_talker, from_noise, from_loudspeaker = self._room_spectra(stage, n_mics, tracks.shape[2], rng)
        spectra = torch.fft.rfft(on_device(tracks, self.device))  # (scenes, 2, bins)
        heard = spectra[:, :1] * from_talker  # (scenes, mics, bins)
        for scene, background, playback in zip(heard, spectra[:, 1:], is_playback, strict=True):
            scene.addcmul_(background, from_loudspeaker if playback else from_noise)
        return torch.fft.irfft(heard)

    def _room_spectra(self, stage: Stage, n_mics: int, samples: int, rng: np.random.Generator) -> Tensor:
        """(3, mics, bins) of unit mean power: from the talker, the noise and the loudspeaker."""
        if self.measured:
            chosen = [self.measured[index] for index in rng.integers(len(self.measured), size=3)]
            responses = [response[np.arange(n_mics) % len(response)] for response in chosen]
        else:
            rt60_s = rng.uniform(*stage.rt60_s)
            distance_m = rng.uniform(*stage.distance_m)
            responses = random_room(rng, n_mics, self.spacing_m, rt60_s, distance_m)
        padded = np.zeros((3, n_mics, samples), np.float32)
        for source, response in enumerate(responses):
            energy = np.square(response).sum(1).mean()
            padded[source, :, : response.shape[1]] = response[:, :samples] / np.sqrt(energy + 1e-20)
        return torch.fft.rfft(on_device(padded, self.device))

    def _microphone_responses(self, n_scenes: int, n_mics: int, rng: np.random.Generator) -> Tensor:
        """(scenes, 1, mics, features): a smooth, random log frequency response for each microphone."""
        knots = rng.normal(0, RESPONSE_NEPERS, (n_scenes, n_mics, RESPONSE_KNOTS)).astype(np.float32)
        curves = F.interpolate(on_device(knots, self.device), FEATURES.n_mels, mode="linear", align_corners=True)
        return curves.repeat(1, 1, SPLICE)[:, None]

    def _warp_and_muffle(self, features: Tensor, rng: np.random.Generator) -> Tensor:
        """Scale some scenes' frequencies, as another length of vocal tract would, and roll off some scenes' treble.

        A change of speed moves pitch and formants together. This moves the formants again, so the two part.
        """
        n_scenes = len(features)
        bands = np.arange(FEATURES.n_mels)
        is_warped, is_muffled = rng.random((2, n_scenes, 1)) < self.augment

        shift = np.where(is_warped, rng.uniform(-WARP_BANDS, WARP_BANDS, (n_scenes, 1)), 0)
        sources = (bands + shift * np.minimum(bands / BAND_AT_1_KHZ, 1)).clip(0, bands[-1])  # (scenes, mels)
        weights = np.maximum(1 - np.abs(bands[:, None] - sources[:, None]), 0)  # (scenes, from, to): interpolation

        corner = rng.uniform(*MUFFLED_FROM_BANDS, (n_scenes, 1))
        slope = np.where(is_muffled, rng.uniform(0, MUFFLED_NEPERS_PER_BAND, (n_scenes, 1)), 0)
        roll_off = slope * np.maximum(bands - corner, 0)  # (scenes, mels)

        mels = features.reshape(n_scenes, -1, FEATURES.n_mels)
        mels = mels @ on_device(weights.astype(np.float32), self.device)
        mels = mels - on_device(roll_off.astype(np.float32), self.device)[:, None]
        return mels.view(features.shape)
