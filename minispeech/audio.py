"""Read, write and resample audio. Waves are float32 numpy arrays, (samples,) or (samples, channels)."""

import contextlib
import functools
import io
import itertools
import math
import os
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile as sf
import torch

from .errors import InputError

__all__ = ["Resampler", "read", "resample", "write"]

MIN_RATE_HZ, MAX_RATE_HZ, MAX_CHANNELS = 1000, 768_000, 64
BLOCK_SAMPLES = 2**19
WRITE_SAMPLES = 2**15  # the Vorbis encoder overflows its stack when given much more at once
FORMAT_OF_ENDING = {"WAVE": "WAV", "AIF": "AIFF", "AIFC": "AIFF", "OGA": "OGG", "OPUS": "OGG", "SPH": "NIST"}
NEEDS_CONVERSION = {".m4a", ".aac", ".mp4", ".wma", ".webm", ".amr"}
ENDINGS = NEEDS_CONVERSION | {
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".aifc"),
    *(".sph", ".nist", ".wv1", ".au", ".caf", ".w64", ".rf64"),
}


def check_format(rate: int, channels: int, name: object) -> None:
    if not (MIN_RATE_HZ <= rate <= MAX_RATE_HZ and 1 <= channels <= MAX_CHANNELS):
        raise InputError(
            f"{name}: {channels} channels at {rate} Hz; convert it to at most {MAX_CHANNELS} channels "
            f"at {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz"
        )


def _missing_tail(file: sf.SoundFile, path: Path) -> bool:
    """libsndfile opens most cut-off files without complaint, and only its log tells."""
    if file.format == "NIST":
        with path.open("rb") as raw:
            promised = re.search(rb"sample_count -i (\d+)", raw.read(1024))
        return promised is not None and int(promised[1]) > file.frames
    if sizes := re.search(r"(?:data|SSND) : (\d+) \(should be (\d+)\)", file.extra_info):
        return int(sizes[2]) + 64 < int(sizes[1]) < 0x7F000000  # a recorder writing to a pipe leaves a huge size
    return "Junk after the last page" in file.extra_info and "lacks an end-of-stream" in file.extra_info


def _native(path: Path) -> str | bytes:
    return str(path) if os.name == "nt" else os.fsencode(path)  # as bytes, a name in any encoding opens


def _open(path: Path) -> sf.SoundFile:
    if not path.is_file():
        raise InputError(f"{path}: no such file; check the path")
    try:
        file = sf.SoundFile(_native(path))
    except sf.LibsndfileError as error:
        cause = "the file is empty" if path.stat().st_size == 0 else error.error_string.rstrip(".")
        if path.suffix.lower() in NEEDS_CONVERSION:
            cause = f"{path.suffix[1:].upper()} is not supported"
        raise InputError(f'{path}: cannot be decoded ({cause}); convert it: ffmpeg -i "{path.name}" out.wav') from None
    check_format(file.samplerate, file.channels, path)
    if _missing_tail(file, path):
        raise InputError(f"{path}: truncated (shorter than its header says); copy or export it again")
    return file


def _decode(file: sf.SoundFile, path: str | Path, start_s: float, end_s: float | None) -> Iterator[np.ndarray]:
    first = min(round(start_s * file.samplerate), file.frames)
    last = file.frames if end_s is None else min(round(end_s * file.samplerate), file.frames)
    left = max(last - first, 0)
    try:
        if first:
            file.seek(first)
        while True:
            if file.subtype == "PCM_16":  # numpy converts several times faster than libsndfile
                block = file.read(min(left, BLOCK_SAMPLES), "int16", always_2d=True) * np.float32(2**-15)
            elif not np.isfinite(block := file.read(min(left, BLOCK_SAMPLES), "float32", always_2d=True)).all():
                raise InputError(f"{path}: non-finite samples (NaN or infinity); export it again")
            yield block
            left -= len(block)
            if not left or not len(block):
                break
    except sf.LibsndfileError as error:
        raise InputError(f"{path}: damaged ({error.error_string.rstrip('.')}); copy or export it again") from None
    length_is_a_guess = file.frames > 2**60 or "bitrate mode   : constant" in file.extra_info
    if left > 0.05 * file.frames + 2304 and not length_is_a_guess:  # 2304: two MP3 frames
        raise InputError(f"{path}: truncated (shorter than its header says); copy or export it again")


def sample_rate(path: str | Path) -> int:
    with _open(Path(path)) as file:
        return int(file.samplerate)


def blocks(path: str | Path, start_s: float = 0, end_s: float | None = None) -> Iterator[np.ndarray]:
    """Yield a file as (samples, channels) blocks, so that its length costs no memory. There is always one."""
    with _open(Path(path)) as file:
        yield from _decode(file, path, start_s, end_s)


