"""Mels to speech with a trained vocoder, at any length and level; mel files; and the vocoder's scores."""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, checkpoint, pretrained
from .data.corpus import Utterance, each_usable, read_corpus
from .errors import InputError
from .features import MELS, MelSettings, griffin_lim, log_mel, log_mel_stream, pitch
from .models.vocoder import AT_FLOOR, SourceFilter, spectral_loss, upsample

BLOCK_FRAMES = 600
OVERLAP_FRAMES = 64  # blocks join in the middle of this, where neither has heard its own edge
FADE_FRAMES = 4
ROUNDS = 6  # of matching
SMOOTH_ROUNDS = 2  # a prediction's harmonics are blurred, and more rounds would put that blur in the wave
EVALUATED_S = 30  # of each recording
# These are natural logarithms of a mel's magnitudes.
LOUDEST_BAND = 1.2  # each block is raised or lowered to this: that of speech with a peak near 1
QUIETEST_BAND = -30.0  # a block with nothing louder is raised no further
WILDEST_BAND = 14.0  # a barely trained model predicts anything, and is held under this
LOUDEST_FRAME = -0.5  # the mean of its bands: about that of white noise at full scale
UNDER_FLOOR = 3.0  # how far a model's prediction may stray below the floor
LEAST_GRAIN = 0.5  # recordings of speech have 0.6 to 1.0, by their settings, and predictions about 0.3


class Block(NamedTuple):
    """A stretch of speech, and the sources that it was made from. Each is (1, samples)."""

    wave: Tensor
    phase: Tensor
    noise: Tensor


