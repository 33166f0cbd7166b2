"""The manual's examples run, today's and those of each release, and its links lead somewhere."""

import re
import shutil
from pathlib import Path

import pytest

from gradmend.diagnose import causes
from tests.commands import python
from tests.diagnose.forking import Server

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
# The examples of these fail on purpose. The tests of each cause, and of `fix`, run them.
BROKEN = ("causes.md", "fix.md")


def programs():
    """A page's examples build on each other, so each page is one program."""
    for page in PAGES:
        examples = re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)
        if examples and page.name not in BROKEN and page.parent.name != "internals":
            yield pytest.param("\n".join(examples), id=page.stem)
    for release in sorted(Path(__file__).parent.glob("*.txt")):
        _, *parts = re.split(r"^### (\S+)\n", release.read_text("utf-8"), flags=re.MULTILINE)
        for name, program in zip(parts[::2], parts[1::2], strict=True):
            yield pytest.param(program, id=f"{release.stem}-{name}")


@pytest.fixture(scope="module")
def server():
    running = Server("tensorflow", "keras", "torch", "jax", KERAS_BACKEND="tensorflow")
    yield running
    running.close()


@pytest.mark.slow
@pytest.mark.parametrize("program", list(programs()))
def test_the_examples_run(server, tmp_path, program):
    result = server.run(tmp_path, program, watched=False)
    assert result.status == 0, result.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text("utf-8"), flags=re.DOTALL)
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        file, _, anchor = link.partition("#")
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link


def test_troubleshooting_leads_to_every_cause():
    page = (ROOT / "docs" / "troubleshooting.md").read_text("utf-8")
    assert [name for name in causes.names() if f"causes.md#{name})" not in page] == []


@pytest.mark.slow
def test_the_session_in_the_readme_is_real(tmp_path):
    shutil.copy(ROOT / "examples" / "smoothing.py", tmp_path)
    session = re.findall(r"```console\n(.*?)```", PAGES[0].read_text("utf-8"), re.DOTALL)[0]
    for command, *shown in (part.splitlines() for part in re.split(r"^\$ ", session, flags=re.MULTILINE)[1:]):
        done = python(tmp_path, *command.replace("gradmend", "-m gradmend").removeprefix("python").split())
        # A trained loss differs in its last digits from processor to processor.
        printed = re.sub(r"(loss: 0\.0)\d+", r"\g<1>07", done.stdout + done.stderr).splitlines()
        assert [line for line in shown if line != "..." and line not in printed] == [], printed
