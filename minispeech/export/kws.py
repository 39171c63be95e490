"""The keyword model as a streaming ONNX graph.

The inputs `cache_N` are zeros at first, and then the last call's `next_cache_N`. The metadata `minispeech` is JSON,
with the keywords, thresholds, delays and mel settings.

From audio:
  in   samples         (640, channels), from -1 to 1, at 16 kHz
       length          (1,), a float: how many are audio. At the end, pad the last block, and send `delay_blocks` more
                       of length 0.
       thresholds      (keywords,)
  out  scores          (keywords,), `delay_blocks` late
       keyword         (1,): the index of the keyword that fires, or -1
       seconds_ago     (2,): its start and end, before this block's end

The network alone:
  in   features        (frames, channels, 120). Frame t is the uncentred log mels 2t to 2t + 2.
       real            (frames,) ones. At the end, send `delay_rows` more frames with zeros.
  out  log_posteriors  (frames, classes), `delay_rows` late. Class 0 is filler, and state s of keyword k is
                       1 + k · n_states + s.
"""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from torch import Tensor, nn

from ..checkpoint import replacing
from ..data.kws.frontend import SPLICE, STRIDE, frame_span, input_frames, without_dead_channels
from ..errors import optional
from ..models.dfsmn import DFSMN, MAX_GAP
from ..spot import Detector
from ..spot.peaks import HOLD_FRAMES, IMPOSSIBLE, decode, history_frames
from . import rfft, trace

TOLERANCE = 1e-3  # between onnxruntime and torch
TRACED_FRAMES = 10


class _FromFeatures(nn.Module):
    """Any number of frames in, and as many log posteriors out."""

    def __init__(self, model: DFSMN) -> None:
        super().__init__()
        self.model = model

    def forward(self, features: Tensor, real: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        logits, next_cache = self.model.stream(features, real, list(cache))
        return logits.log_softmax(1), *next_cache


class _FromSamples(nn.Module):
    """One frame's worth of samples in, and scores and any event out: a `Detector` with all its state as tensors."""

    def __init__(self, detector: Detector) -> None:
        super().__init__()
        self.model = detector.model
        self.settings = detector.settings
        self.n_states = detector.n_states
        self.hop, self.span = frame_span(self.settings)
        self.delay_blocks = 1 + self.model.delay + HOLD_FRAMES  # from the block in which a frame begins to its scores

    def empty_cache(self, channels: int) -> list[Tensor]:
        n_frames = history_frames(self.n_states)
        last_block = torch.zeros(self.hop, channels)
        last_length = torch.zeros(1)
        recent = torch.zeros(n_frames, self.model.decision.out_features)  # posteriors, or 0 outside the stream
        freshness = torch.zeros(1)  # n_frames at an event, and one less with each block after it
        return [last_block, last_length, recent, freshness, *self.model.empty_cache(channels)]

    def forward(self, samples: Tensor, length: Tensor, thresholds: Tensor, *cache: Tensor) -> tuple[Tensor, ...]:
        last_block, last_length, recent, freshness, *model_cache = cache
        n_frames = len(recent)

        # The frame that began with the last block is real if audio fills all of it.
        with patch.object(torch.fft, "rfft", rfft):
            features = input_frames(torch.cat([last_block, samples]).T, self.settings)  # (1, channels, F)
        features = without_dead_channels(features, self.settings)
        real = (last_length + length >= self.span).float()  # (1,)
        delayed_real = torch.cat([model_cache[0].flatten(), real])[:1]  # of the frame that the logits are for
        logits, model_cache = self.model.stream(features, real, model_cache)

        recent = torch.cat([recent, logits.softmax(1) * delayed_real])
        log_posteriors = recent.log().clamp(min=IMPOSSIBLE)
        scores, is_peak, word_frames, margin = decode(log_posteriors, self.n_states)  # (1, K), and then each (1,)

        # As in `fire`, a peak must be high enough and start after the last event.
        score, winner = scores.max(1)
        freshness = (freshness - 1).clamp(min=0)
        fires = is_peak & (score >= thresholds[winner]) & (word_frames < n_frames - freshness)
        keyword = torch.where(fires, winner, -1)
        freshness = torch.where(fires, n_frames, freshness)

        frames_ago = 1 + self.delay_blocks + torch.cat([word_frames + margin, -margin])  # from this block's end
        seconds_ago = (frames_ago * self.hop - self.span / 2) / self.settings.rate
        next_cache = [samples.clone(), length.clone(), recent[1:], freshness, *model_cache]
        return scores[0], keyword, seconds_ago, *next_cache


@torch.no_grad()
def export(path: str | Path, out: str | Path, channels: int = 1, *, audio: bool = False) -> None:
    """Write a keyword checkpoint as a graph, with its settings as metadata.

    The graph takes features and gives log posteriors; with `audio`, it takes samples and gives scores and events.
    It is first checked in onnxruntime against torch.
    """
    runtime = optional("onnxruntime", "onnx")
    detector = Detector(path)
    model = detector.model
    settings = dict(
        features=asdict(detector.settings),
        keywords=detector.keywords,
        n_states=detector.n_states,
        splice=SPLICE,
        stride=STRIDE,
        delay_rows=model.delay,
        thresholds=detector.thresholds,
        max_gap_rows=MAX_GAP,
        hold_rows=HOLD_FRAMES,
    )

    module: nn.Module
    if audio:
        module = _FromSamples(detector)
        cache = module.empty_cache(channels)
        shapes = dict(samples=(module.hop, channels), length=(1,), thresholds=(len(detector.keywords),))
        outputs = ["scores", "keyword", "seconds_ago"]
        dynamic_shapes: Any = None
        settings["delay_blocks"] = module.delay_blocks
    else:
        module = _FromFeatures(model)
        cache = model.empty_cache(channels)
        shapes = dict(features=(TRACED_FRAMES, channels, len(model.mean)), real=(TRACED_FRAMES,))
        outputs = ["log_posteriors"]
        any_length = {0: torch.export.Dim.DYNAMIC}
        dynamic_shapes = any_length, any_length, ({},) * len(cache)
    for index, part in enumerate(cache):
        shapes[f"cache_{index}"] = part.shape
        outputs.append(f"next_cache_{index}")

    # The caches are random too, so that one call tests all that a stream would use.
    inputs = {name: torch.rand(shape) for name, shape in shapes.items()}
    expected = module(*inputs.values())  # first, or the front end would cache the trace's empty tensors
    graph = trace(module, inputs, outputs, {"minispeech": json.dumps(settings)}, dynamic_shapes=dynamic_shapes)
    results = runtime.InferenceSession(graph).run(None, {name: value.numpy() for name, value in inputs.items()})
    for result, wanted in zip(results, expected, strict=True):
        np.testing.assert_allclose(result, wanted, atol=TOLERANCE, err_msg="onnxruntime differs from torch")

    with replacing(out) as temporary:
        temporary.write_bytes(graph)
