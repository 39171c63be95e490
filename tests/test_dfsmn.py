import itertools

import numpy as np
import pytest
import torch

from minispeech.models import dfsmn

close = torch.testing.assert_close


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


def test_dfsmn_losses_match_their_formulas():
    logits = torch.randn(2, 6, 5)  # two keywords of two states
    labels = torch.tensor([[0, 1, 2, -100, 0, 0], [0, 0, 3, 0, 0, 0]])  # only the first keyword is ever finished
    p = logits.softmax(2)
    counted = [p[b, t, labels[b, t]] for b, t in itertools.product(range(2), range(6)) if labels[b, t] >= 0]
    close(dfsmn.frame_loss(logits, labels), -torch.stack(counted).log().mean())

    def best(b, k):
        return max((p[b, s, 1 + 2 * k] * p[b, t, 2 + 2 * k]).sqrt() for s, t in itertools.combinations(range(6), 2))

    false_alarms = sum((1 - best(b, k)).log() for b, k in [(0, 1), (1, 0), (1, 1)])
    close(dfsmn.detection_loss(logits, labels, n_states=2), -(best(0, 0).log() + 5 * false_alarms) / 2)


@pytest.mark.parametrize("margin", [10, 30, 200, 1e4])
@pytest.mark.parametrize("said", [False, True])
def test_a_very_confident_mistake_keeps_its_loss_and_gradient(margin, said):
    """Two frames of two states, each `margin` nats on the wrong side of filler."""
    logits = torch.tensor([[[0, 1.0, -1e6], [0, -1e6, 1]]])
    logits = torch.where(logits == 1, -margin if said else margin, logits).requires_grad_()
    loss = dfsmn.detection_loss(logits, torch.tensor([[1, 2]]) if said else torch.zeros(1, 2), n_states=2)
    loss.backward()
    weight = 1 if said else 5
    assert loss.item() == pytest.approx(weight * margin, rel=1e-4)
    assert logits.grad[0, :, 1:].diag().tolist() == pytest.approx([-0.5 if said else 2.5] * 2, rel=1e-3)


def test_the_losses_are_exact_in_double_precision():
    model = dfsmn.DFSMN(3, 5, 4, 2, left=2, n_units=2).double()
    features, labels = torch.randn(2, 5, 2, 3).double(), torch.tensor([[0, 1, 2, 0, 0], [0] * 5])

    def loss(x):
        return dfsmn.frame_loss(model(x), labels) + dfsmn.detection_loss(model(x), labels, n_states=2)

    assert torch.autograd.gradcheck(loss, features.requires_grad_(), fast_mode=True)
    assert torch.autograd.gradgradcheck(loss, features, fast_mode=True)


def test_streaming_calls_the_layers():
    model = dfsmn.DFSMN(3, 5, 4, 2, left=2, right=0, n_units=2)
    for layer in (model.units[0].shrink, model.units[1].expand):
        layer.register_forward_hook(lambda _, __, output: 3 * output)
    x = torch.randn(6, 1, 3)
    close(model.stream(x, torch.ones(6), model.empty_cache(1))[0], model(x[None])[0])


def test_names_labels_and_scores_agree_on_the_classes():
    names = dfsmn.class_names(["a", "b"], 3)
    assert names[dfsmn.FILLER] == "filler" and names[dfsmn.state_classes(1, 3)[2]] == "b 3/3"
    assert dfsmn.by_state(torch.arange(7), 3).tolist() == [list(dfsmn.state_classes(k, 3)) for k in (0, 1)]
    assert dfsmn.spoken(torch.tensor([[1, 2, 4, 5, 6], [3, 0, 0, 0, 5]]), 7, 3).tolist() == [
        [False, True],
        [True, False],
    ]


@pytest.mark.parametrize("order, fires", [([1, 2, 3], True), ([1, 2], False), ([2, 3], False), ([2, 1, 3], False)])
def test_all_states_are_needed_in_order(order, fires):
    log_posteriors = (12 * torch.eye(4)[[0, *order, 0]].repeat_interleave(4, 0)).log_softmax(1)
    assert (dfsmn.keyword_scores(log_posteriors, 3)[0].max() > 0.1) == fires


def test_it_gives_upstreams_logits(shared):
    vectors = {key: torch.from_numpy(value) for key, value in np.load(shared / "upstream/vectors/dfsmn.npz").items()}
    theirs = {key[2:]: value for key, value in vectors.items() if key.startswith("w/")}
    ours = {"mean": torch.zeros(12), "std": torch.ones(12)}
    for name, tensor in theirs.items():
        if "conv_left" in name:
            tensor = torch.cat([tensor, theirs[name.replace("left", "right")]], 2)[..., 0]
        for old, new in (("featmap", "input"), ("mem_", "units."), (".linear", ""), ("fsmn.conv_left.weight", "taps")):
            name = name.replace(old, new)
        if "conv_right" not in name:
            ours[name] = tensor
    model = dfsmn.DFSMN(12, 5, 10, 6, left=4, right=1, n_units=3, select_after=1, residual=False)
    model.load_state_dict(ours)
    close(model(vectors["features"]), vectors["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("residual", [False, True])
@torch.no_grad()
def test_it_follows_the_papers_equations(residual):
    model = dfsmn.DFSMN(6, 5, 8, 4, left=3, right=2, n_units=2, select_after=0, residual=residual)
    x = torch.randn(7, 2, 6)
    model.standardize(x.flatten(0, 1))
    h = model.input((x - x.mean((0, 1))) / x.std((0, 1))).relu()  # (T, C, width)
    for unit in model.units:
        p = unit.shrink(h)
        m = p.clone()
        for t, lag in itertools.product(range(7), range(-2, 3)):
            if 0 <= t + lag < 7:
                m[t] += unit.taps[:, 0, lag + 2] * p[t + lag]
        h = (residual * h + unit.expand(m).relu()).amax(1, keepdim=True)
    close(model(x[None])[0], model.decision(h[:, 0]))
