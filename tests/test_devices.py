"""What can be shown of the GPU paths without one. The meta device has no values, so reading one back raises."""

import contextlib

import numpy as np
import pytest
import torch

from benchmarks import steps
from minispeech.data import dcnet as mixtures
from minispeech.data.corpus import read_corpus
from minispeech.data.kws import keywords, scenes


@pytest.mark.parametrize("preset", ["small", "paper"])
@pytest.mark.parametrize("name", steps.CASES)
def test_no_forward_or_backward_pass_waits_for_the_device(name, preset, monkeypatch):
    monkeypatch.setattr(torch, "autocast", lambda *_, **__: contextlib.nullcontext())  # it refuses this device
    model, loss, _ = steps.CASES[name](preset, "meta", scale=0.1)
    loss().backward()
    assert any(parameter.grad is not None and parameter.grad.is_meta for parameter in model.parameters())


def test_mixtures_and_scenes_are_made_on_the_device(corpus):
    sounds, _ = keywords.load(read_corpus(corpus), None, [], [], ["minami"])
    sources = [
        mixtures.Mixtures(mixtures.load(read_corpus(corpus), 8000), mixtures.Spectra(), 2, 2, 1.0, 0.2, device="meta"),
        scenes.Scenes(sounds, 1, 2, 4, scenes.STAGES, 0.5, 2, 0.1, device="meta"),
    ]
    assert all(source.batch(0, 0, 0, np.random.default_rng(seed))[0].is_meta for source in sources for seed in range(4))
