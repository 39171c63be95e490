"""The demo corpus: synthetic speech from a source-filter model, so that every script runs with no data."""

import contextlib
from pathlib import Path

import numpy as np
import torch

from .. import audio
from ..checkpoint import lock
from ..features import istft, stft

RATE = 16000
HOP = 80
N_FFT = 512
GLIDE_FRAMES = 3  # on each side of the place where one sound turns into the next
KEYWORD = "minami"
WORDS = ("salo", "lumi", "nose", "fila", "osa", "remu", "sufi", "alen", "moro", "efa", "risa")
VOICES = {  # F0 in Hz, and the scale of the formants
    "v1": (95, 0.90), "v2": (210, 1.12), "v3": (125, 0.97), "v4": (250, 1.18),
    "v5": (110, 0.94), "v6": (180, 1.08), "v7": (150, 1.02), "v8": (230, 1.15),
}  # fmt: skip
SOUNDS = {  # three resonances in Hz, the levels of buzz and hiss, seconds. Each letter is one sound.
    "a": (750, 1250, 2600, 1.0, 0.01, 0.13), "e": (500, 1850, 2550, 0.9, 0.01, 0.12),
    "i": (290, 2250, 3000, 0.8, 0.01, 0.11), "o": (500, 850, 2450, 0.9, 0.01, 0.13),
    "u": (310, 750, 2250, 0.8, 0.01, 0.12), "l": (360, 1150, 2900, 0.5, 0.01, 0.08),
    "r": (420, 1250, 1600, 0.5, 0.01, 0.08), "m": (240, 1000, 2100, 0.3, 0.00, 0.09),
    "n": (240, 1650, 2700, 0.3, 0.00, 0.09), "s": (4600, 5600, 6500, 0.0, 0.25, 0.11),
    "f": (1600, 3400, 6000, 0.0, 0.10, 0.10), " ": (500, 1500, 2500, 0.0, 0.00, 0.09),
}  # fmt: skip


def speak(text: str, voice: str, rng: np.random.Generator) -> np.ndarray:
    """A pulse train and noise, shaped frame by frame by three gliding resonances."""
    f0_hz, formant_scale = VOICES[voice]

    # Hold each sound for about its usual time, then smooth the steps into glides.
    sounds = np.array([SOUNDS[letter] for letter in f"  {text}  "])
    seconds = sounds[:, 5] * rng.uniform(0.85, 1.15) * rng.uniform(0.9, 1.1, len(sounds))
    held = sounds.T.repeat(np.int32(seconds * RATE / HOP), 1)
    held = np.pad(held, ((0, 0), (GLIDE_FRAMES, GLIDE_FRAMES)), "edge")
    glides = np.lib.stride_tricks.sliding_window_view(held, 2 * GLIDE_FRAMES + 1, 1).mean(2)
    *formants_hz, buzz_level, hiss_level, _ = torch.tensor(glides[..., None]).float()  # each (frames, 1)
    n_samples = (len(buzz_level) - 1) * HOP

    # The sources: a buzz whose pitch falls and wavers, and hiss.
    time = np.linspace(0, 1, n_samples)
    melody = rng.uniform(0.95, 1.05) * (1.1 - 0.2 * time + 0.04 * np.sin(rng.uniform(5, 15) * time))
    phase = np.pi * (np.cumsum(f0_hz * melody / RATE) % 1) + 1e-6
    harmonics = int(0.38 * RATE / f0_hz)  # their sum in closed form; all stay below Nyquist
    buzz = (np.sin((2 * harmonics + 1) * phase) / np.sin(phase) - 1) / np.sqrt(2 * harmonics)
    hiss, background = rng.standard_normal((2, n_samples))
    source = buzz_level * stft(buzz, N_FFT, HOP) + hiss_level * stft(hiss, N_FFT, HOP)  # (frames, bins)

    # The filter: a resonance at each formant, each half as strong as the one below.
    centres_hz = formant_scale * torch.stack(formants_hz)
    detuning = (torch.fft.rfftfreq(N_FFT, 1 / RATE) - centres_hz) / (45 + 0.03 * centres_hz)  # in bandwidths
    envelope = (torch.tensor([[[1.0]], [[0.5]], [[0.25]]]) / (1 + detuning**2)).sum(0)  # (frames, bins)

    wave = istft(envelope * source, HOP, n_samples).numpy()
    return (0.5 * wave / abs(wave).max() + 2e-4 * background).astype(np.float32)


def write(folder: Path, phrases: int = 40, keywords: int = 10) -> Path:
    """Write each voice's phrases and keywords as an LJSpeech folder, unless they are there already."""
    folder.mkdir(parents=True, exist_ok=True)
    last_file = folder / "README.txt"
    with contextlib.closing(lock(folder / ".building", wait=True)):
        if last_file.exists():
            return folder
        rng = np.random.default_rng(0)
        for voice in VOICES:
            texts = [" ".join(rng.choice(WORDS, rng.integers(2, 6))) for _ in range(phrases)]
            lines = ""
            for index, text in enumerate([KEYWORD] * keywords + texts):
                audio.write(folder / f"{voice}/wavs/{index:03d}.wav", speak(text, voice, rng), RATE)
                lines += f"{index:03d}|{text}\n"
            (folder / f"{voice}/metadata.csv").write_text(lines)
        last_file.write_text("Synthetic speech, made by minispeech.data.demo.\n")
    return folder
