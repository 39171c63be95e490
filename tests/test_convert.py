"""Voice conversion: its batches, its pitch, and what `convert` promises."""

import json
import shutil

import librosa
import numpy as np
import pytest
import scipy.signal
import scipy.stats
import soundfile as sf
import torch
from conftest import ROOT, train, weights

import train_vc
from minispeech import audio, checkpoint, convert, pretrained
from minispeech.__main__ import main
from minispeech.convert import Converter
from minispeech.data.corpus import read_corpus
from minispeech.data.vc import VCBatches
from minispeech.data.vocoder import load_waves
from minispeech.errors import InputError
from minispeech.features import MELS
from minispeech.models import vc
from minispeech.synthesize import Synthesizer


@pytest.fixture(scope="module")
def converter(trained):
    return Converter(trained("vc"))


def test_interpolation_and_the_loss_match_their_formulas():
    x, positions = torch.randn(1, 9, 1), torch.tensor([-1, 0, 0.25, 3.5, 8, 8.7])
    np.testing.assert_allclose(
        vc.interpolate(x, positions).ravel(), np.interp(positions, range(9), x.ravel()), atol=1e-6
    )
    model = vc.Decoder(n_mels=2, width=2)
    model.mel_std[:] = torch.tensor([1.0, 4.0])
    assert float(model.loss(torch.zeros(1, 3, 2), torch.tensor([1.0, -2.0]).expand(1, 3, 2))) == (1 + 2 / 4) / 2


def test_the_melody_moves_into_the_targets_range():
    model = vc.Decoder(n_speakers=2, width=2)
    model.pitch_centre[1], model.pitch_spread[1] = np.log2(220 / 150), 0.25
    source = 100 * 2 ** (0.2 * torch.randn(4000).clamp(-3, 3))
    source[::4] = 0
    slipped = torch.cat([source, torch.tensor([50.0, 200.0])])
    moved, slips = model.move_pitch(slipped, speaker=1, semitones=12).split([4000, 2])
    assert not slips.any()
    assert torch.equal(moved == 0, source == 0) and scipy.stats.spearmanr(moved, source)[0] > 0.999
    assert float(moved[moved > 0].median()) == pytest.approx(440, rel=0.01)
    assert float(moved[moved > 0].log2().std()) == pytest.approx(0.25, rel=0.05)


def test_gaps_in_the_pitch_are_filled_from_their_edges():
    filled = vc.fill_pitch(torch.tensor([[100.0] * 10 + [0] * 11 + [200] * 10 + [0] * 60]))[0]
    np.testing.assert_allclose(filled[[0, 9, 15, 21, 50, 90]], [100, 100, 100 * 2**0.5, 200, 200, 150], rtol=0.03)


@pytest.mark.parametrize("name", ["16k", "hifigan"])
@pytest.mark.parametrize("seed", range(3))
def test_a_perturbed_excerpt_stays_in_time_with_its_mel(seed, name, corpus):
    settings, speakers = MELS[name], [f"v{n}" for n in range(1, 9)]
    clips = load_waves(read_corpus(corpus), settings.rate)
    source = VCBatches(clips, settings, batch_size=6, frames=100, kind="normalised", speakers=speakers, speed_range=0.3)
    batch = source.batch(0, 0, 0, np.random.default_rng(seed))
    assert batch.f0_hz.shape == batch.mels.shape[:2] == (6, 100)
    heard = torch.nn.functional.avg_pool1d(batch.features.amax(1, keepdim=True), 2).mT  # a level for each unit
    levels = batch.mels.amax(2).clamp(min=-4).ravel()
    agreement = [np.corrcoef(vc.interpolate(heard, batch.positions + n).ravel(), levels)[0, 1] for n in (0, -2, 2)]
    assert agreement[0] == max(agreement) > 0.4


def test_the_encoder_is_kept_as_it_was_and_each_voice_gets_its_pitch(trained):
    saved, original = weights(trained("vc")), weights(ROOT / "tests/checkpoints/format-1/cpc.pt")
    assert all(torch.equal(saved[name], tensor) for name, tensor in original.items() if name.startswith("encoder."))
    np.testing.assert_allclose(150 * 2 ** saved["decoder.pitch_centre"][:4], [95, 210, 125, 250], rtol=0.05)


