import ast
import re

import pytest
import surface
import torch
from conftest import ROOT

from minispeech.encode import UnitEncoder
from minispeech.models.dfsmn import DFSMN
from minispeech.models.tacotron import PRESETS, Tacotron2
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer
from minispeech.trainer import Trainer

# A module imports only from its own layer and those before it.
LAYERS = [
    "__init__ checkpoint errors training",
    "audio endpoints features text metrics models optim pictures",
    "data",
    "trainer upstream encode separate synthesize vocode convert spot export plot",
    "arguments recipes machine flags script cli __main__",
]


def test_the_public_names_and_flags_are_the_promised_ones():
    assert surface.surface() == surface.promised(), "if the change only adds, run python tests/surface.py"


def test_the_public_attributes_exist(trained, tmp_path):
    model = DFSMN()
    trainer = Trainer(model, torch.optim.SGD(model.parameters()), out=tmp_path, steps=1)
    trainer.close()
    things = [trainer, model, Tacotron2(**PRESETS["small"]), UnitEncoder(trained("cpc")), Separator(trained("dcnet"))]
    things += [Synthesizer(trained("tacotron")), Detector(trained("kws"))]
    page = (ROOT / "docs/extending.md").read_text("utf-8")
    for thing in things:
        (row,) = re.findall(rf"^\| `{type(thing).__name__}` \|(.*)", page, re.MULTILINE)
        assert all(hasattr(thing, name) for name in re.findall(r"`(\w+)`", row))


@pytest.mark.parametrize("new", ["a b= *c=", "a= b= c=", "a b= d= *c= *e="])
def test_an_addition_keeps_the_promise(new):
    assert surface.keeps("a b= *c=".split(), new.split())


@pytest.mark.parametrize("new", ["a b=", "b= a *c=", "a b *c=", "a *b= *c=", "a b= *c= *d"])
def test_a_removal_a_move_or_a_new_demand_breaks_it(new):
    assert not surface.keeps("a b= *c=".split(), new.split())


def test_imports_run_one_way():
    layer = {name: index for index, names in enumerate(LAYERS) for name in names.split()} | {"__version__": 0}
    for path in (ROOT / "minispeech").rglob("*.py"):
        parts = path.relative_to(ROOT / "minispeech").with_suffix("").parts
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.level == len(parts):
                for name in [node.module] if node.module else [alias.name for alias in node.names]:
                    assert layer[name.split(".")[0]] <= layer[parts[0]], f"{path.name} imports {name}"
