"""The report as text. Lines are lists of (words, style), so the user's own text is never read as markup."""

import linecache
import os
import sys
import unicodedata
from contextlib import suppress

from gradmend.diagnose import ranks
from gradmend.diagnose.report import Finding, Report

Line = list[tuple[str, str]]
_STYLES = {"error": "bold red", "note": "bold cyan"}
_GUTTER = "bold blue"


def finding(found: Finding, level: str = "error") -> list[Line]:
    position, style = found.position, _STYLES[level]
    doubt = " (likely)" if found.certainty == "likely" else ""
    lines: list[Line] = [[(f"{level}[{found.cause}]", style), (f": {found.message}{doubt}", "bold")]]
    if found.stack:
        function = "" if position.function in ("", "<module>") else f" in {position.function}"
        lines.append([("  --> ", _GUTTER), (f"{where(found)}{function}", "")])
    code = dict(found.excerpt).get(position.line)
    if code is not None:
        start, end = _columns(found, code)
        lines.append([(f" {position.line} | ", _GUTTER), (code.expandtabs(4), "")])
        marks = " " * start + "^" * max(end - start, 1)
        lines.append([(f" {' ' * len(str(position.line))} | ", _GUTTER), (f"{marks} {found.label}".rstrip(), style)])
    if found.path:
        lines.append([(" path: ", "bold"), (" -> ".join(found.path), "")])
    return [*lines, [(" help: ", "bold"), (found.help, "")], []]


def where(found: Finding) -> str:
    file = found.position.file
    if cell := cell_name(file):
        return f"{cell}, line {found.line}"
    if os.path.isabs(file):
        with suppress(ValueError, OSError):
            relative = os.path.relpath(file)
            file = file if relative.startswith(os.pardir) else relative
    return f"{file}:{found.line}"


def cell_name(file: str) -> str:
    """`Cell In[3]`, if IPython made up this file name for a cell."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if hasattr(getattr(shell, "compile", None), "format_code_name"):
        return " ".join(shell.compile.format_code_name(file) or ())  # type: ignore[union-attr]
    if shell is None or file not in getattr(linecache, "_ipython_cache", ()):
        return ""
    # IPython 7, which Colab has, keeps no number with the name.
    code, inputs = "".join(linecache.getlines(file)).strip(), shell.history_manager.input_hist_parsed
    ran = (number for number in reversed(range(len(inputs))) if inputs[number].strip() == code)
    return f"Cell In[{next(ran, len(inputs) - 1)}]"


def _columns(found: Finding, code: str) -> tuple[int, int]:
    """Where the span starts and ends on the screen."""
    position, raw = found.position, code.encode(errors="replace")
    start = len(raw) - len(raw.lstrip()) if position.column is None else position.column
    one_line = position.end_column is not None and position.end_line == position.line
    end = position.end_column if one_line else len(raw.rstrip())
    return _width(raw[:start].decode(errors="replace")), _width(raw[:end].decode(errors="replace"))


def _width(words: str) -> int:
    visible = (char for char in words.expandtabs(4) if not unicodedata.combining(char))
    return sum(2 if unicodedata.east_asian_width(char) in "WF" else 1 for char in visible)


def _count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def what_was_checked(report: Report) -> str:
    parts = [f"{_count(report.sources, 'gradient')} over {_count(report.steps, 'step')}"]
    parts += ["that the weights move"] if report.has_seen_updates else []
    parts += [_count(report.rules, "hand-written rule")] if report.rules else []
    return ", and ".join(filter(None, (", ".join(parts[:-1]), parts[-1])))


def summary(report: Report) -> list[Line]:
    checked = what_was_checked(report)
    notes = f", {_count(len(report.notes), 'note')}" if report.notes else ""
    if report.findings:
        places = ", ".join(
            f"{found.cause} at {where(found)}" if found.stack else found.cause for found in report.findings
        )
        words, style = f"{_count(len(report.findings), 'finding')}{notes}: {places}", "bold red"
    elif not report.complete:
        words, style = f"no all-clear: {'; '.join(report.gaps)}", "bold yellow"
    elif report.error and report.sources:
        words, style = f"no all-clear: the script raised {report.error}; checked {checked}{notes}", "bold yellow"
    elif report.sources or report.rules:
        words, style = f"no lost gradient; checked {checked}{notes}", "bold green"
    elif report.error:
        words, style = f"no all-clear: the script raised {report.error} before any gradient{notes}", "bold yellow"
    else:
        words, style = f"no gradient was taken, so there was nothing to check{notes}", "bold yellow"
    return [[("gradmend: ", style), (words, "")]]


def withdrawal(found: Finding) -> list[Line]:
    words = f"{found.cause} at {where(found)} is withdrawn: those variables have since been trained"
    return [[("gradmend: ", "bold green"), (words, "")]]


def warning(message: str) -> list[Line]:
    return [[("gradmend: warning: ", "bold yellow"), (message, "")]]


def plain(report: Report) -> str:
    lines = [line for found in report.findings for line in finding(found)]
    lines += [line for note in report.notes for line in finding(note, "note")]
    return _join([*lines, *summary(report)])


def _safe(words: str) -> str:
    """Control characters in a source line or a name must not reach the terminal."""
    return "".join("\ufffd" if unicodedata.category(char) in ("Cc", "Cs") else char for char in words)


def _join(lines: list[Line]) -> str:
    return "\n".join("".join(_safe(words) for words, _ in line) for line in lines)


def show(lines: list[Line]) -> None:
    """Write to stderr, in colour on a terminal, unless another rank has."""
    # A finding is known by its cause and place, since its figures differ from rank to rank.
    if not ranks.is_first(_join(lines if len(lines) < 2 else [lines[0][:1], lines[1]])):
        return
    with suppress(OSError, ValueError, AttributeError):  # the script may have closed or replaced it
        if not sys.stderr.isatty():
            print(_join(lines), file=sys.stderr, flush=True)
            return
        from rich.console import Console
        from rich.text import Text

        console = Console(file=sys.stderr, soft_wrap=True)
        for line in lines:
            console.print(Text.assemble(*((_safe(words), style) for words, style in line)))
