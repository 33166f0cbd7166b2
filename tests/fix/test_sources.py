"""Reading and writing the user's files."""

import os
import subprocess

import numpy as np
import pytest

from gradmend.fix.sources import SourceError, SourceFile, write_all


def source(path, data=b"x = 1\n"):
    path.write_bytes(data)
    return SourceFile.read(path)


@pytest.mark.parametrize(
    "data",
    [b"\xef\xbb\xbfx = 1\r\n", b"# coding: latin-1\nx = 1  # caf\xe9\n", b"x = 1\ry = 3\r", "x = 1  # \u00e9".encode()],
)
def test_only_the_edit_changes_and_git_takes_the_diff(tmp_path, monkeypatch, data):
    monkeypatch.chdir(tmp_path)
    path, expected = tmp_path / "my model.py", data.replace(b"x = 1", b"x = 2")
    file = source(path, data)
    text = file.text.replace("x = 1", "x = 2")
    subprocess.run(["git", "apply", "--whitespace=nowarn"], input=file.diff(text), check=True)
    assert path.read_bytes() == expected
    path.write_bytes(data)
    path.chmod(0o750)
    write_all({file: text})
    assert path.read_bytes() == expected and path.stat().st_mode & 0o777 == 0o750
    assert os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize("text", ["x = 1234\n", "x=2\n"])
@pytest.mark.parametrize("is_linked", [False, True])
def test_links_and_extended_attributes_stay(tmp_path, text, is_linked):
    file = source(tmp_path / "a.py")
    other = tmp_path / "b.py"
    other.hardlink_to(file.path) if is_linked else other.symlink_to(file.path)
    os.setxattr(file.path, "user.origin", b"lab")
    write_all({file: text})
    assert other.read_text() == text and other.samefile(file.path)
    assert os.getxattr(file.path, "user.origin") == b"lab"


def test_no_file_is_written_if_one_has_changed(tmp_path):
    first, second = source(tmp_path / "a.py"), source(tmp_path / "b.py")
    second.path.write_text("x = 3\n")
    with pytest.raises(SourceError, match=r"b\.py changed"):
        write_all({first: "x = 2\n", second: "x = 2\n"})
    assert (first.path.read_text(), second.path.read_text()) == ("x = 1\n", "x = 3\n")
    assert sorted(os.listdir(tmp_path)) == ["a.py", "b.py"]


def test_an_interrupt_between_two_files_is_rolled_back(tmp_path, monkeypatch):
    first, second = source(tmp_path / "a.py"), source(tmp_path / "b.py")
    (tmp_path / "link.py").hardlink_to((linked := source(tmp_path / "c.py")).path)
    replace = os.replace

    def interrupted(old, new):
        if new == second.path:
            raise KeyboardInterrupt
        replace(old, new)

    monkeypatch.setattr(os, "replace", interrupted)
    with pytest.raises(KeyboardInterrupt):
        write_all({first: "x = 2\n", linked: "x = 234\n", second: "x = 2\n"})
    assert first.path.read_text() == second.path.read_text() == linked.path.read_text() == "x = 1\n"


def test_read_only_files_installed_packages_and_wrong_encodings_are_refused(tmp_path):
    file = source(tmp_path / "a.py")
    file.path.chmod(0o444)
    with pytest.raises(SourceError, match="read-only"):
        write_all({file: "x = 2\n"})
    with pytest.raises(SourceError, match="installed package"):
        SourceFile.read(type(tmp_path)(np.__file__))
    with pytest.raises(SourceError, match="not in UTF-8"):
        source(tmp_path / "b.py", b"x = 1\ny = 2\nz = '\xe9'\n")
