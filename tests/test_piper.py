import json
import subprocess
import sys
import unicodedata

import numpy as np
import onnx
import pytest
import soundfile as sf
import torch
from conftest import ROOT
from piper import PiperVoice, SynthesisConfig
from piper.phoneme_ids import DEFAULT_PHONEME_ID_MAP, phonemes_to_ids
from piper.phonemize_espeak import EspeakPhonemizer

from minispeech import checkpoint, export
from minispeech.__main__ import main
from minispeech.export import piper
from minispeech.features import log_mel
from minispeech.synthesize import Synthesizer
from minispeech.text import Tokenizer

TEXT = "The ferry left the harbour at dawn, with eleven passengers."
ID_MAP = {point: [index] for index, point in enumerate(piper.CODE_POINTS)}
FIXTURES = ROOT / "tests/checkpoints/format-1"


@pytest.fixture(scope="module")
def synthesizer():
    return Synthesizer("shipped")


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    pytest.importorskip("torch", piper.OLDEST_TORCH)
    path = tmp_path_factory.mktemp("piper") / "en_US-mini-low.onnx"
    main(["export", "shipped", "--out", str(path)])
    return path


@pytest.fixture(scope="module")
def voice(exported):
    return PiperVoice.load(exported)


def test_an_old_torch_is_named(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(torch, "__version__", torch.torch_version.TorchVersion("2.6.0"))
    with pytest.raises(SystemExit):
        main(["export", "shipped", "--out", str(tmp_path / "voice.onnx")])
    assert "needs torch 2.13 or later, and this is 2.6.0" in capsys.readouterr().err and not any(tmp_path.iterdir())


def respelled(tokenizer, phonemes):
    tokens, rise = piper.Respeller(tokenizer)(torch.tensor([phonemes_to_ids(list(phonemes), ID_MAP)]))
    return [tokenizer.symbols[token] for token in tokens[0]], bool(rise)


def spoken(voice, text, **settings):
    (chunk,) = voice.synthesize(text, SynthesisConfig(normalize_audio=False, **settings))
    return chunk.audio_float_array


@pytest.mark.parametrize(
    "text, rises",
    [
        (TEXT, False),
        ("A judge chose the button; her choice: far away!", False),
        ("No mark at the end", False),
        ("Was the loch frozen?", True),
        ("Where is the croissant?", False),
    ],
)
def test_pipers_phonemes_become_the_tokens_of_synthesize(synthesizer, text, rises):
    tokenizer = synthesizer.tokenizer
    (phonemes,) = EspeakPhonemizer().phonemize("en-us", text)
    assert respelled(tokenizer, phonemes) == ([tokenizer.symbols[token] for token in tokenizer(text)], rises)


def test_overlapping_spellings_are_read_from_the_left():
    tokenizer = Tokenizer(language="fi")
    tokenizer.learn([], inherited=tokenizer.config() | {"symbols": ["ai", "ie", "eu", "a", "i", "e", "u", "."]})
    assert respelled(tokenizer, "aieu aie")[0][1:-2] == ["ai", "eu", " ", "ai", "e"]


def test_all_that_piper_can_send_has_an_id_and_each_sound_that_english_borrows_a_stand_in(synthesizer):
    decomposed = {point for phoneme in DEFAULT_PHONEME_ID_MAP for point in unicodedata.normalize("NFD", phoneme)}
    assert decomposed <= ID_MAP.keys() and len(ID_MAP) == len(piper.CODE_POINTS)
    letters = {point for point in decomposed if unicodedata.category(point) == "Ll"}
    assert letters - piper.spellings(synthesizer.tokenizer).keys() <= set("ɶʘʛⱱεg")


@pytest.mark.parametrize("length, size", [(800, 1024), (256, 512), (300, 600)])
def test_the_real_transforms_match_torch(length, size):
    x = torch.randn(2, 3, length)
    ours = export.rfft(x, size)
    torch.testing.assert_close(torch.complex(ours.real, ours.imag), torch.fft.rfft(x, size), atol=1e-4, rtol=0)
    real, imag = torch.randn(2, 2, 3, size // 2 + 1)
    torch.testing.assert_close(export.irfft(export.Complex(real, imag)), torch.fft.irfft(torch.complex(real, imag)))
    assert torch.equal(piper.unfold(x, 2, length // 2, length // 4), x.unfold(2, length // 2, length // 4))


def test_piper_speaks_as_synthesize_does_in_each_voice(synthesizer, voice):
    def distance(first, second):
        mels = [log_mel(wave[: min(len(first), len(second))], synthesizer.settings) for wave in (first, second)]
        return float((mels[0] - mels[1]).abs().mean())

    default = spoken(voice, TEXT)
    low = spoken(voice, TEXT, speaker_id=voice.config.speaker_id_map["bdl"])
    for wave, speaker in [(default, None), (low, "bdl")]:
        expected = synthesizer(TEXT, speaker)
        assert len(wave) == len(expected) - synthesizer.settings.hop
        assert distance(wave, expected) < 0.2  # in nepers; the noise is drawn afresh
    assert distance(default, low) > 0.6


def test_the_length_scale_sets_the_speed_and_a_lone_sound_is_spoken(voice):
    assert len(spoken(voice, TEXT, length_scale=1.5)) / len(spoken(voice, TEXT)) == pytest.approx(1.5, rel=0.03)
    assert np.isfinite(spoken(voice, "[[ə]]", length_scale=0.01)).all()


def test_the_files_hold_what_home_assistant_and_sherpa_read(exported):
    config = json.loads(exported.with_suffix(".onnx.json").read_text())
    assert (config["dataset"], config["language"]["code"]) == ("en_US-mini-low", "en_US")
    proto = onnx.load(exported)
    assert [value.name for value in proto.graph.input] == ["input", "input_lengths", "scales", "sid"]
    assert {entry.key: entry.value for entry in proto.metadata_props}["n_speakers"] == str(config["num_speakers"])
    assert proto.ir_version <= 9 and exported.stat().st_size < 63.5e6 / 4  # en_US-ljspeech-medium's


def test_pipers_command_needs_no_torch(exported, tmp_path):
    program = "import sys; sys.modules.update(torch=None, minispeech=None); from piper.__main__ import main; main()"
    command = [sys.executable, "-c", program, "-m", exported, "-f", tmp_path / "a.wav"]
    done = subprocess.run(command, input=TEXT, text=True, capture_output=True, check=True)
    assert 2 < sf.info(tmp_path / "a.wav").duration < 6 and "Missing" not in done.stderr


def test_other_models_and_a_file_in_the_way_are_refused(tmp_path, capsys):
    state = checkpoint.load(ROOT / "minispeech/weights/tts.pt")
    state["config"]["language"] = None
    torch.save(state, tmp_path / "letters.pt")
    (tmp_path / "taken.onnx.json").write_text("mine")
    for path, name, reason in [
        (FIXTURES / "tacotron.pt", "a", "--model fastspeech"),
        (FIXTURES / "diffspeech.pt", "a", "--model fastspeech"),
        (tmp_path / "letters.pt", "a", "--language"),
        ("shipped", "taken", "taken.onnx.json exists"),
    ]:
        with pytest.raises(SystemExit, match="2"):
            main(["export", str(path), "--out", str(tmp_path / f"{name}.onnx")])
        assert reason in capsys.readouterr().err
    assert not list(tmp_path.glob("*.onnx"))


def test_a_voice_is_written_without_its_lexicon_and_the_command_exits_2(tmp_path, monkeypatch):
    pytest.importorskip("torch", piper.OLDEST_TORCH)
    state = checkpoint.load(ROOT / "minispeech/weights/tts.pt")
    state["config"]["lexicon"] = {"nginx": "engine ex"}
    checkpoint.save(state, tmp_path / "voice.pt")
    monkeypatch.setattr(piper, "trace", lambda *_, **__: b"graph")
    with pytest.raises(SystemExit, match="2"):
        main(["export", str(tmp_path / "voice.pt")])
    assert (tmp_path / "voice.onnx").read_bytes() == b"graph"
