"""The curriculum: how hard the scenes are at each point of a run."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Any

from ...errors import InputError

Range = tuple[float, float]


@dataclass(frozen=True)
class Stage:
    """The ranges from which a scene's conditions are drawn."""

    snr_db: Range  # speech over noise, each by its loudest 128 ms
    sir_db: Range  # over a second talker
    ser_db: Range  # over what echo cancellation leaves of the device's playback
    rt60_s: Range
    distance_m: Range
    speed: Range
    level_db: Range = (-48, -10)


STAGES = {
    "easy": Stage(
        snr_db=(0, 20), sir_db=(15, 30), ser_db=(15, 30), rt60_s=(0.15, 0.4), distance_m=(0.5, 2), speed=(0.9, 1.1)
    ),
    "normal": Stage(
        snr_db=(-6, 18), sir_db=(6, 25), ser_db=(6, 25), rt60_s=(0.15, 0.8), distance_m=(0.5, 5), speed=(0.82, 1.2)
    ),
    "hard": Stage(
        snr_db=(-8, 15), sir_db=(4, 20), ser_db=(4, 20), rt60_s=(0.2, 1.0), distance_m=(1, 6), speed=(0.8, 1.25)
    ),
}
# Far wider than anything real. Beyond them, samples overflow or a room's response fills the memory.
LIMITS: dict[str, Range] = dict(
    snr_db=(-200, 1000),
    sir_db=(-200, 1000),
    ser_db=(-200, 1000),
    rt60_s=(0.001, 30),
    distance_m=(0.001, 1000),
    speed=(0.1, 10),
    level_db=(-200, 60),
)


def stage_at(progress: float) -> str:
    """A tenth of the budget is easy, six tenths are normal, and the rest is hard."""
    if progress < 0.1:
        return "easy"
    return "normal" if progress < 0.7 else "hard"


def curriculum(changes: Iterable[tuple[str, Any]] = ()) -> dict[str, Stage]:
    """The stages by name, after changes such as ("hard.snr_db", (-10, 5))."""
    stages = dict(STAGES)
    for name, value in changes:
        stage, _, quantity = name.partition(".")
        if stage not in stages or quantity not in LIMITS:
            raise InputError(f"--stage {name}: give one of {', '.join(stages)}, a dot, and one of {', '.join(LIMITS)}")
        lowest, highest = LIMITS[quantity]
        is_pair = isinstance(value, tuple) and len(value) == 2 and all(type(x) in (int, float) for x in value)
        if not is_pair or not lowest <= value[0] <= value[1] <= highest:
            raise InputError(f"--stage {name}={value}: give LOW,HIGH in that order, from {lowest:g} to {highest:g}")
        stages[stage] = replace(stages[stage], **{quantity: value})
    return stages
