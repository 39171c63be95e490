"""Deep clustering: an embedding for each time-frequency bin, its losses, and the k-means that makes masks of it.

Hershey et al. 2016, "Deep clustering: discriminative embeddings for segmentation and separation". The whitened
loss is from Wang, Le Roux and Hershey 2018, and training through the clustering from Isik et al. 2016.
Departures: features are standardised inside the model; `residual` stacks pre-norm residual recurrent layers on a
linear input layer; and `pitches` adds convolutions over candidate pitches round those layers.

Axes: B batch, T frames, F bins, N = T·F, D embedding width, K speakers, P candidate pitches.

>>> model, sources = DCNet(**PRESETS["small"]), torch.randn(2, 2, 20, 129, dtype=torch.cfloat)
>>> embeddings = model(sources.sum(1).abs().log())
>>> classic = affinity_loss(embeddings, sources.abs().argmax(1), torch.ones(2, 20, 129))
>>> kmeans_loss(embeddings, sources.sum(1), sources).backward()
>>> tuple(cluster(embeddings[0].detach(), torch.ones(20 * 129), n_speakers=2).shape)
(2, 2580)
"""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

__all__ = ["PRESETS", "DCNet", "affinity_loss", "cluster", "kmeans_loss", "whitened_loss"]

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(hidden=64, layers=1, embedding_dim=6, dropout=0.0, activation="none", residual=True, pitches=64),
    "paper": {},
}
RNNS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
ACTIVATIONS = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "none": nn.Identity}
SHARPNESS = 6.0  # of soft masks: the logit of a bin that lies on a centre


def recur(rnn: nn.Module, x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return rnn(x)[0]
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed)[0], batch_first=True, total_length=x.shape[1])[0]


class Harmonics(nn.Module):
    """The spectrum as candidate pitches see it. One small kernel then serves every voice, high or low.

    `read` gathers each candidate's harmonics and the valleys between them. `write` gives each candidate and each
    broad band a vector, and spreads those over the bins through learnt combs and triangles.
    """

    gather: Tensor
    BANDS, PROBES, LOW_HZ, HIGH_HZ = 24, 16, 62, 380  # a probe lies at every half of a harmonic

    def __init__(self, n_bins: int, rate: int, pitches: int, channels: int, width: int, dim: int) -> None:
        super().__init__()
        hz, bin_hz = torch.linspace(0, rate / 2, n_bins), rate / 2 / (n_bins - 1)
        f0_hz = torch.logspace(math.log10(self.LOW_HZ), math.log10(self.HIGH_HZ), pitches)[:, None]
        probes_hz = (f0_hz * torch.arange(1, self.PROBES + 1) / 2).flatten()
        self.register_buffer("gather", (1 - (hz[:, None] - probes_hz).abs() / bin_hz).clamp(min=0), persistent=False)
        combs = 0.3 * torch.cos(2 * math.pi * hz / f0_hz) * torch.exp(-hz / f0_hz / 12) * (hz > f0_hz / 2)
        band_at = (self.BANDS - 1) * torch.log1p(hz / 500) / math.log1p(rate / 1000)
        triangles = (1 - (band_at - torch.arange(self.BANDS)[:, None]).abs()).clamp(min=0)
        self.spread = nn.Parameter(torch.cat([combs, triangles]))  # (P + bands, F)
        self.input, self.positions = nn.Linear(self.PROBES, channels), nn.Parameter(torch.zeros(pitches, channels))
        self.convs = nn.ModuleList(nn.Conv2d(channels, channels, 3, padding=1) for _ in range(4))
        self.narrow, self.summary = nn.Linear(channels, 4), nn.Linear(4 * pitches, width)
        self.to_pitches, self.to_bands = nn.Linear(width, pitches * dim), nn.Linear(width, self.BANDS * dim)
        self.widen, self.gate, self.own = nn.Linear(dim, channels), nn.Linear(channels, dim), nn.Linear(channels, dim)

    @staticmethod
    def convolve(convs: Any, grid: Tensor, mask: Tensor | None) -> Tensor:
        for conv in convs:
            heard = grid.relu() if mask is None else grid.relu() * mask
            grid = grid + conv(heard.permute(0, 3, 1, 2)).permute(0, 2, 3, 1)
        return grid

    def read(self, features: Tensor, mask: Tensor | None) -> tuple[Tensor, Tensor]:
        """Log magnitudes (B, T, F) -> the grid (B, T, P, channels), and its summary (B, T, width)."""
        probes = ((2 * torch.exp(0.4 * features) - 1.5) @ self.gather).unflatten(2, (-1, self.PROBES))
        grid = self.convolve(self.convs[:2], self.input(probes) + self.positions, mask)
        return grid, self.summary(self.narrow(grid).relu().flatten(2))

    def write(self, grid: Tensor, context: Tensor, mask: Tensor | None) -> Tensor:
        """The grid and the recurrent layers' output (B, T, width) -> vectors (B, D, T, F)."""
        voices = self.to_pitches(context).unflatten(2, (grid.shape[2], -1))  # whose each pitch would be
        grid = self.convolve(self.convs[2:], grid + self.widen(voices), mask)
        bands = self.to_bands(context).unflatten(2, (self.BANDS, -1))
        vectors = torch.cat([voices * self.gate(grid).relu() + self.own(grid), bands], 2)
        return vectors.permute(0, 3, 1, 2).contiguous() @ self.spread


