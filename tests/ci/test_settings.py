import pytest

from gradmend.diagnose import ignoring, settings
from tests.commands import gradmend


@pytest.mark.parametrize(
    ("pattern", "name", "matches"),
    [
        ("backbone.*", "backbone.0.weight", True),
        ("backbone.*", "model.backbone.0.weight", True),
        ("backbone.*", "my_backbone.0.weight", False),
        ("pooler", "bert.pooler.dense.weight", True),
        ("*.bias", "head.bias", True),
        ("*.bias", "head.weight", False),
        ("dense/*", "sequential/dense/kernel", True),
        ("dense", "sequential/dense_1/kernel", False),
        ("w", "w:0", True),
        ("w", "w2", False),
        ("params['frozen']", "params['frozen']['w']", True),
        ("frozen", "params['frozen']['w']", True),
        ("layers[0]", "params.layers[0].w", True),
        ("layers[0]", "params.layers[1].w", False),
        ("unused", "unused.weight", False),
        ("unused.*", "unused.weight", True),
    ],
)
def test_a_pattern_matches_whole_parts_of_a_name(pattern, name, matches):
    assert ignoring.kept([name], ignoring.validated([pattern])) == ([] if matches else [name])


@pytest.mark.parametrize("entry", ["unsued", "discrete_op", "no-such-cause", ""])
def test_a_misspelt_cause_is_not_taken_for_a_pattern(entry):
    with pytest.raises(ValueError, match="is not a cause"):
        ignoring.validated([entry])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_the_nearest_table_holds(tmp_path, encoding):
    (tmp_path / "a" / "b").mkdir(parents=True)
    table = '[tool.gradmend]\r\nignore = ["unused", "é.*"]\r\nsteps = 7\r\nformat = "sarif"\r\n'
    (tmp_path / "pyproject.toml").write_bytes(table.encode(encoding))
    (tmp_path / "a" / "pyproject.toml").write_text('[project]\ndependencies = ["gradmend"]\n')
    (tmp_path / "a" / "b" / "pyproject.toml").write_text("not toml, and about something else")
    assert settings.load(tmp_path / "a" / "b" / "train.py") == ({"unused", "é.*"}, 7, "sarif")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("ignores = []", "no setting 'ignores'"),
        ('ignore = "unused"', "must be a list of strings"),
        ('ignore = ["unsued"]', "'unsued' is not a cause"),
        ("steps = true", "whole number"),
        ("steps = 0", "whole number"),
        ('format = "xml"', "one of text, github, sarif, json"),
        ("steps =", "line 2"),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(tmp_path, line, message):
    (tmp_path / "pyproject.toml").write_text(f"[tool.gradmend]\n{line}\n")
    with pytest.raises(settings.SettingsError, match=rf"pyproject\.toml: .*{message}"):
        settings.load(tmp_path)


def test_a_wrong_setting_runs_nothing(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[tool.gradmend]\nsteps = 0\n")
    (tmp_path / "train.py").write_text("print('ran')\n")
    done = gradmend(tmp_path, "run", "train.py")
    assert (done.returncode, done.stdout) == (2, "")
    assert "whole number" in done.stderr
