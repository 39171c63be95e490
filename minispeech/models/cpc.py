"""VQ-CPC: discrete speech units from contrastive predictive coding.

van Niekerk, Nortje and Kamper 2020, "Vector-quantized neural networks for acoustic unit discovery in the
ZeroSpeech 2020 challenge". Departures: codes start from data and dead ones are revived; the codebook's averages
are summed over ranks; the steps from one position share their negatives; and, as options, `spherical` puts vectors
on a sphere, `warp` and `gain` disguise each frame, `n_negatives=0` makes every frame of the speaker a negative,
and `spare` excepts the target's neighbours.

Axes: B crops (those of one speaker adjacent), T frames at 50 a second, D code width, K prediction steps,
P = T - K positions that predict.

>>> encoder, criterion = Encoder(channels=64), CPCLoss()
>>> z, c, vq_loss, perplexity = encoder(torch.randn(6, 80, 64))
>>> cpc_loss, accuracy = criterion(z, c, n_speakers=2)
>>> (cpc_loss + vq_loss).backward()
>>> z, c, units = encoder.eval().encode(torch.randn(1, 80, 100))
>>> tuple(units.shape), tuple(accuracy.shape)
((1, 50), (6,))
"""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

__all__ = ["PRESETS", "CPCLoss", "Encoder", "Quantizer", "perplexity"]

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(channels=192, layers=3, z_dim=32, c_dim=96, decay=0.98, spherical=True, warp=0.1, gain=0.4),
    "paper": {},
}


def perplexity(counts: Tensor) -> Tensor:
    """How many equally used codes would give the same entropy."""
    return torch.special.entr(counts / counts.sum()).sum().exp()


