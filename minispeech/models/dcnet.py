"""Deep clustering: an embedding for each time-frequency bin, its losses, and the k-means that makes masks of it.

Hershey et al. 2016, "Deep clustering: discriminative embeddings for segmentation and separation"; the whitened
loss is from Wang, Le Roux and Hershey 2018. Departures: features are standardised inside the model, and
`residual` stacks pre-norm residual recurrent layers on a linear input layer.

Axes: B batch, T frames, F bins, N = T·F, D embedding width, K speakers.

>>> model, features = DCNet(hidden=32), torch.randn(2, 20, 129)
>>> embeddings, loudest = model(features), torch.randint(2, (2, 20, 129))
>>> affinity_loss(embeddings, loudest, torch.ones(2, 20, 129)).backward()
>>> tuple(cluster(embeddings[0].detach(), torch.ones(20 * 129), n_speakers=2).shape)
(2, 2580)
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

__all__ = ["PRESETS", "DCNet", "affinity_loss", "cluster", "whitened_loss"]

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(hidden=96, layers=2, embedding_dim=6, dropout=0.0, activation="none", residual=True),
    "paper": {},
}
RNNS = {"lstm": nn.LSTM, "gru": nn.GRU, "rnn": nn.RNN}
ACTIVATIONS = {"tanh": nn.Tanh, "sigmoid": nn.Sigmoid, "none": nn.Identity}


def recur(rnn: nn.Module, x: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return rnn(x)[0]
    packed = pack_padded_sequence(x, lengths.cpu(), batch_first=True, enforce_sorted=False)
    return pad_packed_sequence(rnn(packed)[0], batch_first=True, total_length=x.shape[1])[0]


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
    ) -> None:
        super().__init__()
        if rnn not in RNNS or activation not in ACTIVATIONS:
            raise ValueError(f"rnn is one of {', '.join(RNNS)}; activation is one of {', '.join(ACTIVATIONS)}")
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
        self.embed = nn.Linear(width, n_bins * embedding_dim)
        self.activation = ACTIVATIONS[activation]()

    def forward(self, features: Tensor | PackedSequence, lengths: Tensor | None = None) -> Tensor:
        """Log magnitudes (B, T, F), (T, F) or packed -> unit embeddings (B, N, D). No frame past `lengths` is heard."""
        if isinstance(features, PackedSequence):
            features, lengths = pad_packed_sequence(features, batch_first=True)
        x = (features.reshape(-1, *features.shape[-2:]) - self.mean) / self.std
        if self.residual:
            x = self.input(x)
            for rnn, norm in zip(self.rnns, self.norms, strict=False):
                x = x + self.dropout(recur(rnn, norm(x), lengths))
            x = self.norms[-1](x)
        else:
            x = self.dropout(recur(self.rnn, x, lengths))
        # Held as (B, D, N): sums over a short last axis are several times slower.
        v = self.activation(self.embed(x)).float().view(len(x), x.shape[1] * len(self.mean), -1).mT.contiguous()
        return (v * (v.square().sum(1, keepdim=True) + 1e-24).rsqrt()).mT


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
    y = F.one_hot(target_index.reshape(len(embeddings), -1), n_speakers).float()
    with torch.autocast(embeddings.device.type, enabled=False):
        weighted = embeddings.mT * w
        return weighted @ embeddings, weighted @ y, (w @ y)[:, 0]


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


@torch.no_grad()
def cluster(embeddings: Tensor, weights: Tensor, n_speakers: int, sharpness: float = 6.0, seed: int = 0) -> Tensor:
    """(N, D) with weights (N,) -> masks (K, N) that sum to 1, by k-means. Infinite `sharpness` gives hard masks.

    Four k-means++ starts run side by side on bins drawn in proportion to their weight, and the tightest wins.
    """
    generator = torch.Generator().manual_seed(seed)
    points = embeddings.cpu()[torch.multinomial(weights.cpu() + 1e-20, 3000, True, generator=generator)]
    centres = points[:4, None]  # (starts, K, D)

    def distances() -> Tensor:  # squared, (starts, K, points); the points have unit length
        return (centres.square().sum(2, keepdim=True) - 2 * centres @ points.T + 1).clamp(min=0)

    for _ in range(1, n_speakers):
        centres = torch.cat(
            [centres, points[torch.multinomial(distances().amin(1) + 1e-12, 1, generator=generator)]], 1
        )
    for _ in range(12):
        members = F.one_hot(distances().min(1).indices, n_speakers).mT.float()
        centres = (members @ points + 1e-6 * centres) / (members.sum(2, keepdim=True) + 1e-6)
    best = centres[distances().amin(1).sum(1).argmin()].to(embeddings)
    closeness = best @ embeddings.T - 0.5 * best.square().sum(1, keepdim=True)
    if sharpness == torch.inf:
        return F.one_hot(closeness.max(0).indices, n_speakers).T.float()
    spread = torch.pdist(best.cpu()).square().mean().item() / 2  # so that a bin at a centre always gets the same mask
    return (sharpness * closeness / max(spread, 1e-6)).softmax(0)
