import io
import json
import sys

import numpy as np
import pytest
import torch

import train_kws
from minispeech import audio, spot
from minispeech.__main__ import main
from minispeech.data import demo
from minispeech.models.dfsmn import keyword_scores
from minispeech.spot import Detector


@pytest.fixture(scope="module")
def model(corpus, tmp_path_factory):
    out = tmp_path_factory.mktemp("spotter")
    flags = "--keywords minami --steps 220 --batch-size 8 --valid-batches 8 --lr 6e-3"
    flags += " --false-alarms 20"  # its three minutes of held-out scenes cannot calibrate a lower rate
    flags += " --workers 0 --set width=48 memory_width=24 n_units=3"
    train_kws.main([*flags.split(), "--data", str(corpus), "--out", str(out)])
    return out / "best.pt"


@pytest.fixture(scope="module")
def recording():
    rng = np.random.default_rng(5)
    parts = [demo.speak(text, "v6", rng) for text in ("minami", "salo fila", "minami", "minami", "efa")]
    edges = np.cumsum([0, *map(len, parts)]) / 16000
    return 0.3 * np.concatenate(parts), [edges[i : i + 2] for i in (0, 2, 3)]


def test_each_utterance_fires_once_and_in_place(model, recording):
    events = Detector(model)(recording[0])
    assert len(events) == 3
    for event, (start, end) in zip(events, recording[1], strict=True):
        assert event.keyword == "minami" and start < event.start < event.end < end


@pytest.mark.parametrize("rate, channels, cuts", [(16000, 1, 0), (16000, 1, 900), (44100, 2, 60), (11025, 3, 9)])
def test_streaming_gives_the_offline_events(model, recording, rate, channels, cuts):
    wave = np.tile(audio.resample(recording[0], 16000, rate)[:, None], channels)
    detector = Detector(model, thresholds=0.05)
    detector.push(wave[:9000], rate)
    detector.reset()
    chunks = np.split(wave, np.sort(np.random.default_rng(cuts).integers(len(wave), size=cuts)))
    streamed, offline = list(detector.stream(chunks, rate)), detector(wave, rate)
    assert len(offline) >= 3
    np.testing.assert_allclose([event[1:] for event in streamed], [event[1:] for event in offline], atol=1.1e-3)


def test_latency_memory_and_a_change_of_format(model, recording):
    detector, wave, sizes = Detector(model), recording[0], set()
    for start in range(0, len(wave), 640):
        for event in detector.push(wave[start : start + 640]):
            assert (start + 640) / 16000 - event.end <= detector.latency_s + 0.04
        sizes.add(sum(part.numel() for part in detector._cache) + detector._recent.size)
        assert len(detector._samples) < 1300
    assert len(sizes) == 1
    pcm = (32767 * np.tile(audio.resample(wave, 16000, 48000)[:, None], 2)).astype(np.int16)
    later = detector.push(pcm, 48000) + detector.flush()
    assert [event.end - len(wave) / 16000 for event in later] == pytest.approx([e.end for e in detector(wave)], abs=0.1)


@pytest.mark.parametrize(
    "order, fires", [([1, 2, 3], True), ([1, 2, 0], False), ([2, 1, 3], False), ([3, 2, 1], False)]
)
def test_all_states_are_needed_in_order(order, fires):
    log_posteriors = (12 * torch.eye(4)[[0, *order, 0]].repeat_interleave(4, 0)).log_softmax(1)
    assert (keyword_scores(log_posteriors, 3)[0].max() > 0.1) == fires


def test_calibration_gives_the_chosen_rate_on_fresh_audio():
    rng = np.random.default_rng(0)
    alarms = [(rng.random(300) >= spot.calibrate(rng.random(300), 3)).sum() for _ in range(500)]
    assert np.mean(alarms) == pytest.approx(3, abs=0.35)
    assert spot.calibrate(np.array([0.1, 0.2]), 1) == spot.calibrate(np.array([]), 1) == spot.MIN_THRESHOLD


def test_the_command_reads_files_and_a_pipe(model, recording, tmp_path, capsys, monkeypatch):
    audio.write(path := tmp_path / 'a "b" é.wav', recording[0], 16000)
    pcm = (32768 * recording[0]).astype("<i2").repeat(2).tobytes() + b"\0"
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pcm)))
    main(["spot", str(model), "-", str(path), "--channels", "2"])
    events = [json.loads(line) for line in capsys.readouterr().out.splitlines()]
    assert [event["file"] for event in events] == ["-"] * 3 + [str(path)] * 3
    assert list(events[0]) == ["file", "keyword", "start", "end", "score"]
    main(["spot", str(model), str(path), "--threshold", "MINAMI=1"])
    assert not capsys.readouterr().out


def test_evaluate(model, corpus, tmp_path, capsys):
    main(["evaluate", str(model), "--data", str(corpus), "--det", str(tmp_path / "det.png")])
    scores = json.loads(capsys.readouterr().out)
    assert scores["positives"] == 16 and scores["miss_percent"] < 30 and scores["false_alarms"] < 4
    assert scores["det"][0]["miss_percent"] < scores["det"][-1]["miss_percent"]
    assert (tmp_path / "det.png").read_bytes().startswith(b"\x89PNG")


def test_export_streams_in_onnxruntime(model, recording, tmp_path):
    import onnxruntime

    from minispeech.data.kws.scenes import rows
    from minispeech.features import MelSettings

    main(["export", str(model), "--out", str(tmp_path / "kws.onnx"), "--channels", "2"])
    session = onnxruntime.InferenceSession(tmp_path / "kws.onnx")
    settings = json.loads(session.get_modelmeta().custom_metadata_map["minispeech"])
    features = rows(torch.from_numpy(np.stack([recording[0], 0.5 * recording[0]])), MelSettings(**settings["features"]))
    cache, outputs = {part.name: np.zeros(part.shape, "f") for part in session.get_inputs()[2:]}, []
    for chunk in features.split(2):
        output, *arrays = session.run(None, dict(cache, features=chunk.numpy(), real=np.ones(len(chunk), "f")))
        cache, outputs = dict(zip(cache, arrays, strict=True)), [*outputs, output]
    expected, delay = Detector(model)._model(features[None])[0].log_softmax(1).detach(), settings["delay_rows"]
    np.testing.assert_allclose(np.concatenate(outputs)[delay:], expected[:-delay], atol=1e-3)
    assert settings["thresholds"] == Detector(model).thresholds
