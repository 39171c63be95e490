"""The one rule for outputs, the one way to write a file, and the reading of text and of others' weights."""

import argparse
import os
import pickle
import resource
import signal

import numpy as np
import pytest
import torch
from conftest import weights

import train_cpc
from minispeech import checkpoint, pretrained
from minispeech.checkpoint import CheckpointError, replacing
from minispeech.cli.common import check_outputs
from minispeech.encode import UnitEncoder
from minispeech.errors import InputError, read_lines
from minispeech.separate import Separator


def test_a_file_is_replaced_only_when_asked_and_an_input_or_a_checkpoint_never(tmp_path):
    for name in ("in.wav", "old.wav", "run.pt", "empty.txt"):
        (tmp_path / name).write_text("" if "empty" in name else "mine")
    os.link(tmp_path / "in.wav", tmp_path / "same.wav")
    (tmp_path / "link.wav").symlink_to("run.pt")

    def check(name, overwrite):
        check_outputs(argparse.Namespace(overwrite=overwrite), [tmp_path / name], [tmp_path / "in.wav"])

    check("new.wav", False)
    check("old.wav", True)
    for name in ("old.wav", "empty.txt"):
        with pytest.raises(InputError, match=f"{name} exists; add --overwrite"):
            check(name, False)
    for name in ("in.wav", "same.wav", "run.pt", "link.wav", "."):
        with pytest.raises(InputError, match="choose another"):
            check(name, True)


def test_writing_goes_through_a_link_and_keeps_a_private_file_private(tmp_path):
    (tmp_path / "real").touch(0o600)
    (tmp_path / "link").symlink_to("real")
    with replacing(tmp_path / "link") as temporary:
        temporary.write_text("new")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real").read_text() == "new"
    assert (tmp_path / "real").stat().st_mode & 0o777 == 0o600


def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OSError, match="a pipe"), replacing(tmp_path / "pipe"):
        pass


def test_a_full_disk_leaves_the_old_file_and_names_it(tmp_path):
    checkpoint.save({"x": torch.ones(2)}, path := tmp_path / "a.pt")
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4000, limits[1]))
    try:
        with pytest.raises(OSError) as caught:
            checkpoint.save({"x": torch.ones(9000)}, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert caught.value.filename == str(path) and len(torch.load(path)["x"]) == 2
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "cp1252"])
def test_text_is_utf_8_or_refused(encoding, ending, tmp_path):
    lines = ["plain", "Zoë" if encoding != "utf-16-le" else "Zoe"]
    (tmp_path / "a.txt").write_bytes("".join(line + ending for line in lines).encode(encoding))
    if encoding.startswith("utf-8"):
        assert read_lines(tmp_path / "a.txt") == lines
    else:
        with pytest.raises(InputError, match="a.txt: not UTF-8; save it as UTF-8"):
            read_lines(tmp_path / "a.txt")


def upstream_dcnet(folder, statistics, protocol=4):
    rnn = torch.nn.LSTM(9, 6, num_layers=2, bidirectional=True)
    network = torch.nn.ModuleDict(dict(rnn=rnn, embed=torch.nn.Linear(12, 9 * 4)))
    torch.save(network.state_dict(), folder / "dcnet.1.pkl")
    (folder / "cmvn.dict").write_bytes(pickle.dumps(statistics, protocol))
    return folder / "dcnet.1.pkl"


@pytest.mark.parametrize("protocol, dtype", [(2, np.float64), (3, np.float32), (4, np.float64)])
def test_deep_clusterings_files_open(protocol, dtype, speech, tmp_path):
    std = np.linspace(1, 2, 9).astype(dtype)
    path = upstream_dcnet(tmp_path, dict(mean=np.zeros(9, dtype), std=std), protocol)
    np.testing.assert_allclose(pretrained.load(path, "dcnet")["model"]["std"], std, rtol=1e-6)
    assert Separator(path)(speech[:2000], 16000).shape == (2, 2000)


def test_pickled_code_never_runs(tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"encoder": Trap()}, tmp_path / "model.ckpt-1.pt")
    with pytest.raises(CheckpointError, match="model.ckpt-1.pt"):
        pretrained.load(tmp_path / "model.ckpt-1.pt")
    with pytest.raises(InputError, match="cmvn.dict"):
        pretrained.load(upstream_dcnet(tmp_path, {"mean": Trap()}))
    assert not (tmp_path / "ran").exists()


def test_upstreams_own_files_open(shared, corpus, speech, tmp_path):
    folder = shared / "upstream/vectors"
    assert Separator(folder / "dcnet.1.pkl")(speech, 16000).shape == (2, len(speech))
    path, v = folder / "model.ckpt-3.pt", np.load(folder / "cpc.npz")
    result = UnitEncoder(path)(v["wave"], 16000, context=True)
    np.testing.assert_array_equal(result.units, v["units"][0])
    np.testing.assert_allclose(result.context, v["c"][0], atol=1e-4)
    train_cpc.main(f"--data {corpus} --out {tmp_path} --init {path} --steps 1 --lr 1e-9".split())
    np.testing.assert_allclose(weights(tmp_path / "last.pt")["encoder.conv.weight"], v["w/conv.weight"], atol=1e-6)
    assert checkpoint.load(tmp_path / "last.pt")["config"]["features"] == "upstream"
