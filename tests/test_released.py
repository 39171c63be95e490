"""A checkpoint of every released format must open, give what it gave, and resume."""

import json
import shutil

import pytest
import released
from conftest import same_weights

from minispeech import checkpoint


@pytest.mark.parametrize("model", released.COMMANDS)
@pytest.mark.parametrize("number", range(1, checkpoint.FORMAT + 1))
def test_it_opens_and_resumes(number, model, tmp_path, capsys):
    path = released.FOLDER / f"format-{number}/{model}.pt"
    expected = json.loads(path.with_name("outputs.json").read_text())[model]
    assert released.output(model, path) == pytest.approx(expected, rel=0.01, abs=1e-3)
    (run := tmp_path / "run").mkdir()
    shutil.copy(path, run / "last.pt")
    released.train(model, released.write_corpus(tmp_path / "data"), run, 6)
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
