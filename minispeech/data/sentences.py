"""Transcribed speech for the text-to-speech models: cached mels and F0, statistics, and batches by frame count."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..endpoints import trim_silence
from ..errors import InputError, warn_of_data
from ..features import MelSettings, log_mel, pitch
from ..models.tacotron import collate
from ..text import speakable, split_symbols, to_tokens
from .cache import cached, read_dump, read_sound
from .clips import Clips
from .corpus import Corpus, Utterance

MAX_SECONDS = 30


def analyse(wave: np.ndarray, settings: MelSettings) -> Tensor:
    """(frames, mels + 1): the log mel and, last, F0 in Hz, of the wave trimmed and scaled to a peak of 0.95."""
    wave = trim_silence(wave, settings.rate)
    scaled = torch.from_numpy(wave * (0.95 / np.abs(wave).max(initial=1e-9)))
    return torch.cat([log_mel(scaled, settings), pitch(scaled, settings)[:, None]], 1)


def _dump_scaler(root: Path) -> tuple[np.ndarray, np.ndarray] | None:
    """The mean and scale that undo a ttslearn dump's normalisation."""
    for folder in (root, *root.absolute().parents[:2]):
        for place in (folder, folder / "org", folder / "norm"):
            paths = [place / f"out_tacotron_scaler_{name}.npy" for name in ("mean", "scale")]
            if all(path.exists() for path in paths):
                return np.load(paths[0]), np.load(paths[1])
    return None


def load(corpus: Corpus, settings: MelSettings, phonemes: bool, folder: str | Path | None = None) -> Clips:
    dumped = [u for u in corpus.utterances if u.path.suffix == ".npy"]
    scaler = _dump_scaler(corpus.root) if dumped else None
    if dumped and scaler is None and "org" not in dumped[0].path.parts:
        warn_of_data(
            f"{corpus.root}: no out_tacotron_scaler_mean.npy and _scale.npy, "
            "so mels stay normalised and only --save-mel is of use"
        )

    def compute(u: Utterance) -> np.ndarray:
        symbols = split_symbols(u.text, phonemes)
        if not speakable(symbols):
            raise InputError(f"{u.path}: no transcript")
        if u.path.suffix == ".npy":
            mel = read_dump(u.path, settings.n_mels, mel_axis=1)
            mel = mel * scaler[1] + scaler[0] if scaler and "org" not in u.path.parts else mel
            frames = np.pad(mel, ((0, 0), (0, 1)))  # no pitch
        else:
            frames = analyse(read_sound(u, settings.rate), settings).numpy()
        seconds = len(frames) * settings.hop / settings.rate
        if len(frames) < len(symbols) + 10:  # a frame for each token, even after trimming to a reduction factor
            raise InputError(f"{u.path}: too short ({seconds:.2f} s) for its {len(symbols)} symbols")
        if seconds > MAX_SECONDS:
            raise InputError(f"{u.path}: too long ({seconds:.0f} s); cut it into sentences of under {MAX_SECONDS} s")
        return frames

    key = dict(task="tts", phonemes=phonemes, scaler=scaler and [part.tolist() for part in scaler], **asdict(settings))
    return cached(corpus, compute, key, settings.rate / settings.hop, folder)


def statistics(clips: Clips) -> dict[str, Tensor]:
    """For each mel bin, from at most about 2,000 clips."""
    count, sums, low, high = 0, torch.zeros(()), torch.tensor(torch.inf), torch.tensor(-torch.inf)
    for index in range(0, len(clips), len(clips) // 2000 + 1):
        mel = torch.tensor(clips[index]).double()[:, :-1]
        count, sums = count + len(mel), sums + torch.stack([mel.sum(0), mel.square().sum(0)])
        low, high = low.minimum(mel.amin(0)), high.maximum(mel.amax(0))
    mean, square = sums / count
    return dict(mel_mean=mean, mel_std=(square - mean**2).clamp(min=1e-2).sqrt(), mel_min=low, mel_max=high)


class SentenceBatches:
    """Batches of similar length with at most `max_frames` padded frames; their members change each epoch.

    A batch is `collate`'s, with F0 (B, T) in place of the stop flags if `with_pitch`.
    """

    def __init__(
        self,
        clips: Clips,
        symbols: Sequence[str],
        speakers: Sequence[str],
        phonemes: bool,
        max_frames: int,
        r: int = 1,
        with_pitch: bool = False,
    ) -> None:
        self.clips = clips
        self.symbols = symbols
        self.phonemes = phonemes
        self.r = r
        self.with_pitch = with_pitch
        self.speakers = {name: index for index, name in enumerate(speakers)}
        self.edges = [0]
        for index, frames in enumerate(np.sort(clips.lengths)):
            if (index + 1 - self.edges[-1]) * frames > max_frames and index > self.edges[-1]:
                self.edges.append(index)
        self.edges.append(len(clips))
        self._epoch, self._order = -1, np.zeros(0, int)

    def __len__(self) -> int:
        return len(self.edges) - 1

    def batch(self, index: int, epoch: int, progress: float, rng: np.random.Generator) -> tuple[Tensor, ...]:
        if epoch != self._epoch:  # lengths blurred by 3% sort differently each time
            blur = np.random.default_rng(epoch).uniform(0.97, 1.03, len(self.clips)) if epoch else 1
            self._epoch, self._order = epoch, np.argsort(self.clips.lengths * blur, kind="stable")
        items, f0 = [], []
        for member in self._order[self.edges[index] : self.edges[index + 1]]:
            u, frames = self.clips.utterances[member], torch.tensor(self.clips[member]).float()
            tokens = to_tokens(split_symbols(u.text, self.phonemes), self.symbols)
            items.append((tokens, frames[:, :-1], self.speakers[u.speaker]))
            f0.append(frames[:, -1])
        batch = collate(items, self.r)
        return (*batch[:4], pad_sequence(f0, True), batch[5]) if self.with_pitch else batch
