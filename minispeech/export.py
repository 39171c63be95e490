"""The keyword model as a streaming ONNX graph. docs/kws.md describes its inputs and outputs."""

import json
import logging
import warnings
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .data.kws.frontend import SPLICE, STRIDE, row_span, rows, without_dead_channels
from .errors import InputError, optional
from .features import mel_filters, stft
from .models.dfsmn import DFSMN, MAX_GAP_ROWS, keyword_scores
from .spot.peaks import HOLD_ROWS, IMPOSSIBLE, history_rows
from .spot.spotter import Spotter, load

__all__ = ["export"]

TOLERANCE = 1e-3  # between onnxruntime and torch
CHECK_ROWS = 60


class _FromFeatures(nn.Module):
    """Any number of rows in, and as many log posteriors out."""

    def __init__(self, model: DFSMN) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, real: Tensor, cache: list[Tensor]) -> tuple[Tensor, ...]:
        logits, cache = self.model.stream(features, real, cache)
        return logits.log_softmax(1), *cache


class _FromSamples(nn.Module):
    """One row's worth of samples in, and scores and any event out: `spot.Detector` with all its state as tensors."""

    dft: Tensor
    filters: Tensor

    def __init__(self, spotter: Spotter) -> None:
        super().__init__()
        self.model = spotter.model
        self.settings = spotter.settings
        self.n_states = spotter.n_states
        self.hop, self.span = row_span(spotter.settings)
        # The windowed transform is linear, so its matrix is its result for each unit impulse.
        n_fft = self.settings.n_fft
        spectra = stft(torch.eye(n_fft), n_fft, n_fft, self.settings.window, center=False)[:, 0]  # (n_fft, bins)
        self.register_buffer("dft", torch.cat([spectra.real, spectra.imag], 1))
        self.register_buffer("filters", mel_filters(self.settings).clone())

    def empty_cache(self, channels: int) -> list[Tensor]:
        n_rows = history_rows(self.n_states)
        last_block = torch.zeros(self.hop, channels)
        last_length = torch.zeros(1)
        recent = torch.zeros(n_rows, self.model.decision.out_features)  # log posteriors
        recent_real = torch.zeros(n_rows, 1)
        fired_row = torch.zeros(1)  # where the last event ended, among those rows
        return [last_block, last_length, recent, recent_real, fired_row, *self.model.empty_cache(channels)]

    def forward(self, samples: Tensor, length: Tensor, thresholds: Tensor, cache: list[Tensor]) -> tuple[Tensor, ...]:
        last_block, last_length, recent, recent_real, fired_row, *model_cache = cache

        # The row that began with the last block is real if audio fills all of it.
        features = self._row(torch.cat([last_block, samples])[: self.span])
        real = (last_length + length >= self.span).float()  # (1,)
        delayed_real = torch.cat([model_cache[0].flatten(), real])[:1, None]  # of the row that the logits are for
        logits, model_cache = self.model.stream(features, real, model_cache)

        # Score the latest rows.
        recent = torch.cat([recent, logits.log_softmax(1)])
        recent_real = torch.cat([recent_real, delayed_real])
        scores, starts = keyword_scores(torch.where(recent_real > 0, recent, IMPOSSIBLE), self.n_states)  # (rows, K)

        # The row with HOLD_ROWS after it fires if it is a peak, high enough, and starts after the last event.
        row = len(recent) - 1 - HOLD_ROWS
        is_peak = scores[row - HOLD_ROWS :].amax(1).argmax(0, keepdim=True) == HOLD_ROWS
        score, winner = scores[row].max(0, keepdim=True)
        first = starts[row].gather(0, winner).float()
        fires = is_peak & (score >= thresholds.gather(0, winner)) & (first > fired_row)
        keyword = torch.where(fires, winner, -1)
        fired_row = torch.where(fires, float(row), fired_row)
        fired_row = (fired_row - 1).clamp(min=0)  # the rows move up by one

        next_cache = [samples.clone(), length.clone(), recent[1:], recent_real[1:], fired_row, *model_cache]
        return scores[row], keyword, self._seconds_ago(row - first), *next_cache

    def _row(self, wave: Tensor) -> Tensor:
        """(span, channels) -> (1, channels, features), as `frontend.rows` gives."""
        settings = self.settings
        starts = range(0, SPLICE * settings.hop, settings.hop)
        frames = torch.stack([wave.T[:, start : start + settings.n_fft] for start in starts], 1)  # (C, SPLICE, n_fft)
        real, imaginary = (frames @ self.dft).chunk(2, 2)
        magnitude = (real.square() + imaginary.square()).sqrt()
        mels = (magnitude @ self.filters).clamp(min=settings.floor).log()
        return without_dead_channels(mels.flatten(1)[None], settings)

    def _seconds_ago(self, word_rows: Tensor) -> Tensor:
        """(2,): how long before the end of this block the word started and ended, as `peaks.peak_times` reckons."""
        half_state = (word_rows / (self.n_states - 1) / 2).clamp(max=HOLD_ROWS)
        last_state_ago = 2 + self.model.delay + HOLD_ROWS  # the newest row began two blocks ago
        rows_ago = torch.cat([last_state_ago + word_rows + half_state, last_state_ago - half_state])
        return (rows_ago * self.hop - self.span / 2) / self.settings.rate