def mono(wave: np.ndarray) -> np.ndarray:
    if wave.ndim == 1:
        return wave
    return wave[:, 0] if wave.shape[1] == 1 else wave @ np.full(wave.shape[1], 1 / wave.shape[1], wave.dtype)


def as_wave(wave: np.ndarray, rate: int) -> np.ndarray:
    """Check a caller's array and give it as float32 (samples, channels). Integers are read as PCM."""
    wave = wave.numpy(force=True) if isinstance(wave, torch.Tensor) else np.asarray(wave)
    if wave.ndim not in (1, 2):
        raise InputError(f"audio must be (samples,) or (samples, channels), not {wave.shape}")
    if wave.ndim == 2 and wave.shape[1] > MAX_CHANNELS >= len(wave):
        raise InputError(f"audio must be (samples, channels), not {wave.shape}; transpose it")
    wave = wave[:, None] if wave.ndim == 1 else wave
    check_format(rate, wave.shape[1], f"audio of shape (samples, channels) = {wave.shape}")
    if wave.dtype.kind in "iu":
        if wave.itemsize == 8:  # such as a list of Python integers
            raise InputError("audio of 64-bit integers has no known scale; give int16, int32 or floats")
        return wave.astype(np.float32) / 2.0 ** (8 * wave.itemsize - 1) - (wave.dtype.kind == "u")
    if not np.isfinite(wave).all():
        raise InputError("audio has non-finite samples (NaN or infinity)")
    return wave.astype(np.float32, copy=False)


def read(
    path: str | Path, rate: int | None = None, *, channels: bool = False, start_s: float = 0, end_s: float | None = None
) -> tuple[np.ndarray, int]:
    """Give (wave, rate). Channels are averaged unless `channels`; with no `rate` the file's own is kept."""
    with _open(Path(path)) as file:
        found = int(file.samplerate)
        wave = np.concatenate([block if channels else mono(block) for block in _decode(file, path, start_s, end_s)])
    return Resampler(found, rate or found).push(wave, last=True), rate or found


def write(path: str | Path, wave: np.ndarray, rate: int) -> None:
    """Write a WAV file: 16-bit, or float where 16 bits would clip."""
    if Path(path).suffix.lower() in ENDINGS - {".wav", ".wave"}:
        raise InputError(f"{path}: only WAV is written; end the name in .wav")
    data, wave = io.BytesIO(), as_wave(wave, rate)
    sf.write(data, wave, rate, "FLOAT" if np.abs(wave).max(initial=0) > 1 else "PCM_16", format="WAV")
    Path(path).write_bytes(data.getbuffer())


@contextlib.contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Give a hidden file to write. It takes the place of `path` if the block succeeds, and is deleted otherwise."""
    partial = path.with_name(f".partial-{uuid.uuid4().hex[:12]}")
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def output_format(path: str | Path, rate: int, channels: int = 1) -> tuple[str, str]:
    """soundfile's (format, subtype) for a name, such as ("FLAC", "PCM_16"). Raises InputError if there is none."""
    ending = Path(path).suffix[1:].upper()
    container = FORMAT_OF_ENDING.get(ending, ending)
    if container not in sf.available_formats() or container in ("RAW", "SD2"):  # no header; two files
        raise InputError(f"{path}: not a format that can be written; end the name in .wav, .flac, .ogg or .mp3")
    subtype = "OPUS" if ending == "OPUS" else sf.default_subtype(container)
    try:
        with sf.SoundFile(io.BytesIO(), "w", rate, channels, subtype, format=container) as trial:
            trial.write(np.zeros((1, channels)))
    except sf.LibsndfileError:
        raise InputError(f"{path}: {ending} cannot hold {channels} channels at {rate} Hz; use .wav") from None
    return container, subtype


@contextlib.contextmanager
def _writer(path: Path, rate: int, channels: int, subtype: str | None) -> Iterator[Callable[[np.ndarray], None]]:
    """Give a function that appends samples to a file, which appears only when it is whole."""
    container, usual_subtype = output_format(path, rate, channels)
    try:
        with (
            replacing(path) as partial,
            sf.SoundFile(_native(partial), "w", rate, channels, subtype or usual_subtype, format=container) as file,
        ):

            def append(wave: np.ndarray) -> None:
                if file.subtype != "FLOAT":
                    wave = wave.clip(-1, 1)
                for start in range(0, len(wave), WRITE_SAMPLES):
                    file.write(wave[start : start + WRITE_SAMPLES])
                if container in ("WAV", "AIFF") and partial.stat().st_size >= 2**32:
                    raise InputError(f"{path}: a {container} file holds 4 GB at most; use FLAC, or split the input")

            yield append
    except sf.LibsndfileError as error:
        raise OSError(f"{path}: cannot be written ({error.error_string}); check space and permissions") from None


