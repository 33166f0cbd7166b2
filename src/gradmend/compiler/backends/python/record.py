"""One run of a user's function under the recorder."""

import traceback
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmend import frameworks
from gradmend._usercode import is_user_file
from gradmend.compiler import trees
from gradmend.compiler.backends.python import calls, foreign, hooks
from gradmend.compiler.backends.python.array import WAY_OUT, Recorded
from gradmend.compiler.backends.python.recorder import Recorder, is_numeric, plain
from gradmend.compiler.backends.python.surroundings import Pinned, Surroundings
from gradmend.compiler.backends.python.tape import Home
from gradmend.compiler.backends.python.text import Spelt
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import library, origins


class Invocation(NamedTuple):
    function: Callable[..., Any]
    args: Sequence[Any]
    kwargs: dict[str, Any]
    # Told how many steps each run took.
    on_run: Callable[[int], None] | None = None

    def tensors(self) -> list[Any]:
        return [leaf for leaf in trees.leaves((tuple(self.args), self.kwargs)) if frameworks.owner(leaf)]


class Gap:
    """Stands in a result's structure for one array."""


def is_gap(leaf: Any) -> bool:
    return leaf is Gap


class Record:
    """`fetch` gives the values of a tensor, or of one of the NumPy arrays in `sources`, to be differentiated."""

    def __init__(
        self,
        invocation: Invocation,
        fetch: Callable[[Any], np.ndarray],
        *,
        sources: Sequence[np.ndarray] = (),
        pinned: Pinned | None = None,
        patience: float | None = None,
    ) -> None:
        self.invocation = invocation
        self.surroundings = Surroundings(origins.followed_with(invocation.function), pinned, patience)
        self.recorder = Recorder(fetch, calls.resolve, self.surroundings)
        for source in sources:
            self.recorder.stand_ins[id(source)] = (source, self.recorder.tensor(source))
        self.structure: Any = None
        self.outputs: list[np.ndarray] = []
        # A Python `0` is how a sum over nothing, or an early return, spells a float.
        self.bare_zeros: list[bool] = []
        # By the identity of each tensor that reaches the result through a foreign call: the error for its gradient.
        self.spoilt: dict[int, Exception] = {}
        self._homes: list[Home] = []

    @property
    def tensors(self) -> list[Any]:
        return [tensor for tensor, _, _ in self.recorder.tensors.values()]

    def run(self) -> None:
        recorder, tape = self.recorder, self.recorder.tape
        try:
            with recorder.running(), np.errstate(all="ignore"):
                self._run()
        except Exception as error:
            if isinstance(error, Unsupported):
                recorder.refuse(f"{error.reason}. {WAY_OUT}", _line_of(error))
            if tape.refusal in (None, error):
                raise
            raise tape.refusal.with_traceback(error.__traceback__) from None
        finally:
            tape.finished = True
            self.surroundings.leave(_untraced)
            recorder.forget_surroundings()
        if tape.refusal:
            raise tape.refusal
        if self.invocation.on_run is not None:
            self.invocation.on_run(len(tape.steps) + tape.epoch)
        homes = {key: home for key, (_, _, home) in recorder.tensors.items() if home}
        spoilt = recorder.blame.spoilt(self._homes, list(homes.values()))
        self.spoilt = {key: spoilt[place] for place, key in enumerate(homes) if place in spoilt}
        if spoilt and len(spoilt) == len(homes):
            # No input is left that could be trained, so there is no need to wait for the backward pass.
            raise spoilt[0]

    def _run(self) -> None:
        function, args, kwargs, _ = self.invocation
        args, kwargs = trees.mapped(self._argument, (tuple(args), kwargs))
        result = self.recorder.call(function, *args, **kwargs)
        self.structure = trees.mapped(self._output, result)

    def _argument(self, value: Any) -> Any:
        known = self.recorder.stand_ins
        if is_numeric(value) and id(value) not in known:
            known[id(value)] = (value, self.recorder.adopt(value.copy("K"), outside=False))
        return hooks.see(value)

    def _output(self, leaf: Any) -> Any:
        value = hooks.see(leaf)
        if type(value) is foreign.Sealed:
            value._refuse()
        if type(value) is np.ndarray and value.dtype.hasobject:
            value = library.asarray(value.tolist())
        if isinstance(value, (int, float, np.integer, np.floating, np.bool_)):
            value = self.recorder.lift(value)
        if type(value) is not Recorded:
            return self._other_output(value)
        self.outputs.append(np.array(value._values(), value.dtype if value.kind != "float" else np.float64))
        self.bare_zeros.append(type(leaf) is int and leaf == 0)
        self._homes.append(value._home())
        return Gap

    def _other_output(self, value: Any) -> Any:
        if value is None or isinstance(value, str) or not self.recorder.tensors:
            return plain(value)
        kind = "complex value" if type(value) in (library.Complex, complex, np.complex128) else type(value).__name__
        raise self.recorder.refuse(
            f"it returns a {kind}. Return real arrays or numbers, alone or in tuples, lists and dicts.",
            f"`{origins.name_of(self.invocation.function)}`",
        )

    def results(self, float_dtype: np.dtype[Any]) -> list[np.ndarray]:
        with np.errstate(over="ignore"):
            return [output.astype(float_dtype) if output.dtype.kind == "f" else output for output in self.outputs]

    def gradients(self, cotangents: Sequence[np.ndarray], tensors: Sequence[Any]) -> list[np.ndarray | None]:
        met = self.recorder.tensors
        seeds = [(home, seed) for home, seed in zip(self._homes, cotangents, strict=True) if home]
        return self.recorder.tape.reverse(seeds, [met[id(each)][2] if id(each) in met else 0 for each in tensors])


def _line_of(error: Exception) -> str | None:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((f"{file}:{line}" for file, line in reversed(places) if is_user_file(file)), None)


def _untraced(value: Any, depth: int = 3) -> Any:
    """Lists and dicts are mended in place, because others may hold them."""
    if type(value) in (Recorded, library.Complex):
        return value._view if type(value) is Recorded and value._is_outside() else plain(value)
    if type(value) is foreign.Sealed:
        return value._sealed
    if isinstance(value, Spelt):
        return value.plain()
    if isinstance(value, (list, dict)) and depth:
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if type(item) not in (int, float) and (changed := _untraced(item, depth - 1)) is not item:
                value[key] = changed
    return trees.sparing(plain, value) if isinstance(value, tuple) else value