def test_timing_is_kept_and_silence_stays_silent(converter, speech):
    hiss = np.random.default_rng(0).normal(0, 2e-4, 32000)
    wave = converter(np.r_[hiss, speech, hiss, speech[:20001]], 16000, "v2")
    assert len(wave) == 64000 + len(speech) + 20001 and wave[36000:60000].std() > 1e-3
    assert not wave[:28000].any() and not wave[32000 + len(speech) + 4000 : 60000 + len(speech)].any()
    for quiet in (np.zeros(16000), hiss, np.zeros(0), np.ones(3)):
        assert np.array_equal(converter(quiet, 16000, "v2"), np.zeros(len(quiet)))


def test_the_sources_level_does_not_matter(converter, speech):
    np.testing.assert_allclose(converter(speech / 1024, 16000, "v2"), converter(speech, 16000, "v2"), atol=1e-4)


def test_a_long_recording_is_cut_in_its_pauses_as_it_arrives():
    rng = np.random.default_rng(0)
    wave = np.concatenate([np.r_[rng.normal(0, 0.1, rng.integers(16000, 90000)), np.zeros(5000)] for _ in range(30)])
    blocks = iter(np.array_split(wave.astype(np.float32), 100))
    stream = convert._pieces(blocks, 16000)
    pieces = [next(stream)]
    assert blocks.__length_hint__() > 60
    pieces += stream
    np.testing.assert_allclose(np.concatenate(pieces), wave, atol=1e-7)
    assert all(5 <= len(piece) / 16000 <= 25 for piece in pieces) and not any(p[-500:].any() for p in pieces)


def test_the_command_and_evaluate(trained, corpus, speech, tmp_path, capsys):
    sf.write(tmp_path / "a.flac", audio.resample(np.c_[speech, speech], 16000, 48000), 48000)
    command = ["convert", str(trained("vc")), str(tmp_path / "a.flac"), "--speaker", "v2", "--out"]
    results = []
    for index, flags in enumerate([[], ["--pitch", "3"], ["--vocoder", "griffin-lim"]]):
        main([*command, str(tmp_path / str(index)), *flags])
        results.append(audio.read(tmp_path / f"{index}/a.wav")[0])
    assert {len(wave) for wave in results} == {len(speech)} and len({wave.tobytes() for wave in results}) == 3
    main(["evaluate", str(trained("vc")), "--data", str(corpus / "v1/wavs/003.wav")])
    scores = json.loads(capsys.readouterr().out)
    assert scores["recordings"] == 1 and -1 < scores["content_similarity"] < 1


def test_a_batch_holds_its_speakers_in_groups_by_their_share_of_the_audio(corpus):
    clips = load_waves(read_corpus(corpus), 16000).where(lambda u: u.speaker == "v1" or u.name.endswith("v2/wavs/000"))
    source = VCBatches(clips, MELS["16k"], 8, 32, kind="normalised", speakers=["v1", "v2"], speed_range=0)
    rng = np.random.default_rng(0)
    groups = source.voices[[source.choose(rng) for _ in range(1000)]].reshape(-1, 4)
    assert not np.ptp(groups, axis=1).any()
    assert 0 < groups.mean() == pytest.approx(clips.lengths[source.voices == 1].sum() / clips.lengths.sum(), rel=0.3)


def test_the_shipped_converter_says_the_same_in_each_voice_and_holds_no_encoder_of_its_own():
    assert not any(name.startswith("encoder.") for name in weights(pretrained.WEIGHTS / "vc.pt"))
    converter, synthesizer = Converter("shipped"), Synthesizer("shipped")
    assert {"slt", "bdl"} < set(converter.speakers) and len(converter.speakers) >= 10
    said = synthesizer("Bring the yellow map and a jar of honey for your aunt.", "7312")
    units, _ = converter.analyse(said, 0)
    for speaker, hz in ("slt", 187), ("bdl", 122):
        converted = converter(said, 16000, speaker)
        assert torch.cosine_similarity(units, converter.analyse(converted, 0)[0], 2).mean() > 0.7
        assert np.median(librosa.yin(converted, fmin=80, fmax=300, sr=16000)) == pytest.approx(hz, rel=0.15)


@pytest.mark.parametrize("flags", ["--set width=8", "--init shipped"])
def test_a_converter_made_from_shipped_weights_outlives_them(flags, corpus, speech, tmp_path, monkeypatch):
    command = f"--data {corpus}/v1 --out {tmp_path}/run --batch-size 2 --crop-frames 32 {flags} --steps".split()
    train_vc.main([*command, "1"])
    before = Converter(tmp_path / "run/best.pt")(speech, 16000)
    monkeypatch.setattr(pretrained, "SHIPPED", {"vocoder": pretrained.SHIPPED["vocoder"]})
    np.testing.assert_array_equal(Converter(tmp_path / "run/best.pt")(speech, 16000), before)
    train_vc.main([*command, "2"])
    assert checkpoint.load(tmp_path / "run/last.pt")["step"] == 2


