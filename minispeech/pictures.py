"""Heat maps as PNG files, with no plotting library, so that every run can leave something to look at."""

import itertools
import struct
import zlib
from pathlib import Path

import numpy as np
from torch import Tensor

from .checkpoint import replacing

WIDTH = 900  # of a panel, in pixels
HEIGHT = 160
GAP = 4
RAMP = [(8, 6, 40), (85, 30, 125), (200, 65, 95), (250, 150, 55), (252, 250, 195)]  # dark to bright
PALETTE = np.concatenate([np.linspace(dark, bright, 64) for dark, bright in itertools.pairwise(RAMP)])  # (256, RGB)


def _pixels(panel: Tensor) -> np.ndarray:
    """(time, rows) or (time, rows, 3) -> (HEIGHT + GAP, WIDTH, 3) from 0 to 255, with the first row at the bottom."""
    values = panel.float().nan_to_num().numpy(force=True)
    n_times, n_rows, *is_colour = values.shape
    times = np.linspace(0, n_times, WIDTH, endpoint=False, dtype=int)
    rows = np.linspace(0, n_rows, HEIGHT, endpoint=False, dtype=int)
    values = values[times, rows[::-1, None]]  # (HEIGHT, WIDTH) or (HEIGHT, WIDTH, 3)
    shade = np.interp(values - values.min(), (0, np.ptp(values) or 1), (0, 255)).astype(int)
    return np.pad(shade if is_colour else PALETTE[shade], ((0, GAP), (0, 0), (0, 0)), constant_values=255)


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(f">I4s{len(data)}sI", len(data), kind, data, zlib.crc32(kind + data))


def save_picture(path: Path, *panels: Tensor) -> None:
    """Stack panels, time across and rows upwards. Each is (time, rows), or (time, rows, 3) for colour."""
    image = np.concatenate([_pixels(panel) for panel in panels])[:-GAP].astype(np.uint8)
    header = struct.pack(">IIBBBBB", WIDTH, len(image), 8, 2, 0, 0, 0)  # 8-bit RGB
    data = zlib.compress(b"".join(b"\0" + line.tobytes() for line in image))  # the zero says that it has no filter
    parts = [b"\x89PNG\r\n\x1a\n", _chunk(b"IHDR", header), _chunk(b"IDAT", data), _chunk(b"IEND", b"")]
    with replacing(path) as temporary:
        temporary.write_bytes(b"".join(parts))
