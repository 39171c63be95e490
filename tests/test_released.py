"""A checkpoint of every release must open, give what it gave, and resume."""

import json
import shutil

import pytest
import released
import torch
from conftest import same_weights

import train_cpc
from minispeech import checkpoint
from minispeech.plot import read_log


def test_every_format_has_fixtures():
    formats = {torch.load(path, weights_only=True)["format"] for path in released.FOLDER.glob("*/*.pt")}
    assert formats >= set(range(1, checkpoint.FORMAT + 1))


@pytest.mark.parametrize(
    "release, model", [(name, model) for name, models in released.RELEASES.items() for model in models]
)
def test_it_opens_and_resumes(release, model, light_bundle, tmp_path, capsys):
    path = released.FOLDER / release / f"{model}.pt"
    expected = json.loads(path.with_name("outputs.json").read_text())[model]
    found = released.output(model, path)
    if (release, model) == ("version-0.2.0", "dcnet"):  # which cut this lone voice in two; more of it is now in one
        assert found[0] < expected[0] and expected[1] < found[1] < 1.05 * expected[1]
    else:
        assert found == pytest.approx(expected, rel=0.01, abs=1e-3)
    (run := tmp_path / "run").mkdir()
    shutil.copy(path, run / "last.pt")
    released.train(model, released.write_corpus(tmp_path / "data"), run, 6, release)
    assert "step 4: resuming" in capsys.readouterr().err
    after = checkpoint.load(run / "last.pt")
    assert after["step"] == 6 and not same_weights(path, run / "last.pt")
    assert max(state["step"] for state in after["optimizer"]["state"].values()) > 2  # so the moments came along


def test_an_old_run_folder_gives_its_flags_and_its_peak_rate(tmp_path):
    (run := tmp_path / "run").mkdir()
    shutil.copy(released.FOLDER / "format-1/cpc.pt", run / "last.pt")
    flags = dict(data=str(released.write_corpus(tmp_path / "data")), preset=None, set=None, init=None, compile=False)
    flags |= dict(lr=0.25, decay="constant", warmup_steps=0, keep=7, crop_frames=48)
    (run / "config.json").write_text(json.dumps(dict(task="cpc", config={}, rows={}, flags=flags)))
    with pytest.raises(checkpoint.CheckpointError, match="--init was null"):
        train_cpc.parse(["--out", str(run), "--init", "other.pt"])
    train_cpc.main(["--out", str(run), "--steps", "5"])
    assert read_log(run)[0]["lr"] == 0.25 and checkpoint.load(run / "last.pt")["flags"]["keep"] == 7
