"""Resample, read and write audio. Waves are float32 numpy arrays, (samples,) or (samples, channels).

A file is read whole or refused, and written whole or not at all. A stream is an iterable of waves, whose length
costs no memory.
"""

import contextlib
import functools
import io
import itertools
import math
import mmap
import os
import re
import struct
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import soundfile as sf
import torch

from .checkpoint import replacing
from .errors import InputError

MIN_RATE_HZ, MAX_RATE_HZ = 1000, 768_000
MAX_CHANNELS = 64
MAX_AMPLITUDE = 1e10  # allows floats on the scale of 32-bit integers; far above it, float32 spectra overflow
OPPOSED_CORRELATION = 0.7  # two channels below minus this are one sound in opposite phase
MIN_PHASE_SAMPLES = 2048  # fewer than this can be opposed by chance
BLOCK_SAMPLES = 524_288


def as_rate(rate: float, name: object = "audio") -> int:
    """Check a sample rate and give it as an int. 16000.0 is 16000."""
    if not MIN_RATE_HZ <= rate <= MAX_RATE_HZ or rate % 1:
        raise InputError(f"{name}: a rate of {rate} Hz; it must be a whole number from {MIN_RATE_HZ} to {MAX_RATE_HZ}")
    return int(rate)


def as_wave(wave: np.ndarray, rate: int, name: object = "audio") -> np.ndarray:
    """Check an array, tensor or list, and give it as float32 (samples, channels). Integers are read as PCM."""
    as_rate(rate, name)
    wave = wave.numpy(force=True) if isinstance(wave, torch.Tensor) else np.asarray(wave)
    if wave.ndim == 1:
        wave = wave[:, None]
    if wave.ndim != 2 or not 0 < wave.shape[1] <= MAX_CHANNELS:
        raise InputError(f"{name}: {wave.shape} is not (samples, up to {MAX_CHANNELS} channels); transpose or mix it")
    if wave.dtype.kind in "iu":
        if wave.itemsize == 8:  # such as a list of Python integers
            raise InputError(f"{name}: 64-bit integers have no known scale; give int16, int32 or floats")
        scaled = wave * np.float32(2 / 256**wave.itemsize)
        wave = scaled - 1 if wave.dtype.kind == "u" else scaled
    elif not abs(wave).max(initial=0) < MAX_AMPLITUDE:
        raise InputError(f"{name}: non-finite or enormous samples, where full scale is 1; export it again")
    return wave.astype(np.float32, copy=False)


def mono_stream(waves: Iterable[np.ndarray]) -> Iterator[np.ndarray]:
    """Average the channels of each block, after inverting any that would cancel the loudest, judged by all so far."""
    covariance: Any = 0
    n_samples = 0
    for wave in waves:
        channels = np.ascontiguousarray(np.atleast_2d(wave.T))
        if len(channels) == 1:
            yield channels[0]
            continue
        signs = np.ones(len(channels), np.float32)
        if wave.size:
            centred = channels - channels.mean(1, keepdims=True)
            covariance += np.inner(centred, centred).astype(float)  # (channels, channels)
            n_samples += len(wave)
        if n_samples >= MIN_PHASE_SAMPLES:
            rms = covariance.diagonal() ** 0.5
            opposed = covariance[rms.argmax()] < -OPPOSED_CORRELATION * rms * rms.max()
            signs[opposed != opposed[0]] = -1  # the first channel keeps its sign
        yield signs / len(signs) @ channels


def mono(wave: np.ndarray) -> np.ndarray:
    """`mono_stream` of one whole wave."""
    return next(mono_stream([wave]))


