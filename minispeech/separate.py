"""Speaker separation from a checkpoint, for recordings of any length, and its scores."""

import itertools
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from . import audio, upstream
from .data import mixtures
from .data.corpus import read_corpus
from .data.mixtures import Spectra, bin_weights, loudest
from .errors import InputError
from .features import istft
from .metrics import si_sdr_improvement
from .models.dcnet import DCNet, cluster
from .pictures import save_picture

__all__ = ["Separator", "evaluate"]

WINDOW_S, OVERLAP_S, ANCHOR_S = 4.1, 0.75, 1.0
MAX_SPEAKERS = 6  # every order of the outputs is tried in each window


def masks_of(
    embeddings: Tensor, spectrum: Tensor, loss: str, speakers: int, hard: bool = False, seed: int = 0
) -> Tensor:
    """(T·F, D) and complex (T, F) -> (speakers, T, F)."""
    return cluster(embeddings, bin_weights(spectrum, loss).flatten(), speakers, hard, seed).unflatten(1, spectrum.shape)


def apply_masks(masks: Tensor, mixture: Tensor, spectra: Spectra) -> np.ndarray:
    """(speakers, T, F) and (samples,) -> (speakers, samples)."""
    spectrum = spectra.stft(mixture) * masks
    # One more frame with the last mask, so that no sample lies only under the thin edge of a window.
    tail = spectra.stft(F.pad(mixture, (0, spectra.hop)))[-1:] * masks[:, -1:]
    return istft(torch.cat([spectrum, tail], 1), spectra.hop, len(mixture)).cpu().numpy()


