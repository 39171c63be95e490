"""Mels to speech with a trained vocoder, at any length and level, and its scores."""

import functools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, checkpoint
from .data.corpus import Utterance, each_usable, read_corpus
from .errors import InputError
from .features import MELS, MelSettings, griffin_lim, log_mel, log_mel_stream, pitch
from .models.vocoder import SourceFilter, spectral_loss, upsample

__all__ = ["Vocoder", "choose_vocoder", "evaluate"]

SHIPPED = Path(__file__).parent / "weights" / "vocoder-16k.pt"
GRIFFIN_LIM = "griffin-lim"
BLOCK_FRAMES = 600
OVERLAP_FRAMES = 64  # blocks join in the middle of this, where neither has heard its own edge
FADE_FRAMES = 4
LOUDEST_BAND = 1.2  # the natural log that each block is raised or lowered to: that of speech with a peak near 1
QUIETEST_BAND = -40.0  # a block with nothing louder is raised no further
LOUDEST_MEL = 15.0  # in natural logs: more than samples in the range of 16-bit integers would give
UNDER_FLOOR = 3.0  # in natural logs: how far a model's prediction may stray below the floor
LEAST_GRAIN = 0.5  # recordings of speech have 0.6 to 1.0, by their settings, and predictions about 0.3
ROUNDS = 6  # of matching
SMOOTH_ROUNDS = 2  # a prediction's harmonics are blurred, and more rounds would put that blur in the wave
EVALUATED_S = 30  # of each recording


class _Overlap(NamedTuple):
    """What one block leaves to the next, from the sample where that one starts. Each is (1, samples)."""

    phase: Tensor
    noise: Tensor
    wave: Tensor


