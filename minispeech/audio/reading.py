"""Decode audio files. A file is read whole, or refused with the cause."""

import contextlib
import io
import math
import mmap
import os
import stat
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import soundfile as sf

from ..errors import InputError, warn
from . import headers
from .resampling import Resampler
from .waves import as_rate, check_format, check_samples, mono_stream

BLOCK_SAMPLES = 2**19
NEEDS_CONVERSION = {".m4a", ".aac", ".mp4", ".wma", ".webm", ".amr"}
ENDINGS = NEEDS_CONVERSION | {
    *(".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aiff", ".aif", ".aifc"),
    *(".sph", ".nist", ".wv1", ".au", ".caf", ".w64", ".rf64"),
}
UNKNOWN_LENGTH = 2**60  # libsndfile reports more samples than this where a header gives no length
END_SLACK_SAMPLES = 2304  # two MP3 frames, by which encoders miscount
MP3_RUN_UP = 16 * 1152  # samples; a frame borrows bits from those before it, so decoding must start earlier
TRUNCATED_SHARE = 0.05  # a compressed file that lacks less of its end is read, with a warning
SPAN_SLACK_S = 0.5  # how far rounding may put the end of a span past the end of its recording


class _Decoder(sf.SoundFile):
    """A SoundFile that only reads on. Otherwise it seeks after each read, which corrupts the next MP3 frame."""

    def seekable(self) -> bool:
        return False


def is_audio(path: Path) -> bool:
    """Whether a file has the name of a recording."""
    return path.suffix.lower() in ENDINGS


def native(path: Path) -> str | bytes:
    """The form of a path in which libsndfile opens a name in any encoding."""
    return str(path) if os.name == "nt" else os.fsencode(path)


