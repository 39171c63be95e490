import asyncio
import io
import json
import shutil
import socket
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.stats
import soundfile as sf
import torch
from conftest import ROOT, train

import train_kws
from minispeech import audio, checkpoint, spot
from minispeech.__main__ import main
from minispeech.data import demo
from minispeech.models.dfsmn import keyword_scores
from minispeech.spot import Detector, intervals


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


def lines(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def assert_same_events(found, expected):
    assert [event[0] for event in found] == [event[0] for event in expected] != []
    np.testing.assert_allclose([event[1:] for event in found], [event[1:] for event in expected], atol=1.1e-3)


def takes(count, pause_s=0.8):
    """One recording of the keyword said `count` times."""
    rng = np.random.default_rng(count)
    parts = [np.pad(0.3 * demo.speak("minami", "v6", rng), (0, int(16000 * pause_s))) for _ in range(count)]
    return np.concatenate(parts)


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
        sizes.add(sum(part.numel() for part in detector._stream._cache) + detector._stream._recent.size)
        assert len(detector._stream._samples) < 1300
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
    assert spot.calibrate(np.array([0.1, 0.2]), 1) == spot.calibrate(np.array([]), 1) == 0.5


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


@pytest.mark.parametrize("other", ["silent", "hiss", "inverted"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_dead_or_inverted_channel_changes_nothing(model, recording, other, side):
    rng = np.random.default_rng(0)
    wave = recording[0] + rng.normal(0, 2e-3, len(recording[0]))
    second = dict(silent=0 * wave, hiss=rng.normal(0, 5e-5, len(wave)), inverted=-wave)[other]
    stereo = np.roll(np.c_[wave, second], side, 1)
    detector = Detector(model, thresholds=0.01)
    assert_same_events(detector(stereo), detector(wave))
    assert_same_events(list(detector.stream(np.array_split(stereo, 7), 16000)), detector(wave))


def test_a_wav_on_the_pipe_is_read_by_its_header(model, recording, tmp_path, capsys, monkeypatch):
    sf.write(path := tmp_path / "a.wav", np.tile(audio.resample(recording[0], 16000, 44100)[:, None], 2), 44100)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(path.read_bytes())))
    main(["spot", str(model), "-", str(path)])
    events = [list(event.values())[1:] for event in lines(capsys)]
    assert_same_events(events[:3], events[3:])


def test_best_labels_each_input_whatever_the_threshold(model, recording, tmp_path, capsys):
    other = 0.3 * demo.speak("salo fila", "v6", np.random.default_rng(0))
    for name, wave in dict(a=recording[0], b=other, c=other[:1500]).items():
        audio.write(tmp_path / f"{name}.wav", wave, 16000)
    with pytest.raises(SystemExit, match="2"):
        main(["spot", str(model), str(tmp_path), "--best"])
    printed = capsys.readouterr()
    first, second = map(json.loads, printed.out.splitlines())
    assert "c.wav: too short" in printed.err
    highest = max(Detector(model)(*audio.read(tmp_path / "a.wav")), key=lambda event: event.score)
    assert_same_events([list(first.values())[1:]], [highest])
    assert second["keyword"] == "minami" and second["score"] < 0.5
    assert Detector(model).best(other).score == pytest.approx(second["score"], abs=0.01)


def test_save_keeps_the_audio_of_each_event(model, recording, tmp_path, capsys, monkeypatch):
    wave = np.r_[np.zeros(25 * 16000), recording[0]]  # longer than what is remembered
    pcm = (32768 * wave).astype("<i2")
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(pcm.tobytes())))
    main(["spot", str(model), "-", "--save", str(tmp_path / "heard")])
    clips = sorted((tmp_path / "heard").iterdir())
    assert len(clips) == 3
    for event, path in zip(lines(capsys), clips, strict=True):
        expected = pcm[round(16000 * (event["start"] - 0.7)) : round(16000 * (event["end"] + 0.2))]
        np.testing.assert_allclose(sf.read(path, dtype="int16")[0], expected, atol=1)


