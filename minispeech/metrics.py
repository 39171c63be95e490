"""The standard score of each task: ABX and bitrate, SI-SDR, mel-cepstral distortion, misses and false alarms."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch

from .errors import InputError

__all__ = ["abx_error", "bitrate", "detection_errors", "mel_cepstral_distortion", "si_sdr", "si_sdr_improvement"]

Token = tuple[np.ndarray, str, tuple[str, str], str]  # frames (T, D), phone, (previous, next phone), speaker
Cell = tuple[str, str]  # a phone and a speaker, within one context

TRIPLES_PER_BLOCK = 1000
FULL_WEIGHT_TRIPLES = 15  # a contrast with fewer counts for less, since its mean is mostly noise
N_CEPSTRA = 13


class _Triple(NamedTuple):
    contrast: tuple[str, str]  # the phones of A and B
    a: np.ndarray  # (frames, D): unit vectors
    b: np.ndarray
    x: np.ndarray


def _cheapest_totals(cost: np.ndarray) -> np.ndarray:
    """Dynamic time warping of (rows, columns, ...) costs. Entry [i, j] is for the first i rows and j columns."""
    rows, columns = cost.shape[:2]
    total = np.full((rows + 1, columns + 1, *cost.shape[2:]), np.inf)
    total[0, 0] = 0
    for diagonal in range(rows + columns - 1):  # the cells of one anti-diagonal do not depend on each other
        i = np.arange(max(0, diagonal - columns + 1), min(rows, diagonal + 1))
        j = diagonal - i
        cheapest_before = np.minimum(total[i, j], np.minimum(total[i, j + 1], total[i + 1, j]))
        total[i + 1, j + 1] = cost[i, j] + cheapest_before
    return total


def _warp(costs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each cost matrix, the mean along its cheapest path; and the paths (steps, 2, matrices), -1 when done."""
    sizes = np.array([cost.shape for cost in costs]).T  # (2, matrices)
    if not sizes.all():
        raise InputError("a sequence of no frames cannot be aligned; leave it out")
    padded = np.zeros((*sizes.max(1), len(costs)))
    for index, cost in enumerate(costs):
        padded[: len(cost), : cost.shape[1], index] = cost
    total = _cheapest_totals(padded)
    each = np.arange(len(costs))
    sums = total[sizes[0], sizes[1], each]

    # Walk back from the far corner of every matrix at once.
    moves = np.array([[1, 1, 0], [1, 0, 1]])  # (2, 3): diagonally, up, left
    position = sizes
    steps = []
    while position.any():
        steps.append(position - 1)
        before = position[:, None] - moves[..., None]  # (2, 3, matrices)
        best = total[before[0], before[1], each].argmin(0)
        position = np.maximum(position - moves[:, best], 0)
    paths = np.array(steps)
    n_steps = (paths[:, 0] >= 0).sum(0)
    return sums / n_steps, paths


