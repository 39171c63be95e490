"""List a folder, and find the recording that a list means by a name."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

from ...audio import is_audio
from ...errors import InputError
from .utterances import Corpus, nfc

LITTER = (".", "~$", "__MACOSX", "@eaDir", "lost+found", "$RECYCLE.BIN", "System Volume Information")  # how names start
PLACES = ("{}", "clips/{}", "wavs/{}.wav")  # of a listed name: as written, as in Common Voice, as in LJSpeech


def listing(folder: Path) -> tuple[list[Path], list[Path]]:
    """(files, sub-folders) in a fixed order, without litter, run folders or links that lead back up."""
    files, folders = [], []
    for name in sorted(os.listdir(folder), key=nfc):
        if name.startswith(LITTER):
            continue
        path = folder / name
        if not os.path.isdir(path):  # a broken link counts as a file
            files.append(path)
            continue
        is_run = os.path.exists(path / "config.json") and os.path.exists(path / ".lock")
        leads_up = os.path.islink(path) and path.resolve() in map(Path.resolve, path.absolute().parents)
        if not (is_run or leads_up):
            folders.append(path)
    return files, folders


def audio_under(folder: Path) -> Iterator[Path]:
    """The recordings at any depth, in the folders that can be read."""
    if os.access(folder, os.R_OK):
        files, folders = listing(folder)
        yield from filter(is_audio, files)
        for child in folders:
            yield from audio_under(child)


def name_in(folder: Path, path: Path) -> str:
    """A recording's path from `folder`, without its ending."""
    name, _ = os.path.splitext(os.path.relpath(path, folder))
    return nfc(name.replace(os.sep, "/"))


def _exactly(folder: Path, name: str) -> Path | None:
    for place in PLACES:
        path = folder / place.format(name)
        if is_audio(path) and os.path.isfile(path):
            return path
    return None


def _backwards(name: str) -> list[str]:
    """A name without its audio ending, then each folder above it, in one case."""
    path = Path(nfc(name).casefold())
    return [path.stem if is_audio(path) else path.name, *reversed(path.parent.parts)]


def find_audio(names: Iterable[str], listed_in: Path, origins: Iterable[Path], corpus: Corpus) -> list[Path | None]:
    """The recording that each of a list's names means, with either slash, in any case, with or without an ending.

    They lie below the list's folder or, if none does, start from one of `origins`. That is decided for the whole
    list, so that a namesake elsewhere never stands in for a missing file.
    """
    folder = listed_in.parent
    names = [name.replace("\\", "/") for name in names]
    found = [_exactly(folder, name) for name in names]
    if all(found):
        return found

    by_stem = defaultdict(list)
    for recording in audio_under(folder):
        stem, *above = _backwards(os.path.relpath(recording, folder))
        by_stem[stem].append((recording, above))

    def by_tail(name: str) -> Path | None:
        """The shorter path must be the tail of the longer: a moved corpus is found, a namesake is not."""
        if name.endswith("|"):
            raise InputError(f"{listed_in}: {name!r} is a piped command, which is never run; list a file of its audio")
        stem, *wanted = _backwards(name)
        fits = [path for path, above in by_stem[stem] if above[: len(wanted)] == wanted[: len(above)]]
        if len(fits) > 1:
            raise InputError(f"{listed_in}: {name!r} could be {fits[0]} or {fits[1]}; give its folder and ending")
        return fits.pop() if fits else None

    found = [path or by_tail(name) for path, name in zip(found, names, strict=True)]
    if any(found):
        return found
    for origin in origins:
        found = [_exactly(origin, name) for name in names]
        if any(found):
            corpus.notes.append(f"{listed_in}: its paths are taken to start from {origin}")
            break
    return found


def folders_around(path: Path) -> list[Path]:
    """Where else a list's paths may start: a folder above it, as in Kaldi's `recipe/data/train`, or the current one."""
    return [*Path(os.path.abspath(path)).parents[1:4], Path.cwd()]
