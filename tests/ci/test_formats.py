import json

import pytest

from gradmend.ci import entries, github, sarif
from gradmend.diagnose.flow import Position
from gradmend.diagnose.report import Finding, Report
from tests.commands import gradmend

LINE = "é = round(w)"
SCRIPT = """\
import os
import jax
import jax.numpy as jnp

def loss(params):
    return jnp.round(params["head"]).sum() + params["body"].sum()

print("the script's own output", end="")
os.chdir("..")
for step in range(1000):
    jax.grad(loss)({"head": jnp.ones(2), "body": jnp.ones(2)})
"""


@pytest.fixture
def found(tmp_path):
    file = tmp_path / "a, b: c%" / "train.py"
    file.parent.mkdir()
    file.write_text(LINE, encoding="utf-8")
    place = Position(str(file), 1, "", 5, 1, 13)
    cut = Finding("discrete-op", (place,), "100% lost\n::error::injected", "use a surrogate", excerpt=[(1, LINE)])
    note = Finding("softmax-twice", (Position("<stdin>", 2),), "twice", "drop one")
    return list(entries.of(Report(findings=[cut], notes=[note], gaps=["a hook is missing"])))


def test_annotations_keep_the_users_text_as_text(found, tmp_path):
    assert github.render(found, tmp_path.resolve()).splitlines() == [
        "::error file=a%2C b%3A c%25/train.py,line=1,col=5,endColumn=13,title=gradmend (discrete-op)"
        "::100%25 lost%0A::error::injected%0Ahelp: use a surrogate",
        "::notice title=gradmend (softmax-twice)::twice%0Ahelp: drop one",
        "::warning title=gradmend (not-checked)::a hook is missing",
    ]


def test_sarif_gives_rules_regions_and_gaps(found, tmp_path):
    (run,) = json.loads(sarif.render(found, tmp_path.resolve()))["runs"]
    assert [rule["id"] for rule in run["tool"]["driver"]["rules"]] == ["discrete-op", "softmax-twice"]
    assert [(each["ruleId"], each["level"]) for each in run["results"]] == [
        ("discrete-op", "error"),
        ("softmax-twice", "note"),
    ]
    assert run["results"][0]["locations"][0]["physicalLocation"] == {
        "artifactLocation": {"uri": "a%2C%20b%3A%20c%25/train.py", "uriBaseId": "SRCROOT"},
        "region": {"startLine": 1, "startColumn": 5, "endColumn": 13},
    }
    assert run["invocations"][0]["executionSuccessful"] is False


def test_the_table_chooses_the_format_and_sarif_has_stdout_to_itself(tmp_path):
    (tmp_path / ".git").mkdir()
    (tmp_path / "pyproject.toml").write_text('[tool.gradmend]\nformat = "sarif"\nsteps = 3\n')
    (tmp_path / "src").mkdir()
    (tmp_path / "src" / "train.py").write_text(SCRIPT)
    done = gradmend(tmp_path / "src", "run", "--json", "report.json", "train.py")
    (result,) = json.loads(done.stdout)["runs"][0]["results"]
    place = result["locations"][0]["physicalLocation"]
    assert (done.returncode, place["artifactLocation"]["uri"], place["region"]["startLine"]) == (1, "src/train.py", 6)
    assert "the script's own output" in done.stderr
    assert json.loads((tmp_path / "src" / "report.json").read_text())["steps"] == 3


def test_an_annotation_starts_its_own_line(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    done = gradmend(tmp_path, "run", "--steps", "2", "--format", "github", "train.py")
    own, annotation = done.stdout.splitlines()
    assert own == "the script's own output"
    assert annotation.startswith("::error file=train.py,line=6,col=12,")
