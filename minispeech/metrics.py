"""The standard score of each task: ABX and bitrate, SI-SDR, mel-cepstral distortion, misses and false alarms."""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from .errors import InputError

__all__ = ["abx_error", "bitrate", "detection_errors", "mel_cepstral_distortion", "si_sdr", "si_sdr_improvement"]

Token = tuple[np.ndarray, str, tuple[str, str], str]  # frames (T, D), phone, (previous, next phone), speaker


def _cheapest_totals(cost: np.ndarray) -> np.ndarray:
    """Dynamic time warping of (rows, columns, ...) costs. Entry [i, j] is for the first i rows and j columns."""
    rows, columns = cost.shape[:2]
    total = np.full((rows + 1, columns + 1, *cost.shape[2:]), np.inf)
    total[0, 0] = 0
    for diagonal in range(rows + columns - 1):  # the cells of one anti-diagonal do not depend on each other
        i = np.arange(max(0, diagonal - columns + 1), min(rows, diagonal + 1))
        j = diagonal - i
        total[i + 1, j + 1] = cost[i, j] + np.minimum(total[i, j], np.minimum(total[i, j + 1], total[i + 1, j]))
    return total


def _warp(costs: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each cost matrix, the mean along its cheapest path; and the paths (steps, 2, matrices), -1 when done."""
    at = np.array([cost.shape for cost in costs]).T
    padded, each = np.zeros((*at.max(1), len(costs))), np.arange(len(costs))
    for index, cost in enumerate(costs):
        padded[: len(cost), : cost.shape[1], index] = cost
    total, moves, path = _cheapest_totals(padded), np.array([[1, 1, 0], [1, 0, 1]]), []
    sums = total[at[0], at[1], each]
    while at.any():
        path.append(at - 1)
        before = at[:, None] - moves[..., None]
        at = np.maximum(at - moves[:, total[before[0], before[1], each].argmin(0)], 0)
    return sums / (np.array(path)[:, 0] >= 0).sum(0), np.array(path)


def abx_error(tokens: Sequence[Token], across: bool = True, draws: int = 3, max_triples: int = 200_000) -> float | None:
    """Percent of triples in which X is nearer to B than to A, by angular distance under DTW. None if there are none.

    A and B share a speaker and context. X is A's triphone again, from another speaker if `across`. Each such
    cell gives `draws` seeded triples, and each phone contrast counts in proportion to its triples, up to 15.
    """
    cells: dict[tuple[str, str], dict[tuple[str, str], list[np.ndarray]]] = defaultdict(lambda: defaultdict(list))
    for frames, phone, context, speaker in tokens:
        norms = np.linalg.norm(frames.astype(float), axis=1, keepdims=True).clip(1e-9)
        cells[context][phone, speaker].append(frames / norms)
    designs = [
        (group, a, b, x)
        for group in cells.values()
        for a, b in itertools.permutations(group, 2)
        if a[1] == b[1]
        for x in group
        if x[0] == a[0] and (x != a if across else x == a and len(group[a]) > 1)
    ]
    rng, triples = np.random.default_rng(0), []
    for index in rng.permutation(len(designs))[: max_triples // draws].repeat(draws):
        group, a, b, x = designs[index]
        i, j, k = (int(rng.integers(n)) for n in (len(group[a]), len(group[b]), len(group[x]) - (x == a)))
        triples.append(((a[0], b[0]), group[a][i], group[b][j], group[x][k + (x == a and k >= i)]))
    triples.sort(key=lambda triple: max(len(frames) for frames in triple[1:]))  # little padding in each block
    errors = defaultdict(list)
    for start in range(0, len(triples), 1000):
        block = triples[start : start + 1000]
        to_a = _warp([np.arccos((a @ x.T).clip(-1, 1)) for _, a, _, x in block])[0]
        to_b = _warp([np.arccos((b @ x.T).clip(-1, 1)) for _, _, b, x in block])[0]
        for triple, margin in zip(block, (to_a - to_b).round(6), strict=True):
            errors[triple[0]].append((np.sign(margin) + 1) / 2)  # a tie is half an error
    weights = [min(len(values), 15) for values in errors.values()]  # a rare contrast's mean is mostly noise
    return float(100 * np.average([np.mean(values) for values in errors.values()], weights=weights)) if errors else None


def bitrate(units: np.ndarray, frames_per_second: float = 50) -> float:
    counts = np.unique(units, return_counts=True)[1]
    shares = counts / counts.sum()
    return float(frames_per_second * (shares * np.log2(1 / shares)).sum())


def si_sdr(estimate: np.ndarray, source: np.ndarray) -> float:
    """Scale-invariant signal-to-distortion ratio in dB (Le Roux et al. 2019)."""
    estimate, source = (np.asarray(wave).astype(float) for wave in (estimate, source))
    if estimate.ndim != 1 or estimate.shape != source.shape:
        raise InputError(f"give two mono waves of one length, not {estimate.shape} and {source.shape}")
    estimate, source = estimate - estimate.mean(), source - source.mean()
    wanted = source * (estimate * source).sum() / max(np.square(source).sum(), 1e-30)
    return 10 * math.log10((np.square(wanted).sum() + 1e-9) / (np.square(estimate - wanted).sum() + 1e-9))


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
    cosines = np.cos(np.pi * np.outer(np.arange(n_mels) + 0.5, np.arange(1, 14)) / n_mels) / n_mels
    distances = np.linalg.norm((mel @ cosines)[:, None] - reference @ cosines, axis=2)
    mean, path = _warp([distances])
    return float(10 / math.log(10) * math.sqrt(2) * mean[0]), path[::-1, :, 0]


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