def _map(path: Path) -> mmap.mmap:
    """The file's bytes, read only where they are looked at."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):
            raise InputError(f"{path}: not an ordinary file; save the audio in one")
        if not status.st_size:
            raise InputError(f"{path}: cannot be decoded (the file is empty); copy or export it again")
        with path.open("rb") as file:
            return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    except FileNotFoundError:
        raise InputError(f"{path}: no such file; check the path") from None
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({error.strerror}); check the path and its permissions") from None


@contextlib.contextmanager
def _open(path: Path) -> Iterator[tuple[_Decoder, mmap.mmap]]:
    with _map(path) as data:
        try:
            file = _Decoder(native(path))
        except (sf.LibsndfileError, TypeError) as error:  # TypeError: a .raw name, for which soundfile wants a rate
            cause = getattr(error, "error_string", "it has no header").rstrip(".")
            if path.suffix.lower() in NEEDS_CONVERSION:
                cause = f"{path.suffix[1:].upper()} is not supported"
            remedy = f'convert it: ffmpeg -i "{path.name}" out.wav'
            raise InputError(f"{path}: cannot be decoded ({cause}); {remedy}") from None
        with file:
            check_format(file.samplerate, file.channels, path)
            problem = headers.disagreement(file, data)
            if problem:
                raise InputError(f"{path}: {problem}")
            try:
                yield file, data
            except sf.LibsndfileError as error:
                cause = error.error_string.rstrip(".")
                raise InputError(f"{path}: damaged ({cause}); copy or export it again") from None


def _samples(file: _Decoder, count: int) -> Iterator[np.ndarray]:
    """The next `count` samples, or as many as there are, in at least one block."""
    while True:
        wanted = min(count, BLOCK_SAMPLES)
        if file.subtype == "PCM_16":  # numpy converts several times faster than libsndfile
            block = file.read(wanted, "int16", always_2d=True) * np.float32(2**-15)
        else:
            block = file.read(wanted, "float32", always_2d=True)
        yield block
        count -= len(block)
        if not count or len(block) < wanted:
            return


def _go_to(file: _Decoder, sample: int) -> int:
    """Move to `sample`, or to the end if that comes first. Gives the position reached."""
    if sample >= file.frames:
        return int(file.frames)
    position = max(sample - MP3_RUN_UP, 0) if file.format == "MP3" else sample
    if position:
        position = file.seek(position)
    return position + sum(len(block) for block in _samples(file, sample - position))


def _decode(
    path: Path, file: _Decoder, data: mmap.mmap, start_s: float, end_s: float | None, *, must_fit: bool
) -> Iterator[np.ndarray]:
    if not start_s >= 0 or (end_s is not None and math.isnan(end_s)):
        raise InputError(f"{path}: {start_s} to {end_s} is not a span; give seconds from the start")
    rate = file.samplerate
    first = round(min(start_s * rate, UNKNOWN_LENGTH))
    last = UNKNOWN_LENGTH if end_s is None else round(min(max(end_s * rate, first), UNKNOWN_LENGTH))

    is_guessed = file.format == "MP3" and headers.mp3_length_frame(data) is None
    lead = 0  # samples that the decoder gives before the recording starts
    if is_guessed and last > file.frames and file.subtype == "MPEG_LAYER_III":
        padded, lead = headers.mp3_with_small_first_frames(data, rate, file.channels)
        file = _Decoder(io.BytesIO(padded))

    with file:
        position = _go_to(file, first + lead) - lead
        last = min(last, file.frames - lead)
        for block in _samples(file, last - position):
            if file.subtype != "PCM_16":
                check_samples(block, path)
            position += len(block)
            yield block

    missing = last - position
    if missing > END_SLACK_SAMPLES and file.frames < UNKNOWN_LENGTH and not is_guessed:
        if missing > TRUNCATED_SHARE * file.frames + END_SLACK_SAMPLES:
            raise InputError(f"{path}: {headers.TRUNCATED}")
        warn(f"{path}: {missing / rate:.2f} s shorter than its header says")
    if must_fit:
        _check_span(path, start_s, end_s, reached_s=position / rate, is_empty=position <= first)


def _check_span(path: Path, start_s: float, end_s: float | None, reached_s: float, is_empty: bool) -> None:
    """Times in milliseconds or samples show themselves by lying far past the end."""
    latest_s = start_s if end_s is None else end_s
    if latest_s <= reached_s + SPAN_SLACK_S:
        return
    problem = f"{path}: lasts {reached_s:.2f} s, but its span reaches {latest_s:g}"
    if is_empty or latest_s > 2 * (reached_s + SPAN_SLACK_S):
        raise InputError(f"{problem}; give times in seconds, within the recording")
    warn(f"{problem} s, and is cut short")


def sample_rate(path: str | Path) -> int:
    with _open(Path(path)) as (file, _):
        return int(file.samplerate)


def blocks(path: str | Path, start_s: float = 0, end_s: float | None = None) -> Iterator[np.ndarray]:
    """Yield a file as (samples, channels) blocks, so that its length costs no memory. There is always one.

    A span must lie within the recording.
    """
    with _open(Path(path)) as (file, data):
        yield from _decode(Path(path), file, data, start_s, end_s, must_fit=True)


def _joined(waves: Iterator[np.ndarray], from_hz: int, to_hz: int | None) -> tuple[np.ndarray, int]:
    to_hz = as_rate(to_hz or from_hz, "the resampled audio")
    return Resampler(from_hz, to_hz).push(np.concatenate(list(waves)), last=True), to_hz


def read(
    path: str | Path, rate: int | None = None, *, channels: bool = False, start_s: float = 0, end_s: float | None = None
) -> tuple[np.ndarray, int]:
    """Give (wave, rate): (samples,) or, with `channels`, (samples, channels). With no `rate` the file's own is kept.

    Channels are averaged, after inverting any that is in opposite phase. A span stops at the end of the file.
    """
    with _open(Path(path)) as (file, data):
        waves = _decode(Path(path), file, data, start_s, end_s, must_fit=False)
        return _joined(waves if channels else mono_stream(waves), file.samplerate, rate)


def read_span(path: str | Path, rate: int, start_s: float, end_s: float | None) -> np.ndarray:
    """The mono wave of a span that a list gives, which must lie within the recording."""
    with _open(Path(path)) as (file, data):
        waves = _decode(Path(path), file, data, start_s, end_s, must_fit=True)
        return _joined(mono_stream(waves), file.samplerate, rate)[0]
