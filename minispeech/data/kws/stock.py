"""The ordinary speech and noise that a base carries, for keyword runs that are given little of their own.

A threshold that is safe in conversation takes an hour of conversation to find, and an hour of audio is too large to
ship. So the base keeps only what the network hears of it: mel frames, each as a few bytes of residual vector
quantisation. Griffin-Lim turns those back into something that can be put in a room. It sounds like a hoarse whisper.

Axes: E excerpts, T frames, M mels, Q quantisers.
"""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ... import checkpoint
from ...features import griffin_lim, log_mel
from ..cache import cached
from ..clips import Clips
from ..corpus import Corpus, Utterance
from .frontend import FEATURES, RATE
from .tracks import at_unit_level

BASE = Path(__file__).parents[2] / "weights" / "kws-base.pt"
EXCERPT_S = 4
SPEECH_EXCERPTS = 1500  # 100 minutes
NOISE_EXCERPTS = 150
MELS = replace(FEATURES, floor=1e-3)  # of clips at unit level, where less than this is lost in any scene's noise
QUANTISERS = 5  # each gives a frame one byte
CODES = 256
KMEANS_FRAMES = 100_000
KMEANS_ITERATIONS = 15
GRIFFIN_LIM_ITERATIONS = 3

Stock = dict[str, Tensor]  # "codebooks" (Q, CODES, M), and for "speech" and "noise" their codes (E, T, Q)


def pack_stock(speech: Sequence[Clips], noise: Sequence[Clips]) -> Stock:
    """Codes for random excerpts that do not overlap, with the codebooks that were fitted to them."""
    generator = torch.Generator().manual_seed(0)
    mels = {"speech": _excerpts(speech, SPEECH_EXCERPTS, generator)}
    if noise:
        mels["noise"] = _excerpts(noise, NOISE_EXCERPTS, generator)
    frames = torch.cat(list(mels.values())).flatten(0, 1)
    residuals = frames[torch.randperm(len(frames), generator=generator)[:KMEANS_FRAMES]]

    # Each codebook is fitted to what those before it have left unexplained.
    fitted = []
    for _ in range(QUANTISERS):
        fitted.append(_kmeans(residuals))
        residuals = residuals - fitted[-1][_nearest(residuals, fitted[-1])]
    codebooks = torch.stack(fitted).half()
    codes = {kind: torch.stack([_quantise(mel, codebooks) for mel in excerpts]) for kind, excerpts in mels.items()}
    return dict(codes, codebooks=codebooks)


def unpack(path: Path, kind: str, folder: Path | None) -> list[Clips]:
    """The "speech" or the "noise" of the base at `path`, through the cache in `folder`. Empty if it has none."""
    stock = checkpoint.load(path, "kws").get("extra", {}).get("stock", {})
    if kind not in stock:
        return []

    def compute(utterance: Utterance) -> np.ndarray:
        return _to_wave(stock[kind][int(utterance.start_s) // EXCERPT_S], stock["codebooks"])

    starts_s = range(0, EXCERPT_S * len(stock[kind]), EXCERPT_S)
    utterances = [Utterance(f"{kind}/{start_s}", path, start_s=start_s) for start_s in starts_s]
    return [cached(Corpus(path, utterances, {"one file"}), compute, dict(task="kws stock", kind=kind), RATE, folder)]


def _excerpts(corpora: Sequence[Clips], count: int, generator: torch.Generator) -> Tensor:
    """At most `count` log mels (E, T, M). Recordings run on into each other, so short ones serve too."""
    mels = [log_mel(torch.tensor(clips[index][:, 0]).float(), MELS) for clips in corpora for index in range(len(clips))]
    joined = torch.cat(mels)
    n_frames = EXCERPT_S * RATE // MELS.hop
    joined = F.pad(joined, (0, 0, 0, -len(joined) % n_frames), value=float(joined.min()))
    excerpts = joined.unflatten(0, (-1, n_frames))
    return excerpts[torch.randperm(len(excerpts), generator=generator)[:count]]


def _nearest(frames: Tensor, codebook: Tensor) -> Tensor:
    return torch.cdist(frames, codebook).argmin(1)


def _kmeans(frames: Tensor) -> Tensor:
    """Shuffled frames (N, M) -> centres (CODES, M). A centre that nothing is nearest to stays where it is."""
    centres = frames[torch.arange(CODES) % len(frames)]
    for _ in range(KMEANS_ITERATIONS):
        nearest = _nearest(frames, centres)
        sums = torch.zeros_like(centres).index_add(0, nearest, frames)
        counts = nearest.bincount(minlength=CODES)[:, None]
        centres = torch.where(counts > 0, sums / counts, centres)
    return centres


def _quantise(mel: Tensor, codebooks: Tensor) -> Tensor:
    """(T, M) -> bytes (T, Q). The frame is the sum of one vector from each codebook."""
    codes = []
    for codebook in codebooks.float():
        codes.append(_nearest(mel, codebook))
        mel = mel - codebook[codes[-1]]
    return torch.stack(codes, 1).to(torch.uint8)


def _to_wave(codes: Tensor, codebooks: Tensor) -> np.ndarray:
    """Bytes (T, Q) -> a wave at the level of any other clip."""
    mel = codebooks.float()[torch.arange(len(codebooks)), codes.long()].sum(1)  # (T, M)
    # The frames hardly overlap, which would make the wave flutter. So put another between each two.
    doubled = F.interpolate(mel.T[None], 2 * len(mel) - 1, mode="linear", align_corners=True)[0].T
    wave = griffin_lim(doubled, replace(MELS, hop=MELS.hop // 2), GRIFFIN_LIM_ITERATIONS)
    return at_unit_level(wave.numpy())
