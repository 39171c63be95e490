"""Open any weights that a user may name: our checkpoints, the word "shipped", or files of the projects we replace."""

import pickle
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import checkpoint
from .errors import InputError

WEIGHTS = Path(__file__).parent / "weights"
SHIPPED = {"tts": "tts.pt", "vocoder": "vocoder-16k.pt", "kws": "kws-base.pt"}  # by task
RNN_BY_GATES = {4: "lstm", 3: "gru", 1: "rnn"}


def load(path: str | Path, task: str | None = None) -> dict[str, Any]:
    """Like `checkpoint.load`, and also for VQ-CPC's `model.ckpt-N.pt` and deep clustering's `dcnet.N.pkl`."""
    if str(path) == "shipped":
        if task not in SHIPPED:
            raise InputError(f"shipped: we ship weights for {', '.join(SHIPPED)}; give a file such as RUN/best.pt")
        path = WEIGHTS / SHIPPED[task]
    state = checkpoint.read(path)
    empty = {"format": checkpoint.FORMAT, "step": 0}
    if "encoder" in state:
        with checkpoint.opening(path):
            state = empty | _from_vq_cpc(state)
    elif "embed.weight" in state:
        with checkpoint.opening(path):
            state = empty | _from_deep_clustering(state)
        state["model"] |= _read_cmvn(Path(path).with_name("cmvn.dict"), state["config"]["model"]["n_bins"])
    return checkpoint.current(state, path, task)


def _from_vq_cpc(state: dict[str, Any]) -> dict[str, Any]:
    weights = {}
    for name, tensor in state["encoder"].items():
        name = re.sub(r"^encoder\.", "layers.", name).replace("codebook.", "quantizer.")
        weights[f"encoder.{name}"] = tensor
    weights |= {f"criterion.{name}": tensor for name, tensor in state.get("cpc", {}).items()}
    channels, n_mels, _ = weights["encoder.conv.weight"].shape
    n_codes, z_dim = weights["encoder.quantizer.embedding"].shape
    _, c_dim = weights["encoder.rnn.weight_hh_l0"].shape
    model = dict(n_mels=n_mels, channels=channels, n_codes=n_codes, z_dim=z_dim, c_dim=c_dim)
    features = {"features": "upstream"}
    return dict(task="cpc", config={"model": model, **features}, flags=features, model=weights)


def _from_deep_clustering(weights: dict[str, Any]) -> dict[str, Any]:
    gate_rows, hidden = weights["rnn.weight_hh_l0"].shape
    _, n_bins = weights["rnn.weight_ih_l0"].shape
    model = dict(
        n_bins=n_bins,
        hidden=hidden,
        rnn=RNN_BY_GATES[gate_rows // hidden],
        embedding_dim=len(weights["embed.bias"]) // n_bins,
        layers=sum(bool(re.fullmatch(r"rnn\.weight_hh_l\d+", name)) for name in weights),
        bidirectional="rnn.weight_hh_l0_reverse" in weights,
    )
    n_fft = 2 * (n_bins - 1)
    features = dict(rate=8000, n_fft=n_fft, hop=n_fft // 4, normalise=False)
    model |= {"denoise": False, "find_solos": False}
    config = dict(model=model, features=features, n_speakers=2, loss="classic", silence_db=40.0, passes=1)
    return dict(task="dcnet", config=config, flags={"rate": 8000}, model=weights)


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


def _read_cmvn(path: Path, n_bins: int) -> dict[str, Tensor]:
    """Each bin's mean and deviation, from deep clustering's pickle of two arrays."""
    statistics = {}
    try:
        with path.open("rb") as file:
            arrays = _InertUnpickler(file, encoding="bytes").load()
        for name in ("mean", "std"):
            *_, dtype, _, data = arrays[name].state
            if isinstance(data, _Inert):  # protocol 2 spells bytes as a call that encodes text
                data = data.arguments[0].encode("latin1")
            kind = {"f4": np.float32, "f8": np.float64}[dtype.arguments[0]]
            statistics[name] = torch.tensor(np.frombuffer(data, kind)).float().view(n_bins)
    except Exception as error:  # a damaged pickle can raise anything
        raise InputError(f"{path}: cannot read {n_bins} means and deviations ({error}); put upstream's there") from None
    return statistics
