import io
import json
import shutil
import sys
import tracemalloc

import numpy as np
import pytest
import scipy.stats
import soundfile as sf
import torch
from tunes import RATE, TUNES, assert_same_events, notes, recording, save_model

from minispeech import audio, checkpoint, metrics, spot
from minispeech.__main__ import main
from minispeech.data.corpus import Utterance
from minispeech.data.kws.frontend import input_frames
from minispeech.data.kws.recordings import signature
from minispeech.errors import InputError
from minispeech.features import log_mel
from minispeech.models.dfsmn import keyword_scores
from minispeech.spot import Detector

WAVE, SAID = recording("going up", "down", "going up")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("spot") / "tunes.pt")


def write(path, wave, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    sf.write(path, wave, rate)
    return path


def run(*args):
    main([str(arg) for arg in args])


def refused(capsys, *args):
    with pytest.raises(SystemExit, match="2"):
        run(*args)
    return capsys.readouterr()


def pipe(monkeypatch, data):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(data))))


def lines(capsys):
    return [json.loads(line) for line in capsys.readouterr().out.splitlines()]


def events(printed):
    return [list(line.values())[1:] for line in printed]


def naive_events(detector, wave):
    """(keyword, score) by the training pass over the whole recording, and a loop over its frames."""
    logits = detector.model(input_frames(torch.from_numpy(wave)[None], detector.settings)[None])[0]
    scores, starts = keyword_scores(logits.detach().log_softmax(1), detector.n_states)
    best = scores.amax(1).tolist()
    found = []
    fired = -1
    for frame, winner in enumerate(scores.argmax(1).tolist()):
        keyword = detector.keywords[winner]
        first = max(frame - 4, 0)
        is_peak = first + np.argmax(best[first : frame + 5]) == frame
        if is_peak and best[frame] >= detector.thresholds[keyword] and starts[frame, winner] > fired:
            found.append((keyword, best[frame]))
            fired = frame
    return found


# The detector


def test_each_utterance_fires_once_and_in_place(model):
    assert_same_events(Detector(model)(WAVE), SAID, within=0.12)


@pytest.mark.parametrize("order", [(0, 1, 2), (1, 2, 3), (0, 2, 1, 3), (3, 2, 1, 0)])
def test_a_part_of_a_keyword_or_another_order_does_not_fire(model, order):
    wave = WAVE[:RATE].copy()
    tune = notes(np.take(TUNES["going up"], order))
    wave[2000 : 2000 + len(tune)] += tune
    assert Detector(model)(wave) == []


@pytest.mark.parametrize("seed", range(4))
def test_any_cuts_give_the_events_of_the_naive_decoder(model, seed):
    rng = np.random.default_rng(seed)
    wave = WAVE[rng.integers(RATE) : -rng.integers(1, 2 * RATE)]
    detector = Detector(model, thresholds=dict(zip(TUNES, 10 ** rng.uniform(-4, -1, 2), strict=True)))
    detector.push(WAVE[:22000])
    detector.reset()
    chunks = np.split(wave, np.sort(rng.integers(len(wave), size=5**seed)))
    pushed = [event for chunk in chunks for event in detector.push(chunk)] + detector.flush()
    assert_same_events(pushed, detector(wave))
    assert_same_events([(event.keyword, event.score) for event in pushed], naive_events(detector, wave))


@pytest.mark.parametrize("rate, channels", [(44100, 2), (11025, 3)])
def test_any_rate_and_channel_count(model, rate, channels):
    wave = np.tile(recording("going up", "down", "going up", rate=rate)[0][:, None], channels)
    streamed = list(Detector(model).stream(np.array_split(wave, 31), rate))
    assert_same_events(streamed, SAID, within=0.12)
    assert_same_events(streamed, Detector(model)(wave, rate))


def test_an_event_comes_within_the_latency_and_time_goes_on_after_a_change_of_format(model):
    detector = Detector(model)
    waited_s = (detector.model.delay + 4 + 2) * 0.04  # look-ahead, confirming the peak, the frame and the chunk
    starts = range(0, len(WAVE), 640)
    late_s = [(start + 640) / RATE - event.end for start in starts for event in detector.push(WAVE[start:][:640])]
    assert len(late_s) == 3 and max(late_s) <= waited_s
    wave, said = recording("down", rate=48000)
    later = detector.push((32767 * np.c_[wave, wave]).astype(np.int16), 48000) + detector.flush()
    assert_same_events(later, [("down", *np.add(said[0][1:], len(WAVE) / RATE))], within=0.12)


