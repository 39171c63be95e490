"""Open any weights that a user may name: our checkpoints, the word "shipped", or files of the projects we replace."""

import fnmatch
import pickle
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import checkpoint
from .errors import InputError

WEIGHTS = Path(__file__).parent / "weights"
SHIPPED = {  # by task
    "cpc": "cpc.pt",
    "dcnet": "dcnet.pt",
    "kws": "kws-base.pt",
    "tts": "tts.pt",
    "vc": "vc.pt",
    "vocoder": "vocoder-16k.pt",
}
UNTRAINED = {"format": checkpoint.FORMAT, "step": 0}  # by us
RNN_BY_GATES = {4: "lstm", 3: "gru", 1: "rnn"}


def load(path: str | Path, task: str | None = None) -> dict[str, Any]:
    """Like `checkpoint.load`, and also for VQ-CPC's `model.ckpt-N.pt` and deep clustering's `dcnet.N.pkl`."""
    if str(path) == "shipped":
        return _shipped(task)
    state = checkpoint.read(path)
    with checkpoint.opening(path):
        if "encoder" in state:
            state = _from_vq_cpc(state)
        elif "embed.weight" in state:
            state = _from_deep_clustering(state, path)
    return checkpoint.current(state, path, task)


def _shipped(task: str | None) -> dict[str, Any]:
    if task not in SHIPPED:
        raise InputError(f"shipped: which model? Give --task, one of {', '.join(SHIPPED)}")
    state = checkpoint.load(WEIGHTS / SHIPPED[task], task)
    if task == "vc":  # its encoder is the shipped one, which is stored once. A user's converter holds a copy.
        state["model"] |= {name: x for name, x in _shipped("cpc")["model"].items() if name.startswith("encoder.")}
    return state


def _from_vq_cpc(state: dict[str, Any]) -> dict[str, Any]:
    weights = {}
    for name, tensor in state["encoder"].items():
        name = name.replace("encoder.", "layers.").replace("codebook.", "quantizer.")
        weights[f"encoder.{name}"] = tensor
    weights |= {f"criterion.{name}": tensor for name, tensor in state.get("cpc", {}).items()}
    channels, n_mels, _ = weights["encoder.conv.weight"].shape
    n_codes, z_dim = weights["encoder.quantizer.embedding"].shape
    _, c_dim = weights["encoder.rnn.weight_hh_l0"].shape
    model = {"n_mels": n_mels, "channels": channels, "n_codes": n_codes, "z_dim": z_dim, "c_dim": c_dim}
    flags = {"features": "upstream"}
    return {**UNTRAINED, "task": "cpc", "config": {"model": model, **flags}, "flags": flags, "model": weights}


def _from_deep_clustering(weights: dict[str, Any], path: str | Path) -> dict[str, Any]:
    gate_rows, hidden = weights["rnn.weight_hh_l0"].shape
    _, n_bins = weights["rnn.weight_ih_l0"].shape
    model = {
        "n_bins": n_bins,
        "hidden": hidden,
        "rnn": RNN_BY_GATES[gate_rows // hidden],
        "embedding_dim": len(weights["embed.bias"]) // n_bins,
        "layers": len(fnmatch.filter(weights, "rnn.weight_hh_l*[0-9]")),
        "bidirectional": "rnn.weight_hh_l0_reverse" in weights,
        "denoise": False,
        "find_solos": False,
    }
    n_fft = 2 * (n_bins - 1)
    features = {"rate": 8000, "n_fft": n_fft, "hop": n_fft // 4, "normalise": False}
    config = {"model": model, "features": features, "n_speakers": 2, "loss": "classic", "silence_db": 40.0, "passes": 1}
    weights |= _read_cmvn(path, n_bins)
    return {**UNTRAINED, "task": "dcnet", "config": config, "flags": {"rate": 8000}, "model": weights}


class _Inert:
    """Stands for a NumPy array or its type in a pickle, and only remembers what it was given."""

    def __init__(self, *arguments: Any) -> None:
        self.arguments = arguments

    def __setstate__(self, state: Any) -> None:
        self.state = state


class _InertUnpickler(pickle.Unpickler):
    """Builds plain containers. No function that the file names is called."""

    def find_class(self, module: str, name: str) -> Any:
        return _Inert


def _read_cmvn(path: str | Path, n_bins: int) -> dict[str, Tensor]:
    """Each bin's mean and deviation, from the pickle of two arrays beside deep clustering's weights at `path`."""
    statistics = {}
    try:
        with Path(path).with_name("cmvn.dict").open("rb") as file:
            arrays = _InertUnpickler(file, encoding="bytes").load()
        for name in ("mean", "std"):
            *_, dtype, _, data = arrays[name].state
            if isinstance(data, _Inert):  # protocol 2 spells bytes as a call that encodes text
                data = data.arguments[0].encode("latin1")
            values = np.frombuffer(data, dtype.arguments[0])  # which refuses a type that holds objects
            statistics[name] = torch.tensor(values, dtype=torch.float32).view(n_bins)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path}: needs a cmvn.dict of {n_bins} bins ({error}); put upstream's beside it") from None
    return statistics
