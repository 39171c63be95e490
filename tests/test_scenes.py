import shutil
from collections import Counter
from dataclasses import replace

import numpy as np
import pyroomacoustics as pra
import pytest
import torch
from conftest import train

from minispeech import audio
from minispeech.data import demo
from minispeech.data.corpus import read_corpus
from minispeech.data.kws import keywords, scenes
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


def test_only_a_whole_keyword_in_order_has_all_its_states(source):
    kinds = Counter()
    for seed in range(6):
        _, labels = source.batch(0, 0, 0.9, np.random.default_rng(seed))
        for row, (said,) in zip(labels, spoken(labels, 5, 4), strict=True):
            states = row[row > 0].unique_consecutive().tolist()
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
