import contextlib
import io
import os
import signal
import struct
import wave as wav_module

import numpy as np
import pytest
import scipy.signal
import soundfile as sf
import torch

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
    resampler = audio.Resampler(source, target)
    parts = [resampler.push(chunk, last=chunk is chunks[-1]) for chunk in chunks]
    np.testing.assert_allclose(np.concatenate(parts), whole, atol=1e-5)
    np.testing.assert_allclose(np.concatenate(list(audio.mono_at(chunks, source, target))), whole.mean(1), atol=1e-5)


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


@pytest.mark.parametrize("kind", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "NIST", "W64", "RF64", "AU"])
def test_truncated_files_are_named(tmp_path, kind):
    path = tmp_path / "cut.wav"
    sf.write(path, np.random.default_rng(0).uniform(-0.3, 0.3, 48000), 16000, format=kind)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(InputError, match="cut.wav: (truncated|cannot be decoded)"):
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
    (tmp_path / "bare.raw").write_bytes(bytes(100))
    (tmp_path / "folder.wav").mkdir()
    sf.write(tmp_path / "nan.wav", [0, np.nan], 8000, "FLOAT")
    sf.write(tmp_path / "slow.wav", [0, 0.1], 10)
    sf.write(tmp_path / "wide.wav", np.zeros((4, 65)), 8000)
    causes = {
        "memo.m4a": "ffmpeg",
        "empty.wav": "empty",
        "nan.wav": "non-finite",
        "slow.wav": "10 Hz",
        "wide.wav": "up to 64 ch",
        "missing.wav": "No such file",
        "bare.raw": "no header",
        "folder.wav": "",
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
    for name, rate, cause in (("a.flac", 8000, "non-finite"), ("a.opus", 22050, "22050 Hz"), ("a.m4a", 8000, ".wav")):
        with pytest.raises(InputError, match=cause):
            audio.write_stream(tmp_path / name, [np.zeros(9), np.full(9, np.nan)], rate)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["before"]


def encoded(wave, kind, rate=16000, **options):
    data = io.BytesIO()
    sf.write(data, wave, rate, format=kind, **options)
    return data.getvalue()


ID3_TAG = b"ID3\x03\0\0\0\x04\0\0" + bytes(2**16)


@pytest.mark.parametrize(
    "mode, rate, channels",
    [("VARIABLE", 44100, 1), ("CONSTANT", 48000, 2), ("VARIABLE", 24000, 2), ("AVERAGE", 8000, 1)],
)
@pytest.mark.parametrize("before, after", [(b"", b""), (2 * ID3_TAG, b"TAG" + bytes(125))], ids=["bare", "tagged"])
def test_an_mp3_is_read_whole_with_or_without_its_length_frame(
    tmp_path, monkeypatch, mode, rate, channels, before, after
):
    monkeypatch.setattr(audio, "BLOCK_SAMPLES", 10_000)
    wave = np.r_[np.random.default_rng(0).uniform(-0.5, 0.5, 8000), tones(rate, [440], 2)]  # its first frames are big
    data = encoded(np.tile(wave[:, None], channels), "MP3", rate, bitrate_mode=mode, compression_level=0.5)
    (path := tmp_path / "a.mp3").write_bytes(before + data + after)
    expected = sf.read(path, always_2d=True)[0].mean(1)
    np.testing.assert_allclose(audio.read(path)[0], expected, atol=1e-5)

    bare = data[data.index(data[:2], 4) :]
    path.write_bytes(before + bare + after)
    whole, delay = audio.read(path)[0], 1105  # the codec's, which only the length frame tells
    np.testing.assert_allclose(whole[delay : delay + len(wave)], expected, atol=1e-5)
    for start_s in (0.1, 1.8):
        span = audio.read(path, start_s=start_s, end_s=start_s + 0.1)[0]
        np.testing.assert_allclose(span, whole[round(start_s * rate) :][: rate // 10], atol=1e-5)
    with pytest.raises(InputError, match="give times in seconds"):
        audio.read(path, start_s=5, end_s=6, must_fit=True)
    path.write_bytes(bare[:-300])  # a recording of a broadcast stops anywhere
    assert len(audio.read(path)[0]) > len(wave) - 10_000


@pytest.mark.parametrize("kind", ["WAV", "AIFF", "OGG", "MP3", "FLAC"])
def test_joined_files_are_refused(tmp_path, kind):
    rng = np.random.default_rng(0)
    (tmp_path / "a.wav").write_bytes(b"".join(encoded(rng.uniform(-0.5, 0.5, 32000), kind) for _ in range(2)))
    with pytest.raises(InputError, match="a.wav: (holds more audio|cannot be decoded)"):
        audio.read(tmp_path / "a.wav")


def test_mp3s_of_two_rates_without_length_frames_are_not_read_as_the_first(tmp_path):
    parts = [encoded(np.random.default_rng(0).uniform(-0.5, 0.5, 48000), "MP3", rate) for rate in (44100, 16000)]
    (tmp_path / "a.mp3").write_bytes(b"".join(part[part.index(part[:2], 4) :] for part in parts))
    with pytest.raises(InputError, match="a.mp3: "):
        audio.read(tmp_path / "a.mp3")


@pytest.mark.parametrize("claimed", [0, 4000])
def test_a_wav_header_that_was_never_finished_is_refused(tmp_path, claimed):
    data = bytearray(encoded(np.r_[np.zeros(3000), tones(16000, [440])], "WAV"))
    data[4:8], data[40:44] = struct.pack("<I", 36 + claimed), struct.pack("<I", claimed)
    (tmp_path / "a.wav").write_bytes(data)
    with pytest.raises(InputError, match="a.wav: holds more audio than its header says"):
        audio.read(tmp_path / "a.wav")


@pytest.mark.parametrize("tail", [b"iXML" + struct.pack("<I", 5000) + b"x" * 5000, bytes(4096), b"TAG" + b"x" * 125])
def test_tags_and_padding_may_follow_a_wavs_samples(tmp_path, tail):
    (tmp_path / "a.wav").write_bytes(encoded(tones(16000, [440]), "WAV") + tail)
    assert len(audio.read(tmp_path / "a.wav")[0]) == 8000


def test_a_flac_written_to_a_pipe_is_read_whole(tmp_path):
    data = bytearray(encoded(tones(16000, [440]), "FLAC"))
    data[22:26] = bytes(4)  # its count of samples
    (tmp_path / "a.flac").write_bytes(data)
    np.testing.assert_allclose(audio.read(tmp_path / "a.flac")[0], tones(16000, [440]), atol=1e-4)


def test_a_compressed_file_that_lacks_a_little_of_its_end_is_refused(tmp_path):
    data = encoded(np.random.default_rng(0).uniform(-0.3, 0.3, 320_000), "MP3")
    (tmp_path / "a.mp3").write_bytes(data[: len(data) * 97 // 100])
    with pytest.raises(InputError, match="a.mp3: truncated"):
        audio.read(tmp_path / "a.mp3")


@pytest.mark.skipif(os.name == "nt", reason="Windows has no such names")
def test_a_name_that_is_not_utf_8(tmp_path):
    audio.write(path := tmp_path / os.fsdecode(b"caf\xe9.wav"), np.zeros(9), 8000)
    assert len(audio.read(path)[0]) == 9


@pytest.mark.parametrize("kind", ["wav", "flac", "ogg"])
def test_any_span_is_that_part_of_the_whole(tmp_path, monkeypatch, kind):
    monkeypatch.setattr(audio, "BLOCK_SAMPLES", 1000)
    rng = np.random.default_rng(0)
    audio.write(path := tmp_path / f"a.{kind}", rng.uniform(-0.3, 0.3, (16000, 2)), 8000)
    whole = sf.read(path)[0]
    for start, end in [(0, 16000), (1000, 3000), *np.sort(rng.integers(16000, size=(10, 2)))]:
        blocks, rate = audio.stream(path, start / 8000, end / 8000)
        np.testing.assert_allclose(np.concatenate(list(blocks)), whole[start:end], atol=1e-6)


def test_channels_in_opposite_phase_do_not_cancel(tmp_path):
    wave, other = tones(8000, [440]), tones(8000, [700])
    for channels, expected in (
        ([wave, -wave], wave),
        ([wave / 2, -wave], 0.75 * wave),
        ([wave, other], (wave + other) / 2),
        ([0 * wave, wave], wave / 2),
    ):
        audio.write(tmp_path / "a.wav", np.stack(channels, 1), 8000)
        np.testing.assert_allclose(audio.read(tmp_path / "a.wav")[0], expected, atol=1e-4)
    chunks = np.array_split(np.c_[wave, other], 1000)  # of four samples, many of them opposed
    np.testing.assert_allclose(np.concatenate(list(audio.mono_stream(chunks))), (wave + other) / 2, atol=1e-6)


def test_a_span_must_lie_in_its_recording(tmp_path):
    audio.write(path := tmp_path / "a.wav", tones(8000, [440], 2), 8000)
    assert len(audio.read(path, start_s=1.5, end_s=2.01, must_fit=True)[0]) == 4000
    for start_s, end_s in ((1.5, 3), (0, 1500), (3, 4), (1e305, None), (0, 1e305), (-1, 1), (1, 0.5), (np.nan, 1)):
        with pytest.raises(InputError, match="a.wav: .*seconds"):
            list(audio.stream(path, start_s, end_s)[0])
    assert [len(audio.read(path, start_s=start_s, end_s=1e305)[0]) for start_s in (1, 1e305)] == [8000, 0]


def test_rates_and_levels_have_limits(tmp_path):
    wave = tones(8000, [440])
    audio.write(tmp_path / "a.wav", wave, 8000.0)
    assert np.array_equal(audio.resample(wave, 8e3, np.float32(16e3)), audio.resample(wave, 8000, 16000))
    assert repr(audio.read(tmp_path / "a.wav", 16e3)[1]) == "16000"
    for rate in (8000.5, np.nan, np.inf, 16):
        with pytest.raises(InputError, match="a rate of"):
            audio.resample(wave, rate, 16000)
    sf.write(tmp_path / "a.wav", 1e30 * wave, 8000, "FLOAT")
    for call in (lambda: audio.read(tmp_path / "a.wav"), lambda: audio.as_wave(1e300 * wave.astype(float), 8000)):
        with pytest.raises(InputError, match="enormous samples"):
            call()


class Trickle(io.BytesIO):
    def read1(self, size):
        return self.read(min(size, 1001))


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT", "no size", "bare"])
def test_a_pipe_gives_what_the_file_would(subtype):
    wave = np.c_[tones(44100, [440], 0.1), tones(44100, [700], 0.1)]
    data = encoded(wave, "WAV", 44100, subtype=subtype if subtype.isupper() else "PCM_16")
    data = {"no size": data[:40] + bytes(4) + data[44:], "bare": data[44:]}.get(subtype, data + b"LIST" + bytes(2000))
    blocks, rate = audio.read_pipe(Trickle(data), *((44100, 2) if subtype == "bare" else (16000, 1)))
    assert rate == 44100
    np.testing.assert_allclose(np.concatenate(list(blocks)), wave, atol=1e-4)


def test_a_pipe_that_cannot_be_read_whole_is_refused():
    wav = encoded(tones(16000, [440]), "WAV")
    for data in (encoded(tones(16000, [440]), "FLAC"), wav[:30], wav + wav):
        with pytest.raises(InputError, match="standard input: .*WAV"):
            list(audio.read_pipe(Trickle(data), 16000, 1)[0])


def test_a_pipe_is_written_block_by_block():
    wave = 6 * tones(22050, [440])  # past full scale, which must clip and not wrap round
    pipe = io.BytesIO()

    def blocks():
        yield wave[:100]
        assert len(pipe.getvalue()) == 44 + 200
        yield wave[100:]

    audio.write_pipe(pipe, blocks(), 22050)
    with wav_module.open(io.BytesIO(pipe.getvalue())) as file:
        assert (file.getframerate(), file.getnchannels(), file.getsampwidth()) == (22050, 1, 2)
        np.testing.assert_allclose(np.frombuffer(file.readframes(10**6), "<i2") / 32768, wave.clip(-1, 1), atol=1e-4)
    found, rate = audio.read_pipe(io.BytesIO(pipe.getvalue()), 16000, 2)
    assert rate == 22050 and np.concatenate(list(found)).shape == (len(wave), 1)


@contextlib.contextmanager
def room_for(size):
    resource = pytest.importorskip("resource")
    handler, limits = signal.signal(signal.SIGXFSZ, signal.SIG_IGN), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("ending", ["wav", "flac", "ogg", "opus", "mp3", "aiff"])
def test_a_full_disk_leaves_the_old_file_and_is_named(tmp_path, ending):
    wave = np.random.default_rng(0).uniform(-0.3, 0.3, 40_000)
    audio.write(path := tmp_path / f"a.{ending}", wave, 16000)
    before = path.read_bytes()
    for size in (10, len(before) // 2, len(before) - 200, len(before) - 1):
        with pytest.raises((InputError, OSError), match=f"a.{ending}"), room_for(size):
            audio.write(path, wave, 16000)
        assert [file.read_bytes() for file in tmp_path.iterdir()] == [before]


def test_each_channel_gets_a_file_of_its_own(tmp_path):
    wave = np.random.default_rng(0).normal(size=(999, 2)).astype("f")
    audio.write_channels([tmp_path / "a.wav", tmp_path / "b.wav"], np.array_split(wave, 3), 8000)
    assert np.array_equal(np.c_[sf.read(tmp_path / "a.wav")[0], sf.read(tmp_path / "b.wav")[0]], wave)


FORMS = {
    "pcm": lambda wave: (wave * 32768).round().astype(np.int16),
    "pcm32": lambda wave: (wave * 2**31).round().astype(np.int32),
    "float64": lambda wave: wave.astype(float),
    "tensor": lambda wave: torch.tensor(wave, requires_grad=True),
    "list": np.ndarray.tolist,
}


@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_every_form_of_a_wave_is_the_same_sound(form, tmp_path):
    wave = tones(16000, [440, 900])
    assert audio.as_wave(form(wave), 16000).dtype == np.float32
    audio.write(tmp_path / "a.wav", form(wave), 16000)
    np.testing.assert_allclose(audio.read(tmp_path / "a.wav")[0], wave, atol=1e-4)
    np.testing.assert_allclose(audio.resample(form(wave), 16000, 8000), audio.resample(wave, 16000, 8000), atol=1e-4)


def test_arrays_that_would_come_out_wrong_are_refused(tmp_path):
    wave = tones(16000, [440])
    for cause, bad in (("transpose", np.stack([wave] * 2)), ("no known scale", [0, 9000]), ("non-f", wave * np.nan)):
        with pytest.raises(InputError, match=cause):
            audio.write(tmp_path / "a.wav", bad, 16000)
    assert not any(tmp_path.iterdir())
    assert audio.as_wave(np.array([0, 128, 192], np.uint8), 8000).ravel().tolist() == [-1, 0, 0.5]


def test_a_file_may_hold_no_samples(tmp_path):
    audio.write_stream(tmp_path / "a.wav", [], 8000)
    assert audio.read(tmp_path / "a.wav", 16000)[0].shape == (0,)
