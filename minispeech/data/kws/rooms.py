"""Room impulse responses for a microphone array: image sources (Allen and Berkley 1979), then a diffuse tail."""

import numpy as np

SOUND_M_PER_S = 343.0
HALF_TAPS = 8  # of the windowed sinc that places an echo between two samples
TAIL_SHARE = 0.75  # of the reverberation time, by which the tail is down 45 dB

SMALLEST_ROOM_M = (3, 3, 2.5)
LARGEST_ROOM_M = (10, 8, 4)
WALL_GAP_M = 0.1  # for any source or microphone
DEVICE_WALL_GAP_M = 0.4
DEVICE_HEIGHT_M = (0.5, 1.5)
SOURCE_HEIGHT_M = (1.55, 2)
NOISE_DISTANCE_M = (1, 5)
LOUDSPEAKER_BELOW_M = 0.1  # the microphones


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
    volume = size_m.prod()
    surface = 2 * (size_m * np.roll(size_m, 1)).sum()
    reflection = np.exp(-12 * np.log(10) * volume / (SOUND_M_PER_S * surface * rt60_s))  # of amplitude, by Eyring
    reach_m = np.linalg.norm(mics_m - source_m, axis=1).max() + SOUND_M_PER_S * exact_s

    # The diffuse tail.
    tail_start = int(reach_m / SOUND_M_PER_S * rate)
    length = tail_start + HALF_TAPS + 1 + int(TAIL_SHARE * rt60_s * rate)
    time_s = np.arange(length, dtype=np.float32) / rate
    decay = np.exp(-3 * np.log(10) / rt60_s * time_s)
    envelope = np.sqrt(4 * np.pi * SOUND_M_PER_S / volume / rate) * decay
    noise = rng.standard_normal((len(mics_m), length), np.float32)
    tail = np.where(time_s >= tail_start / rate, noise * envelope, 0)

    # The early echoes: each is a sinc under a Hann window, at its own fractional delay.
    mic, distance_m, bounces = _echoes(size_m, source_m, mics_m, reach_m)  # each (echoes, 1)
    delay = distance_m / SOUND_M_PER_S * rate
    samples = delay.astype(int) + np.arange(1 - HALF_TAPS, HALF_TAPS + 1)  # (echoes, taps)
    lag = (samples - delay).astype(np.float32)
    amplitude = reflection**bounces / distance_m
    window = np.cos(np.pi / 2 * lag / HALF_TAPS) ** 2
    taps = amplitude * np.sinc(lag) * window
    places = mic * length + samples.clip(0)  # in the flattened response
    early = np.bincount(places.ravel(), taps.ravel(), tail.size).reshape(tail.shape)
    return (tail + early).astype(np.float32)


def _echoes(
    size_m: np.ndarray, source_m: np.ndarray, mics_m: np.ndarray, reach_m: float
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each image of the source within `reach_m` of a microphone: that microphone, the metres, and the walls met."""
    n_mics = len(mics_m)
    squares = np.zeros((n_mics, 1))  # (mics, images): squared distances, summed one axis at a time
    bounces = np.zeros(1)  # (images,)
    for side, source, mics in zip(size_m, source_m, mics_m.T, strict=True):
        furthest = int(reach_m / side) + 1
        copies = np.arange(-furthest, furthest + 1)  # of the room along this axis; odd ones are mirrored
        images = copies * side + np.where(copies % 2, side - source, source)
        offsets = images - mics[:, None]  # (mics, copies)
        squares = (squares[:, :, None] + offsets[:, None] ** 2).reshape(n_mics, -1)
        bounces = (bounces[:, None] + np.abs(copies)).ravel()
    mic, image = np.nonzero(squares < reach_m**2)
    return mic[:, None], np.sqrt(squares[mic, image])[:, None], bounces[image, None]


def random_room(
    rng: np.random.Generator, n_mics: int, spacing_m: float, rt60_s: float, distance_m: float, *, rate: int = 16000
) -> list[np.ndarray]:
    """Responses at a line of microphones from a talker, a source of noise, and the device's own loudspeaker."""
    size = rng.uniform(SMALLEST_ROOM_M, LARGEST_ROOM_M)
    lowest = (DEVICE_WALL_GAP_M, DEVICE_WALL_GAP_M, DEVICE_HEIGHT_M[0])
    highest = (size[0] - DEVICE_WALL_GAP_M, size[1] - DEVICE_WALL_GAP_M, DEVICE_HEIGHT_M[1])
    device = rng.uniform(lowest, highest)

    def beside_device(radius_m: np.ndarray | float, height_m: float) -> np.ndarray:
        """In a random direction, but inside the room."""
        angle = rng.uniform(0, 2 * np.pi)
        direction = np.array([np.cos(angle), np.sin(angle), 0])
        centre = np.array([device[0], device[1], height_m])
        return (centre + radius_m * direction).clip(WALL_GAP_M, size - WALL_GAP_M)

    along_line_m = spacing_m * (np.arange(n_mics)[:, None] - (n_mics - 1) / 2)
    mics = beside_device(along_line_m, device[2])
    noise_distance_m = rng.uniform(*NOISE_DISTANCE_M)
    talker = beside_device(distance_m, rng.uniform(*SOURCE_HEIGHT_M))
    noise = beside_device(noise_distance_m, rng.uniform(*SOURCE_HEIGHT_M))
    loudspeaker = device - (0, 0, LOUDSPEAKER_BELOW_M)
    return [impulse_response(size, source, mics, rt60_s, rng, rate) for source in (talker, noise, loudspeaker)]
