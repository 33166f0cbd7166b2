"""`%%gradmend`, which `%load_ext gradmend` provides."""

from typing import Any
from unittest.mock import patch

from IPython.core.error import UsageError
from IPython.core.magic import Magics, cell_magic, magics_class
from IPython.core.magic_arguments import argument, magic_arguments, parse_argstring
from IPython.display import display

from gradmend.diagnose import ignoring, settings, stacks
from gradmend.diagnose.session import Session, StepsDone


@magics_class
class GradmendMagics(Magics):
    @magic_arguments()
    @argument("--steps", type=int, metavar="N", help="Stop the cell after N gradient steps.")
    @argument("--ignore", action="append", default=[], metavar="NAME", help="Leave out a cause or parameters.")
    @cell_magic
    def gradmend(self, line: str, cell: str) -> None:
        """Run the cell, check every gradient that it takes, and show the report under it."""
        options = parse_argstring(self.gradmend, line)
        try:
            ignore = settings.load().ignore | ignoring.validated([entry.strip("'\"") for entry in options.ignore])
        except ValueError as problem:
            raise UsageError(str(problem)) from None
        if options.steps is not None and options.steps < 1:
            raise UsageError("--steps must be 1 or more")
        session = Session(steps=options.steps, ignore=ignore, echo=False)
        # A comment in the magic's place keeps the line numbers that the editor shows.
        error = _run(self.shell, cell if cell.startswith("%%") else f"# %%gradmend\n{cell}", session)
        display(session.report)
        if error is not None:
            raise error


def _run(shell: Any, code: str, session: Session) -> BaseException | None:
    """The error that ended the cell. It is not shown here, since it has to be raised again to stop "Run all"."""
    # By now IPython has moved on to the next cell's number, which the findings must not show.
    number, name_cell = len(shell.history_manager.input_hist_raw) - 1, shell.compile.cache
    numbered = patch.object(shell.compile, "cache", lambda code, _=0, **options: name_cell(code, number, **options))
    stacks.start_below(_run.__code__)
    session.start()
    error = None
    try:
        with numbered, patch.multiple(shell, showtraceback=_keep_quiet, showsyntaxerror=_keep_quiet):
            shell.run_cell(code).raise_error()
    except StepsDone:
        pass
    except BaseException as raised:
        error = raised
    session.stop(error)
    stacks.start_below(None)
    return error


def _keep_quiet(*args: object, **kwargs: object) -> None:
    return None