@pytest.mark.parametrize("other", ["silent", "hiss", "inverted"])
@pytest.mark.parametrize("side", [0, 1])
def test_a_dead_or_inverted_channel_changes_nothing(model, other, side):
    second = dict(silent=0 * WAVE, hiss=np.random.default_rng(1).normal(0, 5e-5, len(WAVE)), inverted=-WAVE)[other]
    detector = Detector(model, thresholds=0.01)
    assert_same_events(detector(np.roll(np.c_[WAVE, second], side, 1)), detector(WAVE))


@pytest.mark.parametrize("samples", [0, 1, 1500])
def test_a_recording_too_short_for_a_keyword(model, samples):
    detector = Detector(model, thresholds=1e-6)
    assert detector(WAVE[:samples]) == detector.push(WAVE[:samples]) + detector.flush() == []
    assert detector.best(WAVE[:samples]) is None


def test_gradients_still_flow_through_the_cached_mel_filters(model):
    detector = Detector(model)
    detector(WAVE)
    wave = torch.randn(4000, requires_grad=True)
    log_mel(wave, detector.settings).sum().backward()
    assert wave.grad.any()


@pytest.mark.parametrize("thresholds, message", [(0, "from 0 to 1"), (np.nan, "from 0 to 1"), ({"up": 0.5}, "down")])
def test_a_wrong_threshold_is_refused(model, thresholds, message):
    with pytest.raises(InputError, match=message):
        Detector(model, thresholds=thresholds)


def test_a_base_is_refused(model, tmp_path):
    state = checkpoint.load(model)
    state["config"]["symbols"] = ["a"]
    torch.save(state, tmp_path / "base.pt")
    with pytest.raises(InputError, match="a base, which knows no keyword"):
        Detector(tmp_path / "base.pt")


# The command


def test_the_command_reads_files_and_a_pipe(model, tmp_path, capsys, monkeypatch):
    path = write(tmp_path / 'a "b" é.wav', WAVE)
    pipe(monkeypatch, sf.read(path, dtype="int16")[0].repeat(2).tobytes())
    run("spot", model, "-", path, "--channels", 2)
    printed = lines(capsys)
    assert [line["file"] for line in printed] == ["-"] * 3 + [str(path)] * 3
    assert list(printed[0]) == ["file", "keyword", "start", "end", "score"]
    assert_same_events(events(printed[:3]), events(printed[3:]))


def test_a_wav_on_the_pipe_is_read_by_its_header(model, tmp_path, capsys, monkeypatch):
    wave, said = recording("down", rate=44100)
    pipe(monkeypatch, write(tmp_path / "a.wav", np.c_[wave, wave], 44100).read_bytes())
    run("spot", model, "-")
    assert_same_events(events(lines(capsys)), said, within=0.12)


@pytest.mark.parametrize("given", [["GOING_UP=1"], ["down=0.5", "1"], ["1", "down=0.5"]])
def test_a_words_threshold_wins_over_the_one_for_all(model, tmp_path, capsys, given):
    run("spot", model, write(tmp_path / "a.wav", WAVE), *(f"--threshold={text}" for text in given))
    assert [line["keyword"] for line in lines(capsys)] == ["down"]


def test_times_in_a_listed_excerpt_are_those_of_its_file(model, tmp_path, capsys):
    write(tmp_path / "a.wav", WAVE)
    (tmp_path / "list.jsonl").write_text(json.dumps(dict(audio_filepath="a.wav", offset=2.0, duration=2.0)))
    run("spot", model, tmp_path / "list.jsonl")
    assert_same_events(events(lines(capsys)), SAID[1:2], within=0.12)


def test_best_labels_each_input_whatever_the_threshold(model, tmp_path, capsys):
    for name, wave in dict(a=WAVE, b=WAVE[:RATE], c=WAVE[:1500]).items():
        write(tmp_path / f"{name}.wav", wave)
    printed = refused(capsys, "spot", model, tmp_path, "--best")
    first, second = events(map(json.loads, printed.out.splitlines()))
    assert "c.wav: too short" in printed.err
    highest = max(Detector(model)(*audio.read(tmp_path / "a.wav")), key=lambda event: event.score)
    assert first[3] == highest.score and second[3] < 0.1


def test_save_keeps_the_audio_of_each_event(model, tmp_path, capsys, monkeypatch):
    pcm = (32768 * np.r_[np.zeros(25 * RATE), WAVE]).astype("<i2")  # longer than what is remembered
    pipe(monkeypatch, pcm.tobytes())
    run("spot", model, "-", "--save", tmp_path)
    clips = sorted(tmp_path.iterdir())
    assert len(clips) == 3
    for event, path in zip(lines(capsys), clips, strict=True):
        expected = pcm[round(RATE * (event["start"] - 0.7)) : round(RATE * (event["end"] + 0.2))]
        np.testing.assert_allclose(sf.read(path, dtype="int16")[0], expected, atol=1)


