"""What a base adds to the recordings. It hears phonemes whoever says them, so its last hidden layer finds like sounds.

`align` makes a state the same sound in every positive. Loudness alone may take a click or an echo for part of the
word, and equal parts of a hurried word and a drawn-out one hold different sounds.

`transcribe` gives the phonemes of a keyword whose text is no guide. One recording is often misheard, but the errors of
several cancel once they are aligned.

Axes: N clips, T their frames, R the frames of a template, W the width of the layer.
"""

import itertools
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ... import pretrained
from ...checkpoint import build_model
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

TRANSCRIPTS = 8
VOTERS = 5  # recordings behind each, drawn with replacement
PLACES_PER_FRAME = 3  # at which they vote,
LEAST_PLACES = 2  # and how many in a row a phoneme needs. The rest are the glides between two.
VOTE_FLOOR = 1e-3  # so that no one recording rules a phoneme out


def hidden_layers(base: dict[str, Any]) -> nn.Module:
    """The network of a base's checkpoint, without its last layer."""
    network = build_model(DFSMN, base, "the base").requires_grad_(False)
    network.set_submodule("decision", nn.Identity())
    return network


def _hear(clips: Clips, network: nn.Module) -> list[Tensor]:
    """The network's output (T, W) for each clip."""
    generator = torch.Generator().manual_seed(0)
    outputs = []
    for clip in clips:
        wave = torch.tensor(clip.T) + HISS * torch.randn(len(clip), generator=generator)
        outputs.extend(network(input_frames(GAIN * wave[None], FEATURES)).detach())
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
    """A few guesses at a keyword's phonemes, each by a vote of some of its recordings. Every vowel is stressed."""
    base = pretrained.load("shipped", "kws")
    marks = np.array([*_align_keyword(positives, hidden_layers(base)).values()])  # (N, MARKS)
    mark_frames = (marks - CENTRE) / HOP
    places = np.linspace(0, MARKS - 1, int(PLACES_PER_FRAME * np.median(np.ptp(mark_frames, axis=1))))  # in marks

    # Of the base's classes, those that name a frame's own phoneme, without the pause.
    rows = enumerate(base["rows"]["decision.bias"])
    phonemes = {row: name.removeprefix("here ") for row, name in rows if name.startswith("here ") and "<" not in name}
    votes = []
    for logits, frames in zip(_hear(positives, build_model(DFSMN, base, "shipped")), mark_frames, strict=True):
        at_places = logits[np.interp(places, range(MARKS), frames).round().astype(int)]  # (places, classes)
        votes.append(torch.log(at_places[:, [*phonemes]].softmax(1) + VOTE_FLOOR))

    sounds = [f"ˈ{sound}" if sound[0] in VOWELS else sound for sound in phonemes.values()]
    voters = np.random.default_rng(0).integers(len(votes), size=(TRANSCRIPTS, VOTERS))
    tallies = torch.stack(votes)[torch.from_numpy(voters)].sum(1)  # (TRANSCRIPTS, places, phonemes)
    return [
        [sounds[winner] for winner, run in itertools.groupby(winners) if len([*run]) >= LEAST_PLACES]
        for winners in tallies.argmax(2).tolist()
    ]
