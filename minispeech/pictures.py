"""Heat maps as PNG files, with no plotting library, so that every run can leave something to look at."""

import struct
import zlib
from pathlib import Path

import numpy as np
from torch import Tensor

__all__ = ["save_picture"]

WIDTH, HEIGHT = 900, 160  # of a panel, in pixels
RAMP = np.array([(8, 6, 40), (85, 30, 125), (200, 65, 95), (250, 150, 55), (252, 250, 195)])  # dark to bright


def save_picture(path: Path, *panels: Tensor) -> None:
    """Stack panels, time across and rows upwards. Each is (time, rows), or (time, rows, 3) for colour."""
    strips = []
    for panel in panels:
        values = panel.detach().float().cpu().nan_to_num().numpy()
        values = values[np.arange(WIDTH) * len(values) // WIDTH][:, np.arange(HEIGHT) * values.shape[1] // HEIGHT]
        shade = (values - values.min()) / max(np.ptp(values), 1e-9)
        if shade.ndim == 2:
            shade = np.stack([np.interp(shade, np.linspace(0, 1, len(RAMP)), colour / 255) for colour in RAMP.T], 2)
        strips += [255 * shade.swapaxes(0, 1)[::-1], np.full((4, WIDTH, 3), 255)]
    rows = np.concatenate(strips[:-1]).astype(np.uint8).reshape(-1, 3 * WIDTH)
    header = struct.pack(">IIBBBBB", WIDTH, len(rows), 8, 2, 0, 0, 0)  # 8-bit RGB
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(np.pad(rows, ((0, 0), (1, 0))).tobytes()), b"IEND"]
    framed = (struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
    path.write_bytes(b"\x89PNG\r\n\x1a\n" + b"".join(framed))
