"""Decode a corpus once into a memory-mapped file, and name what is unusable."""

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from .. import audio
from ..checkpoint import lock
from ..errors import InputError, is_first_rank, say
from .clips import Clips, Place
from .corpus import Corpus, Utterance

VERSION = 4  # raise it when the same settings come to give other features
Compute = Callable[[Utterance], np.ndarray]


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MINISPEECH_CACHE") or home / "minispeech")


def read_sound(utterance: Utterance, rate: int, min_seconds: float = 0.1) -> np.ndarray:
    """An utterance's mono wave, or an InputError that says why it is no use for training."""
    wave = audio.read_span(utterance.path, rate, utterance.start_s, utterance.end_s)
    if not len(wave):
        raise InputError(f"{utterance.path}: empty")
    if len(wave) < min_seconds * rate:
        raise InputError(f"{utterance.path}: too short ({len(wave) / rate:.2f} s; {min_seconds:g} s is needed)")
    if np.ptp(wave) < 1e-4:  # three 16-bit steps, so that dither is silence too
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


def _computed(utterances: Sequence[Utterance], compute: Compute) -> Iterator[np.ndarray | str]:
    def attempt(utterance: Utterance) -> np.ndarray | str:
        try:
            array = torch.from_numpy(np.ascontiguousarray(compute(utterance))).half().numpy()
        except InputError as error:
            return str(error)
        return array.reshape(len(array), -1)

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # files in parallel instead: decoders and torch both release the GIL
    workers = min(os.cpu_count() or 1, 16)
    try:
        with ThreadPoolExecutor(workers) as pool:
            for start in range(0, len(utterances), 16 * workers):  # in rounds, so that results cannot pile up
                yield from pool.map(attempt, utterances[start : start + 16 * workers])
    finally:
        torch.set_num_threads(threads)


def _build(data: Path, utterances: Sequence[Utterance], compute: Compute) -> list[Any]:
    """For each utterance [rows, width, checksum], or why it failed. This index, written last, vouches for the data."""
    index, partial = data.with_suffix(".json"), data.with_suffix(".partial")
    with lock(data.with_suffix(".lock"), wait=True):  # of several ranks, one builds and the rest wait
        with contextlib.suppress(OSError, ValueError):
            entries = list(json.loads(index.read_text()))
            if data.stat().st_size == sum(2 * e[0] * e[1] for e in entries if isinstance(e, list)):
                return entries
        entries, checksum = [], functools.cache(_checksum)  # segments share their recording
        try:
            with partial.open("wb") as file:
                results = tqdm(_computed(utterances, compute), "features", len(utterances), leave=False, disable=None)
                for result, utterance in zip(results, utterances, strict=True):
                    if isinstance(result, str):
                        entries.append(result)
                        continue
                    entries.append([*result.shape, sum(map(checksum, (utterance.path, *utterance.sources)))])
                    file.write(result.data)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(data)
            index.write_text(json.dumps(entries))
        except OSError as error:
            raise InputError(
                f"{data.parent}: cannot write the cache ({error.strerror}); free space or use --cache"
            ) from None
        finally:
            partial.unlink(missing_ok=True)
        return entries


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
    folder.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256(json.dumps([VERSION, settings], sort_keys=True).encode())
    for u in corpus.utterances:
        digest.update(ascii(([_state(path) for path in (u.path, *u.sources)], u.start_s, u.end_s, u.text)).encode())
    data = folder / f"{digest.hexdigest()[:24]}.f16"
    usable = []
    places = []
    skipped = corpus.skipped + [f"{o}: a transcript without audio" for o in corpus.orphans]
    first = 0
    for utterance, entry in zip(corpus.utterances, _build(data, corpus.utterances, compute), strict=True):
        if isinstance(entry, str):
            skipped.append(entry)
        else:
            usable.append(utterance)
            places.append(Place(data, entry[1], first, entry[0], entry[2]))
            first += entry[0]
    if is_first_rank():
        speakers = len({u.speaker for u in usable} - {""}) or "no named"
        say(
            f"{corpus.title}: {corpus.layout}, {speakers} speakers, {len(usable)} files, "
            f"{first / rows_per_second / 3600:.2f} h, {len(skipped)} skipped"
        )
        for line in corpus.notes + [f"skipped {line}" for line in skipped[:20]]:
            say(f"  {line}")
        if len(skipped) > 20:
            data.with_suffix(".txt").write_text("\n".join(skipped) + "\n", "utf-8", "backslashreplace")
            say(f"  all {len(skipped)} are listed in {data.with_suffix('.txt')}")
    if len(skipped) > len(usable):
        raise InputError(
            f"{corpus.title}: only {len(usable)} of {len(usable) + len(skipped)} entries are usable; "
            "mend or remove those above"
        )
    return Clips(usable, places)
