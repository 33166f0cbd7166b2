"""The page, and a card for each finding."""

from collections.abc import Iterator
from importlib.resources import files

from gradmend.diagnose.flow import Position
from gradmend.diagnose.html.markup import Content, Markup, count, tag
from gradmend.diagnose.html.picture import loss, picture
from gradmend.diagnose.report import Finding, Report
from gradmend.diagnose.text import cell_name, what_was_checked

_HEAD = Markup(
    '<meta charset="utf-8"><meta name="viewport" content="width=device-width,initial-scale=1">'
    "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">"
)


def render(report: Report) -> str:
    style = Markup(files(__package__).joinpath("page.css").read_text(encoding="utf-8"))
    checked = f"checked {what_was_checked(report)}"
    body = tag(
        "body",
        tag("h1", _verdict(report)),
        tag("p", " · ".join(filter(None, ("gradmend", report.script, checked))), class_="caption"),
        tag("ul", (tag("li", gap) for gap in report.gaps), class_="gaps") if report.gaps else "",
        (_card(finding, "error", f"finding-{number}") for number, finding in enumerate(report.findings)),
        (_card(note, "note", f"note-{number}") for number, note in enumerate(report.notes)),
        loss(report) if len(report.losses) > 1 else "",
        picture(report) if report.boxes else "",
    )
    head = tag("head", _HEAD, tag("title", f"gradmend: {_verdict(report)}"), tag("style", style))
    return f"<!DOCTYPE html>\n{tag('html', head, body, lang='en')}\n"


def _verdict(report: Report) -> str:
    if report.findings:
        return count(len(report.findings), "finding")
    if not report.complete:
        return "No all-clear: not everything could be checked"
    if report.error:
        return f"No all-clear: the script raised {report.error}"
    return "No lost gradient" if report.steps or report.sources or report.rules else "No gradient was taken"


def _card(finding: Finding, kind: str, anchor: str) -> Markup:
    doubt = "" if finding.certainty == "certain" else " (likely)"
    return tag(
        "article",
        tag("h2", tag("code", f"{kind}[{finding.cause}]"), f" {finding.message}{doubt}"),
        tag("p", _where(finding.position), class_="where") if finding.stack else "",
        tag("pre", _excerpt(finding)) if finding.excerpt else "",
        tag(
            "dl",
            (
                (tag("dt", term), tag("dd", text))
                for term, text in _details(finding, "starves" if kind == "error" else "affects")
            ),
        ),
        id=anchor,
        class_=kind,
    )


def _where(position: Position) -> str:
    place = f"{cell}, line " if (cell := cell_name(position.file)) else f"{position.file}:"
    return f"{place}{position.line}{f' in {position.function}' if position.function else ''}"


def _details(finding: Finding, whom: str) -> Iterator[tuple[str, Content]]:
    if finding.path:
        yield "path", " → ".join(finding.path)
    if len(finding.stack) > 1:
        yield "called from", (tag("div", _where(position)) for position in finding.stack[1:])
    if len(finding.variables) > 6:
        summary = tag("summary", count(len(finding.variables), "variable"))
        yield whom, tag("details", summary, ", ".join(finding.variables))
    elif finding.variables:
        yield whom, ", ".join(finding.variables)
    if finding.help:
        yield "help", finding.help


def _excerpt(finding: Finding) -> Iterator[Markup]:
    for number, text in finding.excerpt:
        if number != finding.line:
            yield tag("span", tag("b", str(number)), text, class_="source")
            continue
        before, guilty, after = _split(text, finding.position)
        yield tag("span", tag("b", str(number)), before, tag("mark", guilty), after, class_="source guilty")
        if finding.label:
            yield tag("span", tag("b"), tag("span", before, class_="indent"), f"↑ {finding.label}", class_="label")


def _split(text: str, position: Position) -> tuple[str, str, str]:
    """The line before, inside and after the position's span, whose columns count bytes."""
    raw = text.encode(errors="replace")
    start = len(raw) - len(raw.lstrip()) if position.column is None else position.column
    end = position.end_column if position.end_line in (None, position.line) else None
    first, last = (len(raw[:offset].decode(errors="ignore")) for offset in (start, end))
    return text[:first], text[first:last], text[last:]
