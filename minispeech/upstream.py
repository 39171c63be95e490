"""Read the files of the projects that we replace, running none of their pickled code."""

import codecs
import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import checkpoint
from .errors import InputError


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers and number arrays from a pickle's data; no function that it names is called."""

    class Inert:
        def __init__(self, *arguments: Any) -> None:
            self.arguments = arguments

        def __setstate__(self, state: Any) -> None:
            self.state = state

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("_codecs", "encode"):  # how protocol 2 spells bytes
            return lambda text, _: codecs.encode(text, "latin1")
        if module.partition(".")[0] == "numpy" and name in ("_reconstruct", "ndarray", "dtype"):
            return self.Inert
        raise pickle.UnpicklingError(f"it refers to {module}.{name}")


def _statistics(path: Path, n_bins: int) -> dict[str, Tensor]:
    try:
        with path.open("rb") as file:
            found, statistics = _ArraysOnly(file, encoding="bytes").load(), {}
        for name in ("mean", "std"):
            *_, dtype, _, data = found[name].state
            kind = dtype.state[1] + {"f4": "f4", "f8": "f8"}[dtype.arguments[0]]
            statistics[name] = torch.from_numpy(np.frombuffer(data, kind).astype(np.float32).reshape(n_bins))
        return statistics
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path}: cannot read {n_bins} means and deviations ({error}); put upstream's cmvn.dict there"
        ) from None


def cpc_name(name: str) -> str:
    """Our name for a tensor of upstream's VQ-CPC encoder."""
    return re.sub(r"^codebook\.", "quantizer.", re.sub(r"^encoder\.", "layers.", name))


def _cpc(state: dict[str, Any]) -> dict[str, Any]:
    weights = {cpc_name(name): tensor for name, tensor in state["encoder"].items()}
    channels, n_mels, _ = weights["conv.weight"].shape
    n_codes, z_dim = weights["quantizer.embedding"].shape
    sizes = dict(
        n_mels=n_mels, channels=channels, n_codes=n_codes, z_dim=z_dim, c_dim=weights["rnn.weight_hh_l0"].shape[1]
    )
    model = {f"encoder.{name}": tensor for name, tensor in weights.items()}
    model |= {f"criterion.{name}": tensor for name, tensor in state.get("cpc", {}).items()}
    return dict(config=dict(model=sizes, features="upstream"), model=model)


def _dcnet(weights: dict[str, Any], path: Path) -> dict[str, Any]:
    (gates, hidden), n_bins = weights["rnn.weight_hh_l0"].shape, weights["rnn.weight_ih_l0"].shape[1]
    sizes = dict(
        n_bins=n_bins,
        hidden=hidden,
        rnn={4: "lstm", 3: "gru", 1: "rnn"}[gates // hidden],
        embedding_dim=len(weights["embed.bias"]) // n_bins,
    )
    sizes |= dict(
        layers=sum(bool(re.fullmatch(r"rnn\.weight_hh_l\d+", key)) for key in weights),
        bidirectional="rnn.weight_hh_l0_reverse" in weights,
    )
    features = dict(rate=8000, n_fft=2 * (n_bins - 1), hop=(n_bins - 1) // 2, normalise=False)
    return dict(
        config=dict(model=sizes, features=features, n_speakers=2, loss="classic"),
        model=weights | _statistics(path.with_name("cmvn.dict"), n_bins),
    )


def load(path: str | Path, task: str | None = None) -> dict[str, Any]:
    """Like `checkpoint.load`, and also for VQ-CPC's `model.ckpt-N.pt` and deep clustering's `dcnet.N.pkl`."""
    state = checkpoint.read(path)
    try:
        if "format" not in state and "encoder" in state:
            state = dict(format=checkpoint.FORMAT, task="cpc", step=0, **_cpc(state))
        elif "rnn.weight_hh_l0" in state and "embed.weight" in state:
            state = dict(format=checkpoint.FORMAT, task="dcnet", step=0, **_dcnet(state, Path(path)))
    except (KeyError, AttributeError) as error:
        raise InputError(f"{path}: looks like upstream's, but lacks {error}; give a whole checkpoint") from None
    return checkpoint.check(state, path, task)
