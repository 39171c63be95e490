import itertools

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.utils.rnn import pack_sequence

from minispeech.models import dcnet
from minispeech.optim import make_optimizer

close = torch.testing.assert_close


@pytest.mark.parametrize("kind", [dcnet.EmbeddingRNN, dcnet.DCNet])
def test_upstreams_embeddings_and_loss(shared, kind):
    vectors = {key: torch.from_numpy(value) for key, value in np.load(shared / "upstream/vectors/dcnet.npz").items()}
    model = kind(9, hidden=6, embedding_dim=4).eval()
    model.load_state_dict({key: vectors.get(f"w/{key}", value) for key, value in model.state_dict().items()})
    embeddings = model(vectors["features"])
    close(embeddings, vectors["embeddings"])
    close(dcnet.affinity_loss(embeddings, vectors["target_index"], vectors["vad_mask"]), vectors["loss"])


@pytest.mark.parametrize("kind", [dcnet.EmbeddingRNN, dcnet.DCNet])
def test_the_papers_network_bin_by_bin(kind):
    model = kind(5, hidden=4, embedding_dim=3).eval()
    model.mean, model.std = torch.randn(5), 1 + torch.rand(5)
    features = torch.randn(2, 6, 5)
    rows = model.embed(model.rnn((features - model.mean) / model.std)[0]).tanh()
    embeddings = model(features)
    for frame in range(6):
        for band in range(5):
            vector = rows[:, frame, 3 * band : 3 * band + 3]
            close(embeddings[:, 5 * frame + band], vector / vector.norm(dim=1, keepdim=True))


@pytest.mark.parametrize("silence_db, n_active", [(15, 2), (40, 4), (55, 6)])
def test_bins_below_the_silence_threshold_are_out_of_the_loss(silence_db, n_active):
    magnitude = 10 ** (-torch.tensor([[[0.0, 10, 20, 39], [41, 50, 60, 70]]]) / 20)
    active = torch.arange(8).view(1, 2, 4) < n_active
    assert torch.equal(dcnet.active_bins(7 * magnitude, silence_db), active)
    sources = torch.randn(1, 2, 2, 4, dtype=torch.cfloat)
    v = F.normalize(torch.randn(1, 8, 3), dim=2)
    expected = dcnet.affinity_loss(v, sources.abs().argmax(1), active)
    close(dcnet.classic_loss(v, 1j * magnitude, sources, silence_db=silence_db), expected)


def test_the_losses_stay_in_full_precision_under_autocast():
    sources = torch.randn(1, 2, 40, 9, dtype=torch.cfloat)
    model = dcnet.DCNet(9, hidden=4, embedding_dim=3, residual=True, pitches=4, denoise=True, find_solos=True)
    with torch.autocast("cpu", torch.bfloat16):
        heads = model(sources.sum(1).abs().log(), all_heads=True)
        inside = [loss(heads.embeddings, sources.sum(1), sources) for loss in (dcnet.classic_loss, dcnet.kmeans_loss)]
    assert {head.dtype for head in heads} == {torch.float32}
    close(inside, [loss(heads.embeddings, sources.sum(1), sources) for loss in (dcnet.classic_loss, dcnet.kmeans_loss)])


def test_the_losses_match_their_definitions():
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
    masks = dcnet.cluster(v[0], mixture[0].abs(), n_speakers)
    errors = (masks * mixture - sources[0, :, None]).abs().square().sum((2, 3)).amin(1)
    floor = 1e-3 * mixture.abs().square().sum()
    bels = ((errors + floor) / (sources.abs().square().sum((0, 2, 3)) + floor)).log10().mean()
    expected = bels + 0.1 * dcnet.whitened_loss(v, loudest, mixture.abs())
    close(dcnet.kmeans_loss(v, mixture, sources), expected, atol=0.01, rtol=0)
    padded = F.pad(v, (0, 0, 0, 40), value=0.5), F.pad(mixture, (0, 0, 0, 2)), F.pad(sources, (0, 0, 0, 2))
    close(dcnet.kmeans_loss(*padded), dcnet.kmeans_loss(v, mixture, sources))


@pytest.mark.parametrize("rnn", ["lstm", "gru", "rnn"])
@pytest.mark.parametrize("residual, pitches", [(False, 0), (True, 0), (True, 4)])
def test_dcnet_never_hears_padding(rnn, residual, pitches):
    model = dcnet.DCNet(5, rnn, 4, embedding_dim=3, residual=residual, pitches=pitches, bin_channels=pitches).eval()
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


@pytest.mark.parametrize("loss", [dcnet.affinity_loss, dcnet.whitened_loss])
def test_the_losses_have_right_first_and_second_derivatives_in_embeddings_and_weights(loss):
    v = torch.randn(2, 6, 3, dtype=torch.double, requires_grad=True)
    weights = (torch.rand(2, 2, 3, dtype=torch.double) + 0.5).requires_grad_()
    target = torch.arange(12).view(2, 2, 3) % 2
    assert torch.autograd.gradcheck(lambda v, weights: loss(v, target, weights), (v, weights))
    assert torch.autograd.gradgradcheck(lambda v, weights: loss(v, target, weights), (v, weights))


