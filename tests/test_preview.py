from types import SimpleNamespace

import numpy as np
import pytest
import soundfile as sf

from minispeech.data.preview import write_preview

RATE = 16000


@pytest.mark.parametrize("count, shown", [(4, [5, 4, 1, 0]), (8, [5, 4, 3, 2, 1, 0])])
def test_what_is_kept_of_the_shortest_and_longest_clips_can_be_heard(tmp_path, count, shown):
    lengths = 1600 * np.arange(6, 0, -1)
    waves = np.random.default_rng(0).uniform(-0.01, 0.01, (6, RATE))
    names = [SimpleNamespace(name=f"é\t{index}\n") for index in range(6)]
    clips = SimpleNamespace(lengths=lengths, utterances=names)
    write_preview(tmp_path / "run/kept.wav", clips, lambda index: (waves[index], 800, 800 + lengths[index]), count)

    sound, _ = sf.read(tmp_path / "run/kept.wav")
    labels = [line.split("\t") for line in (tmp_path / "run/kept.txt").read_text("utf-8").splitlines()]
    for index, (start_s, end_s, name) in zip(shown, labels, strict=True):
        assert name == f"é {index}"
        heard = sound[round(float(start_s) * RATE) : round(float(end_s) * RATE)]
        np.testing.assert_allclose(heard, 50 * waves[index, 800 : 800 + lengths[index]], atol=1e-3)
    assert (tmp_path / "run/kept.png").read_bytes().startswith(b"\x89PNG")