def windows(waves: Iterable[np.ndarray], size: int, hop: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Recut a stream into (window, is it the last): `size` samples every `hop`. The last holds what is left."""
    held = np.zeros(0, np.float32)
    for wave in waves:
        held = np.concatenate([held, wave]) if held.size else wave
        while len(held) > size:
            yield held[:size], False
            held = held[hop:]
    yield held, True


# Resampling, with a polyphase Kaiser-windowed sinc

ZERO_CROSSINGS = 48  # of the sinc, on each side
KAISER_BETA = 8.6  # about 86 dB of attenuation in the stop band
PASS_BAND = 0.945  # the cutoff as a share of the lower Nyquist frequency, at which the stop band then starts
MIN_PHASES = 64  # a matrix product needs some width to be quick
PHASES_PER_MATRIX = 128  # many more, and most of a matrix would be zeros


@functools.lru_cache(maxsize=16)
def _polyphase(from_hz: int, to_hz: int) -> tuple[int, int, list[tuple[int, torch.Tensor]]]:
    """(hop, reach, matrices): the filter repeats every `hop` inputs, and an output reads those within `reach` of it.

    Each matrix comes as the first input that it reads, counted from `reach` before the hop, and taps (inputs, outputs).
    """
    hop = from_hz // math.gcd(from_hz, to_hz)
    step = from_hz / to_hz  # between outputs, in input samples
    hop *= math.ceil(MIN_PHASES * step / hop)
    cutoff = PASS_BAND * min(1, to_hz / from_hz)  # of the input's Nyquist frequency
    reach = math.ceil(ZERO_CROSSINGS / cutoff)

    matrices = []
    output_times = torch.arange(round(hop / step), dtype=torch.float64) * from_hz / to_hz
    for times in output_times.split(PHASES_PER_MATRIX):
        first = int(times.min())
        inputs = torch.arange(first - reach, int(times.max()) + reach + 1)
        lag = inputs[:, None] - times  # (inputs, outputs)
        arc = torch.sqrt(1 - (lag / reach) ** 2)  # NaN beyond the window
        window = torch.i0(KAISER_BETA * arc).nan_to_num() / float(np.i0(KAISER_BETA))
        taps = cutoff * torch.sinc(cutoff * lag) * window
        matrices.append((first, taps.float()))
    return hop, reach, matrices


class Resampler:
    """Band-limited resampling of a stream of float waves. How it is cut into chunks does not change the output."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self.from_hz = as_rate(from_hz)
        self.to_hz = as_rate(to_hz)
        self._held: np.ndarray | None = None  # inputs that later outputs still need

    def push(self, wave: np.ndarray, last: bool = False) -> np.ndarray:
        """Give the samples that are now certain; with `last`, all the rest."""
        if self.from_hz == self.to_hz:
            return wave
        hop, reach, matrices = _polyphase(self.from_hz, self.to_hz)

        # Silence lies before the first sample and after the last.
        silence = np.zeros((2 * reach + hop, *wave.shape[1:]), np.float32)
        before = silence[:reach] if self._held is None else self._held
        held = np.concatenate([before, wave], dtype=np.float32)
        n_inputs = len(held) - reach
        if not last:  # only whole hops, whose reach has arrived
            n_inputs = max(n_inputs - reach, 0) // hop * hop
        self._held = held[n_inputs:]

        channels = torch.from_numpy(np.concatenate([held, silence]).T)
        spans = channels.unfold(-1, len(silence), hop)  # (..., spans, inputs)
        phases = [spans.narrow(-1, first, len(taps)).contiguous() @ taps for first, taps in matrices]
        outputs = torch.cat(phases, -1).flatten(-2).numpy().T
        return outputs[: math.ceil(n_inputs * self.to_hz / self.from_hz)]


def resample(wave: np.ndarray, from_hz: int, to_hz: int) -> np.ndarray:
    """Give ceil(samples × to_hz / from_hz) samples, with no delay."""
    result = Resampler(from_hz, to_hz).push(as_wave(wave, from_hz), last=True)
    return result[:, 0] if np.ndim(wave) == 1 else result


def mono_at(waves: Iterable[np.ndarray], rate: int, to_hz: int) -> Iterator[np.ndarray]:
    """A caller's stream, checked, in one channel and at a model's rate."""
    resampler = Resampler(rate, to_hz)
    yield from map(resampler.push, mono_stream(as_wave(wave, rate) for wave in waves))
    yield resampler.push(np.zeros(0, np.float32), last=True)


# Reading. libsndfile opens most files whose header disagrees with them, and reads a part without complaint.

ENDINGS = {
    ".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".aifc", ".sph", ".nist", ".wv1", ".au",
    ".caf", ".w64", ".rf64",
    ".m4a", ".aac", ".mp4", ".wma", ".webm", ".amr",  # not readable, but the user must be told so
}  # fmt: skip
TRUNCATED = "truncated (shorter than its header says); copy or export it again"
TOO_LONG = (
    "holds more audio than its header says; convert joined recordings with ffmpeg, "
    "and mend an unfinished WAV: ffmpeg -ignore_length 1 -i FILE out.wav"
)
UNKNOWN_SIZE = 0x7F000000  # a program that writes WAV to a pipe leaves at least this as the size
UNKNOWN_LENGTH = 1e18  # libsndfile reports more samples than this where a header gives no length
SLACK_BYTES = 1024  # so little after the audio is padding or a tag
TAG_OR_CHUNK = rb"(?s)ID3|APETAGEX|(?!RIFF|FORM)[\w ]{4}(...)?\0"  # a chunk's size is under 16 MB, in either byte order
FLAC_START = b"fLaC\0\0\0\x22"
PEEK_BYTES = 1_048_576
MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # how a Layer III frame starts
MP3_SLACK = 2304  # samples, in the two frames by which encoders miscount
MP3_RUN_UP = 18_432  # samples, in 16 frames; a frame borrows bits from those before it, so decoding must start earlier
MPEG_RATES = (11025, 12000, 8000, 0, 0, 0, 22050, 24000, 16000, 44100, 48000, 32000)  # three for each version
SPAN_SLACK_S = 0.5  # how far rounding may put the end of a span past the end of its recording


class _Decoder(sf.SoundFile):
    """A SoundFile that only reads on. Otherwise it seeks after each read, which corrupts the next MP3 frame."""

    lead = 0  # samples that it gives before the recording starts

    def seekable(self) -> bool:
        return False


def is_audio(path: Path) -> bool:
    """Whether a file has the name of a recording."""
    return path.suffix.lower() in ENDINGS


def _native(path: str | Path) -> str | Path | bytes:
    """The form of a path in which libsndfile opens a name in any encoding."""
    return path if os.name == "nt" else os.fsencode(path)


def _to_samples(stream: Any, byte_order: str = "<") -> tuple[bytes, int]:
    """Read a WAV or AIFF stream from its fifth byte up to its samples. Gives what was read, and their size in bytes."""
    header = stream.read(8)
    while len(chunk := stream.read(8)) == 8:
        name, size = struct.unpack(f"{byte_order}4sI", chunk)
        header += chunk
        if name in (b"data", b"SSND"):
            return header, size
        header += stream.read(size + size % 2)
    return header, 0


def _check_rest(rest: bytes, name: object) -> None:
    """Only padding, tags and other chunks may follow the samples. A recorder that is killed leaves an old size."""
    rest = rest.lstrip(b"\0")
    if rest[SLACK_BYTES:] and not re.match(TAG_OR_CHUNK, rest):
        raise InputError(f"{name}: {TOO_LONG}")


def _next_mp3_frame(data: mmap.mmap, position: int) -> int:
    """Where the next frame starts, past any ID3v2 tags, whose sizes have seven bits in each byte."""
    while tag := re.match(rb"(?s)(?:TAG.{125})?ID3...(....)", data[position : position + SLACK_BYTES]):
        position += tag.end() + functools.reduce(lambda size, byte: size << 7 | byte, tag[1])
    sync = MP3_SYNC.search(data, position)
    return sync.start() if sync else len(data)


def _whole_mp3(file: _Decoder, data: mmap.mmap, path: str | Path) -> _Decoder:
    """libsndfile stops at the length that the first frame gives, or else guesses it from the size of that frame."""
    start = _next_mp3_frame(data, 0)
    if length_frame := re.search(rb"(?s)(?:Xing|Info)\0\0\0.....(....)", data[start : start + SLACK_BYTES]):
        end = start + int.from_bytes(length_frame[1], "big")
        if _next_mp3_frame(data, end) + MP3_SLACK < len(data) and data.find(b"APETAGEX", end) < 0:
            raise InputError(f"{path}: {TOO_LONG}")
        return file

    # Put two silent frames in front, as small as frames can be, so that the guess is never too short.
    version, rate_index = divmod(MPEG_RATES.index(file.samplerate), 3)
    samples, bytes_per_s = (1152, 4000) if version == 3 else (576, 1000)
    header = bytes([0xFF, 0xE3 | version << 3, 0x10 | rate_index << 2, 0xC0 if file.channels == 1 else 0])
    frame = header.ljust(samples * bytes_per_s // file.samplerate, b"\0")
    file = _Decoder(io.BytesIO(2 * frame + data[start:]))
    file.lead = 2 * samples
    return file


def _whole(file: _Decoder, data: mmap.mmap, path: str | Path) -> _Decoder:
    """Refuse a file, whose bytes are `data`, of which the decoder would give only a part."""
    log = file.extra_info
    sizes = re.findall(r"(?:data|SSND|riff|Riff size|Data Size) +: (\d+) \(should be (\d+)", log)
    is_cut = any(int(present) + 64 < int(promised) < UNKNOWN_SIZE for promised, present in sizes)
    sphere = re.match(rb"(?s)NIST.{,999}sample_count -i (\d+)", data)
    is_cut_ogg = re.search(r"(?s)(?=.*Junk after the last page).*lacks an end-of-stream", log)
    if is_cut or is_cut_ogg or (sphere and int(sphere[1]) > file.frames):
        raise InputError(f"{path}: {TRUNCATED}")

    magic = data.read(4)
    if byte_order := {b"RIFF": "<", b"FORM": ">"}.get(magic):
        _, size = _to_samples(data, byte_order)
        if size or not file.frames:  # else libsndfile has noticed the missing size, and reads to the end
            _check_rest(data[data.tell() + size :][:PEEK_BYTES], path)
    elif magic == b"OggS":
        serial = data.rfind(b"OggS\0") + 14  # of the last page's stream, which must have begun at the top
        if data[serial : serial + 4] not in data[:SLACK_BYTES]:
            raise InputError(f"{path}: {TOO_LONG}")
    elif file.subtype == "MPEG_LAYER_III":
        return _whole_mp3(file, data, path)
    return file


@contextlib.contextmanager
def _naming(path: str | Path) -> Iterator[None]:
    """Turn a failure to read `path` into an error that gives the remedy."""
    try:
        yield
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None
    except (sf.LibsndfileError, TypeError) as error:  # TypeError: a .raw name, for which soundfile wants a rate
        cause = getattr(error, "error_string", "it has no header")
        raise InputError(f"{path}: cannot be decoded ({cause}); copy it again, or convert it with ffmpeg") from None


def stream(
    path: str | Path, start_s: float = 0, end_s: float | None = None, must_fit: bool = True
) -> tuple[Iterator[np.ndarray], int]:
    """Give (blocks, rate): one or more blocks of (samples, channels). With `must_fit`, a span must lie in the file."""
    bad_span = InputError(f"{path}: has no span from {start_s} to {end_s}; give times in seconds, within the recording")
    until_s = math.inf if end_s is None else end_s
    if not 0 <= start_s <= until_s:
        raise bad_span
    with _naming(path):
        if not os.path.getsize(path):  # as a named pipe is, which would be waited on for ever
            raise InputError(f"{path}: empty, or not an ordinary file; copy or export it again")
        with open(path, "rb") as raw, mmap.mmap(raw.fileno(), 0, access=mmap.ACCESS_READ) as data:
            file = _whole(_Decoder(_native(path)), data, path)
            pieces = iter(lambda: raw.read(PEEK_BYTES), b"")  # a scan, so only where the file is read to its end
            if file.format == "FLAC" and end_s is None and sum(piece.count(FLAC_START) for piece in pieces) > 1:
                raise InputError(f"{path}: {TOO_LONG}")
    rate = as_rate(file.samplerate, path)
    first, last = (round(min(time_s * rate + file.lead, file.frames)) for time_s in (start_s, until_s))
    dtype = "int16" if file.subtype == "PCM_16" else "float32"  # numpy converts much faster than libsndfile

    def decoded() -> Iterator[np.ndarray]:
        with _naming(path), file:
            position = max(first - MP3_RUN_UP, 0) if file.format == "MP3" else first
            if 0 < position < last:
                file.seek(position)
            while True:
                block = file.read(min(last - position, BLOCK_SAMPLES), dtype)
                yield as_wave(block[max(first - position, 0) :], rate, path)
                position += len(block)
                if len(block) < BLOCK_SAMPLES:
                    break
        if position + MP3_SLACK < last:
            if file.lead:  # its length was a guess, but the decoder must have used all of its bytes
                _check_rest(file.name.read(), path)
            elif file.frames < UNKNOWN_LENGTH:
                raise InputError(f"{path}: {TRUNCATED}")
        if must_fit and (position / rate + SPAN_SLACK_S < (end_s or 0) or 0 < first >= position):
            raise bad_span

    return decoded(), rate


def read(
    path: str | Path, rate: int | None = None, *, channels: bool = False, start_s: float = 0,
    end_s: float | None = None, must_fit: bool = False,
) -> tuple[np.ndarray, int]:  # fmt: skip
    """Give (wave, rate): (samples,) or, with `channels`, (samples, channels). With no `rate` the file's own is kept.

    Channels are averaged, after inverting any that is in opposite phase. A span stops at the end of the file.
    """
    waves, own_rate = stream(path, start_s, end_s, must_fit)
    wave = np.concatenate([*(waves if channels else mono_stream(waves))])
    resampler = Resampler(own_rate, rate or own_rate)
    return resampler.push(wave, last=True), resampler.to_hz


SAMPLE_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
OTHER_FORMATS = (b"fLaC", b"OggS", b"FORM", b"RF64", b"RIFX", b"caff", b".snd", b"NIST", b"ID3\x03", b"ID3\x04")


def read_pipe(pipe: io.BufferedIOBase, rate: int, channels: int) -> tuple[Iterator[np.ndarray], int]:
    """Give (stream, rate). Blocks are (samples, channels), and are yielded as soon as their bytes come.

    A WAV stream's header says what it holds. Anything else is signed 16-bit little-endian at `rate` and `channels`.
    """
    start = pipe.read(4)
    subtype, size = "PCM_16", 0
    if start == b"RIFF":
        header, size = _to_samples(pipe)
        subtype = ""
        with contextlib.suppress(sf.LibsndfileError):
            info = sf.info(io.BytesIO(start + header))
            start, rate, channels, subtype = b"", info.samplerate, info.channels, info.subtype
    if start in OTHER_FORMATS or subtype not in SAMPLE_BYTES:
        raise InputError("standard input: not plain WAV; give the file's path, or pipe WAV or 16-bit samples")
    frame_bytes = channels * SAMPLE_BYTES[subtype]

    def decoded(held: bytes, left: int) -> Iterator[np.ndarray]:
        while more := pipe.read1(min(left, PEEK_BYTES)):
            left -= len(more)
            held += more
            raw = io.BytesIO(held)
            block, _ = sf.read(raw, format="RAW", endian="LITTLE", samplerate=rate, channels=channels, subtype=subtype)
            held = held[len(block) * frame_bytes :]
            yield as_wave(block, rate, "standard input")
        _check_rest(pipe.read(PEEK_BYTES), "standard input")

    return decoded(start, size if 0 < size < UNKNOWN_SIZE else sys.maxsize), rate


# Writing

WRITE_SAMPLES = 32_768  # the Vorbis encoder overflows its stack when given much more at once
FORMAT_OF_ENDING = {"WAVE": "WAV", "AIF": "AIFF", "AIFC": "AIFF", "OGA": "OGG", "OPUS": "OGG", "SPH": "NIST"}


@contextlib.contextmanager
def _writer(path: str | Path, rate: int, channels: int, subtype: str | None) -> Iterator[sf.SoundFile]:
    """A file to write samples to, which takes the place of `path` only when it is whole."""
    ending = Path(path).suffix[1:].upper()
    container = FORMAT_OF_ENDING.get(ending, ending)
    if not sf.check_format(container, subtype) or container in ("RAW", "SD2"):  # no header; two files
        raise InputError(f"{path}: this audio cannot be written as such a file; end the name in .wav")
    subtype = "OPUS" if ending == "OPUS" else subtype
    with replacing(path) as temporary:
        try:
            with sf.SoundFile(_native(temporary), "w", as_rate(rate), channels, subtype, format=container) as file:
                yield file
            # libsndfile says nothing of a disk that fills as it closes the file, so look for the last sample.
            if file.frames and not sf.read(file.name, start=file.frames - 1)[0].size:
                raise InputError(f"{path}: cannot be written whole; check the free space. WAV holds 4 GB at most")
        except sf.LibsndfileError as error:
            remedy = f"check the free space, and that {ending} takes {rate} Hz"
            raise InputError(f"{path}: cannot be written ({error.error_string}); {remedy}") from None


def write_stream(path: str | Path, waves: Iterable[np.ndarray], rate: int, *, subtype: str | None = None) -> None:
    """Write a stream to one file, in the format of its ending. If the stream fails, no file changes.

    WAV and FLAC are 16-bit, and clip at full scale, unless `subtype` is another of soundfile's, such as "FLOAT".
    """
    checked = (as_wave(wave, rate) for wave in waves)
    first = next(checked, np.zeros((0, 1)))
    with _writer(path, rate, first.shape[1], subtype) as file:
        for wave in itertools.chain([first], checked):
            for start in range(0, len(wave), WRITE_SAMPLES):
                file.write(wave[start : start + WRITE_SAMPLES])


def write(path: str | Path, wave: np.ndarray, rate: int) -> None:
    """Write a wave in 16 bits, or as floats where 16 bits would clip."""
    wave = as_wave(wave, rate)
    write_stream(path, [wave], rate, subtype="FLOAT" if np.any(abs(wave) > 1) else None)


def write_channels(paths: Sequence[Path], waves: Iterable[np.ndarray], rate: int) -> None:
    """Write each channel of a stream to a float WAV file of its own. If the stream fails, no file changes."""
    with contextlib.ExitStack() as stack:
        files = [stack.enter_context(_writer(path, rate, 1, "FLOAT")) for path in paths]
        for wave in waves:
            for file, channel in zip(files, wave.T, strict=True):
                file.write(channel)


def write_pipe(pipe: BinaryIO, waves: Iterable[np.ndarray], rate: int) -> None:
    """Send a mono stream as a 16-bit WAV of unknown length, each block as soon as it comes."""
    layout = (
        16,
        1,
        1,
        rate,
        2 * rate,
        2,
        16,
    )  # this chunk's bytes, PCM, channels, Hz, bytes a second and a frame, bits
    unknown = 0xFFFFFFFF
    pipe.write(struct.pack("<4sI8sIHHIIHH4sI", b"RIFF", unknown, b"WAVEfmt ", *layout, b"data", unknown))
    for wave in waves:
        raw = io.BytesIO()
        sf.write(raw, as_wave(wave, rate), rate, "PCM_16", "LITTLE", "RAW")
        pipe.write(raw.getvalue())
        pipe.flush()