@pytest.mark.parametrize("loss", [dcnet.kmeans_loss, dcnet.classic_loss])
def test_gains_learn_to_close_on_noise_and_open_on_speech(loss):
    owner = torch.arange(12) % 3  # of each bin: two speakers, and the noise
    sounds = torch.randn(1, 1, 10, 12, dtype=torch.cdouble) * F.one_hot(owner).T[:, None]
    v = torch.eye(3, dtype=torch.double)[owner.repeat(10)][None]
    gains = torch.full((1, 10, 12), 0.5, dtype=torch.double, requires_grad=True)
    value = loss(v, sounds.sum(1), sounds[:, :2], gains=gains)
    value.backward()
    assert value.dtype == torch.double
    assert (gains.grad[..., owner == 2] > 0).all() and (gains.grad[..., owner < 2] < 0).all()


def test_the_solo_loss_wants_frames_that_are_far_from_any_other_voice():
    sources = torch.zeros(1, 2, 120, 3, dtype=torch.cfloat)
    sources[0, 0, :60] = 1
    sources[0, 1, 50:110] = 1  # ten frames of overlap, and ten of padding
    sources[0, 1, :50] = 0.01  # 40 dB down
    logits = torch.zeros(1, 120, requires_grad=True)
    loss = dcnet.solo_loss(logits, sources)
    loss.backward()
    close(loss, torch.tensor(2.0).log())
    wanted = -logits.grad[0].sign()
    assert wanted.tolist() == [1] * 44 + [-1] * 22 + [1] * 44 + [0] * 10


def test_a_lone_voice_has_only_the_error_of_its_gains():
    sources = torch.randn(1, 2, 5, 6, dtype=torch.cfloat)
    sources[0, 1] = 0
    v = F.normalize(torch.randn(1, 30, 3), dim=2)
    loss = dcnet.kmeans_loss(v, sources.sum(1), sources, gains=torch.full((1, 5, 6), 0.9), whitened_weight=0)
    close(loss, torch.tensor((0.1**2 + 1e-3) / (1 + 1e-3)).log10() / 2)


def test_the_gain_loss_is_least_at_the_share_of_speech_and_hears_faint_bins():
    speech = torch.randn(1, 1, 40, 6, dtype=torch.cfloat).sgn()
    speech[:, :, 20:] *= 10 ** (-30 / 20)
    mixture = 4 * speech[:, 0]
    right = torch.full((1, 40, 6), 0.25)
    assert dcnet.gain_loss(right, mixture, speech) < 1e-4
    loud_lost, faint_lost = (
        dcnet.gain_loss(right * on[:, None], mixture, speech) for on in torch.eye(2).flip(0).repeat_interleave(20, 1)
    )
    assert faint_lost / loud_lost == pytest.approx(10 ** (-30 * 0.3 / 10), rel=0.1)


def test_the_voiceprint_loss_is_infonce_over_the_parts_that_are_heard():
    prints = torch.randn(3, 6, 4)
    prints[2, 4:] = 0  # the last part of the last source
    parts = F.normalize(prints.view(9, 2, 4).sum(1)[:8], dim=1)
    terms = []
    for one, partner in itertools.permutations(range(8), 2):
        if one // 3 == partner // 3:
            candidates = [partner, *(other for other in range(8) if other // 3 != one // 3)]
            terms.append(-(10 * parts[candidates] @ parts[one]).log_softmax(0)[0])
    close(dcnet.voiceprint_loss(prints), torch.stack(terms).mean())
    assert dcnet.voiceprint_loss(0 * prints) == 0


def test_new_voiceprints_learn_to_tell_voices_apart_at_the_recipes_rate():
    torch.manual_seed(0)
    timbres = torch.randn(200, 1, 24).exp()
    model = dcnet.Voiceprints(24, 32)
    optimizer = make_optimizer(model, "soap", 5e-3)

    def prints(voices):
        return model(timbres[voices] * torch.randn(len(voices), 12, 24).exp())

    for _ in range(150):
        optimizer.zero_grad()
        dcnet.voiceprint_loss(prints(torch.randperm(200)[:12])).backward()
        optimizer.step()
    first, second = (F.normalize(prints(torch.arange(20)).sum(1)) for _ in range(2))
    cosines = first @ second.T
    assert cosines.diag().mean() > 0.8 and cosines.mean() < 0.3


def test_a_lone_source_is_heard_as_in_use_and_two_share_the_speech():
    sources, gains = torch.randn(1, 2, 5, 3, dtype=torch.cfloat), torch.rand(1, 5, 3)
    mixture = sources.sum(1) + torch.randn(1, 5, 3)
    speech = (gains * mixture.abs()) ** 2
    close(dcnet.heard_energy(mixture, sources, gains).sum(0), speech[0])
    sources[:, 1] = 0
    close(dcnet.heard_energy(mixture, sources, gains), torch.cat([speech, 0 * speech]))


def test_a_voiceprints_direction_does_not_depend_on_level():
    model, energy = dcnet.Voiceprints(7, 8), torch.rand(1, 50, 7)
    close(10 * model(energy / 1e4), model(energy))


def test_the_pitch_probes_read_between_uneven_bands():
    hz = torch.tensor([0.0, 20, 40, 70, 130, 250])
    values = torch.randn(6)
    wanted_hz = 250 * torch.rand(30)
    close(values @ dcnet.interpolation(hz, wanted_hz), torch.tensor(np.interp(wanted_hz, hz, values)).float())
