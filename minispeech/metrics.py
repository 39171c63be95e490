"""The standard scores: ABX and bitrate, SI-SDR, mel-cepstral distortion, and confidence intervals for counts."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence

import numpy as np
import torch

from .errors import InputError

Token = tuple[np.ndarray, str, tuple[str, str], str]  # frames (T, D), phone, (previous, next phone), speaker

TRIPLES_PER_BLOCK = 1000
FULL_WEIGHT_TRIPLES = 15  # a contrast with fewer counts for less, since its mean is mostly noise
N_CEPSTRA = 13
DB_PER_CEPSTRAL_UNIT = 10 * math.sqrt(2) / math.log(10)


def _warp(costs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Dynamic time warping of several cost matrices at once.

    Gives the mean cost along each one's cheapest path, and the paths from their ends (steps, 2, matrices), then -1.
    """
    position = np.transpose([cost.shape for cost in costs])  # (2, matrices)
    if not position.all():
        raise InputError("a sequence of no frames cannot be aligned; leave it out")
    rows, columns = position.max(1) + 1
    total = np.full((rows, columns, len(costs)), np.inf)  # [i, j] is for the first i rows and j columns
    total[0, 0] = 0
    for index, cost in enumerate(costs):
        height, width = cost.shape
        total[1:, 1:, index][:height, :width] = cost
    moves = np.array([[[1], [1], [0]], [[1], [0], [1]]])  # (2, 3, 1): diagonally, up, left
    for diagonal in range(2, rows + columns):  # the cells of one anti-diagonal do not depend on each other
        i = np.arange(max(1, diagonal + 1 - columns), min(rows, diagonal))
        j = diagonal - i
        total[i, j] += total[i - moves[0], j - moves[1]].min(0)

    # Walk back from the far corner of every matrix.
    each = np.arange(len(costs))
    sums = total[(*position, each)]
    steps = []
    while position.any():
        steps.append(position)
        before = position[:, None] - moves  # (2, 3, matrices)
        best = total[(*before, each)].argmin(0)
        position = before[:, best, each].clip(0)
    paths = np.array(steps)
    return sums / paths.all(1).sum(0), paths - 1


