import itertools
import math

import pytest
import scipy.fft
import torch
import torch.nn.functional as F
from test_models import tiny_tts

from minispeech.models import tacotron

close = torch.testing.assert_close


def test_collate_trims_pads_and_flags():
    items = [([1, 2], torch.ones(7, 3), 4), ([1, 2, 3], torch.ones(5, 3), [1])]
    tokens, token_lengths, mels, mel_lengths, stops, speakers = tacotron.collate(items, 2)
    assert tokens.tolist() == [[1, 2, 0], [1, 2, 3]] and token_lengths.tolist() == [2, 3]
    assert mels.sum(2).tolist() == [[3] * 6, [3, 3, 3, 3, 0, 0]] and mel_lengths.tolist() == [6, 4]
    assert stops.tolist() == [[0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 1, 1]] and speakers.tolist() == [[4], [1]]
    with pytest.raises(ValueError, match="at least 6 frames"):
        tacotron.collate(items, 6)


def test_the_monotonic_path_is_the_best_of_all():
    scores, lengths = torch.randn(3, 4, 8), [(4, 8), (3, 5), (2, 2)]
    found = tacotron.monotonic_path(scores, *torch.tensor(lengths).T)
    for item, (n, t) in enumerate(lengths):
        paths = [
            [sum(f >= cut for cut in cuts) for f in range(t)] for cuts in itertools.combinations(range(1, t), n - 1)
        ]
        assert found[item, :t].tolist() == max(paths, key=lambda path: scores[item, path, range(t)].sum())


def test_the_aligner_learns_true_durations():
    aligner, sounds = tacotron.Aligner(7), 2 * torch.randn(7, 20)
    optimizer = torch.optim.Adam(aligner.parameters(), 3e-3)
    for _ in range(80):
        tokens = 1 + (torch.randint(1, 6, (8, 8)).cumsum(1) % 6)
        truth = torch.stack(
            [torch.cat([torch.arange(8).repeat(2), torch.randint(8, (24,))]).sort().values for _ in tokens]
        )
        mels = sounds[tokens.gather(1, truth)] + 0.3 * torch.randn(8, 40, 20)
        path, loss = aligner(tokens, torch.full((8,), 8), mels, torch.full((8,), 40))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    assert (path == truth).float().mean() > 0.9


