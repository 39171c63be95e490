import itertools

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
    assert names[dfsmn.FILLER] == "filler" and names[dfsmn.state_class(1, 2, 3)] == "b 3/3"
    assert dfsmn.by_state(torch.arange(7), 3).tolist() == [
        [dfsmn.state_class(k, s, 3) for s in range(3)] for k in (0, 1)
    ]