def write_stream(path: str | Path, waves: Iterable[np.ndarray], rate: int, *, subtype: str | None = None) -> None:
    """Write blocks, (samples,) or (samples, channels), to one file. If the stream fails, no file changes.

    The name's ending chooses the format. WAV and FLAC are 16-bit, and clip at full scale, unless `subtype` is another
    of soundfile's, such as "FLOAT".
    """
    output_format(path, rate)  # refuse a bad name before any block is computed
    blocks = (as_wave(wave, rate) for wave in waves)
    first = next(blocks, np.zeros((0, 1), np.float32))
    with _writer(Path(path), rate, first.shape[1], subtype) as append:
        for block in itertools.chain([first], blocks):
            append(block)


def write_channels(paths: Sequence[Path], waves: Iterable[np.ndarray], rate: int) -> None:
    """Write each channel of a stream to a float WAV file of its own. If the stream fails, no file changes."""
    with contextlib.ExitStack() as stack:
        appenders = [stack.enter_context(_writer(path, rate, 1, "FLOAT")) for path in paths]
        for wave in waves:
            for append, channel in zip(appenders, wave.T, strict=True):
                append(channel)


@functools.lru_cache(maxsize=16)
def _polyphase(from_hz: int, to_hz: int) -> tuple[int, int, int, list[tuple[int, torch.Tensor]]]:
    """A Kaiser-windowed sinc as matrices: every `down` inputs give `up` outputs, 128 at most from each matrix."""
    common = math.gcd(from_hz, to_hz)
    repeat = math.ceil(64 / (to_hz // common))  # a matrix product needs some width to be quick
    up, down = to_hz // common * repeat, from_hz // common * repeat
    cutoff = 0.945 * min(1, to_hz / from_hz)  # of the input's Nyquist frequency; the stop band starts at the lower one
    reach = math.ceil(48 / cutoff)  # inputs on each side: 48 zero crossings
    groups = []
    for times in (torch.arange(up, dtype=torch.float64) * down / up).split(128):
        first = int(times[0])
        lag = torch.arange(first - reach, int(times[-1]) + reach + 1)[:, None] - times  # (inputs, outputs)
        window = torch.i0(8.6 * (1 - (lag / reach) ** 2).clamp(min=0).sqrt()) / float(np.i0(8.6)) * (lag.abs() <= reach)
        groups.append((first, (cutoff * torch.sinc(cutoff * lag) * window).float()))
    return up, down, reach, groups


class Resampler:
    """Band-limited resampling of a stream of float waves. How it is cut into chunks does not change the output."""

    def __init__(self, from_hz: int, to_hz: int) -> None:
        self.from_hz, self.to_hz = from_hz, to_hz
        self._held: np.ndarray | None = None
        self._taken = self._given = 0

    def push(self, wave: np.ndarray, last: bool = False) -> np.ndarray:
        """Give the samples that are now certain; with `last`, all the rest."""
        if self.from_hz == self.to_hz:
            return wave
        up, down, reach, groups = _polyphase(self.from_hz, self.to_hz)
        silence = np.zeros((reach + down, *wave.shape[1:]), np.float32)
        before = silence[:reach] if self._held is None else self._held
        held = np.concatenate([before, wave, silence[: len(silence) * last]], dtype=np.float32)
        count = max((len(held) - 2 * reach) // down, 0)
        self._held, self._taken = held[count * down :], self._taken + len(wave)
        if not count:
            return held[:0]
        spans = torch.from_numpy(held).movedim(0, -1).unfold(-1, down + 2 * reach, down)  # (..., count, inputs)
        parts = [spans[..., first : first + len(taps)].contiguous() @ taps for first, taps in groups]
        owed = -(-self._taken * self.to_hz // self.from_hz) - self._given
        out = torch.cat(parts, -1).flatten(-2).movedim(-1, 0).numpy()[:owed]
        self._given += len(out)
        return out


def resample(wave: np.ndarray, from_hz: int, to_hz: int) -> np.ndarray:
    """Give ceil(samples × to_hz / from_hz) samples, with no delay."""
    check_format(to_hz, 1, "the rate to resample to")
    result = Resampler(from_hz, to_hz).push(as_wave(wave, from_hz), last=True)
    return result[:, 0] if np.ndim(wave) == 1 else result


def resampled(waves: Iterable[np.ndarray], from_hz: int, to_hz: int) -> Iterator[np.ndarray]:
    resampler, wave = Resampler(from_hz, to_hz), None
    for wave in waves:
        yield resampler.push(wave)
    if wave is not None:
        yield resampler.push(wave[:0], last=True)


def windows(waves: Iterable[np.ndarray], size: int, hop: int) -> Iterator[tuple[np.ndarray, bool]]:
    """Recut a stream into (window, is it the last): `size` samples every `hop`. The last holds what is left."""
    held = np.zeros(0, np.float32)
    for wave in waves:
        held = np.concatenate([held, wave])
        while len(held) > size:
            yield held[:size], False
            held = held[hop:]
    yield held, True