class Vocoder:
    """`Vocoder().from_mel(mel)` gives the wave of a log mel, and `Vocoder()(wave, rate)` that of a wave's own mel.

    `path` is a checkpoint of train_vocoder.py; the shipped one is for `MELS["16k"]`. `settings` are those of the mels
    that it takes, and its waves are at `rate`. The same `seed` gives the same samples. A mel that looks like a model's
    prediction is sharpened, unless `sharpen` is false.
    """

    def __init__(
        self, path: str | Path = "shipped", device: str = "cpu", *, seed: int = 0, sharpen: bool = True
    ) -> None:
        state = pretrained.load(path, "vocoder")
        self.model = checkpoint.build_model(SourceFilter, state, path).to(device).requires_grad_(False)
        self.settings = MelSettings(**state["config"]["features"])
        self.rate = self.settings.rate
        self._path = path
        self._device = device
        self._seed = seed
        self._sharpen = sharpen

    def check(self, settings: MelSettings) -> None:
        """Raise an InputError unless mels made with `settings` are the ones that this vocoder learnt."""
        if settings != self.settings:
            raise InputError(f"the vocoder {self._path} is for other mels; train one with their --features")

    def from_mel(self, mel: np.ndarray | Tensor, **options: Any) -> np.ndarray:
        """A log mel (frames, mels) from `features.log_mel` or a model -> frames × hop samples. See `stream_mel`."""
        return np.concatenate([*self.stream_mel(mel, **options)])

    def stream_mel(
        self, mel: np.ndarray | Tensor, *, f0_hz: np.ndarray | Tensor | None = None, check: bool = True
    ) -> Iterator[np.ndarray]:
        """The samples of `from_mel`, in blocks. With `check`, values that no recording has are refused.

        `f0_hz` (frames,) is the pitch, if that is known. Where it is 0, the vocoder finds the pitch in the mel.
        """
        settings = self.settings
        mel = torch.as_tensor(mel)
        if mel.shape[1:] != (settings.n_mels,):
            raise InputError(f"a mel is (frames, {settings.n_mels}), transposed in a file; this has {mel.shape}")
        f0_hz = torch.zeros(len(mel)) if f0_hz is None else torch.as_tensor(f0_hz)
        floor = self.model.log_floor

        def natural_blocks() -> Iterator[Tensor]:
            return (block.float() * math.log(settings.log_base) for block in mel.split(BLOCK_FRAMES))

        grain_surplus = 0.0
        for block in natural_blocks():
            if check and not torch.all((block.amin(1) > floor - UNDER_FLOOR) & (block.mean(1) < LOUDEST_FRAME)):
                raise InputError(
                    "no audio within full scale has this mel, so it is normalised, in decibels or otherwise scaled; "
                    f"give logarithms to the base {settings.log_base:.3g} of magnitudes floored at {settings.floor:g}"
                )
            # A model's prediction is smooth: it lacks the grain of a recording's mel.
            grain = block.diff(n=2, dim=0).diff(n=2, dim=1).abs()  # (frames - 2, mels - 2)
            audible = block[1:-1, 1:-1] > floor + 1
            grain_surplus += (grain[audible] - LEAST_GRAIN).sum().item()

        # The floor stands for silence, however far a block is raised.
        mels = (F.threshold(block.clamp(max=WILDEST_BAND), floor + AT_FLOOR, -math.inf) for block in natural_blocks())
        blocks = map(torch.column_stack, zip(mels, f0_hz.to(mel.device).split(BLOCK_FRAMES), strict=True))
        return self._waves(blocks, settings.first_centre, smooth=grain_surplus < 0)

    def __call__(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """A wave through its mel and back: mono, at `self.rate`, and of the same length and level."""
        return np.concatenate([*self.stream([wave], rate)])

    def stream(self, waves: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
        """The same for a recording that arrives in blocks, in constant memory."""
        owed = 0

        def counted() -> Iterator[np.ndarray]:
            nonlocal owed
            for wave in audio.mono_at(waves, rate, self.rate):
                owed += len(wave)
                yield wave

        # The floor comes later, once each block has its level, so that a quiet recording loses nothing to it.
        mels = log_mel_stream(counted(), replace(self.settings, floor=0, log_base=math.e, hifigan=False))
        for wave in self._waves(F.pad(mel, (0, 1)) for mel in mels):
            yield wave[:owed]  # whole frames are a little too long
            owed -= len(wave)

    def _waves(self, blocks: Iterable[Tensor], first_centre: int = 0, smooth: bool = False) -> Iterator[np.ndarray]:
        """Blocks (frames, mels + 1) of natural-log mels and F0 -> a hop of samples for each frame.

        `first_centre` is the sample that the first frame is centred on.
        """
        hop = self.settings.hop
        edge = math.ceil(self.settings.n_fft / 2 / hop)  # frames added at each end, so that every window is whole
        generator = torch.Generator().manual_seed(self._seed)
        before = None
        arrays = (block.numpy(force=True) for block in blocks)
        for frames, last in audio.windows(arrays, BLOCK_FRAMES + OVERLAP_FRAMES, BLOCK_FRAMES):
            padded = np.pad(frames, ((edge, edge), (0, 0)), "edge" if frames.size else "constant")
            values = torch.tensor(padded[None], dtype=torch.float32, device=self._device)
            mel, f0_hz = values.split(self.settings.n_mels, 2)
            noise = torch.randn((1, hop * (len(padded) - 1)), generator=generator).to(values)
            block = self.block(mel, f0_hz.squeeze(2), noise, smooth, before)
            samples = hop * (len(frames) if last else BLOCK_FRAMES)
            yield block.wave[0].narrow(0, edge * hop - first_centre, samples).numpy(force=True)
            before = Block(*(part[:, BLOCK_FRAMES * hop :] for part in block))

    def block(self, mel: Tensor, f0_hz: Tensor, noise: Tensor, smooth: bool, before: Block | None = None) -> Block:
        """A natural-log mel (1, T, mels) at any level, F0 (1, T) or zeros, and white noise (1, (T - 1)·hop) -> speech.

        `smooth` is for a mel that a model has predicted. `before` is the part of the last block that this one overlaps.
        """
        model = self.model

        # The networks hear every block at the level that they learnt at.
        log_gain = LOUDEST_BAND - mel.max().clamp(min=QUIETEST_BAND)
        mel = (mel + log_gain).clamp(min=model.log_floor)
        audible = mel.amax(2) > model.log_floor  # (1, T)

        # Two blocks with the same pulses and the same noise give the same wave where they join.
        own_hz, _ = model.pitch(mel)
        f0_hz = torch.where(f0_hz > 0, f0_hz, own_hz)
        phase = model.phase(f0_hz)
        if before:
            join = OVERLAP_FRAMES // 2 * model.hop
            _, shared = before.wave.shape
            phase += before.phase[0, join] - phase[0, join]
            noise[:, :shared] = before.noise

        rounds = SMOOTH_ROUNDS if smooth else ROUNDS
        wave = model(mel, f0_hz, phase=phase, noise=noise, rounds=rounds, smooth=smooth and self._sharpen)
        wave = wave * upsample(audible.float(), model.hop) / log_gain.exp()
        if before:
            fade = (join - torch.arange(shared).to(wave)) / (FADE_FRAMES * model.hop) + 0.5
            wave[:, :shared].lerp_(before.wave, fade.clamp(0, 1))
        return Block(wave, phase, noise)


def choose_vocoder(
    choice: str | Path | None, settings: MelSettings, device: str = "cpu", seed: int = 0, sharpen: bool = True
) -> Callable[..., np.ndarray]:
    """A function (mel, f0_hz=None) -> wave, for the value of --vocoder and a model's mels with these `settings`.

    With no choice it is the shipped vocoder where that fits, and Griffin-Lim elsewhere.
    """
    choice = choice or ("shipped" if settings == MELS["16k"] else "griffin-lim")
    if str(choice) == "griffin-lim":
        return lambda mel, f0_hz=None: griffin_lim(mel, settings, seed=seed).numpy()
    vocoder = Vocoder(choice, device, seed=seed, sharpen=sharpen)
    vocoder.check(settings)
    return partial(vocoder.from_mel, check=False)


# A mel file is a .npy of (mels, frames), the layout that other vocoders take. A second array follows the first, and
# holds the settings as JSON. `numpy.load` reads only the first.


def save_mel(path: Path, mel: np.ndarray, settings: MelSettings) -> None:
    """Write a log mel (frames, mels)."""
    with checkpoint.replacing(path) as temporary, temporary.open("wb") as file:
        np.save(file, mel.T.copy())
        np.save(file, json.dumps(asdict(settings)))


def load_mel(path: Path, expected: MelSettings) -> tuple[Tensor, MelSettings]:
    """A memory-mapped log mel (frames, mels), and its settings: the `expected` ones if the file does not say."""
    try:
        stored = np.lib.format.open_memmap(path, mode="c")
        mel = torch.from_numpy(stored.T)
        with path.open("rb") as file:
            file.seek(stored.offset + stored.nbytes)
            if file.peek(1):
                return mel, MelSettings(**json.loads(np.load(file).item()))
        lowest = mel.min()
    except (ValueError, TypeError, EOFError, RuntimeError) as error:
        raise InputError(f"not a readable array of numbers ({error}); save the mel again") from None
    # A floor shows as a lowest value that comes again and again. It tells of another logarithm or normalisation.
    is_floor = mel.eq(lowest).count_nonzero() > 10
    if is_floor and abs(lowest - math.log(expected.floor, expected.log_base)) > 0.1:
        raise InputError(f"its floor of {lowest:.3g} is not the vocoder's; make it with {expected}")
    return mel, expected


def evaluate(vocoder: Vocoder, data: str | Path) -> dict[str, Any]:
    """How far the first 30 s of each recording lie from their vocoded mel; under `griffin_lim`, the same for that."""
    settings = vocoder.settings
    ours, baseline = [], []
    for _, wave in openings(data, settings):
        mel = log_mel(wave, settings)
        ours.append(_errors(vocoder.from_mel(mel, check=False), wave, settings))
        baseline.append(_errors(griffin_lim(mel, settings), wave, settings))
    return {**means(ours), "recordings": len(ours), "griffin_lim": means(baseline)}


def _errors(made: np.ndarray | Tensor, recording: np.ndarray, settings: MelSettings) -> dict[str, Tensor]:
    pair = torch.from_numpy(np.stack([made[: len(recording)], recording]))  # (2, samples)
    mels_db = 20 * log_mel(pair, replace(settings, log_base=10))
    made_hz, true_hz = (pitch(wave, settings) for wave in pair)
    return {
        "spectral": spectral_loss(pair[:1], pair[1:], settings.rate),
        "mel_error_db": F.l1_loss(*mels_db),
        "pitch_error_cents": cents_apart(made_hz, true_hz),
        "voicing_error_percent": 100.0 * made_hz.logical_xor(true_hz),
    }


def cents_apart(made_hz: Tensor, true_hz: Tensor) -> Tensor:
    """The distance between two pitch tracks, for each frame that is voiced in both."""
    ratios = (made_hz / true_hz)[made_hz.logical_and(true_hz)]
    return 1200 * ratios.log2().abs()


def means(rows: list[dict[str, Any]]) -> dict[str, float | None]:
    """The mean of all the values under each name, or None where there are none."""
    columns = {name: np.hstack([row[name] for row in rows]) for name in rows[0]}
    return {name: values.mean().item() if len(values) else None for name, values in columns.items()}


def openings(data: str | Path, settings: MelSettings) -> Iterator[tuple[Utterance, np.ndarray]]:
    """Each test recording of a corpus, and whole frames from its start, with a peak of 1."""

    def read(u: Utterance) -> np.ndarray:
        end_s = min(u.end_s or math.inf, u.start_s + EVALUATED_S)
        wave, _ = audio.read(u.path, settings.rate, start_s=u.start_s, end_s=end_s)
        wave = wave[: len(wave) // settings.hop * settings.hop]
        if len(wave) < 2 * settings.n_fft or not wave.any():
            raise InputError(f"{u.path}: silent, or too short to score")
        return wave / abs(wave).max()

    return each_usable(read_corpus(data), read)