class Separator:
    """`Separator("RUN/best.pt")(wave, rate)` gives (speakers, samples) at the same rate, length and level."""

    def __init__(
        self, path: str | Path, device: str = "cpu", *, speakers: int | None = None, hard: bool = False, seed: int = 0
    ) -> None:
        if speakers is not None and not 2 <= speakers <= MAX_SPEAKERS:
            raise InputError(f"cannot separate {speakers} speakers; give 2 to {MAX_SPEAKERS}")
        state = upstream.load(path, "dcnet")
        self._model, self._device = DCNet(**state["config"]["model"]).to(device).eval(), device
        self._model.load_state_dict(state["model"])
        self._spectra = Spectra(**state["config"]["features"])
        self._loss = state["config"]["loss"]
        self._hard = hard
        self._seed = seed
        self.speakers: int = speakers or state["config"]["n_speakers"]
        self.rate = self._spectra.rate

    @torch.no_grad()
    def _analyse(self, wave: np.ndarray) -> tuple[Tensor, Tensor, Tensor]:
        spectrum = self._spectra.stft(torch.from_numpy(wave).to(self._device))
        embeddings = self._model(self._spectra.features(spectrum))[0]
        return spectrum, embeddings, masks_of(embeddings, spectrum, self._loss, self.speakers, self._hard, self._seed)

    def _chunks(self, waves: Iterable[np.ndarray], masks_out: list[np.ndarray] | None) -> Iterator[np.ndarray]:
        """Separate overlapping windows at the model's rate, keeping each speaker on one output.

        Embeddings of different windows cannot be compared. So each window is heard after an anchor for each
        speaker, the second of the mixture so far that is most theirs, and its outputs are ordered to agree with
        what the anchors and the overlap gave before. Silence displaces no anchor.
        """
        hop = self._spectra.hop
        size, overlap, anchor = (int(seconds * self.rate) // hop * hop for seconds in (WINDOW_S, OVERLAP_S, ANCHOR_S))
        anchors = np.zeros((self.speakers, self.speakers, anchor), np.float32)
        merits = np.full(self.speakers, -np.inf)
        tail = np.zeros((self.speakers, 0), np.float32)
        fade = np.linspace(0, 1, overlap, dtype=np.float32)
        orders = [list(order) for order in itertools.permutations(range(self.speakers))]
        for window, last in audio.windows(waves, size, size - overlap):
            known = np.concatenate([*anchors, tail], 1) if tail.size else tail  # outputs sum to the mixture
            lead = known.shape[1] - tail.shape[1]
            wave = np.concatenate([known[:, :lead].sum(0), window])
            masks = self._analyse(wave)[2]
            outputs = apply_masks(masks, torch.from_numpy(wave).to(self._device), self._spectra)
            agreement = known @ outputs[:, : known.shape[1]].T
            order = max(orders, key=lambda order: agreement[range(self.speakers), order].sum())
            outputs = outputs[order, lead:]
            if tail.size:
                outputs[:, :overlap] = tail + fade * (outputs[:, :overlap] - tail)
            if masks_out is not None:
                end = None if last else (lead + size - overlap) // hop
                masks_out.append(masks[order, lead // hop : end].cpu().numpy())
            for start in range(0, outputs.shape[1] - anchor + 1, anchor // 2):
                piece = outputs[:, start : start + anchor]
                presence = np.sqrt(np.square(piece).reshape(self.speakers, -1, hop).sum(2)).sum(1)
                merit = presence - 0.5 * (presence.sum() - presence)
                anchors[merit > merits], merits = piece, np.maximum(merit, merits)
            tail = outputs[:, size - overlap :]
            yield (outputs if last else outputs[:, : size - overlap]).T

    def stream(
        self, waves: Iterable[np.ndarray], rate: int, masks: list[np.ndarray] | None = None
    ) -> Iterator[np.ndarray]:
        """Blocks of a recording in, blocks (samples, speakers) out, in constant memory. Masks are added to `masks`."""
        owed = 0

        def counted() -> Iterator[np.ndarray]:
            nonlocal owed
            for wave in waves:
                owed += len(wave)
                yield audio.mono(audio.as_wave(wave, rate))

        for block in audio.resampled(self._chunks(audio.resampled(counted(), rate, self.rate), masks), self.rate, rate):
            block = block[:owed]  # resampling twice rounds the length up
            owed -= len(block)
            yield block

    def __call__(self, wave: np.ndarray, rate: int) -> np.ndarray:
        return np.concatenate(list(self.stream([wave], rate))).T

    def picture(self, path: str | Path, wave: np.ndarray, rate: int) -> None:
        """Draw the first window: spectrogram, masks, and the embeddings' principal components as colours."""
        window = audio.mono(audio.as_wave(wave, rate))[: int(WINDOW_S * rate)]
        draw(Path(path), *self._analyse(audio.resample(window, rate, self.rate)))


def draw(path: Path, spectrum: Tensor, embeddings: Tensor, masks: Tensor) -> None:
    magnitude = spectrum.abs()
    shade = (1 + torch.log10(magnitude / (magnitude.max() + 1e-20) + 1e-3) / 3).clamp(0, 1)  # 60 dB from black to white
    centred = embeddings - embeddings.mean(0)
    components = centred @ torch.linalg.eigh((centred.T @ centred).cpu())[1][:, -3:].to(centred)
    colours = F.pad(torch.sigmoid(1.5 * components / (components.std(0) + 1e-9)), (0, 3 - components.shape[1]))
    save_picture(path, shade, *(masks * shade), colours.unflatten(0, magnitude.shape) * shade[..., None])


def evaluate(
    separator: Separator, data: str | Path, cache: str | Path | None = None, count: int = 120
) -> dict[str, Any]:
    """SI-SDR improvement in dB beside the ideal binary mask's: on all ready mixtures, or `count` fresh ones of 4 s."""
    corpus, spectra, scores = read_corpus(data), separator._spectra, []
    clips = mixtures.load(replace(corpus, utterances=corpus.test_part()), spectra.rate, cache)
    given = bool(clips.utterances[0].sources)
    seconds, count = (1e9, len(clips)) if given else (4.0, count)
    source = mixtures.Mixtures(clips, spectra, separator.speakers, 1, seconds, n_batches=count)
    for index in range(len(source)):
        (waves,) = source.waves(index, np.random.default_rng(index))
        ideal = F.one_hot(loudest(spectra.stft(waves[1:])), separator.speakers).permute(2, 0, 1)
        estimates = separator(waves[0].numpy(), spectra.rate), apply_masks(ideal, waves[0], spectra)
        scores.append([si_sdr_improvement(estimate, waves[1:].numpy(), waves[0].numpy()) for estimate in estimates])
    ours_db, ideal_db = np.mean(scores, 0).tolist()
    return dict(si_sdri=ours_db, ideal_binary_mask_si_sdri=ideal_db, mixtures=len(scores))