def test_intervals_match_scipy():
    for count, total in [(0, 10), (3, 10), (10, 10), (17, 4000)]:
        wilson = scipy.stats.binomtest(count, total).proportion_ci(method="wilson")
        assert intervals.share_interval(count, total) == pytest.approx(tuple(wilson), abs=1e-6)
    for count in (0, 1, 12, 5000):
        exact = np.nan_to_num(scipy.stats.chi2.ppf([0.025, 0.975], [2 * count, 2 * count + 2])) / 2
        assert intervals.rate_interval(count, hours=0.5) == pytest.approx(exact / 0.5, rel=1e-4)


def test_evaluate_counts_each_repeat_in_a_flat_folder(model, tmp_path, capsys):
    audio.write(tmp_path / "five.wav", takes(5), 16000)
    audio.write(tmp_path / "one.wav", takes(1), 16000)
    scores = spot.evaluate(Detector(model), tmp_path)
    assert [scores[key] for key in ("positives", "miss_percent", "false_alarms", "training_files")] == [6, 0, 0, 0]
    assert scores["false_alarms_per_hour_interval"] == pytest.approx([0, 3.689 / scores["hours"]], rel=1e-3)
    assert scores["miss_percent_interval"][1] > 30
    assert "add hours of --negatives" in capsys.readouterr().err
    assert spot.evaluate(Detector(model, thresholds=1), tmp_path)["miss_percent"] == 100


def test_evaluate_takes_running_speech_for_negatives_in_constant_memory(model, tmp_path):
    speech = 0.3 * demo.speak("salo fila efa salo fila efa salo minami", "v6", np.random.default_rng(0))

    def peak_bytes(copies):
        audio.write(tmp_path / "talk.wav", np.tile(speech, copies), 16000)
        tracemalloc.start()
        scores = spot.evaluate(Detector(model), tmp_path / "talk.wav")
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert scores["positives"] == 0 and scores["false_alarms"] == copies
        return peak

    assert peak_bytes(100) < 1.3 * peak_bytes(30)


def test_evaluate_gives_accuracy_and_confusions(model, tmp_path):
    """The model's one keyword becomes the second of two, so it is right on one folder and wrong on the other."""
    state = checkpoint.load(model)
    weight, bias = state["model"]["decision.weight"], state["model"]["decision.bias"]
    state["model"]["decision.weight"] = torch.cat([weight[:1], weight[1:], weight[1:]])
    state["model"]["decision.bias"] = torch.cat([bias[:1], bias[1:] - 30, bias[1:]])
    state["config"]["keywords"], state["config"]["model"]["n_classes"] = ["other", "minami"], 9
    state["extra"]["thresholds"]["other"] = 0.5
    torch.save(state, tmp_path / "two.pt")
    for folder, count in (("minami", 3), ("other", 1)):
        (tmp_path / "data" / folder).mkdir(parents=True)
        audio.write(tmp_path / "data" / folder / "a.wav", takes(count), 16000)
    scores = spot.evaluate(Detector(tmp_path / "two.pt"), tmp_path / "data")
    assert scores["accuracy_percent"] == 75
    assert scores["confusions"] == {"other": {"minami": 1}, "minami": {"minami": 3}}
    assert (scores["keywords"]["other"]["miss_percent"], scores["keywords"]["minami"]["false_alarms"]) == (100, 1)


def test_evaluate_knows_a_training_file_under_another_name(model, corpus, tmp_path, capsys):
    shutil.copy(corpus / "v1/wavs/000.wav", tmp_path / "renamed.wav")
    audio.write(tmp_path / "new.wav", takes(1), 16000)
    assert spot.evaluate(Detector(model), tmp_path)["training_files"] == 1
    assert "training also heard 1 of these recordings" in capsys.readouterr().err


