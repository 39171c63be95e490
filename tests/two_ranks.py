"""What each of two ranks does for test_trainer_uses.py, in the working folder."""

import os
import signal

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from minispeech.trainer import Trainer

X = torch.arange(6.0).view(2, 3) / 6


class Branches(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList([nn.Linear(3, 1), nn.Linear(3, 2)])
        self.unused = nn.Linear(1, 1)

    def forward(self, x, branch):
        return self.branches[branch](x).square().mean()


def make():
    torch.manual_seed(0)
    return Branches(), nn.Parameter(torch.ones(()))


def start(out, wrap=lambda model: model, **options):
    model, scale = make()
    optimizer = torch.optim.SGD([*model.parameters(), scale], 0.1, weight_decay=0.1)
    return Trainer(wrap(model), optimizer, out=out, **options), model, scale


def main():
    found = {"numbers": []}
    trainer, model, _ = start("sampler", epochs=1, accumulate=2)
    for _ in trainer.epochs():
        for numbers in trainer.batches(DataLoader(range(12), 2, sampler=DistributedSampler(range(12)))):
            found["numbers"] += numbers.tolist()
            trainer.backward(model(X, 0))
            trainer.step()

    for name, source in {"unshared": DataLoader(range(12), 2), "passed over": [X, X]}.items():
        trainer, _, _ = start(name, epochs=1)
        try:
            [list(trainer.batches(source)) for _ in trainer.epochs()]
        except (ValueError, RuntimeError) as error:
            found[name] = str(error)

    trainer, model, scale = start("branches", DistributedDataParallel, steps=3)
    for _ in trainer.epochs():
        for x in trainer.batches([X, X]):
            trainer.backward(scale * trainer.model(x, trainer.rank))
            trainer.step()
            if trainer.validation_due:
                trainer.checkpoint(trainer.mean([(1, {"loss": trainer.model(x, 0)}) for x in trainer.held_out([X])]))
    found |= dict(model=model.state_dict(), scale=scale)

    trainer, model, _ = start("stop", steps=3)
    try:
        for _ in trainer.epochs():
            for x in trainer.batches([X, X]):
                trainer.backward(model(x, 0))
                if trainer.rank == 1:
                    os.kill(os.getpid(), signal.SIGTERM)
                trainer.step()
    except SystemExit as stop:
        found["stopped"] = stop.code
    torch.save(found, f"rank{trainer.rank}.pt")


if __name__ == "__main__":
    main()
