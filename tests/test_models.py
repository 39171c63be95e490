import inspect
import itertools
import shutil
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from torch.nn.utils.rnn import pack_sequence

from benchmarks.plain import plain_cpc_loss, plain_decoder
from minispeech.models import cpc, dcnet, dfsmn, diffspeech, tacotron

close = torch.testing.assert_close


@pytest.mark.parametrize("name", ["cpc", "dcnet", "dfsmn", "tacotron", "diffspeech"])
def test_a_model_file_runs_its_example_alone(name, tmp_path):
    shutil.copy(ROOT / f"minispeech/models/{name}.py", tmp_path)
    code = f"import sys; sys.modules['minispeech'] = None; import doctest, {name}; print(*doctest.testmod({name}))"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split()[0] == "0" and int(result.stdout.split()[1]) >= 4, result.stdout


def test_paper_presets_have_upstreams_parameter_counts():
    def count(model):
        return sum(p.numel() for p in model.parameters())

    with torch.device("meta"):
        assert count(dfsmn.DFSMN(**dfsmn.PRESETS["paper"])) == 122_569
        assert round(count(tacotron.Tacotron2(52, 101)) / 1e6, 2) == 26.45
        assert round(count(diffspeech.DiffNet()) / 1e6, 2) == 15.09
    assert count(dfsmn.DFSMN(n_classes=41, **dfsmn.PRESETS["small"])) < 150_000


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


def test_dcnet_losses_match_their_definitions():
    v = F.normalize(torch.randn(1, 30, 4), dim=2).requires_grad_()
    target = torch.randint(3, (5, 6))
    active = (torch.rand(5, 6) > 0.3).float()
    v_active, y = v[0] * active.view(-1, 1), F.one_hot(target.flatten()) * active.view(-1, 1)
    ours, naive = (
        dcnet.affinity_loss(v, target, active),
        (v_active @ v_active.T - y @ y.T).square().sum() / active.sum(),
    )
    close(ours, naive)
    close(torch.autograd.grad(ours, v), torch.autograd.grad(naive, v))
    projections = [m @ torch.linalg.pinv(m) for m in (v_active, y)]
    close(dcnet.whitened_loss(v, target, active), 3 - (projections[0] @ projections[1]).trace(), atol=2e-3, rtol=0)
    with pytest.raises(ValueError, match="do not fit"):
        dcnet.affinity_loss(v, target, active.T)


@pytest.mark.parametrize("n_speakers", [2, 3])
def test_the_kmeans_loss_is_the_error_of_the_masks_that_separation_uses(n_speakers):
    sources = torch.randn(1, n_speakers, 30, 20, dtype=torch.cfloat) * torch.rand(n_speakers, 30, 20) ** 3
    mixture, loudest = sources.sum(1), sources.abs().argmax(1)
    v = F.normalize(F.one_hot(loudest.flatten(1)) + 0.1 * torch.randn(1, 600, n_speakers), dim=2)
    masks = dcnet.cluster(v[0], mixture.abs().flatten(), n_speakers).view(sources.shape)
    errors = ((masks * mixture)[0] - sources[0, :, None]).abs().square().sum((2, 3)).amin(1)
    floor = 1e-3 * mixture.abs().square().sum()
    bels = ((errors + floor) / (sources.abs().square().sum((0, 2, 3)) + floor)).log10().mean()
    expected = bels + 0.1 * dcnet.whitened_loss(v, loudest, mixture.abs())
    close(dcnet.kmeans_loss(v, mixture, sources), expected, atol=0.01, rtol=0)
    padded = F.pad(v, (0, 0, 0, 40), value=0.5), F.pad(mixture, (0, 0, 0, 2)), F.pad(sources, (0, 0, 0, 2))
    close(dcnet.kmeans_loss(*padded), dcnet.kmeans_loss(v, mixture, sources))


