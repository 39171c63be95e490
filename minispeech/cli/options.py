"""The arguments that several commands share, as keywords for `add_argument`."""

from pathlib import Path
from typing import Any

from .. import flags
from ..trainer import pick_device

Option = dict[str, Any]


def _device(name: str) -> str:
    return str(pick_device(flags.device(name)))


CHECKPOINT: Option = dict(type=Path, metavar="CHECKPOINT", help="such as RUN/best.pt")
INPUTS: Option = dict(type=Path, nargs="+", metavar="INPUT", help="an audio file, a folder or a list")
OUT: Option = dict(type=Path, required=True, metavar="DIR", help="the folder for the results")
DEVICE: Option = dict(type=_device, default="cpu", help="cpu, cuda, cuda:N, mps or auto (default: cpu)")
SEED: Option = dict(type=flags.number(int, 0, 2**32), default=0, help="for all that is random (default: 0)")
OVERWRITE: Option = dict(action="store_true", help="also replace files that minispeech did not write (default: off)")
VOCODER: Option = dict(
    metavar="CHECKPOINT", help="of train_vocoder.py, or griffin-lim (default: the shipped one where it fits the mels)"
)