def test_save_refuses_before_any_work_and_never_replaces_an_input(model, tmp_path, capsys):
    first, second = (write(tmp_path / "in" / name, WAVE) for name in ("a.wav", "b[1].wav"))
    heard = tmp_path / "heard"
    run("spot", model, second, "--save", heard)
    clips = sorted(heard.iterdir())
    assert len(lines(capsys)) == len(clips) == 3
    clips[0].write_bytes(b"mine")
    printed = refused(capsys, "spot", model, first, second, "--save", heard)
    assert "--overwrite" in printed.err and not printed.out
    assert sorted(heard.iterdir()) == clips and clips[0].read_bytes() == b"mine"
    assert "is an input" in refused(capsys, "spot", model, second, clips[1], "--save", heard, "--overwrite").err
    run("spot", model, second, "--save", heard, "--overwrite")
    assert sf.info(clips[0]).duration > 1


# Scores


def test_intervals_match_scipy():
    for count, total in [(0, 10), (3, 10), (10, 10), (17, 4000)]:
        wilson = scipy.stats.binomtest(count, total).proportion_ci(method="wilson")
        assert metrics.share_interval(count, total) == pytest.approx(tuple(wilson), abs=1e-6)
    for count in (0, 1, 12, 5000):
        exact = np.nan_to_num(scipy.stats.chi2.ppf([0.025, 0.975], [2 * count, 2 * count + 2])) / 2
        assert metrics.rate_interval(count, hours=0.5) == pytest.approx(exact / 0.5, rel=1e-4)


def test_evaluate_counts_misses_false_alarms_and_confusions(model, tmp_path, capsys):
    write(tmp_path / "words/going_up/a.wav", recording(*["going up"] * 3)[0])
    write(tmp_path / "words/down/wrong.wav", recording("going up")[0])
    write(tmp_path / "other/a.wav", recording("down", "down")[0])
    flags = "--data", tmp_path / "words", "--negatives", tmp_path / "other", "--det", tmp_path / "det.png"
    run("evaluate", model, *flags)
    (scores,) = lines(capsys)
    hours = (6 * 1.64 + 3) / 3600
    expected = dict(positives=4, miss_percent=25, false_alarms=3, false_alarms_per_hour=3 / hours, accuracy_percent=75)
    assert {key: scores[key] for key in expected} == pytest.approx(expected)
    assert scores["confusions"] == {"going up": {"going up": 3}, "down": {"going up": 1}}
    by_keyword = [(row["miss_percent"], row["false_alarms"]) for row in scores["keywords"].values()]
    assert by_keyword == [(0, 1), (100, 2)]
    assert {row["threshold"]: row["false_alarms"] for row in scores["det"]}[0.5] == 3
    assert (tmp_path / "det.png").read_bytes().startswith(b"\x89PNG")
    assert "det.png" in refused(capsys, "evaluate", model, *flags).err


def test_evaluate_takes_a_flat_folder_of_words_for_the_one_keyword(tmp_path, capsys):
    write(tmp_path / "data/five.wav", recording(*["down"] * 5)[0])
    heard = write(tmp_path / "heard.wav", recording("down")[0])
    shutil.copy(heard, tmp_path / "data/renamed.wav")
    model = save_model(tmp_path / "one.pt", ["down"], recordings=[signature(Utterance("heard", heard))])
    scores = spot.evaluate(Detector(model), tmp_path / "data")
    assert [scores[key] for key in ("positives", "miss_percent", "false_alarms", "training_files")] == [6, 0, 0, 1]
    assert scores["false_alarms_per_hour_interval"] == pytest.approx([0, 3.689 / scores["hours"]], rel=1e-3)
    assert scores["accuracy_percent"] is None
    assert "training also heard 1 of these recordings" in capsys.readouterr().err
    assert spot.evaluate(Detector(model, thresholds=1), tmp_path / "data")["miss_percent"] == 100


def test_evaluate_takes_running_speech_for_negatives_in_constant_memory(tmp_path):
    detector = Detector(save_model(tmp_path / "one.pt", ["down"]))
    talk = notes(5 * TUNES["going up"] + TUNES["down"])

    def peak_bytes(copies):
        wave = np.tile(talk, copies)
        path = write(tmp_path / "talk.wav", wave + np.resize(WAVE[:RATE], len(wave)))
        tracemalloc.start()
        scores = spot.evaluate(detector, path)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert scores["positives"] == 0 and scores["false_alarms"] == copies
        return peak

    assert peak_bytes(60) < 1.3 * peak_bytes(20)
