"""Whole voices: where one person talks alone, all of it goes to their output.

K-means cuts even a lone voice in pieces, and one window's clusters say little about the next's. So a minute of
separated audio at a time is looked at again. Its solos are clustered by their voiceprints into people, who keep their
outputs from then on. Where people overlap, the separated sounds stay, in the order that fits the solos beside them.

Axes: K speakers, T frames, V voiceprint width.
"""

import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import torch
from numpy.linalg import norm

from .models.dcnet import find_centres

BLOCK_PIECES = 18  # about a minute
PRINT_REACH_S = 1.5  # voiceprints are averaged so far to each side, for clustering
SPARE_CLUSTERS = 1  # beyond K, so that someone who says little is found; clusters of one voice are joined again
# The cosine between voiceprints from which they are one person's in quiet, by how often one begins or ends in a block.
# People take turns, whereas a change of microphone or of manner comes once. So voices that alternate may be more alike.
SAME_VOICE = ((3, 7), (0.58, 0.78))
LEAST_VOICE = 0.003  # of the speech in a block: an output that has had less is still free
SWITCH_COST_S = 0.15  # of speech that is clearly another's, which it takes to hand a solo over to them
HANDOVER_REACHES_S = (0.25, 2.0)  # at a handover, which the separated sounds place best; and near one
SETTLED_RANGE = (0.8, 1)  # of one speaker's share of the time within such a reach
SOLO_REACHES_S = (0.15, 5.0)  # for a brief overlap, and a lasting one
SOLO_RANGE = (0.5, 0.75)  # of its probability: a frame begins to go to one speaker whole, and wholly does
# What is added to each frame's probability, by the share of its block that is plainly overlap. Noise makes the model
# unsure of a lone voice, but seldom sure of two. The mean would not tell that from two voices with pauses.
PLAIN_OVERLAP = 0.1  # a probability of a solo
SOLO_PRIOR = ((0, 0.2, 0.4), (0.45, 0.35, -0.5))
REORDER_COST = 100  # in frames of agreement: so high that the order holds throughout an overlap


class Piece(NamedTuple):
    """A stretch of a recording, separated."""

    outputs: np.ndarray  # (K, samples)
    masks: np.ndarray  # (K, T, bins)
    speech: np.ndarray  # (K, T): the energy of each output
    solo: np.ndarray  # (T,): the probability that one person talks alone
    prints: np.ndarray  # (V, T)
    energy: np.ndarray  # (T,): of the recording, with its noise


