import ast
import importlib.util
import inspect
import pkgutil
import re

import pytest
import surface
import torch
from conftest import ROOT

from minispeech.convert import Converter
from minispeech.encode import UnitEncoder
from minispeech.models.dfsmn import DFSMN
from minispeech.models.tacotron import PRESETS, Tacotron2
from minispeech.separate import Separator
from minispeech.spot import Detector
from minispeech.synthesize import Synthesizer
from minispeech.trainer import Trainer
from minispeech.vocode import Vocoder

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
    things += [Synthesizer(trained("tacotron")), Detector(trained("kws")), Vocoder(), Converter(trained("vc"))]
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


def used_names(source):
    """Each (module, name) of the package that `source` imports, or reaches through a module with a dot."""
    tree, modules = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("minispeech") for alias in node.names), "use `from ... import`"
        if isinstance(node, ast.ImportFrom) and node.module.startswith("minispeech"):
            parent = importlib.import_module(node.module)
            for alias in node.names:
                if hasattr(parent, "__path__") and importlib.util.find_spec(f"{node.module}.{alias.name}"):
                    modules[alias.asname or alias.name] = importlib.import_module(f"{node.module}.{alias.name}")
                else:
                    yield parent, alias.name
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id in modules:
            yield modules[node.value.id], node.attr


def private_names(source):
    used = used_names(source)
    return sorted({f"{module.__name__}.{name}" for module, name in used if name not in getattr(module, "__all__", ())})


@pytest.mark.parametrize("script", sorted(ROOT.glob("train_*.py")), ids=lambda path: path.stem)
def test_a_script_uses_only_public_names(script):
    assert private_names(script.read_text("utf-8")) == []


def test_private_names_are_noticed():
    source = "from minispeech import flags\nfrom minispeech.optim import SOAP\nflags.parse, flags.MAX_WORKERS"
    assert private_names(source) == ["minispeech.flags.MAX_WORKERS", "minispeech.optim.SOAP"]


def test_every_public_function_and_class_has_a_docstring():
    bare = []
    for name, _ in surface.names():
        value = pkgutil.resolve_name(name)
        is_documentable = inspect.isroutine(value) or inspect.isclass(value) or isinstance(value, property)
        if is_documentable and not (value.__doc__ or "").strip():
            bare.append(name)
    assert bare == []
