"""Voice conversion from a checkpoint, for recordings of any length, and its scores."""

import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, checkpoint
from .data import cpc as crops
from .data.clips import speaker_id
from .data.corpus import each_usable, read_corpus
from .data.vc import content, encoder_features, unit_positions
from .data.vocoder import LOWEST_HZ
from .errors import InputError
from .features import MelSettings, pitch
from .models.cpc import Encoder
from .models.vc import Decoder, fill_pitch
from .vad import level_db
from .vocode import choose_vocoder, opening_of

__all__ = ["Converter", "evaluate"]

PIECE_S = (10, 20)  # a long recording is cut at its quietest moment in this range
SHORTEST_LAST_S = 5  # a shorter piece would say too little of the voice's range
QUIET_FRAMES = 9  # a cut is judged by this many frames round it
BACKGROUND_PERCENTILE = 5
OVER_BACKGROUND_DB = 6  # a frame is sound if it is this far over the background,
UNDER_LOUDEST_DB = 50  # and no further than this under the loudest
MARGIN_S = 0.2  # of silence on each side of a sound, which is converted with it
FADE_S = 0.008
MAX_PEAK = 0.99  # training audio peaks near full scale, and a prediction can peak higher


class Converter:
    """`Converter("RUN/best.pt")(wave, rate, "NAME")` gives the same words and timing in that speaker's voice.

    The result is mono at `rate`. `speakers` lists the voices. `vocoder` is a checkpoint or "griffin-lim"; the default
    is the shipped one where it fits the mels. `semitones` moves the melody from the speaker's own range.
    """

    def __init__(
        self,
        path: str | Path,
        device: str = "cpu",
        *,
        vocoder: str | Path | None = None,
        semitones: float = 0.0,
        seed: int = 0,
    ) -> None:
        if not -24 <= semitones <= 24:
            raise InputError(f"cannot move the pitch by {semitones} semitones; give -24 to 24")
        state = checkpoint.load(path, "vc")
        with checkpoint.opening(path):
            config = state["config"]
            self._settings = MelSettings(**config["features"])
            self._kind = config["encoder"]["features"]
            self._input = config["input"]
            self.speakers: list[str] = config["speakers"]
            encoder_state = state | dict(config=config["encoder"])
        self._encoder = checkpoint.build_model(Encoder, encoder_state, path, prefix="encoder.").to(device)
        self._decoder = checkpoint.build_model(Decoder, state, path, prefix="decoder.").to(device)
        self._to_wave = choose_vocoder(vocoder, self._settings, device, seed)
        self._device = device
        self._semitones = semitones
        self.rate = self._settings.rate

    def __call__(self, wave: np.ndarray, rate: int, speaker: str | None = None) -> np.ndarray:
        """Convert a wave, (samples,) or (samples, channels). `speaker` may be left out if there is only one."""
        return np.concatenate(list(self.stream([wave], rate, speaker)))

    def stream(self, waves: Iterable[np.ndarray], rate: int, speaker: str | None = None) -> Iterator[np.ndarray]:
        """The same for a recording that arrives in blocks, in constant memory."""
        target = speaker_id(speaker, self.speakers)
        rate = audio.as_rate(rate)
        mono = audio.mono_stream(audio.as_wave(wave, rate) for wave in waves)
        pieces = _pieces(audio.resampled(mono, rate, self.rate), self._settings)
        return (self._convert_piece(piece, target) for piece in pieces)

    def _convert_piece(self, wave: np.ndarray, target: int) -> np.ndarray:
        """Long pauses are taken out, and put back as silence.

        The encoder's features are standardised over what it hears, so it would take a silent room for a voice.
        """
        hop = self._settings.hop
        frames = np.pad(wave, (0, -len(wave) % hop)).reshape(-1, hop)
        kept = _near_sound(frames, margin=round(MARGIN_S * self.rate / hop))  # (frames,)
        converted = np.zeros_like(frames)
        if kept.sum() * hop >= self._settings.n_fft:
            speech = frames[kept].ravel()
            mel, f0_hz = self._mel(speech / np.abs(speech).max(), target)
            converted[kept] = self._to_wave(mel, f0_hz=f0_hz)[: len(speech)].reshape(-1, hop)
        gate = _faded(kept.repeat(hop)[: len(wave)], round(FADE_S * self.rate))
        converted /= max(1.0, float(np.abs(converted).max(initial=0)) / MAX_PEAK)
        return gate * converted.ravel()[: len(wave)]

    def _content(self, wave: np.ndarray) -> Tensor:
        """A mono wave at `self.rate` -> the decoder's input (1, U, D)."""
        features = encoder_features(audio.resample(wave, self.rate, crops.RATE), self._kind)[None].to(self._device)
        return content(self._encoder, features, self._input)

    def _melody(self, wave: np.ndarray, target: int) -> Tensor:
        """A wave's F0 (T,), moved into the target's range."""
        source_hz = pitch(wave, self._settings, low_hz=LOWEST_HZ).to(self._device)
        return self._decoder.move_pitch(source_hz, target, self._semitones)

    @torch.no_grad()
    def _mel(self, wave: np.ndarray, target: int) -> tuple[Tensor, Tensor]:
        """The converted log mel (T, mels), and its F0 (T,)."""
        f0_hz = self._melody(wave, target)
        positions = unit_positions(len(f0_hz), self._settings).to(self._device)
        speakers = torch.tensor([target], device=self._device)
        return self._decoder(self._content(wave), positions, f0_hz[None], speakers)[0], fill_pitch(f0_hz[None])[0]


