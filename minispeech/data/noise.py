"""Made-up noise of kinds that a small collection of recordings lacks: hiss, hum, clicks and tones."""

import math

import numpy as np
import torch

KNOTS = 8  # of a random curve, over frequency or time
COLOUR_NEPERS = 1.0  # the deviation of a spectrum's random curve: 9 dB
SWELL_NEPERS = 0.6  # and the most for a level's
HUM_HZ = (45, 250)
TONE_HZ = (150, 4000)
MAX_GLIDE = 0.3  # of a tone's frequency, as a log
CLICKS_PER_S = (1, 30)
CLICK_DECAY_S = (0.001, 0.04)
BEATS_PER_S = (0.5, 6)  # of a tone that goes on and off


def synthetic_noise(samples: int, rate: int, rng: np.random.Generator) -> np.ndarray:
    """(samples,) at unit level: one of the kinds, in a random colour, and swelling and fading a little."""
    kinds = [_hiss, _hiss, _hum, _clicks, _tones]
    seconds = np.arange(samples, dtype=np.float32) / rate
    wave = kinds[rng.integers(len(kinds))](seconds, rng)

    spectrum = torch.fft.rfft(torch.tensor(wave, dtype=torch.float32))
    octaves = np.log2(np.linspace(1, 128, len(spectrum)))  # seven of them, up to the Nyquist frequency
    slope = rng.uniform(-0.7, 0.2)  # in nepers an octave: brown noise has -0.7, and white 0
    colour = np.exp(slope * octaves + rng.uniform(0, COLOUR_NEPERS) * _curve(octaves, rng), dtype=np.float32)
    wave = torch.fft.irfft(spectrum * torch.from_numpy(colour), samples).numpy()
    wave *= np.exp(rng.uniform(0, SWELL_NEPERS) * _curve(seconds, rng), dtype=np.float32)
    return wave / (wave.std() + 1e-20)


def _curve(x: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """A random line through evenly spaced knots of unit deviation, read at the rising positions `x`."""
    return np.interp(x, np.linspace(x[0], x[-1], KNOTS), rng.standard_normal(KNOTS))


def _hiss(seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    return rng.standard_normal(len(seconds), np.float32)


def _hum(seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Mains or a motor: a steady pitch with many harmonics, from one random cycle that repeats."""
    cycle = rng.standard_normal(rng.integers(8, 64))
    phase = seconds * rng.uniform(*HUM_HZ) % 1
    return np.interp(phase, np.linspace(0, 1, len(cycle) + 1), [*cycle, cycle[0]]) - cycle.mean()


def _clicks(seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Keys, steps or crackle: bursts of hiss that die away."""
    count = math.ceil(rng.uniform(*CLICKS_PER_S) * seconds[-1])
    onsets = np.sort([0, *rng.uniform(0, seconds[-1], count)])
    latest = np.searchsorted(onsets, seconds, "right") - 1
    levels = rng.lognormal(size=len(onsets))
    envelope = levels[latest] * np.exp((onsets[latest] - seconds) / rng.uniform(*CLICK_DECAY_S))
    return (envelope + 1e-4) * _hiss(seconds, rng)  # without a floor, the tails would be slow denormal numbers


def _tones(seconds: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Beeps, whistles or sirens: a tone that may glide, have overtones, and go on and off."""
    glide = rng.choice([0, rng.uniform(0, MAX_GLIDE)]) * _curve(seconds, rng)
    hz = np.exp(rng.uniform(*np.log(TONE_HZ)) + glide)
    phase = math.tau * hz.cumsum() * seconds[1]
    tone = np.tanh(rng.uniform(0.1, 4) * np.sin(phase, dtype=np.float32))  # clipping adds the overtones
    beat = np.cos(math.tau * rng.uniform(*BEATS_PER_S) * seconds)
    return tone * (beat > rng.uniform(-2, 0.5))
