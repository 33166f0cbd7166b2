"""The diagnosis in a notebook and in a test."""

from collections.abc import Collection
from typing import Any

from gradmend.diagnose import ignoring, settings
from gradmend.diagnose.session import Session
from gradmend.diagnose.watching import Watch


def watch(*, ignore: Collection[str] = ()) -> Watch:
    """Check every gradient taken inside `with watch() as report:`. The report is final once the block is left.

    Without `with`, it watches until `stop()`, the next `watch()` or the end of the program. Each finding is printed to
    stderr as it is found. In a notebook the report displays as a page.
    `ignore` names causes and parameters to leave out.
    """
    return Watch(_with_settings(ignore))


def _with_settings(ignore: Collection[str]) -> frozenset[str]:
    return settings.load().ignore | ignoring.validated(ignore)


def assert_trainable(model: Any, x: Any, y: Any = None, *, loss: Any = None, ignore: Collection[str] = ()) -> None:
    """Raise AssertionError, with the report, unless every trainable weight gets a useful gradient on this batch.

    The loss is `loss(y, prediction)` if given, else the compiled one if there is a `y`, else a random
    projection of the output. Weights, optimizer, metrics and the model's random state are left as they were.
    """
    __tracebackhide__ = True
    session = Session(ignore=_with_settings(ignore), echo=False, is_trial=True)
    session.start()
    error = None
    try:
        known = any(recorder.exercise(model, x, y, loss) for recorder in list(session.recorders))
    except Exception as raised:
        known, error = True, raised
    finally:
        session.stop(error)
    if session.report.findings:
        raise AssertionError(f"the model is not trainable\n\n{session.report}") from error
    if error is not None:
        raise error
    if not session.report.complete:
        raise RuntimeError(f"gradmend could not check this model: {'; '.join(session.report.gaps)}")
    if not known:
        raise TypeError(f"assert_trainable needs a Keras model or layer, or a framework's module, not {type(model)}")