def _angles(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Between each unit vector of one sequence and each of another."""
    return np.arccos((first @ second.T).clip(-1, 1))


def _designs(cells: dict[Cell, list[np.ndarray]], across: bool) -> Iterator[tuple[Cell, Cell, Cell]]:
    """The cells of one context from which A, B and X can be drawn."""
    for a, b in itertools.permutations(cells, 2):
        (a_phone, a_speaker), (_, b_speaker) = a, b
        if a_speaker != b_speaker:
            continue
        if across:
            yield from (
                (a, b, (phone, speaker)) for phone, speaker in cells if phone == a_phone and speaker != a_speaker
            )
        elif len(cells[a]) > 1:
            yield a, b, a


def _draw_triples(tokens: Sequence[Token], across: bool, draws: int, max_triples: int) -> list[_Triple]:
    contexts: dict[tuple[str, str], dict[Cell, list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for frames, phone, context, speaker in tokens:
        norms = np.linalg.norm(frames.astype(float), axis=1, keepdims=True).clip(1e-9)
        contexts[context][phone, speaker].append(frames / norms)
    designs = [(cells, design) for cells in contexts.values() for design in _designs(cells, across)]

    rng = np.random.default_rng(0)
    triples = []
    for index in rng.permutation(len(designs))[: max_triples // draws].repeat(draws):
        cells, (a, b, x) = designs[index]
        a_index = rng.integers(len(cells[a]))
        b_index = rng.integers(len(cells[b]))
        others = cells[x] if across else cells[a][:a_index] + cells[a][a_index + 1 :]  # X is never A itself
        x_index = rng.integers(len(others))
        triples.append(_Triple((a[0], b[0]), cells[a][a_index], cells[b][b_index], others[x_index]))
    return triples


def abx_error(tokens: Sequence[Token], across: bool = True, draws: int = 3, max_triples: int = 200_000) -> float | None:
    """Percent of triples in which X is nearer to B than to A, by angular distance under DTW. None if there are none.

    A and B share a speaker and context. X is A's triphone again, from another speaker if `across`. Each such
    cell gives `draws` seeded triples, and each phone contrast counts in proportion to its triples, up to 15.
    """
    triples = _draw_triples(tokens, across, draws, max_triples)
    if not triples:
        return None
    triples.sort(key=lambda triple: max(len(triple.a), len(triple.b), len(triple.x)))  # little padding in each block

    errors = defaultdict(list)
    for start in range(0, len(triples), TRIPLES_PER_BLOCK):
        block = triples[start : start + TRIPLES_PER_BLOCK]
        to_a, _ = _warp([_angles(triple.a, triple.x) for triple in block])
        to_b, _ = _warp([_angles(triple.b, triple.x) for triple in block])
        for triple, margin in zip(block, (to_a - to_b).round(6), strict=True):
            errors[triple.contrast].append((np.sign(margin) + 1) / 2)  # a tie is half an error

    means = [np.mean(values) for values in errors.values()]
    weights = [min(len(values), FULL_WEIGHT_TRIPLES) for values in errors.values()]
    return float(100 * np.average(means, weights=weights))


def bitrate(units: np.ndarray, frames_per_second: float = 50) -> float:
    """Bits a second: the entropy of a unit, times the units in a second."""
    _, counts = np.unique(units, return_counts=True)
    shares = counts / counts.sum()
    return float(frames_per_second * (shares * np.log2(1 / shares)).sum())


def si_sdr(estimate: np.ndarray, source: np.ndarray) -> float:
    """Scale-invariant signal-to-distortion ratio in dB (Le Roux et al. 2019)."""
    estimate, source = (np.asarray(wave).astype(float) for wave in (estimate, source))
    if estimate.ndim != 1 or estimate.shape != source.shape:
        raise InputError(f"give two mono waves of one length, not {estimate.shape} and {source.shape}")
    estimate = estimate - estimate.mean()
    source = source - source.mean()
    target = source * (estimate * source).sum() / max(np.square(source).sum(), 1e-30)  # the estimate's projection
    target_energy = np.square(target).sum()
    error_energy = np.square(estimate - target).sum()
    return 10 * math.log10((target_energy + 1e-9) / (error_energy + 1e-9))


def si_sdr_improvement(estimates: np.ndarray, sources: np.ndarray, mixture: np.ndarray | None = None) -> float:
    """Mean gain in dB over the mixture, under the best pairing of the (speakers, samples) arrays."""
    mixture = np.asarray(sources).sum(0) if mixture is None else mixture
    table = np.array([[si_sdr(estimate, source) for estimate in estimates] for source in sources])
    orders = itertools.permutations(range(len(estimates)), len(sources))
    best = max(table[range(len(sources)), order].mean() for order in orders)
    return float(best - np.mean([si_sdr(mixture, source) for source in sources]))


def mel_cepstral_distortion(mel: np.ndarray, reference: np.ndarray) -> tuple[float, np.ndarray]:
    """dB between natural-log mels (frames, mels) under DTW, over cepstra 1 to 13; and the path (steps, 2)."""
    n_mels = mel.shape[1]
    angles = np.pi * np.outer(np.arange(n_mels) + 0.5, np.arange(1, N_CEPSTRA + 1)) / n_mels
    dct = np.cos(angles) / n_mels  # (mels, cepstra)
    distances = np.linalg.norm((mel @ dct)[:, None] - reference @ dct, axis=2)  # (frames, reference frames)
    means, paths = _warp([distances])
    to_decibels = 10 / math.log(10) * math.sqrt(2)
    return float(to_decibels * means[0]), paths[::-1, :, 0]


def detection_errors(
    detections: Sequence[tuple[str, float]], truths: Sequence[tuple[str, float, float]]
) -> tuple[int, int]:
    """(misses, false alarms) of (keyword, time) against (keyword, start, end). A repeat is a false alarm."""
    unused = defaultdict(list)
    for keyword, time in sorted(detections):
        unused[keyword].append(time)
    hits = 0
    for keyword, start, end in sorted(truths):
        index = bisect.bisect_left(unused[keyword], start)
        if index < len(unused[keyword]) and unused[keyword][index] <= end:
            hits += 1
            del unused[keyword][index]
    return len(truths) - hits, len(detections) - hits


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
    """By bisection of the gamma distribution's cumulative function."""
    low = 0.0
    high = 2.0 * shape + 10
    for _ in range(50):
        middle = (low + high) / 2
        a, x = torch.tensor([shape, middle], dtype=torch.float64)
        if torch.special.gammainc(a, x) < chance:
            low = middle
        else:
            high = middle
    return low