class Quantizer(nn.Module):
    """Nearest codes, kept at the moving average of their inputs."""

    embedding: Tensor
    ema_count: Tensor
    ema_weight: Tensor

    def __init__(self, n_codes: int = 512, dim: int = 64, decay: float = 0.999, revive: bool = True) -> None:
        super().__init__()
        if n_codes < 1 or not 0 <= decay < 1:
            raise ValueError("n_codes must be at least 1, and decay from 0 to under 1")
        self.decay, self.revive = decay, revive
        self.register_buffer("embedding", torch.empty(n_codes, dim).uniform_(-1 / 512, 1 / 512))
        self.register_buffer("ema_count", torch.zeros(n_codes))
        self.register_buffer("ema_weight", self.embedding.clone())

    def nearest(self, x: Tensor) -> Tensor:
        rows = x.detach().flatten(0, -2).float()
        with torch.autocast(x.device.type, enabled=False):  # half precision cannot tell near codes apart
            distances = torch.addmm(self.embedding.square().sum(1), rows, self.embedding.T, alpha=-2)  # less ‖x‖²
        return distances.min(1).indices.view(x.shape[:-1])

    def in_use(self) -> Tensor:
        """How many codes have lately had a tenth of the mean use, or more."""
        return (self.ema_count > 0.1 * self.ema_count.mean()).sum()

    def _revive(self, rows: Tensor) -> None:
        """Move each code with under 3% of the mean use onto a random input. At first, that is all of them."""
        picks = rows[torch.randint(len(rows), self.ema_count.shape, device=rows.device)]
        if dist.is_available() and dist.is_initialized():
            dist.broadcast(picks, 0)
        typical = self.ema_count.mean()
        dead = self.ema_count <= 0.03 * typical
        fresh_count = torch.where(typical > 0, 0.5 * typical, 1.0)
        self.ema_count.copy_(torch.where(dead, fresh_count, self.ema_count))
        self.ema_weight.copy_(torch.where(dead[:, None], fresh_count * picks, self.ema_weight))
        self.embedding.copy_(torch.where(dead[:, None], picks, self.embedding))

    def _average(self, totals: Tensor) -> None:
        if dist.is_available() and dist.is_initialized():
            dist.all_reduce(totals)
        self.ema_weight.lerp_(totals[:, :-1], 1 - self.decay)
        n = self.ema_count.lerp_(totals[:, -1], 1 - self.decay).sum()
        self.ema_count.add_(1e-5).mul_(n / (n + 1e-5 * len(totals)))  # no count is ever zero
        self.embedding.copy_(self.ema_weight / self.ema_count[:, None])

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., D) -> the codes with straight-through gradients, the commitment loss, and the perplexity."""
        rows = x.detach().flatten(0, -2)
        if self.training and self.revive:
            self._revive(rows)
        units = self.nearest(rows)
        codes = self.embedding[units].view_as(x)
        totals = rows.new_zeros(len(self.embedding), rows.shape[1] + 1)  # each code's summed inputs, then their count
        totals.index_add_(0, units, F.pad(rows, (0, 1), value=1))
        if self.training:
            self._average(totals)
        return x + (codes - x).detach(), 0.25 * F.mse_loss(x, codes), perplexity(totals[:, -1])


class Encoder(nn.Module):
    """The defaults are the paper's sizes."""

    def __init__(
        self,
        n_mels: int = 80,
        channels: int = 512,
        n_codes: int = 512,
        z_dim: int = 64,
        c_dim: int = 256,
        layers: int = 4,
        decay: float = 0.999,
        revive: bool = True,
        spherical: bool = False,
        warp: float = 0.0,  # in training, the largest stretch of a frame's frequency axis, as a share
        gain: float = 0.0,  # in training, the deviation of a frame's random level, in the features' units
    ) -> None:
        super().__init__()
        self.spherical, self.warp, self.gain = spherical, warp, gain
        self.conv = nn.Conv1d(n_mels, channels, 4, stride=2, padding=1, bias=False)
        linears = [*(nn.Linear(channels, channels, bias=False) for _ in range(layers)), nn.Linear(channels, z_dim)]
        self.layers = nn.Sequential(*(m for linear in linears for m in (nn.LayerNorm(channels), nn.ReLU(), linear)))
        self.quantizer = Quantizer(n_codes, z_dim, decay, revive)
        self.rnn = nn.LSTM(z_dim, c_dim, batch_first=True)

    def _disguise(self, patches: Tensor) -> Tensor:
        """Give each frame's patch (B, T, 4, mels) a voice and level of its own, so that neither predicts anything."""
        bins, shape = torch.arange(patches.shape[3], device=patches.device), (*patches.shape[:2], 1, 1)
        stretch = patches.new_empty(shape).uniform_(-self.warp, self.warp)
        # The lowest third of the mel scale is linear and scales; the rest is logarithmic and shifts.
        source = (bins + stretch * (bins + 2).clamp(max=len(bins) // 3)).clamp(0, len(bins) - 1.001)
        below = source.long().expand(patches.shape)
        warped = torch.lerp(patches.gather(3, below), patches.gather(3, below + 1), source.frac())
        return warped + self.gain * torch.randn_like(stretch)

    def unquantized(self, mels: Tensor) -> Tensor:
        """(B, mels, 2T) -> (B, T, D). Frame t sees mel frames 2t - 1 to 2t + 2."""
        patches = F.pad(mels.mT, (0, 0, 1, 1)).unfold(1, 4, 2).mT
        if self.training and (self.warp or self.gain):
            patches = self._disguise(patches)
        x = self.layers(F.linear(patches.flatten(2), self.conv.weight.mT.flatten(1))).float()  # the convolution
        return F.normalize(x, dim=2) * x.shape[2] ** 0.5 if self.spherical else x

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Quantised vectors z (B, T, D), context c (B, T, c_dim), the commitment loss, and the perplexity."""
        z, vq_loss, perplexity = self.quantizer(self.unquantized(mels))
        return z, self.rnn(z)[0], vq_loss, perplexity

    @torch.no_grad()
    def encode(self, mels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z, c, and the unit ids (B, T)."""
        units = self.quantizer.nearest(self.unquantized(mels))
        z = self.quantizer.embedding[units]
        return z, self.rnn(z)[0], units


class CPCLoss(nn.Module):
    """From c[t], pick z[t + k] out from other frames of the same speaker, so that knowing the voice cannot help."""

    def __init__(
        self, z_dim: int = 64, c_dim: int = 256, n_steps: int = 6, n_negatives: int = 17, spare: int = 0
    ) -> None:
        super().__init__()
        self.n_negatives, self.spare = n_negatives, spare
        self.predictors = nn.ModuleList(nn.Linear(c_dim, z_dim) for _ in range(n_steps))

    def _against_all(self, predicted: Tensor, z: Tensor, crops: int) -> tuple[Tensor, Tensor]:
        """Scores (B, P, K, crops · T) for all the speaker's frames, and where the target is among them (B, P, K, 1)."""
        (batch, frames, dim), steps = z.shape, len(self.predictors)
        scores = (predicted.reshape(batch // crops, -1, dim) @ z.reshape(batch // crops, -1, dim).mT).float()
        future = torch.arange(1, frames, device=z.device).unfold(0, steps, 1)[..., None]
        true = future + frames * torch.arange(crops, device=z.device)[:, None, None, None]  # the same for each speaker
        if self.spare:  # a target's neighbours are mostly the same phone, which should not be told from itself
            columns = torch.arange(crops * frames, device=z.device)
            near = (columns != true) & ((columns - true).abs() <= self.spare) & (columns // frames == true // frames)
            scores = scores - 1e4 * near.flatten(0, 2)
        return scores.view(*predicted.shape[:3], -1), true.repeat(batch // crops, 1, 1, 1)

    def _against_drawn(
        self, predicted: Tensor, z: Tensor, crops: int, negatives: tuple[Tensor, Tensor] | None
    ) -> tuple[Tensor, Tensor]:
        """Scores (B, P, K, 1 + negatives), the target first. The K steps share a draw, so K times fewer are fetched."""
        (batch, positions, steps, _), frames = predicted.shape, z.shape[1]
        own = torch.arange(batch, device=z.device)[:, None, None]
        future = torch.arange(1, frames, device=z.device).unfold(0, steps, 1)  # (P, K)
        if negatives:
            crop, frame = (index.permute(1, 3, 0, 2).flatten(2) for index in negatives)
        else:
            shape, choices = (batch, positions, self.n_negatives), max(frames - steps - 2 * self.spare, 1)
            crop = torch.randint(crops, shape, device=z.device)
            frame = (future[:, -1:] + self.spare + 1 + torch.randint(choices, shape, device=z.device)) % frames
        rows = torch.cat([own * frames + future, (own - own % crops + crop % crops) * frames + frame], 2)
        scores = (predicted @ z.flatten(0, 1).index_select(0, rows.flatten()).unflatten(0, rows.shape).mT).float()
        true, false = scores[..., :steps].diagonal(0, 2, 3), scores[..., steps:]
        false = false.unflatten(3, (steps, -1)).diagonal(0, 2, 3).mT if negatives else false
        return torch.cat([true[..., None], false], 3), rows.new_zeros(batch, positions, steps, 1)

    def forward(
        self, z: Tensor, c: Tensor, n_speakers: int = 1, negatives: tuple[Tensor, Tensor] | None = None
    ) -> tuple[Tensor, Tensor]:
        """The loss, and the accuracy of each step (K,); a tie is wrong.

        `negatives` fixes the draw: crop and frame indices into z, each (K, B, negatives, P).
        """
        crops, context = len(z) // n_speakers, c[:, : z.shape[1] - len(self.predictors)].contiguous()
        weight, bias = (torch.cat(parts) for parts in zip(*(p.parameters() for p in self.predictors), strict=True))
        scale = z.shape[2] ** -0.5
        predicted = F.linear(context, scale * weight, scale * bias).unflatten(2, (-1, z.shape[2]))  # (B, P, K, D)
        if negatives or self.n_negatives:
            scores, true = self._against_drawn(predicted, z, crops, negatives)
        else:
            scores, true = self._against_all(predicted, z, crops)
        with torch.no_grad():
            rivals = scores.scatter(3, true, -torch.inf).amax(3, keepdim=True)
            accuracy = (scores.gather(3, true) > rivals).float().mean((0, 1, 3))
        return F.cross_entropy(scores.flatten(0, 2), true.flatten()), accuracy
