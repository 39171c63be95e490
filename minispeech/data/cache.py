"""Decode a corpus once into a memory-mapped file, and name what is unusable.

The file holds each utterance's float16 array, and then a last line of JSON that says where they lie.
"""

import contextlib
import json
import mmap
import os
import re
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import trange

from .. import audio
from ..checkpoint import lock, replacing
from ..errors import InputError, is_first_rank, omissions, say
from .clips import Clips, Place, digest
from .corpus import Corpus, Utterance

VERSION = 6  # raise it when the same settings come to give other features
SILENT_RANGE = 1e-4  # three 16-bit steps, so that dither is silence too
MAX_WORKERS = 16
ROUND = 64  # files are decoded in rounds, so that results cannot pile up
OUR_NAMES = r"features-[0-9a-f]{24}|[0-9a-f]{24}\.(f16|json|lock|txt|\w+\.partial)"
OWNER_ONLY = 0o700

Compute = Callable[[Utterance], np.ndarray]
Entry = tuple[int, ...] | str  # the first byte, rows and width of an utterance's array, or why it has none


def default_folder() -> Path:
    """Where the cache is when --cache does not say."""
    home = os.getenv("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.getenv("MINISPEECH_CACHE") or f"{home}/minispeech").expanduser()


def read_sound(utterance: Utterance, rate: int, min_seconds: float = 0.1) -> np.ndarray:
    """An utterance's mono wave, or an InputError that says why it is no use for training."""
    wave, _ = audio.read(utterance.path, rate, start_s=utterance.start_s, end_s=utterance.end_s, must_fit=True)
    seconds = len(wave) / rate
    if seconds < min_seconds:
        raise InputError(f"{utterance.path}: too short ({seconds:.2f} s; {min_seconds:g} s is needed)")
    if np.ptp(wave) < SILENT_RANGE:
        raise InputError(f"{utterance.path}: silent")
    return wave


def read_dump(path: Path, n_mels: int, mel_axis: int) -> np.ndarray:
    """(frames, mels) from an upstream project's .npy file."""
    with contextlib.suppress(ValueError, EOFError):
        mel = np.moveaxis(np.load(path), mel_axis, 1).astype(np.float32)
        if mel.shape[1:] == (n_mels,) and np.isfinite(mel).all():
            return mel
    raise InputError(f"{path}: not an array of finite values with {n_mels} mels on axis {mel_axis}; dump it again")


def _key(corpus: Corpus, settings: Mapping[str, Any]) -> str:
    state: list[object] = [VERSION, json.dumps(settings, sort_keys=True)]
    for u in corpus.utterances:
        state += u.start_s, u.end_s, u.text
        for path in (u.path, *u.sources):
            with contextlib.suppress(OSError):
                status = os.stat(path)
                state += os.path.abspath(path), status.st_size, status.st_mtime_ns, status.st_mode
    return digest(state)


def _load(path: Path) -> list[Entry]:
    """The entries of a whole file. One that is missing or cut short has none."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
            return json.loads(data[data.rfind(b"\n[") :])
    except (OSError, ValueError):
        return []


def _build(path: Path, utterances: Sequence[Utterance], compute: Compute) -> list[Entry]:
    def attempt(utterance: Utterance) -> torch.Tensor | str:
        try:
            array = np.ascontiguousarray(compute(utterance))
        except (InputError, OSError) as error:
            return str(error)
        return torch.from_numpy(array).half().reshape(len(array), -1)  # torch converts faster than numpy

    for partial in path.parent.glob(".partial-*"):  # of a build that was killed
        partial.unlink()
    entries: list[Entry] = []
    threads = torch.get_num_threads()
    # Files go in parallel, on one thread each: decoders and torch both release the GIL.
    pool = ThreadPoolExecutor(min(os.cpu_count() or 1, MAX_WORKERS))
    with contextlib.ExitStack() as on_exit, pool, replacing(path) as temporary, temporary.open("wb") as file:
        on_exit.callback(torch.set_num_threads, threads)
        torch.set_num_threads(1)
        for start in trange(0, len(utterances), ROUND, desc="features", unit_scale=ROUND, leave=False, disable=None):
            for result in pool.map(attempt, utterances[start : start + ROUND]):
                if isinstance(result, str):
                    entries.append(result)
                else:
                    entries.append((file.tell(), *result.shape))
                    file.write(result.numpy().data)
        file.write(f"\n{json.dumps(entries)}".encode())
    return entries


def _make_private(cache: Path) -> None:
    """The cache holds the user's speech. Its folder is closed too, unless it also holds things that are not ours."""
    ours = [path for path in cache.iterdir() if re.fullmatch(OUR_NAMES, path.name)]
    if {*cache.iterdir()} <= {*ours, cache / "demo", cache / "outputs"}:
        ours.append(cache)
    for path in (*ours, *cache.glob("features-*/rows.*")):
        with contextlib.suppress(OSError):  # read-only, or someone else's
            path.chmod(path.stat().st_mode & OWNER_ONLY)


def cached(
    corpus: Corpus,
    compute: Compute,
    settings: Mapping[str, Any],
    rows_per_second: float,
    folder: str | Path | None = None,
) -> Clips:
    """`compute` of each usable utterance. `settings` must say all that its result depends on. Prints what was found."""
    cache = Path(folder or default_folder())
    path = cache / f"features-{_key(corpus, settings)}/rows.f16"
    entries = _load(path)  # a whole file needs no lock, and so may be read-only
    if not entries:
        try:
            path.parent.mkdir(OWNER_ONLY, parents=True, exist_ok=True)
            with contextlib.closing(lock(path.with_suffix(".lock"), wait=True)):  # one run builds, and the rest wait
                entries = _load(path) or _build(path, corpus.utterances, compute)
        except OSError as error:
            remedy = "make room, or choose another folder with --cache"
            raise InputError(f"{cache}: cannot write the cache ({error.strerror}); {remedy}") from None
    _make_private(cache)

    usable, places, skipped = [], [], [*corpus.skipped]
    for utterance, entry in zip(corpus.utterances, entries, strict=True):
        if isinstance(entry, str):
            skipped.append(entry)
        else:
            usable.append(utterance)
            places.append(Place._make([path, *entry, rows_per_second]))
    clips = Clips(usable, places)
    if is_first_rank():
        speakers = len({u.speaker for u in usable if u.speaker})
        counts = f"{speakers} named speakers, {len(usable)} files, {clips.seconds.sum() / 3600:.2f} h"
        summary = f"{corpus.title}: {' + '.join(sorted(corpus.layouts))}, {counts}, {len(skipped)} skipped"
        splits = [f"{n} in the {split} split" for split, n in Counter(u.split for u in usable).items() if split]
        say("\n  ".join([summary, *splits, *corpus.notes, *skipped]))
    omissions.extend(skipped)
    if len(skipped) > len(usable):
        raise InputError(f"{corpus.title}: only {len(usable)} entries are usable; mend or remove those above")
    return clips
