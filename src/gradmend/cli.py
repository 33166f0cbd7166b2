"""The `gradmend` command."""

import json
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer

from gradmend import __version__
from gradmend.diagnose import causes, manual, runner, text
from gradmend.diagnose.report import Report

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
    script: Annotated[str, typer.Argument(metavar="SCRIPT", help="A script, - for stdin, or with -m a module.")],
    args: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...", help="The script's arguments.")] = None,
    module: Annotated[bool, typer.Option("-m", help="Run SCRIPT as a module, as python -m does.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", metavar="FILE", help="Write the report as JSON.")] = None,
    html_file: Annotated[
        Path | None, typer.Option("--html", metavar="FILE", help="Write the report as a page.")
    ] = None,
    steps: Annotated[int | None, typer.Option(min=1, metavar="N", help="Stop after N gradient steps.")] = None,
    ignore: Annotated[list[str] | None, typer.Option(metavar="CAUSE", help="Leave out a cause. Repeatable.")] = None,
) -> None:
    """Run an unmodified script, and report each cut gradient."""
    if not module and script != "-" and not os.access(script, os.R_OK):
        problem = "cannot read" if os.path.exists(script) else "there is no file"
        raise typer.BadParameter(f"{problem} {script!r}", param_hint="SCRIPT")
    try:
        ignored = causes.validated(ignore or ())
    except ValueError as error:
        raise typer.BadParameter(str(error), param_hint="--ignore") from None
    outputs = [
        (_writable(file, option, script), render)
        for file, option, render in ((json_file, "--json", _json), (html_file, "--html", _html))
        if file is not None
    ]
    outcome = runner.run(script, args or (), module=module, steps=steps, ignore=ignored)
    written = [_write(file, render, outcome.report) for file, render in outputs]
    raise typer.Exit(outcome.exit_status or (0 if all(written) else 2))


def _writable(file: Path, option: str, script: str) -> Path:
    """Refuse a bad path now, not after hours of training. The script may change directory, so make it absolute."""
    file = file.absolute()
    if file.is_dir() or not os.access(file if file.exists() else file.parent, os.W_OK):
        raise typer.BadParameter(f"cannot write {str(file)!r}", param_hint=option)
    if file.suffix == ".py" or (file.exists() and os.path.exists(script) and file.samefile(script)):
        raise typer.BadParameter(f"the report would overwrite the script {file.name!r}", param_hint=option)
    return file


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
        from gradmend.mend.command import fix

        app.command(context_settings=_PASS_THROUGH)(fix)
    app(prog_name="gradmend")
