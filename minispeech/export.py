"""The keyword model as a streaming ONNX graph. docs/kws.md describes its inputs and outputs."""

import json
import logging
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

from .data.kws.scenes import SPLICE, STRIDE
from .errors import optional
from .models.dfsmn import DFSMN, MAX_GAP_ROWS
from .spot import HOLD_ROWS, load

__all__ = ["export"]


class _Streaming(nn.Module):
    def __init__(self, model: DFSMN) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, real: Tensor, cache: list[Tensor]) -> tuple[Tensor, ...]:
        logits, cache = self.model.stream(features, real, cache)
        return logits.log_softmax(1), *cache


def export(path: str | Path, out: str | Path, channels: int = 1) -> float:
    """Write the graph, with its settings as metadata. Gives the largest difference of onnxruntime from torch."""
    onnx, _, runtime = (optional(module, "onnx") for module in ("onnx", "onnxscript", "onnxruntime"))
    model, config, thresholds = load(path)
    noise = torch.randn(60, channels, len(model.mean), generator=torch.Generator().manual_seed(0))
    features = model.mean + model.std * noise
    cache = model.empty_cache(channels)
    rows = torch.export.Dim.DYNAMIC
    names = [f"cache_{index}" for index in range(len(cache))]
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            _Streaming(model).eval(),
            (features, torch.ones(len(features)), cache),
            input_names=["features", "real", *names],
            output_names=["log_posteriors", *(f"next_{name}" for name in names)],
            dynamic_shapes=({0: rows}, {0: rows}, [{}] * len(cache)),
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    graph = program.model_proto
    settings = {name: config[name] for name in ("features", "keywords", "n_states")}
    settings |= dict(splice=SPLICE, stride=STRIDE, delay_rows=model.delay, thresholds=thresholds)
    settings |= dict(max_gap_rows=MAX_GAP_ROWS, hold_rows=HOLD_ROWS)
    onnx.helper.set_model_props(graph, {"minispeech": json.dumps(settings)})
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer

    session = runtime.InferenceSession(graph.SerializeToString())
    arrays = [part.numpy() for part in cache]
    pieces = []
    for chunk in features.tensor_split([1, 3, 20]):
        inputs = dict(zip(names, arrays, strict=True), features=chunk.numpy(), real=np.ones(len(chunk), np.float32))
        piece, *arrays = session.run(None, inputs)
        pieces.append(piece)
    expected = model(features[None])[0].log_softmax(1).detach().numpy()[: len(features) - model.delay]
    difference = float(np.abs(np.concatenate(pieces)[model.delay :] - expected).max())
    if not difference < 1e-3:
        raise RuntimeError(f"onnxruntime differs from torch by {difference:.2g}")
    Path(out).parent.mkdir(parents=True, exist_ok=True)
    Path(out).write_bytes(graph.SerializeToString())
    return difference
