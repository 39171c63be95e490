"""What a keyword checkpoint holds."""

from dataclasses import dataclass
from pathlib import Path

from .. import checkpoint
from ..errors import InputError
from ..features import MelSettings
from ..models.dfsmn import DFSMN


@dataclass(frozen=True)
class Spotter:
    model: DFSMN
    settings: MelSettings
    keywords: list[str]
    n_states: int
    thresholds: dict[str, float]
    recordings: frozenset[int] | None  # the signatures of what training heard; version 0.1.0 kept none


def load(path: str | Path, device: str = "cpu") -> Spotter:
    state = checkpoint.load(path, "kws")
    if "symbols" in state["config"]:
        raise InputError(f"{path}: a base, which knows no keyword; give it to train_kws.py as --init")
    if "thresholds" not in state.get("extra", {}):
        raise InputError(f"{path}: has no thresholds under its key 'extra'; give the whole checkpoint")
    model = checkpoint.build_model(DFSMN, state, path).to(device)
    with checkpoint.opening(path):
        config = state["config"]
        extra = state["extra"]
        return Spotter(
            model,
            MelSettings(**config["features"]),
            keywords=list(config["keywords"]),
            n_states=int(config["n_states"]),
            thresholds={keyword: float(extra["thresholds"][keyword]) for keyword in config["keywords"]},
            recordings=frozenset(extra["recordings"]) if "recordings" in extra else None,
        )
