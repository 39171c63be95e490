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
