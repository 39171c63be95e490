"""What a base adds to the recordings. It hears phonemes whoever says them, so its last hidden layer finds like sounds.

`align` makes a state the same sound in every positive. Loudness alone may take a click or an echo for part of the
word, and equal parts of a hurried word and a drawn-out one hold different sounds.

`find_pieces` gives a keyword in voices that never said it. Ten positives hold ten voices at most, whereas hours of
other speech hold each sound of the word many times over. A spliced keyword joins one good match for each quarter of
the word, as a unit-selection synthesiser would (Hunt and Black 1996).

Axes: N clips, T their frames, R the frames of a template, W the width of the layer.
"""

from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ...checkpoint import build_model
from ...models.dfsmn import DFSMN
from ..clips import Clips
from ..corpus import Utterance
from .frontend import FEATURES, RATE, frame_span, input_frames
from .recordings import HOUR, MARGIN, MIN_WORD_S, Sounds

HOP, SPAN = frame_span(FEATURES)
CENTRE = SPAN // 2  # the sample in the middle of the first frame
GAIN = 0.05  # brings a clip to a usual level
HISS = 0.01  # under the word, so that digital silence sounds like any pause

MARKS = 13  # evenly spaced through a template's word, from its start to its end
TEMPLATES = np.linspace(0.2, 0.6, 7)  # quantiles of the lengths: a wrong cut is more often too long than too short
CONTEXT = 2  # frames of the pause on each side of a template, which hold its edges in place
STEP_COSTS = (0.1, 0.0, 0.1, 0.3)  # for a clip to move on by 0 to 3 frames while the template moves by one
EVEN_SHARE = 0.25  # the marks move this far back towards even spacing, so that no state is left without a frame

PIECES = 4
MATCHES = 60  # for each piece
RUNNING_SPEECH = 0.8  # a sound lasts about this much as long in a sentence as in a word that is said alone
EXCERPT = 4 * RATE  # other speech is searched in excerpts, each of which gives one match at most
SEARCHED = 3 * HOUR  # of each corpus, at most
FADE = RATE // 200  # at each end of a piece


def hidden_layers(base: dict[str, Any]) -> nn.Module:
    """The network of a base's checkpoint, without its last layer."""
    network = build_model(DFSMN, base, "the base").requires_grad_(False)
    network.set_submodule("decision", nn.Identity())
    return network


def _hear(clips: Iterable[np.ndarray], network: nn.Module) -> list[Tensor]:
    """For each clip (samples, 1), the last hidden layer (T, W): unit vectors, less what all frames have in common."""
    generator = torch.Generator().manual_seed(0)
    layers = []
    for clip in clips:
        wave = torch.tensor(clip.T) + HISS * torch.randn(len(clip), generator=generator)
        layers.extend(network(input_frames(GAIN * wave[None], FEATURES)))
    mean = torch.cat(layers).mean(0)
    return [F.normalize(layer - mean) for layer in layers]


def align(train: Sounds, held: Sounds, network: nn.Module) -> dict[Utterance, np.ndarray]:
    """For each positive, the samples (MARKS,) at which it reaches the same points of its keyword as all the others."""
    marks: dict[Utterance, np.ndarray] = {}
    for own, held_out in zip(train.positives, held.positives, strict=True):
        marks |= _align_keyword(own + held_out, network)
    return marks


def _align_keyword(positives: Clips, network: nn.Module) -> dict[Utterance, np.ndarray]:
    layers = _hear(positives, network)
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


def find_pieces(sounds: Sounds, network: nn.Module) -> list[np.ndarray]:
    """For each keyword of aligned `sounds`, its best matches in their other speech: (PIECES, MATCHES, samples)."""
    excerpts = []
    for clips in sounds.speech:
        every = [clip[start : start + EXCERPT] for clip in clips for start in range(0, len(clip) - RATE // 2, EXCERPT)]
        excerpts += every[:: 1 + clips.lengths.sum() // SEARCHED]
    layers = _hear(excerpts, network)

    found = []
    for positives in sounds.positives:
        templates = _templates(positives, sounds.marks, network)  # (PIECES, W, R)
        scores, frames = zip(*(F.conv1d(layer.T, templates).max(1) for layer in layers), strict=True)
        best = torch.stack(scores, 1).argsort(descending=True)[:, :MATCHES]  # (PIECES, MATCHES): excerpts

        samples = np.arange(templates.shape[2] * HOP)
        starts = torch.stack(frames, 1).numpy() * HOP + CENTRE - HOP // 2  # a frame stands for the hop at its centre
        waves = [[excerpts[i][own[i] + samples, 0] for i in chosen] for chosen, own in zip(best, starts, strict=True)]
        fade = np.minimum(samples, samples[::-1]).clip(max=FADE) / FADE
        found.append(np.multiply(waves, fade, dtype=np.float32))
    return found


def _templates(positives: Clips, marks: dict[Utterance, np.ndarray], network: nn.Module) -> Tensor:
    """(PIECES, W, R): the positives' mean hidden layer in each piece of the word, at the pace of running speech."""
    mark_frames = (np.array([marks[utterance] for utterance in positives.utterances]) - CENTRE) / HOP  # (N, MARKS)
    word_frames = RUNNING_SPEECH * np.median(np.ptp(mark_frames, axis=1))
    n_frames = PIECES * max(round(word_frames / PIECES), 2)
    places = (np.arange(n_frames) + 0.5) * (MARKS - 1) / n_frames  # counted in marks
    frames = np.rint([np.interp(places, range(MARKS), own) for own in mark_frames]).astype(int)  # (N, PIECES·R)
    heard = [layer[own] for layer, own in zip(_hear(positives, network), frames, strict=True)]
    return F.normalize(torch.stack(heard).mean(0)).unflatten(0, (PIECES, -1)).mT
