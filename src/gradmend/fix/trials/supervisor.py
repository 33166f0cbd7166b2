"""The process that the command starts. It confines the worker, and outlives it to clear up, even after a kill.

Nothing that starts a thread, such as NumPy, may be imported before the worker is confined.
"""

import os
import select
import signal
import sys
from contextlib import suppress
from pathlib import Path

from gradmend.fix.trials import linux
from gradmend.fix.trials.confinement import CannotConfineError, Confinement, remove_tree

_POLL_MILLISECONDS = 50


def main(script: Path, scratch: Path, copied: list[Path] | None) -> None:
    """The first line of output says why trials cannot be confined, and is empty if they may start.

    `copied` is as for `Confinement`; None asks for no confinement.
    """
    if sys.platform == "linux":
        linux.adopt_orphans()
        if worker := os.fork():
            _supervise(worker, scratch)
            return
    try:
        confinement = None if copied is None else Confinement(scratch, script, copied)
    except CannotConfineError as error:
        print(error, flush=True)
        return
    print(flush=True)
    from gradmend.fix.trials.worker import serve

    serve(script, scratch / "log", confinement)


def _supervise(worker: int, scratch: Path) -> None:
    """Waits until the worker ends or the command hangs up, and then ends whatever the script has started."""
    command = select.poll()
    command.register(sys.stdin, select.POLLHUP)
    while not (has_hung_up := command.poll(_POLL_MILLISECONDS)) and os.waitpid(-1, os.WNOHANG)[0] != worker:
        pass
    ended: set[int] = set()
    while children := set(linux.children()) - ended:
        for process in children:
            with suppress(OSError):
                os.kill(process, signal.SIGKILL)
                os.waitpid(process, 0)
        ended |= children
    remove_tree(scratch if has_hung_up else scratch / "layers")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), list(map(Path, sys.argv[4:])) if sys.argv[3] == "confined" else None)
