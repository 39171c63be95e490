"""Plain implementations, to check and time the quick ones against."""

import torch
import torch.nn.functional as F
from torch import Tensor

from minispeech.models.cpc import CPCLoss
from minispeech.models.tacotron import LocationDecoder


def plain_decoder(decoder: LocationDecoder, memory: Tensor, mask: Tensor, prenet: Tensor) -> tuple[Tensor, Tensor]:
    """Tacotron 2's teacher-forced decoder as the paper writes it: every layer, in every step."""
    keys, zeros = decoder.key(memory), memory.new_zeros(len(memory), decoder.first.hidden_size)
    states, outputs, attention = [(zeros, zeros), (zeros, zeros)], [], []

    def zoneout(old: Tensor, new: Tensor) -> Tensor:
        keep = (torch.rand_like(old) < decoder.zoneout).float() if decoder.training else decoder.zoneout
        return keep * old + (1 - keep) * new

    history = mask / mask.sum(1, keepdim=True)
    for step, x in enumerate(prenet.unbind(1)):
        location = decoder.location(decoder.location_conv(history[:, None]).mT)
        energies = decoder.energy(torch.tanh(keys + decoder.query(states[0][0])[:, None] + location))[..., 0]
        weights = energies.masked_fill(~mask, -torch.inf).softmax(1)
        history = history + weights if step else weights
        context = (weights[..., None] * memory).sum(1)
        x = torch.cat([context, x], 1)
        for index, lstm in enumerate((decoder.first, decoder.second)):
            h, c = lstm(x, states[index])
            states[index] = zoneout(states[index][0], h), zoneout(states[index][1], c)
            x = states[index][0]
        outputs.append(torch.cat([x, context], 1))
        attention.append(weights)
    return torch.stack(outputs, 1), torch.stack(attention, 1)


def plain_cpc_loss(criterion: CPCLoss, z: Tensor, c: Tensor, n_speakers: int) -> Tensor:
    """For each step ahead, draw negatives and gather their vectors."""
    (batch, frames, dim), steps = z.shape, len(criterion.predictors)
    crops, positions, losses = batch // n_speakers, frames - steps, []
    shape, first_crop = (batch, positions, criterion.n_negatives), torch.arange(batch)[:, None, None] // crops * crops
    for k, predict in enumerate(criterion.predictors, 1):
        frame = (torch.arange(k, k + positions)[:, None] + torch.randint(1, frames, shape)) % frames
        candidates = torch.cat([z[:, k : k + positions, None], z[first_crop + torch.randint(crops, shape), frame]], 2)
        scores = (candidates * predict(c[:, :positions])[:, :, None]).sum(3) / dim**0.5
        losses.append(F.cross_entropy(scores.flatten(0, 1), torch.zeros(batch * positions, dtype=torch.long)))
    return torch.stack(losses).mean()
