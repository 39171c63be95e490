import re
import shutil

import pytest
from conftest import ROOT

from minispeech import audio

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page, task, model",
    [("units", "cpc", "cpc"), ("separation", "dcnet", "dcnet"), ("tts", "tts", "diffspeech"), ("kws", "kws", "kws")],
)
def test_a_pages_python_example_runs(page, task, model, trained, speech, tmp_path, monkeypatch):
    shutil.copytree(trained(model).parent, tmp_path / "runs" / task)
    audio.write(tmp_path / "speech.wav", speech, 16000)
    monkeypatch.chdir(tmp_path)
    (example,) = re.findall(r"```python\n(.*?)```", (ROOT / f"docs/{page}.md").read_text("utf-8"), re.DOTALL)
    exec(example, {})


def test_links_lead_somewhere():
    for page in PAGES:
        for target, anchor in re.findall(r"\]\(([^)#]+)#?([^)]*)\)", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
            if anchor:
                assert f"# {anchor.replace('-', ' ')}\n" in (page.parent / target).read_text("utf-8").lower()
