import argparse
import importlib
import io
import re
import shlex
import shutil
import sys

import pytest
from conftest import ROOT

from minispeech import audio

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", ROOT / "minispeech/weights/README.md"]
PAGES += sorted(ROOT.glob("docs/*.md"))
FIRST_RELEASE = ROOT / "tests/checkpoints/format-1"


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text("utf-8"), re.DOTALL)


@pytest.mark.parametrize(
    "page, task, model",
    [
        ("units", "cpc", "cpc"),
        ("separation", "dcnet", "dcnet"),
        ("tts", "tts", "diffspeech"),
        ("kws", "kws", "kws"),
        ("vocoder", "vocoder", "vocoder"),
        ("conversion", "vc", "vc"),
        ("extending", "cpc", "cpc"),
    ],
)
def test_a_pages_python_example_runs(page, task, model, trained, speech, tmp_path, monkeypatch):
    shutil.copytree(trained(model).parent, tmp_path / "runs" / task)
    audio.write(tmp_path / "speech.wav", speech, 16000)
    monkeypatch.chdir(tmp_path)
    (example,) = blocks(ROOT / f"docs/{page}.md", "python")
    exec(example, {})


def test_the_first_releases_examples_run_on_its_checkpoints(speech, tmp_path, monkeypatch):
    for task, model in dict(cpc="cpc", dcnet="dcnet", tts="diffspeech", kws="kws").items():
        (tmp_path / "runs" / task).mkdir(parents=True)
        shutil.copy(FIRST_RELEASE / f"{model}.pt", tmp_path / "runs" / task / "best.pt")
    audio.write(tmp_path / "speech.wav", speech, 16000)
    monkeypatch.chdir(tmp_path)
    for example in blocks(FIRST_RELEASE / "documented.md", "python"):
        exec(example, {})
    assert (tmp_path / "said.wav").exists() and (tmp_path / "runs/mine/best.pt").exists()


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\((?!https?:)([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", (page.parent / target).read_text("utf-8").lower(), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", heading).replace(" ", "-") for heading in headings]


def commands(page):
    """The page's shell lines that run this project, as (module, arguments). Launchers and pipes are cut off."""
    for block in blocks(page, "sh"):
        for line in block.replace("\\\n", " ").splitlines():
            if found := re.search(r"(?:^|[| ] ?)(minispeech|train_\w+)(?:\.py)?( .*|$)", line):
                yield found[1].replace("minispeech", "minispeech.__main__"), shlex.split(found[2])


@pytest.mark.parametrize(
    "page",
    [page for page in [*PAGES, FIRST_RELEASE / "documented.md"] if any(commands(page))],
    ids=lambda page: f"{page.parent.name}/{page.stem}",
)
def test_a_pages_commands_run(page, corpus, speech, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(bytes(32000))))
    for name in ("CORPUS/NAME", "TEST_CORPUS/NAME", "LJSpeech-1.1", "LibriSpeech/train-clean-100/a", "recordings"):
        shutil.copytree(corpus / "v1", name)
    for name in ("CORPUS/b", "TEST_CORPUS/b", "LibriSpeech/train-clean-100/b", "NEW_VOICE"):
        shutil.copytree(corpus / "v2", name)
    for name in ("ARCTIC", "LIBRISPEECH", "VOICES", "COMMANDS"):
        shutil.copytree(corpus / "v4", name)
    for name in ("ESC10", "words/computer", "words/smart mirror", "test_words/computer", "noise", "mistakes"):
        shutil.copytree(corpus / "v3/wavs", name, ignore=shutil.ignore_patterns("00[2-9].wav"))
    for name in ("speech", "meeting", "recording"):
        audio.write(f"{name}.wav", speech, 16000)
    items = [f"{v}/wavs/000 {t} {t + 0.1} {p} l r {v}" for v in ("NAME", "b") for p, t in (("a", 0.1), ("b", 0.5))]
    (tmp_path / "test.item").write_text("\n".join(items))
    for module, arguments in commands(page):
        training = module.startswith("train_")
        importlib.import_module(module).main(arguments + ["--steps", "1", "--workers", "0"] * training)
        assert ("use it: " in capsys.readouterr().err) == training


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