def test_a_wrong_speaker_is_refused(converter):
    with pytest.raises(InputError, match="choose --speaker from .*'v1'"):
        converter(np.zeros(100), 16000, "ann")


@pytest.mark.parametrize("pole", [0, 0.9, 0.999])
def test_speech_is_kept_in_noise_as_loud_as_itself(pole, converter, speech):
    noise = scipy.signal.lfilter([1], [1, -pole], np.random.default_rng(0).normal(size=len(speech) + 32000))
    clean = np.pad(speech, 16000)
    made = converter(clean + noise * speech.std() / noise.std(), 16000, "v2")
    assert made[abs(clean) > 0.05 * clean.max()].all() and not made[:8000].any()


@pytest.mark.parametrize("under_db", [30, 60])
@pytest.mark.parametrize("comes_first", [False, True])
def test_a_faint_sound_in_a_long_pause_stays_faint(under_db, comes_first, converter, speech):
    pause = np.random.default_rng(0).normal(0, 1e-5, 40 * 16000)
    pause[80000 : 80000 + len(speech)] += speech * 10 ** (-under_db / 20)
    wave = np.r_[pause, speech] if comes_first else np.r_[speech, pause[::-1]]
    made = abs(converter(wave, 16000, "v2"))[:: 1 if comes_first else -1]
    ratio = made[: len(pause) - 16000].max() / made.max()
    assert 0.01 < ratio < 0.15 if under_db == 30 else ratio == 0


def test_another_encoder_is_refused_on_resuming_and_beside_init(corpus, tmp_path, capsys):
    other = checkpoint.load(ROOT / "tests/checkpoints/format-1/cpc.pt")
    checkpoint.save(other, units := tmp_path / "units.pt")
    run = train("vc", corpus / "v1", tmp_path / "run", "--steps", 1, "--units", units)
    other["model"]["encoder.quantizer.embedding"] += 0.1  # as if that run had gone on
    checkpoint.save(other, units)
    for out, flags in ((run, []), (tmp_path / "new", ["--init", run / "best.pt"])):
        with pytest.raises(SystemExit, match="2"):
            train("vc", corpus / "v1", out, "--steps", 2, "--units", units, *flags)
        assert f"--units {units}" in capsys.readouterr().err
    units.unlink()
    train_vc.main(["--out", str(run), "--steps", "2"])
    assert checkpoint.load(run / "last.pt")["step"] == 2


def test_one_long_recording_is_a_corpus_and_a_fine_tuned_voice_gets_its_own_pitch(corpus, tmp_path):
    for voice in ("v1", "v4"):
        wave = np.concatenate([audio.read(path)[0] for path in sorted((corpus / voice).rglob("*.wav"))])
        audio.write(tmp_path / voice / "long.wav", np.resize(wave, 70 * 16000), 16000)
    old = train("vc", tmp_path / "v1/long.wav", tmp_path / "old", "--steps", 1) / "best.pt"
    new = train("vc", tmp_path / "v4/long.wav", tmp_path / "new", "--steps", 1, "--init", old) / "best.pt"
    hz = [150 * 2 ** weights(path)["decoder.pitch_centre"].item() for path in (old, new)]
    assert hz == pytest.approx([95, 250], rel=0.05)
    assert (train("vocoder", tmp_path / "v1/long.wav", tmp_path / "vocoder", "--steps", 1) / "best.pt").exists()


def test_init_adds_a_voice_and_discrete_units_work(corpus, speech, tmp_path):
    base = train("vc", corpus, tmp_path / "base", "--steps", 1, "--input", "units") / "best.pt"
    shutil.copytree(corpus / "v4", tmp_path / "data/ann")
    shutil.copytree(corpus / "v1", tmp_path / "data/v1")
    flags = f"--data {tmp_path / 'data'} --init {base} --out {tmp_path / 'new'} --steps 1 --lr 1e-9 --batch-size 2"
    train_vc.main(flags.split())
    new = checkpoint.load(tmp_path / "new/best.pt")
    assert new["config"]["input"] == "units" and new["config"]["speakers"] == ["ann", "v1"]
    torch.testing.assert_close(new["model"]["decoder.speakers.weight"][1], weights(base)["decoder.speakers.weight"][0])
    assert 150 * 2 ** float(new["model"]["decoder.pitch_centre"][0]) == pytest.approx(250, rel=0.05)
    assert Converter(tmp_path / "new/best.pt")(speech, 16000, "ann").any()
