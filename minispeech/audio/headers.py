"""Does a file's header agree with the file? libsndfile opens most that do not, and reads a part without complaint."""

import mmap
import re
import struct

import soundfile as sf

Bytes = bytes | mmap.mmap

TRUNCATED = "truncated (shorter than its header says); copy or export it again"
JOINED = "several recordings joined end to end, of which only the first can be read; convert it with ffmpeg"
UNFINISHED = "holds more audio than its header says; mend it: ffmpeg -ignore_length 1 -i FILE out.wav"
UNKNOWN_SIZE = 0x7F000000  # a recorder that writes to a pipe leaves at least this as the size
SLACK_BYTES = 1024  # so little after the audio is padding or a tag
TAGS = (b"ID3", b"TAG", b"APETAGEX", b"LIST")
MP3_SYNC = re.compile(rb"\xff[\xe2\xe3\xf2\xf3\xfa\xfb]")  # how a Layer III frame starts
MPEG_1 = 3
MPEG_RATES = {MPEG_1: (44100, 48000, 32000), 2: (22050, 24000, 16000), 0: (11025, 12000, 8000)}  # by version bits


def disagreement(file: sf.SoundFile, data: Bytes) -> str | None:
    """The cause and remedy if reading `file`, whose bytes are `data`, would not give all of the recording."""
    if _is_truncated(file, data):
        return TRUNCATED
    if data[:4] in (b"RIFF", b"FORM") and _has_uncounted_samples(file, data):
        return UNFINISHED
    if file.format == "OGG" and _is_chained_ogg(data):
        return JOINED
    if file.format == "MP3" and _is_joined_mp3(data):
        return JOINED
    return None


def _is_truncated(file: sf.SoundFile, data: Bytes) -> bool:
    if file.format == "NIST":
        count = re.search(rb"sample_count -i (\d+)", data[:1024])
        return count is not None and int(count[1]) > file.frames
    log = file.extra_info
    sizes = re.search(r"(?:data|SSND|riff|Riff size|Data Size) +: (\d+) \(should be (\d+)\)", log)
    if sizes:
        promised, present = int(sizes[1]), int(sizes[2])
        return present + 64 < promised < UNKNOWN_SIZE
    return "Junk after the last page" in log and "lacks an end-of-stream" in log


def samples_chunk(data: Bytes) -> tuple[int, int] | None:
    """Where the samples of a WAV or AIFF file start, and how many bytes its header gives them."""
    layout = "<4sI" if data[:4] == b"RIFF" else ">4sI"
    position = 12
    while position + 8 <= len(data):
        name, size = struct.unpack_from(layout, data, position)
        if name in (b"data", b"SSND"):
            return position + 8, size
        position += 8 + size + size % 2
    return None


def _has_uncounted_samples(file: sf.SoundFile, data: Bytes) -> bool:
    """A recorder that is stopped abruptly leaves a size of 0, or an old one. Only chunks and tags may follow it."""
    start, size = samples_chunk(data) or (len(data), 0)
    end = start + size
    if not size and file.frames:  # libsndfile has noticed, and reads to the end
        return False
    if len(data) - end <= (SLACK_BYTES if size else 8):
        return False
    for position in (end, end + size % 2):  # not every writer pads an odd size
        head = data[position : position + 8]
        chunk_size = int.from_bytes(head[4:], "little" if data[:4] == b"RIFF" else "big")
        is_chunk = re.fullmatch(rb"[ -~]{4}", head[:4]) and position + chunk_size <= len(data)
        if head.startswith(TAGS) or (is_chunk and head[:4] != data[:4]):
            return False
    return re.compile(rb"[^\0]").search(data, end) is not None


def _is_chained_ogg(data: Bytes) -> bool:
    """The last page belongs to a stream that did not begin at the top of the file."""
    last_page = data.rfind(b"OggS\0")
    serial = data[last_page + 14 : last_page + 18]
    return serial not in data[:SLACK_BYTES]


def mp3_start(data: Bytes, position: int = 0) -> int:
    """Where the frames start, after any ID3v2 tags."""
    while data[position : position + 3] == b"ID3":
        size = 0
        for byte in data[position + 6 : position + 10]:
            size = size << 7 | byte
        position += 10 + size
    return position


def mp3_length_frame(data: Bytes) -> int | None:
    """Where the Xing or Info record in the first frame starts. Without one, the decoder guesses the length."""
    start = mp3_start(data)
    found = re.search(rb"(Xing|Info)\0\0\0", data[start : start + SLACK_BYTES])
    return start + found.start() if found else None


def mp3_with_small_first_frames(data: Bytes, rate: int, channels: int) -> tuple[bytes, int]:
    """An MP3 with two frames of silence in front, and how many samples they add.

    libsndfile stops at the decoder's guess of the length, which is the file's size over the first frame's. When that
    frame is as small as a frame can be, the guess is never too short.
    """
    version, rates = next(item for item in MPEG_RATES.items() if rate in item[1])
    samples, lowest_bitrate = (1152, 32_000) if version == MPEG_1 else (576, 8000)
    sync_and_layer = 0xFFE3 | version << 3  # Layer III, with no checksum
    bitrate_and_rate = 1 << 4 | rates.index(rate) << 2
    mode = 0xC0 if channels == 1 else 0
    frame = struct.pack(">HBB", sync_and_layer, bitrate_and_rate, mode)
    frame = frame.ljust(samples // 8 * lowest_bitrate // rate, b"\0")
    first_frame = MP3_SYNC.search(data, mp3_start(data))
    return 2 * frame + data[first_frame.start() if first_frame else 0 :], 2 * samples


def _is_joined_mp3(data: Bytes) -> bool:
    """More frames follow the bytes that the length frame counts."""
    record = mp3_length_frame(data)
    if record is None or record + 16 > len(data):
        return False
    flags, _, size = struct.unpack_from(">III", data, record + 4)
    has_frames_and_size = flags & 3 == 3
    end = mp3_start(data) + size
    if data[end : end + 3] == b"TAG":  # ID3v1
        end += 128
    end = mp3_start(data, end)
    starts_a_frame = MP3_SYNC.match(data, end) is not None
    return has_frames_and_size and starts_a_frame and len(data) - end > 2 * SLACK_BYTES
