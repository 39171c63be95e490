"""Find the audio files in a folder, and the file that a list means by a name."""

import functools
import os
from collections import defaultdict
from pathlib import Path

from ...audio import ENDINGS
from ...errors import InputError
from ...text import nfc


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """(files, sub-folders) in a fixed order, without litter, run folders or links that lead back up."""
    with os.scandir(folder) as entries:
        kept = [e for e in entries if not e.name.startswith((".", "~$")) and e.name not in ("__MACOSX", "@eaDir")]
    kept.sort(key=lambda entry: nfc(entry.name))
    has_links = any(e.is_symlink() and e.is_dir() for e in kept)
    above = {parent.resolve() for parent in (folder, *folder.parents)} if has_links else set()
    folders = [folder / e.name for e in kept if e.is_dir() and not (above and Path(e.path).resolve() in above)]
    files = [folder / e.name for e in kept if not e.is_dir()]
    return files, [path for path in folders if not ((path / "config.json").exists() and (path / ".lock").exists())]


def is_audio(path: Path) -> bool:
    return path.suffix.lower() in ENDINGS


def audio_under(folder: Path) -> list[Path]:
    files, folders = listing(folder)
    return [*filter(is_audio, files), *(path for child in folders for path in audio_under(child))]


def _parts(reference: str) -> list[str]:
    parts = [part for part in nfc(reference).replace("\\", "/").split("/") if part not in ("", ".", "..")]
    *folders, name = parts or [""]
    return [*folders, Path(name).stem if is_audio(Path(name)) else name]


class Finder:
    """Resolves a list's names below `base`: with any slashes, case or accent form, with or without an ending."""

    def __init__(self, base: Path) -> None:
        self.base = base

    @functools.cached_property
    def by_stem(self) -> dict[str, list[Path]]:
        index = defaultdict(list)
        for path in audio_under(self.base):
            index[nfc(path.stem).casefold()].append(path)
        return index

    def candidates(self, reference: str) -> list[Path]:
        plain = reference.replace("\\", "/")
        # Common Voice's names start in clips/, and Kaldi's in the working folder.
        for path in (self.base / plain, self.base / "clips" / plain, Path(plain)):
            if is_audio(path) and os.path.isfile(path):
                return [path]
        wanted, ranked = _parts(reference)[::-1], defaultdict(list)
        for path in self.by_stem.get(wanted[0].casefold(), []):
            # The shorter path must be the tail of the longer: a moved corpus is found, a namesake is not.
            pairs = list(zip(wanted, _parts(path.relative_to(self.base).as_posix())[::-1], strict=False))
            if all(a.casefold() == b.casefold() for a, b in pairs):
                same_case, same_ending = all(a == b for a, b in pairs), plain.lower().endswith(path.suffix.lower())
                ranked[len(pairs), same_case, same_ending].append(path)
        return ranked[max(ranked)] if ranked else []

    def find(self, reference: str, where: str) -> Path | None:
        if reference.endswith("|"):
            raise InputError(f"{where}: a piped command, which is never run; write its audio to a file and list that")
        found = self.candidates(reference)
        if len(found) > 1:
            raise InputError(f"{where}: {reference!r} could be {found[0]} or {found[1]}; give its folder and ending")
        return found[0] if found else None
