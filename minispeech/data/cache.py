"""Decode a corpus once into a memory-mapped file, and name what is unusable."""

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from .. import audio
from ..errors import InputError, is_first_rank, say
from .clips import Clips, Place, forget_mapped_files
from .corpus import Corpus, Utterance
from .store import Result, load_or_build

VERSION = 5  # raise it when the same settings come to give other features
SILENT_RANGE = 1e-4  # three 16-bit steps, so that dither is silence too
MAX_WORKERS = 16
FILES_PER_WORKER = 16  # in one round
MOST_PRINTED = 20  # of the notes, and of the skipped files

Compute = Callable[[Utterance], np.ndarray]


def default_folder() -> Path:
    """Where the cache is when --cache does not say."""
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MINISPEECH_CACHE") or home / "minispeech")


def read_sound(utterance: Utterance, rate: int, min_seconds: float = 0.1) -> np.ndarray:
    """An utterance's mono wave, or an InputError that says why it is no use for training."""
    wave = audio.read_span(utterance.path, rate, utterance.start_s, utterance.end_s)
    if not len(wave):
        raise InputError(f"{utterance.path}: empty")
    if len(wave) < min_seconds * rate:
        raise InputError(f"{utterance.path}: too short ({len(wave) / rate:.2f} s; {min_seconds:g} s is needed)")
    if np.ptp(wave) < SILENT_RANGE:
        raise InputError(f"{utterance.path}: silent")
    return wave


def read_dump(path: Path, n_mels: int, mel_axis: int) -> np.ndarray:
    """(frames, mels) from an upstream project's .npy file."""
    try:
        mel = np.load(path).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable array ({error})") from None
    if mel.ndim != 2 or mel.shape[mel_axis] != n_mels or not np.isfinite(mel).all():
        raise InputError(f"{path}: expected finite values with {n_mels} mels on axis {mel_axis}; shape is {mel.shape}")
    return np.moveaxis(mel, mel_axis, 1)


def _state(path: Path) -> tuple[str, int, int, int] | None:
    with contextlib.suppress(OSError):
        status = os.stat(path)
        return os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_mode
    return None


def _checksum(path: Path) -> int:
    """Of the size and the middle of a file. Features would not do: their rounding differs between machines."""
    size = path.stat().st_size
    with path.open("rb") as file:
        file.seek(max(size // 2 - 2**15, 0))
        return zlib.crc32(file.read(2**16), size % 2**32)


def _results(utterances: Sequence[Utterance], compute: Compute) -> Iterator[Result]:
    """`compute` of each utterance, in order, or the reason that it failed."""
    checksum = functools.cache(_checksum)  # segments share their recording

    def attempt(utterance: Utterance) -> Result:
        try:
            array = torch.from_numpy(np.ascontiguousarray(compute(utterance))).half().numpy()
            total = sum(checksum(path) for path in (utterance.path, *utterance.sources))
        except InputError as error:
            return str(error)
        except OSError as error:
            return f"{error.filename or utterance.path}: cannot be read ({error.strerror})"
        return array.reshape(len(array), -1), total

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # files in parallel instead: decoders and torch both release the GIL
    workers = min(os.cpu_count() or 1, MAX_WORKERS)
    round_size = FILES_PER_WORKER * workers  # in rounds, so that results cannot pile up
    try:
        with ThreadPoolExecutor(workers) as pool:
            for start in range(0, len(utterances), round_size):
                yield from pool.map(attempt, utterances[start : start + round_size])
    finally:
        torch.set_num_threads(threads)


def _key(corpus: Corpus, settings: Mapping[str, Any]) -> str:
    digest = hashlib.sha256(json.dumps([VERSION, settings], sort_keys=True).encode())
    for u in corpus.utterances:
        states = [_state(path) for path in (u.path, *u.sources)]
        digest.update(ascii((states, u.start_s, u.end_s, u.text)).encode())
    return digest.hexdigest()[:24]


def _report(corpus: Corpus, usable: Sequence[Utterance], hours: float, skipped: list[str], listing: Path) -> None:
    """Print what was found. If too much was skipped to print, it is all written to `listing`."""
    speakers = len({u.speaker for u in usable} - {""}) or "no named"
    counts = f"{speakers} speakers, {len(usable)} files, {hours:.2f} h, {len(skipped)} skipped"
    say(f"{corpus.title}: {corpus.layout}, {counts}")
    splits = Counter(u.split or "in no split" for u in usable)
    if any(u.split for u in usable):
        say("  splits: " + ", ".join(f"{count} {split}" for split, count in sorted(splits.items())))

    for lines in (corpus.notes, [f"skipped {line}" for line in skipped]):
        for line in lines[:MOST_PRINTED]:
            say(f"  {line}")
    if max(len(corpus.notes), len(skipped)) > MOST_PRINTED:
        try:
            listing.write_text("\n".join(corpus.notes + skipped) + "\n", "utf-8", "backslashreplace")
            say(f"  all {len(corpus.notes) + len(skipped)} are listed in {listing}")
        except OSError as error:
            say(f"  the rest cannot be listed in {listing} ({error.strerror})")


def cached(
    corpus: Corpus,
    compute: Compute,
    settings: Mapping[str, Any],
    rows_per_second: float,
    folder: str | Path | None = None,
) -> Clips:
    """`compute` of each usable utterance. `settings` must say all that its result depends on. Prints what was found."""
    folder = Path(folder or default_folder())
    for part in corpus.parts or [corpus]:
        if folder.resolve().is_relative_to(part.root.resolve()) and not part.layouts <= {"list", "one file"}:
            raise InputError(f"{folder}: the cache would lie inside the corpus {part.root}; give another --cache")
    data = folder / f"{_key(corpus, settings)}.f16"

    def results() -> Iterable[Result]:
        forget_mapped_files()  # an earlier, damaged file of this name may be among them
        computed = _results(corpus.utterances, compute)
        return tqdm(computed, "features", total=len(corpus.utterances), leave=False, disable=None)

    usable = []
    places = []
    skipped = corpus.skipped + [f"{where}: a transcript without audio" for where in corpus.orphans]
    n_rows = 0
    for utterance, entry in zip(corpus.utterances, load_or_build(data, results), strict=True):
        if isinstance(entry, str):
            skipped.append(entry)
            continue
        usable.append(utterance)
        places.append(Place(data, entry.width, first=n_rows, rows=entry.rows, checksum=entry.checksum))
        n_rows += entry.rows

    if is_first_rank():
        _report(corpus, usable, n_rows / rows_per_second / 3600, skipped, listing=data.with_suffix(".txt"))
    if len(skipped) > len(usable):
        raise InputError(
            f"{corpus.title}: only {len(usable)} of {len(usable) + len(skipped)} entries are usable; "
            "mend or remove those above"
        )
    return Clips(usable, places)