def _pieces(waves: Iterable[np.ndarray], settings: MelSettings) -> Iterator[np.ndarray]:
    """Recut a stream at its pauses."""
    earliest, latest = (seconds * settings.rate for seconds in PIECE_S)
    held = np.zeros(0, np.float32)
    for wave in waves:
        held = np.concatenate([held, wave])
        while len(held) > latest + SHORTEST_LAST_S * settings.rate:
            levels = np.convolve(level_db(held[earliest:latest], settings.hop), np.ones(QUIET_FRAMES), "valid")
            cut = earliest + (int(levels.argmin()) + QUIET_FRAMES // 2) * settings.hop
            yield held[:cut]
            held = held[cut:]
    yield held


def _near_sound(frames: np.ndarray, margin: int) -> np.ndarray:
    """(frames, hop) -> (frames,): those within `margin` frames of one that stands out from the background."""
    if not frames.any():
        return np.zeros(len(frames), bool)
    levels = level_db(frames.ravel() / np.abs(frames).max(), frames.shape[1])
    background = np.percentile(levels, BACKGROUND_PERCENTILE)
    is_sound = levels > max(background + OVER_BACKGROUND_DB, levels.max() - UNDER_LOUDEST_DB)
    return np.convolve(np.pad(is_sound, margin), np.ones(2 * margin + 1), "valid") > 0


def _faded(gate: np.ndarray, samples: int) -> np.ndarray:
    """A gate (samples,) of booleans -> gains that rise and fall over this many samples, inside each open stretch."""
    open_so_far = np.pad(gate, (samples + 1, samples)).cumsum()
    share_open = (open_so_far[2 * samples + 1 :] - open_so_far[: len(gate)]) / (2 * samples + 1)
    return (2 * share_open - 1).clip(0, 1).astype(np.float32)


def evaluate(converter: Converter, data: str | Path) -> dict[str, Any]:
    """Convert the first 30 s of each recording, into each voice in turn, and measure how much of it is kept.

    `content_similarity` is the mean cosine between the decoder's inputs before and after. `pitch_error_cents` is the
    distance from the melody that was asked for. Whether it sounds like the target takes a listener or a speaker model.
    """
    settings = converter._settings
    similarities = []
    cents = []
    for index, (_, wave) in enumerate(each_usable(read_corpus(data), lambda u: opening_of(u, settings))):
        target = index % len(converter.speakers)
        converted = converter(wave, converter.rate, converter.speakers[target])
        similarity = F.cosine_similarity(converter._content(wave), converter._content(converted), dim=2)
        similarities.append(float(similarity.mean()))

        wanted_hz = converter._melody(wave, target).cpu()
        made_hz = pitch(converted, settings, low_hz=LOWEST_HZ)
        both = (wanted_hz > 0) & (made_hz > 0)
        cents += (1200 * (made_hz / wanted_hz)[both].log2().abs()).tolist()
    return dict(
        content_similarity=float(np.mean(similarities)),
        pitch_error_cents=math.fsum(cents) / len(cents) if cents else None,
        recordings=len(similarities),
    )
