"""A small loop over the Trainer, for tests to call, or to run as `toy.py JSON_OF_KEYWORDS`."""

import json
import os
import signal
import sys

import torch
from torch import nn

from minispeech.models.cpc import Quantizer
from minispeech.optim import make_optimizer, make_schedule
from minispeech.trainer import Trainer


class Noise:
    def __len__(self):
        return 6

    def batch(self, index, epoch, progress, rng):
        return torch.from_numpy(rng.normal(progress, 1, (8, 16))).float()


def fixed(parts):
    """The same 24 rows, as `parts` batches."""
    return list(torch.randn(24, 16, generator=torch.Generator().manual_seed(1)).chunk(parts))


def run(out, parts=0, name="adam", poison=(), signal_at=None, on_step=None, width=16, scores=None, **options):
    """With `parts`, a deterministic model on fixed data; else dropout, batch norm, a codebook and random batches."""
    send = os.killpg if options.pop("to_group", False) else os.kill
    torch.manual_seed(0 if parts else int(os.environ.get("RANK", 0)))
    middle = [] if parts else [nn.BatchNorm1d(width), nn.Dropout(0.2)]
    model = nn.ModuleDict(dict(net=nn.Sequential(nn.Linear(16, width), *middle, nn.Tanh(), nn.Linear(width, 16))))
    if not parts:
        model["codes"] = Quantizer(8, 16, 0.5)
    options = dict(config={"width": width}, log_every=2) | options
    trainer = Trainer(model, make_optimizer(model, name, 0.05), make_schedule("cosine", 2), out=out, **options)
    trainer.seen, last_rank = [], trainer.rank == trainer.world - 1

    def validate():
        batches = trainer.held_out(fixed(1)[0].split([2, 9, 13]))
        result = trainer.mean([(len(x), {"loss": (model["net"](x) - x).square().mean()}) for x in batches])
        trainer.checkpoint(result | {"given": scores[trainer.steps_done] if scores else 0})

    if trainer.validation_due:
        validate()
    for _ in trainer.epochs():
        for x in trainer.batches(fixed(parts) if parts else Noise()):
            step = trainer.steps_done + 1
            trainer.seen.append(x[0, 0].item())
            with trainer.autocast():
                y = model["net"](x * (torch.nan if step in poison and last_rank else 1))
            loss = (y - x).square().mean() + (0 if parts else model["codes"](y.float())[1])
            trainer.backward(loss)
            if signal_at and signal_at[0] == step and last_rank:
                send(os.getpid(), getattr(signal, signal_at[1]))
            trainer.step()
            trainer.log(loss=loss)
            if on_step:
                on_step(trainer)
            if trainer.validation_due:
                validate()
    return trainer


if __name__ == "__main__":
    for keywords in map(json.loads, sys.argv[1:]):
        trainer = run(**keywords)
        torch.save(dict(model=trainer.model.state_dict(), seen=trainer.seen), f"{keywords['out']}.{trainer.rank}")
