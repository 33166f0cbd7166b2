"""The kappa and custom-gradient examples fail as they are written, and work once mended."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(("name", "message"), [("kappa", "No gradients provided"), ("custom_gradient", "gradients")])
def test_the_broken_script_fails(name, message):
    with pytest.raises(ValueError, match=message):
        runpy.run_path(str(EXAMPLES / f"{name}_broken.py"))


@pytest.mark.slow
def test_the_mended_kappa_trains(capsys):
    runpy.run_path(str(EXAMPLES / "kappa_mended.py"))
    assert float(capsys.readouterr().out.split()[-1]) > 0.75


def test_the_mended_gradient_is_the_one_worked_by_hand(capsys):
    runpy.run_path(str(EXAMPLES / "custom_gradient_mended.py"))
    assert capsys.readouterr().out.splitlines() == ["in a session: [20. 28.]", "eagerly: [20. 28.]"]
