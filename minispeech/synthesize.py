"""Text to speech from a checkpoint, and its scores."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from . import checkpoint, pretrained
from .data import tts
from .data.clips import speaker_id
from .data.corpus import read_corpus
from .errors import InputError, left_out, warn
from .features import MelSettings, pitch
from .metrics import mel_cepstral_distortion
from .models.diffspeech import DiffSpeech, FastSpeech
from .models.tacotron import Tacotron2
from .text import Tokenizer, prose
from .text.lexicon import read_lexicon
from .text.tokenizer import speakable
from .vocode import cents_apart, choose_vocoder, means

MODELS: dict[str, Any] = {"fastspeech": FastSpeech, "diffspeech": DiffSpeech, "tacotron": Tacotron2}
NOTHING = "nothing to say; write words in the model's symbols"
BATCH_SIZE = 16
LOCAL_LIMIT = 250  # phonemes in one piece, for a model that looks at a few neighbours at a time
# After the end of each of these: of a piece in `mels`, and of the rest in `stream`. A model adds 0.15 s of its own.
PAUSES_S = dict(piece=0.2, clause=0.1, sentence=0.35, paragraph=0.85, section=1.85)
CLAUSE_MARKS = ",;:、，；：،"
QUIET_DB = 25  # how far under a piece's loudest frame the model must fall for it to be a pause
LEVEL = 0.0794  # -22 dB: the RMS of the speech in each sentence of `stream`
MAX_PEAK = 0.99
MAX_VOCODED_FRAMES = 2000  # a longer mel is vocoded from pause to pause, which bounds Griffin-Lim's memory


class Piece(NamedTuple):
    """What the model says in one go: a sentence, or part of a long one."""

    symbols: list[str]
    rises: bool  # it ends a yes-or-no question


class Synthesizer:
    """`Synthesizer("shipped")("Some text.")` gives a wave at `.rate`; `stream` reads a long text aloud.

    `path` may also be a checkpoint. `vocoder` is a checkpoint or "griffin-lim"; the default is the shipped one if it
    fits the model's mels. `lexicon` is a file or a dict of words with their pronunciations. Tacotron has no `speed` or
    `semitones`, and only DiffSpeech has `sampling_steps` (of DDIM; 0 for no diffusion).

    `settings` are those of its mels. Words that the model cannot say are left out, with a warning.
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
            lexicon = read_lexicon(lexicon)
        state = pretrained.load(path, "tts")
        config = state["config"]
        self.tokenizer = Tokenizer.from_config(config, lexicon=lexicon)
        with checkpoint.opening(path):
            architecture = config["architecture"]
            self.model = checkpoint.build_model(MODELS[architecture], state, path).to(device)
            self.settings = MelSettings(**config["features"])
            self.tokenizer.restore(config)
            self.speakers: list[str] = config["speakers"]
            self._limit = config["longest_text"]
        self.default_speaker: str | None = config.get("default_speaker")
        self.symbols = self.tokenizer.symbols
        self.language = self.tokenizer.language
        self.rate = self.settings.rate

        # Attention over a whole text fails beyond the lengths that it trained on. Local models have no such limit.
        if self.language and {"conv", "window"} & {*config["model"].values()}:
            self._limit = max(self._limit, LOCAL_LIMIT)
        if architecture == "tacotron" and (speed != 1 or semitones):
            raise InputError(f"{path}: Tacotron has no control of speed or pitch; train --model fastspeech")
        self._controls: dict[str, Any] = dict(speed=speed, semitones=semitones)
        if architecture == "diffspeech":
            self._controls |= dict(seed=seed, sampling_steps=sampling_steps)
        elif sampling_steps:
            raise InputError(f"{path}: only DiffSpeech has sampling steps; leave them out")
        is_guided = config["model"].get("guidance") and sampling_steps != 0  # and so is sharp already
        self._to_wave = choose_vocoder(vocoder, self.settings, device, seed, sharpen=not is_guided)
        self._device = device
        self._seed = seed
        self._silence = math.log(self.settings.floor, self.settings.log_base)
        self._told: set[str] = set()

    def __call__(self, text: str, speaker: str | None = None) -> np.ndarray:
        """The wave of one text."""
        return self.vocode(*self.mels([text], speaker))

    def can_say(self, text: str) -> bool:
        """Whether the text has anything that this model can speak."""
        return bool(self.tokenizer.pieces(text, self._limit))

    def mels(self, texts: Sequence[str], speaker: str | None = None) -> list[np.ndarray]:
        """A log mel (frames, mels) for each text. A long text is spoken in pieces, with a short pause between them."""
        if isinstance(texts, str):
            raise InputError("mels takes a list of texts; put a single text in one")
        voice = speaker_id(speaker or self.default_speaker, self.speakers)
        pieces_of_texts = list(map(self._pieces, texts))
        if [] in pieces_of_texts:
            raise InputError(NOTHING)
        every_piece = list(itertools.chain(*pieces_of_texts))
        batches = (every_piece[start : start + BATCH_SIZE] for start in range(0, len(every_piece), BATCH_SIZE))
        spoken = (mel for batch in batches for mel, _ in self._generate(batch, voice))
        return [self._joined([next(spoken) for _ in pieces], "piece") for pieces in pieces_of_texts]

    def vocode(self, mel: np.ndarray) -> np.ndarray:
        """The wave of a log mel (frames, mels), with its peak held under full scale."""
        parts = [mel]
        if len(mel) > MAX_VOCODED_FRAMES:
            is_silent: Any = np.isclose(mel, self._silence).all(1)
            parts = np.split(mel, np.flatnonzero(is_silent[:-1] < is_silent[1:]) + 1)
        wave = np.concatenate(list(map(self._to_wave, parts)))
        return wave / max(1.0, float(abs(wave).max()) / MAX_PEAK)

    def stream(
        self, text: str | Iterable[str], speaker: str | None = None, *, progress: bool = False
    ) -> Iterator[np.ndarray]:
        """Read an article aloud: yield a wave for each sentence, at one level, with the pause that comes before it.

        `text` is a string, or lines such as those of an open file, which are read only as they are needed. Wrapped
        lines are joined; a blank line ends a paragraph, and one such as `* * *` a section. With `progress` all the
        lines are read first, and a terminal shows a bar.
        """
        voice = speaker_id(speaker or self.default_speaker, self.speakers)
        sentences: Iterable[prose.Sentence] = prose.sentences([text] if isinstance(text, str) else text, self.language)
        if progress:
            sentences = tqdm(list(sentences), "speaking", unit=" sentences", leave=False, disable=None)
        pause_s = 0.0  # it stays 0 until something has been said
        for sentence in sentences:
            if pieces := self._pieces(sentence.text):
                clauses = [clause for piece in pieces for clause in self._clauses(piece, voice)]
                wave = _at_even_level(self.vocode(self._joined(clauses, "clause")), self.settings.hop)
                yield np.pad(wave, (round(pause_s * self.rate), 0))
                pause_s = PAUSES_S[sentence.ends]
            elif pause_s:
                pause_s = max(pause_s, PAUSES_S[sentence.ends])
        if not pause_s:
            raise InputError(NOTHING)

    def _pieces(self, text: str) -> list[Piece]:
        """What can be said of a text. The user is told of the rest."""
        pieces = []
        sentences = [each.text for each in prose.split_sentences(prose.clean(text), self.language)]
        for sentence in sentences if self.language else [text]:
            runs = self.tokenizer.pieces(sentence, self._limit)
            rises = prose.rises(sentence, self.language)
            pieces += [Piece(run, rises and run is runs[-1]) for run in runs]
            doubts = self.tokenizer.doubts(sentence)
            message = f"{sentence[:40]!r}: {'; '.join(doubts) or NOTHING}"
            if self.tokenizer.left_out(sentence) or (speakable(sentence) and not runs):
                left_out(message)
            elif not self._told.issuperset(doubts):
                warn(message)
                self._told.update(doubts)
        return pieces

    def _generate(self, pieces: list[Piece], voice: int) -> list[tuple[Tensor, Tensor]]:
        """Speak the pieces as one batch: each one's mel (frames, mels), and the token of each frame (frames,)."""
        rows = [torch.tensor(self.tokenizer.ids(piece.symbols)) for piece in pieces]
        tokens = pad_sequence(rows, batch_first=True).to(self._device)  # (B, N)
        token_lengths = tokens.count_nonzero(1)
        inputs = tokens, token_lengths, torch.full_like(token_lengths, voice)
        if isinstance(self.model, FastSpeech):
            rise = tokens.new_tensor([[piece.rises] for piece in pieces])
            mels, lengths, paths, *_ = self.model.generate(*inputs, rise=rise, **self._controls)
        else:
            mels, lengths, attention, stopped = self.model.generate(*inputs, self._seed)
            paths = attention.argmax(2).repeat_interleave(self.model.r, dim=1)  # (B, T)
            for piece in itertools.compress(pieces, ~stopped):
                warn(f"{''.join(piece.symbols)[:40]!r}: reached the step cap without stopping; train for longer")
        return [(mel[:n], path[:n]) for mel, path, n in zip(mels.cpu(), paths.cpu(), lengths, strict=True)]

    def _clauses(self, piece: Piece, voice: int) -> tuple[Tensor, ...]:
        """The piece's mel, cut at the quietest frame of each clause's mark, if the model paused there.

        Speakers who record single short sentences hardly stop at a comma, which makes a long one hard to follow.
        """
        ((mel, path),) = self._generate([piece], voice)
        level_db = 20 * (self.settings.log_base**mel).sum(1).log10()  # (frames,)
        cuts = []
        for token, (symbol, following) in enumerate(itertools.pairwise(piece.symbols), 1):  # after the start token
            if symbol in CLAUSE_MARKS:
                last = token + (following == " ")  # characters put the pause on either
                quietest_db, frame = level_db.where((token <= path) & (path <= last), math.inf).min(0)
                if quietest_db < level_db.max() - QUIET_DB:
                    cuts.append(int(frame))
        return mel.tensor_split(sorted(cuts))

    def _joined(self, mels: Sequence[Tensor], kind: str) -> np.ndarray:
        """The mels, with that kind of pause between them."""
        frames = round(PAUSES_S[kind] * self.rate / self.settings.hop)
        pause = torch.full((frames, self.settings.n_mels), self._silence)
        return torch.cat([part for mel in mels for part in (pause, mel)][1:]).numpy()


