"""Voice conversion from a checkpoint, for recordings of any length, and its scores."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, checkpoint, pretrained
from .data import cpc
from .data.clips import speaker_id
from .data.vc import content, unit_positions
from .data.vocoder import LOWEST_HZ
from .features import MelSettings, log_mel, pitch
from .models.cpc import Encoder
from .models.vc import Decoder, fill_pitch
from .models.vocoder import upsample
from .vad import level_db
from .vocode import cents_apart, choose_vocoder, means, openings

PIECE_S = (10, 20, 25)  # audio that is longer than the last is cut at its quietest moment between the other two
LEVEL_S = 0.128  # levels are measured over this, so that a click counts for little
OVER_BACKGROUND = 0.7  # in nepers, 6 dB: a frame is sound if a part of its spectrum is this far over its background,
UNDER_LOUDEST_DB = 50  # and if it is no further than this under the recording's loudest
BACKGROUND_QUANTILE = 0.05
POOL_FRAMES = 5  # so many frames and bands are averaged, so that steady noise looks steady
POOL_BANDS = 10
MARGIN_FRAMES = 10  # on each side of a sound, which are converted with it
EVEN_DB = 6  # pieces this near the recording's loudest come out equally loud; a fainter one stays fainter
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
        state = pretrained.load(path, "vc")
        self._config = config = state["config"]
        self.speakers: list[str] = config["speakers"]
        self.settings = MelSettings(**config["features"])
        self.rate = self.settings.rate
        encoder_state = {**state, "config": config["encoder"]}
        self._encoder = checkpoint.build_model(Encoder, encoder_state, path, prefix="encoder.").to(device)
        self._decoder = checkpoint.build_model(Decoder, state, path, prefix="decoder.").to(device)
        self._to_wave = choose_vocoder(vocoder, self.settings, device, seed)
        self._device = device
        self._semitones = semitones

    def __call__(self, wave: np.ndarray, rate: int, speaker: str | None = None) -> np.ndarray:
        """Convert a wave, (samples,) or (samples, channels). `speaker` may be left out if there is only one."""
        return np.concatenate([*self.stream([wave], rate, speaker, loudest_db([wave], rate))])

    def stream(
        self, waves: Iterable[np.ndarray], rate: int, speaker: str | None, loudest: float
    ) -> Iterator[np.ndarray]:
        """The same for a recording that arrives in blocks, in constant memory. `loudest` is its `loudest_db`."""
        target = speaker_id(speaker, self.speakers)
        for piece in _pieces(audio.mono_at(waves, rate, self.rate), self.rate):
            yield self._convert_piece(piece, target, loudest)

    @torch.no_grad()
    def _convert_piece(self, wave: np.ndarray, target: int, loudest: float) -> np.ndarray:
        """Long pauses are taken out, and put back as silence.

        The encoder's features are standardised over what it hears, so it would take a silent room for a voice.
        """
        hop = self.settings.hop
        samples = len(wave)
        if samples < self.settings.n_fft or not wave.any():
            return np.zeros_like(wave)
        padded = np.pad(wave, (0, -samples % hop))
        kept_hops = _near_sound(padded, self.settings, loudest)
        is_kept = kept_hops.repeat(hop)
        converted = np.zeros_like(padded)
        if is_kept.any():
            speech = padded[is_kept]
            units, f0_hz = self.analyse(speech / abs(speech).max(), target)
            positions = unit_positions(f0_hz.shape[1], self.settings).to(self._device)
            (mel,) = self._decoder(units, positions, f0_hz, torch.tensor([target], device=self._device))
            converted[is_kept] = self._to_wave(mel, f0_hz=fill_pitch(f0_hz)[0])[: len(speech)]

        # Each stretch fades in over its first hop, and out over its last.
        gate = upsample(torch.tensor(np.convolve(kept_hops, [1, 1])[None] // 2).float(), hop).numpy()[0]
        gain_db = min(loudest_db([wave], self.rate) - loudest + EVEN_DB, 0)
        gain = 10 ** (gain_db / 20) * MAX_PEAK / abs(converted).max(initial=MAX_PEAK)
        return (gain * gate * converted)[:samples]

    def analyse(self, wave: np.ndarray, target: int) -> tuple[Tensor, Tensor]:
        """A mono wave at `self.rate` -> the decoder's units (1, U, D), and its F0 (1, T) in the target's range."""
        mel = cpc.features([audio.resample(wave, self.rate, cpc.RATE)], self._config["encoder"]["features"])
        features = mel.T[None].to(self._device)
        source_hz = pitch(wave, self.settings, low_hz=LOWEST_HZ).to(self._device)
        f0_hz = self._decoder.move_pitch(source_hz, target, self._semitones)
        return content(self._encoder, features, self._config["input"]), f0_hz[None]


def loudest_db(waves: Iterable[np.ndarray], rate: int) -> float:
    """The highest level of a recording, which tells a piece with faint speech from one with only a breath."""
    size = round(LEVEL_S * rate)
    return max(float(level_db(wave, size).max(initial=-120)) for wave in audio.mono_at(waves, rate, rate))


def _pieces(waves: Iterable[np.ndarray], rate: int) -> Iterator[np.ndarray]:
    """Recut a stream at its pauses."""
    earliest, latest, longest = (seconds * rate for seconds in PIECE_S)
    size = round(LEVEL_S * rate)
    held = np.zeros(0, np.float32)
    for wave in waves:
        held = np.concatenate([held, wave])
        while len(held) > longest:
            quietest = level_db(held[earliest:latest], size).argmin()
            piece, held = np.split(held, [earliest + quietest * size + size // 2])
            yield piece
    yield held


def _near_sound(wave: np.ndarray, settings: MelSettings, loudest: float) -> np.ndarray:
    """For each hop of a wave, whether it is near one that stands out from the background.

    Noise that is as loud as the speech still leaves some part of the spectrum to it, so each is judged apart.
    """
    levels = level_db(wave, settings.hop)
    mel = log_mel(wave / abs(wave).max(), replace(settings, log_base=math.e))[None, : len(levels)]
    (parts,) = F.avg_pool2d(  # (frames, parts)
        mel, (POOL_FRAMES, POOL_BANDS), stride=(1, POOL_BANDS), padding=(POOL_FRAMES // 2, 0), count_include_pad=False
    )
    rise = (parts - parts.quantile(BACKGROUND_QUANTILE, 0)).amax(1).numpy()
    is_sound = (rise > OVER_BACKGROUND) & (levels > loudest - UNDER_LOUDEST_DB)
    return np.convolve(np.pad(is_sound, MARGIN_FRAMES), np.ones(2 * MARGIN_FRAMES + 1), "valid") > 0


def evaluate(converter: Converter, data: str | Path) -> dict[str, Any]:
    """Convert the first 30 s of each recording, into each voice in turn, and measure how much of it is kept.

    `content_similarity` is the mean cosine between the decoder's inputs before and after, so it ranks only converters
    that share an encoder. `pitch_error_cents` is the distance from the melody that was asked for. Whether it sounds
    like the target takes a listener or a speaker model.
    """
    rows = []
    for (_, wave), (target, speaker) in zip(openings(data, converter.settings), cycle(enumerate(converter.speakers))):
        converted = converter(wave, converter.rate, speaker)
        units, wanted_hz = converter.analyse(wave, target)
        made_units, _ = converter.analyse(converted, target)
        similarity = F.cosine_similarity(units, made_units, dim=2).mean()
        made_hz = pitch(converted, converter.settings, low_hz=LOWEST_HZ)
        rows.append({"content_similarity": similarity, "pitch_error_cents": cents_apart(made_hz, *wanted_hz.cpu())})
    return {**means(rows), "recordings": len(rows)}