class DCNet(nn.Module):
    """The defaults are the paper's sizes."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        n_bins: int = 129,
        rnn: str = "lstm",
        hidden: int = 600,  # in each direction
        layers: int = 2,
        embedding_dim: int = 20,
        dropout: float = 0.5,
        bidirectional: bool = True,
        activation: str = "tanh",
        residual: bool = False,
        pitches: int = 0,  # candidates in `Harmonics`, which needs `residual` and a mean power near 1; 0 is off
        pitch_channels: int = 16,
        rate: int = 8000,  # of the audio, in Hz; only `pitches` needs it
    ) -> None:
        super().__init__()
        if rnn not in RNNS or activation not in ACTIVATIONS:
            raise ValueError(f"rnn is one of {', '.join(RNNS)}; activation is one of {', '.join(ACTIVATIONS)}")
        if pitches and not residual:
            raise ValueError("pitches needs residual")
        width = hidden * (1 + bidirectional)
        shared = dict[str, Any](batch_first=True, bidirectional=bidirectional)
        self.residual = residual
        self.register_buffer("mean", torch.zeros(n_bins))
        self.register_buffer("std", torch.ones(n_bins))
        if residual:
            self.input = nn.Linear(n_bins, width)
            self.rnns = nn.ModuleList(RNNS[rnn](width, hidden, **shared) for _ in range(layers))
            self.norms = nn.ModuleList(nn.LayerNorm(width) for _ in range(layers + 1))
        else:
            self.rnn = RNNS[rnn](n_bins, hidden, layers, dropout=dropout * (layers > 1), **shared)
        self.dropout = nn.Dropout(dropout)
        self.harmonics = Harmonics(n_bins, rate, pitches, pitch_channels, width, embedding_dim) if pitches else None
        if not pitches:
            self.embed = nn.Linear(width, n_bins * embedding_dim)
        self.activation = ACTIVATIONS[activation]()

    def _stack(self, x: Tensor, lengths: Tensor | None) -> Tensor:
        for rnn, norm in zip(self.rnns, self.norms, strict=False):
            x = x + self.dropout(recur(rnn, norm(x), lengths))
        return self.norms[-1](x)

    def forward(self, features: Tensor | PackedSequence, lengths: Tensor | None = None) -> Tensor:
        """Log magnitudes (B, T, F), (T, F) or packed -> unit embeddings (B, N, D). No frame past `lengths` is heard."""
        if isinstance(features, PackedSequence):
            features, lengths = pad_packed_sequence(features, batch_first=True)
        features = features.reshape(-1, *features.shape[-2:])
        x = (features - self.mean) / self.std
        if self.harmonics:
            frames = torch.arange(x.shape[1], device=x.device)
            mask = None if lengths is None else (frames < lengths.to(x.device)[:, None])[..., None, None]
            grid, summary = self.harmonics.read(features, mask)
            v = self.harmonics.write(grid, self._stack(self.input(x) + summary, lengths), mask).flatten(2)
        else:
            x = self._stack(self.input(x), lengths) if self.residual else self.dropout(recur(self.rnn, x, lengths))
            v = self.embed(x).view(len(x), features[0].numel(), -1).mT.contiguous()
        v = self.activation(v).float()  # held as (B, D, N): sums over a short last axis are several times slower
        return (v * ((v * v).sum(1, keepdim=True) + 1e-24).rsqrt()).mT


def _moments(
    embeddings: Tensor, target_index: Tensor, weights: Tensor, n_speakers: int
) -> tuple[Tensor, Tensor, Tensor]:
    """VᵀWV (B, D, D), VᵀWY (B, D, K) and the diagonal of YᵀWY (B, K). Nothing N × N is formed."""
    if target_index.shape != weights.shape or target_index.numel() != embeddings[..., 0].numel():
        raise ValueError(
            f"targets {tuple(target_index.shape)} and weights {tuple(weights.shape)} do not fit embeddings "
            f"{tuple(embeddings.shape)}"
        )
    w = weights.reshape(len(embeddings), 1, -1).float()
    n_speakers = n_speakers if n_speakers > 0 else int(target_index.max()) + 1
    y = w.new_zeros(len(w), n_speakers, w.shape[2]).scatter_(1, target_index.reshape(w.shape), 1).mT
    with torch.autocast(embeddings.device.type, enabled=False):
        weighted = embeddings.mT * w
        vv = weighted @ embeddings.detach()  # it is symmetric, so one side's gradient gives the other's
        return vv + (vv - vv.detach()).mT, weighted @ y, (w @ y)[:, 0]


def affinity_loss(embeddings: Tensor, target_index: Tensor, vad_mask: Tensor, n_speakers: int = -1) -> Tensor:
    """‖VVᵀ - YYᵀ‖² over the active bins, divided by their number. Targets and mask are (B, T, F) or (T, F)."""
    vv, vy, yy = _moments(embeddings, target_index, vad_mask, n_speakers)
    return (vv.square().sum() + yy.square().sum() - 2 * vy.square().sum()) / yy.sum().clamp(min=1)


def whitened_loss(embeddings: Tensor, target_index: Tensor, weights: Tensor, n_speakers: int = -1) -> Tensor:
    """K - tr((VᵀV)⁻¹ VᵀY (YᵀY)⁻¹ YᵀV) with weighted bins: the share of the labels that no linear map of V explains."""
    vv, vy, yy = _moments(embeddings, target_index, weights, n_speakers)
    total = yy.sum(1)[:, None, None] + 1e-12
    solved = torch.linalg.solve_ex(vv / total + 1e-4 * torch.eye(vv.shape[1], device=vv.device), vy / total)[0]
    return ((yy > 0).sum(1) - (solved * vy / yy[:, None].clamp(min=1e-12)).sum((1, 2))).mean()


def kmeans_loss(embeddings: Tensor, mixture: Tensor, sources: Tensor) -> Tensor:
    """The error, in bels, of the masks that k-means gives, plus a tenth of `whitened_loss` to get it started.

    `mixture` (B, T, F) and `sources` (B, K, T, F) are complex spectra, zero on padding. K-means starts from the
    true speakers and drifts to the clusters that the embeddings really have, so the order needs no search.
    """
    v, x, s = embeddings.mT, mixture.flatten(1)[:, None], sources.flatten(2)  # (B, D, N), (B, 1, N), (B, K, N)
    mixture_power, source_power = (z.real.square() + z.imag.square() for z in (x, s))
    weights, loudest = mixture_power.sqrt(), source_power.max(1, keepdim=True).indices
    members = torch.zeros_like(source_power).scatter_(1, loudest, 1)
    with torch.autocast(v.device.type, enabled=False):
        for _ in range(4):
            members = (20 * F.normalize((members * weights) @ v.detach().mT, dim=2) @ v.detach()).softmax(1)
        masks = (SHARPNESS * F.normalize(v @ (members * weights).mT, dim=1).mT @ v).softmax(1)
    energy = source_power.sum(2)
    error = energy + (masks * (masks * mixture_power - 2 * (s.real * x.real + s.imag * x.imag))).sum(2)  # ‖mx - s‖²
    floor = 1e-3 * mixture_power.sum(2) + 1e-12  # so that a silent source cannot outweigh the rest
    bels = ((error + floor) / (energy + floor)).log10().mean()
    return bels + 0.1 * whitened_loss(embeddings, loudest, weights, s.shape[1])


@torch.no_grad()
def cluster(embeddings: Tensor, weights: Tensor, n_speakers: int, hard: bool = False, seed: int = 0) -> Tensor:
    """(N, D) with weights (N,) -> masks (K, N) that sum to 1, by k-means on the sphere.

    Four k-means++ starts run side by side on bins drawn in proportion to their weight, and the tightest wins.
    """
    generator = torch.Generator().manual_seed(seed)
    points = embeddings.cpu()[torch.multinomial(weights.cpu() + 1e-20, 3000, True, generator=generator)]
    centres = points[:4, None]  # (starts, K, D)
    for _ in range(1, n_speakers):
        distances = (1 - (centres @ points.T).amax(1)).clamp(min=1e-12)
        centres = torch.cat([centres, points[torch.multinomial(distances, 1, generator=generator)]], 1)
    for _ in range(12):
        members = F.one_hot((centres @ points.T).max(1).indices, n_speakers).mT.float()
        centres = F.normalize(members @ points + 1e-6 * centres, dim=2)
    closeness = centres[(centres @ points.T).amax(1).sum(1).argmax()].to(embeddings) @ embeddings.T
    return F.one_hot(closeness.max(0).indices, n_speakers).T.float() if hard else (SHARPNESS * closeness).softmax(0)
