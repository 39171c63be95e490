"""Speaker separation from a checkpoint, for recordings of any length and rate, and its scores.

Axes: K speakers, T frames, F bands, D embedding width.
"""

import itertools
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from numpy.lib.stride_tricks import sliding_window_view

from . import audio, checkpoint, pretrained
from .data.corpus import read_corpora, read_corpus
from .data.dcnet import Mixtures, Spectra, load, load_sounds
from .errors import InputError
from .features import power
from .metrics import si_sdr_improvement
from .models.dcnet import DCNet, active_bins, cluster, loudest
from .pictures import save_picture
from .turns import Piece, TurnTaker, per_sample

WINDOW_S = 4.1
OVERLAP_S = 0.75
ANCHOR_S = 1.0
RIVAL_WEIGHT = 0.5  # how much the other speakers in a piece count against it as an anchor
MAX_SPEAKERS = 6  # every order of the outputs is tried in each window
TOP_BAND = 0.75  # of the heard band: the masks from here up serve for all that the model does not hear


class Window(NamedTuple):
    """A few seconds, separated. The speakers come in no particular order."""

    outputs: np.ndarray  # (K, samples)
    masks: np.ndarray  # (K, T, bins)
    energy: np.ndarray  # (T, bins), of the mixture
    embeddings: np.ndarray  # (T, F, D)
    solo: np.ndarray  # (T,): the probability that one person talks alone there; 0 if the model cannot tell
    prints: np.ndarray  # (T, V): the voiceprint of the speech; V is 0 if the model has none


class WindowSeparator:
    """Separates a few seconds at the model's rate, all at once. Training's validation and `Separator` both use it.

    `config` is a checkpoint's.
    """

    def __init__(self, model: DCNet, config: dict[str, Any], hard: bool = False, seed: int = 0) -> None:
        self.model = model
        self.config = config
        self.spectra = Spectra(**config["features"])
        self.hard = hard
        self.seed = seed

    @torch.no_grad()
    def __call__(self, wave: np.ndarray) -> Window:
        """The method: a spectrum, its embeddings, their clusters as masks, and back to waves."""
        mixture = torch.as_tensor(wave, device=self.model.mean.device)
        spectrum = self.spectra.stft(mixture)
        energy = power(spectrum) + 1e-20
        bands = self.spectra.bands(mixture.device)
        (embeddings,), gains, solo_logits = self.model(self.spectra.features(spectrum), all_heads=True)
        gains = 1 if gains is None else gains[0]

        # K-means weighs the bins as the loss did: by the magnitude of their speech, or as active or silent.
        weights = gains * torch.sqrt(energy @ bands.T)  # (T, F)
        voiceprints = self.model.voiceprints
        prints = voiceprints(weights[None].square())[0] if voiceprints else weights[:, :0]
        if self.config["loss"] == "classic":
            weights = active_bins(weights, self.config["silence_db"])
        masks = cluster(embeddings, weights, self.config["n_speakers"], self.hard, self.seed)
        masks = masks * gains @ bands
        if self.hard:
            masks = masks.round()

        outputs = self.spectra.apply_masks(masks, mixture)
        solo = torch.zeros(len(energy)) if solo_logits is None else solo_logits[0].sigmoid()
        embeddings = embeddings.unflatten(0, weights.shape)
        return Window._make(x.numpy(force=True) for x in (outputs, masks, energy, embeddings, solo, prints))

    def averaged(self, wave: np.ndarray, passes: int) -> Window:
        """Frames that lie elsewhere make other mistakes, so the mean of several passes' outputs is better than one."""
        first = self(wave)
        total = first.outputs
        for index in range(1, passes):
            shift = index * self.spectra.hop // passes
            outputs = self(np.pad(wave, (shift, 0))).outputs[:, shift:]
            total += outputs[matching_order(total, outputs)]
        total /= passes
        return first

    def picture(self, path: Path, wave: np.ndarray, rate: int) -> None:
        """Draw a wave's first window: its spectrogram, masks, and the embeddings' principal components as colours."""
        start = audio.resample(wave[: int(WINDOW_S * rate)], rate, self.spectra.rate)
        _, masks, energy, embeddings, *_ = self(audio.mono(start))
        shade = np.interp(np.log10(energy / energy.max()), (-6, 0), (0, 1))  # 60 dB from black to white
        points = np.concatenate(embeddings)  # (T·F, D)
        components, _, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
        rgb = components.take([0, 1, 2], 1, mode="wrap").reshape(len(shade), -1, 3)  # (T, F, RGB)
        colours = 0.5 + rgb.repeat(self.spectra.band_widths, 1) / rgb.std() / 4
        save_picture(path, *map(torch.tensor, [shade, *(masks * shade), colours.clip(0, 1) * shade[..., None]]))


