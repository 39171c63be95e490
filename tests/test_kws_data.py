"""The keyword spotter's recordings, scenes and thresholds, and train_kws.py without a base."""

import json
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
import torch
from conftest import same_weights, train

from minispeech import audio, checkpoint
from minispeech.data import demo
from minispeech.data.corpus import Utterance, read_corpora, read_corpus
from minispeech.data.kws import batches, recordings
from minispeech.data.kws.batches import STAGES, KeywordBatches
from minispeech.data.kws.frontend import FEATURES, input_frames
from minispeech.data.kws.recordings import MARGIN, Sounds, keywords_in, load_sounds, split_repeats
from minispeech.data.kws.thresholds import calibrate, report
from minispeech.errors import InputError
from minispeech.features import log_mel
from minispeech.models.dfsmn import spoken

seeded = np.random.default_rng


def word(seed=0, text="minami"):
    wave = 0.3 * demo.speak(text, "v1", seeded(seed))
    first, last = np.flatnonzero(np.abs(wave) > 0.01)[[0, -1]]
    return wave[first:last]


def write_with_pauses(path, sounds, pause_s, rate=16000):
    """Gives the seconds at which each sound starts and ends."""
    pause = np.zeros(int(16000 * pause_s))
    wave = np.concatenate([pause, *(np.r_[sound, pause] for sound in sounds)])
    wave += seeded(0).normal(0, 1e-3, len(wave))
    audio.write(path, audio.resample(wave, 16000, rate), rate)
    lengths = np.array([len(sound) for sound in sounds])
    ends = np.cumsum(lengths + len(pause))
    return np.c_[ends - lengths, ends] / 16000


def paths(*groups):
    return [u.path for group in groups for clips in group for u in clips.utterances]


@pytest.fixture(scope="module")
def sides(corpus):
    return load_sounds(read_corpus(corpus), None, ["Minami"])


@pytest.fixture(scope="module")
def source(sides):
    return KeywordBatches(
        sounds=sides[0], n_batches=5, batch_size=16, n_states=4, stages=STAGES, single_rate=0.5, n_mics=3
    )


# Recordings


@pytest.mark.parametrize(
    "root, files, expected",
    [
        ("computer", ["en/a", "en/b"], [True, True]),
        ("computer", ["alice/a", "bob/a"], [True, True]),
        ("computer", ["computer/a", "talk/a"], [True, False]),
        ("words", ["alice/Computer/en/a", "bob/light/en/a"], [True, False]),
        ("computer", ["not-wake-word/a", "wake-word/a"], None),
    ],
)
def test_keyword_folders_may_have_folders_inside(tmp_path, root, files, expected):
    for name in files:
        write_with_pauses(tmp_path / root / f"{name}.wav", [np.zeros(10)], 0.1)
    corpus = read_corpus(tmp_path / root)
    if expected is None:
        with pytest.raises(InputError, match="'not-wake-word' may not hold"):
            keywords_in(corpus, ["computer"])
    else:
        assert [keyword == "computer" for keyword in keywords_in(corpus, ["computer"]).values()] == expected


def test_each_of_several_corpora_is_judged_by_its_own_folders(tmp_path):
    for index, name in enumerate(["computer/computer/a", "computer/talk/a", "more/train/talk/a", "more/test/talk/a"]):
        write_with_pauses(tmp_path / f"{name}.wav", [np.zeros(10 + index)], 0.1)
    found = keywords_in(read_corpora([tmp_path / "computer", tmp_path / "more"]), ["computer", "test"])
    assert {u.path: word for u, word in found.items() if word} == {tmp_path / "computer/computer/a.wav": "computer"}


def test_speech_that_mentions_a_keyword_is_no_negative(tmp_path):
    texts = ["Smart_Mirror!", "my smart mirror broke", "smart mirrors", "a mirror"]
    for index, text in enumerate(texts):
        write_with_pauses(tmp_path / f"{index}.wav", [np.zeros(10)], 0.1)
        (tmp_path / f"{index}.txt").write_text(text)
    found = keywords_in(read_corpus(tmp_path), ["smart mirror"])
    assert {u.path.stem: keyword for u, keyword in found.items()} == {"0": "smart mirror", "2": "", "3": ""}


