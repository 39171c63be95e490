"""Speech to discrete units from a checkpoint, and their scores."""

import itertools
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from . import audio, upstream
from .data import crops
from .data.corpus import read_corpus
from .data.corpus.lists import read_lines
from .errors import InputError, warn
from .metrics import Token, abx_error, bitrate
from .models.cpc import Encoder
from .text import nfc

__all__ = ["Encoding", "UnitEncoder", "evaluate", "merge_runs"]

UNITS_PER_SECOND = 50


class Encoding(NamedTuple):
    units: np.ndarray  # (frames,) ids, 50 a second
    vectors: np.ndarray  # (frames, dim): each unit's code
    context: np.ndarray | None
    unquantized: np.ndarray | None


class UnitEncoder:
    """`UnitEncoder("RUN/best.pt")(wave, rate)` gives an `Encoding`."""

    def __init__(self, path: str | Path, device: str = "cpu") -> None:
        state = upstream.load(path, "cpc")
        self._model = Encoder(**state["config"]["model"]).to(device).eval()
        self._kind = state["config"]["features"]
        self._device = device
        weights = {k.removeprefix("encoder."): v for k, v in state["model"].items() if k.startswith("encoder.")}
        self._model.load_state_dict(weights)
        self.codebook: np.ndarray = self._model.quantizer.embedding.cpu().numpy()

    @torch.no_grad()
    def stream(
        self, waves: Iterable[np.ndarray], rate: int, *, context: bool = False, unquantized: bool = False
    ) -> Encoding:
        """Encode a recording that arrives in blocks. Only its mels and the result are ever held whole."""
        mono = audio.mono_stream(audio.as_wave(wave, rate) for wave in waves)
        blocks = crops.features(audio.resampled(mono, rate, crops.RATE), self._kind)[::-1]
        model = self._model
        units, contexts, inputs, state = list[np.ndarray](), [], [], None
        before = blocks[-1][:0]
        while blocks:
            mels = blocks.pop()  # an even number of frames, but for the last
            after = blocks[-1][:2] if blocks else mels.new_zeros(max(2 - len(mels) - len(before), 0), mels.shape[1])
            x = model.unquantized(torch.cat([before, mels, after]).T[None].to(self._device))
            x, before = x[:, len(before) // 2 :][:, : max(len(mels) // 2, not units)], mels[-2:]
            ids = model.quantizer.nearest(x)
            units.append(ids[0].cpu().numpy())
            if unquantized:
                inputs.append(x[0].cpu().numpy())
            if context and x.shape[1]:
                c, state = model.rnn(model.quantizer.embedding[ids], state)
                contexts.append(c[0].cpu().numpy())
        joined = np.concatenate(units)
        extras = (np.concatenate(parts) if parts else None for parts in (contexts, inputs))
        return Encoding(joined, self.codebook[joined], *extras)

    def __call__(self, wave: np.ndarray, rate: int, *, context: bool = False, unquantized: bool = False) -> Encoding:
        return self.stream([wave], rate, context=context, unquantized=unquantized)


def merge_runs(units: np.ndarray) -> list[tuple[int, int]]:
    """(unit, frames) for each run of one unit."""
    return [(unit, len(list(run))) for unit, run in itertools.groupby(units.tolist())]


def _tokens(items: Path, units: dict[str, np.ndarray], codebook: np.ndarray) -> list[Token]:
    """ZeroSpeech's item format: file, onset, offset, phone, previous phone, next phone, speaker."""
    tokens, missing = [], set()
    for number, line in enumerate(read_lines(items), 1):
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        try:
            name, onset, offset, phone, previous, following, speaker = nfc(line).split()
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
        warn(f"{items}: {len(missing)} files are not in the corpus, such as {min(missing)}")
    return tokens


def evaluate(encoder: UnitEncoder, data: str | Path, items: str | Path | None = None) -> dict[str, Any]:
    """Bitrate and codes in use; and ABX errors in percent, given `items` or a file CORPUS.item."""
    corpus, units = read_corpus(data), {}
    for u in corpus.test_part():
        try:
            units[u.name] = encoder.stream(audio.blocks(u.path, u.start_s, u.end_s), audio.sample_rate(u.path)).units
        except InputError as error:
            warn(f"skipped {error}")
    if not units:
        raise InputError(f"{corpus.root}: no usable audio")
    joined, beside = np.concatenate(list(units.values())), Path(f"{corpus.root.resolve()}.item")
    scores: dict[str, Any] = dict(
        bitrate=bitrate(joined, UNITS_PER_SECOND), codes_in_use=len(set(joined.tolist())), codes=len(encoder.codebook)
    )
    if items or beside.exists():
        by_stem = {Path(name).name: ids for name, ids in units.items()}
        tokens = _tokens(Path(items or beside), by_stem | units, encoder.codebook)
        scores |= dict(abx_across=abx_error(tokens, across=True), abx_within=abx_error(tokens, across=False))
    return scores
