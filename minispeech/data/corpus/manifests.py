"""Corpora that a table describes, and which of a folder's tables to read."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import InputError, describe
from ...text import tidy
from .files import Finder, audio_under, folders_above, origin_notes
from .tables import Row, Table, read_span, read_table
from .utterances import Corpus, Utterance, in_split, join, name_in, some, split_of

TABLES = (".csv", ".tsv", ".psv", ".jsonl", ".ndjson", ".json")
MAIN_NAMES = ("metadata", "manifest")
LIBRITTS_NOTES = (".trans.tsv", ".book.tsv")
TRIED_ROWS = 50  # a table of no usual name must name a recording among these


def read_manifest(path: Path) -> Corpus:
    """The table that the user has pointed at."""
    root = path.parent
    table, finder = _open(path, origins=[Path(), *folders_above(root, root)])
    return _corpus(path, table, finder, root)


def read_tables_in(folder: Path, files: Sequence[Path], root: Path, has_split_folders: bool) -> Corpus:
    """What a folder's tables list, which may be nothing. Only those that are needed are opened."""
    tables = [path for path in files if _is_table(path)]
    splits = [path for path in tables if split_of(path.stem)]
    choices = (
        [path for path in tables if path.stem.lower() in MAIN_NAMES],
        splits if any(split_of(path.stem) == "train" for path in splits) else [],
        [path for path in tables if path.stem == "validated"],
        # Beside folders for the splits, a list of test sentences is not the corpus.
        [path for path in tables if not (has_split_folders and path in splits)],
    )
    opened: dict[Path, Corpus] = {}
    used: list[Path] = []
    for paths in choices:
        opened |= {path: _try_table(path, root) for path in paths if path not in opened}
        used = [path for path in paths if opened[path].utterances or opened[path].skipped]
        if used:
            break
    are_splits = set(used) <= set(splits) and any(split_of(path.stem) == "train" for path in used)
    if len(used) > 1 and not are_splits:
        raise InputError(f"{folder}: {used[0].name} and {used[1].name} both list audio; give the path of one of them")

    for path in used:
        if are_splits or split_of(path.stem) == "test":
            opened[path] = in_split(opened[path], split_of(path.stem))
    found = join(root, list(opened.values()))
    taken = {path for path, corpus in opened.items() if path in used or corpus.notes}
    found.unread = [path for path in files if path not in taken]
    if not found.utterances:
        return found

    listed = {os.path.abspath(u.path) for u in found.utterances}
    n_unlisted = sum(os.path.abspath(path) not in listed for path in audio_under(folder))
    if n_unlisted > len(listed) and has_split_folders and not any(map(_is_expected, used)):
        return Corpus(root, unread=list(files))  # a few chosen recordings, beside the corpus itself
    if n_unlisted:
        found.notes.append(f"{n_unlisted} audio files are not in {some(used)}, and are left out")
    return found


def _is_table(path: Path) -> bool:
    name = path.name.lower()
    is_metadata_text = name.startswith("metadata") and name.endswith(".txt")
    return is_metadata_text or (name.endswith(TABLES) and not name.endswith(LIBRITTS_NOTES))


def _is_expected(path: Path) -> bool:
    """Whether its name says that it lists the corpus."""
    return path.stem.lower().startswith(MAIN_NAMES) or path.stem.lower() == "train"


def _open(path: Path, origins: Sequence[Path]) -> tuple[Table, Finder]:
    finder = Finder(path.parent)
    table = read_table(path, lambda reference: finder.could_be_audio(reference, origins))
    return table, finder.starting_from(origins, [row.cells.get("path", "") for row in table.rows])


def _try_table(path: Path, root: Path) -> Corpus:
    """A table that was found in a folder, and may be about something else."""
    try:
        table, finder = _open(path, origins=[Path()])
    except (InputError, OSError) as error:
        if _is_expected(path) or path.suffix.lower() in (".csv", ".tsv", ".jsonl"):
            raise
        return Corpus(root, notes=["ignored " + describe(error).removeprefix("error: ")])

    if table.is_empty:
        return Corpus(root, notes=[f"{path}: an empty list, which is ignored"])
    names_audio = any(finder.candidates(row.cells.get("path", "")) for row in table.rows[:TRIED_ROWS])
    if names_audio or (table.rows and _is_expected(path)):
        return _corpus(path, table, finder, root)
    if _is_expected(path) and path.suffix.lower() != ".json":
        problem = f"{path}:1: names no audio that is here, and has no column called path; check the file names"
        if audio_under(path.parent):
            raise InputError(problem)
        return Corpus(root, notes=[problem])
    return Corpus(root)