class Vocoder:
    """`Vocoder().from_mel(mel)` gives the wave of a log mel, and `Vocoder()(wave, rate)` that of a wave's own mel.

    `path` is a checkpoint of train_vocoder.py; the default is the shipped one, for `MELS["16k"]`. `settings` are those
    of the mels that it takes, and its waves are at `rate`. The same `seed` gives the same samples.
    """

    def __init__(self, path: str | Path | None = None, device: str = "cpu", *, seed: int = 0) -> None:
        self._path = path or SHIPPED
        state = checkpoint.load(self._path, "vocoder")
        self._model = checkpoint.build_model(SourceFilter, state, self._path).to(device)
        with checkpoint.opening(self._path):
            self.settings = MelSettings(**state["config"]["features"])
        self.rate = self.settings.rate
        self._device = device
        self._seed = seed

    def check(self, settings: MelSettings) -> None:
        """Raise an InputError unless mels made with `settings` are the ones that this vocoder learnt."""
        theirs = asdict(settings)
        changes = [f"{k} {value}, not {theirs[k]}" for k, value in asdict(self.settings).items() if value != theirs[k]]
        if changes:
            names = [name for name, known in MELS.items() if known == settings]
            remedy = f"train one with --features {names[0]}" if names else "train one for them"
            raise InputError(f"{self._path} is a vocoder for other mels ({'; '.join(changes)}); {remedy}")

    def from_mel(self, mel: np.ndarray | Tensor, *, f0_hz: np.ndarray | Tensor | None = None) -> np.ndarray:
        """A log mel (frames, mels) from `features.log_mel` or from a model -> frames × hop samples.

        `f0_hz` (frames,) is its pitch, if that is known. Where it is 0, the vocoder finds the pitch in the mel.
        """
        return np.concatenate(list(self.stream_mel(mel, f0_hz=f0_hz)))

    def stream_mel(self, mel: np.ndarray | Tensor, *, f0_hz: np.ndarray | Tensor | None = None) -> Iterator[np.ndarray]:
        """The samples of `from_mel`, in blocks. A memory-mapped mel is read only as it is needed."""
        settings = self.settings
        values = mel.numpy(force=True) if isinstance(mel, Tensor) else np.asarray(mel)
        if values.ndim != 2 or values.shape[1] != settings.n_mels or values.dtype.kind != "f":
            raise InputError(f"a mel must be floats (frames, {settings.n_mels}), not {values.dtype} {values.shape}")
        hz = np.zeros(len(values)) if f0_hz is None else torch.as_tensor(f0_hz).numpy(force=True)
        if hz.shape != (len(values),) or not np.isfinite(hz).all():
            raise InputError(f"f0_hz must be a finite number for each of the {len(values)} frames, not {hz.shape}")

        _check_range(values, settings)

        def blocks() -> Iterator[np.ndarray]:
            for start in range(0, len(values), BLOCK_FRAMES):
                natural = values[start : start + BLOCK_FRAMES].astype(np.float32) * math.log(settings.log_base)
                natural[natural < math.log(1.01 * settings.floor)] = -np.inf  # the floor stands for silence
                yield np.column_stack([natural, hz[start : start + BLOCK_FRAMES]])

        first_centre = settings.n_fft // 2 - settings.padding
        return self._waves(blocks(), first_centre, smooth=_is_smooth(values, settings))

    def __call__(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """A wave through its mel and back: mono, at `self.rate`, and of the same length and level."""
        return np.concatenate(list(self.stream([wave], rate)))

    def stream(self, waves: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        """The same for a recording that arrives in blocks, in constant memory."""
        rate = audio.as_rate(rate)
        owed = 0

        def counted() -> Iterator[np.ndarray]:
            nonlocal owed
            mono = audio.mono_stream(audio.as_wave(wave, rate) for wave in waves)
            for wave in audio.resampled(mono, rate, self.rate):
                owed += len(wave)
                yield wave

        # The floor comes later, once each block has its level, so that a quiet recording loses nothing to it.
        mels = log_mel_stream(counted(), replace(self.settings, floor=0, log_base=math.e, hifigan=False))
        for wave in self._waves((F.pad(mel, (0, 1)).numpy() for mel in mels), first_centre=0, smooth=False):
            wave = wave[:owed]  # whole frames are a little too long
            owed -= len(wave)
            yield wave

    def _waves(self, blocks: Iterable[np.ndarray], first_centre: int, smooth: bool) -> Iterator[np.ndarray]:
        """Blocks (frames, mels + 1) of natural-log mels and F0 -> a hop of samples for each frame.

        `first_centre` is the sample that the first frame is centred on. `smooth` is as for the model.
        """
        hop = self.settings.hop
        width = self.settings.n_mels + 1
        edge_frames = math.ceil(self.settings.n_fft / 2 / hop)
        first = edge_frames * hop - first_centre  # the block's first sample, after those of the frames added below
        generator = torch.Generator().manual_seed(self._seed)
        overlap = None
        flat = (block.astype(np.float32).ravel() for block in blocks)
        for values, last in audio.windows(flat, (BLOCK_FRAMES + OVERLAP_FRAMES) * width, BLOCK_FRAMES * width):
            frames = values.reshape(-1, width)
            if not len(frames):
                yield values
                return
            padded = np.pad(frames, ((edge_frames, edge_frames), (0, 0)), "edge")
            wave, overlap = self._block(torch.from_numpy(padded)[None].to(self._device), overlap, generator, smooth)
            yield wave[0, first:][: hop * (len(frames) if last else BLOCK_FRAMES)].cpu().numpy()

    @torch.no_grad()
    def _block(
        self, frames: Tensor, before: _Overlap | None, generator: torch.Generator, smooth: bool
    ) -> tuple[Tensor, _Overlap]:
        """(1, T, mels + 1) -> a wave (1, samples) that carries on from the block `before`."""
        hop = self.settings.hop
        join = OVERLAP_FRAMES // 2 * hop

        # The networks hear every block at the level that they learnt at.
        mel = frames[..., :-1]
        log_gain = LOUDEST_BAND - mel.max().clamp(min=QUIETEST_BAND)
        log_floor = math.log(self.settings.floor)
        audible = (mel + log_gain > log_floor).any(2)  # (1, T)
        mel = (mel + log_gain).clamp(min=log_floor)

        # Two blocks with the same pulses and the same noise give the same wave where they join.
        f0_hz = torch.where(frames[..., -1] > 0, frames[..., -1], self._model.pitch(mel))
        phase = self._model.phase(f0_hz)
        noise = torch.randn(phase.shape, generator=generator).to(phase)
        if before:
            phase = phase + (before.phase[0, join] - phase[0, join])
            noise[:, : before.noise.shape[1]] = before.noise

        rounds = SMOOTH_ROUNDS if smooth else ROUNDS
        wave = self._model(mel, f0_hz, phase=phase, noise=noise, rounds=rounds, smooth=smooth)
        wave = wave * upsample(audible.to(wave), hop) / log_gain.exp()
        if before:
            shared = before.wave.shape[1]
            fade = (0.5 + (torch.arange(shared).to(wave) - join) / (FADE_FRAMES * hop)).clamp(0, 1)
            wave[:, :shared] = torch.lerp(before.wave, wave[:, :shared], fade)
        later = slice(BLOCK_FRAMES * hop, None)
        return wave, _Overlap(phase[:, later], noise[:, later], wave[:, later])


def _limits(settings: MelSettings) -> tuple[float, float]:
    """The least and the most that a log mel with these settings can hold."""
    to_natural = math.log(settings.log_base)
    return (math.log(settings.floor) - UNDER_FLOOR) / to_natural, LOUDEST_MEL / to_natural


def _check_range(mel: np.ndarray, settings: MelSettings) -> None:
    """Decibels, magnitudes and mels with a lower floor show in their values. Other wrong settings do not."""
    low, high = _limits(settings)
    if mel.size and not low <= mel.min() <= mel.max() <= high:
        raise InputError(
            f"this mel runs from {mel.min():.3g} to {mel.max():.3g}, so it was not made with the vocoder's settings; "
            f"give logarithms to the base {settings.log_base:.3g} of magnitudes with a floor of {settings.floor:g}"
        )


def _is_smooth(mel: np.ndarray, settings: MelSettings) -> bool:
    """Whether a log mel (frames, mels) lacks the grain of a recording's, as one that a model has predicted does."""
    total = 0.0
    count = 0
    for start in range(0, len(mel), BLOCK_FRAMES):
        block = mel[start : start + BLOCK_FRAMES].astype(np.float32) * math.log(settings.log_base)
        grain = np.abs(np.diff(np.diff(block, n=2, axis=0), n=2, axis=1))  # (frames - 2, mels - 2)
        audible = block[1:-1, 1:-1] > math.log(settings.floor) + 1
        total += float(grain[audible].sum())
        count += int(audible.sum())
    return total < LEAST_GRAIN * count


def choose_vocoder(
    choice: str | Path | None, settings: MelSettings, device: str = "cpu", seed: int = 0
) -> Callable[..., np.ndarray]:
    """A function (mel, f0_hz=None) -> wave, for the value of --vocoder and a model's mels with these `settings`.

    With no choice it is the shipped vocoder where that fits, and Griffin-Lim elsewhere.
    """
    if str(choice) == GRIFFIN_LIM or (choice is None and settings != MELS["16k"]):
        return functools.partial(_griffin_lim, settings=settings, seed=seed)
    vocoder = Vocoder(choice, device, seed=seed)
    vocoder.check(settings)
    low, high = _limits(settings)

    def to_wave(mel: np.ndarray | Tensor, f0_hz: np.ndarray | Tensor | None = None) -> np.ndarray:
        in_range = torch.as_tensor(mel).clamp(low + 1, high - 1)  # a barely trained model predicts anything
        return vocoder.from_mel(in_range, f0_hz=f0_hz)

    return to_wave


def _griffin_lim(mel: np.ndarray | Tensor, f0_hz: object = None, *, settings: MelSettings, seed: int) -> np.ndarray:
    return griffin_lim(mel, settings, seed=seed).numpy()


def _errors(made: np.ndarray, recording: np.ndarray, settings: MelSettings) -> dict[str, list[float]]:
    """One value of each score for a recording; for pitch, one for each frame that is voiced in both."""
    pair = torch.from_numpy(np.stack([made[: len(recording)], recording]))
    mels_db = 20 * math.log10(settings.log_base) * log_mel(pair, settings)
    hz = torch.stack([pitch(wave, settings) for wave in pair])  # (2, frames)
    both = hz[:, (hz > 0).all(0)]
    return dict(
        spectral=[float(spectral_loss(pair[:1], pair[1:], settings.rate))],
        mel_error_db=[float(F.l1_loss(mels_db[0], mels_db[1]))],
        pitch_error_cents=(1200 * (both[0] / both[1]).log2().abs()).tolist(),
        voicing_error_percent=[100 * float(((hz[0] > 0) != (hz[1] > 0)).float().mean())],
    )


def evaluate(vocoder: Vocoder, data: str | Path) -> dict[str, Any]:
    """How far the first 30 s of each recording lie from their vocoded mel; under `griffin_lim`, the same for that."""
    settings = vocoder.settings
    ours = []
    baseline = []
    for _, wave in each_usable(read_corpus(data), lambda u: opening_of(u, settings)):
        mel = log_mel(wave, settings)
        ours.append(_errors(vocoder.from_mel(mel), wave, settings))
        baseline.append(_errors(griffin_lim(mel, settings).numpy(), wave, settings))

    def means(rows: list[dict[str, list[float]]]) -> dict[str, float | None]:
        columns = {name: [value for row in rows for value in row[name]] for name in rows[0]}
        return {name: float(np.mean(values)) if values else None for name, values in columns.items()}

    return dict(means(ours), recordings=len(ours), griffin_lim=means(baseline))


def opening_of(u: Utterance, settings: MelSettings) -> np.ndarray:
    """Whole frames from the start of a recording, with a peak of 1."""
    end_s = min(u.end_s or math.inf, u.start_s + EVALUATED_S)
    wave, _ = audio.read(u.path, settings.rate, start_s=u.start_s, end_s=end_s)
    wave = wave[: len(wave) // settings.hop * settings.hop]
    if len(wave) < 2 * settings.n_fft or not wave.any():
        raise InputError(f"{u.path}: silent, or too short to score")
    return wave / np.abs(wave).max()
