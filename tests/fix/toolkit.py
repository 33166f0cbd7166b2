"""Applies repairs to text with no run, and mends scripts in a worker that several tests share."""

import re
import textwrap
import time
from pathlib import Path

from gradmend.diagnose.flow import Position
from gradmend.diagnose.report import Finding
from gradmend.fix import repairs
from gradmend.fix.loop import Mender
from gradmend.fix.project import Project
from gradmend.fix.repairs.site import Site
from gradmend.fix.syntax import Document
from gradmend.fix.trials.meter import Measurement, Request, Source
from gradmend.fix.trials.runner import Trials

CASES = Path(__file__).parents[1] / "cases"
MARK = re.compile(r"[ \t]*# <- ([a-z|-]+)!?[ \t]*(?=\r|$)", re.MULTILINE)


def patches(marked, gradients=(None,)):
    """What the repairs propose for the first marked line."""
    lines = re.split(r"\r\n|\r|\n", marked)
    line, mark = next((number, mark) for number, text in enumerate(lines, 1) if (mark := MARK.search(text)))
    document = Document(Path(__file__), MARK.sub("", marked))
    finding = Finding(mark[1].split("|")[0], (Position(__file__, line),), "", "")
    sources = {place: Source(gradient, 1.0) for place, gradient in enumerate(gradients)}
    measured = Measurement([Request(1.0, 1.0, 1e-7, sources, 0, [])])
    return list(repairs.propose(Site(finding, lambda _: document, lambda: measured, lambda _: None, True)))


def write(folder, text, name="train.py"):
    (folder / name).write_text(MARK.sub("", textwrap.dedent(text)))
    return folder / name


def mend(worker, script, approximate=False):
    return Mender(Project(script, time.time_ns()), Trials(worker, script, [], 50, lambda _: None), lambda _: None).mend(
        approximate
    )


def added(script, outcome):
    """The lines that the proved patch adds, stripped."""
    assert outcome.mended and not outcome.mended.blocking, [why for _, why in outcome.rejected]
    before = {line.strip() for line in script.read_text().splitlines()}
    return [line.strip() for line in outcome.mended.texts[script].splitlines() if line.strip() not in before]
