"""Write audio files, whole or from a stream."""

import contextlib
import io
import itertools
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import soundfile as sf

from ..errors import InputError
from .reading import ENDINGS, native
from .waves import as_rate, as_wave

WRITE_SAMPLES = 2**15  # the Vorbis encoder overflows its stack when given much more at once
FORMAT_OF_ENDING = {"WAVE": "WAV", "AIF": "AIFF", "AIFC": "AIFF", "OGA": "OGG", "OPUS": "OGG", "SPH": "NIST"}


def write(path: str | Path, wave: np.ndarray, rate: int) -> None:
    """Write a WAV file: 16-bit, or float where 16 bits would clip."""
    if Path(path).suffix.lower() in ENDINGS - {".wav", ".wave"}:
        raise InputError(f"{path}: only WAV is written; end the name in .wav")
    wave = as_wave(wave, rate)
    subtype = "FLOAT" if np.abs(wave).max(initial=0) > 1 else "PCM_16"
    data = io.BytesIO()  # so that a full disk is an OSError that names the file
    sf.write(data, wave, as_rate(rate), subtype, format="WAV")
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
        with sf.SoundFile(io.BytesIO(), "w", as_rate(rate), channels, subtype, format=container) as trial:
            trial.write(np.zeros((1, channels)))
    except sf.LibsndfileError:
        raise InputError(f"{path}: {ending} cannot hold {channels} channels at {rate} Hz; use .wav") from None
    return container, subtype


@contextlib.contextmanager
def _writer(path: Path, rate: int, channels: int, subtype: str | None) -> Iterator[Callable[[np.ndarray], None]]:
    """Give a function that appends samples to a file, which appears only when it is whole."""
    container, usual_subtype = output_format(path, rate, channels)
    rate = as_rate(rate)
    subtype = subtype or usual_subtype
    try:
        with (
            replacing(path) as partial,
            sf.SoundFile(native(partial), "w", rate, channels, subtype, format=container) as file,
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
