"""Read the files of the projects that we replace, running none of their pickled code."""

import codecs
import pickle
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from . import checkpoint
from .errors import InputError

RENAMES: dict[str, list[tuple[str, Any]]] = {  # upstream's keys to ours, by patterns applied in order
    "cpc": [(r"^encoder\.", "layers."), (r"^codebook\.", "quantizer.")],
    "dcnet": [],
    "dfsmn": [
        (r"^featmap\.", "input."),
        (r"^mem_(\d+)\.", r"units.\1."),
        (r"\.linear\.", "."),
        (r"fsmn\.conv_left\.weight", "taps"),
    ],
    "diffnet": [
        ("^input_projection", "input"),
        ("^mlp", "step"),
        ("^residual_layers", "layers"),
        ("dilated_conv", "conv"),
        ("diffusion_projection", "step"),
        ("conditioner_projection", "condition"),
        ("output_projection", "out"),
        ("skip_projection", "skip"),
    ],
    "tacotron": [
        ("^spk_embed", "speakers"),
        (r"^encoder\.embed", "symbols"),
        (r"^encoder\.", ""),
        (r"^blstm\.(.*)_reverse", r"back.\1"),
        ("^blstm", "onward"),
        (r"^postnet\.postnet", "postnet"),
        (r"^(convs|postnet)\.(\d+)", lambda m: f"{m[1]}.{int(m[2]) // 4}.{'norm' if int(m[2]) % 4 else 'conv'}"),
        (r"^decoder\.prenet\.prenet\.(\d)", lambda m: f"prenet.layers.{int(m[1]) // 2}"),
        (r"attention\.mlp_enc", "key"),
        (r"attention\.mlp_dec", "query"),
        (r"attention\.mlp_att", "location"),
        (r"attention\.loc_conv", "location_conv"),
        (r"attention\.w\.", "energy."),
        (r"lstm\.0\.cell", "first"),
        (r"lstm\.1\.cell", "second"),
        (r"^decoder\.feat_out", "to_frames"),
        (r"^decoder\.prob_out", "to_stop"),
    ],
}


def translate(model: str, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """An upstream state dict under our names."""
    ours = {}
    for key, tensor in weights.items():
        name = key
        for pattern, replacement in RENAMES[model]:
            name = re.sub(pattern, replacement, name)
        if "conv_left" in key:  # we keep a unit's past and future taps in one tensor
            tensor = torch.cat([tensor, weights.get(key.replace("left", "right"), tensor[:, :, :0])], 2)[..., 0]
        if "conv_right" not in key:
            ours[name] = tensor
    return ours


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


def _cpc(state: dict[str, Any]) -> dict[str, Any]:
    weights = translate("cpc", state["encoder"])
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
