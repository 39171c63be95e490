import inspect
import re
import shutil
import subprocess
import sys

import pytest
import torch
from conftest import ROOT

from minispeech.models import dfsmn, diffspeech, tacotron

close = torch.testing.assert_close


@pytest.mark.parametrize("name", ["cpc", "dcnet", "dfsmn", "tacotron", "diffspeech", "vocoder", "vc"])
def test_a_model_file_runs_its_example_alone(name, tmp_path):
    shutil.copy(ROOT / f"minispeech/models/{name}.py", tmp_path)
    code = f"import sys; sys.modules['minispeech'] = None; import doctest, {name}; print(*doctest.testmod({name}))"
    result = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert result.stdout.split()[0] == "0" and int(result.stdout.split()[1]) >= 4, result.stdout


@pytest.mark.parametrize("path", sorted(ROOT.glob("minispeech/models/[!_]*.py")), ids=lambda path: path.stem)
def test_a_model_file_imports_only_torch_and_the_standard_library(path):
    imported = set(re.findall(r"^\s*(?:import (\w+)|from (\w*)[\w.]* import )", path.read_text("utf-8"), re.MULTILINE))
    assert {plain or source for plain, source in imported} - sys.stdlib_module_names == {"torch"}


def test_paper_presets_have_upstreams_parameter_counts():
    def count(model):
        return sum(p.numel() for p in model.parameters())

    with torch.device("meta"):
        assert count(dfsmn.DFSMN(**dfsmn.PRESETS["paper"])) == 122_569
        assert round(count(tacotron.Tacotron2(52, 101)) / 1e6, 2) == 26.45
        assert round(count(diffspeech.DiffNet()) / 1e6, 2) == 15.09
    assert count(dfsmn.DFSMN(n_classes=41, **dfsmn.PRESETS["small"])) < 600_000


def test_the_two_copies_of_the_aligner_have_not_drifted():
    shared = "Aligner cepstra_with_slopes gaussian_log_density monotonic_path relative_positions shifted take"
    for name in shared.split():
        assert inspect.getsource(getattr(tacotron, name)) == inspect.getsource(getattr(diffspeech, name))
