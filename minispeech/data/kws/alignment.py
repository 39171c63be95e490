"""What a base adds to the recordings. It hears phonemes whoever says them, so its last hidden layer finds like sounds.

`align` makes a state the same sound in every positive. Loudness alone may take a click or an echo for part of the
word, and equal parts of a hurried word and a drawn-out one hold different sounds.

`transcribe` gives the phonemes of a keyword whose text is no guide. A quick or muffled recording is misheard, but each
in its own way, and a detector that has learnt all the guesses misses fewer people than one that has learnt their vote.

Axes: N clips, T their frames, R the frames of a template, W the width of the layer.
"""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ... import pretrained
from ...checkpoint import build_model
from ...errors import InputError
from ...features import MelSettings
from ...models.dfsmn import DFSMN
from ...text.phonemes import VOWELS
from ..clips import Clips
from ..corpus import Utterance
from .frontend import FEATURES, RATE, frame_span, input_frames
from .recordings import MARGIN, MIN_WORD_S, Sounds

HOP, SPAN = frame_span(FEATURES)
CENTRE = SPAN // 2  # the sample in the middle of the first frame
GAIN = 0.05  # brings a clip to a usual level
HISS = 0.01  # under the word, so that digital silence sounds like any pause

MARKS = 13  # evenly spaced through a template's word, from its start to its end
TEMPLATES = np.linspace(0.2, 0.6, 7)  # quantiles of the lengths: a wrong cut is more often too long than too short
CONTEXT = 2  # frames of the pause on each side of a template, which hold its edges in place
STEP_COSTS = (0.1, 0.0, 0.1, 0.3)  # for a clip to move on by 0 to 3 frames while the template moves by one
EVEN_SHARE = 0.25  # the marks move this far back towards even spacing, so that no state is left without a frame

TEMPOS = (1, 0.9, 0.8)  # a quick word is heard better when it is slowed
BLANK_PENALTY = 1.5  # in nats: where the base is unsure of a sound, a guess is better than none
FULL_VOWELS = set(VOWELS) - set("əɚɐ")  # the base marks no stress, so all but the reduced ones get it


def hidden_layers(base: dict[str, Any]) -> nn.Module:
    """The network of a base's checkpoint, without its last layer."""
    network = build_model(DFSMN, base, "the base").requires_grad_(False)
    network.set_submodule("decision", nn.Identity())
    return network


def _hear(clips: Clips, network: nn.Module, settings: MelSettings = FEATURES) -> list[Tensor]:
    """The network's output (T, W) for each clip."""
    generator = torch.Generator().manual_seed(0)
    outputs = []
    for clip in clips:
        wave = torch.tensor(clip.T) + HISS * torch.randn(len(clip), generator=generator)
        outputs.extend(network(input_frames(GAIN * wave[None], settings)).detach())
    return outputs


def align(train: Sounds, held: Sounds, network: nn.Module) -> dict[Utterance, np.ndarray]:
    """For each positive, the samples (MARKS,) at which it reaches the same points of its keyword as all the others."""
    marks: dict[Utterance, np.ndarray] = {}
    for keyword in range(len(train.positives)):
        marks |= _align_keyword(train.words(keyword) + held.words(keyword), network)
    return marks


def _align_keyword(positives: Clips, network: nn.Module) -> dict[Utterance, np.ndarray]:
    layers = _hear(positives, network)
    mean = torch.cat(layers).mean(0)
    layers = [F.normalize(layer - mean) for layer in layers]  # less what all frames have in common
    padded = pad_sequence(layers, batch_first=True).mT  # (N, W, T)
    is_padding = ~padded.any(1, keepdim=True)
    even = np.linspace(MARGIN, positives.lengths - MARGIN, MARKS, axis=1)  # (N, MARKS)

    # A few typical positives are templates. Each is found in all the others, and takes its marks with it.
    by_length = positives.lengths.argsort(kind="stable")
    ranks = np.rint(TEMPLATES * (len(positives) - 1)).astype(int)
    guesses = []
    for template in set(by_length[ranks]):
        mark_frames = (even[template] - CENTRE) / HOP
        frames = np.arange(mark_frames[0] - CONTEXT, mark_frames[-1] + CONTEXT + 1).astype(int)  # (R,)
        distances = 1 - layers[template][frames] @ padded  # (N, R, T)
        paths = dynamic_time_warping(distances.masked_fill(is_padding, torch.inf))
        guesses.append([np.interp(mark_frames, frames, path) for path in paths.numpy()])
    marks = np.median(guesses, 0) * HOP + CENTRE

    marks = marks.clip(MARGIN, even[:, -1:])
    is_like_none = np.ptp(marks, axis=1, keepdims=True) < MIN_WORD_S * RATE
    marks = np.where(is_like_none, even, marks)
    marks += EVEN_SHARE * (np.linspace(marks[:, 0], marks[:, -1], MARKS, axis=1) - marks)
    return dict(zip(positives.utterances, marks.round().astype(int), strict=True))


def dynamic_time_warping(distances: Tensor) -> Tensor:
    """(N, R, T) -> (N, R): the clip's frame for each frame of the template. A path may begin and end anywhere."""
    totals, *later = distances.unbind(1)  # (N, T): of the cheapest path so far that is at each frame
    steps = []
    for distance in later:
        arrivals = [F.pad(totals, (step, -step), value=torch.inf) + cost for step, cost in enumerate(STEP_COSTS)]
        cheapest, step = torch.stack(arrivals).min(0)
        totals = cheapest + distance
        steps.append(step)

    path = [totals.argmin(1, keepdim=True)]
    for step in reversed(steps):
        path.insert(0, path[0] - step.gather(1, path[0]))
    return torch.cat(path, 1)


def transcribe(positives: Clips) -> list[list[str]]:
    """Guesses at a keyword's phonemes: the likeliest in each frame of each recording, at each of TEMPOS."""
    base = pretrained.load("shipped", "kws")
    network = build_model(DFSMN, base, "shipped")
    sounds = [f"ˈ{symbol}" if symbol[0] in FULL_VOWELS else symbol for symbol in base["config"]["symbols"]]
    words = []
    for tempo in TEMPOS:
        for logits in _hear(positives, network, replace(FEATURES, hop=int(FEATURES.hop * tempo))):
            logits[:, 0] -= BLANK_PENALTY
            classes = logits[:, : len(sounds)].argmax(1).unique_consecutive()
            words.append([sounds[index] for index in classes if index])

    # The base more often drops a sound than adds one, so the longer half is the better.
    usual = np.median([*map(len, words)])
    if not usual:
        raise InputError(f"{positives.first.path.parent}: no speech sounds are heard in these; add --no-synthetic")
    return [word for word in words if len(word) >= usual]