def _draw_triples(
    tokens: Sequence[Token], across: bool, draws: int, max_triples: int
) -> Iterator[tuple[tuple[str, str], np.ndarray, np.ndarray, np.ndarray]]:
    """(the phones of A and B, A, B, X), each as unit vectors (frames, D)."""
    contexts: dict[tuple[str, str], dict[tuple[str, str], list[np.ndarray]]] = defaultdict(dict)
    for frames, phone, context, speaker in tokens:
        norms = np.linalg.norm(frames.astype(float), axis=1, keepdims=True).clip(1e-9)
        contexts[context].setdefault((phone, speaker), []).append(frames / norms)

    designs = []  # the cells of one context from which A, B and X can be drawn
    for cells in contexts.values():
        for ((a_phone, speaker), a), ((b_phone, b_speaker), b) in itertools.permutations(cells.items(), 2):
            if speaker == b_speaker:
                for (x_phone, _), x in cells.items():
                    if x_phone == a_phone and (x is not a if across else x is a and len(a) > 1):
                        designs.append(((a_phone, b_phone), a, b, x))

    rng = np.random.default_rng(0)
    for index in rng.permutation(len(designs))[: max_triples // draws].repeat(draws):
        contrast, a, b, x = designs[index]
        a_token, b_token = (cell[rng.integers(len(cell))] for cell in (a, b))
        others = [token for token in x if token is not a_token]
        yield contrast, a_token, b_token, others[rng.integers(len(others))]


def abx_error(tokens: Sequence[Token], across: bool = True, draws: int = 3, max_triples: int = 200_000) -> float | None:
    """Percent of triples in which X is nearer to B than to A, by angular distance under DTW. None if there are none.

    A and B share a speaker and context. X is A's triphone again, from another speaker if `across`. Each such
    cell gives `draws` seeded triples, and each phone contrast counts in proportion to its triples, up to 15.
    """
    triples = _draw_triples(tokens, across, draws, max_triples)
    by_length = iter(sorted(triples, key=lambda triple: max(map(len, triple[1:]))))  # little padding in each block
    errors = defaultdict(list)
    while block := list(itertools.islice(by_length, TRIPLES_PER_BLOCK)):
        angles = [np.arccos(np.inner(token, x).clip(-1, 1)) for _, *a_and_b, x in block for token in a_and_b]
        distances, _ = _warp(angles)
        margins = distances[0::2] - distances[1::2]
        for (contrast, *_), error in zip(block, np.heaviside(margins.round(6), 0.5), strict=True):  # a tie is half
            errors[contrast].append(error)

    means = [np.mean(values) for values in errors.values()]
    weights = [min(len(values), FULL_WEIGHT_TRIPLES) for values in errors.values()]
    return float(100 * np.average(means, weights=weights)) if errors else None


def bitrate(units: np.ndarray, frames_per_second: float = 50) -> float:
    """Bits a second: the entropy of a unit, times the units in a second."""
    _, counts = np.unique(units, return_counts=True)
    shares = counts / counts.sum()
    return float(frames_per_second * shares @ np.log2(1 / shares))


def si_sdr(estimate: np.ndarray, source: np.ndarray) -> float:
    """Scale-invariant signal-to-distortion ratio in dB (Le Roux et al. 2019)."""
    if np.ndim(source) != 1 or np.shape(estimate) != np.shape(source):
        raise InputError("give two mono waves of one length")
    waves = np.stack([estimate, source], dtype=float)
    estimate, source = waves - waves.mean(1, keepdims=True)
    target = source * (estimate @ source / max(source @ source, 1e-30))  # the estimate's projection
    error = estimate - target
    return 10 * math.log10((target @ target + 1e-9) / (error @ error + 1e-9))


def si_sdr_improvement(estimates: np.ndarray, sources: np.ndarray, mixture: np.ndarray | None = None) -> float:
    """Mean gain in dB over the mixture, under the best pairing of the (speakers, samples) arrays."""
    mixture = np.asarray(sources).sum(0) if mixture is None else mixture
    table = [[si_sdr(estimate, source) for source in sources] for estimate in estimates]
    best = max(map(np.trace, itertools.permutations(table)))
    return float(best - sum(si_sdr(mixture, source) for source in sources)) / len(sources)


def mel_cepstral_distortion(mel: np.ndarray, reference: np.ndarray) -> tuple[float, np.ndarray]:
    """dB between natural-log mels (frames, mels) under DTW, over cepstra 1 to 13; and the path (steps, 2)."""
    _, n_mels = mel.shape
    angles = np.pi / n_mels * np.outer(np.arange(0.5, n_mels), np.arange(N_CEPSTRA) + 1)
    dct = np.cos(angles) / n_mels  # (mels, cepstra)
    distances = np.linalg.norm((mel @ dct)[:, None] - reference @ dct, axis=2)  # (frames, reference frames)
    (mean,), paths = _warp([distances])
    return float(DB_PER_CEPSTRAL_UNIT * mean), paths[::-1, :, 0]


# How far the truth may lie from a count: 95% confidence intervals

TAIL = 0.025  # the chance left on each side
Z = 1.959964  # the normal deviate that leaves it


def share_interval(count: float, total: int) -> tuple[float, float]:
    """For the share `count` / `total`: Wilson's score interval, which stays honest near 0 and 1."""
    centre = count + Z**2 / 2
    reach = Z * math.sqrt(count * (total - count) / total + Z**2 / 4)
    return max((centre - reach) / (total + Z**2), 0.0), min((centre + reach) / (total + Z**2), 1.0)


def rate_interval(count: int, hours: float) -> tuple[float, float]:
    """For the rate `count` / `hours` of independent events: Garwood's exact Poisson interval."""
    low = _gamma_quantile(count, TAIL) if count else 0.0
    high = _gamma_quantile(count + 1, 1 - TAIL)
    return low / hours, high / hours


def _gamma_quantile(shape: int, chance: float) -> float:
    """Read off the gamma distribution's cumulative function."""
    values = torch.linspace(0, 2 * shape + 10, 100_000, dtype=torch.float64)
    return float(np.interp(chance, torch.special.gammainc(torch.tensor(shape), values), values))
