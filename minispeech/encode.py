"""Speech to discrete units from a checkpoint, and their scores."""

import itertools
import unicodedata
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from . import audio, checkpoint, pretrained
from .data.corpus import Utterance, each_usable, read_corpus
from .data.cpc import FEATURES, RATE, features
from .errors import InputError, left_out, read_lines
from .metrics import Token, abx_error, bitrate
from .models.cpc import Encoder

UNITS_PER_SECOND = 50
BLOCK_UNITS = 500  # are encoded at a time


class Encoding(NamedTuple):
    """What a recording is encoded as. Each array has a row for every 20 ms."""

    units: np.ndarray  # (frames,) ids, 50 a second
    vectors: np.ndarray  # (frames, dim): each unit's code
    context: np.ndarray | None  # (frames, c_dim): the recurrent network's output, if asked for
    unquantized: np.ndarray | None  # (frames, dim): the vectors before quantising, if asked for


class UnitEncoder:
    """`UnitEncoder("RUN/best.pt")(wave, rate)` gives an `Encoding`."""

    def __init__(self, path: str | Path, device: str = "cpu") -> None:
        state = pretrained.load(path, "cpc")
        self._model = checkpoint.build_model(Encoder, state, path, prefix="encoder.").to(device)
        with checkpoint.opening(path):
            self._kind = state["config"]["features"]
            if self._kind not in FEATURES:
                raise KeyError(self._kind)
        self._device = device
        self.codebook: np.ndarray = self._model.quantizer.embedding.numpy(force=True)

    @torch.no_grad()
    def stream(
        self, waves: Iterable[np.ndarray], rate: int, *, context: bool = False, unquantized: bool = False
    ) -> Encoding:
        """Encode a recording that arrives in blocks. Only its mels and the result are ever held whole."""
        mel = features(audio.mono_at(waves, audio.as_rate(rate), RATE), self._kind)
        if len(mel) == 1:  # a recording of a few samples still gives one unit
            mel = F.pad(mel, (0, 0, 0, 1))

        # Unit t sees mel frames 2t - 1 to 2t + 2. So blocks overlap by two units, and the one at each joint is dropped.
        model = self._model
        units: list[np.ndarray] = []
        contexts, continuous = [], []
        state = None  # of the recurrent network, carried from block to block
        for block, is_last in audio.windows([mel.numpy()], 2 * BLOCK_UNITS + 4, 2 * BLOCK_UNITS):
            own = slice(1 if units else 0, None if is_last else -1)
            (x,) = model.unquantized(torch.tensor(block.T[None], device=self._device))[:, own]  # (T, D)
            ids = model.quantizer.nearest(x)  # (T,)
            units.append(ids.numpy(force=True))
            if unquantized:
                continuous.append(x.numpy(force=True))
            if context:
                c, state = model.rnn(model.quantizer.embedding[ids], state)
                contexts.append(c.numpy(force=True))

        joined = np.concatenate(units)
        return Encoding(
            units=joined,
            vectors=self.codebook[joined],
            context=np.concatenate(contexts) if context else None,
            unquantized=np.concatenate(continuous) if unquantized else None,
        )

    def __call__(self, wave: np.ndarray, rate: int, *, context: bool = False, unquantized: bool = False) -> Encoding:
        """Encode a wave, (samples,) or (samples, channels), at any rate."""
        return self.stream([wave], rate, context=context, unquantized=unquantized)


def merge_runs(units: np.ndarray) -> list[tuple[int, int]]:
    """(unit, frames) for each run of one unit."""
    return [(unit, len(list(run))) for unit, run in itertools.groupby(units.tolist())]


def _tokens(items: Path, units: dict[str, np.ndarray], codebook: np.ndarray) -> list[Token]:
    """ZeroSpeech's item format: file, onset, offset, phone, previous phone, next phone, speaker."""
    tokens = []
    missing = set()
    for number, line in enumerate(read_lines(items), 1):
        if line.lstrip()[:1] in ("", "#"):
            continue
        try:
            name, onset, offset, phone, previous, following, speaker = unicodedata.normalize("NFC", line).split()
            first, last = (round(float(time) * UNITS_PER_SECOND) for time in (onset, offset))
        except (ValueError, OverflowError):
            raise InputError(
                f"{items}:{number}: expected file, onset, offset, phone, previous, next, speaker"
            ) from None
        if name not in units:
            missing.add(name)
        elif len(ids := units[name][first:last]):
            tokens.append((codebook[ids], phone, (previous, following), speaker))
    if not tokens:
        raise InputError(f"{items}: names none of the corpus's files; give the item file that belongs to it")
    if missing:
        left_out(f"{items}: {len(missing)} files are not in the corpus, such as {min(missing)}")
    return tokens


def evaluate(encoder: UnitEncoder, data: str | Path, items: str | Path | None = None) -> dict[str, Any]:
    """Bitrate and codes in use; and ABX errors in percent, given `items` or a file CORPUS.item."""

    def encode(u: Utterance) -> np.ndarray:
        return encoder.stream(*audio.stream(u.path, u.start_s, u.end_s)).units

    corpus = read_corpus(data)
    units = {u.name: ids for u, ids in each_usable(corpus, encode)}
    joined = np.concatenate(list(units.values()))
    scores: dict[str, Any] = {
        "bitrate": bitrate(joined, UNITS_PER_SECOND),
        "codes_in_use": np.unique(joined).size,
        "codes": len(encoder.codebook),
    }
    item_file = Path(items or f"{corpus.root.resolve()}.item")
    if items or item_file.exists():
        by_stem = {Path(name).name: ids for name, ids in units.items()}
        tokens = _tokens(item_file, by_stem | units, encoder.codebook)
        scores |= {"abx_across": abx_error(tokens, across=True), "abx_within": abx_error(tokens, across=False)}
    return scores
