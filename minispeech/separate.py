"""Speaker separation from a checkpoint, for recordings of any length and rate, and its scores.

Axes: K speakers, T frames, F bands, D embedding width.
"""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, checkpoint, pretrained
from .data import dcnet as mixtures
from .data.corpus import read_corpus
from .data.spectra import Spectra
from .errors import InputError, warn
from .features import power
from .metrics import si_sdr_improvement
from .models.dcnet import DCNet, Heads, bin_weights, cluster, loudest
from .pictures import save_picture

__all__ = ["Separator", "Window", "WindowSeparator", "evaluate"]

WINDOW_S = 4.1
OVERLAP_S = 0.75
ANCHOR_S = 1.0
RIVAL_WEIGHT = 0.5  # how much the other speakers in a piece count against it as an anchor
MAX_SPEAKERS = 6  # every order of the outputs is tried in each window
MAX_PASSES = 8
CARRIED_SHARE = 0.25  # the top part of the heard band, whose masks serve for all that lies above it
SOLO_SMOOTHING_S = 0.75
SOLO_RANGE = (0.5, 0.8)  # of its probability: a frame begins to go to one speaker whole, and wholly does
SWITCH_COST_S = 0.5  # of speech that is clearly another's, which it takes to hand a solo over to them
TEST_MIXTURE_S = 4.0
DEFAULT_SNR_DB = 10.0


class Window(NamedTuple):
    """What `WindowSeparator` gives. The speakers come in no particular order."""

    outputs: np.ndarray  # (K, samples)
    masks: np.ndarray  # (K, T, bins), of the first pass
    solo: np.ndarray | None  # (T,): the probability that one person talks alone there, if the model can tell


class WindowSeparator:
    """Separates a few seconds at the model's rate, all at once. Training's validation and `Separator` both use it.

    `config` is a checkpoint's.
    """

    def __init__(
        self,
        model: DCNet,
        config: dict[str, Any],
        *,
        speakers: int | None = None,
        hard: bool = False,
        seed: int = 0,
        passes: int = 1,
    ) -> None:
        self._model = model
        self._spectra = Spectra(**config["features"])
        self._loss = config["loss"]
        self._speakers = speakers or config["n_speakers"]
        self._hard = hard
        self._seed = seed
        self._passes = passes

    def __call__(self, wave: Tensor) -> Window:
        """Separate (samples,), which lie on the model's device."""
        masks, heads = self._masks(wave)
        solo = None if heads.solo_logits is None else heads.solo_logits[0].sigmoid().cpu().numpy()
        total = self._spectra.apply_masks(masks, wave).cpu().numpy()

        # Frames that lie elsewhere make other mistakes, so the mean of several passes is better than one.
        for index in range(1, self._passes):
            shift = index * self._spectra.hop // self._passes
            shifted = F.pad(wave, (shift, 0))
            shifted_masks, _ = self._masks(shifted)
            outputs = self._spectra.apply_masks(shifted_masks, shifted)[:, shift:].cpu().numpy()
            total += outputs[_matching_order(total, outputs)]
        return Window(total / self._passes, masks.cpu().numpy(), solo)

    @torch.no_grad()
    def _masks(self, wave: Tensor) -> tuple[Tensor, Heads]:
        """(samples,) -> masks (K, T, bins), and the predictions that gave them, as a batch of one."""
        spectrum = self._spectra.stft(wave)[None]  # (1, T, bins)
        heads = self._model(self._spectra.features(spectrum), all_heads=True)
        weights = bin_weights(self._spectra.pool(spectrum), self._loss, heads.gains)[0]  # (T, F)
        masks = cluster(heads.embeddings[0], weights.flatten(), self._speakers, self._hard, self._seed)
        masks = masks.unflatten(1, weights.shape)  # (K, T, F)
        if heads.gains is not None:
            masks = masks * (heads.gains.round() if self._hard else heads.gains)
        return self._spectra.spread(masks), heads

    def picture(self, path: str | Path, wave: Tensor) -> None:
        """Draw the spectrogram of (samples,), its masks, and the embeddings' principal components as colours."""
        masks, heads = self._masks(wave)
        embeddings = heads.embeddings[0]
        magnitude = self._spectra.stft(wave).abs()
        decades = torch.log10(magnitude / (magnitude.max() + 1e-20) + 1e-3)
        shade = (1 + decades / 3).clamp(0, 1)  # 60 dB from black to white

        centred = embeddings - embeddings.mean(0)
        _, axes = torch.linalg.eigh((centred.T @ centred).cpu())
        components = centred @ axes[:, -3:].to(centred)  # (T·F, 3), or fewer if D is less
        colours = torch.sigmoid(1.5 * components / (components.std(0) + 1e-9))
        colours = F.pad(colours, (0, 3 - colours.shape[1])).T.unflatten(1, (len(shade), -1))  # (RGB, T, F)
        colours = self._spectra.spread(colours) * shade
        save_picture(Path(path), shade, *(masks * shade), colours.permute(1, 2, 0))


