import itertools
import math

import numpy as np
import pytest
import torch

from minispeech.data.cpc import features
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


@pytest.mark.parametrize("spare", [0, 1])
def test_cpc_loss_with_drawn_negatives_matches_a_naive_loop(spare):
    criterion, z, c = cpc.CPCLoss(4, 5, 2, n_negatives=3, spare=spare), torch.randn(4, 8, 4), torch.randn(4, 8, 5)
    future = torch.arange(6)[:, None, None] + torch.arange(1, 3)[:, None]
    torch.manual_seed(1)
    crop, frame = criterion.draw_negatives(future, batch_size=4, n_crops=2, n_frames=8)
    assert (frame - future).abs().min() == spare + 1 and crop.unique().tolist() == [0, 1]

    terms = []
    for b, t, k in itertools.product(range(4), range(6), range(2)):
        candidates = torch.cat([z[b, t + k + 1][None], z[b // 2 * 2 + crop[b, t, k], frame[b, t, k]]])
        terms.append(-torch.log_softmax(candidates @ criterion.predictors[k](c[b, t]) / 2, 0)[0])
    torch.manual_seed(1)
    close(criterion(z, c, n_speakers=2)[0], torch.stack(terms).mean())


def upstream_vectors(shared, name, model):
    vectors = {key: torch.from_numpy(value) for key, value in np.load(shared / f"upstream/vectors/{name}.npz").items()}
    ours = {key[2:].replace("encoder.", "layers.").replace("codebook.", "quantizer."): key for key in vectors}
    model.load_state_dict({name: vectors[ours[name]] for name in model.state_dict()})
    return vectors


def test_the_loss_gives_upstreams_on_its_draw(shared, monkeypatch):
    v = upstream_vectors(shared, "cpc_loss", criterion := cpc.CPCLoss(8, 12, n_steps=3, n_negatives=4))
    crop, frame = (v[name].permute(1, 3, 0, 2) for name in ("negative_crop", "negative_frame"))
    draw = crop % (len(crop) // 2), frame  # upstream numbers the crops through the batch, and we within a speaker
    monkeypatch.setattr(criterion, "draw_negatives", lambda *_: draw)
    close(criterion(v["z"], v["c"], 2), (v["loss"], v["accuracy"]), atol=1e-4, rtol=0, check_dtype=False)


def test_the_encoder_gives_upstreams_outputs(shared):
    model = cpc.Encoder(channels=32, n_codes=16, z_dim=8, c_dim=12, revive=False)
    v = upstream_vectors(shared, "cpc", model)
    ours = [features([v["wave"].numpy()], "upstream").T[None], *model.encode(v["mel"])]
    ours += [*model(v["mel"])[2:], model.quantizer.embedding]
    names = ["mel", "z", "c", "units", "vq_loss", "perplexity", "embedding_after_step"]
    close(ours, [v[name] for name in names], atol=1e-4, rtol=0, check_dtype=False)


def test_the_encoder_matches_a_naive_formula():
    model, mels = cpc.Encoder(5, channels=6, n_codes=7, z_dim=3, c_dim=4, layers=1), torch.randn(1, 5, 8)
    w = {name: tensor.normal_() for name, tensor in model.state_dict().items()}

    def block(x, first):
        x = (x - x.mean()) / (x.var(correction=0) + 1e-5).sqrt() * w[f"layers.{first}.weight"]
        return w[f"layers.{first + 2}.weight"] @ (x + w[f"layers.{first}.bias"]).relu()

    padded, h, cell = torch.nn.functional.pad(mels[0], (1, 1)), torch.zeros(4), torch.zeros(4)
    z, c, _ = model.encode(mels)
    for t in range(4):
        x = block(block((w["conv.weight"] * padded[:, 2 * t : 2 * t + 4]).sum((1, 2)), 0), 3) + w["layers.5.bias"]
        code = min(w["quantizer.embedding"], key=lambda code: (x - code).norm())
        gates = w["rnn.weight_ih_l0"] @ code + w["rnn.weight_hh_l0"] @ h + w["rnn.bias_ih_l0"] + w["rnn.bias_hh_l0"]
        admit, keep, news, show = gates.chunk(4)
        cell = keep.sigmoid() * cell + admit.sigmoid() * news.tanh()
        h = show.sigmoid() * cell.tanh()
        close((z[0, t], c[0, t]), (code, h))


def test_upstreams_features_match_librosa(speech):
    import librosa

    wave = speech / np.abs(speech).max() * 0.999
    settings = dict(sr=16000, n_fft=2048, n_mels=80, hop_length=160, win_length=400, fmin=50, pad_mode="reflect")
    mel = librosa.feature.melspectrogram(y=np.r_[wave[0], wave[1:] - 0.97 * wave[:-1]], power=1, **settings)
    expected = librosa.amplitude_to_db(mel, top_db=80).T / 80 + 1
    np.testing.assert_allclose(features([speech], "upstream"), expected, atol=1e-3)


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
