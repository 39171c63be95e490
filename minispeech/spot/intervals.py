"""How far the truth may lie from a count: 95% confidence intervals."""

import math

import torch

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