def test_two_flat_folders_hold_the_one_keyword_and_one_recording_is_too_few(tmp_path):
    for index, name in enumerate(["monday", "tuesday"]):
        write_with_pauses(tmp_path / name / "a.wav", [word(index)], 0.3)
    both = load_sounds(read_corpora([tmp_path / "monday", tmp_path / "tuesday"]), None, ["minami"])
    assert [len(sounds.positives[0]) for sounds in both] == [1, 1]
    with pytest.raises(InputError, match="at least 2 recordings in a folder named 'minami'"):
        load_sounds(read_corpus(tmp_path / "monday"), None, ["minami"])


def test_no_recording_is_on_both_sides_though_it_is_given_twice(tmp_path):
    for index in range(8):
        write_with_pauses(tmp_path / f"data/{'minami' if index < 2 else 'talk'}/{index}.wav", [word(index)], 0.2)
        write_with_pauses(tmp_path / f"more/{'minami' if index < 1 else 'talk'}/{index}.wav", [word(index)], 0.3)
    data, valid = read_corpus(tmp_path / "data"), read_corpus(tmp_path / "more")
    own, held = load_sounds(data, valid, ["minami"], negatives=[tmp_path / "data/talk", tmp_path / "more/talk"])
    assert sorted(paths(own.positives, own.speech)) == sorted(u.path for u in data.utterances)
    assert sorted(paths(held.positives, held.speech)) == sorted(u.path for u in valid.utterances)


@pytest.mark.parametrize("count, pause_s, rate", [(10, 1, 16000), (6, 0.35, 22050), (2, 1.5, 16000)])
def test_a_file_of_repeats_is_cut_between_them(tmp_path, count, pause_s, rate):
    spans = write_with_pauses(tmp_path / "a.wav", [word(seed) for seed in range(count)], pause_s, rate)
    parts = split_repeats(Utterance("a", tmp_path / "a.wav"))
    for part, (start, end) in zip(parts, spans, strict=True):
        assert start - pause_s < part.start_s < start and end < part.end_s < end + pause_s


def test_a_phrase_with_a_pause_a_word_with_a_knock_or_a_bad_file_is_not_repeats(tmp_path):
    knock = seeded(0).normal(0, 0.2, 2400) * np.exp(-np.arange(2400) / 1000)
    write_with_pauses(tmp_path / "phrase.wav", [word(0), word(1, "salo")], 0.5)
    write_with_pauses(tmp_path / "knock.wav", [word(0), knock], 2)
    audio.write(tmp_path / "brief.wav", np.zeros(20), 16000)
    (tmp_path / "text.wav").write_text("no audio")
    for path in tmp_path.iterdir():
        assert split_repeats(Utterance("a", path)) == [Utterance("a", path)]


def test_one_word_is_told_from_running_speech(tmp_path):
    write_with_pauses(tmp_path / "word.wav", [word()], 1)
    write_with_pauses(tmp_path / "talk.wav", [word(seed) for seed in range(6)], 0.1)
    assert [recordings.is_one_word(u) for u in read_corpus(tmp_path).utterances] == [False, True]


# Scenes


def test_a_frame_is_three_mel_frames_and_the_next_is_two_later():
    wave = torch.randn(2, 4000)
    mels, frames = log_mel(wave, FEATURES, center=False), input_frames(wave, FEATURES)
    assert frames.shape == (5, 2, 120) and torch.equal(frames[3, 1], mels[1, 6:9].flatten())


def test_the_curriculum_has_its_shares_and_takes_changes(source):
    stages = batches.curriculum([("hard.snr_db", (-10, 5))])
    used = Counter(replace(source, stages=stages).stage(step / 50)["snr_db"] for step in range(50))
    assert used == {(0, 20): 5, (-6, 18): 30, (-10, 5): 15} and STAGES["hard"]["snr_db"] == (-8, 15)


