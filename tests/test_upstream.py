"""Our models, given upstream's weights, give upstream's outputs."""

import pickle
import shutil

import numpy as np
import pytest
import torch
from conftest import weights
from renames import RENAMES, translate

from minispeech import upstream
from minispeech.checkpoint import CheckpointError
from minispeech.data import cpc as crops
from minispeech.encode import UnitEncoder
from minispeech.errors import InputError
from minispeech.models.cpc import CPCLoss, Encoder
from minispeech.models.dcnet import DCNet, affinity_loss
from minispeech.models.dfsmn import DFSMN
from minispeech.models.diffspeech import DiffNet
from minispeech.models.tacotron import Tacotron2
from minispeech.separate import Separator


@pytest.fixture
def vectors(shared):
    def load(name, model):
        arrays = {
            key: torch.from_numpy(value) for key, value in np.load(shared / f"upstream/vectors/{name}.npz").items()
        }
        state = {key[2:]: value for key, value in arrays.items() if key.startswith("w/")}
        missing, _ = model.load_state_dict(translate(name, state) if name in RENAMES else state, False)
        assert set(missing) <= {"mean", "std", "mel_mean", "mel_std"}
        return model.eval(), arrays

    return load


def close(ours, theirs):
    torch.testing.assert_close(torch.as_tensor(ours), theirs, atol=1e-4, rtol=0, check_dtype=False)


def test_cpc_encoder(vectors):
    model, v = vectors("cpc", Encoder(channels=32, n_codes=16, z_dim=8, c_dim=12, revive=False))
    close(torch.cat(crops.features([v["wave"].numpy()], "upstream")).T[None], v["mel"])
    for ours, name in zip(model.encode(v["mel"]), ("z", "c", "units"), strict=True):
        close(ours, v[name])
    _, _, vq_loss, perplexity = model.train()(v["mel"])
    close(vq_loss, v["vq_loss"])
    close(perplexity, v["perplexity"])
    close(model.quantizer.embedding, v["embedding_after_step"])


def test_cpc_loss(vectors):
    model, v = vectors("cpc_loss", CPCLoss(8, 12, n_steps=3, n_negatives=4))
    loss, accuracy = model(v["z"], v["c"], 2, (v["negative_crop"], v["negative_frame"]))
    close(loss, v["loss"])
    close(accuracy, v["accuracy"])


def test_dcnet(vectors):
    model, v = vectors("dcnet", DCNet(9, hidden=6, embedding_dim=4))
    close(embeddings := model(v["features"]), v["embeddings"])
    close(affinity_loss(embeddings, v["target_index"], v["vad_mask"]), v["loss"])


def test_tacotron(vectors):
    sizes = dict(
        embedding_width=8, encoder_width=8, speaker_width=4, prenet_width=7, decoder_width=12, attention_width=6
    )
    model = Tacotron2(11, 3, 5, **sizes, location_filters=4, location_kernel=5, postnet_width=8, prenet_dropout=0)
    model, v = vectors("tacotron", model)
    outputs = model(v["tokens"], torch.tensor([6, 6]), v["mel"], v["speakers"])
    for ours, name in zip(outputs, ("mel_before", "mel_after", "stop_logits", "attention"), strict=True):
        close(ours, v[name])


def test_diffnet(vectors):
    model, v = vectors("diffnet", DiffNet(5, 6, 8, layers=3, dilation_cycle=2))
    close(model(v["noisy_mel"], v["step"], v["condition"]), v["noise"])


def test_dfsmn(vectors):
    model, v = vectors("dfsmn", DFSMN(12, 5, 10, 6, left=4, right=1, n_units=3, select_after=1))
    close(model(v["features"]), v["logits"])


def test_a_published_cpc_checkpoint_encodes_and_fine_tunes(shared, corpus, tmp_path):
    import train_cpc

    path, v = shared / "upstream/vectors/model.ckpt-3.pt", np.load(shared / "upstream/vectors/cpc.npz")
    result = UnitEncoder(path)(v["wave"], 16000, context=True)
    np.testing.assert_array_equal(result.units, v["units"][0])
    np.testing.assert_allclose(result.context, v["c"][0], atol=1e-4)
    train_cpc.main(f"--data {corpus} --out {tmp_path} --init {path} --steps 1 --lr 1e-9".split())
    np.testing.assert_allclose(weights(tmp_path / "last.pt")["encoder.conv.weight"], v["w/conv.weight"], atol=1e-6)
    assert torch.load(tmp_path / "last.pt", weights_only=True)["config"]["features"] == "upstream"


def test_published_dcnet_weights_separate(shared, speech):
    folder = shared / "upstream/vectors"
    state = upstream.load(folder / "dcnet.1.pkl", "dcnet")
    assert Separator(folder / "dcnet.1.pkl")(speech, 16000).shape == (2, len(speech))
    pytest.importorskip("numpy._core", reason="the reference reader needs the NumPy that wrote the file")
    with open(folder / "cmvn.dict", "rb") as file:  # a trusted file, read the ordinary way as the reference
        close(state["model"]["std"], torch.from_numpy(pickle.load(file)["std"]))


def test_pickled_code_never_runs(shared, tmp_path):
    class Trap:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    torch.save({"encoder": Trap()}, tmp_path / "model.ckpt-1.pt")
    with pytest.raises(CheckpointError, match="model.ckpt-1.pt"):
        upstream.load(tmp_path / "model.ckpt-1.pt")
    shutil.copy(shared / "upstream/vectors/dcnet.1.pkl", tmp_path)
    (tmp_path / "cmvn.dict").write_bytes(pickle.dumps({"mean": Trap()}))
    with pytest.raises(InputError, match="cmvn.dict"):
        upstream.load(tmp_path / "dcnet.1.pkl")
    assert not (tmp_path / "ran").exists()
