"""The `gradmend` command."""

import json
import os
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Annotated, TextIO

import typer

from gradmend import __version__
from gradmend._usercode import is_notebook
from gradmend.ci import entries, github, sarif
from gradmend.diagnose import causes, ignoring, manual, runner, settings, text
from gradmend.diagnose.report import Report
from gradmend.diagnose.settings import Format

# Everything after the script's name belongs to the script.
_PASS_THROUGH = {"allow_interspersed_args": False}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"gradmend {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    """Names the line that cut your gradient, and mends it."""


@app.command(context_settings=_PASS_THROUGH)
def run(
    script: Annotated[
        str, typer.Argument(metavar="SCRIPT", help="A script, a notebook, - for stdin, or with -m a module.")
    ],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run SCRIPT as a module, as python -m does.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    html_file: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write the report as a page.")
    ] = None,
    form: Annotated[
        Format | None, typer.Option("--format", help="Also give the report in this form, on stdout.")
    ] = None,
    output: Annotated[Path | None, typer.Option(metavar="FILE", help="Write that form to FILE instead.")] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N gradient steps.")] = None,
    ignore: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Leave out a cause, or matching parameters. Repeatable.")
    ] = None,
) -> None:
    """Run an unmodified script or notebook, and report each cut gradient."""
    is_file = not module and script != "-"
    if is_file:
        _check_readable(script)
    try:
        chosen = settings.load(Path(script) if is_file else None)
        ignored = chosen.ignore | ignoring.validated(ignore or ())
    except settings.SettingsError as error:
        raise typer.BadParameter(str(error)) from None
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--ignore") from None
    form = form or chosen.format
    render_form = partial(_formatted, form, entries.checkout())
    files = ((json_file, "--json", _json), (html_file, "--html", _html), (output, "--output", render_form))
    outputs = [(_writable(file, option, script), render) for file, option, render in files if file is not None]
    stdout = None if output or form is Format.TEXT else _own_stdout(alone=form is not Format.GITHUB)
    outcome = runner.run(script, args or (), module=module, steps=steps or chosen.steps, ignore=ignored)
    if not outcome.is_final:
        raise typer.Exit(outcome.exit_status)
    if stdout is not None:
        with stdout:
            # GitHub reads a command only at the start of a line, which the script may not have ended.
            stdout.write("\n" * (form is Format.GITHUB) + render_form(outcome.report))
    written = [_write(file, render, outcome.report) for file, render in outputs]
    raise typer.Exit(outcome.exit_status or (0 if all(written) else 2))


def _check_readable(script: str) -> None:
    if not os.access(script, os.R_OK):
        problem = "cannot read" if os.path.exists(script) else "there is no file"
        raise typer.BadParameter(f"{problem} {script!r}", param_hint="SCRIPT")
    if is_notebook(script):
        from gradmend.notebooks.file import Notebook, NotebookError

        try:
            Notebook.read(Path(script))
        except (NotebookError, OSError) as error:
            raise typer.BadParameter(str(error), param_hint="SCRIPT") from None


def _writable(file: Path, option: str, script: str) -> Path:
    """Refuse a bad path now, not after hours of training. The script may change directory, so make it absolute."""
    file = file.absolute()
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write {str(file)!r}", param_hint=option)
    if file.suffix in (".py", ".ipynb") or (file.exists() and os.path.exists(script) and file.samefile(script)):
        raise typer.BadParameter(f"the report would overwrite the script {file.name!r}", param_hint=option)
    return file


def _own_stdout(alone: bool) -> TextIO:
    """A handle that the script cannot close. If the report must stand `alone`, the script's output goes to stderr."""
    stdout = open(os.dup(1), "w", encoding="utf-8", errors="replace")  # noqa: SIM115
    if alone:
        os.dup2(2, 1)
    return stdout


def _formatted(form: Format, root: Path, report: Report) -> str:
    match form:
        case Format.GITHUB:
            return github.render(entries.of(report), root)
        case Format.SARIF:
            return sarif.render(entries.of(report), root)
    return _json(report) if form is Format.JSON else f"{report}\n"


def _json(report: Report) -> str:
    return json.dumps(report.to_json(), indent=2) + "\n"


def _html(report: Report) -> str:
    from gradmend.diagnose.html import render

    return render(report)


def _write(file: Path, render: Callable[[Report], str], report: Report) -> bool:
    try:
        file.write_text(render(report), encoding="utf-8", errors="replace")
    except OSError as error:
        text.show(text.warning(f"cannot write {file}: {error.strerror}"))
        return False
    return True


@app.command()
def explain(
    cause: Annotated[str | None, typer.Argument(metavar="[CAUSE]", help="Leave out to list the causes.")] = None,
) -> None:
    """Say what a cause means, with a broken and a mended example."""
    if cause is not None and cause not in causes.names():
        raise typer.BadParameter(f"{cause!r} is not a cause; try {', '.join(causes.names())}", param_hint="CAUSE")
    page = manual.overview() if cause is None else manual.section(causes.named(cause))
    if sys.stdout.isatty():
        from rich.console import Console
        from rich.markdown import Markdown

        Console().print(Markdown(page))
    else:
        print(page)


def main() -> None:
    # `fix` brings in LibCST, which the other commands should not wait for.
    if sys.argv[1:2] not in (["run"], ["explain"]):
        from gradmend.fix.command import fix

        app.command(context_settings=_PASS_THROUGH)(fix)
    app(prog_name="gradmend")