def _at_even_level(wave: np.ndarray, hop: int) -> np.ndarray:
    """Scale the speech to LEVEL, or as near as its peak allows. Frames far under the mean power are pauses."""
    power = np.square(wave).reshape(-1, hop).mean(1) + 1e-20
    speech_rms = math.sqrt(power[power > power.mean() / 100].mean())
    return wave / max(speech_rms / LEVEL, float(abs(wave).max()) / MAX_PEAK)


def evaluate(synthesizer: Synthesizer, data: str | Path, cache: str | Path | None = None) -> dict[str, Any]:
    """Speak the corpus's transcripts, and compare with its recordings under dynamic time warping.

    `mcd_db` is from cepstra 1 to 13 of the log mel, so it cannot be compared with WORLD's or SPTK's. The errors of
    length and pitch are mean absolute ones. `variance_ratio` is the mel's variance over the recording's.
    """
    settings = synthesizer.settings
    corpus = read_corpus(data)
    clips = tts.load(corpus.test_part(), settings, synthesizer.tokenizer, cache)
    clips = clips.where(lambda u: synthesizer.can_say(u.text))
    to_natural_log = math.log(settings.log_base)
    rows = []
    for u, frames in zip(clips.utterances, clips, strict=True):
        speaker = (u.speaker or corpus.root.resolve().name) if len(synthesizer.speakers) > 1 else None
        (mel,) = synthesizer.mels([u.text], speaker)
        real = frames.astype(float)  # (frames, mels + 1)
        real_mel = real[:, :-1]
        distortion, path = mel_cepstral_distortion(mel * to_natural_log, real_mel * to_natural_log)
        spoken_frames, real_frames = path.T
        spoken_hz = pitch(synthesizer.vocode(mel), settings)[spoken_frames.copy()]
        scores = dict(
            mcd_db=distortion,
            length_error_percent=100 * abs(len(mel) / len(real) - 1),
            variance_ratio=mel.var(0).mean() / real_mel.var(0).mean(),
            pitch_error_cents=cents_apart(spoken_hz, torch.tensor(real[real_frames, -1])),
        )
        rows.append(scores)
    return means(rows) | {"utterances": len(clips)}