def _matching_order(known: np.ndarray, outputs: np.ndarray) -> list[int]:
    """The order of `outputs` that agrees best with `known`. Both are (K, samples)."""
    agreement = known @ outputs.T  # (K, K)
    rows = range(len(known))
    return list(max(itertools.permutations(rows), key=lambda order: agreement[rows, order].sum()))


class _Anchors:
    """For each speaker, the second of the recording so far that is most theirs. Silence displaces none."""

    def __init__(self, n_speakers: int, n_samples: int, hop: int) -> None:
        self.hop = hop
        self.mixtures = np.zeros((n_speakers, n_samples), np.float32)
        self.outputs = np.zeros((n_speakers, n_speakers, n_samples), np.float32)  # what each one was separated into
        self.merits = np.full(n_speakers, -np.inf)

    def update(self, mixture: np.ndarray, outputs: np.ndarray) -> None:
        """Look for better anchors in a window (samples,) and its outputs (K, samples)."""
        n_samples = self.mixtures.shape[1]
        for start in range(0, len(mixture) - n_samples + 1, n_samples // 2):
            piece = slice(start, start + n_samples)
            frames = outputs[:, piece].reshape(len(outputs), -1, self.hop)
            presence = np.sqrt(np.square(frames).sum(2)).sum(1)  # (K,): steady speech beats one loud burst
            merits = presence - RIVAL_WEIGHT * (presence.sum() - presence)
            better = merits > self.merits
            self.mixtures[better] = mixture[piece]
            self.outputs[better] = outputs[:, piece]
            self.merits[better] = merits[better]


def _solo_owners(evidence: np.ndarray, switch_costs: np.ndarray, first: int | None) -> np.ndarray:
    """The speaker of each frame (T,) that collects the most `evidence` (T, K), less what each change costs (T,).

    This is the Viterbi algorithm. `first` is who was talking before, if anyone.
    """
    speakers = np.arange(evidence.shape[1])
    scores = np.zeros(len(speakers)) if first is None else np.where(speakers == first, 0, -np.inf)
    came_from = np.zeros(evidence.shape, int)
    for frame, cost in enumerate(switch_costs):
        switched = scores.max() - cost
        came_from[frame] = np.where(scores >= switched, speakers, scores.argmax())
        scores = np.maximum(scores, switched) + evidence[frame]
    owners = [scores.argmax()]
    for sources in came_from[:0:-1]:
        owners.append(sources[owners[-1]])
    return np.array(owners[::-1])


class _Chunk(NamedTuple):
    """A finished stretch of a recording, at the model's rate."""

    mixture: np.ndarray  # (samples,)
    outputs: np.ndarray  # (K, samples)
    upper_shares: np.ndarray  # (K, samples): each speaker's share of what lies above the model's band
    is_last: bool


class Separator:
    """`Separator("RUN/best.pt")(wave, rate)` gives (speakers, samples), with the input's rate, length, level and band.

    `speakers` is how many outputs there are (default: as in training). `hard` gives each bin to one of them, and
    `seed` is for k-means. `passes` averages that many separations, with their frames a fraction of a hop apart
    (default: as the checkpoint says, but 1 with `hard`). The outputs sum to the input, less its noise if the model was
    trained on noise.
    """

    def __init__(
        self,
        path: str | Path,
        device: str = "cpu",
        *,
        speakers: int | None = None,
        hard: bool = False,
        seed: int = 0,
        passes: int | None = None,
    ) -> None:
        if speakers is not None and not 2 <= speakers <= MAX_SPEAKERS:
            raise InputError(f"cannot separate {speakers} speakers; give 2 to {MAX_SPEAKERS}")
        if passes is not None and not 1 <= passes <= MAX_PASSES:
            raise InputError(f"cannot make {passes} passes; give 1 to {MAX_PASSES}")
        if hard and passes not in (None, 1):
            raise InputError("the mean of several passes is no hard mask; ask for one or the other")
        state = pretrained.load(path, "dcnet")
        model = checkpoint.build_model(DCNet, state, path).to(device)
        with checkpoint.opening(path):
            config = state["config"]
            self._spectra = Spectra(**config["features"])
            self.speakers: int = speakers or config["n_speakers"]
            if passes is None:
                passes = 1 if hard else min(max(config.get("passes", 1), 1), MAX_PASSES)
            self._window = WindowSeparator(model, config, speakers=self.speakers, hard=hard, seed=seed, passes=passes)
        self._device = device
        self._hard = hard
        self._denoises = model.gain is not None
        self.rate = self._spectra.rate

    def __call__(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """A whole recording, (samples,) or (samples, channels) -> (speakers, samples). Channels are averaged."""
        return np.concatenate(list(self.stream([wave], rate))).T

    def stream(
        self, waves: Iterable[np.ndarray], rate: int, masks: list[np.ndarray] | None = None
    ) -> Iterator[np.ndarray]:
        """Blocks of a recording in, blocks (samples, speakers) out, in constant memory. Masks are added to `masks`."""
        rate = audio.as_rate(rate)
        waiting = np.zeros(0, np.float32)  # the input whose outputs are still to come

        def remembered() -> Iterator[np.ndarray]:
            nonlocal waiting
            for wave in audio.mono_stream(audio.as_wave(block, rate) for block in waves):
                waiting = np.concatenate([waiting, wave])
                yield wave

        resampler = audio.Resampler(self.rate, rate)
        shares = np.zeros((0, self.speakers), np.float32)  # at the model's rate, from sample `first_share` on
        first_share = 0
        n_given = 0
        for chunk in self._chunks(audio.resampled(remembered(), rate, self.rate), min(rate, self.rate) / 2, masks):
            # Back to the input's rate. Resampling twice rounds the length up.
            tracks = resampler.push(np.vstack([chunk.mixture, chunk.outputs]).T, last=chunk.is_last)[: len(waiting)]
            heard = tracks[:, 0]
            outputs = tracks[:, 1:]

            # What the model never heard is shared out as the top of its band was.
            unheard = waiting[: len(heard)] - heard
            shares = np.concatenate([shares, chunk.upper_shares.T])
            samples = n_given + np.arange(len(heard) + 1)  # with the next chunk's first
            rows = samples * self.rate // rate - first_share
            yield outputs + shares[rows[:-1]] * unheard[:, None]

            waiting = waiting[len(heard) :]
            n_given += len(heard)
            shares = shares[rows[-1] :]
            first_share += rows[-1]

    def picture(self, path: str | Path, wave: np.ndarray, rate: int) -> None:
        """Draw the first window: spectrogram, masks, and the embeddings' principal components as colours."""
        rate = audio.as_rate(rate)
        window = audio.mono(audio.as_wave(wave, rate))[: int(WINDOW_S * rate)]
        self._window.picture(path, torch.from_numpy(audio.resample(window, rate, self.rate)).to(self._device))

    def _chunks(
        self, waves: Iterable[np.ndarray], top_hz: float, masks_out: list[np.ndarray] | None
    ) -> Iterator[_Chunk]:
        """Separate overlapping windows at the model's rate, keeping each speaker on one output.

        Embeddings of different windows cannot be compared. So each window but the first is heard after the anchors,
        and its outputs are ordered to agree with what the anchors and the overlap gave before.
        """
        hop = self._spectra.hop
        size, overlap, anchor = (int(seconds * self.rate) // hop * hop for seconds in (WINDOW_S, OVERLAP_S, ANCHOR_S))
        step = size - overlap
        fade = np.linspace(0, 1, overlap, dtype=np.float32)
        anchors = _Anchors(self.speakers, anchor, hop)
        previous: _Chunk | None = None  # the end of the last window, which this one overlaps
        owner = None  # of the solo, or of most of the speech, where this window starts

        for window, is_last in audio.windows(waves, size, step):
            # Separate, and put the speakers in the order that they had.
            lead = np.zeros(0, np.float32) if previous is None else anchors.mixtures.ravel()
            outputs, masks, solo = self._window(torch.from_numpy(np.concatenate([lead, window])).to(self._device))
            if previous is not None:
                known = np.concatenate([*anchors.outputs, previous.outputs], 1)
                order = _matching_order(known, outputs[:, : known.shape[1]])
                outputs = outputs[order, len(lead) :]
                masks = masks[order, len(lead) // hop :]

            # Where one person talks alone, they get it all.
            energy = power(self._spectra.stft(torch.from_numpy(window))).numpy() + 1e-20  # (T, bins)
            if solo is not None:
                wholeness, owners = self._find_solos(solo[len(lead) // hop :], masks, energy, owner)
                owner = owners[min(step // hop, len(owners) - 1)]
                gifts = wholeness * (owners == np.arange(self.speakers)[:, None])  # (K, T)
                masks = (1 - wholeness[:, None]) * masks + gifts[..., None] * masks.sum(0)
                gifts = self._per_sample(gifts, len(window))
                outputs = (1 - gifts.sum(0)) * outputs + gifts * outputs.sum(0)

            # Fade in over the overlap, and give out what the next window will not cover.
            shares = self._per_sample(self._upper_shares(masks, energy, top_hz), len(window))
            if previous is not None:
                for new, old in (outputs, previous.outputs), (shares, previous.upper_shares):
                    new[:, :overlap] = old + fade * (new[:, :overlap] - old)
            anchors.update(window, outputs)
            previous = _Chunk(window[step:], outputs[:, step:], shares[:, step:], is_last)
            if masks_out is not None:
                masks_out.append(masks if is_last else masks[:, : step // hop])
            end = len(window) if is_last else step
            yield _Chunk(window[:end], outputs[:, :end], shares[:, :end], is_last)

    def _find_solos(
        self, solo: np.ndarray, masks: np.ndarray, energy: np.ndarray, first: int | None
    ) -> tuple[np.ndarray, np.ndarray]:
        """How wholly each frame (T,) is to go to one speaker, from 0 to 1, and to whom.

        K-means cuts even a lone voice in pieces. So within a solo the speaker changes only on lasting evidence.
        """
        frames_per_s = self.rate / self._spectra.hop
        loudness = np.sqrt(energy.sum(1))
        reach = round(SOLO_SMOOTHING_S * frames_per_s)
        taper = np.hanning(2 * reach + 1)
        nearby_solo, nearby = (np.convolve(np.pad(x, reach), taper, "valid") for x in (solo * loudness, loudness))
        wholeness = np.interp(nearby_solo / nearby, SOLO_RANGE, (0, 1)).astype(np.float32)
        if self._hard:
            wholeness = wholeness.round()

        shares = (masks * energy).sum(2) / energy.sum(1)  # (K, T)
        evidence = shares * loudness / loudness.mean()
        return wholeness, _solo_owners(evidence.T, SWITCH_COST_S * frames_per_s * wholeness, first)

    def _upper_shares(self, masks: np.ndarray, energy: np.ndarray, top_hz: float) -> np.ndarray:
        """(K, T): each speaker's share of the `energy` (T, bins) just below `top_hz`."""
        top = math.ceil(top_hz * self._spectra.n_fft / self.rate)
        carried = slice(int((1 - CARRIED_SHARE) * top), top)
        return (masks[..., carried] * energy[:, carried]).sum(2) / energy[:, carried].sum(1)

    def _per_sample(self, values: np.ndarray, n_samples: int) -> np.ndarray:
        """(K, T) -> (K, samples), along straight lines between the frames."""
        frames = np.arange(values.shape[1])
        samples = np.arange(n_samples) / self._spectra.hop  # in frames
        return np.stack([np.interp(samples, frames, row) for row in values]).astype(np.float32)


def evaluate(
    separator: Separator,
    data: str | Path,
    cache: str | Path | None = None,
    count: int = 120,
    *,
    noise: Sequence[str | Path] | str | Path = (),
    snr_db: float = DEFAULT_SNR_DB,
    reverb: float = 0.0,
) -> dict[str, Any]:
    """SI-SDR improvement in dB beside the ideal binary mask's: on all ready mixtures, or `count` fresh ones of 4 s.

    Recordings from the folders `noise` are added `snr_db` below the speech, and a share `reverb` of the mixtures is
    put in simulated rooms. The targets keep the room and not the noise. All is at the model's rate.
    """
    spectra = separator._spectra
    corpus = read_corpus(data)
    clips = mixtures.load(replace(corpus, utterances=corpus.test_part()), spectra.rate, cache)
    noise = [noise] if isinstance(noise, str | Path) else noise
    is_ready = bool(clips.utterances[0].sources)
    test_set = mixtures.Mixtures(
        clips,
        spectra,
        n_speakers=separator.speakers,
        batch_size=1,
        seconds=1e9 if is_ready else TEST_MIXTURE_S,  # a ready mixture is scored whole
        n_batches=len(clips) if is_ready else count,
        reverb=reverb,
        noise=mixtures.load_noise(noise, spectra.rate, cache, test=True) if noise else None,
        snr_range_db=(snr_db, snr_db),
    )
    is_noisy = test_set.is_noisy()
    if is_noisy and not separator._denoises:
        warn("this model never trained on noise, so the noise stays in its outputs; train one with --noise")

    ours_db = []
    ideal_db = []
    for index in range(len(test_set)):
        (waves,) = test_set.waves(index, np.random.default_rng(index))
        mixture = waves[0].numpy()
        sources = waves[1:].numpy()
        ours_db.append(si_sdr_improvement(separator(mixture, spectra.rate), sources, mixture))
        ideal_db.append(si_sdr_improvement(_ideal_outputs(waves, spectra, is_noisy), sources, mixture))
    return dict(
        si_sdri=float(np.mean(ours_db)), ideal_binary_mask_si_sdri=float(np.mean(ideal_db)), mixtures=len(test_set)
    )


def _ideal_outputs(waves: Tensor, spectra: Spectra, is_noisy: bool) -> np.ndarray:
    """A mixture and its sources (1 + K, samples) -> (K, samples). Each bin goes to its loudest sound, even noise."""
    mixture = waves[0]
    sources = waves[1:]
    rivals = torch.cat([sources, mixture - sources.sum(0, keepdim=True)]) if is_noisy else sources
    masks = F.one_hot(loudest(spectra.stft(rivals)), len(rivals)).permute(2, 0, 1)  # (rivals, T, bins)
    return spectra.apply_masks(masks[: len(sources)], mixture).numpy()
