import json

import numpy as np
import pytest
import soundfile as sf
import torch
from conftest import train

from minispeech import audio
from minispeech.__main__ import main
from minispeech.data import mixtures
from minispeech.data.corpus import read_corpus
from minispeech.errors import InputError
from minispeech.metrics import si_sdr
from minispeech.separate import Separator


@pytest.mark.parametrize("rate, samples", [(8000, 32640), (8000, 90001), (44100, 200003), (11025, 17)])
def test_outputs_keep_rate_length_and_level(trained, rate, samples):
    wave = (0.2 * np.sin(np.arange(samples) * 2000 / rate) * np.hanning(samples)).astype("f")
    outputs = Separator(trained("dcnet"), speakers=3)(wave, rate)
    assert outputs.shape == (3, samples)
    np.testing.assert_allclose(outputs.sum(0), wave, atol=5e-3)


def test_speakers_stay_on_their_outputs_across_silence_and_turns(trained):
    separator, time = Separator(trained("dcnet")), np.arange(40 * 8000) / 8000
    low = np.sin(2 * np.pi * 300 * time) * ((time < 12) | (time > 27))
    high = np.sin(2 * np.pi * 3000 * time) * ((time < 9) | (time > 20) & (time < 26) | (time > 33))

    class Fickle(torch.nn.Module):  # tells low from high perfectly, but in new coordinates at each call
        def forward(self, features):
            is_high = (torch.arange(features.shape[1]) > features.shape[1] // 2).long().repeat(len(features))
            return torch.linalg.qr(torch.randn(3, 3))[0][is_high][None]

    separator._model = Fickle()
    outputs = separator(0.1 * (low + high), 8000)
    assert min(max(si_sdr(output, source) for output in outputs) for source in (low, high)) > 20


def test_the_command(trained, speech, tmp_path, capsys):
    audio.write(tmp_path / "a.wav", np.tile(speech, 5), 16000)
    main(f"separate {trained('dcnet')} {tmp_path}/a.wav --out {tmp_path}/out --hard --masks --picture".split())
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == [
        "a.png",
        "a_masks.npy",
        "a_s1.wav",
        "a_s2.wav",
    ]
    masks, info = np.load(tmp_path / "out/a_masks.npy"), sf.info(tmp_path / "out/a_s2.wav")
    assert (
        set(np.unique(masks)) == {0, 1}
        and masks.shape[1] == 5 * len(speech) // 2 // Separator(trained("dcnet"))._spectra.hop + 1
    )
    assert (info.frames, info.samplerate) == (
        5 * len(speech),
        16000,
    ) and "hears up to 4000 Hz" in capsys.readouterr().err


def test_ready_mixtures_of_three_with_unequal_lengths(corpus, tmp_path, capsys):
    for n in range(6):
        sources = [audio.read(corpus / f"v{k + 1}/wavs/00{n}.wav")[0][: 6000 + 900 * n] / 2 for k in range(3)]
        for name, wave in zip(("mix", "s1", "s2", "s3"), (sum(sources), *sources), strict=True):
            (tmp_path / "data" / name).mkdir(parents=True, exist_ok=True)
            audio.write(tmp_path / f"data/{name}/{n}.wav", wave, 16000)
    run = train(
        "dcnet",
        tmp_path / "data",
        tmp_path / "run",
        "--steps",
        2,
        "--loss",
        "classic",
        "--seconds",
        9,
        "--set",
        "rnn=gru",
    )
    main(f"evaluate {run}/best.pt --data {tmp_path}/data".split())
    scores = json.loads(capsys.readouterr().out)
    assert scores["mixtures"] == 6 and scores["ideal_binary_mask_si_sdri"] > max(5, scores["si_sdri"])


def test_one_speaker_is_refused_with_the_count(corpus):
    clips = mixtures.load(read_corpus(corpus), 8000).where(lambda u: u.speaker == "v1")
    with pytest.raises(InputError, match="1 speakers cannot make mixtures of 2"):
        mixtures.Mixtures(clips, mixtures.Spectra(), 2, 4, 1.0)
