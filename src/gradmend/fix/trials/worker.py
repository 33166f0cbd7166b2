"""The process that runs trials. It imports what the script imports once, and then forks for each trial."""

import ast
import faulthandler
import gc
import os
import pickle
import signal
import sys
from collections.abc import Generator
from contextlib import suppress
from importlib import import_module
from importlib.machinery import PathFinder
from itertools import takewhile
from pathlib import Path
from typing import NoReturn

from gradmend._usercode import is_user_file
from gradmend.fix import support
from gradmend.fix.trials import jobs, trackers
from gradmend.fix.trials.confinement import Confinement
from gradmend.fix.trials.script import source

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/dri/", "/dev/dxg")


def serve(script: Path, log: Path, confinement: Confinement | None) -> NoReturn:
    """Reads the path of a job from each line of the input, and answers with an empty line once it is done.

    An empty line of input ends it.
    """
    orders, answers = open(os.dup(0), "rb"), open(os.dup(1), "wb", buffering=0)  # noqa: SIM115
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    output = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.dup2(output, 1)
    os.dup2(output, 2)
    trackers.turn_off()
    can_fork = sys.platform == "linux" and _warm_up(script)
    for order in takewhile(bytes.strip, orders):
        job = Path(os.fsdecode(order.rstrip(b"\n")))
        can_fork = can_fork and _catch_up(job.with_suffix(".imports"))
        if not can_fork:  # The process ends with this job, so the view of the imports can serve it.
            _perform(job, None)
        if (child := os.fork()) == 0:
            os.setpgid(0, 0)
            _perform(job, confinement)
        os.waitid(os.P_PID, child, os.WEXITED | os.WNOWAIT)
        with suppress(OSError):
            os.killpg(child, signal.SIGKILL)  # whatever the script has started
        os.waitpid(child, 0)
        answers.write(b"\n")
    os._exit(0)  # The frameworks take long to shut down.


def _perform(path: Path, confinement: Confinement | None) -> NoReturn:
    """Runs one job and ends the process, without waiting for the script's threads or exit handlers."""
    process = os.getpid()
    try:
        if confinement:
            confinement.enter_trial()
        job: jobs.Job = pickle.loads(path.read_bytes())
        if job.seconds:
            faulthandler.dump_traceback_later(job.seconds, exit=True)
        result = job.perform()
        if os.getpid() == process:  # and not a child that the script forked
            path.with_suffix(".imports").write_text("\n".join(sys.modules), encoding="utf-8")
            path.with_suffix(".part").write_bytes(pickle.dumps(result))
            path.with_suffix(".part").replace(path.with_suffix(".result"))
    except BaseException:
        sys.excepthook(*sys.exc_info())
        sys.stderr.flush()
    finally:
        os._exit(0)


def _warm_up(script: Path) -> bool:
    """Runs the script's opening imports; says whether it is still safe to fork."""
    namespace: dict[str, object] = {}
    with suppress(Exception):  # The trial meets the same error, and reports it.
        for statement in _prelude(script, script.resolve().parent, set()):
            exec(compile(ast.Module([statement], []), "<gradmend warm-up>", "exec"), namespace)
    return _can_fork()


def _catch_up(record: Path) -> bool:
    """Imports what the last trial went on to load from the packages that are here already."""
    modules = record.read_text(encoding="utf-8").split() if record.exists() else []
    # A framework that is not here yet may depend on settings that the script makes, unless Keras loaded it.
    packages = {*sys.modules, *(support.names() if "keras" in sys.modules else ())}
    if all(name in packages for name in (*support.names(), "keras") if name in modules):
        for name in (name for name in modules if name.partition(".")[0] in packages and name not in sys.modules):
            with suppress(Exception):
                import_module(name)
    return _can_fork()


def _can_fork() -> bool:
    loaded = [name for name in support.names() if name in sys.modules]
    has_started = any(support.meter(name).has_started() for name in loaded)
    gc.freeze()  # A collection in a trial would copy every page that holds an object.
    return not (has_started or _has_opened_gpu())


def _has_opened_gpu() -> bool:
    """Counting the GPUs, as Keras does on import, starts their driver, which a forked process cannot use."""
    return any(os.path.realpath(handle).startswith(_GPU_DEVICES) for handle in Path("/proc/self/fd").iterdir())


def _prelude(file: Path, folder: Path, seen: set[Path]) -> Generator[ast.stmt, None, bool]:
    """The leading statements that import installed packages or set the environment for them.

    It reads on into the user's own modules without running them, and returns whether it got to the file's end.
    """
    seen.add(file)
    for statement in ast.parse(source(file)).body:
        if isinstance(statement, (ast.FunctionDef, ast.ClassDef)):
            continue
        if isinstance(statement, ast.Import):
            imported = [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and not statement.level:
            imported = [statement.module or ""]
        elif _is_setting(statement):
            imported = []
        else:
            return False
        own = [path for name in imported for path in _users_files(name, folder)]
        if not own:
            yield statement
        for path in own:
            if path not in seen and not (path.is_file() and (yield from _prelude(path, folder, seen))):
                return False
    return True


def _is_setting(statement: ast.stmt) -> bool:
    """A docstring, or a constant put into `os.environ`."""
    names = {node.id for node in ast.walk(statement) if isinstance(node, ast.Name)}
    if isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant):
        return True
    return names == {"os"} and ast.unparse(statement).startswith(("os.environ[", "os.environ.setdefault("))


def _users_files(module: str, folder: Path) -> list[Path]:
    """The user's own files that importing `module` runs, outermost first."""
    files, places = [], [str(folder), *sys.path]
    for name in module.split(".") if module not in sys.builtin_module_names else ():
        spec = PathFinder.find_spec(name, places)
        places = list(spec.submodule_search_locations or ()) if spec else []
        files += [Path(spec.origin)] if spec and spec.origin and is_user_file(spec.origin) else []
    return files