@pytest.mark.parametrize("rnn", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize("residual, pitches", [(False, 0), (True, 0), (True, 4)])
def test_dcnet_never_hears_padding(rnn, residual, pitches):
    model = dcnet.DCNet(5, rnn, 4, embedding_dim=3, residual=residual, pitches=pitches).eval()
    x = torch.randn(2, 9, 5)
    alone = model(x[1, :4])[0]
    close(model(x, torch.tensor([9, 4]))[1, :20], alone)
    close(model(pack_sequence([x[0], x[1, :4]]))[1, :20], alone)


def test_k_means_finds_clusters_and_is_seeded():
    truth = torch.randint(3, (500,))
    points = F.normalize(torch.eye(3)[truth] + 0.1 * torch.randn(500, 3), dim=1)
    masks = dcnet.cluster(points, torch.ones(500), 3, hard=True)
    assert len(set(zip(truth.tolist(), masks.argmax(0).tolist(), strict=True))) == 3 and masks.sum(1).min() > 100
    assert torch.equal(masks, dcnet.cluster(points, torch.ones(500), 3, hard=True))


@pytest.mark.parametrize("right, residual", [(0, False), (1, True), (2, True)])
def test_dfsmn_streams_what_it_gives_offline(right, residual):
    model = dfsmn.DFSMN(6, 5, 8, 4, left=3, right=right, n_units=3, select_after=1, residual=residual)
    x, cache, pieces = torch.randn(20 + model.delay, 2, 6), model.empty_cache(2), []
    for rows in torch.arange(len(x)).tensor_split([1, 2, 9]):
        logits, cache = model.stream(x[rows], (rows < 20).float(), cache)
        pieces.append(logits)
    close(torch.cat(pieces)[model.delay :], model(x[None, :20])[0])


def test_keyword_scores_match_a_search_of_all_paths():
    log_p = torch.randn(9, 7).log_softmax(1)
    scores, starts = dfsmn.keyword_scores(log_p, n_states=3, max_gap=2)
    for keyword, end in itertools.product(range(2), range(2, 9)):
        paths = [(end - a - b, end - a, end) for a in (1, 2) for b in (1, 2) if end >= a + b]
        best, start = max(
            (log_p[path, range(1 + 3 * keyword, 4 + 3 * keyword)].mean().exp(), path[0]) for path in paths
        )
        close(scores[end, keyword], best)
        assert starts[end, keyword] == start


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


def test_the_two_copies_of_the_aligner_have_not_drifted():
    for name in ("Aligner", "monotonic_path"):
        assert inspect.getsource(getattr(tacotron, name)) == inspect.getsource(getattr(diffspeech, name))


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


def test_the_fast_decoder_has_the_plain_loops_gradients():
    decoder = tacotron.LocationDecoder(6, 5, 8, 4, 3, 5, zoneout=0.1).eval()
    memory, prenet = torch.randn(2, 7, 6, requires_grad=True), torch.randn(2, 9, 5, requires_grad=True)
    mask, direction = tacotron.length_mask(torch.tensor([7, 4]), 7), torch.randn(2, 9, 14)
    results = [
        (states, attention, torch.autograd.grad((states * direction).sum(), [memory, prenet, *decoder.parameters()]))
        for states, attention in (decoder(memory, mask, prenet), plain_decoder(decoder, memory, mask, prenet))
    ]
    close(*results)


def tiny_tts(kind):
    if kind in ("location", "window"):
        widths = {f"{part}_width": 8 for part in "embedding encoder speaker prenet decoder attention postnet".split()}
        return tacotron.Tacotron2(9, 2, 16, attention=kind, **widths, dropout=0, zoneout=0, prenet_dropout=0)
    widths = {f"{part}width": 8 for part in ("", "hidden_", "predictor_", "denoiser_")}
    model = diffspeech.DiffSpeech(
        9, 2, 16, kind, **widths, dropout=0, predictor_dropout=0, denoiser_layers=2, shallow_steps=5
    )
    torch.nn.init.normal_(model.denoiser.out.weight)
    model.denoiser_trained.fill_(1)
    return model


@pytest.mark.parametrize("kind", ["location", "window", "attention", "conv"])
def test_padding_changes_no_tts_loss_or_output(kind):
    model = tiny_tts(kind)
    tokens, mels, speakers = torch.randint(1, 9, (2, 9)), torch.randn(2, 24, 16), torch.tensor([0, 1])
    token_lengths, mel_lengths, fifth = torch.tensor([6, 4]), torch.tensor([18, 12]), 100 * torch.rand(2, 24)
    stage = dict(stage="auxiliary") if kind in ("attention", "conv") else {}
    tight, padded = (
        model.losses(tokens[:, :n], token_lengths, mels[:, :t], mel_lengths, fifth[:, :t], speakers, **stage)[0]
        for n, t in ((6, 18), (9, 24))
    )
    close(tight, padded, atol=1e-4, rtol=1e-4)
    together = model.eval().generate(tokens, token_lengths, speakers)
    alone = model.generate(tokens[1:, :4], token_lengths[1:], speakers[1:])
    close(together[0][1, : together[1][1]], alone[0][0], atol=1e-3, rtol=1e-3)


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


@pytest.mark.parametrize("sampling_steps", [None, 20])
def test_samplers_draw_from_the_distribution_of_an_exact_denoiser(sampling_steps):
    model = diffspeech.DiffSpeech(
        **diffspeech.PRESETS["small"] | dict(residual_std=0.2, shallow_steps=50, denoiser_width=8, temperature=1.0)
    )
    torch.nn.init.zeros_(model.denoiser.out.bias)  # what is left is exact for mels that are N(smooth, 0.2²)
    smooth = torch.full((1, 200, 80), 0.1)
    with torch.no_grad():
        drawn = model._sample(smooth, smooth, torch.ones(1, 200, 1), sampling_steps, seed=0)
    assert abs(drawn.mean() - 0.1) < 0.01 and 0.16 < drawn.std() < 0.21


def test_the_diffusion_stage_trains_only_the_denoiser():
    model = tiny_tts("conv")
    batch = (
        torch.ones(1, 3).long(),
        torch.tensor([3]),
        torch.randn(1, 9, 16),
        torch.tensor([9]),
        torch.zeros(1, 9),
        torch.tensor([0]),
    )
    sum(model.losses(*batch, "diffusion")[0].values()).backward()
    assert {name.split(".")[0] for name, p in model.named_parameters() if p.grad is not None} == {"denoiser"}


def test_shared_negatives_give_the_loss_of_separate_draws():
    criterion = cpc.CPCLoss(z_dim=8, c_dim=8, n_steps=3)
    z = torch.randn(24, 60, 8) + 2 * torch.randn(4, 1, 8).repeat_interleave(6, 0)  # each speaker lies apart
    c = z.roll(-2, 1)
    with torch.no_grad():
        for predict in criterion.predictors:
            predict.weight.copy_(torch.eye(8))
        ours, plain = float(criterion(z, c, 4)[0]), float(plain_cpc_loss(criterion, z, c, 4))
        assert ours == pytest.approx(plain, rel=0.02) and criterion(z, c, 1)[0] < 0.8 * ours
