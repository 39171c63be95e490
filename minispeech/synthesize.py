"""Text to speech from a checkpoint, and its scores."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from . import checkpoint
from .data import tts as sentences
from .data.clips import speaker_id
from .data.corpus import read_corpus
from .errors import InputError, warn
from .features import MelSettings, pitch
from .metrics import mel_cepstral_distortion
from .models.diffspeech import DiffSpeech
from .models.tacotron import Tacotron2
from .text import Tokenizer, prose, speakable, tidy
from .vocode import choose_vocoder

__all__ = ["Synthesizer", "evaluate"]

MODELS: dict[str, Any] = {"tacotron": Tacotron2, "diffspeech": DiffSpeech}
BATCH_SIZE = 16
LOCAL_LIMIT = 250  # symbols in one piece, for a model that looks at a few neighbours at a time
PIECE_PAUSE_S = 0.2  # between the pieces of a text, in `mels`
# In `stream`, after the end of each of these. A model leaves about 0.15 s of its own at each.
PAUSES_S = dict(clause=0.1, sentence=0.35, paragraph=0.85, section=1.85)
CLAUSE_MARKS = set(",;:、，；：،")
QUIET_DB = 25  # how far under a piece's loudest frame the model must fall for it to be a pause
LEVEL_DB = -22  # of the speech in each sentence of `stream`, against full scale
MAX_PEAK = 0.99
MAX_VOCODED_S = 30  # a longer mel is vocoded from pause to pause, which bounds Griffin-Lim's memory


class _Spoken(NamedTuple):
    mel: Tensor  # (frames, mels)
    path: Tensor  # (frames,): the place in the piece of each frame's symbol; -1 is the start token


class Synthesizer:
    """`Synthesizer("RUN/best.pt")("Some text.")` gives a wave at `.rate`; `stream` reads a long text aloud.

    `settings` are those of its mels, and `language` is None unless it was trained with --language.

    `vocoder` is a checkpoint or "griffin-lim"; the default is the shipped one if it fits the model's mels, and else
    Griffin-Lim. `lexicon` is a file or a dict of words with their pronunciations. `speed`, `semitones` and
    `sampling_steps` (DDIM steps; 0 for no diffusion) are for DiffSpeech alone.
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
        vocoder: str | Path | None = None,
        lexicon: str | Path | Mapping[str, str] | None = None,
    ) -> None:
        if not 0.1 <= speed <= 10 or (sampling_steps or 0) < 0:
            raise InputError(f"speed {speed} must be from 0.1 to 10, and sampling steps at least 0")
        if isinstance(lexicon, str | Path):
            lexicon = sentences.read_lexicon(lexicon)
        state = checkpoint.load(path, "tts")
        config = state["config"]
        self._tokenizer = Tokenizer.from_config(config, lexicon=lexicon)
        with checkpoint.opening(path):
            self._model = checkpoint.build_model(MODELS[config["architecture"]], state, path)
            self.settings = MelSettings(**config["features"])
            self._tokenizer.restore(config)
            self._limit = _piece_limit(config)
            self.speakers: list[str] = config["speakers"]
        if isinstance(self._model, Tacotron2) and (speed != 1 or semitones or sampling_steps is not None):
            raise InputError(f"{path}: Tacotron has no speed, pitch or sampling control; train with --model diffspeech")

        self.symbols = self._tokenizer.symbols
        self.language = self._tokenizer.language
        self.rate = self.settings.rate
        self._model.to(device)
        self._to_wave = choose_vocoder(vocoder, self.settings, device, seed)
        self._device = device
        self._seed = seed
        self._controls: dict[str, Any] = dict(speed=speed, semitones=semitones, sampling_steps=sampling_steps)

    def can_say(self, line: str) -> bool:
        """Whether the line has anything that this model can speak."""
        return bool(self._tokenizer.pieces(line, self._limit))

    def _pieces(self, line: str) -> list[list[str]]:
        for doubt in self._tokenizer.doubts(line):
            warn(f"{line[:40]!r}: {doubt}")
        pieces = self._tokenizer.pieces(line, self._limit)
        if not pieces:
            raise InputError(f"{line[:40]!r}: nothing to say; write words in the model's symbols")
        return pieces

    def _generate(self, pieces: list[list[str]], voice: int) -> list[_Spoken]:
        """Speak the pieces as one batch."""
        rows = [torch.tensor(self._tokenizer.ids(piece)) for piece in pieces]
        tokens = pad_sequence(rows, batch_first=True).to(self._device)  # (B, N)
        token_lengths = torch.tensor([len(row) for row in rows], device=self._device)
        speakers = torch.full_like(token_lengths, voice)
        if isinstance(self._model, DiffSpeech):
            mels, lengths, alignment, _ = self._model.synthesize(
                tokens, token_lengths, speakers, self._seed, **self._controls
            )
            paths = alignment.argmax(2)  # (B, T)
        else:
            mels, lengths, attention, stopped = self._model.generate(tokens, token_lengths, speakers, self._seed)
            paths = attention.argmax(2).repeat_interleave(self._model.r, dim=1)  # (B, T)
            for piece, has_stopped in zip(pieces, stopped, strict=True):
                if not has_stopped:
                    shown = (" " if self._tokenizer.phonemes else "").join(piece)
                    warn(f"{shown[:40]!r}: reached the step cap without stopping; train for longer")
        items = zip(mels.cpu(), paths.cpu() - 1, lengths.tolist(), strict=True)
        return [_Spoken(mel[:length], path[:length]) for mel, path, length in items]

    def _pause(self, seconds: float = PIECE_PAUSE_S) -> Tensor:
        """The mel of digital silence."""
        settings = self.settings
        frames = round(seconds * self.rate / settings.hop)
        return torch.full((frames, settings.n_mels), math.log(settings.floor, settings.log_base))

    def mels(self, texts: Sequence[str], speaker: str | None = None) -> list[np.ndarray]:
        """A log mel (frames, mels) for each text. A long text is spoken in pieces, with a short pause between them."""
        if isinstance(texts, str):
            raise InputError("mels takes a list of texts; put a single text in one")
        voice = speaker_id(speaker, self.speakers)
        pieces_of_texts = [self._pieces(line) for line in texts]

        all_pieces = [piece for pieces in pieces_of_texts for piece in pieces]
        batches = (all_pieces[start : start + BATCH_SIZE] for start in range(0, len(all_pieces), BATCH_SIZE))
        spoken = (piece.mel for batch in batches for piece in self._generate(batch, voice))

        mels = []
        for pieces in pieces_of_texts:
            parts = [next(spoken)]
            for _ in pieces[1:]:
                parts += [self._pause(), next(spoken)]
            mels.append(torch.cat(parts).numpy())
        return mels

    def vocode(self, mel: np.ndarray) -> np.ndarray:
        """The wave of a log mel (frames, mels), with its peak held under full scale."""
        parts = [mel]
        if len(mel) * self.settings.hop > MAX_VOCODED_S * self.rate:
            silent = np.asarray(np.isclose(mel, float(self._pause()[0, 0])).all(1))
            parts = np.split(mel, np.flatnonzero(silent[1:] & ~silent[:-1]) + 1)
        wave = np.concatenate([self._to_wave(part) for part in parts])
        wave /= max(1.0, float(np.abs(wave).max()) / MAX_PEAK)
        return wave

    def __call__(self, text: str, speaker: str | None = None) -> np.ndarray:
        """The wave of one text."""
        return self.vocode(self.mels([text], speaker)[0])

    def _with_longer_commas(self, piece: list[str], spoken: _Spoken) -> Tensor:
        """The mel, with silence added at the quietest frame of each clause's mark, if the model paused there.

        Speakers who record single short sentences hardly stop at a comma, which makes a long one hard to follow.
        """
        level_db = 20 * (self.settings.log_base**spoken.mel).sum(1).log10()  # (frames,)
        is_quiet = level_db < level_db.max() - QUIET_DB
        cuts = []
        for place, (symbol, following) in enumerate(itertools.pairwise(piece)):
            if symbol not in CLAUSE_MARKS:
                continue
            last = place + 1 if following == " " else place  # characters put the pause on either
            frames = torch.nonzero(is_quiet & (spoken.path >= place) & (spoken.path <= last))[:, 0]
            if len(frames):
                cuts.append(int(frames[level_db[frames].argmin()]))
        clauses = spoken.mel.tensor_split(sorted(cuts))
        pause = self._pause(PAUSES_S["clause"])
        return torch.cat([part for clause in clauses for part in (pause, clause)][1:])

    def _say_sentence(self, pieces: list[list[str]], voice: int) -> np.ndarray:
        parts = []
        for piece in pieces:
            (spoken,) = self._generate([piece], voice)
            mel = self._with_longer_commas(piece, spoken)
            parts += [self._silence(PAUSES_S["clause"]), self._to_wave(mel)]
        return _at_even_level(np.concatenate(parts[1:]), self.settings.hop)

    def _silence(self, seconds: float) -> np.ndarray:
        return np.zeros(round(seconds * self.rate), np.float32)

    def stream(
        self, text: str | Iterable[str], speaker: str | None = None, *, progress: bool = False
    ) -> Iterator[np.ndarray]:
        """Read an article aloud: yield a wave for each sentence, at one level, with the pause that comes before it.

        `text` is a string, or lines such as those of an open file, which are read only as they are needed. Wrapped
        lines are joined; a blank line ends a paragraph, and one such as `* * *` a section. With `progress` all the
        lines are read first, and a terminal shows a bar.
        """
        voice = speaker_id(speaker, self.speakers)
        found: Iterable[prose.Sentence] = prose.sentences([text] if isinstance(text, str) else text, self.language)
        if progress:
            found = tqdm(list(found), "speaking", unit=" sentences", leave=False, disable=None)
        pause_s = 0.0
        has_spoken = False
        told = set()
        for sentence in found:
            pieces = self._tokenizer.pieces(sentence.text, self._limit)
            doubts = self._tokenizer.doubts(sentence.text)
            if not pieces and speakable(sentence.text):
                warn(f"{sentence.text[:40]!r}: skipped, as it has nothing to say in the model's symbols")
            for doubt in (doubt for doubt in doubts if doubt not in told):
                warn(f"{sentence.text[:40]!r}: {doubt}")
                told.add(doubt)
            if pieces:
                pause = self._silence(pause_s if has_spoken else 0)
                yield np.concatenate([pause, self._say_sentence(pieces, voice)])
                has_spoken = True
                pause_s = 0.0
            pause_s = max(pause_s, PAUSES_S[sentence.ends])
        if not has_spoken:
            raise InputError("nothing to say in the text; write words in the model's symbols")


