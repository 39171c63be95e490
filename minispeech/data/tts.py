"""Transcribed speech for the text-to-speech models: cached mels and F0, statistics, and batches by frame count."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import audio
from ..errors import InputError, warn
from ..features import MelSettings, log_mel, pitch
from ..models.tacotron import collate
from ..text import Tokenizer
from ..text.tokenizer import speakable
from ..vad import find_sentence
from . import preview
from .cache import cached, read_dump, read_sound
from .clips import Clips, hold_out, split_within_voices
from .corpus import Corpus, Utterance
from .reading import TranscriptCheck

MAX_SECONDS = 30
PEAK = 0.95
HUM_HZ = 63
SPARE_FRAMES = 10  # beyond one for each symbol: for the start and end tokens, and for trimming to a reduction factor
VALID_SHARE = 0.02
MAX_HELD_OUT = 200
MIN_TEXTS = 20  # with no more distinct sentences than this, none can be spared from training
SAMPLE_SIZE = 400  # clips, which are enough for a statistic
MIN_STD = 0.1  # a mel bin above the recordings' bandwidth hardly moves
DECILE_SPAN = 2.56  # deviations between the 10th and the 90th percentile of a normal distribution
LENGTH_BLUR = 0.03


def analyse(wave: np.ndarray, settings: MelSettings) -> Tensor:
    """(frames, mels + 1): the log mel and, last, F0 in Hz, of the wave trimmed and scaled to one peak."""
    start, end = find_sentence(wave, settings.rate)
    speech = wave[start:end]
    scaled = torch.from_numpy(speech * (PEAK / abs(speech).max(initial=1e-9)))

    # The tracker also locks onto mains hum, and onto a strong formant, which lies over an octave from the voice.
    f0_hz = pitch(scaled, settings)
    f0_hz[f0_hz < HUM_HZ] = 0
    octaves = torch.log2(f0_hz / f0_hz[f0_hz > 0].median())
    return torch.column_stack([log_mel(scaled, settings), f0_hz * (octaves.abs() < 1)])


def _dump_scaler(path: Path) -> list[list[float]]:
    """The mean and scale that undo the normalisation of a mel of ttslearn's. Those in its folder `org` have none."""
    if path.suffix != ".npy" or "org" in path.parts:
        return [[0], [1]]
    for folder in path.absolute().parents:
        for place in (folder, folder / "org", folder / "norm"):
            paths = [place / f"out_tacotron_scaler_{name}.npy" for name in ("mean", "scale")]
            if all(map(Path.exists, paths)):
                return [np.load(path).tolist() for path in paths]
    raise InputError(f"{path}: normalised, but no out_tacotron_scaler_mean.npy and _scale.npy lie above it; add them")


def load(
    corpus: Corpus,
    settings: MelSettings,
    tokenizer: Tokenizer,
    cache: str | Path | None = None,
    check: TranscriptCheck | None = None,
) -> Clips:
    """The usable sentences of a corpus, each as (frames, mels + 1): its log mel and, last, F0 in Hz."""
    frame_rate = settings.rate / settings.hop
    mean, scale = scaler = _dump_scaler(corpus.utterances[0].path)

    def compute(u: Utterance) -> np.ndarray:
        try:
            tokenizer.check(u.text)
        except InputError as error:
            raise InputError(f"{u.path}: {error}") from None
        symbols = tokenizer.split(u.text)
        if not speakable(symbols):
            raise InputError(f"{u.path}: no transcript")
        if u.path.suffix == ".npy":
            mel = read_dump(u.path, settings.n_mels, mel_axis=1) * scale + mean
            frames = np.pad(mel, ((0, 0), (0, 1)))  # no pitch
        else:
            frames = analyse(read_sound(u, settings.rate), settings).numpy()
        seconds = len(frames) / frame_rate
        if len(frames) < len(symbols) + SPARE_FRAMES:
            raise InputError(f"{u.path}: too short ({seconds:.2f} s) for its {len(symbols)} symbols")
        if seconds > MAX_SECONDS:
            raise InputError(f"{u.path}: too long ({seconds:.0f} s); cut it into sentences of under {MAX_SECONDS} s")
        if check:
            check(u)
        return frames

    # How the text is read decides which clips are too short for theirs.
    reading = [tokenizer.config()[name] for name in ("phonemes", "language", "lexicon")]
    key = dict(asdict(settings), task="tts", reading=reading, scaler=scaler, misfit=check and check.limit)
    clips = cached(corpus, compute, key, frame_rate, cache)

    paths = [clips.utterances[index].path for index in _sample(range(len(clips)))]
    rate, path = min(((audio.stream(path)[1], path) for path in paths if audio.is_audio(path)), default=(np.inf, None))
    if rate < settings.rate:
        warn(f"{path}: recorded at {rate} Hz, under the model's {settings.rate}, so its voice will be muffled")
    return clips


