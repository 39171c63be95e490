"""From a torch module to an ONNX file. `kws` exports a keyword model with it, and `piper` a voice."""

import logging
import math
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..errors import optional

OPSET = 18  # with IR_VERSION, what onnxruntime 1.17 loads
IR_VERSION = 9
RADIX = 32  # of the Fourier transforms, where it divides their size


def trace(
    module: nn.Module, inputs: Mapping[str, Tensor], outputs: Sequence[str], metadata: Mapping[str, str], **options: Any
) -> bytes:
    """The ONNX file of a module, from named examples of its arguments. `options` are for `torch.onnx.export`."""
    onnx = optional("onnx", "onnx")
    optimizer = optional("onnxscript.optimizer", "onnx")
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program: Any = torch.onnx.export(
            module.eval(),
            tuple(inputs.values()),
            input_names=list(inputs),
            output_names=outputs,
            opset_version=OPSET,
            dynamo=True,
            optimize=False,  # its rewrites can leave an invalid graph, and onnxruntime makes its own
            verbose=False,
            **options,
        )
    optimizer.fold_constants(program.model, onnx_shape_inference=True)
    optimizer.remove_unused_nodes(program.model)
    model = program.model_proto
    model.ir_version = IR_VERSION
    onnx.helper.set_model_props(model, metadata)
    for node in model.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer
    return model.SerializeToString()


# ONNX has no complex numbers, and onnxruntime's Fourier transform is slow. These take torch's place during a trace.


@dataclass
class Complex:
    real: Tensor
    imag: Tensor

    def __mul__(self, other: "Complex | Tensor") -> "Complex":
        if isinstance(other, Tensor):
            return Complex(self.real * other, self.imag * other)
        real = self.real * other.real - self.imag * other.imag
        imag = self.real * other.imag + self.imag * other.real
        return Complex(real, imag)

    def conj(self) -> "Complex":
        return Complex(self.real, -self.imag)

    def sum(self, dim: int) -> "Complex":
        return Complex(self.real.sum(dim), self.imag.sum(dim))


def fourier_stages(size: int) -> tuple[int, int, Tensor, Tensor]:
    """Cooley and Tukey's two stages as real matrices, for size = R·M, sample r·M + m and bin q·R + p: R, M and those.

    The first (2R, R) takes each r to the real and the imaginary part of each p. The second (R, 2M, 2Q) takes, for each
    p, those parts of each m to those of each q.
    """
    radix = math.gcd(size // 2, RADIX)
    columns = size // radix
    turns = np.fft.fft(np.eye(radix))  # (p, r)
    first = np.hstack([turns.real, turns.imag]).reshape(-1, radix)
    turns = np.fft.fft(np.eye(columns, size))[:, : size // 2 + radix]  # (m, bins)
    turns = turns.reshape(columns, -1, radix).transpose(2, 0, 1)  # (p, m, q)
    second = np.block([[turns.real, turns.imag], [-turns.imag, turns.real]])
    return radix, columns, torch.tensor(first, dtype=torch.float32), torch.tensor(second, dtype=torch.float32)


def rfft(x: Tensor, size: int = 0) -> Complex:
    *batch, length = x.shape
    size = size or length
    radix, columns, first, second = fourier_stages(size)
    padded = F.pad(x, (0, size - length))
    y = first @ padded.reshape(-1, radix, columns)  # (frames, 2R, M)
    y = y.view(-1, radix, 2 * columns).transpose(0, 1) @ second  # (R, frames, 2Q)
    y = y.permute(1, 2, 0).reshape(*batch, 2, -1)
    return Complex(*y[..., : size // 2 + 1].unbind(-2))


def irfft(spectrum: Complex) -> Tensor:
    """The transpose of `rfft`. Each bin but the first and the last also stands for its mirror image."""
    *batch, n_bins = spectrum.real.shape
    size = 2 * n_bins - 2
    radix, columns, first, second = fourier_stages(size)
    weights = F.pad(torch.full([n_bins - 2], 2), (1, 1), value=1) / size
    y = torch.stack([spectrum.real, spectrum.imag], -2) * weights
    y = F.pad(y, (0, radix - 1)).reshape(-1, columns + 2, radix)  # (frames, 2Q, R)
    y = y.permute(2, 0, 1) @ second.mT  # (R, frames, 2M)
    y = first.T @ y.transpose(0, 1).reshape(-1, 2 * radix, columns)  # (frames, R, M)
    return y.reshape(*batch, size)
