"""Data augmentation for every task: simulated rooms, changes of speed, noise, and microphones.

All that is random is drawn from the caller's `rng`, so a batch can be made again. Waves are (..., samples).
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..features import on_device

SOUND_M_PER_S = 343.0
NEPERS_IN_60_DB = math.log(1000)
HALF_TAPS = 8  # of the windowed sinc that places an echo between two samples
TAIL_SHARE = 0.75  # of the reverberation time, by which the tail is down 45 dB
ROOM_SIZE_M = ((3, 3, 2.5), (10, 8, 4))  # the smallest and the largest
MIC_HEIGHT_M = (0.5, 1.5)
MIC_WALL_GAP_M = 0.4
SOURCE_WALL_GAP_M = 0.1

RESPONSE_KNOTS = 7
RESPONSE_NEPERS = 0.45  # the standard deviation at each knot: 4 dB
# These count the bands of a mel with 40, up to 8 kHz.
WARP_BANDS = 1.5  # about 12% of the frequency
BAND_AT_1_KHZ = 12  # where the mel scale turns from linear to logarithmic
MUFFLED_FROM_BANDS = (16, 36)  # 1.3 to 6 kHz
MUFFLED_NEPERS_PER_BAND = 0.25  # about 20 dB an octave


def impulse_response(
    size_m: np.ndarray, source_m: np.ndarray, mics_m: np.ndarray, rt60_s: float, rate: int, rng: np.random.Generator,
    exact_s: float = 0.05,
) -> np.ndarray:  # fmt: skip
    """(mics, taps) in a shoebox room, by image sources (Allen and Berkley 1979). At d metres the amplitude is 1/d.

    Echoes up to `exact_s` after the direct sound are exact. The later ones are too dense to tell apart, so noise
    with their expected energy stands in: 4πc/V a second, falling by 60 dB in `rt60_s`.
    """
    volume = size_m.prod()
    decay_per_m = NEPERS_IN_60_DB / (SOUND_M_PER_S * rt60_s)
    mean_free_path_m = 2 / np.sum(1 / size_m)  # 4V/S
    reflection = np.exp(-decay_per_m * mean_free_path_m)  # of amplitude, by Eyring's formula
    reach_m = math.dist(source_m, mics_m.mean(0)) + SOUND_M_PER_S * exact_s
    metres_per_tap = SOUND_M_PER_S / rate

    # The diffuse tail.
    n_taps = int(reach_m / metres_per_tap + TAIL_SHARE * rt60_s * rate) + 2 * HALF_TAPS
    path_m = metres_per_tap * np.arange(n_taps, dtype=np.float32)
    envelope = math.sqrt(4 * np.pi * metres_per_tap / volume) * np.exp(-decay_per_m * path_m)
    response = rng.standard_normal((len(mics_m), n_taps), np.float32) * envelope
    response[:, path_m < reach_m] = 0

    # The source's image in each copy of the room. Odd copies are mirrored, and copy n lies behind |n| walls.
    furthest = (reach_m // size_m).astype(int) + 1
    copies = np.indices(2 * furthest + 1).reshape(3, -1).T - furthest  # (images, 3)
    images_m = copies * size_m + np.where(copies & 1, size_m - source_m, source_m)
    gains = reflection ** np.abs(copies).sum(1, keepdims=True)

    # The early echoes: each is a sinc under a Hann window, at its own fractional delay.
    for row, mic_m in zip(response, mics_m, strict=True):
        distance_m = np.linalg.norm(images_m - mic_m, axis=1)
        is_early = distance_m < reach_m
        distance_m = distance_m[is_early, None]  # (echoes, 1)
        delay = distance_m / metres_per_tap
        taps = delay.astype(int) + np.arange(1 - HALF_TAPS, HALF_TAPS + 1)  # (echoes, 2·HALF_TAPS)
        lag = np.float32(taps - delay)
        pulses = np.sinc(lag) * np.cos(np.pi / 2 / HALF_TAPS * lag) ** 2
        echoes = gains[is_early] / distance_m * pulses
        row += np.bincount(taps.clip(0).ravel(), echoes.ravel(), n_taps)
    return response


def random_room(
    places_m: Sequence[tuple[float, float]], rt60_s: float, rate: int, rng: np.random.Generator,
    n_mics: int = 1, spacing_m: float = 0.0, exact_s: float = 0.05,
) -> list[np.ndarray]:  # fmt: skip
    """A response (mics, taps) from each source to a line of microphones, somewhere in a room of random size.

    A source's place is its distance from the microphones along the floor, and its height above them.
    """
    size_m = rng.uniform(*ROOM_SIZE_M)
    centre_m = rng.uniform(MIC_WALL_GAP_M, size_m - MIC_WALL_GAP_M)
    centre_m[2] = rng.uniform(*MIC_HEIGHT_M)

    def place(distance_m: np.ndarray | float, height_m: float) -> np.ndarray:
        """In a random direction from the centre, but inside the room."""
        angle = rng.uniform(0, math.tau)
        direction = np.array([np.cos(angle), np.sin(angle), 0])
        point_m = centre_m + distance_m * direction + (0, 0, height_m)
        return point_m.clip(SOURCE_WALL_GAP_M, size_m - SOURCE_WALL_GAP_M)

    along_line_m = spacing_m * np.arange(n_mics)[:, None]
    mics_m = place(along_line_m - along_line_m.mean(), 0)
    return [impulse_response(size_m, place(*where), mics_m, rt60_s, rate, rng, exact_s) for where in places_m]


def room_spectra(responses: Sequence[np.ndarray], n_fft: int, device: str = "cpu") -> Tensor:
    """Responses, each (mics, taps) -> (sources, mics, bins) of unit mean power, to multiply `rfft(wave, n_fft)` by."""
    padded = np.zeros((len(responses), len(responses[0]), n_fft), np.float32)
    for rows, response in zip(padded, responses, strict=True):
        energy = np.square(response).sum(1).mean()
        rows[:, : response.shape[1]] = response[:, :n_fft] / np.sqrt(energy + 1e-20)
    return torch.fft.rfft(on_device(padded, device))


def stretch(waves: Tensor, samples: int) -> Tensor:
    """The same waves in fewer or more samples, by cutting or padding their spectra. Pitch follows the speed.

    It is quick where both lengths are multiples of a power of two, such as 512.
    """
    spectra = torch.fft.rfft(waves, norm="forward")
    return torch.fft.irfft(spectra, samples, norm="forward")


def at_speed(wave: np.ndarray, speed: float) -> np.ndarray:
    """One wave of any length, played `speed` times as fast. Linear interpolation is rougher than `stretch`."""
    samples = torch.tensor(wave).float().view(1, 1, -1)
    return F.interpolate(samples, round(len(wave) / speed), mode="linear").numpy().ravel()


def random_crop(clip: np.ndarray, samples: int, rng: np.random.Generator) -> np.ndarray:
    """`samples` rows from anywhere in a clip, or all of a shorter one."""
    start = rng.integers(max(len(clip) - samples, 0) + 1)
    return clip[start : start + samples]


def random_gain(range_db: tuple[float, float], rng: np.random.Generator, shape: tuple[int, ...] = ()) -> np.ndarray:
    """Factors of amplitude, uniform in decibels. Dividing by one puts a sound that far below another."""
    return np.asarray(10 ** (rng.uniform(*range_db, shape) / 20), np.float32)


def at_snr(
    noise: Tensor, speech: Tensor, range_db: tuple[float, float], rng: np.random.Generator, min_rms: float = 1e-9
) -> Tensor:
    """Each wave of `noise`, scaled to lie a random number of decibels below its wave of `speech`.

    Noise below `min_rms` is a pause in its recording, and is raised no more than noise at that level would be.
    """
    ratios = on_device(random_gain(range_db, rng, speech.shape[:-1]), str(speech.device))
    gains = speech.std(-1) / noise.std(-1).clamp(min=min_rms) / ratios
    return noise * gains[..., None]


def microphone_responses(count: int, n_mics: int, n_mels: int, rng: np.random.Generator, device: str = "cpu") -> Tensor:
    """(count, mics, mels): smooth, random frequency responses, to add to natural-log mels."""
    knots = RESPONSE_NEPERS * rng.standard_normal((count, n_mics, RESPONSE_KNOTS), np.float32)
    return F.interpolate(on_device(knots, device), n_mels, mode="linear", align_corners=True)


def warp_and_muffle(mels: Tensor, chance: float, rng: np.random.Generator) -> Tensor:
    """Natural-log mels (B, frames, 40). Each item may get another length of vocal tract, and may lose its treble.

    A change of speed moves pitch and formants together. This moves the formants again, so the two part.
    """
    count, _, n_mels = mels.shape
    bands = np.arange(n_mels)
    is_warped, is_muffled = rng.random((2, count, 1)) < chance

    shift = is_warped * rng.uniform(-WARP_BANDS, WARP_BANDS, (count, 1))
    sources = bands + shift * np.minimum(bands / BAND_AT_1_KHZ, 1)  # (B, mels)
    distances = np.abs(bands[:, None] - sources.clip(0, n_mels - 1)[:, None])  # (B, from, to)
    weights = np.maximum(1 - distances, 0, dtype=np.float32)  # of linear interpolation

    corner = rng.uniform(*MUFFLED_FROM_BANDS, (count, 1))
    slope = is_muffled * rng.uniform(0, MUFFLED_NEPERS_PER_BAND, (count, 1))
    roll_off = np.maximum(slope * (bands - corner), 0, dtype=np.float32)  # (B, mels)

    device = str(mels.device)
    return mels @ on_device(weights, device) - on_device(roll_off, device)[:, None]
