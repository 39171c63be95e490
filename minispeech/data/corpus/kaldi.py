"""Kaldi's data folders: `wav.scp` or `mix.scp`, with `text`, `utt2spk`, `segments` and `spkN.scp`."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...text import nfc, tidy
from .files import Finder, folders_above, origin_notes
from .lists import Entry, read_pairs
from .tables import read_span
from .utterances import Corpus, Utterance


class _Segment(NamedTuple):
    key: str
    recording: str
    where: str  # the file and line that define it
    start_s: float = 0.0
    end_s: float | None = None


def read_kaldi(scp: Path, root: Path) -> Corpus:
    folder = scp.parent
    source_lists = sorted(folder.glob("spk[0-9].scp")) if scp.name in ("mix.scp", "wav.scp") else []
    audio_lists = {path: read_pairs(path) for path in (scp, *source_lists)}
    texts = read_pairs(folder / "text")
    speakers = read_pairs(folder / "utt2spk")
    spans = read_pairs(folder / "segments")
    if spans:
        segments = list(_segments(spans, folder / "segments"))
    else:
        segments = [_Segment(key, key, f"{scp}:{entry.line}") for key, entry in audio_lists[scp].items()]

    # Paths start at the corpus's root, or at the recipe's folder, where Kaldi's scripts are run.
    references = [entry.value for entry in audio_lists[scp].values()]
    finder = Finder(folder).starting_from([*folders_above(folder, root), Path()], references)
    corpus = Corpus(root, notes=origin_notes(finder, scp, root))
    if not segments:
        corpus.notes.append(f"{scp}: an empty list, so nothing in its folder is read")
    if any(len(entry.value.split()) > 3 for entry in spans.values()):
        corpus.notes.append(f"{folder / 'segments'}: its channels are not used; every channel of a recording is read")

    for key, recording, where, start_s, end_s in segments:
        entries = {path: pairs[recording] for path, pairs in audio_lists.items() if recording in pairs}
        found = [finder.find(entry.value, f"{path}:{entry.line}") for path, entry in entries.items()]
        paths = [path for path in found if path]
        if len(paths) < len(audio_lists):
            corpus.skipped.append(f"{where}: no audio for {recording}; check its path in the .scp lists")
            continue
        file_name = re.sub(r"[/\\:]|^\.+", "_", key)  # commands name their outputs after it
        utterance = Utterance(
            name=(folder.relative_to(root) / file_name).as_posix(),
            path=paths[0],
            speaker=tidy(speakers[key].value) if key in speakers else "",
            text=tidy(texts[key].value) if key in texts else "",
            start_s=start_s,
            end_s=end_s,
            sources=tuple(paths[1:]),
            listed=True,
        )
        corpus.utterances.append(utterance)
        corpus.layouts.add("Kaldi mixtures" if source_lists else "Kaldi")

    keys = {segment.key for segment in segments}
    corpus.orphans = [f"{folder / 'text'}:{entry.line}" for key, entry in texts.items() if key not in keys]
    return corpus


def _segments(spans: dict[str, Entry], path: Path) -> Iterator[_Segment]:
    for key, entry in spans.items():
        where = f"{path}:{entry.line}"
        fields = entry.value.split()
        if len(fields) not in (3, 4):
            raise InputError(f"{where}: expected utterance, recording, start and end")
        start_s, end_s = read_span(where, start=fields[1], end=fields[2])
        yield _Segment(key, nfc(fields[0]), where, start_s, end_s)
