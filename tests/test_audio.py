import numpy as np
import pytest
import scipy.signal
import soundfile as sf

from minispeech import audio
from minispeech.errors import InputError

RATES = [(44100, 16000), (48000, 8000), (8000, 22050), (16000, 10000), (16001, 8000)]


def tones(rate, frequencies, seconds=0.5):
    return sum(0.2 * np.sin(2 * np.pi * hz * np.arange(int(rate * seconds)) / rate) for hz in frequencies).astype("f")


@pytest.mark.parametrize("source, target", RATES)
def test_resampling_keeps_the_pass_band(source, target):
    frequencies = [200, 1234, 0.42 * min(source, target)]
    result, expected = audio.resample(tones(source, frequencies), source, target), tones(target, frequencies)
    np.testing.assert_allclose(result[300:3500], expected[300:3500], atol=3e-4)


def test_resampling_agrees_with_scipy():
    wave = tones(44100, [300, 2500])
    expected = scipy.signal.resample_poly(wave, 160, 441, window=("kaiser", 10))
    np.testing.assert_allclose(audio.resample(wave, 44100, 16000)[200:-200], expected[200:-200], atol=3e-4)


def test_resampling_does_not_alias():
    assert np.abs(audio.resample(tones(48000, [8050, 12000]), 48000, 16000)[300:-300]).max() < 1e-4


@pytest.mark.parametrize("source, target", RATES)
@pytest.mark.parametrize("samples", [0, 1, 5, 20011])
def test_resampling_in_chunks_changes_nothing(source, target, samples):
    rng = np.random.default_rng(samples)
    wave = rng.standard_normal((samples, 2)).astype("f")
    whole = audio.resample(wave, source, target)
    chunks = np.split(wave, np.sort(rng.integers(samples + 1, size=9)))
    assert len(whole) == np.ceil(samples * target / source)
    np.testing.assert_allclose(np.concatenate(list(audio.resampled(chunks, source, target))), whole, atol=1e-5)


@pytest.mark.parametrize(
    "name, kind, subtype, rate, channels, tolerance",
    [
        ("a.wav", "WAV", "PCM_U8", 16000, 1, 0.01),
        ("b.WAV", "WAV", "PCM_24", 96000, 6, 1e-3),
        ("café [1].v2 (x).flac", "FLAC", "PCM_16", 44100, 2, 1e-3),
        ("d.ogg", "OGG", "VORBIS", 22050, 1, 0.05),
        ("e.mp3", "MP3", "MPEG_LAYER_III", 44100, 2, 0.05),
        ("f.aiff", "AIFF", "PCM_32", 8000, 1, 1e-3),
        ("g.sph", "NIST", "ULAW", 8000, 1, 0.02),
        ("timit.wav", "NIST", "PCM_16", 16000, 1, 1e-3),
    ],
)
def test_formats_give_the_same_wave(tmp_path, name, kind, subtype, rate, channels, tolerance):
    sf.write(tmp_path / name, np.tile(tones(rate, [440, 900])[:, None], channels), rate, subtype, format=kind)
    wave, found = audio.read(tmp_path / name, 16000)
    assert found == 16000
    np.testing.assert_allclose(wave[800:7000], tones(16000, [440, 900])[800:7000], atol=tolerance)


def test_floats_over_full_scale_survive(tmp_path):
    audio.write(tmp_path / "loud.wav", 100 * tones(8000, [440]), 8000)
    np.testing.assert_array_equal(audio.read(tmp_path / "loud.wav")[0], 100 * tones(8000, [440]))


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "NIST"])
def test_truncated_files_are_named(tmp_path, kind):
    path = tmp_path / "cut.wav"
    sf.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, 48000), 16000, format=kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="cut.wav: (truncated|damaged)"):
        audio.read(path)


def test_a_wav_written_to_a_pipe_is_not_truncated(tmp_path):
    audio.write(path := tmp_path / "piped.wav", tones(8000, [440]), 8000)
    data = bytearray(path.read_bytes())
    data[4:8] = data[40:44] = b"\xff" * 4
    path.write_bytes(data)
    assert len(audio.read(path)[0]) == 4000


def test_bad_files_get_a_cause(tmp_path):
    (tmp_path / "memo.m4a").write_bytes(b"\0\0\0\x20ftypM4A " * 9)
    (tmp_path / "empty.wav").touch()
    sf.write(tmp_path / "nan.wav", [0, np.nan], 8000, "FLOAT")
    sf.write(tmp_path / "slow.wav", [0, 0.1], 10)
    sf.write(tmp_path / "wide.wav", np.zeros((4, 65)), 8000)
    causes = {
        "memo.m4a": "ffmpeg",
        "empty.wav": "empty",
        "nan.wav": "non-finite",
        "slow.wav": "10 Hz",
        "wide.wav": "65 ch",
    }
    for name, cause in causes.items():
        with pytest.raises(InputError, match=f"{name}: .*{cause}"):
            audio.read(tmp_path / name)


@pytest.mark.parametrize("ending", ["wav", "FLAC", "ogg", "opus", "mp3", "aif"])
def test_a_stream_is_written_in_the_format_of_its_name(tmp_path, ending):
    wave = tones(16000, [440, 900])
    audio.write_stream(tmp_path / f"a.{ending}", np.array_split(wave, 3), 16000)
    found, rate = sf.read(tmp_path / f"a.{ending}")
    assert (rate, len(found)) == (16000, len(wave))
    np.testing.assert_allclose(found[800:7000], wave[800:7000], atol=0.06)


def test_a_stream_that_fails_changes_no_file(tmp_path):
    (tmp_path / "a.flac").write_text("before")
    for name, rate, cause in (("a.flac", 8000, "non-finite"), ("a.opus", 22050, "22050 Hz"), ("a.m4a", 8000, "format")):
        with pytest.raises(InputError, match=cause):
            audio.write_stream(tmp_path / name, [np.zeros(9), np.full(9, np.nan)], rate)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]