def _corpus(path: Path, table: Table, finder: Finder, root: Path) -> Corpus:
    corpus = Corpus(root, notes=table.notes + origin_notes(finder, path, root))
    first_seen: dict[tuple[Path, float, float | None], tuple[int, Utterance]] = {}
    for row in table.rows:
        where = f"{path}:{row.line}"
        utterance = _utterance(row, path, finder)
        if utterance is None:
            corpus.skipped.append(f"{where}: no audio named {row.cells.get('path', '')!r}; check the name")
            continue
        span = (utterance.path, utterance.start_s, utterance.end_s)
        line, earlier = first_seen.setdefault(span, (row.line, utterance))
        if earlier != utterance:
            raise InputError(f"{where}: {row.cells['path']} is also on line {line} with other values; keep one")
        corpus.layouts.add(_layout(row, utterance))

    unknown = sorted(value for value in {row.cells.get("split", "") for row in table.rows} if not split_of(value))
    if any(unknown):
        values = some(repr(value) for value in unknown if value)
        corpus.notes.append(f"{path}: splits that are not train, dev or test, and so are not held out: {values}")
    corpus.utterances = _with_folder_splits(_named([utterance for _, utterance in first_seen.values()], root), path)
    return corpus


def _utterance(row: Row, table: Path, finder: Finder) -> Utterance | None:
    """The row's utterance, with no name unless the row gives one; or None if its audio is missing."""
    where = f"{table}:{row.line}"
    cell = row.cells.get
    start_s, end_s = read_span(where, cell("start", ""), cell("end", ""), cell("duration", ""))
    path = finder.find(row.cells["path"], where) if cell("path") else None
    if path is None and cell("dump"):  # VQ-CPC's out_path starts at the folder that holds the datasets, or further up
        dumps = (folder / f"{cell('dump')}.mel.npy" for folder in (table.parent, *table.absolute().parents))
        path = next(filter(os.path.isfile, dumps), None)
        start_s, end_s = 0.0, None
    if path is None:
        return None
    return Utterance(
        name=Path(cell("dump", "")).name,
        path=path,
        speaker=tidy(cell("speaker", "")),
        text=tidy(cell("text", "")),
        label=tidy(cell("label", "")),
        split=split_of(cell("split", "")),
        start_s=start_s,
        end_s=end_s,
        listed=True,
    )


def _layout(row: Row, utterance: Utterance) -> str:
    if "dump" in row.cells:
        return "VQ-CPC list"
    return "LJSpeech" if row.cells.keys() == {"path", "text"} and utterance.path.parent.name == "wavs" else "list"


def _named(utterances: list[Utterance], root: Path) -> list[Utterance]:
    """Each is named by its path, and by its start if the file has several spans."""
    folders = {os.path.abspath(u.path.parent) for u in utterances}
    if not all(Path(folder).is_relative_to(os.path.abspath(root)) for folder in folders):
        root = Path(os.path.commonpath(list(folders)))  # a list may lie apart from its audio
    n_spans = Counter(u.path for u in utterances)
    named = []
    for u in utterances:
        start = f"-{u.start_s:.2f}" if n_spans[u.path] > 1 else ""
        named.append(replace(u, name=u.name or name_in(u.path, root) + start))
    return named


def _with_folder_splits(utterances: list[Utterance], table: Path) -> list[Utterance]:
    """One table with no splits of its own may list files in both `train/` and `test/`."""
    if split_of(table.stem) or any(u.split for u in utterances):
        return utterances
    folders = {u.name: u.name.rpartition("/")[0] for u in utterances}
    splits = {folder: next(filter(None, map(split_of, folder.split("/"))), "") for folder in set(folders.values())}
    if not {"train", "test"} <= set(splits.values()):
        return utterances
    return [replace(u, split=splits[folders[u.name]]) for u in utterances]
