"""Find the audio files in a folder, and the file that a list means by a name."""

import functools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from ...audio import is_audio
from ...errors import InputError
from ...text import nfc

LITTER = ("__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")
SAMPLED_NAMES = 200  # of a list, to tell which folder its paths start from


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """(files, sub-folders) in a fixed order, without litter, run folders or links that lead back up."""
    with os.scandir(folder) as entries:
        kept = [entry for entry in entries if not entry.name.startswith((".", "~$")) and entry.name not in LITTER]
    files, folders = [], []
    for entry in sorted(kept, key=lambda entry: nfc(entry.name)):
        path = folder / entry.name
        is_link = entry.is_symlink()
        if not (os.path.isdir(path) if is_link else entry.is_dir()):  # a broken link counts as a file
            files.append(path)
        elif not _is_run(path) and not (is_link and _leads_back_up(path)):
            folders.append(path)
    return files, folders


def _is_run(folder: Path) -> bool:
    return os.path.exists(folder / "config.json") and os.path.exists(folder / ".lock")


def _leads_back_up(link: Path) -> bool:
    return os.path.realpath(link) in map(os.path.realpath, link.parents)


def audio_under(folder: Path) -> list[Path]:
    """The recordings at any depth, in the folders that can be read."""
    try:
        files, folders = listing(folder)
    except OSError:
        return []
    return [path for path in files if is_audio(path)] + [path for child in folders for path in audio_under(child)]


def _parts(reference: str) -> list[str]:
    """The name without an audio ending, then each folder above it."""
    parts = [part for part in nfc(reference).replace("\\", "/").split("/") if part not in ("", ".", "..")]
    *folders, name = parts or [""]
    stem = Path(name).stem if is_audio(Path(name)) else name
    return [stem, *reversed(folders)]


def _exactly(folder: Path, reference: str) -> Path | None:
    path = folder / reference.replace("\\", "/")
    return path if is_audio(path) and os.path.isfile(path) else None


class Finder:
    """Resolves a list's names below its `folder`: with any slashes, case or accent form, with or without an ending.

    A list's paths may instead start from one other folder, its `origin`.
    """

    def __init__(self, folder: Path, origin: Path | None = None) -> None:
        self.folder = folder
        self.origin = origin

    @functools.cached_property
    def _by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in audio_under(self.folder):
            index[nfc(path.stem).casefold()].append(path)
        return index

    def candidates(self, reference: str) -> list[Path]:
        """The files that fit a name best."""
        exact = _exactly(self.folder, reference) or _exactly(self.folder / "clips", reference)  # as in Common Voice
        if not exact and self.origin:
            exact = _exactly(self.origin, reference)
        if exact:
            return [exact]

        wanted = _parts(reference)
        ranked = defaultdict(list)
        for path in self._by_stem.get(wanted[0].casefold(), []):
            # The shorter path must be the tail of the longer: a moved corpus is found, a namesake is not.
            pairs = list(zip(wanted, _parts(path.relative_to(self.folder).as_posix()), strict=False))
            if all(a.casefold() == b.casefold() for a, b in pairs):
                same_case = all(a == b for a, b in pairs)
                same_ending = reference.lower().endswith(path.suffix.lower())
                ranked[len(pairs), same_case, same_ending].append(path)
        return ranked[max(ranked)] if ranked else []

    def find(self, reference: str, where: str) -> Path | None:
        """The one file that a name means, or None. `where` is the list and line, for messages."""
        if reference.endswith("|"):
            raise InputError(f"{where}: a piped command, which is never run; write its audio to a file and list that")
        found = self.candidates(reference)
        if len(found) > 1:
            raise InputError(f"{where}: {reference!r} could be {found[0]} or {found[1]}; give its folder and ending")
        return found[0] if found else None

    def could_be_audio(self, reference: str, origins: Sequence[Path]) -> bool:
        return any(_exactly(origin, reference) for origin in origins) or bool(self.candidates(reference))

    def starting_from(self, origins: Sequence[Path], references: Sequence[str]) -> "Finder":
        """A finder with the first of `origins` that the list's paths start from, if they start from any.

        That is decided once for the whole list, so that a namesake elsewhere never stands in for a missing file: an
        origin must hold some of the files, and agree on every file that the list's own folder holds.
        """
        relative = [reference for reference in references if not os.path.isabs(reference)]
        sample = relative[:: len(relative) // SAMPLED_NAMES + 1]
        for origin in origins:
            if any(_exactly(origin, name) for name in sample) and all(self._agrees(origin, name) for name in sample):
                return Finder(self.folder, origin)
        return self

    def _agrees(self, origin: Path, reference: str) -> bool:
        own = [os.path.realpath(path) for path in self.candidates(reference)]
        return not own or os.path.realpath(origin / reference.replace("\\", "/")) in own


def folders_above(folder: Path, root: Path) -> list[Path]:
    """Where else a list's paths may start, nearest first: up to two above the root, as in `recipe/data/train`."""
    depth = len(folder.relative_to(root).parts)
    return list(Path(os.path.abspath(folder)).parents)[: depth + 2]


def origin_notes(finder: Finder, path: Path, root: Path) -> list[str]:
    """Paths that start outside the corpus may be right, but the user should know."""
    origin = Path(os.path.abspath(finder.origin or root))
    if origin.is_relative_to(os.path.abspath(root)):
        return []
    return [f"{path}: its paths are taken to start from {origin}"]
