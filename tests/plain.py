"""VQ-CPC's loss with a separate draw of negatives for each step, to check the shared draw against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minispeech.models.cpc import CPCLoss


def plain_cpc_loss(criterion: CPCLoss, z: Tensor, c: Tensor, n_speakers: int) -> Tensor:
    """For each step ahead, draw negatives and gather their vectors."""
    batch_size, n_frames, z_dim = z.shape
    n_crops = batch_size // n_speakers
    n_positions = n_frames - len(criterion.predictors)
    shape = (batch_size, n_positions, criterion.n_negatives)
    first_crop = torch.arange(batch_size)[:, None, None] // n_crops * n_crops  # of the same speaker
    target = torch.zeros(batch_size * n_positions, dtype=torch.long)  # the positive comes first

    losses = []
    for k, predictor in enumerate(criterion.predictors, start=1):
        future = torch.arange(k, k + n_positions)
        frame = (future[:, None] + torch.randint(1, n_frames, shape)) % n_frames  # any but the target's
        crop = first_crop + torch.randint(n_crops, shape)
        candidates = torch.cat([z[:, future, None], z[crop, frame]], dim=2)  # (B, P, 1 + negatives, D)
        predicted = predictor(c[:, :n_positions])  # (B, P, D)
        scores = (candidates * predicted[:, :, None]).sum(3) / z_dim**0.5
        losses.append(F.cross_entropy(scores.flatten(0, 1), target))
    return torch.stack(losses).mean()
