"""Room impulse responses for a microphone array: image sources (Allen and Berkley 1979), then a diffuse tail."""

import numpy as np

SOUND_M_PER_S = 343.0
HALF_TAPS = 8  # of the windowed sinc that places an echo between two samples


def impulse_response(
    size_m: np.ndarray,
    source_m: np.ndarray,
    mics_m: np.ndarray,
    rt60_s: float,
    rng: np.random.Generator,
    rate: int = 16000,
    exact_s: float = 0.05,
) -> np.ndarray:
    """(mics, samples) in a shoebox room. Sound that has travelled d metres has amplitude 1/d.

    Echoes up to `exact_s` after the direct sound are exact. The later ones are too dense to tell apart, so noise
    with their expected energy stands in: 4πc/V a second, falling by 60 dB in `rt60_s`.
    """
    volume, surface = size_m.prod(), 2 * (size_m * np.roll(size_m, 1)).sum()
    reflection = np.exp(-12 * np.log(10) * volume / (SOUND_M_PER_S * surface * rt60_s))  # of amplitude, by Eyring
    reach_m = np.linalg.norm(mics_m - source_m, axis=1).max() + SOUND_M_PER_S * exact_s
    squares, bounces = np.zeros((len(mics_m), 1)), np.zeros(1)
    for side, position, mics in zip(size_m, source_m, mics_m.T, strict=True):
        copies = np.arange(-int(reach_m / side) - 1, int(reach_m / side) + 2)  # of the room; odd ones are mirrored
        images = copies * side + np.where(copies % 2, side - position, position)
        squares = (squares[..., None] + (images - mics[:, None])[:, None] ** 2).reshape(len(mics_m), -1)
        bounces = (bounces[:, None] + np.abs(copies)).ravel()
    mic, image = np.nonzero(squares < reach_m**2)
    distance_m = np.sqrt(squares[mic, image])[:, None]
    delay = distance_m / SOUND_M_PER_S * rate
    samples = delay.astype(int) + np.arange(1 - HALF_TAPS, HALF_TAPS + 1)  # (echoes, taps)
    lag = (samples - delay).astype(np.float32)
    taps = reflection ** bounces[image, None] / distance_m * np.sinc(lag) * np.cos(np.pi / 2 * lag / HALF_TAPS) ** 2

    tail_start = int(reach_m / SOUND_M_PER_S * rate)
    time_s = np.arange(tail_start + HALF_TAPS + 1 + int(0.75 * rt60_s * rate), dtype=np.float32) / rate  # down 45 dB
    envelope = np.sqrt(4 * np.pi * SOUND_M_PER_S / volume / rate) * np.exp(-3 * np.log(10) / rt60_s * time_s)
    response = rng.standard_normal((len(mics_m), len(time_s)), np.float32) * envelope * (time_s >= tail_start / rate)
    early = np.bincount((mic[:, None] * len(time_s) + samples.clip(0)).ravel(), taps.ravel(), response.size)
    return (response + early.reshape(response.shape)).astype(np.float32)


def random_room(
    rng: np.random.Generator, n_mics: int, spacing_m: float, rt60_s: float, distance_m: float, *, rate: int = 16000
) -> list[np.ndarray]:
    """Responses at a line of microphones from a talker, a source of noise, and the device's own loudspeaker."""
    size = rng.uniform((3, 3, 2.5), (10, 8, 4))

    def around(centre: np.ndarray, radius_m: np.ndarray | float, height_m: float) -> np.ndarray:
        angle = rng.uniform(0, 2 * np.pi)
        offset = radius_m * np.array([np.cos(angle), np.sin(angle), 0])
        return (centre * (1, 1, 0) + (0, 0, height_m) + offset).clip(0.1, size - 0.1)

    device = rng.uniform((0.4, 0.4, 0.5), (size[0] - 0.4, size[1] - 0.4, 1.5))
    mics = around(device, spacing_m * (np.arange(n_mics)[:, None] - (n_mics - 1) / 2), device[2])
    talker, noise = (around(device, radius, rng.uniform(1.55, 2)) for radius in (distance_m, rng.uniform(1, 5)))
    loudspeaker = device - (0, 0, 0.1)
    return [impulse_response(size, source, mics, rt60_s, rng, rate) for source in (talker, noise, loudspeaker)]
