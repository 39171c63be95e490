import argparse
import importlib
import io
import re
import shlex
import shutil
import sys

import numpy as np
import pytest
from conftest import ROOT

from minispeech import audio
from minispeech.export.piper import OLDEST_TORCH

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "minispeech/weights/README.md"]
PAGES += sorted(ROOT.glob("docs/*.md"))
RELEASES = {  # each one's checkpoints, by the run folders that its programs name
    ROOT / "tests/checkpoints/format-1": dict(cpc="cpc", dcnet="dcnet", tts="diffspeech", kws="kws"),
    ROOT / "tests/checkpoints/version-0.2.0": dict(dcnet="dcnet", tts="diffspeech", kws="kws", vc="vc"),
    ROOT / "tests/checkpoints/version-0.3.0": dict(tts="fastspeech", kws="wake"),
}


def blocks(text, language):
    return re.findall(rf"```{language}\n(.*?)```", text, re.DOTALL)


def run_python(page, checkpoints, speech, folder, capsys):
    """Each of the page's programs must run, and give something: a line, a file, or arrays."""
    for task, path in checkpoints.items():
        (folder / "runs" / task).mkdir(parents=True)
        shutil.copy(path, folder / "runs" / task / "best.pt")
    audio.write(folder / "speech.wav", speech, 16000)
    for program in blocks(page.read_text("utf-8"), "python"):
        capsys.readouterr()
        files, names = set(folder.rglob("*")), {}
        exec(program, names)
        arrays = [value for value in names.values() if isinstance(value, np.ndarray)]
        assert capsys.readouterr().out or set(folder.rglob("*")) > files or arrays, program
        assert all(np.isfinite(array).all() and array.any() for array in arrays), program
    for path in folder.glob("*.wav"):
        assert audio.read(path)[0].any(), path


@pytest.mark.parametrize(
    "page", [page for page in PAGES if "```python" in page.read_text("utf-8")], ids=lambda page: page.stem
)
def test_a_pages_programs_run(page, trained, speech, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    models = {task: task for task in ("cpc", "dcnet", "kws", "vocoder", "vc")} | {"tts": "diffspeech"}
    used = {task: trained(model) for task, model in models.items() if f'"runs/{task}/' in page.read_text("utf-8")}
    run_python(page, used, speech, tmp_path, capsys)


@pytest.mark.parametrize("release", RELEASES, ids=lambda folder: folder.name)
def test_a_releases_programs_run_on_its_checkpoints(release, speech, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    checkpoints = {task: release / f"{model}.pt" for task, model in RELEASES[release].items()}
    run_python(release / "documented.md", checkpoints, speech, tmp_path, capsys)


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def commands(text):
    """The shell lines that run this project, as (module, arguments). Launchers and pipes are cut off."""
    for block in blocks(text, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^|[| ] ?)(minispeech|train_\w+)(?:\.py)?( [^|#]*|$)", line):
                yield found[1].replace("minispeech", "minispeech.__main__"), shlex.split(found[2])


TEXTS = {f"{page.parent.name}/{page.stem}": page.read_text("utf-8") for page in PAGES}
for release in RELEASES:
    for section in (release / "documented.md").read_text("utf-8").split("\n## "):
        TEXTS[f"{release.name}/{section.split()[0]}"] = section
# The manual and the newest release often give the same commands, which need to run only once.
PAGE_OF_COMMANDS = {repr([*commands(text)]): page for page, text in TEXTS.items() if any(commands(text))}


@pytest.mark.parametrize("page", PAGE_OF_COMMANDS.values())
def test_a_pages_commands_run(page, light_bundle, corpus, speech, tmp_path, monkeypatch, capfdbinary):
    if page.endswith("piper"):
        pytest.importorskip("torch", OLDEST_TORCH)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("train_dcnet.VALID_BATCHES", 1)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(bytes(32000))))
    for name in ("CORPUS/NAME", "TEST_CORPUS/NAME", "LJSpeech-1.1", "LibriSpeech/train-clean-100/a", "recordings"):
        shutil.copytree(corpus / "v1", name)
    for name in ("CORPUS/b", "TEST_CORPUS/b", "LibriSpeech/train-clean-100/b", "NEW_VOICE"):
        shutil.copytree(corpus / "v2", name)
    for name in ("ARCTIC", "LIBRISPEECH", "VOICES", "COMMANDS", "TEST_CLEAN", "COMMON_VOICE", "TEN_VOICES", "PHRASES"):
        shutil.copytree(corpus / "v4", name)
    for name in ("ESC10", "words/computer", "words/smart mirror", "test_words/computer", "noise", "mistakes"):
        shutil.copytree(corpus / "v3/wavs", name, ignore=shutil.ignore_patterns("00[2-9].wav"))
    for name in ("speech", "meeting", "recording"):
        audio.write(f"{name}.wav", speech, 16000)
    items = [f"{v}/wavs/000 {t} {t + 0.1} {p} l r {v}" for v in ("NAME", "b") for p, t in (("a", 0.1), ("b", 0.5))]
    (tmp_path / "test.item").write_text("\n".join(items))
    if "train_kws" not in TEXTS[page]:
        (tmp_path / "runs/kws").mkdir(parents=True)
        shutil.copy(ROOT / "tests/checkpoints/version-0.2.0/kws.pt", "runs/kws/best.pt")

    for module, arguments in commands(TEXTS[page]):
        training = module.startswith("train_")
        brief = ["--steps", "1", "--workers", "0"] + ["--valid-batches", "1"] * module.startswith("train_kws")
        try:
            importlib.import_module(module).main(arguments + brief * training)
        except SystemExit:  # the demo corpus has only some of the letters
            told = capfdbinary.readouterr().err.decode()
            assert "left out what the model cannot read" in told, told
        else:
            assert (b"use it: " in capfdbinary.readouterr().err) == training


def test_the_benchmarks_take_the_flags_that_the_docs_give_them(monkeypatch):
    """Running them takes minutes, so each is stopped once it has read its command line."""
    parse_args = argparse.ArgumentParser.parse_args

    def parse_and_stop(parser, argv=None):
        parse_args(parser, argv)
        raise StopIteration

    monkeypatch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
    lines = [line for page in PAGES for line in re.findall(r"python -m (benchmarks\.[^`\n]+)", page.read_text("utf-8"))]
    assert lines
    for line in lines:
        monkeypatch.setattr(sys, "argv", line.replace("cuda", "cpu").split())
        with pytest.raises(StopIteration):
            importlib.import_module(sys.argv[0]).main()
