"""Text to speech from a checkpoint, and its scores."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from . import checkpoint, text
from .data import sentences
from .data.corpus import read_corpus
from .errors import InputError, warn
from .features import MelSettings, griffin_lim, pitch
from .metrics import mel_cepstral_distortion
from .models.diffspeech import DiffSpeech
from .models.tacotron import Tacotron2
from .text import tidy

__all__ = ["Synthesizer", "evaluate"]

MODELS: dict[str, Any] = {"tacotron": Tacotron2, "diffspeech": DiffSpeech}
BATCH_SIZE, PAUSE_S = 16, 0.2


class Synthesizer:
    """`Synthesizer("RUN/best.pt")("Some text.")` gives a wave at `.rate`.

    `speed`, `semitones` and `sampling_steps` (DDIM steps; 0 for no diffusion) are for DiffSpeech alone.
    """

    def __init__(
        self,
        path: str | Path,
        device: str = "cpu",
        *,
        seed: int = 0,
        speed: float = 1.0,
        semitones: float = 0.0,
        sampling_steps: int | None = None,
    ) -> None:
        state = checkpoint.load(path, "tts")
        config, self._device = state["config"], device
        self._model = MODELS[config["architecture"]](**config["model"]).to(device).eval()
        self._model.load_state_dict(state["model"])
        self._settings, self._phonemes = MelSettings(**config["features"]), config["phonemes"]
        self._joiner = " " if self._phonemes else ""
        self._limit, self._seed = config["longest_text"], seed
        self.symbols: list[str] = config["symbols"]
        self.speakers: list[str] = config["speakers"]
        self.rate = self._settings.rate
        self._controls: dict[str, Any] = dict(speed=speed, semitones=semitones, sampling_steps=sampling_steps)
        if not 0.1 <= speed <= 10 or (sampling_steps or 0) < 0:
            raise InputError(f"speed {speed} must be from 0.1 to 10, and sampling steps at least 0")
        if isinstance(self._model, Tacotron2) and (speed != 1 or semitones or sampling_steps is not None):
            raise InputError(f"{path}: Tacotron has no speed, pitch or sampling control; train with --model diffspeech")

    def _speaker_id(self, speaker: str | None) -> int:
        if speaker is None and len(self.speakers) == 1:
            return 0
        if speaker is None or tidy(str(speaker)) not in self.speakers:
            cause = "this model has several speakers" if speaker is None else f"unknown speaker {speaker!r}"
            raise InputError(f"{cause}; choose --speaker from {', '.join(map(repr, self.speakers))}")
        return self.speakers.index(tidy(str(speaker)))

    def can_say(self, line: str) -> bool:
        return text.speakable(set(text.split_symbols(line, self._phonemes)) & set(self.symbols) - set(text.SPECIAL))

    def _pieces(self, line: str) -> list[list[str]]:
        symbols, known = text.split_symbols(line, self._phonemes), set(self.symbols) - set(text.SPECIAL)
        if unknown := sorted(set(symbols) - known):
            listed = " ".join(map(repr, unknown))
            warn(f"{line[:40]!r}: left out symbols that the model never saw: {listed}; spell them out")
            symbols = text.split_symbols(self._joiner.join(s for s in symbols if s in known), self._phonemes)
        if not self.can_say(line):
            raise InputError(f"{line[:40]!r}: nothing to say; write words in the model's symbols")
        return text.pieces([symbol for symbol in symbols if symbol in known], self._limit)

    def _generate(self, pieces: list[list[str]], speaker: int) -> list[Tensor]:
        tokens = [torch.tensor(text.to_tokens(piece, self.symbols)) for piece in pieces]
        batch = pad_sequence(tokens, True), torch.tensor([len(t) for t in tokens]), torch.full((len(tokens),), speaker)
        inputs = [part.to(self._device) for part in batch]
        if isinstance(self._model, DiffSpeech):
            mels, lengths, _ = self._model.generate(inputs[0], inputs[1], inputs[2], self._seed, **self._controls)
        else:
            mels, lengths, _, stopped = self._model.generate(*inputs, self._seed)
            for piece in (piece for piece, done in zip(pieces, stopped, strict=True) if not done):
                warn(f"{self._joiner.join(piece)[:40]!r}: reached the step cap without stopping; train for longer")
        return [mel[:length].cpu() for mel, length in zip(mels, lengths, strict=True)]

    def mels(self, texts: Sequence[str], speaker: str | None = None) -> list[np.ndarray]:
        """A log mel (frames, mels) for each text. Text longer than any in training is spoken in pieces."""
        if isinstance(texts, str):
            raise InputError("mels takes a list of texts; put a single text in one")
        speaker_id, split = self._speaker_id(speaker), [self._pieces(line) for line in texts]
        flat = [piece for pieces in split for piece in pieces]
        batches = (flat[start : start + BATCH_SIZE] for start in range(0, len(flat), BATCH_SIZE))
        spoken = (mel for batch in batches for mel in self._generate(batch, speaker_id))
        silence = np.log(self._settings.floor) / np.log(self._settings.log_base)
        pause = torch.full((round(PAUSE_S * self.rate / self._settings.hop), self._settings.n_mels), silence)
        return [torch.cat([part for _ in pieces for part in (pause, next(spoken))][1:]).numpy() for pieces in split]

    def vocode(self, mel: np.ndarray) -> np.ndarray:
        """Griffin-Lim, which sounds metallic. The peak is held under full scale."""
        wave = griffin_lim(mel, self._settings, seed=self._seed).numpy()
        return wave / max(1.0, float(np.abs(wave).max()) / 0.99)

    def __call__(self, text: str, speaker: str | None = None) -> np.ndarray:
        return self.vocode(self.mels([text], speaker)[0])


def evaluate(synthesizer: Synthesizer, data: str | Path, cache: str | Path | None = None) -> dict[str, Any]:
    """Speak the corpus's transcripts and compare with its recordings."""
    corpus, settings = read_corpus(data), synthesizer._settings
    rows, cents = [], []
    corpus = replace(corpus, utterances=corpus.test_part())
    clips = sentences.load(corpus, settings, synthesizer._phonemes, cache)
    to_natural_log = np.log(settings.log_base)
    for speaker, indices in clips.groups(lambda u: u.speaker).items():
        name = (speaker or corpus.root.resolve().name) if len(synthesizer.speakers) > 1 else None
        if name and tidy(name) not in synthesizer.speakers:
            raise InputError(f"{data}: the model has no speaker {name!r}; give recordings of {synthesizer.speakers}")
        mels = synthesizer.mels([clips.utterances[index].text for index in indices], name)
        for index, mel in zip(indices, mels, strict=True):
            real, real_hz = clips[index][:, :-1].astype(float), clips[index][:, -1].astype(float)
            distortion, path = mel_cepstral_distortion(mel * to_natural_log, real * to_natural_log)
            rows.append((distortion, 100 * abs(len(mel) / len(real) - 1), mel.var(0).mean() / real.var(0).mean()))
            hz = pitch(synthesizer.vocode(mel), settings).numpy()
            pairs = np.stack([hz[path[:, 0]], real_hz[path[:, 1]]])
            cents += (1200 * np.abs(np.diff(np.log2(pairs[:, pairs.all(0)]), axis=0))).ravel().tolist()
    scores = dict(zip(("mcd_db", "length_error_percent", "variance_ratio"), np.mean(rows, 0).tolist(), strict=True))
    return scores | {"pitch_error_cents": float(np.mean(cents)) if cents else None, "utterances": len(rows)}
