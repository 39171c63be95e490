"""Every model still computes what it did in 0.1.0, and makes its parameters and random draws in the same order."""

import json

import pins
import pytest

RECORDED = json.loads(pins.RECORD.read_text())


def differences(found, recorded):
    def agrees(name):
        (shape, *numbers), (old_shape, *old_numbers) = found[name], recorded[name]
        return shape == old_shape and numbers == pytest.approx(old_numbers, abs=1e-3 * old_numbers[0] + 1e-6)

    assert found.keys() == recorded.keys()
    return {name: (found[name], recorded[name]) for name in recorded if not agrees(name)}


@pytest.mark.parametrize("case", pins.CASES)
def test_a_model_computes_what_it_did(case):
    found, recorded = pins.measure(case), RECORDED[case]
    assert found["order"] == recorded["order"], "optimiser state is saved by position, and weights by key"
    assert not differences(found["evaluation"], recorded["evaluation"])
    if differences(dict(draws=pins.draws()), dict(draws=RECORDED["draws"])):
        pytest.skip("this build of torch draws other random numbers, so only evaluation was compared")
    assert not differences(found["first weights"], recorded["first weights"])
    assert not differences(found["training"], recorded["training"])
