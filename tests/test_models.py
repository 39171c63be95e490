import inspect
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT

from minispeech.models import dfsmn, diffspeech, tacotron

close = torch.testing.assert_close


@pytest.mark.parametrize("name", ["cpc", "dcnet", "dfsmn", "tacotron", "diffspeech", "vocoder", "vc"])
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


def test_the_two_copies_of_the_aligner_have_not_drifted():
    shared = "Aligner cepstra_with_slopes gaussian_log_density monotonic_path relative_positions shifted take"
    for name in shared.split():
        assert inspect.getsource(getattr(tacotron, name)) == inspect.getsource(getattr(diffspeech, name))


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
