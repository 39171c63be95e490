"""Read one corpus: find its utterances, count each once, name the speakers, and say what was not read."""

import contextlib
import functools
import os
import re
from collections import defaultdict
from dataclasses import replace
from pathlib import Path

from ...audio import is_audio
from ...errors import InputError
from ...text import nfc
from .files import listing
from .folders import PLAIN_FOLDERS, read_mixtures
from .kaldi import read_kaldi
from .manifests import LIBRITTS_NOTES, read_manifest
from .utterances import HELD_OUT, Corpus, Utterance, name_in, some, split_of
from .walk import MIXTURE_FOLDERS, source_folders, walk

WRAPPERS = {"wav", "wavs", "audio", "clips", "flac", "wav48", "wav48_silence_trimmed"}  # folders that name nobody
ALWAYS_LISTS = (".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".scp", ".xlsx", ".xls", ".ods", ".parquet")
MAYBE_LISTS = (".txt", ".json", ".list", ".lst", ".data", ".text", "")
PEEKED_FILES = 100
PEEKED_BYTES = 2**14


def read_corpus(path: str | Path) -> Corpus:
    """Read a folder, a list or one audio file. No audio is opened."""
    path = Path(path)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; check the path")
    if path.is_dir():
        corpus = _mixtures_pointed_at(path) or _with_folder_names(_each_once(walk(path, root=path)))
    elif is_audio(path):
        corpus = Corpus(path.parent, [Utterance(name_in(path, path.parent), path)], {"one file"})
    elif path.suffix == ".scp":
        corpus = read_kaldi(path, root=path.parent)
    else:
        corpus = _with_folder_names(read_manifest(path))

    if not corpus.utterances:
        causes = [*corpus.skipped, *corpus.notes, "give a folder of audio files, or a list of ones that exist"]
        raise InputError(f"{path}: no audio found; {causes[0]}")
    return replace(corpus, notes=corpus.notes + _unread_notes(corpus), unread=[])


def _mixtures_pointed_at(folder: Path) -> Corpus | None:
    """A path such as `tt/mix_both` chooses that kind of mixture, if every one has its sources in the folders beside."""
    place = Path(os.path.abspath(folder))
    if place.name.lower() not in MIXTURE_FOLDERS:
        return None
    with contextlib.suppress(OSError, InputError):
        _, siblings = listing(place.parent)
        sources = source_folders({path.name.lower(): path for path in siblings})
        corpus = read_mixtures(folder, sources, root=folder)
        if sources and not corpus.skipped:
            return corpus
    return None


def _each_once(corpus: Corpus) -> Corpus:
    """One recording may be met in a folder and in a list, in two lists, or through a link."""
    real_folder = functools.cache(os.path.realpath)

    @functools.cache
    def real(path: Path) -> str:
        return os.path.realpath(path) if os.path.islink(path) else os.path.join(real_folder(path.parent), path.name)

    # What a list says of a file counts, and the file is not taken again for lying in a folder.
    in_lists = {real(path) for u in corpus.utterances if u.listed for path in (u.path, *u.sources)}
    utterances = [u for u in corpus.utterances if u.listed or real(u.path) not in in_lists]

    copies = defaultdict(list)
    for u in utterances:
        copies[real(u.path), u.start_s, u.end_s, u.sources].append(u)
    repeated = [group for group in copies.values() if len(group) > 1]
    if not repeated:
        return replace(corpus, utterances=utterances)

    spare = {id(u) for group in repeated for u in _spare_copies(group, corpus.root)}  # by identity: copies may be equal
    note = (
        f"{len(repeated)} recordings are met more than once, such as {repeated[0][0].path}; "
        f"{len(spare)} copies are left out, and none is in two splits"
    )
    return replace(corpus, utterances=[u for u in utterances if id(u) not in spare], notes=[*corpus.notes, note])


def _spare_copies(copies: list[Utterance], root: Path) -> list[Utterance]:
    """Those in a split nearer to training, those that only link to another, and those whose name is taken."""
    furthest = max(HELD_OUT[u.split] for u in copies)
    held_out = [u for u in copies if HELD_OUT[u.split] == furthest]
    direct = [u for u in held_out if _is_direct(u.path, root)]
    first_by_name = {u.name: u for u in reversed(direct or held_out)}
    return [u for u in copies if first_by_name.get(u.name) is not u]


def _is_direct(path: Path, root: Path) -> bool:
    """Whether no link lies between the root and the file."""
    return os.path.realpath(path) == os.path.join(os.path.realpath(root), os.path.relpath(path, root))


def _with_folder_names(corpus: Corpus) -> Corpus:
    """Where no list names the speaker or word, the first folder that tells recordings apart does."""
    chains = []
    for u in corpus.utterances:
        folders = [folder for folder in u.name.split("/")[:-1] if folder.lower() not in WRAPPERS]
        chains.append([folder for folder in folders if not (u.split and split_of(folder))])
    n_shared = len(os.path.commonprefix(chains))
    names = [(chain[n_shared:] or chain[-1:] or [""])[0] for chain in chains]
    utterances = [
        replace(u, speaker=u.speaker or name, label=u.label or name)
        for u, name in zip(corpus.utterances, names, strict=True)
    ]

    layouts = corpus.layouts - {PLAIN_FOLDERS}
    if PLAIN_FOLDERS in corpus.layouts and not all(u.listed for u in utterances):
        layouts.add("a folder per speaker or word" if any(names) else "flat folder")
    return replace(corpus, utterances=utterances, layouts=layouts)


def _unread_notes(corpus: Corpus) -> list[str]:
    """Name the files that look like lists but were not read, and the links that lead nowhere."""
    unread = [path for path in corpus.unread if not is_audio(path) and not path.name.endswith(LIBRITTS_NOTES)]
    unread.sort(key=lambda path: len(path.parts))
    broken = [path for path in unread if os.path.islink(path) and not os.path.exists(path)]
    lists = [path for path in unread if path.suffix.lower() in ALWAYS_LISTS]
    maybe = [path for path in unread if path.suffix.lower() in MAYBE_LISTS][:PEEKED_FILES]
    if maybe:
        stems = {nfc(u.path.stem) for u in corpus.utterances}
        lists += [path for path in maybe if _names_recordings(path, stems)]
    tests = [path for path in lists if split_of(path.parent.name if path.suffix == ".scp" else path.stem) == "test"]

    notes = {
        "links that lead nowhere": broken,
        "not read, though they look like lists (to use one, give its path)": lists,
        "not read, so they hold nothing out of training": tests,
    }
    return [f"{what}: {some(paths)}" for what, paths in notes.items() if paths]


def _names_recordings(path: Path, stems: set[str]) -> bool:
    """Whether the start of a file mentions a recording other than the one that it is named after."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return False
    with path.open("rb") as file:
        start = nfc(file.read(PEEKED_BYTES).decode(errors="ignore"))
    words = re.split(r"""[\s|,;:"'()/\\]+""", start)
    mentioned = {Path(word).stem if is_audio(Path(word)) else word for word in words}
    return bool(mentioned & stems - {nfc(path.stem)})