def export(path: str | Path, out: str | Path, channels: int = 1, *, audio: bool = False) -> float:
    """Write a keyword checkpoint as a graph, with its settings as metadata.

    The graph takes features and gives log posteriors; with `audio`, it takes samples and gives scores and events.
    It is first run in onnxruntime, and the result is the largest difference from torch.
    """
    onnx = optional("onnx", "onnx")
    optional("onnxscript", "onnx")
    runtime = optional("onnxruntime", "onnx")
    out = Path(out)
    if out.is_file() and (out.suffix == ".pt" or out.samefile(path)):
        raise InputError(f"{out}: is a checkpoint, and would be overwritten; choose another name")
    spotter = load(path)

    graph = _audio_graph(spotter, channels) if audio else _feature_graph(spotter.model, channels)
    onnx.helper.set_model_props(graph, {"minispeech": json.dumps(_metadata(spotter, audio))})
    for node in graph.graph.node:
        del node.metadata_props[:]  # stack traces, with the paths of this computer
    data = graph.SerializeToString()

    session = runtime.InferenceSession(data)
    check = _check_audio_graph if audio else _check_feature_graph
    with torch.no_grad():
        difference = check(session, spotter, channels)
    if not difference < TOLERANCE:
        raise RuntimeError(f"onnxruntime differs from torch by {difference:.2g}")
    out.parent.mkdir(parents=True, exist_ok=True)
    out.write_bytes(data)
    return difference


def _metadata(spotter: Spotter, audio: bool) -> dict[str, Any]:
    metadata = dict(
        features=asdict(spotter.settings),
        keywords=spotter.keywords,
        n_states=spotter.n_states,
        splice=SPLICE,
        stride=STRIDE,
        delay_rows=spotter.model.delay,
        thresholds=spotter.thresholds,
        max_gap_rows=MAX_GAP_ROWS,
        hold_rows=HOLD_ROWS,
    )
    if audio:
        metadata["delay_blocks"] = _delay_blocks(spotter)
    return metadata


def _delay_blocks(spotter: Spotter) -> int:
    """From the block in which a row begins to the one that gives its scores."""
    return 1 + spotter.model.delay + HOLD_ROWS


# Tracing


def _feature_graph(model: DFSMN, channels: int) -> Any:
    cache = model.empty_cache(channels)
    inputs = dict(features=torch.zeros(CHECK_ROWS, channels, len(model.mean)), real=torch.ones(CHECK_ROWS))
    any_rows = {0: torch.export.Dim.DYNAMIC}
    shapes: tuple[Any, ...] = (any_rows, any_rows, [{}] * len(cache))
    return _trace(_FromFeatures(model), inputs, cache, ["log_posteriors"], dynamic_shapes=shapes)


def _audio_graph(spotter: Spotter, channels: int) -> Any:
    module = _FromSamples(spotter)
    inputs = dict(
        samples=torch.zeros(module.hop, channels), length=torch.zeros(1), thresholds=torch.ones(len(spotter.keywords))
    )
    return _trace(module, inputs, module.empty_cache(channels), ["scores", "keyword", "seconds_ago"])


def _trace(
    module: nn.Module, inputs: dict[str, Tensor], cache: list[Tensor], outputs: list[str], dynamic_shapes: Any = None
) -> Any:
    cache_names = [f"cache_{index}" for index in range(len(cache))]
    logging.getLogger("torch.onnx._internal.exporter._registration").setLevel(logging.ERROR)  # it misses torchvision
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        program = torch.onnx.export(
            module.eval(),
            (*inputs.values(), cache),
            input_names=[*inputs, *cache_names],
            output_names=[*outputs, *(f"next_{name}" for name in cache_names)],
            dynamic_shapes=dynamic_shapes,
            dynamo=True,
            verbose=False,
        )
    assert program is not None
    return program.model_proto


# Checking against the offline pass


def _stream(session: Any, calls: Sequence[dict[str, Tensor]]) -> list[np.ndarray]:
    """The graph's first output for each call's inputs, with the caches passed along."""
    cache = {i.name: np.zeros(i.shape, np.float32) for i in session.get_inputs() if i.name.startswith("cache_")}
    results = []
    for inputs in calls:
        outputs = session.run(None, cache | {name: value.numpy() for name, value in inputs.items()})
        cache = dict(zip(cache, outputs[-len(cache) :], strict=True))
        results.append(outputs[0])
    return results


def _check_feature_graph(session: Any, spotter: Spotter, channels: int) -> float:
    model = spotter.model
    noise = torch.randn(CHECK_ROWS + model.delay, channels, len(model.mean), generator=torch.Generator().manual_seed(0))
    features = model.mean + model.std * noise
    calls = [dict(features=chunk, real=torch.ones(len(chunk))) for chunk in features.tensor_split([1, 3, 20])]
    streamed = np.concatenate(_stream(session, calls))[model.delay :]
    expected = model(features[None])[0, :CHECK_ROWS].log_softmax(1)
    return float(np.abs(streamed - expected.numpy()).max())


def _check_audio_graph(session: Any, spotter: Spotter, channels: int) -> float:
    hop, _ = row_span(spotter.settings)
    delay = _delay_blocks(spotter)
    wave = 0.1 * torch.randn(CHECK_ROWS * hop, channels, generator=torch.Generator().manual_seed(0))
    thresholds = torch.ones(len(spotter.keywords))
    calls = []
    for index, block in enumerate(F.pad(wave, (0, 0, 0, delay * hop)).split(hop)):
        length = hop if index < CHECK_ROWS else 0
        calls.append(dict(samples=block, length=torch.tensor([float(length)]), thresholds=thresholds))
    logits = spotter.model(rows(wave.T, spotter.settings)[None])[0]
    expected, _ = keyword_scores(logits.log_softmax(1), spotter.n_states)
    streamed = np.stack(_stream(session, calls))[delay : delay + len(expected)]
    return float(np.abs(streamed - expected.numpy()).max())
