import re
import shutil
from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyroomacoustics as pra
import pytest
import torch
from conftest import train

from minispeech import audio, checkpoint, spot
from minispeech.data import demo
from minispeech.data.corpus import Utterance, read_corpora, read_corpus
from minispeech.data.kws import keywords, load_transcribed, repeats, scenes, transcribed, words
from minispeech.data.kws.labels import keywords_in
from minispeech.data.kws.report import report
from minispeech.data.kws.rooms import impulse_response, random_room
from minispeech.errors import InputError
from minispeech.models.dfsmn import spoken

SIZE, SOURCE, MICS = np.array([5.0, 4.2, 3.1]), np.array([1.1, 1.3, 1.6]), np.array([[3.5, 2.9, 1.0], [3.6, 2.9, 1.0]])


@pytest.mark.parametrize("rt60_s", [0.25, 0.6])
def test_rooms_match_pyroomacoustics(rt60_s):
    absorption = 1 - np.exp(-0.1611 * SIZE.prod() / (2 * (SIZE * np.roll(SIZE, 1)).sum() * rt60_s))
    pra.constants.set("rir_hpf_enable", False)
    room = pra.ShoeBox(SIZE, 16000, materials=pra.Material(absorption), max_order=80, air_absorption=False)
    room.add_source(SOURCE).add_microphone_array(MICS.T).compute_rir()
    responses = impulse_response(SIZE, SOURCE, MICS, rt60_s, np.random.default_rng(0))
    for ours, (theirs,) in zip(responses, room.rir, strict=True):
        theirs = theirs[pra.constants.get("frac_delay_length") // 2 :]
        assert np.corrcoef(ours[:900], theirs[:900])[0, 1] > 0.97  # every early echo, at its delay
        decay_s = pra.experimental.measure_rt60(ours, 16000, 30)
        assert decay_s == pytest.approx(rt60_s, rel=0.15)
        # Sound that runs along a bare shoebox's long side meets few walls, so theirs rings on somewhat longer.
        assert 1 < pra.experimental.measure_rt60(theirs, 16000, 30) / decay_s < 1.7


def test_a_room_is_the_same_at_any_rate():
    slow, fast = (random_room(np.random.default_rng(0), 1, 0, 0.3, 1, rate=rate)[0][0] for rate in (8000, 32000))
    assert len(slow) / 8000 == pytest.approx(len(fast) / 32000, abs=2e-3)
    assert slow.argmax() / 8000 == pytest.approx(fast.argmax() / 32000, abs=2e-4)  # the direct sound


@pytest.fixture(scope="module")
def source(corpus):
    sounds, held = keywords.load(read_corpus(corpus), None, [], [], ["Minami"])
    assert not set((sounds.keywords[0] + sounds.speech[0]).utterances) & set(
        (held.keywords[0] + held.speech[0]).utterances
    )
    return scenes.Scenes(sounds, 5, 16, 4, scenes.STAGES, 0.5, 3, 0.1)


def test_the_curriculum_has_its_shares():
    assert Counter(scenes.stage_at(step / 50) for step in range(50)) == dict(easy=5, normal=30, hard=15)


@pytest.mark.parametrize("augment", [0, 1])
def test_only_a_whole_keyword_in_order_has_all_its_states(source, augment):
    source = replace(source, augment=augment)
    kinds = Counter()
    for seed in range(6):
        _, labels = source.batch(0, 0, 0.9, np.random.default_rng(seed))
        for row, (said,) in zip(labels, spoken(labels, 5, 4), strict=True):
            states = row[row > 0].unique_consecutive().tolist()
            if augment and not said and states.count(1) == 2:  # the word's start, twice
                states = states[: states.index(1, 1)]
            assert states == list(range(1, len(states) + 1)) and (len(states) == 4) == said
            kinds["whole" if said else "part" if states else "none"] += 1
    assert len(kinds) == 3


def test_many_keywords_share_scenes(source):
    def words_per_scene(count):
        many = replace(source, sounds=replace(source.sounds, keywords=source.sounds.keywords * count), batch_size=64)
        labels = many.batch(0, 0, 0, np.random.default_rng(0))[1]
        return spoken(labels, 1 + 4 * count, 4).sum(1)

    assert words_per_scene(2).max() == 1 and words_per_scene(10).max() > 1


def test_labels_lie_on_the_word(source):
    quiet = replace(scenes.STAGES["easy"], snr_db=(90, 90), level_db=(-20, -20), rt60_s=(0.05, 0.05))
    alone = replace(
        source, sounds=keywords.Sounds(source.sounds.keywords), stages=dict(normal=quiet), training=False, batch_size=48
    )
    features, labels = alone.batch(0, 0, 0, np.random.default_rng(0))
    said = spoken(labels, 5, 4)[:, 0]
    level = features[said, :, 0, 40:80].amax(2)
    assert ((level > level.amax(1, keepdim=True) - 3) == (labels[said] > 0)).float().mean() > 0.95


def test_scenes_are_seeded_and_mix_channel_counts(source):
    assert torch.equal(*(source.batch(0, 0, 0, np.random.default_rng(1))[0] for _ in range(2)))
    for rate, expected in ((0, {3}), (0.5, {1, 3}), (1, {1})):
        small = replace(source, single_rate=rate, batch_size=1)
        assert {small.batch(0, 0, 0, np.random.default_rng(seed))[0].shape[2] for seed in range(8)} == expected


def test_two_recordings_and_measured_rooms_are_enough_to_train(tmp_path, capsys):
    (tmp_path / "data").mkdir()
    for voice in ("v1", "v2"):
        audio.write(tmp_path / f"data/{voice}.wav", demo.speak("minami", voice, np.random.default_rng(0)), 16000)
    audio.write(tmp_path / "room.wav", impulse_response(SIZE, SOURCE, MICS, 0.3, np.random.default_rng(0)).T, 16000)
    train(
        "kws",
        tmp_path / "data",
        tmp_path / "run",
        "--steps",
        2,
        "--rooms",
        tmp_path / "room.wav",
        "--stage",
        "easy.snr_db=0,5",
        "--states",
        3,
    )
    printed = capsys.readouterr().err
    assert all(warning in printed for warning in ("no --negatives", "no --noise", "too little to calibrate"))
    shutil.move(tmp_path / "data/v1.wav", tmp_path)
    with pytest.raises(InputError, match="1 recordings of 'minami'"):
        keywords.load(read_corpus(tmp_path / "data"), None, [], [], ["minami"])


def word(seed=0, text="minami"):
    wave = 0.3 * demo.speak(text, "v1", np.random.default_rng(seed))
    first, last = np.flatnonzero(np.abs(wave) > 0.01)[[0, -1]]
    return wave[first:last]


def write_with_pauses(path, sounds, pause_s, rate=16000):
    """Gives the seconds at which each sound has its middle."""
    pause = np.zeros(int(16000 * pause_s))
    wave = np.concatenate([pause, *(np.r_[sound, pause] for sound in sounds)])
    wave += np.random.default_rng(0).normal(0, 1e-3, len(wave))
    path.parent.mkdir(parents=True, exist_ok=True)
    audio.write(path, audio.resample(wave, 16000, rate), rate)
    lengths = np.array([len(sound) for sound in sounds])
    return (np.cumsum(lengths + len(pause)) - lengths / 2) / 16000


@pytest.mark.parametrize("count, pause_s, rate", [(10, 1, 16000), (6, 0.35, 22050), (2, 1.5, 16000)])
def test_a_file_of_repeats_is_cut_between_them(tmp_path, count, pause_s, rate):
    middles = write_with_pauses(tmp_path / "a.wav", [word(seed) for seed in range(count)], pause_s, rate)
    parts = repeats.split_repeats(Utterance("a", tmp_path / "a.wav"))
    assert len(parts) == count
    for part, middle in zip(parts, middles, strict=True):
        assert part.start_s < middle - 0.25 and middle + 0.25 < part.end_s


def test_a_phrase_with_a_pause_or_a_word_with_a_knock_is_not_repeats(tmp_path):
    knock = np.random.default_rng(0).normal(0, 0.2, 2400) * np.exp(-np.arange(2400) / 1000)
    write_with_pauses(tmp_path / "phrase.wav", [word(0), word(1, "salo")], 0.5)
    write_with_pauses(tmp_path / "knock.wav", [word(0), knock], 2)
    for utterance in read_corpus(tmp_path).utterances:
        assert repeats.split_repeats(utterance) == [utterance]


def test_one_file_of_repeats_trains_and_shows_what_was_kept(tmp_path, capsys):
    sounds = [word(seed) for seed in range(5)]
    write_with_pauses(tmp_path / "data/all.wav", sounds, 1)
    run = train("kws", tmp_path / "data", tmp_path / "run", "--steps", 1)
    spans = [line.split("\t") for line in (run / "samples/kept-1.txt").read_text().splitlines()]
    for start, end, name in spans:
        assert float(end) - float(start) == pytest.approx(len(sounds[int(name[-2]) - 1]) / 16000, abs=0.12)
    wave, rate = audio.read(run / "samples/kept-1.wav")
    assert len(spans) == 5 and len(wave) / rate == pytest.approx(float(spans[-1][1]) + 0.5, abs=0.01)
    assert (run / "samples/kept-1.png").exists()
    printed = capsys.readouterr().err
    assert "That rests on 1 held-out recording," in printed and "False alarms: unknown" in printed
    assert "What would help most: some hours of speech" in printed
    assert "step 1, too early to judge" in printed
    assert spot.evaluate(spot.Detector(run / "best.pt"), tmp_path / "data")["training_files"] == 1


def test_the_report_gives_the_evidence_and_warns_of_a_deaf_threshold(source, trained, tmp_path, monkeypatch):
    state = checkpoint.load(trained("kws"))
    state["scores"] |= dict(miss_percent=20.0, false_alarms=0)
    state["extra"]["thresholds"] = {"minami": 1.0}
    state["step"] = 3000
    torch.save(state, tmp_path / "best.pt")
    monkeypatch.setattr(keywords.Sounds, "speech_hours", 1.0)
    text = report(tmp_path / "best.pt", source, replace(source, n_batches=150), false_alarms=1)
    assert "Misses: 20%" in text and "60 minutes of held-out speech, which cannot rule out 4 an hour" in text
    assert "as --noise" in text and "warning: the threshold of 'minami' is 1.0000" in text
    assert "too early" not in text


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
        with pytest.raises(InputError, match="'not-wake-word' may not hold 'computer'"):
            keywords_in(corpus, ["computer"])
    else:
        assert [keyword == "computer" for keyword in keywords_in(corpus, ["computer"]).values()] == expected


def test_each_of_several_corpora_is_judged_by_its_own_folders(tmp_path):
    for index, name in enumerate(["computer/computer/a", "computer/talk/a", "more/train/talk/a", "more/test/talk/a"]):
        write_with_pauses(tmp_path / f"{name}.wav", [np.zeros(10 + index)], 0.1)
    found = keywords_in(read_corpora([tmp_path / "computer", tmp_path / "more"]), ["computer", "test"])
    assert list(found.values()) == ["computer", None, None, None]


def test_two_flat_folders_hold_the_one_keyword(tmp_path):
    for index, name in enumerate(["monday", "tuesday"]):
        write_with_pauses(tmp_path / name / "a.wav", [word(index)], 0.3)
    sides = keywords.load(read_corpora([tmp_path / "monday", tmp_path / "tuesday"]), None, [], [], ["minami"])
    assert [len(sounds.keywords[0]) for sounds in sides] == [1, 1]


def test_hard_negatives_fill_a_tenth_of_the_scenes_as_filler(corpus, source, tmp_path):
    audio.write(tmp_path / "tone.wav", 0.1 * np.sin(np.arange(16000) * 2 * np.pi / 3), 16000)
    sounds, held = keywords.load(read_corpus(corpus), None, [], [], ["minami"], hard_negatives=[tmp_path])
    assert not held.hard_negatives and sounds.fingerprint() != source.sounds.fingerprint()
    rng, tones = np.random.default_rng(0), 0
    for _ in range(300):
        track, states = np.zeros(scenes.SAMPLES, np.float32), np.zeros(scenes.SAMPLES, np.int16)
        replace(source, sounds=sounds)._talk(track, states, scenes.STAGES["easy"], rng)
        if np.square(np.diff(track)).sum() > 2 * np.square(track).sum():  # far higher than any speech
            tones += 1
            assert not states.any()
    assert 18 < tones < 45


def test_a_weak_onset_leaves_the_rest_of_the_word():
    for seed in range(6):
        take = words.labelled_take(np.ones((16400, 1), np.float16), keyword=0, n_states=4, speed=1, limit=10**5)
        words.weaken_onset(take, np.random.default_rng(seed))
        assert take.wave[take.labels == 1][0] < 0.11 and (take.wave[take.margin + 3000 :] == 1).all()


def test_transcribed_scenes_hold_what_their_targets_spell(corpus):
    sounds, _ = load_transcribed(read_corpus(corpus), None, [])
    classes, spelt = transcribed.spell_out([sounds], language=None)
    batch = transcribed.TranscribedScenes(sounds, spelt, 1, 2, scenes.STAGES, augment=1).batch(
        0, 0, 0, np.random.default_rng(0)
    )
    sentences = "|".join(u.text.replace(" ", "") for u in sounds.speech[0].utterances)
    for targets in batch.targets.split(batch.target_lengths.tolist()):
        assert re.fullmatch(f"({sentences}){{3,}}", "".join(classes[target] for target in targets))


def test_a_base_learns_sounds_without_stress_and_takes_a_word_for_its_transcript():
    assert transcribed.spelling("Knight, PHASE!", "en-us") == ["n", "aɪ", "t", "f", "eɪ", "z"]
    word = Utterance("go/0", Path("go/0.wav"), speaker="0a2b", label="go")
    assert transcribed.transcript(word) == "go" and transcribed.transcript(replace(word, speaker="go")) == ""


@pytest.mark.parametrize(
    "flag",
    [
        "--epoch-batches 10000000000",
        "--valid-batches 10000000000",
        "--batch-size 1000000",
        "--false-alarms 1e308",
        "--false-alarms 1e-320",
        "--stage easy.snr_db=-1e999,1e999",
        "--stage hard.rt60_s=1,1e9",
        "--stage hard.level_db=0,1000",
        "--stage hard.speed=True,2",
    ],
)
def test_a_value_beyond_all_use_gets_one_line(corpus, tmp_path, capsys, flag):
    with pytest.raises(SystemExit, match="2"):
        train("kws", corpus, tmp_path, "--steps", 1, *flag.split())
    assert flag.split()[0] in capsys.readouterr().err.splitlines()[-1]