def _piece_limit(config: Mapping[str, Any]) -> int:
    """How many symbols to speak at once. Attention over the whole text fails beyond the lengths that it trained on."""
    is_local = config["model"].get("mixer") == "conv" or config["model"].get("attention") == "window"
    if is_local and config.get(
        "language"
    ):  # other models keep the cuts, and so the output, that they were released with
        return max(config["longest_text"], LOCAL_LIMIT)
    return config["longest_text"]


def _at_even_level(wave: np.ndarray, hop: int) -> np.ndarray:
    """Scale the speech to LEVEL_DB, or as near as its peak allows. Frames far under the mean power are pauses."""
    power = np.square(wave[: len(wave) // hop * hop]).reshape(-1, hop).mean(1)
    if not power.any():
        return wave
    speech_rms = math.sqrt(power[power > power.mean() / 100].mean())
    return wave * min(10 ** (LEVEL_DB / 20) / speech_rms, MAX_PEAK / float(np.abs(wave).max()))


def evaluate(synthesizer: Synthesizer, data: str | Path, cache: str | Path | None = None) -> dict[str, Any]:
    """Speak the corpus's transcripts, and compare with its recordings under dynamic time warping."""
    settings = synthesizer.settings
    corpus = read_corpus(data)
    corpus = replace(corpus, utterances=corpus.test_part())
    clips = sentences.load(corpus, settings, synthesizer._tokenizer, cache)
    to_natural_log = np.log(settings.log_base)
    scores: dict[str, list[float]] = dict(mcd_db=[], length_error_percent=[], variance_ratio=[], pitch_error_cents=[])
    for speaker, indices in clips.groups(lambda u: u.speaker).items():
        name = (speaker or corpus.root.resolve().name) if len(synthesizer.speakers) > 1 else None
        if name and tidy(name) not in synthesizer.speakers:
            raise InputError(f"{data}: the model has no speaker {name!r}; give recordings of {synthesizer.speakers}")
        mels = synthesizer.mels([clips.utterances[index].text for index in indices], name)
        for index, mel in zip(indices, mels, strict=True):
            real = clips[index].astype(float)  # (frames, mels + 1)
            real_mel = real[:, :-1]
            distortion, path = mel_cepstral_distortion(mel * to_natural_log, real_mel * to_natural_log)
            scores["mcd_db"].append(distortion)
            scores["length_error_percent"].append(100 * abs(len(mel) / len(real) - 1))
            scores["variance_ratio"].append(mel.var(0).mean() / real_mel.var(0).mean())

            spoken_hz = pitch(synthesizer.vocode(mel), settings).numpy()[path[:, 0]]
            real_hz = real[path[:, 1], -1]
            voiced = (spoken_hz > 0) & (real_hz > 0)
            scores["pitch_error_cents"] += (1200 * np.abs(np.log2(spoken_hz[voiced] / real_hz[voiced]))).tolist()
    means = {name: float(np.mean(values)) if values else None for name, values in scores.items()}
    return means | {"utterances": len(clips)}
