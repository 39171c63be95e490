"""A checkpoint of every release must open, give what it gave, and resume."""

import json
import shutil

import pytest
import released
import torch
from conftest import same_weights

from minispeech import checkpoint


def test_the_present_format_has_fixtures():
    formats = {torch.load(path, weights_only=True)["format"] for path in released.FOLDER.glob("*/*.pt")}
    assert formats == set(range(1, checkpoint.FORMAT + 1))


@pytest.mark.parametrize(
    "release, model", [(name, model) for name, models in released.RELEASES.items() for model in models]
)
def test_it_opens_and_resumes(release, model, tmp_path, capsys):
    path = released.FOLDER / release / f"{model}.pt"
    expected = json.loads(path.with_name("outputs.json").read_text())[model]
    assert released.output(model, path) == pytest.approx(expected, rel=0.01, abs=1e-3)
    (run := tmp_path / "run").mkdir()
    shutil.copy(path, run / "last.pt")
    released.train(model, released.write_corpus(tmp_path / "data"), run, 6, release)
    assert "step 4: resuming" in capsys.readouterr().err
    assert checkpoint.load(run / "last.pt")["step"] == 6 and not same_weights(path, run / "last.pt")


def test_a_first_release_run_resumes_on_a_corpus_that_is_now_read_differently_but_only_once(tmp_path, capsys):
    (run := tmp_path / "run").mkdir()
    shutil.copy(released.FOLDER / "format-1/cpc.pt", run / "last.pt")
    data = released.write_corpus(tmp_path / "data")
    (data / "low/5.wav").unlink()  # as if it were now refused
    released.train("cpc", data, run, 5)
    assert "0.1.0 read it differently" in capsys.readouterr().err
    released.train("cpc", data, run, 6)
    assert "differently" not in capsys.readouterr().err and checkpoint.load(run / "last.pt")["step"] == 6
    (data / "low/4.wav").unlink()
    with pytest.raises(SystemExit, match="2"):
        released.train("cpc", data, run, 7)