@pytest.mark.parametrize(
    "name, value", [("hard.speed", (2, 1)), ("hard.rt60_s", (1, 1e9)), ("x", (0, 1)), ("easy.snr_db", 3)]
)
def test_a_bad_range_is_named(name, value):
    with pytest.raises(InputError, match=f"--stage {name}"):
        batches.curriculum([(name, value)])


@pytest.mark.parametrize("n_states", [2, 4, 9])
def test_only_a_whole_keyword_has_its_last_state(source, n_states):
    source = replace(
        source, sounds=replace(source.sounds, near_misses=source.sounds.positives), n_states=n_states, augment=0.5
    )
    rng = seeded(n_states)
    for kind in ["keyword"] * 20 + ["near miss"] * 120:
        scene = np.zeros((2, batches.SCENE), np.float32)
        source._say(scene, kind, (0.8, 1.25), rng)
        labels = torch.tensor(scene[1])
        states = labels[labels > 0].unique_consecutive().tolist()
        assert np.isfinite(scene).all() and scene[0].any()
        assert states == list(range(1, n_states + 1)) if kind == "keyword" else n_states not in states
        assert all(state in (1, before + 1) for before, state in zip([0, *states], states, strict=False))


def test_no_keyword_is_too_quick_or_too_late_to_count_as_said(source, monkeypatch):
    monkeypatch.setattr(batches, "IN_TRAINING", {"keyword": 1})
    monkeypatch.setattr(batches, "RUN_ON_CHANCE", 1)
    quick = {"easy": STAGES["easy"] | {"speed": (3, 3)}}
    source = replace(source, stages=quick, n_states=12, augment=1, batch_size=48, single_rate=1)
    assert all(spoken(source.batch(0, 0, 0, seeded(seed)).labels, 13, 12).all() for seed in range(3))


def test_the_states_follow_a_positives_marks(source):
    positives = source.sounds.positives[0].select([0])
    marks = {positives.utterances[0]: MARGIN + np.array([100, 4100, 5100])}
    source = replace(source, sounds=Sounds([positives], marks=marks), n_states=2)
    wave, labels = source._word((1, 1), seeded(0))
    assert np.bincount(labels.astype(int)).tolist() == [2 * MARGIN, 4000, 1000]
    assert np.array_equal(wave[labels == 1], positives[0][MARGIN + 100 : MARGIN + 4100, 0])


def test_a_keyword_may_run_straight_into_other_speech(source, monkeypatch):
    def pauses(chance):
        """The level of the 50 ms after each of some keywords."""
        monkeypatch.setattr(batches, "RUN_ON_CHANCE", chance)
        levels = []
        for seed in range(20):
            track, labels = scene = np.zeros((2, batches.SCENE), np.float32)
            source._say(scene, "keyword", (1, 1), seeded(seed))
            if len(after := track[np.flatnonzero(labels)[-1] :][800:1600]):  # unless the scene ends there
                levels.append(after.std())
        return np.percentile(levels, 80)

    assert pauses(0) < 0.05 and pauses(1) > 0.2


def test_some_training_scenes_clip(source, monkeypatch):
    monkeypatch.setattr(batches, "BACKGROUNDS", {"quiet": 1})
    tone = np.tile(np.sin(np.arange(4000, dtype=np.float32)), (400, 1))
    for training, expected in ((True, batches.CLIPPED_CHANCE), (False, 0)):
        waves = replace(source, training=training)._mix(tone, [], STAGES["normal"], seeded(0))
        assert (waves.amax(2) > 0.45).float().mean() == pytest.approx(expected, rel=0.5) and waves.max() <= 1


def test_many_keywords_share_scenes(source):
    def words_per_scene(count):
        sounds = replace(source.sounds, positives=source.sounds.positives * count)
        _, labels = replace(source, sounds=sounds, batch_size=32).batch(0, 0, 0, seeded(0))
        return spoken(labels, 1 + 4 * count, 4).sum(1)

    assert words_per_scene(2).max() == 1 and words_per_scene(10).max() > 1