class TurnTaker:
    """Remakes the pieces of one recording. `hop` is a frame in samples. With `hard`, a frame is whole or as it was."""

    def __init__(self, hop: float, frames_per_s: float, hard: bool) -> None:
        self.hop = hop
        self.frames_per_s = frames_per_s
        self.hard = hard
        self.voices: np.ndarray | float = 0.0  # (K, V): the sum of each output's voiceprints so far
        self.owner: int | None = None  # of the last frame so far
        self.order = 0  # of that frame's separated sounds, among all orders

    def __call__(self, pieces: Iterable[Piece]) -> Iterator[Piece]:
        pieces = iter(pieces)
        while block := list(itertools.islice(pieces, BLOCK_PIECES)):
            _, _, *frames = zip(*block, strict=True)
            mixing = self.mixing(*map(np.hstack, frames))
            for piece in block:
                own, mixing = np.split(mixing, [len(piece.solo)], 2)
                n_samples = piece.outputs.shape[1]
                outputs = [(per_sample(row, self.hop, n_samples) * piece.outputs).sum(0) for row in own]
                yield piece._replace(outputs=np.stack(outputs), masks=np.einsum("kjt,jtb->ktb", own, piece.masks))

    def mixing(self, speech: np.ndarray, solo: np.ndarray, prints: np.ndarray, energy: np.ndarray) -> np.ndarray:
        """(K, K, T): the share of each separated sound (the second axis) that goes to each output."""
        n_speakers = len(speech)
        loudness = speech.sum(0) ** 0.25 + 1e-9
        loudness /= loudness.mean()

        # Who talks most in each frame, and how far that is from a change of speaker. Noise makes one person's
        # voiceprints less alike, so it takes more to tell two people apart there.
        speech_share = speech.sum() / energy.sum()
        owners = self.find_owners(prints * solo, n_speakers, speech_share)
        is_owner = np.eye(n_speakers)[:, owners]  # (K, T)
        past_handover, mid_turn = (
            np.interp(self.smooth(is_owner, reach_s).max(0), SETTLED_RANGE, (0, 1)) for reach_s in HANDOVER_REACHES_S
        )

        # Whether they talk alone. People overlap briefly at a handover; in mid-turn, what is brief is more often creak
        # or an echo. The less overlap a recording has, the likelier a solo is in a doubtful frame.
        loud_solo = solo * loudness
        brief, lasting = (self.smooth(loud_solo, s) / self.smooth(loudness, s) for s in SOLO_REACHES_S)
        overlap_share = np.average(solo < PLAIN_OVERLAP, weights=loudness)
        belief = np.maximum(brief, lasting * mid_turn) + np.interp(overlap_share, *SOLO_PRIOR)
        wholeness = past_handover * np.interp(belief, SOLO_RANGE, (0, 1))
        if self.hard:
            wholeness = wholeness.round()

        # The order of the separated sounds that agrees with the owners. It changes only where it has no effect.
        orders = np.array([*itertools.permutations(range(n_speakers))])
        shares = speech / (speech.sum(0) + 1e-20)
        owners_shares = shares[orders[:, owners], np.arange(len(owners))]  # (orders, T)
        effect = 1.01 - wholeness  # never quite 0, so that a solo can settle the order of an overlap beside it
        chosen = viterbi((owners_shares * loud_solo * effect).T, REORDER_COST * (1 - wholeness) + 0.01, self.order)
        self.order = chosen[-1]
        in_order = np.eye(n_speakers)[orders[chosen]].transpose(1, 2, 0)
        return ((1 - wholeness) * in_order + wholeness * is_owner[:, None]).astype(np.float32)

    def find_owners(self, prints: np.ndarray, n_speakers: int, speech_share: float) -> list[int]:
        """The output of the person who talks in each frame, by its voiceprint (V, T)."""
        nearby = self.smooth(prints, PRINT_REACH_S).T  # (T, V)
        lengths = norm(nearby, axis=1)
        centres = find_centres(torch.tensor(unit(nearby)), torch.tensor(lengths), n_speakers + SPARE_CLUSTERS, seed=0)
        costs = np.full(len(nearby), SWITCH_COST_S * self.frames_per_s * lengths.mean())
        members = viterbi(prints.T @ centres.numpy().T, costs, None)
        is_member = np.eye(len(centres))[members].T  # (clusters, T)
        clusters = is_member @ prints.T
        n_changes = np.count_nonzero(np.diff(is_member), 1)
        limits = speech_share * np.interp(n_changes, *SAME_VOICE)

        # The largest cluster first: each joins the voice that it is like, or else takes the first free output.
        self.voices = voices = self.voices + np.zeros((n_speakers, len(prints)))
        least = LEAST_VOICE * lengths.sum()
        for cluster, same_voice in sorted(zip(clusters, limits, strict=True), key=lambda pair: -norm(pair[0])):
            likeness = np.where(norm(voices, axis=1) > least, unit(voices) @ unit(cluster), same_voice)
            voices[likeness.argmax()] += cluster

        evidence = prints.T @ unit(voices).T  # (T, K)
        evidence[:, norm(voices, axis=1) <= least] = -lengths.sum()
        owners = viterbi(evidence, costs, self.owner)
        self.owner = owners[-1]
        return owners

    def smooth(self, values: np.ndarray, reach_s: float) -> np.ndarray:
        """(..., T) -> the same: the mean under a Hann window that reaches so far to each side."""
        reach = round(reach_s * self.frames_per_s)
        taper = np.hanning(2 * reach + 1)
        padded = np.pad(values, [(0, 0)] * (values.ndim - 1) + [(reach, reach)], "symmetric")
        return np.apply_along_axis(np.convolve, -1, padded, taper / taper.sum(), "valid")


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / (norm(vectors, axis=-1, keepdims=True) + 1e-20)


def viterbi(evidence: np.ndarray, switch_costs: np.ndarray, first: int | None) -> list[int]:
    """The state of each frame (T,) that collects the most `evidence` (T, states), less what each change costs (T,).

    It runs from the end. `first` is the state before the first frame, if there was one.
    """
    states = np.arange(len(evidence.T))
    scores = np.zeros(len(states))  # the best that the later frames give, after a frame in each state
    choices = []
    for frame, cost in zip(reversed(evidence), reversed(switch_costs), strict=True):
        staying = scores + frame
        scores = np.maximum(staying, staying.max() - cost)
        choices.append(np.where(scores > staying, staying.argmax(), states))
    state = scores.argmax() if first is None else first
    return [state := choice[state] for choice in reversed(choices)]


def per_sample(values: np.ndarray, hop: float, n_samples: int) -> np.ndarray:
    """(K, T) -> (K, samples), along straight lines between frames that lie `hop` samples apart."""
    samples = np.arange(n_samples) / hop
    frames = range(len(values.T))
    return np.array([np.interp(samples, frames, row) for row in values], np.float32)
