"""One reader for every corpus layout, and the layouts that folders make. docs/data.md shows them."""

import os
import re
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...text import nfc, tidy
from .files import Finder, audio_under, is_audio, listing
from .lists import read_lines, read_pairs
from .manifests import find_tables, read_kaldi, read_manifest, read_tacotron_dump
from .utterances import Corpus, Utterance, split_of

TRANSCRIPT_ENDINGS = (".normalized.txt", ".lab", ".txt")
WRAPPERS = {"wav", "wavs", "audio", "clips", "flac", "wav48", "wav48_silence_trimmed"}  # folders that name nobody


def read_corpus(path: str | Path) -> Corpus:
    """Read a folder, a list or one audio file. No audio is opened."""
    path = Path(path)
    corpus = Corpus(path if path.is_dir() else path.parent)
    if not path.exists():
        raise InputError(f"{path}: no such file or folder; check the path")
    if path.is_dir():
        found = _from_folders(corpus, _folder(corpus, path))
    elif is_audio(path):
        found = [corpus.found(path, "one file")]
    elif path.suffix == ".scp":
        found = read_kaldi(corpus, path)
    else:
        found = _from_folders(corpus, read_manifest(corpus, path))
    if not found:
        cause = corpus.skipped[0] if corpus.skipped else "give a folder of audio files, or a list of ones that exist"
        raise InputError(f"{path}: no audio found; {cause}")
    corpus.utterances = found
    return corpus


def _from_folders(corpus: Corpus, utterances: list[Utterance]) -> list[Utterance]:
    """Where no list names the speaker or word, the first folder that tells recordings apart does."""
    chains = [
        [f for f in u.name.split("/")[:-1] if f.lower() not in WRAPPERS and not (u.split and split_of(f))]
        for u in utterances
    ]
    shared = len(os.path.commonprefix(chains))
    folders = [(chain[shared:] or chain[-1:] or [""])[0] for chain in chains]
    if "folders" in corpus.layouts:
        corpus.layouts.remove("folders")
        corpus.layouts.add("a folder per speaker or word" if any(folders) else "flat folder")
    return [replace(u, speaker=u.speaker or f, label=u.label or f) for u, f in zip(utterances, folders, strict=True)]


def _folder(corpus: Corpus, folder: Path) -> list[Utterance]:
    files, folders = listing(folder)
    named = {path.name.lower(): path for path in files + folders}
    if scp := named.get("mix.scp") or named.get("wav.scp"):
        return read_kaldi(corpus, scp)
    mix = named.get("mix") or named.get("mix_clean") or named.get("mix_both")
    if mix and "s1" in named and "s2" in named:
        return _mixtures(corpus, mix, [path for name, path in named.items() if re.fullmatch(r"s\d", name)])
    if "in_tacotron" in named and "out_tacotron" in named:
        return read_tacotron_dump(corpus, folder)
    if "txt" in named and (wavs := named.get("wav48_silence_trimmed") or named.get("wav48")):
        return _vctk(corpus, wavs, named["txt"])
    if found := find_tables(corpus, folder, files):
        return found

    found = _loose(corpus, files)
    if "org" in named and "norm" in named and any(named["org"].glob("*/out_tacotron")):
        folders.remove(named["norm"])  # the same utterances twice
    if noise := named.get("_background_noise_"):
        folders.remove(noise)
        corpus.noise += [Utterance(path.stem, path) for path in audio_under(noise)]
    has_splits = any(split_of(child.name) == "train" for child in folders)  # else "test" is somebody's keyword
    for child in folders:
        split = split_of(child.name) if has_splits else ""
        found += [replace(u, split=split) if split else u for u in _folder(corpus, child)]
    for split, name in (("valid", "validation_list.txt"), ("test", "testing_list.txt")):
        if name in named:
            lines = filter(None, (nfc(line.strip()).replace("\\", "/") for line in read_lines(named[name])))
            listed = {(folder / line).with_suffix("") for line in lines}
            found = [replace(u, split=split) if Path(nfc(str(u.path))).with_suffix("") in listed else u for u in found]
    return found


def _transcript(corpus: Corpus, path: Path | None) -> str:
    try:
        return tidy(" ".join(read_lines(path))) if path else ""
    except InputError as error:
        corpus.skipped.append(str(error))
        return ""


def _loose(corpus: Corpus, files: list[Path]) -> list[Utterance]:
    """Audio files, with whatever their names and the files beside them tell."""
    named = {nfc(path.name).lower(): path for path in files}
    chapter = {
        key: (f"{path}:{n}", text)
        for path in files
        if path.name.endswith(".trans.txt")
        for key, (n, text) in read_pairs(path).items()
    }
    found, beside = [], set()
    for path in filter(is_audio, files):
        stem, speaker, text, layout = nfc(path.stem), "", "", "folders"
        texts = [named[name] for ending in TRANSCRIPT_ENDINGS if (name := stem.lower() + ending) in named]
        if texts:
            text, layout = _transcript(corpus, texts[0]), "audio with transcripts beside it"
            beside.update(texts)
        if re.fullmatch(r"\d+-\d+-\d+", stem) and chapter:
            speaker = stem.split("-")[0]
            text = tidy(chapter.get(stem, ("", ""))[1])
            layout = "LibriSpeech"
        elif re.fullmatch(r"\d+(_\d+){3}", stem) and texts and texts[0].name.endswith(".normalized.txt"):
            speaker, layout = stem.split("_")[0], "LibriTTS"
        elif "_nohash_" in stem:
            speaker, layout = stem.split("_nohash_")[0], "Speech Commands"
        found.append(replace(corpus.found(path, layout), speaker=speaker, text=text))
    stems = {nfc(u.path.stem) for u in found}
    orphans = [f"{where} ({key})" for key, (where, _) in chapter.items() if key not in stems]
    if beside:
        spare = re.compile(r"\.original\.txt$|^(readme|licen[sc]e|copying|credits)")
        transcripts = [p for name, p in named.items() if name.endswith(TRANSCRIPT_ENDINGS) and not spare.search(name)]
        orphans += [str(path) for path in transcripts if path not in beside]
    corpus.orphans += orphans
    return found


def _vctk(corpus: Corpus, wavs: Path, texts: Path) -> list[Utterance]:
    transcripts = {path.stem: path for path in sorted(texts.glob("*/[!.]*.txt"))}
    takes: dict[str, Path] = {}
    for path in audio_under(wavs):
        takes.setdefault(re.sub(r"_mic\d$", "", path.stem), path)  # the second microphone is the same speech again
    corpus.orphans += [str(path) for key, path in transcripts.items() if key not in takes]
    return [
        replace(corpus.found(path, "VCTK"), speaker=path.parent.name, text=_transcript(corpus, transcripts.get(key)))
        for key, path in takes.items()
    ]


def _mixtures(corpus: Corpus, mix: Path, source_folders: list[Path]) -> list[Utterance]:
    finders, found = [Finder(folder) for folder in source_folders], []
    for path in audio_under(mix):
        sources = [finder.find(path.relative_to(mix).as_posix(), str(path)) for finder in finders]
        if all(sources):
            found.append(replace(corpus.found(path, "ready mixtures"), sources=tuple(filter(None, sources))))
        else:
            corpus.skipped.append(f"{path}: no source of that name in {source_folders[sources.index(None)]}")
    return found
