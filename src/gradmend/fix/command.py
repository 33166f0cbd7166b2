"""The `gradmend fix` command."""

from pathlib import Path
from typing import Annotated

import typer

from gradmend.diagnose import settings


def fix(
    script: Annotated[Path, typer.Argument(help="The training script or notebook.", show_default=False)],
    args: Annotated[list[str] | None, typer.Argument(help="The script's own arguments.", show_default=False)] = None,
    write: Annotated[bool, typer.Option("--write", help="Apply the patch to your files.")] = False,
    approximate: Annotated[
        bool, typer.Option("--approximate", help="Also allow surrogate gradients and finite differences.")
    ] = False,
    steps: Annotated[int, typer.Option(min=1, help="Stop each run of the script after this many gradient steps.")] = 50,
    unconfined: Annotated[
        bool, typer.Option("--unconfined", help="Let the script's trial runs change and delete your files.")
    ] = False,
) -> None:
    """Propose a patch for each cut gradient, proved by rerunning the script's first steps."""
    from gradmend.fix.session import run  # LibCST takes a while to import, and `--help` does not need it.

    try:
        settings.load(script)
    except settings.SettingsError as error:
        raise typer.BadParameter(str(error)) from None
    raise typer.Exit(
        run(script, args or [], write=write, approximate=approximate, steps=steps, confined=not unconfined)
    )
