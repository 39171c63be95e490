"""The keyword graphs, and the example programs that run them."""

import asyncio
import json
import logging
import runpy
import shutil
import socket
import subprocess
import sys

import numpy as np
import onnx
import onnxruntime
import pytest
import scipy.signal
import soundfile as sf
import torch
from conftest import ROOT
from tunes import RATE, TUNES, assert_same_events, recording, save_model
from wyoming.audio import AudioChunk, AudioStart, AudioStop
from wyoming.client import AsyncTcpClient
from wyoming.info import Describe, Info
from wyoming.wake import Detect

from minispeech.__main__ import main
from minispeech.data.kws.frontend import input_frames
from minispeech.features import MelSettings
from minispeech.spot import Detector

MICROPHONE = runpy.run_path(ROOT / "examples/microphone.py")
SERVER = runpy.run_path(ROOT / "examples/wyoming_server.py")
WAVE, SAID = recording("going up", "down", "going up")
ENDS = [(keyword, end) for keyword, _, end in SAID]
PCM = (32768 * np.c_[0 * WAVE, WAVE][:-RATE]).astype("<i2")  # the left is dead, and it stops as a keyword ends


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("export") / "tunes.pt")


@pytest.fixture(scope="module")
def graph(model):
    """Of two channels, which also takes in the choice between them."""
    main(["export", str(model), "--audio", "--channels", "2"])
    return model.with_suffix(".onnx")


def test_the_feature_graph_streams_what_the_model_gives(model, tmp_path):
    main(["export", str(model), "--out", str(tmp_path / "new/kws.onnx"), "--channels", "2"])
    session = onnxruntime.InferenceSession(tmp_path / "new/kws.onnx")
    settings = json.loads(session.get_modelmeta().custom_metadata_map["minispeech"])
    features = input_frames(torch.from_numpy(np.stack([WAVE, 0.5 * WAVE])), MelSettings(**settings["features"]))
    cache = {part.name: np.zeros(part.shape, "f") for part in session.get_inputs()[2:]}
    outputs = []
    for chunk in features.tensor_split([1, 3, 40]):
        output, *arrays = session.run(None, dict(cache, features=chunk.numpy(), real=np.ones(len(chunk), "f")))
        cache = dict(zip(cache, arrays, strict=True))
        outputs.append(output)
    expected = Detector(model).model(features[None])[0].log_softmax(1).detach()
    delay = settings["delay_rows"]
    np.testing.assert_allclose(np.concatenate(outputs)[delay:], expected[:-delay], atol=1e-3)
    assert settings["thresholds"] == dict.fromkeys(TUNES, 0.5)


def test_a_graph_suits_onnxruntime_1_17_and_holds_no_path(graph):
    proto = onnx.load(graph)
    assert proto.ir_version <= 9 and all(opset.version <= 20 for opset in proto.opset_import)
    assert b".py" not in graph.read_bytes()


@pytest.mark.parametrize("name, flags", [("notes.onnx", []), ("last.pt", ["--overwrite"])])
def test_export_replaces_no_file_unasked_and_never_a_checkpoint(model, tmp_path, capsys, name, flags):
    out = tmp_path / name
    shutil.copy(model, out)
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(model), "--out", str(out), *flags])
    assert name in capsys.readouterr().err and out.read_bytes() == model.read_bytes()


def test_the_microphone_example_gives_the_same_events_without_torch(model, graph):
    program = "import runpy, sys; sys.modules.update(torch=None, minispeech=None); del sys.argv[0]; "
    program += "runpy.run_path(sys.argv[0], run_name='__main__')"
    command = [sys.executable, "-c", program, ROOT / "examples/microphone.py", graph]
    done = subprocess.run(command, input=PCM.tobytes(), capture_output=True, check=True)
    events = [list(json.loads(line).values()) for line in done.stdout.splitlines()]
    assert len(events) == 3
    assert_same_events(events, Detector(model)(PCM))


