"""Audio that arrives through a pipe: bare 16-bit samples, or a WAV stream."""

import io
import math
from collections.abc import Iterator

import numpy as np
import soundfile as sf

from ..errors import InputError
from . import headers
from .waves import check_format, check_samples

NAME = "standard input"
MAX_HEADER_BYTES = 2**20
SAMPLE_BYTES = {"PCM_U8": 1, "ULAW": 1, "ALAW": 1, "PCM_16": 2, "PCM_24": 3, "PCM_32": 4, "FLOAT": 4, "DOUBLE": 8}
OTHER_FORMATS = (b"fLaC", b"OggS", b"FORM", b"RF64", b"RIFX", b"caff", b".snd", b"NIST", b"ID3\x03", b"ID3\x04")


def read_pipe(pipe: io.BufferedIOBase, rate: int, channels: int) -> tuple[Iterator[np.ndarray], int]:
    """Give (blocks, rate). Blocks are float32 (samples, channels), and are yielded as soon as their bytes come.

    A WAV stream's header says what it holds. Anything else is signed 16-bit little-endian at `rate` and `channels`.
    """
    head = pipe.read(4)
    if head in OTHER_FORMATS:
        raise InputError(f"{NAME}: an audio file that is not plain WAV; give its path, or pipe WAV or 16-bit samples")
    if head != b"RIFF":
        check_format(rate, channels, NAME)
        return _blocks(pipe, head, math.inf, rate, channels, "PCM_16"), rate

    while not (chunk := headers.samples_chunk(head)):
        more = pipe.read1(2**16)
        if not more or len(head) > MAX_HEADER_BYTES:
            raise InputError(f"{NAME}: a WAV header with no samples after it; give the whole file")
        head += more
    start, size = chunk
    try:
        info = sf.info(io.BytesIO(head))
    except sf.LibsndfileError as error:
        raise InputError(f"{NAME}: a WAV header that cannot be read ({error.error_string}); convert it") from None
    if info.subtype not in SAMPLE_BYTES:
        raise InputError(f"{NAME}: a WAV file compressed as {info.subtype}; give its path, or convert it to PCM")
    check_format(info.samplerate, info.channels, NAME)
    n_bytes = size if 0 < size < headers.UNKNOWN_SIZE else math.inf  # a live recorder cannot know the size
    return _blocks(pipe, head[start:], n_bytes, info.samplerate, info.channels, info.subtype), info.samplerate


def _blocks(
    pipe: io.BufferedIOBase, held: bytes, n_bytes: float, rate: int, channels: int, subtype: str
) -> Iterator[np.ndarray]:
    frame_bytes = channels * SAMPLE_BYTES[subtype]
    raw = dict(format="RAW", endian="LITTLE", samplerate=rate, channels=channels, subtype=subtype)
    while True:
        usable = int(min(len(held), n_bytes)) // frame_bytes * frame_bytes
        if usable:
            block, _ = sf.read(io.BytesIO(held[:usable]), dtype="float32", always_2d=True, **raw)
            check_samples(block, NAME)
            yield block
            held = held[usable:]
            n_bytes -= usable
        if n_bytes < frame_bytes:
            break
        more = pipe.read1(2**16)
        if not more:
            return
        held += more

    # Tags may follow the samples. Much more than that is audio, which must not be dropped in silence.
    rest = held + pipe.read(MAX_HEADER_BYTES)
    if len(rest) > headers.SLACK_BYTES and not rest.lstrip(b"\0").upper().startswith(headers.TAGS):
        raise InputError(f"{NAME}: more follows the end that its WAV header gives; give the file's path instead")