@pytest.mark.parametrize("steps", [5, 10, 20])
def test_guided_attention_follows_each_samples_own_diagonal(steps):
    attention = torch.rand(1, 25, 9)  # what lies in the padding must not count
    attention[0, :steps, :5] = torch.eye(5).repeat_interleave(steps // 5, 0)
    lengths = torch.tensor([5]), torch.tensor([steps])
    assert (
        tacotron.guided_attention_loss(attention, *lengths) < 0.05
        and tacotron.alignment_score(attention, *lengths) > 0.95
    )
    attention[0, :steps] = attention[0, :steps].flip(0)
    assert tacotron.guided_attention_loss(attention, *lengths) > 0.6


@pytest.mark.parametrize("kind", ["location", "window"])
def test_tacotron_stops_at_its_cap_and_says_so(kind):
    model = tiny_tts(kind).eval()
    torch.nn.init.constant_(model.to_stop.bias, -100)
    _, lengths, _, stopped = model.generate(
        torch.ones(2, 3, dtype=torch.long), torch.tensor([3, 2]), torch.tensor([0, 0])
    )
    assert lengths.tolist() == [60, 40] and not stopped.any()


def test_free_running_repeats_teacher_forcing_on_its_own_output():
    model, inputs = tiny_tts("location").eval(), (torch.randint(1, 9, (1, 3)), torch.tensor([3]))
    torch.nn.init.constant_(model.to_stop.bias, -100)
    torch.nn.init.zeros_(model.postnet[-1].norm.weight)
    mels, _, attention, _ = model.generate(*inputs, torch.tensor([0]))
    before, _, _, forced = model(*inputs, mels, torch.tensor([0]))
    close((before, forced), (mels, attention))


@pytest.mark.parametrize("kind", ["location", "window"])
def test_tacotron_losses_match_their_formulas(kind):
    model, sizes = tiny_tts(kind).eval(), [(5, 16), (3, 10)]
    model.mel_mean.normal_()
    model.mel_std.uniform_(1, 2)
    batch = tacotron.collate([(torch.randint(1, 9, (n,)), torch.randn(t, 16), 1) for n, t in sizes], 2)
    tokens, token_lengths, mels, mel_lengths, _, speakers = batch
    losses, _ = model.losses(*batch)
    before, after, stop_logits, attention = model(tokens, token_lengths, mels, speakers, mel_lengths)

    terms = dict(mel=[], stop=[], guided=[], move=[])
    for b, (n_tokens, n_frames) in enumerate(sizes):
        for t in range(n_frames):
            terms["mel"].append(sum(((x[b, t] - mels[b, t]) / model.mel_std).square().mean() for x in (before, after)))
            stop = stop_logits[b, t].sigmoid()
            terms["stop"].append(-(stop if t == n_frames - 1 else 1 - stop).log())
        for s in range(n_frames // 2):
            distance = (torch.arange(n_tokens) + 0.5) / n_tokens - (s + 0.5) / (n_frames // 2)
            terms["guided"].append(attention[b, s, :n_tokens] @ (1 - torch.exp(-(distance**2) / (2 * 0.2**2))))
            if kind == "window":
                path, _ = model.aligner(tokens, token_lengths, (mels - model.mel_mean) / model.mel_std, mel_lengths)
                terms["move"].append(-0.3 * attention[b, s, path[b, 2 * s + 1]].log())
    assert set(losses) == {"mel", "stop"} | ({"guided"} if kind == "location" else {"move", "aligner"})
    for name in losses.keys() - {"aligner"}:
        close(losses[name], torch.stack(terms[name]).mean())


def test_the_aligners_loss_is_a_gaussian_likelihood_of_cepstra_and_their_slopes():
    aligner, tokens, mels = tacotron.Aligner(5, n_cepstra=3), torch.tensor([1, 4, 2]), torch.randn(11, 8)
    torch.nn.init.normal_(aligner.table.weight, std=0.05)
    path, loss = aligner(tokens[None], torch.tensor([3]), mels[None], torch.tensor([11]))

    cepstra = torch.tensor(scipy.fft.dct(mels.numpy())[:, :3] / 2)
    cepstra = F.pad(cepstra - cepstra.mean(0), (0, 0, 1, 1))
    x = torch.cat([cepstra[1:-1], cepstra[2:] - cepstra[:-2]], 1)
    x = x / (x.square().mean(0) + 1e-3).sqrt()
    own, to_next, to_previous = F.pad(8 * aligner.table(tokens), (0, 0, 1, 1)).chunk(3, 1)
    mean, log_precision = (own[1:-1] + (to_next[:-2] + to_previous[2:]) / 2)[path[0]].chunk(2, 1)
    log_density = torch.distributions.Normal(mean, (-log_precision / 2).exp()).log_prob(x)
    close(loss, -log_density.mean() - math.log(2 * math.pi) / 2)


@pytest.mark.parametrize("kind", ["location", "window"])
def test_a_batch_collated_for_any_r_suits_the_model(kind):
    model = tiny_tts(kind)
    batch = tacotron.collate([([1, 2, 3], torch.randn(11, 16), 0), ([4, 5], torch.randn(6, 16), 1)])
    whole_steps = batch._replace(mels=F.pad(batch.mels, (0, 0, 0, 1), value=9), stops=F.pad(batch.stops, (0, 1)))
    close(model.losses(*batch), model.losses(*whole_steps))
    before, after, stop_logits, attention = model(batch.tokens, batch.token_lengths, batch.mels, batch.speakers)
    assert before.shape == after.shape == (2, 11, 16) and stop_logits.shape == (2, 11) and attention.shape == (2, 6, 3)


@pytest.mark.parametrize("momentum", [0.1, 0.5, None])
def test_the_masked_batch_norm_is_torchs_on_the_real_frames(momentum):
    ours, torchs = tacotron.MaskedBatchNorm(3, momentum=momentum), torch.nn.BatchNorm1d(3, momentum=momentum)
    mask = tacotron.length_mask(torch.tensor([7, 4]), 7)
    for training in (True, True, False):
        x = 2 * torch.randn(2, 3, 7) + 1
        close(ours.train(training)(x, mask[:, None]).mT[mask], torchs.train(training)(x.mT[mask]))
        close(ours.state_dict(), torchs.state_dict())


def test_the_batch_norms_can_be_replaced_by_torchs():
    model = tiny_tts("window")
    batch = tacotron.collate([([1, 2, 3], torch.randn(8, 16), 0)] * 2, 2)
    expected, _ = model.losses(*batch)
    model = torch.nn.SyncBatchNorm.convert_sync_batchnorm(model)
    assert isinstance(model.convs[0].norm, torch.nn.SyncBatchNorm)
    close(model.losses(*batch)[0], expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name, growth", [("l1", 1), ("mse", 2)])
def test_the_mel_loss_grows_as_its_name_says(name, growth):
    model = tacotron.Tacotron2(9, 1, 16, **tacotron.PRESETS["small"] | dict(mel_loss=name))
    for parameter in model.parameters():
        torch.nn.init.zeros_(parameter)  # so that it predicts zeros

    def mel_loss(level):
        batch = tacotron.collate([([1, 2], torch.full((12, 16), level), 0)], model.r)
        return model.losses(**batch._asdict())[0]["mel"].item()

    assert mel_loss(3.0) == pytest.approx(3**growth * mel_loss(1.0))