@pytest.mark.parametrize("seed", range(3))
def test_labels_lie_on_the_word_at_any_tempo(source, seed):
    quiet = STAGES["easy"] | {"snr_db": (90, 90), "level_db": (-20, -20), "rt60_s": (0.05, 0.05)}
    alone = replace(source, sounds=Sounds(source.sounds.positives), stages={"easy": quiet})
    features, labels = alone.batch(0, 0, 0, seeded(seed))
    said = spoken(labels, 5, 4)[:, 0]
    level = features[said, :, 0, 40:80].amax(2)
    assert ((level > level.amax(1, keepdim=True) - 3) == (labels[said] > 0)).float().mean() > 0.95


def test_the_noise_lies_as_far_below_as_the_stage_says(source, monkeypatch, tmp_path):
    monkeypatch.setattr(batches, "BACKGROUNDS", {"noise": 1})
    monkeypatch.setattr(batches, "RECORDED_NOISE_CHANCE", 1)
    audio.write(tmp_path / "hum.wav", 0.03 * np.sin(np.arange(10**5)), 16000)
    corpus = read_corpus(tmp_path)
    noise = recordings.load_whole(corpus, corpus.utterances, None)
    track = np.zeros(16000, np.float32)
    stage = {"snr_db": (12, 12), "speed": (1, 1)}
    replace(source, sounds=Sounds(noise=[noise]))._add_background(track, stage, seeded(0))
    assert 20 * np.log10(track.std()) == pytest.approx(-12, abs=0.1)


def test_scenes_are_seeded_and_mix_channel_counts(source):
    source = replace(source, batch_size=1)
    assert torch.equal(*(source.batch(0, 0, 0, seeded(1)).features for _ in range(2)))
    for rate, expected in ((0, {3}), (0.5, {1, 3}), (1, {1})):
        made = [replace(source, single_rate=rate).batch(0, 0, 0, seeded(seed)) for seed in range(8)]
        assert {batch.features.shape[2] for batch in made} == expected


def test_hard_negatives_fill_a_tenth_of_the_scenes_as_filler_whatever_their_folder(corpus, source, tmp_path):
    audio.write(tmp_path / "minami/tone.wav", 0.1 * np.sin(np.arange(16000) * 2 * np.pi / 3), 16000)
    sounds, held = load_sounds(read_corpus(corpus), None, ["Minami"], hard_negatives=[tmp_path])
    rng, tones = seeded(0), 0
    for _ in range(300):
        track, labels = scene = np.zeros((2, batches.SCENE), np.float32)
        replace(source, sounds=sounds)._talk(scene, (1, 1), rng)
        if np.square(np.diff(track)).sum() > 2 * np.square(track).sum():  # far higher than any speech
            tones += 1
            assert not labels.any()
    assert 18 < tones < 45 and not held.hard_negatives


def test_stress_changes_the_loudness_of_a_word_only_in_augmented_training(source):
    def loudness(**changes):
        wave, labels = replace(source, **changes)._word((1, 1), seeded(0))
        return np.array([wave[labels == state].std() for state in range(1, 5)])

    plain = loudness(augment=0)
    assert loudness(augment=1, training=False) == pytest.approx(loudness(augment=0, training=False))
    gains_db = 20 * np.log10(loudness(augment=1) / plain)
    assert np.ptp(gains_db) > 2 and -20 < gains_db.min() < gains_db.max() < 3


# Thresholds


def test_calibration_gives_the_chosen_rate_on_fresh_audio():
    alarms = [(torch.rand(300) >= calibrate(torch.rand(300), 3, 0.5)).sum() for _ in range(500)]
    assert np.mean(alarms) == pytest.approx(3, abs=0.35)
    assert calibrate(torch.tensor([0.1, 0.2]), 1, 0.5) == calibrate(torch.tensor([]), 1, 0.5) == 0.5