def test_evaluate_names_a_listed_file_that_is_missing(trained, tmp_path, capsys):
    audio.write(tmp_path / "here.wav", takes(1), 16000)
    (tmp_path / "list.csv").write_text("path,label\nhere.wav,minami\ngone.wav,minami\n")
    assert spot.evaluate(Detector(trained("kws")), tmp_path / "list.csv")["positives"] == 1
    assert "gone.wav" in capsys.readouterr().err


def test_a_threshold_near_one_is_warned_of(model, recording, tmp_path, capsys):
    state = checkpoint.load(model)
    state["extra"]["thresholds"]["minami"] = 0.99999
    torch.save(state, tmp_path / "deaf.pt")
    audio.write(tmp_path / "a.wav", recording[0], 16000)
    for path in (model, tmp_path / "deaf.pt"):
        main(["spot", str(path), str(tmp_path / "a.wav")])
        assert ("hardly ever fire" in capsys.readouterr().err) == (path != model)


def test_a_base_starts_a_keyword_run(corpus, tmp_path, capsys):
    import train_kws_base

    flags = "--steps 2 --workers 0 --batch-size 1 --valid-batches 1 --set width=8 memory_width=4 n_units=2"
    train_kws_base.main([*flags.split(), "--data", str(corpus), "--out", str(tmp_path / "base")])
    base = checkpoint.load(tmp_path / "base/base.pt", "kws")
    assert "optimizer" not in base
    run = train("kws", corpus, tmp_path / "run", "--steps", 1, "--lr", 1e-9, "--init", tmp_path / "base/base.pt")
    for name, tensor in checkpoint.load(run / "best.pt")["model"].items():
        assert name.startswith("decision") or torch.allclose(tensor, base["model"][name], atol=1e-6)
    with pytest.raises(ValueError, match="a base, which knows no keyword"):
        Detector(tmp_path / "base/base.pt")


def test_evaluate(model, corpus, tmp_path, capsys):
    main(["evaluate", str(model), "--data", str(corpus), "--det", str(tmp_path / "det.png")])
    scores = json.loads(capsys.readouterr().out)
    assert scores["positives"] == 16 and scores["miss_percent"] < 30 and scores["false_alarms"] < 4
    assert scores["det"][0]["miss_percent"] < scores["det"][-1]["miss_percent"]
    assert (tmp_path / "det.png").read_bytes().startswith(b"\x89PNG")


def test_export_streams_in_onnxruntime(model, recording, tmp_path):
    import onnxruntime

    from minispeech.data.kws.frontend import rows
    from minispeech.features import MelSettings

    main(["export", str(model), "--out", str(tmp_path / "kws.onnx"), "--channels", "2"])
    session = onnxruntime.InferenceSession(tmp_path / "kws.onnx")
    settings = json.loads(session.get_modelmeta().custom_metadata_map["minispeech"])
    features = rows(torch.from_numpy(np.stack([recording[0], 0.5 * recording[0]])), MelSettings(**settings["features"]))
    cache, outputs = {part.name: np.zeros(part.shape, "f") for part in session.get_inputs()[2:]}, []
    for chunk in features.split(2):
        output, *arrays = session.run(None, dict(cache, features=chunk.numpy(), real=np.ones(len(chunk), "f")))
        cache, outputs = dict(zip(cache, arrays, strict=True)), [*outputs, output]
    expected, delay = Detector(model)._spotter.model(features[None])[0].log_softmax(1).detach(), settings["delay_rows"]
    np.testing.assert_allclose(np.concatenate(outputs)[delay:], expected[:-delay], atol=1e-3)
    assert settings["thresholds"] == Detector(model).thresholds


