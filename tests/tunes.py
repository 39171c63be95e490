"""A keyword model that needs no training: its keywords are tunes of four notes, so the right events are known."""

import numpy as np
import torch
from conftest import ROOT

from minispeech import checkpoint
from minispeech.features import MelSettings, log_mel
from minispeech.models.dfsmn import DFSMN

RATE = 16000
NOTE_S = 0.16
TUNES = {"going up": [400, 900, 1700, 3000], "down": [3900, 2300, 1250, 650]}


def notes(pitches, rate=RATE):
    time = np.arange(round(NOTE_S * rate)) / rate
    return np.concatenate([0.2 * np.sin(2 * np.pi * hz * time) for hz in pitches])


def recording(*keywords, rate=RATE):
    """A second of hiss before each keyword and after the last; and each keyword with its start and end."""
    pause = np.zeros(rate)
    parts = [part for keyword in keywords for part in (pause, notes(TUNES[keyword], rate))]
    wave = np.concatenate([*parts, pause])
    ends = (1 + 4 * NOTE_S) * np.arange(1, len(keywords) + 1)
    said = [(keyword, end - 4 * NOTE_S, end) for keyword, end in zip(keywords, ends, strict=True)]
    return (wave + np.random.default_rng(0).normal(0, 2e-3, len(wave))).astype("float32"), said


def save_model(path, keywords=tuple(TUNES), **extra):
    """Each state listens to the mel band of its note. The memory blocks stay random, so that their caches matter."""
    state = checkpoint.load(ROOT / "tests/checkpoints/version-0.2.0/kws.pt")
    settings = MelSettings(**state["config"]["features"])
    pitches = [hz for keyword in keywords for hz in TUNES[keyword]]
    sizes = dict(n_classes=1 + len(pitches), width=len(pitches), memory_width=4, left=3, n_units=2, residual=True)
    sizes = state["config"]["model"] | sizes
    torch.manual_seed(0)
    weights = DFSMN(**sizes).state_dict()
    for name in weights:
        if not name.endswith(("taps", "std")):
            weights[name] *= 0.3 if name.startswith("units") else 0
    middle_frame = weights["input.weight"][:, settings.n_mels : 2 * settings.n_mels]
    middle_frame -= 1 / settings.n_mels
    for index, hz in enumerate(pitches):
        band = log_mel(torch.tensor(notes([hz])).float(), settings).mean(0).argmax()
        middle_frame[index, band] += 1
        weights["decision.weight"][1 + index, index] = 2
    weights["decision.bias"][0] = 5

    state["model"] = weights
    state["config"] |= dict(model=sizes, keywords=list(keywords), n_states=4)
    state["extra"] |= dict(thresholds=dict.fromkeys(keywords, 0.5)) | extra
    torch.save(state, path)
    return path


def assert_same_events(found, expected, within=1.1e-3):
    assert [event[0] for event in found] == [event[0] for event in expected] != []
    n_fields = len(expected[0])
    np.testing.assert_allclose([event[1:n_fields] for event in found], [event[1:] for event in expected], atol=within)