def test_the_report_gives_the_evidence_and_warns_of_a_deaf_threshold(sides, monkeypatch):
    state = {"step": 3000, "scores": {"miss_percent": 20.0, "false_alarms": 0}, "extra": {"thresholds": {"go": 1.0}}}
    monkeypatch.setattr(Sounds, "speech_hours", 1.0)
    text = report(state, *sides, scene_hours=2, false_alarms=1)
    assert "misses: 20%" in text and "60 minutes of held-out speech, which cannot rule out 4 an hour" in text
    assert "as --noise" in text and "warning: 'go' will hardly ever fire" in text
    assert "thresholds: 1.000 for 'go'" in text and "synthetic" not in text


# The script


def test_one_file_of_repeats_and_a_measured_room_train_and_show_what_was_kept(tmp_path, capsys):
    sounds = [word(seed) for seed in range(5)]
    write_with_pauses(tmp_path / "data/all.wav", sounds, 1)
    audio.write(tmp_path / "room.wav", 0.5 * np.eye(4000, 3, -2000), 16000)
    flags = ["--steps", 1, "--rooms", tmp_path / "room.wav", "--stage", "easy.snr_db=0,5", "--states", 3]
    run = train("kws", tmp_path / "data", tmp_path / "run", *flags)
    spans = [line.split("\t") for line in (run / "samples/kept-1.txt").read_text().splitlines()]
    assert len(spans) == 5 and (run / "samples/posteriors.png").exists()
    for start, end, name in spans:
        assert float(end) - float(start) == pytest.approx(len(sounds[int(name[-2]) - 1]) / 16000, abs=0.12)
    printed = capsys.readouterr().err
    assert all(part in printed for part in ("no bundled negatives", "false alarms: unknown", "too short to judge"))
    assert recordings.measured_rooms(tmp_path / "room.wav")[0].argmax(1).tolist() == [400, 401, 402]


def test_a_resumed_run_needs_none_of_its_flags(corpus, tmp_path):
    import train_kws

    flags = ["--steps", 2, "--save-every", 1, "--false-alarms", 1e-3, "--stage", "normal.snr_db=3,4", "--freeze", 1]
    run = train("kws", corpus, tmp_path, *flags)
    whole = (run / "last.pt").rename(tmp_path / "whole")
    train_kws.main(["--out", str(run), "--resume", str(run / "step-00000001.pt")])
    assert same_weights(whole, run / "last.pt")
    assert checkpoint.load(whole)["extra"] == checkpoint.load(run / "last.pt")["extra"]
    assert json.loads((run / "config.json").read_text())["flags"]["false_alarms"] == 1e-3


def test_the_paper_preset_is_frame_cross_entropy_from_scratch(tmp_path):
    import train_kws

    args = train_kws.parse(["--preset", "paper", "--out", str(tmp_path)])
    assert (args.start, args.detection_weight, args.augment, args.optimizer) == (None, 0, 0, "adam")


def test_noise_and_hard_negatives_that_are_given_twice_are_never_on_both_sides(corpus, tmp_path):
    for name in ("a", "b", "c", "more/d", "more/e", "more/f"):
        audio.write(tmp_path / f"{name}.wav", seeded(0).normal(0, 0.1, 8000), 16000)
    noise = [tmp_path, tmp_path / "more"]
    train, held = load_sounds(read_corpus(corpus), None, ["minami"], noise=noise, hard_negatives=[corpus])
    assert sum(map(len, train.noise + held.noise)) == 6 and train.hard_negatives
    assert not {u.path for u in train.utterances()} & {u.path for u in held.utterances()}


def test_noise_that_lies_inside_the_data_is_not_also_speech(tmp_path):
    for index in range(6):
        write_with_pauses(tmp_path / f"minami/{index}.wav", [word(index)], 0.3)
        audio.write(tmp_path / f"noise/{index}.wav", seeded(index).normal(0, 0.1, 8000), 16000)
    train, held = load_sounds(read_corpus(tmp_path), None, ["minami"], noise=[tmp_path / "noise"])
    assert len(paths(train.noise, held.noise)) == 6 and not paths(train.speech, held.speech)
