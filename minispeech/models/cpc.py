"""VQ-CPC: discrete speech units from contrastive predictive coding.

An encoder turns each short stretch of a mel spectrogram into a vector, and the nearest code of a codebook replaces
it: that is z[t]. An LSTM sums up z[..t] in a context c[t], from which the model must pick z[t + k] out from other
frames of the same speaker. The voice cannot help with that, so the codes come to stand for what is said.

The model is from van Niekerk, Nortje and Kamper 2020, "Vector-quantized neural networks for acoustic unit discovery
in the ZeroSpeech 2020 challenge". Equation numbers are those of the two papers that it joins:
  [CPC] van den Oord, Li and Vinyals 2018, "Representation Learning with Contrastive Predictive Coding"
  [VQ]  van den Oord, Vinyals and Kavukcuoglu 2017, "Neural Discrete Representation Learning"

Departures:
- Codes start from data, and dead ones are revived. `revive=False` turns that off.
- Each prediction draws its negatives' crops afresh, where upstream shares that draw among a step's predictions.
- In distributed training, the codebook's averages are taken over all ranks.
Options, which the `small` preset and its recipe use:
- `spherical` puts the encoder's vectors on a sphere.
- `warp` and `gain` augment each frame's frequency axis and level.
- `n_negatives=0` makes all of the speaker's frames in the batch negatives, and `spare` excepts a target's neighbours.

Axes: B crops (those of one speaker adjacent), M mels, T frames at 50 a second, D code width, K prediction steps,
P = T - K positions that predict, N negatives.

>>> encoder, criterion = Encoder(channels=64), CPCLoss()
>>> z, c, vq_loss, perplexity = encoder(torch.randn(6, 80, 64))
>>> cpc_loss, accuracy = criterion(z, c, n_speakers=2)
>>> (cpc_loss + vq_loss).backward()
>>> z, c, units = encoder.encode(torch.randn(1, 80, 100))
>>> tuple(units.shape), tuple(accuracy.shape)
((1, 50), (6,))
"""

import math
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

PRESETS: dict[str, dict[str, Any]] = {
    "small": dict(channels=192, layers=3, z_dim=32, c_dim=96, decay=0.98, spherical=True, warp=0.1, gain=0.4),
    "paper": {},
}

COMMITMENT_WEIGHT = 0.25  # β in [VQ] eq. 3
FIRST_CODE_RANGE = 1 / 512  # codes start uniform within this of zero
COUNT_SMOOTHING = 1e-5  # added to every code's count, so that none is ever zero
# A code's use, as a share of the mean use:
IN_USE_SHARE = 0.1  # above this it is reported as in use
DEAD_SHARE = 0.03  # at this or under it is revived
REVIVED_SHARE = 0.5  # and it starts again from this


# ---- The paper's method ----


