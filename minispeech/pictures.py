"""Heat maps as PNG files, with no plotting library, so that every run can leave something to look at."""

import struct
import zlib
from pathlib import Path

import numpy as np
from torch import Tensor

from .checkpoint import replacing

WIDTH = 900  # of a panel, in pixels
HEIGHT = 160
GAP = 4
RAMP = np.array([(8, 6, 40), (85, 30, 125), (200, 65, 95), (250, 150, 55), (252, 250, 195)])  # dark to bright


def _pixels(panel: Tensor) -> np.ndarray:
    """(time, rows) or (time, rows, 3) -> (HEIGHT, WIDTH, 3) from 0 to 255, with the first row at the bottom."""
    values = panel.detach().float().cpu().nan_to_num().numpy()
    times = np.arange(WIDTH) * len(values) // WIDTH
    rows = np.arange(HEIGHT) * values.shape[1] // HEIGHT
    values = values[times][:, rows]
    shade = (values - values.min()) / max(np.ptp(values), 1e-9)
    if shade.ndim == 2:
        stops = np.linspace(0, 1, len(RAMP))
        shade = np.stack([np.interp(shade, stops, channel / 255) for channel in RAMP.T], 2)
    return 255 * shade.swapaxes(0, 1)[::-1]


def _chunk(kind: bytes, data: bytes) -> bytes:
    return struct.pack(">I", len(data)) + kind + data + struct.pack(">I", zlib.crc32(kind + data))


def save_picture(path: Path, *panels: Tensor) -> None:
    """Stack panels, time across and rows upwards. Each is (time, rows), or (time, rows, 3) for colour."""
    gap = np.full((GAP, WIDTH, 3), 255)
    strips = [strip for panel in panels for strip in (_pixels(panel), gap)][:-1]
    lines = np.concatenate(strips).astype(np.uint8).reshape(-1, 3 * WIDTH)
    header = struct.pack(">IIBBBBB", WIDTH, len(lines), 8, 2, 0, 0, 0)  # 8-bit RGB
    data = zlib.compress(np.pad(lines, ((0, 0), (1, 0))).tobytes())  # each line starts with its filter, which is none
    chunks = _chunk(b"IHDR", header) + _chunk(b"IDAT", data) + _chunk(b"IEND", b"")
    with replacing(path) as temporary:
        temporary.write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