def _sample(indices: Sequence[int]) -> Sequence[int]:
    return indices[:: len(indices) // SAMPLE_SIZE + 1]


def split(clips: Clips, valid: Clips | None = None) -> tuple[Clips, Clips]:
    """(training, validation): `valid` if given, else the corpus's dev split, else some held-out sentences."""

    def divide(clips: Clips) -> tuple[Clips, Clips]:
        if len({u.text for u in clips.utterances}) > MIN_TEXTS:  # so that no voice trains on a validation text
            return hold_out(clips, VALID_SHARE, lambda u: u.text, at_least=5, at_most=MAX_HELD_OUT)
        return hold_out(clips, VALID_SHARE, at_most=MAX_HELD_OUT)

    return split_within_voices(clips, valid, divide)


def preview_trimming(path: Path, clips: Clips) -> None:
    """Let the user hear and see what `analyse` keeps of a few recordings."""
    recorded = clips.where(lambda u: audio.is_audio(u.path))  # a dump of mels has no sound

    def trim(index: int) -> tuple[np.ndarray, int, int]:
        wave = read_sound(recorded.utterances[index], preview.RATE)
        return wave, *find_sentence(wave, preview.RATE)

    if recorded:
        preview.write_preview(path, recorded, trim)


def mel_statistics(clips: Clips) -> dict[str, Tensor]:
    """The mean, deviation and range of each mel bin, named as the models' buffers are."""
    frames = np.concatenate([clips[index] for index in _sample(range(len(clips)))])
    mels = torch.from_numpy(frames[:, :-1]).float()
    std, mean = torch.std_mean(mels, 0)
    low, high = mels.aminmax(dim=0)
    return dict(mel_mean=mean, mel_std=std.clamp(min=MIN_STD), mel_min=low, mel_max=high)


def pitch_deviations(clips: Clips, speakers: Sequence[str]) -> Tensor:
    """(speakers,): the usual deviation of each one's pitch within a sentence, in octaves.

    It is found from percentiles, so that the tracker's octave errors do not count.
    """
    clips_of = clips.groups(lambda u: u.speaker)
    deviations = []
    for speaker in speakers:
        tracks = (clips[index][:, -1].astype(float) for index in _sample(clips_of[speaker]))
        spans = [np.ptp(np.percentile(np.log2(hz[hz > 0]), [10, 90])) for hz in tracks if hz.any()]
        deviations.append(np.median(spans or 0) / DECILE_SPAN)
    return torch.tensor(deviations)


class SentenceBatch(NamedTuple):
    """B sentences, padded with zeros to N tokens and T frames."""

    tokens: Tensor  # (B, N)
    token_lengths: Tensor  # (B,)
    mels: Tensor  # (B, T, mels)
    mel_lengths: Tensor  # (B,)
    stops: Tensor  # (B, T): 1 from a sentence's last frame on; for Tacotron
    speakers: Tensor  # (B, 1)
    f0_hz: Tensor  # (B, T): 0 where unvoiced; for FastSpeech
    gap_tokens: list[int]  # with a language, those of a space and a comma; for FastSpeech


class SentenceBatches:
    """Batches of similar length with at most `max_frames` padded frames; their members change each epoch.

    Each mel is cut to a multiple of Tacotron's reduction factor `r`. `longest_text` is in symbols.
    """

    def __init__(
        self, clips: Clips, tokenizer: Tokenizer, speakers: Sequence[str], *, max_frames: int, r: int = 1
    ) -> None:
        self.clips = clips
        self.r = r
        self._speakers = speakers
        self._tokens = [tokenizer(u.text) for u in clips.utterances]
        self.longest_text = max(map(len, self._tokens)) - 2  # without the start and end tokens
        has_gaps = tokenizer.language and {" ", ","} <= {*tokenizer.symbols}
        self._gap_tokens = list(map(tokenizer.symbols.index, " ,")) if has_gaps else []
        for u, tokens, frames in zip(clips.utterances, self._tokens, clips.lengths, strict=True):
            if frames // r * r < len(tokens):
                raise InputError(f"--set r={r}: {u.path} would keep fewer frames than tokens; choose r from 1 to 5")

        # The batches are ranges of the clips in order of length.
        self._edges = [0]
        for index, frames in enumerate(np.sort(clips.lengths)):
            size = index + 1 - self._edges[-1]
            if size * frames > max_frames and size > 1:
                self._edges.append(index)
        self._edges.append(len(clips))

    def __len__(self) -> int:
        return len(self._edges) - 1

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> SentenceBatch:
        """Batch `index` of an epoch. Nothing else decides what is in it."""
        blur = np.random.default_rng(epoch).uniform(-LENGTH_BLUR, LENGTH_BLUR, len(self.clips))
        order = np.argsort(self.clips.lengths * (1 + blur))  # slightly blurred lengths sort differently in each epoch
        items = []
        for member in order[self._edges[index] : self._edges[index + 1]]:
            speaker = self._speakers.index(self.clips.utterances[member].speaker)
            items.append((self._tokens[member], self.clips[member].astype(np.float32), speaker))
        tokens, token_lengths, frames, lengths, stops, speakers = collate(items, self.r)  # frames: (B, T, mels + 1)
        mels, f0_hz = frames[..., :-1], frames[..., -1]
        return SentenceBatch(tokens, token_lengths, mels, lengths, stops, speakers, f0_hz, self._gap_tokens)
