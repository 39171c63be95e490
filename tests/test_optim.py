import copy

import pytest
import torch
from torch import nn

from minispeech.optim import make_optimizer, make_schedule

close = torch.testing.assert_close


def test_soap_needs_fewer_updates_than_adam_on_correlated_inputs():
    x = torch.randn(256, 32) * torch.logspace(0, -2, 32) @ torch.linalg.qr(torch.randn(32, 32))[0]
    y, losses = x @ torch.randn(32, 32), {}
    for name in ("adam", "soap"):
        model = nn.Linear(32, 32)
        optimizer = make_optimizer(model, name, 0.05)
        for _ in range(100):
            optimizer.zero_grad()
            (loss := (model(x) - y).square().mean()).backward()
            optimizer.step()
        losses[name] = loss.item()
    assert losses["soap"] < 0.5 * losses["adam"]


def test_schedules():
    assert [make_schedule("constant", 4)(step, 0.0) for step in range(5)] == [0.25, 0.5, 0.75, 1, 1]
    assert [make_schedule("constant", 2, initial=0.2)(step, 0.0) for step in range(3)] == pytest.approx([0.6, 1, 1])
    assert make_schedule("constant", 1000)(3, 0.1) == 1  # a short budget shortens the warm-up
    assert [make_schedule("milestones", factor=0.1)(0, s) for s in (0.4, 0.5, 0.8)] == pytest.approx([1, 0.1, 0.01])
    assert [make_schedule("step", every_steps=10)(step, 0) for step in (9, 10, 25)] == [1, 0.5, 0.25]
    assert [make_schedule("cosine")(0, s) for s in (0, 0.5, 1)] == pytest.approx([1, 0.505, 0.01])


def test_soap_takes_a_closure_and_channels_last_weights():
    x = torch.randn(4, 16, 5, 5)
    plain = nn.Sequential(nn.Conv2d(16, 64, 3), nn.Conv2d(64, 16, 3), nn.Conv2d(16, 2, 1))  # each way of updating
    last = copy.deepcopy(plain).to(memory_format=torch.channels_last)
    plain_optimizer, last_optimizer = (make_optimizer(model, "soap", 0.01, weight_decay=0.1) for model in (plain, last))

    def closure():
        plain_optimizer.zero_grad()
        (loss := plain(x).square().mean()).backward()
        return loss

    losses = []
    for _ in range(6):
        losses.append(plain_optimizer.step(closure).item())
        for source, target in zip(plain.parameters(), last.parameters(), strict=True):
            target.grad = torch.empty_like(target).copy_(source.grad)
        last_optimizer.step()
    close(last.state_dict(), plain.state_dict())
    assert len(set(losses)) == 6 and not last[0].weight.is_contiguous()