def test_export_never_replaces_a_checkpoint(model, tmp_path, capsys):
    from minispeech.export import export

    for name in ("last.pt", "notes.onnx"):
        shutil.copy(model, tmp_path / name)
        with pytest.raises(SystemExit, match="2"):
            main(["export", str(model), "--out", str(tmp_path / name)])
        assert name in capsys.readouterr().err
    with pytest.raises(ValueError, match="is a checkpoint"):
        export(model, tmp_path / "last.pt")
    assert all(path.read_bytes() == model.read_bytes() for path in tmp_path.iterdir())


@pytest.fixture(scope="module")
def audio_graph(model, tmp_path_factory):
    """Of two channels, which also takes in the choice between them."""
    path = tmp_path_factory.mktemp("graph") / "wake.onnx"
    main(["export", str(model), "--audio", "--channels", "2", "--out", str(path)])
    return path


@pytest.fixture(scope="module")
def stereo_pcm(recording):
    """The left channel is dead, and the recording stops just after a keyword."""
    wave = recording[0][: int(16000 * recording[1][2][1]) - 1500]
    return (32768 * np.c_[0 * wave, wave]).astype("<i2")


def test_the_microphone_example_gives_the_same_events_without_torch(model, audio_graph, stereo_pcm):
    program = "import runpy, sys; sys.modules.update(torch=None, minispeech=None); del sys.argv[0]; "
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", program, ROOT / "examples/microphone.py", audio_graph]
    done = subprocess.run(command, input=stereo_pcm.tobytes(), capture_output=True, check=True)
    events = [list(json.loads(line).values()) for line in done.stdout.splitlines()]
    assert len(events) == 3
    assert_same_events(events, Detector(model)(stereo_pcm))


@pytest.mark.parametrize("cut", [0, 100, 511, 512, 639])
def test_the_audio_graph_finds_every_peak_wherever_the_stream_ends(model, audio_graph, stereo_pcm, cut, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "examples")
    from microphone import Listener, open_graph

    pcm = stereo_pcm[: (len(stereo_pcm) // 640 - 4) * 640 + cut]
    listener = Listener(open_graph(str(audio_graph)), threshold=1e-4)
    assert_same_events(listener.push(pcm.tobytes()) + listener.flush(), Detector(model, thresholds=1e-4)(pcm))


def test_the_wyoming_server_gives_the_same_events(model, audio_graph, stereo_pcm, monkeypatch):
    from wyoming.audio import AudioChunk, AudioStart, AudioStop
    from wyoming.client import AsyncTcpClient
    from wyoming.info import Describe, Info
    from wyoming.wake import Detect, Detection, NotDetected

    monkeypatch.syspath_prepend(ROOT / "examples")
    import wyoming_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    args = wyoming_server.parse([str(audio_graph), "--port", str(port)])
    assert args.host == "127.0.0.1"

    async def send(client, names):
        await client.write_event(Detect(names).event())
        await client.write_event(AudioStart(16000, 2, 2).event())
        for chunk in np.array_split(stereo_pcm, 50):
            await client.write_event(AudioChunk(16000, 2, 2, chunk.tobytes()).event())
        await client.write_event(AudioStop().event())

    async def talk():
        server = asyncio.create_task(wyoming_server.serve(args))
        for _ in range(10):  # turns of the loop, in which the server binds its port
            await asyncio.sleep(0.01)
        async with AsyncTcpClient("127.0.0.1", port) as client:
            await client.write_event(Describe().event())
            await send(client, None)
            await send(client, ["another word"])
            replies = [await client.read_event() for _ in range(5)]
        server.cancel()
        return replies

    info, *detections, last = asyncio.run(asyncio.wait_for(talk(), 300))
    assert [found.name for found in Info.from_event(info).wake[0].models] == ["minami"]
    found = [(Detection.from_event(event).name, Detection.from_event(event).timestamp / 1000) for event in detections]
    assert_same_events(found, [(event.keyword, event.end) for event in Detector(model)(stereo_pcm)])
    assert NotDetected.is_type(last.type)
