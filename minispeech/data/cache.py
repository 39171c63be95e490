"""Decode a corpus once into a memory-mapped file, name what is unusable, and hold part of it out."""

import contextlib
import functools
import hashlib
import json
import os
import zlib
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from tqdm import tqdm

from .. import audio
from ..checkpoint import lock
from ..errors import InputError, say
from .corpus import Corpus, Utterance

VERSION = 2  # raise it when the same settings come to give other features
Compute = Callable[[Utterance], np.ndarray]


def default_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("MINISPEECH_CACHE") or home / "minispeech")


def read_sound(utterance: Utterance, rate: int, min_seconds: float = 0.1) -> np.ndarray:
    """An utterance's mono wave, or an InputError that says why it is no use for training."""
    wave, _ = audio.read(utterance.path, rate, start_s=utterance.start_s, end_s=utterance.end_s)
    if not len(wave):
        raise InputError(f"{utterance.path}: empty")
    if len(wave) < min_seconds * rate:
        raise InputError(
            f"{utterance.path}: too short ({len(wave) / rate:.2f} s; at least {min_seconds:g} s is needed)"
        )
    if wave.std() < 1e-5:
        raise InputError(f"{utterance.path}: silent")
    return wave


def read_dump(path: Path, n_mels: int, mel_axis: int) -> np.ndarray:
    """(frames, mels) from an upstream project's .npy file."""
    try:
        mel = np.load(path).astype(np.float32)
    except (OSError, ValueError, EOFError) as error:
        raise InputError(f"{path}: not a readable array ({error})") from None
    if mel.ndim != 2 or mel.shape[mel_axis] != n_mels or not np.isfinite(mel).all():
        raise InputError(
            f"{path}: expected finite values with {n_mels} mels on axis {mel_axis}, found shape {mel.shape}"
        )
    return np.moveaxis(mel, mel_axis, 1)


@functools.lru_cache(maxsize=32)
def _mapped(path: Path, width: int) -> np.ndarray:
    return np.asarray(np.memmap(path, np.float16, "r")).reshape(-1, width)


class Place(NamedTuple):
    file: Path
    width: int
    first: int  # row
    rows: int
    checksum: int  # of the recording


class Clips:
    """Utterances and their float16 arrays (length, width). Pickles small, so workers share the mapped pages."""

    def __init__(self, utterances: list[Utterance], places: list[Place]) -> None:
        self.utterances, self._places = utterances, places
        self.lengths = np.array([place.rows for place in places], np.int64)

    def __len__(self) -> int:
        return len(self.utterances)

    def __getitem__(self, index: int) -> np.ndarray:
        path, width, first, rows, _ = self._places[index]
        return _mapped(path, width)[first : first + rows]

    def __add__(self, other: "Clips") -> "Clips":
        return Clips(self.utterances + other.utterances, self._places + other._places)

    def select(self, indices: Iterable[int]) -> "Clips":
        chosen = list(indices)
        return Clips([self.utterances[i] for i in chosen], [self._places[i] for i in chosen])

    def where(self, wanted: Callable[[Utterance], bool]) -> "Clips":
        return self.select(i for i, utterance in enumerate(self.utterances) if wanted(utterance))

    def trainable(self) -> "Clips":
        """All but the test split, unless the user has pointed at nothing else."""
        return self.where(lambda u: u.split != "test") or self

    def cut(self, index: int, first: int, rows: int) -> "Clips":
        place = self._places[index]
        return Clips([self.utterances[index]], [place._replace(first=place.first + first, rows=rows)])

    def groups(self, key: Callable[[Utterance], str]) -> dict[str, list[int]]:
        groups = defaultdict(list)
        for index, utterance in enumerate(self.utterances):
            groups[key(utterance)].append(index)
        return dict(groups)

    def fingerprint(self) -> str:
        """Changes with the names, labels or recordings, but not when the corpus moves."""
        digest = hashlib.sha256()
        for u, place in zip(self.utterances, self._places, strict=True):
            digest.update(ascii((u.name, u.speaker, u.text, u.label, u.start_s, u.end_s, place.checksum)).encode())
        return f"{len(self)} clips, digest {digest.hexdigest()[:12]}"


def voice(utterance: Utterance) -> str:
    """Without speaker labels, each recording stands for a speaker."""
    return utterance.speaker or utterance.name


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
        entries = []
        try:
            with partial.open("wb") as file:
                results = tqdm(_computed(utterances, compute), "features", len(utterances), leave=False, disable=None)
                for result, utterance in zip(results, utterances, strict=True):
                    entries.append(result if isinstance(result, str) else [*result.shape, _checksum(utterance.path)])
                    file.write(b"" if isinstance(result, str) else result.data)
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
    corpus: Corpus, compute: Compute, settings: Mapping[str, Any], rows_per_second: float, folder: Path | None = None
) -> Clips:
    """`compute` of each usable utterance. `settings` must say all that its result depends on. Prints what was found."""
    folder = folder or default_folder()
    if folder.resolve().is_relative_to(corpus.root.resolve()) and not corpus.layouts <= {"list", "one file"}:
        raise InputError(f"{folder}: the cache would lie inside the corpus {corpus.root}; choose another with --cache")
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
    if os.environ.get("RANK", "0") == "0":
        speakers = len({u.speaker for u in usable} - {""}) or "no named"
        say(
            f"{corpus.root}: {corpus.layout}, {speakers} speakers, {len(usable)} files, "
            f"{first / rows_per_second / 3600:.2f} h, {len(skipped)} skipped"
        )
        for line in corpus.notes + [f"skipped {line}" for line in skipped[:20]]:
            say(f"  {line}")
        if len(skipped) > 20:
            data.with_suffix(".txt").write_text("\n".join(skipped) + "\n", "utf-8", "backslashreplace")
            say(f"  all {len(skipped)} are listed in {data.with_suffix('.txt')}")
    if len(skipped) > len(usable):
        raise InputError(
            f"{corpus.root}: only {len(usable)} of {len(usable) + len(skipped)} entries are usable; "
            "mend or remove those above"
        )
    return Clips(usable, places)


def hold_out(
    clips: Clips,
    share: float,
    key: Callable[[Utterance], str] = lambda u: u.name,
    at_least: int = 1,
    at_most: int = 10**9,
) -> tuple[Clips, Clips]:
    """(training, validation): the corpus's own split, or else a `share` of the groups that `key` makes.

    A test split is left out of both. The choice depends on names alone, not on the seed.
    """
    clips = clips.trainable()
    train, valid = clips.where(lambda u: u.split != "valid"), clips.where(lambda u: u.split == "valid")
    if train and valid:
        return train, valid
    names = sorted(clips.groups(key), key=lambda name: hashlib.sha256(ascii(name).encode()).digest())
    count = min(max(round(share * len(names)), at_least), at_most)
    if len(names) <= count:
        raise InputError(
            f"{clips.utterances[0].path.parent}: {len(names)} usable recordings cannot give a training and a "
            "validation set; add more"
        )
    held = set(names[:count])
    return clips.where(lambda u: key(u) not in held), clips.where(lambda u: key(u) in held)