class Encoder(nn.Module):
    """Mels to units and their context. The defaults are the paper's sizes."""

    def __init__(
        self,
        n_mels: int = 80,
        channels: int = 512,
        n_codes: int = 512,
        z_dim: int = 64,
        c_dim: int = 256,
        layers: int = 4,
        decay: float = 0.999,  # of the codebook's moving averages
        revive: bool = True,
        spherical: bool = False,
        warp: float = 0.0,  # in training, the largest stretch of a frame's frequency axis, as a share
        gain: float = 0.0,  # in training, the deviation of a frame's random level, in the features' units
    ) -> None:
        super().__init__()
        if warp or gain:
            self.conv: nn.Conv1d = AugmentedConv(n_mels, channels, warp=warp, gain=gain)
        else:
            self.conv = nn.Conv1d(n_mels, channels, kernel_size=4, stride=2, padding=1, bias=False)
        self.layers = nn.Sequential()
        for _ in range(layers):
            self.layers += nn.Sequential(nn.LayerNorm(channels), nn.ReLU(), nn.Linear(channels, channels, bias=False))
        self.layers += nn.Sequential(nn.LayerNorm(channels), nn.ReLU(), nn.Linear(channels, z_dim))
        onto_sphere = nn.RMSNorm(z_dim, eps=1e-12, elementwise_affine=False)  # so that codes differ in direction alone
        self.normalize = onto_sphere if spherical else nn.Identity()
        self.quantizer = Quantizer(n_codes, z_dim, decay=decay, revive=revive)
        self.rnn = nn.LSTM(z_dim, c_dim, batch_first=True)

    def unquantized(self, mels: Tensor) -> Tensor:
        """Mels (B, M, 2T) -> the vectors before quantising (B, T, D). Frame t sees mel frames 2t - 1 to 2t + 2."""
        x = self.conv(mels).mT  # (B, T, channels)
        x = self.layers(x)  # (B, T, D)
        x = x.to(self.quantizer.embedding.dtype)  # back to full precision, under autocast
        return self.normalize(x)

    def forward(self, mels: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Mels (B, M, 2T) -> codes z (B, T, D), context c (B, T, c_dim), the commitment loss, and the perplexity."""
        x = self.unquantized(mels)
        z, vq_loss, batch_perplexity = self.quantizer(x)
        c, _ = self.rnn(z)
        return z, c, vq_loss, batch_perplexity

    @torch.no_grad()
    def encode(self, mels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """z, c, and the unit ids (B, T). In either mode, nothing is augmented and no code moves."""
        was_training, self.conv.training = self.conv.training, False
        units = self.quantizer.nearest(self.unquantized(mels))
        self.conv.training = was_training
        z = self.quantizer.embedding[units]
        c, _ = self.rnn(z)
        return z, c, units


class Quantizer(nn.Module):
    """Replaces each vector by its nearest code. No gradient trains the codes: each is a moving mean of its inputs."""

    embedding: Tensor  # (codes, D): the codebook, e in [VQ]
    ema_count: Tensor  # (codes,): the moving average of how many inputs chose each code
    ema_weight: Tensor  # (codes, D): the moving average of their sum

    def __init__(self, n_codes: int = 512, dim: int = 64, decay: float = 0.999, revive: bool = True) -> None:
        super().__init__()
        if n_codes < 1 or not 0 <= decay < 1:
            raise ValueError("n_codes must be at least 1, and decay from 0 to under 1")
        self.decay = decay
        self.revive = revive
        self.register_buffer("embedding", torch.empty(n_codes, dim).uniform_(-FIRST_CODE_RANGE, FIRST_CODE_RANGE))
        self.register_buffer("ema_count", torch.zeros(n_codes))
        self.register_buffer("ema_weight", self.embedding.clone())

    def nearest(self, x: Tensor) -> Tensor:
        """(..., D) -> the id of the nearest code (...): [VQ] eq. 2."""
        x = x.detach().to(self.embedding.dtype)
        with torch.autocast(x.device.type, enabled=False):  # half precision cannot tell near codes apart
            # ‖x - e‖² without ‖x‖², which is the same for every code: ‖e‖² - 2 x·e
            distances = F.linear(-2 * x, self.embedding, bias=self.embedding.square().sum(1))  # (..., codes)
        return distances.min(-1).indices

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """(..., D) -> the codes (..., D), the commitment loss, and the perplexity. In training the codebook moves."""
        rows = x.detach().flatten(0, -2)  # (rows, D)
        if self.training and self.revive:
            self._revive_dead_codes(rows)

        units = self.nearest(rows)
        codes = self.embedding[units].view_as(x)
        counts = units.bincount(minlength=len(self.embedding)).to(self.ema_count)  # how many rows chose each code
        batch_perplexity = perplexity(counts)
        if self.training:
            sums = torch.zeros_like(self.ema_weight).index_add(0, units, rows)
            self._update_codebook(counts, sums)

        commitment_loss = COMMITMENT_WEIGHT * F.mse_loss(x, codes)  # the last term of [VQ] eq. 3
        z = codes + (x - x.detach())  # straight through: exactly the codes' values, with the gradient going to x
        return z, commitment_loss, batch_perplexity

    def in_use(self) -> Tensor:
        """How many codes have lately had more than a tenth of the mean use."""
        return (self.ema_count > IN_USE_SHARE * self.ema_count.mean()).sum()

    def _update_codebook(self, counts: Tensor, sums: Tensor) -> None:
        """Move each code to the moving mean of the inputs that chose it: [VQ] appendix A.1."""
        if is_distributed():
            dist.all_reduce(counts)
            dist.all_reduce(sums)
        self.ema_count.lerp_(counts, 1 - self.decay)
        self.ema_weight.lerp_(sums, 1 - self.decay)

        total = self.ema_count.sum()
        self.ema_count += COUNT_SMOOTHING
        self.ema_count *= total / self.ema_count.sum()
        self.embedding.copy_(self.ema_weight / self.ema_count[:, None])

    def _revive_dead_codes(self, rows: Tensor) -> None:
        """A departure: move each code that is hardly used onto a random input. At first, that is all of them."""
        picks = torch.randint(len(rows), self.ema_count.shape, device=rows.device)
        new_codes = rows[picks]  # (codes, D)
        if is_distributed():
            dist.broadcast(new_codes, src=0)  # every rank must keep the same codebook

        mean_count = self.ema_count.mean()
        dead = self.ema_count <= DEAD_SHARE * mean_count
        new_count = torch.where(mean_count > 0, REVIVED_SHARE * mean_count, 1.0)
        self.embedding[dead] = new_codes[dead]
        self.ema_count[dead] = new_count
        self.ema_weight[dead] = new_count * new_codes[dead]


class CPCLoss(nn.Module):
    """InfoNCE: from c[t], pick z[t + k] out from negatives of the same speaker, for each k from 1 to `n_steps`."""

    def __init__(
        self,
        z_dim: int = 64,
        c_dim: int = 256,
        n_steps: int = 6,
        n_negatives: int = 17,  # 0 takes all of the speaker's frames in the batch
        spare: int = 0,  # frames on each side of a target that are not drawn as its negatives, if the crop has others
    ) -> None:
        super().__init__()
        self.n_negatives = n_negatives
        self.spare = spare
        self.predictors = nn.ModuleList(nn.Linear(c_dim, z_dim) for _ in range(n_steps))  # W_k in [CPC] eq. 3

    def forward(self, z: Tensor, c: Tensor, n_speakers: int = 1) -> tuple[Tensor, Tensor]:
        """z (B, T, D) and c (B, T, c_dim) -> the loss, and the accuracy of each step (K,); a tie is wrong.

        The batch holds `n_speakers` equal groups of crops, one after another.
        """
        batch_size, n_frames, z_dim = z.shape
        n_steps = len(self.predictors)
        n_positions = n_frames - n_steps

        # [CPC] eq. 3: the score of a candidate z is z·W_k c[t]. Over √D, its size does not grow with the width.
        # One matrix product scores all of the speaker's frames, which is quicker than fetching a few for each t and k.
        context = c[:, :n_positions].contiguous()
        predicted = torch.stack([predictor(context) for predictor in self.predictors], dim=2)  # (B, P, K, D)
        queries = predicted.view(n_speakers, -1, z_dim) / math.sqrt(z_dim)  # (speakers, crops·P·K, D)
        candidates = z.reshape(n_speakers, -1, z_dim)  # (speakers, crops·T, D)
        scores = (queries @ candidates.mT).view(batch_size, n_positions, n_steps, -1)  # (B, P, K, crops·T)
        scores = scores.to(z.dtype)  # back to full precision, under autocast

        # Which of them is the target: frame t + k of the prediction's own crop.
        n_crops = batch_size // n_speakers
        own_crop = torch.arange(batch_size, device=z.device) % n_crops
        t = torch.arange(n_positions, device=z.device)
        k = torch.arange(1, n_steps + 1, device=z.device)
        future = (t[:, None] + k)[..., None]  # (P, K, 1)
        target = own_crop.view(-1, 1, 1, 1) * n_frames + future  # (B, P, K, 1)

        if self.n_negatives:  # keep the target's score, then those of the negatives
            crop, frame = self.draw_negatives(future, batch_size, n_crops, n_frames)
            scores = scores.gather(3, torch.cat([target, crop * n_frames + frame], dim=3))
            target = torch.zeros_like(target)
        elif self.spare:
            spared = neighbours(target[:n_crops], n_frames, self.spare)  # the same for every speaker
            scores = scores + torch.where(spared, -torch.inf, 0.0)[own_crop]
        loss = F.cross_entropy(scores.flatten(0, 2), target.flatten())  # [CPC] eq. 4

        with torch.no_grad():
            best_negative = scores.scatter(3, target, -torch.inf).amax(3, keepdim=True)
            accuracy = (scores.gather(3, target) > best_negative).mean((0, 1, 3), dtype=z.dtype)
        return loss, accuracy

    def draw_negatives(self, future: Tensor, batch_size: int, n_crops: int, n_frames: int) -> tuple[Tensor, Tensor]:
        """For the targets' frames (P, K, 1): any crop, and a frame counted on from the target, round the crop's end."""
        shape = (batch_size, *future.shape[:2], self.n_negatives)
        crop = torch.randint(n_crops, shape, device=future.device)
        offset = torch.randint(max(n_frames - 1 - 2 * self.spare, 1), shape, device=future.device)
        return crop, (future + 1 + self.spare + offset) % n_frames


def perplexity(counts: Tensor) -> Tensor:
    """From how often each code was used (codes,): how many equally used codes would give the same entropy."""
    p = counts / counts.sum()
    entropy = torch.special.entr(p).sum()  # entr is -p log p, and 0 for an unused code
    return entropy.exp()


# ---- Our variants ----


def neighbours(target: Tensor, n_frames: int, spare: int) -> Tensor:
    """Which of a speaker's scores (crops, P, K, crops·T) lie beside their target, and so are mostly the same phone."""
    column = torch.arange(len(target) * n_frames, device=target.device)
    distance = (column - target).abs()
    same_crop = column // n_frames == target // n_frames
    return same_crop & (distance > 0) & (distance <= spare)


class AugmentedConv(nn.Conv1d):
    """The encoder's convolution, which in training gives each output frame's input a voice and level of its own.

    Neither then helps to predict the next frame. Neighbouring frames' inputs overlap, so they are augmented here,
    as patches, and not beforehand in the spectrogram.
    """

    def __init__(self, n_mels: int, channels: int, warp: float, gain: float) -> None:
        super().__init__(n_mels, channels, kernel_size=4, stride=2, padding=1, bias=False)
        self.warp = warp
        self.gain = gain

    def forward(self, mels: Tensor) -> Tensor:
        """(B, M, 2T) -> (B, channels, T)."""
        if not self.training:
            return super().forward(mels)
        padded = F.pad(mels.mT, (0, 0, 1, 1))  # (B, 2T + 2, M)
        patches = padded.unfold(1, size=4, step=2).mT  # (B, T, 4, M)
        patches = self._warp_frequencies(patches)
        patches = patches + self.gain * torch.randn_like(patches[:, :, :1, :1])
        return torch.einsum("btkm,cmk->bct", patches, self.weight)  # on patches, a convolution is a linear map

    def _warp_frequencies(self, patches: Tensor) -> Tensor:
        """Stretch each patch's frequencies by a random share, as a longer or shorter vocal tract would."""
        batch_size, n_frames, _, n_mels = patches.shape
        stretch = patches.new_empty(batch_size, n_frames, 1, 1).uniform_(-self.warp, self.warp)

        # The lowest third of the mel scale is linear, so a bin there moves in proportion to its frequency (the first
        # lies about two bins above 0 Hz). The rest is logarithmic, and moves as one.
        bins = torch.arange(n_mels, device=patches.device)
        shift = stretch * (bins + 2).clamp(max=n_mels // 3)  # (B, T, 1, M)
        source = (bins + shift).clamp(0, n_mels - 1.001)  # just under the last bin, so that a bin above it exists

        below = source.long().expand_as(patches)
        return torch.lerp(patches.gather(3, below), patches.gather(3, below + 1), source.frac())


# ---- Helpers ----


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()