@pytest.mark.parametrize("cut", [0, 100, 511, 512, 639])
def test_the_audio_graph_finds_every_peak_wherever_the_stream_ends(model, graph, cut):
    pcm = PCM[: (len(PCM) // 640 - 4) * 640 + cut]
    listener = MICROPHONE["Listener"](MICROPHONE["open_graph"](str(graph)), threshold=1e-4)
    assert_same_events(listener.push(pcm.tobytes()) + listener.flush(), Detector(model, thresholds=1e-4)(pcm))


# The Wyoming server, through the real client


def stream(pcm=PCM, rate=RATE, names=None):
    form = rate, pcm.itemsize, pcm.shape[1]
    chunks = [AudioChunk(*form, chunk.tobytes()) for chunk in np.array_split(pcm, 53)]
    return [Detect(names), AudioStart(*form), *chunks, AudioStop()]


def serve(graph, messages, *flags):
    """The replies to these messages, up to the one to a last Describe."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    args = SERVER["parse"]([str(graph), "--port", str(port), *map(str, flags)])
    assert args.host == "127.0.0.1"

    async def talk():
        server = asyncio.create_task(SERVER["serve"](args))
        for _ in range(10):  # turns of the loop, in which the server binds its port
            await asyncio.sleep(0.005)
        replies = []
        async with AsyncTcpClient("127.0.0.1", port) as client:
            for message in [*messages, Describe()]:
                await client.write_event(message.event())
            while not replies or replies[-1].type != "info":
                replies.append(await client.read_event())
        await asyncio.sleep(0.005)
        server.cancel()
        return replies

    return asyncio.run(asyncio.wait_for(talk(), 300))


def detections(replies):
    return [(reply.data["name"], reply.data["timestamp"] / 1000) for reply in replies if reply.type == "detection"]


def test_the_server_gives_and_logs_the_detectors_events(model, graph, caplog):
    caplog.set_level(logging.INFO)
    *replies, nothing, info = serve(graph, stream() + stream(PCM[:RATE]))
    assert_same_events(detections(replies), [(event.keyword, event.end) for event in Detector(model)(PCM)])
    assert nothing.type == "not-detected"
    assert [found.name for found in Info.from_event(info).wake[0].models] == list(TUNES)
    assert " connected" in caplog.text and "heard 'down'" in caplog.text


def test_the_server_listens_for_the_names_asked_and_answers_one_that_it_lacks(graph):
    assert [name for name, _ in detections(serve(graph, stream(names=["Going_Up"])))] == ["Going_Up"] * 2
    error, *replies = serve(graph, stream(names=["ok_house"]))
    assert error.type == "error" and "ok_house" in error.data["text"]
    assert_same_events(detections(replies), ENDS, within=0.12)


@pytest.mark.parametrize("rate, channels, width", [(48000, 6, 4), (44100, 1, 2), (11025, 3, 2)])
def test_the_server_takes_any_format(graph, rate, channels, width):
    wave, _ = recording("going up", "down", "going up", rate=rate)
    pcm = np.zeros((len(wave), channels), f"<i{width}")
    pcm[:, -1] = wave * 2.0 ** (8 * width - 1)
    assert_same_events(detections(serve(graph, stream(pcm, rate))), ENDS, within=0.12)


@pytest.mark.parametrize("form", [(0, 2, 1), (RATE, 1, 1), (RATE, 2, 0), (RATE, 2, 3)])
def test_the_server_refuses_a_format_once_and_takes_the_next_stream(graph, form):
    error, *replies = serve(graph, [AudioStart(*form), *[AudioChunk(*form, bytes(8))] * 3, *stream()])
    assert error.type == "error" and "send" in error.data["text"]
    assert [reply.type for reply in replies] == ["detection"] * 3 + ["info"]


@pytest.mark.parametrize("rate", [44100, 48000])
def test_the_servers_resampler_matches_scipy_and_folds_no_hiss_down(rate):
    time = np.arange(rate) / rate
    wave = np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 13000 * time)
    resampler = SERVER["Resampler"](rate, RATE, 1)
    chunks = np.split(wave[:, None], np.sort(np.random.default_rng(0).integers(300, size=40)))
    resampled = np.concatenate([resampler.push(chunk) for chunk in chunks])[:, 0]
    np.testing.assert_allclose(resampled[50:15900], scipy.signal.resample_poly(wave, RATE, rate)[50:15900], atol=0.01)


def test_the_server_takes_a_threshold_for_each_word_and_saves_what_it_hears(graph, tmp_path):
    replies = serve(graph, stream(), "--threshold", "DOWN=0.5", "--threshold", 1, "--save", tmp_path / "heard")
    ((name, end_s),) = detections(replies)
    (path,) = (tmp_path / "heard").iterdir()
    clip, rate = sf.read(path, dtype="int16")
    assert (name, rate) == ("down", RATE) and 1.3 < len(clip) / RATE < 1.7 and not path.stat().st_mode & 0o077
    first = PCM.tobytes().index(clip.tobytes()) // 4
    assert (first + len(clip)) / RATE == pytest.approx(end_s + 0.2, abs=1e-3)


def test_the_server_stands_alone_and_refuses_a_wrong_word_at_once(graph, tmp_path):
    command = [sys.executable, "-I", shutil.copy(ROOT / "examples/wyoming_server.py", tmp_path), graph]
    done = subprocess.run([*command, "--threshold", "up=0.5"], capture_output=True, text=True, timeout=300)
    assert done.returncode == 2 and "choose from going up, down" in done.stderr
