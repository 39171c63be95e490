"""The public functions, called as a researcher would: with tensors, PCM, lists, and the axes the other way round."""

import numpy as np
import pytest
import torch

from minispeech import audio, encode, features, metrics
from minispeech.errors import InputError
from minispeech.plot import plot_runs
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer

MEL = features.MELS["16k"]
FORMS = {
    "pcm": lambda wave: (wave * 32768).round().astype(np.int16),
    "float64": lambda wave: wave.astype(float),
    "tensor": lambda wave: torch.tensor(wave, requires_grad=True),
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_a_wave_is_the_same_sound(form, speech, tmp_path):
    audio.write(tmp_path / "a.wav", form(speech), 16000)
    np.testing.assert_allclose(audio.read(tmp_path / "a.wav")[0], speech, atol=1e-4)
    expected = audio.resample(speech, 16000, 8000)
    np.testing.assert_allclose(audio.resample(form(speech), 16000, 8000), expected, atol=1e-4)


def test_arrays_and_tensors_give_the_same_features_and_scores(speech):
    tensor = torch.from_numpy(speech)
    for function in (features.log_mel, features.pitch):
        assert torch.equal(function(speech, MEL), function(tensor, MEL))
    assert metrics.si_sdr(tensor.roll(1), tensor) == metrics.si_sdr(np.roll(speech, 1), speech)
    assert metrics.bitrate([[0, 1, 2, 3]]) == 100


def test_what_would_come_out_wrong_is_refused(trained, speech, tmp_path):
    cases = [
        ("transpose", lambda: audio.resample(speech[None], 16000, 8000)),
        ("transpose", lambda: audio.write(tmp_path / "a.wav", np.stack([speech] * 2), 16000)),
        ("transpose", lambda: features.griffin_lim(features.log_mel(speech, MEL).T, MEL)),
        ("transpose", lambda: features.log_mel(np.stack([speech] * 2, 1), MEL)),
        ("give floats", lambda: features.pitch(FORMS["pcm"](speech), MEL)),
        ("no known scale", lambda: audio.resample([0, 9000, -9000], 16000, 8000)),
        ("a list of texts", lambda: Synthesizer(trained("tacotron")).mels("lumi", "v1")),
        ("at least 0", lambda: Synthesizer(trained("diffspeech"), sampling_steps=-1)),
        ("only WAV", lambda: audio.write(tmp_path / "a.flac", speech, 16000)),
        ("non-finite", lambda: audio.write(tmp_path / "a.wav", speech * np.nan, 16000)),
        ("from 0 to 1", lambda: Detector(trained("kws"), thresholds=80)),
        ("give 2 to", lambda: Separator(trained("dcnet"), speakers=0)),
        ("not the name of a picture", lambda: plot_runs(trained("kws").parent, tmp_path / "a.txt")),
    ]
    for message, call in cases:
        with pytest.raises(InputError, match=message):
            call()
    assert not any(tmp_path.iterdir())


def test_paths_may_be_strings_and_a_wave_may_be_empty(trained, corpus, tmp_path):
    assert encode.evaluate(encode.UnitEncoder(str(trained("cpc"))), str(corpus / "v1"))["codes"] == 16
    plot_runs(str(trained("cpc").parent), str(tmp_path / "new/curves.svg"))
    assert b"<svg" in (tmp_path / "new/curves.svg").read_bytes()
    assert Separator(trained("dcnet"))(np.zeros(0), 16000).shape == (2, 0)
