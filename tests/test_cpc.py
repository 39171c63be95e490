import itertools
import math

import pytest
import torch
from plain import plain_cpc_loss

from minispeech.models import cpc

close = torch.testing.assert_close


def test_codes_start_from_data_and_follow_it_when_it_moves():
    quantizer = cpc.Quantizer(32, 4, decay=0.8)
    assert quantizer(torch.randn(512, 4) + 5)[2] > 16
    for _ in range(40):
        perplexity = quantizer(torch.randn(512, 4) - 5)[2]
    assert perplexity > 24 and quantizer.in_use() >= 30


@pytest.mark.parametrize("spare", [0, 2])
def test_cpc_loss_with_all_negatives_matches_a_naive_loop(spare):
    criterion, z, c = cpc.CPCLoss(4, 5, 2, n_negatives=0, spare=spare), torch.randn(4, 6, 4), torch.randn(4, 6, 5)

    def rivals(b, target):
        same_speaker = itertools.product((b // 2 * 2, b // 2 * 2 + 1), range(6))
        return torch.stack([z[i, t] for i, t in same_speaker if i != b or not 0 < abs(t - target) <= spare])

    terms = [
        torch.logsumexp(rivals(b, t + k + 1) @ guess / 2, 0) - z[b, t + k + 1] @ guess / 2
        for b, t, k in itertools.product(range(4), range(4), range(2))
        for guess in [criterion.predictors[k](c[b, t])]
    ]
    close(criterion(z, c, n_speakers=2)[0], torch.stack(terms).mean())


def test_shared_negatives_give_the_loss_of_separate_draws():
    criterion = cpc.CPCLoss(z_dim=8, c_dim=8, n_steps=3)
    z = torch.randn(24, 60, 8) + 2 * torch.randn(4, 1, 8).repeat_interleave(6, 0)  # each speaker lies apart
    c = z.roll(-2, 1)
    with torch.no_grad():
        for predict in criterion.predictors:
            predict.weight.copy_(torch.eye(8))
        ours, plain = float(criterion(z, c, 4)[0]), float(plain_cpc_loss(criterion, z, c, 4))
        assert ours == pytest.approx(plain, rel=0.02) and criterion(z, c, 1)[0] < 0.8 * ours


def test_the_quantizer_matches_its_formulas():
    quantizer, x = cpc.Quantizer(5, 3, decay=0.9, revive=False), torch.randn(2, 20, 3, requires_grad=True)
    codebook = quantizer.embedding.normal_().clone()
    quantizer.ema_count.fill_(2)
    quantizer.ema_weight.copy_(2 * codebook)
    units = torch.cdist(x.detach(), codebook[None]).argmin(2)
    counts = units.flatten().bincount(minlength=5)
    sums = torch.stack([x.detach()[units == unit].sum(0) for unit in range(5)])

    z, commitment, perplexity = quantizer(x)
    close(z, codebook[units])
    close(commitment, 0.25 * (x - codebook[units]).square().mean())
    close(perplexity, torch.distributions.Categorical(counts / 40).entropy().exp())
    close(quantizer.embedding, (0.9 * 2 * codebook + 0.1 * sums) / (0.9 * 2 + 0.1 * counts[:, None]))
    close(torch.autograd.grad(z.sum(), x)[0], torch.ones_like(x))


@pytest.mark.parametrize("warp, gain", [(0.1, 0.0), (0.0, 0.4)])
def test_augmentation_warps_and_shifts_each_frame_in_training_only(warp, gain):
    encoder = cpc.Encoder(30, channels=4, z_dim=4, layers=0, warp=warp, gain=gain)
    encoder.layers = torch.nn.Identity()
    torch.nn.init.zeros_(encoder.conv.weight)
    encoder.conv.weight.data[[0, 1, 2, 3], [3, 15, 20, 20], [1, 1, 1, 2]] = 1  # each channel reads one bin of one frame
    ramp = torch.arange(30.0)[None, :, None].expand(1, 30, 4000)  # so a value tells which bin was read
    close(encoder.eval().unquantized(ramp)[0], torch.tensor([3.0, 15, 20, 20]).expand(2000, 4))

    change = encoder.train().unquantized(ramp)[0].detach() - torch.tensor([3, 15, 20, 20])
    reach = torch.tensor([5, 10, 10, 10])  # low bins scale with frequency, and high ones shift together
    close(change.std(0), reach * warp / math.sqrt(3) + gain, rtol=0.05, atol=0)
    close(change[:, 1], change[:, 3], atol=1e-4, rtol=0)
    assert change.mean().abs() < 0.05


@pytest.mark.parametrize("n_negatives", [0, 5])
def test_a_negative_with_the_targets_code_makes_the_prediction_wrong(n_negatives):
    z, _, _ = cpc.Quantizer(n_codes=1, dim=4)(torch.randn(4, 12, 4))
    assert len(z.flatten(0, 1).unique(dim=0)) == 1
    _, accuracy = cpc.CPCLoss(4, 4, n_steps=2, n_negatives=n_negatives)(z, torch.randn(4, 12, 4))
    assert accuracy.tolist() == [0, 0]


def test_accuracy_is_that_of_each_step():
    criterion, z = cpc.CPCLoss(8, 8, n_steps=3, n_negatives=0), torch.eye(8)[None]
    for predictor in criterion.predictors:
        torch.nn.init.eye_(predictor.weight)
        torch.nn.init.zeros_(predictor.bias)
    assert criterion(z, z.roll(-2, 1))[1].tolist() == [0, 1, 0]  # the context knows z[t + 2]
