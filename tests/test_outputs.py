"""Nothing of the user's is overwritten, and a command can always run again over its own results."""

import shutil
from argparse import Namespace

import numpy as np
import pytest
from conftest import ROOT

from minispeech import audio
from minispeech.__main__ import main
from minispeech.cli import inputs
from minispeech.cli.outputs import Outputs
from minispeech.errors import InputError

FIXTURES = ROOT / "tests/checkpoints/format-1"


def write(path, text="ours", command="speak", overwrite=False, given=()):
    with Outputs(Namespace(command=command, overwrite=overwrite), inputs=given) as outputs:
        outputs.claim(path).write_text(text)


def encode(*words):
    main(["encode", str(FIXTURES / "cpc.pt"), *map(str, words)])


def test_only_our_own_unchanged_files_are_replaced(tmp_path):
    path = tmp_path / "new/a.wav"
    write(path)
    write(path, "again")
    assert list(path.parent.iterdir()) == [path] and path.read_text() == "again"
    path.write_text("yours")
    with pytest.raises(InputError, match="a.wav: exists.*--overwrite"):
        write(path)
    assert path.read_text() == "yours"
    write(path, overwrite=True)
    assert path.read_text() == "ours"


def test_a_file_that_overwrite_failed_to_replace_stays_the_users(tmp_path):
    (path := tmp_path / "a.wav").write_text("yours")
    with pytest.raises(TypeError):
        write(path, text=None, overwrite=True)
    with pytest.raises(InputError, match="a.wav: exists"):
        write(path)


def test_an_input_or_a_checkpoint_is_never_replaced(tmp_path):
    write(tmp_path / "a.wav")
    (tmp_path / "link.wav").hardlink_to(tmp_path / "a.wav")
    (tmp_path / "last.pt").write_text("weights")
    for name, cause in (("a.wav", "an input"), ("link.wav", "an input"), ("last.pt", "a checkpoint")):
        with pytest.raises(InputError, match=f"{name}: is {cause}"):
            write(tmp_path / name, overwrite=True, given=[tmp_path / "a.wav"])


def test_a_killed_command_can_run_again_but_a_failed_one_claims_nothing(tmp_path):
    Outputs(Namespace(command="speak")).claim(tmp_path / "a.wav").write_text("half")
    write(tmp_path / "a.wav")
    with Outputs(Namespace(command="speak")) as outputs:
        outputs.claim(tmp_path / "b.wav")
    (tmp_path / "b.wav").write_text("yours")
    with pytest.raises(InputError, match="exists"):
        write(tmp_path / "b.wav")


def test_only_this_commands_leftovers_are_removed(tmp_path):
    write(tmp_path / "1.wav")
    write(tmp_path / "2.wav")
    write(tmp_path / "3.wav", command="other")
    (tmp_path / "4.wav").write_text("yours")
    with Outputs(Namespace(command="speak")) as outputs:
        outputs.claim(tmp_path / "1.wav").write_text("new")
        assert outputs.remove_earlier(tmp_path.glob("*.wav")) == 1
    assert sorted(path.name for path in tmp_path.iterdir()) == ["1.wav", "3.wav", "4.wav"]


def test_earlier_outputs_are_not_taken_from_among_the_inputs(tmp_path):
    (tmp_path / "a.wav").write_text("yours")
    write(tmp_path / "out/a_s1.wav")
    for command, folder, names in (("speak", "", ["a"]), ("speak", "out", ["a_s1"]), ("other", "", ["a", "out/a_s1"])):
        found, _ = inputs.gather([tmp_path / folder], Outputs(Namespace(command=command)))
        assert [u.name for u in found] == names


def test_a_second_encode_keeps_the_firsts_lines(tmp_path, speech):
    for name, seconds in (("a", 1), ("b", 0.5)):
        audio.write(tmp_path / f"{name}.wav", speech[: int(16000 * seconds)], 16000)
        encode(tmp_path / f"{name}.wav", "--out", tmp_path / "out", "--merge")
    shutil.copy(tmp_path / "b.wav", tmp_path / "a.wav")
    encode(tmp_path / "a.wav", "--out", tmp_path / "out")
    rows = [line.split() for line in (tmp_path / "out/units.txt").read_text().splitlines()]
    assert [(row[0], len(row) - 1) for row in rows] == [("a", 25), ("b", 25)]
    assert len((tmp_path / "out/merged.txt").read_text().splitlines()) == 2

    np.save(tmp_path / "out/b.npy", [1])
    with pytest.raises(SystemExit, match="2"):
        encode(tmp_path / "b.wav", "--out", tmp_path / "out")
    assert np.load(tmp_path / "out/b.npy") == [1]
