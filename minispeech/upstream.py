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

RNN_BY_GATES = {4: "lstm", 3: "gru", 1: "rnn"}


class _ArraysOnly(pickle.Unpickler):
    """Builds plain containers, with an `Inert` record in place of each array; no function that it names is called."""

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


def _floats(array: _ArraysOnly.Inert) -> Tensor:
    """The numbers of a pickled NumPy array of floats, flattened."""
    _version, _shape, dtype, _is_fortran, data = array.state
    byte_order = dtype.state[1]
    kind = dtype.arguments[0]
    if kind not in ("f4", "f8"):
        raise ValueError(f"they are {kind}, not floats")
    return torch.from_numpy(np.frombuffer(data, byte_order + kind).astype(np.float32))


def _statistics(path: Path, n_bins: int) -> dict[str, Tensor]:
    """Each bin's mean and deviation, from deep clustering's `cmvn.dict`."""
    try:
        with path.open("rb") as file:
            arrays = _ArraysOnly(file, encoding="bytes").load()
        return {name: _floats(arrays[name]).reshape(n_bins) for name in ("mean", "std")}
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(
            f"{path}: cannot read {n_bins} means and deviations ({error}); put upstream's cmvn.dict there"
        ) from None


def cpc_name(name: str) -> str:
    """Our name for a tensor of upstream's VQ-CPC encoder."""
    name = re.sub(r"^encoder\.", "layers.", name)
    return re.sub(r"^codebook\.", "quantizer.", name)


def _cpc(state: dict[str, Any]) -> dict[str, Any]:
    weights = {cpc_name(name): tensor for name, tensor in state["encoder"].items()}
    channels, n_mels, _ = weights["conv.weight"].shape
    n_codes, z_dim = weights["quantizer.embedding"].shape
    c_dim = weights["rnn.weight_hh_l0"].shape[1]
    sizes = dict(n_mels=n_mels, channels=channels, n_codes=n_codes, z_dim=z_dim, c_dim=c_dim)
    model = {f"encoder.{name}": tensor for name, tensor in weights.items()}
    model |= {f"criterion.{name}": tensor for name, tensor in state.get("cpc", {}).items()}
    return dict(config=dict(model=sizes, features="upstream"), model=model)


def _dcnet(weights: dict[str, Any], path: Path) -> dict[str, Any]:
    gate_rows, hidden = weights["rnn.weight_hh_l0"].shape
    n_bins = weights["rnn.weight_ih_l0"].shape[1]
    forward_layers = [name for name in weights if re.fullmatch(r"rnn\.weight_hh_l\d+", name)]
    sizes = dict(
        n_bins=n_bins,
        hidden=hidden,
        rnn=RNN_BY_GATES[gate_rows // hidden],
        embedding_dim=len(weights["embed.bias"]) // n_bins,
        layers=len(forward_layers),
        bidirectional="rnn.weight_hh_l0_reverse" in weights,
    )
    n_fft = 2 * (n_bins - 1)
    features = dict(rate=8000, n_fft=n_fft, hop=n_fft // 4, normalise=False)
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
