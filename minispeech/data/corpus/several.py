"""Several corpora as one, with their speakers and recordings kept apart."""

import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...text import nfc
from .manifests import MAIN_NAMES
from .read import read_corpus
from .utterances import HELD_OUT, Corpus, Utterance, join


def read_corpora(paths: Sequence[str | Path]) -> Corpus:
    """Read each path and join the results. One path gives exactly what `read_corpus` gives.

    Each corpus gets a short name from its path, such as `vctk`. Utterances become `vctk/NAME`. A speaker keeps their
    name unless another corpus has it too, and is then `vctk/SPEAKER`. Recordings with no speaker get the corpus's
    name as a stand-in. Labels do not change.
    """
    distinct = list({os.path.realpath(path): Path(path) for path in paths}.values())
    corpora = [read_corpus(path) for path in distinct]
    if len(corpora) == 1:
        return corpora[0]

    named = list(zip(_short_names(distinct), corpora, strict=True))
    users = Counter(speaker for name, corpus in named for speaker in {u.speaker or name for u in corpus.utterances})
    shared = {speaker for speaker, count in users.items() if count > 1}
    utterances = [_renamed(u, name, shared) for name, corpus in named for u in corpus.utterances]

    notes = []
    if shared:
        notes.append(f"{len(shared)} speaker names, such as {min(shared)}, are in several corpora: now CORPUS/SPEAKER")
    unique = _once_each(utterances)
    if len(unique) < len(utterances):
        notes.append(f"{len(utterances) - len(unique)} recordings are in more than one corpus, and are used once")
    noise = [replace(u, name=f"{name}/{u.name}") for name, corpus in named for u in corpus.noise]
    root = Path(os.path.commonpath([os.path.abspath(corpus.root) for corpus in corpora]))
    whole = join(root, corpora)
    return replace(whole, utterances=unique, noise=noise, notes=whole.notes + notes, parts=corpora)


def _short_names(paths: Sequence[Path]) -> list[str]:
    """The least of each path that tells it from the others: `a/vctk/train` and `a/ljs/train` are `vctk` and `ljs`."""
    chains = []
    for path in paths:
        chain = [nfc(part) for part in Path(os.path.abspath(path)).parts]
        if path.is_file() and path.stem.lower() in MAIN_NAMES:
            chain[-2:] = [chain[-2]]  # such a list is known by its folder
        chains.append(chain)
    if len(set(map(tuple, chains))) < len(chains):  # two such lists in one folder
        chains = [list(Path(os.path.abspath(path)).parts) for path in paths]
    while len({chain[-1] for chain in chains}) == 1:
        chains = [chain[:-1] for chain in chains]

    names = []
    for chain in chains:
        length = 1
        while sum(other[-length:] == chain[-length:] for other in chains) > 1:
            length += 1
        names.append("/".join(chain[-length:]))
    return names


def _renamed(utterance: Utterance, corpus_name: str, shared_speakers: set[str]) -> Utterance:
    name = f"{corpus_name}/{utterance.name}"
    if not utterance.speaker:
        return replace(utterance, name=name, speaker=corpus_name, anonymous=True)
    if utterance.speaker in shared_speakers:
        return replace(utterance, name=name, speaker=f"{corpus_name}/{utterance.speaker}")
    return replace(utterance, name=name)


def _once_each(utterances: list[Utterance]) -> list[Utterance]:
    """Corpora may overlap. The first to hold a recording keeps it, but what any of them holds out stays held out."""
    kept: dict[tuple[str, float, float | None], Utterance] = {}
    for utterance in utterances:
        key = (os.path.realpath(utterance.path), utterance.start_s, utterance.end_s)
        first = kept.setdefault(key, utterance)
        if HELD_OUT[utterance.split] > HELD_OUT[first.split]:
            kept[key] = replace(first, split=utterance.split)
    return list(kept.values())