def matching_order(known: np.ndarray, outputs: np.ndarray) -> list[int]:
    """The order of `outputs` (K, samples) that agrees best with what is `known` of their start."""
    n_speakers, n_known = known.shape
    agreement = known @ outputs[:, :n_known].T  # (K, K)
    orders = map(list, itertools.permutations(range(n_speakers)))
    return max(orders, key=lambda order: agreement[:, order].trace())


class Tracker:
    """Separates a recording's overlapping windows at the model's rate, and keeps each speaker on one output.

    Embeddings of different windows cannot be compared. So each window but the first is heard after an anchor for each
    speaker, the second so far that is most theirs, and its outputs are ordered to agree with what the anchors and the
    overlap gave before. Silence displaces no anchor.
    """

    def __init__(self, separate: WindowSeparator, n_speakers: int, passes: int) -> None:
        self.separate = separate
        self.passes = passes
        self.hop = separate.spectra.hop
        self.frames_per_s = separate.spectra.rate / self.hop
        self.size, overlap, self.anchor = (int(s * self.frames_per_s) for s in (WINDOW_S, OVERLAP_S, ANCHOR_S))
        self.step = self.size - overlap  # all in frames

        self.anchors = np.zeros((n_speakers, 1 + n_speakers, self.anchor * self.hop), np.float32)
        self.merits = np.full(n_speakers, -np.inf)
        self.last: np.ndarray | None = None  # the last window's tracks

    def __call__(self, wave: np.ndarray) -> Window:
        """The next window, with its speakers in the order of those before."""
        if self.last is None:
            window = self.separate.averaged(wave, self.passes)
        else:
            self.choose_anchors(self.last)
            lead = np.concatenate(self.anchors, 1)  # (1 + K, samples)
            outputs, masks, *frames = self.separate.averaged(np.append(lead[0], wave), self.passes)
            known = np.hstack([lead, self.last[:, self.step * self.hop :]])
            order = matching_order(known[1:], outputs)
            first = len(order) * self.anchor
            window = Window(outputs[order, -len(wave) :], masks[order, first:], *(x[first:] for x in frames))
        self.last = np.vstack([wave, window.outputs])
        return window

    def choose_anchors(self, tracks: np.ndarray) -> None:
        """Look for better anchors in a window's tracks."""
        length = self.anchor * self.hop
        for piece in sliding_window_view(tracks.T, length, 0)[:: length // 2]:
            frames = piece[1:].reshape(-1, self.anchor, self.hop)
            presence = np.linalg.norm(frames, axis=2).sum(1)  # (K,): steady speech beats one loud burst
            merits = presence - RIVAL_WEIGHT * (presence.sum() - presence)
            self.anchors[merits > self.merits] = piece
            self.merits = np.maximum(merits, self.merits)


def split_energy(masks: np.ndarray, energy: np.ndarray) -> np.ndarray:
    """Masks (K, T, bins) and a mixture's energy (T, bins) -> each speaker's part of each frame's energy (K, T)."""
    return np.einsum("ktb,tb->kt", masks, energy)


class Separator:
    """`Separator("RUN/best.pt")(wave, rate)` gives (speakers, samples), with the input's rate, length, level and band.

    The path may be "shipped". `speakers` is how many outputs there are (default: as in training); 1 gives the speech
    without the noise. `hard` gives each bin to one of them, and `seed` is for k-means. `passes` averages that many
    separations, with their frames a fraction of a hop apart (default: as the checkpoint says, but 1 with `hard`). The
    outputs sum to the input, less its noise if the model was trained on noise.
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
        state = pretrained.load(path, "dcnet")
        model = checkpoint.build_model(DCNet, state, path).to(device)
        with checkpoint.opening(path):
            config = state["config"]
            self.speakers: int = config["n_speakers"] if speakers is None else speakers
            self.passes: int = passes or (1 if hard else config["passes"])
            self.window = WindowSeparator(model, config | {"n_speakers": self.speakers}, hard, seed)
        if not 1 <= self.speakers <= MAX_SPEAKERS:
            raise InputError(f"cannot separate {self.speakers} speakers; give 1 to {MAX_SPEAKERS}")
        if self.speakers == 1 and not model.gain:
            raise InputError(f"{path}: cannot remove noise, since it was trained without --noise; use shipped")
        if self.passes < 1 or (hard and self.passes > 1):
            raise InputError(f"cannot make {passes} passes; give 1 or more, and only 1 for hard masks")
        self.rate = self.window.spectra.rate

    def __call__(self, wave: np.ndarray, rate: int) -> np.ndarray:
        """A whole recording, (samples,) or (samples, channels) -> (speakers, samples). Channels are averaged."""
        return np.vstack([*self.stream([wave], rate)]).T

    def stream(
        self, waves: Iterable[np.ndarray], rate: int, masks: list[np.ndarray] | None = None
    ) -> Iterator[np.ndarray]:
        """Blocks of a recording in, blocks (samples, speakers) out, in constant memory. Masks are added to `masks`.

        A model that finds solos looks at a minute at a time, so its blocks come that much later.
        """
        rate = audio.as_rate(rate)
        mono = audio.mono_stream(audio.as_wave(block, rate) for block in waves)
        track = Tracker(self.window, self.speakers, self.passes)
        hop = rate / track.frames_per_s  # in the input's samples
        pieces = self._pieces(mono, rate, track, hop)
        if self.window.model.solo and self.speakers > 1:
            pieces = TurnTaker(hop, track.frames_per_s, self.window.hard)(pieces)
        for piece in pieces:
            if masks is not None:
                masks.append(piece.masks)
            yield piece.outputs.T

    def _pieces(self, waves: Iterable[np.ndarray], rate: int, track: Tracker, hop: float) -> Iterator[Piece]:
        """The separated windows, at the input's rate and without their overlaps."""
        step = round(track.step * hop)
        top = self.window.spectra.n_fft * min(rate, self.rate) // self.rate // 2  # the bins that the input fills
        top_band = slice(int(TOP_BAND * top), top)
        overlap = np.zeros((self.speakers, 0))

        for wave, is_last in audio.windows(waves, int(track.size * hop), step):
            heard = audio.resample(wave, rate, self.rate)
            outputs, masks, energy, _, solo, prints = track(heard)

            # Back to the input's rate. What the model never heard is shared out as the top of its band was.
            tracks = audio.resample(np.vstack([heard, outputs]).T, self.rate, rate)[: len(wave)].T
            unheard = wave - tracks[0]
            top_shares = split_energy(masks[..., top_band], energy[:, top_band]) / energy[:, top_band].sum(1)
            outputs = tracks[1:] + unheard * per_sample(top_shares, hop, len(wave))

            # Fade in from the last window, and keep back what the next one covers.
            start = outputs[:, : overlap.shape[1]]
            start += np.linspace(1, 0, overlap.shape[1]) * (overlap - start)
            if not is_last:
                outputs, overlap = np.split(outputs, [step], 1)
            own = slice(None if is_last else track.step)

            # Without voiceprints, the tracker's order is all that says who is who.
            speech = split_energy(masks * masks.sum(0), energy)
            all_speech, all_sound = speech.sum(0), energy.sum(1)
            prints = prints.T if prints.size else speech / (all_speech**0.75 + 1e-20)
            prints = prints * all_speech / all_sound  # what is left of noise must not pass for a person
            yield Piece(outputs, masks[:, own], speech[:, own], solo[own], prints[:, own], all_sound[own])


def evaluate(
    separator: Separator,
    data: str | Path,
    cache: str | Path | None = None,
    count: int = 120,
    *,
    noise: Sequence[str | Path] = (),
    snr_db: float = 10,
    reverb: float = 0.0,
) -> dict[str, Any]:
    """SI-SDR improvement in dB beside the ideal binary mask's: on all ready mixtures, or `count` fresh ones of 4 s.

    Recordings from the folders `noise` are added `snr_db` below the speech, and a share `reverb` of the mixtures is
    put in simulated rooms. The targets keep the room and not the noise. All is at the model's rate.
    """
    spectra = separator.window.spectra
    clips = load(read_corpus(data).test_part(), spectra.rate, cache)
    test_set = Mixtures(
        clips,
        spectra,
        n_speakers=separator.speakers,
        batch_size=1,
        seconds=1e9 if clips.first.sources else 4,  # a ready mixture is scored whole
        n_batches=count,
        reverb=reverb,
        noise=load_sounds(read_corpora(noise).test_part(), spectra.rate, cache) if noise else None,
        snr_range_db=(snr_db, snr_db),
    )
    scores = []
    for index in range(test_set.n_batches):
        (waves,) = test_set.waves(index, np.random.default_rng(index))
        mixture, *sources = waves.numpy()

        # The ideal mask gives each bin to its loudest sound, even if that is the noise.
        sounds = torch.tensor(np.stack([*sources, mixture - sum(sources)]))
        ideal_masks = F.one_hot(loudest(spectra.stft(sounds)), len(sounds)).permute(2, 0, 1)
        ideal = spectra.apply_masks(ideal_masks[:-1].float(), waves[0]).numpy()
        ours = separator(mixture, spectra.rate)
        scores.append([si_sdr_improvement(outputs, np.stack(sources), mixture) for outputs in (ours, ideal)])
    ours_db, ideal_db = np.mean(scores, 0).tolist()
    return {"si_sdri": ours_db, "ideal_binary_mask_si_sdri": ideal_db, "mixtures": len(scores)}
