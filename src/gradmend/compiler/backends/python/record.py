"""One run of a user's function under the recorder."""

import traceback
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gradmend import frameworks
from gradmend._usercode import is_user_file
from gradmend.compiler import trees
from gradmend.compiler.backends.python import calls, foreign, hooks
from gradmend.compiler.backends.python.array import WAY_OUT, Recorded
from gradmend.compiler.backends.python.recorder import Recorder, is_numeric, plain
from gradmend.compiler.backends.python.rewrite import rewritten
from gradmend.compiler.backends.python.stores import Collector, Found
from gradmend.compiler.backends.python.surroundings import Pinned, Surroundings
from gradmend.compiler.backends.python.tape import Home, made_up
from gradmend.compiler.complex_values import Parts, joined
from gradmend.compiler.errors import NotDifferentiableError, Unsupported
from gradmend.compiler.frontend import library, origins
from gradmend.compiler.frontend.models import Model
from gradmend.compiler.frontend.reading import Reading
from gradmend.compiler.state import LostWrite

_EQUAL_KEYS = (
    "two differentiated values are equal, so as keys they share one entry, and one would get the other's gradient. "
    "Use their positions as keys."
)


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
    """`fetch` gives the values of a tensor, or of one of the NumPy arrays in `sources`, to be differentiated.

    `staged_stores` names the stores that a staged graph makes, and so needs as outputs. The host makes the others.
    """

    def __init__(
        self,
        invocation: Invocation,
        fetch: Callable[[Any], np.ndarray],
        *,
        sources: Sequence[np.ndarray] = (),
        pinned: Pinned | None = None,
        patience: float | None = None,
        staged_stores: Sequence[Hashable] | None = None,
    ) -> None:
        self.invocation = invocation
        self.surroundings = Surroundings(origins.followed_with(invocation.function), pinned, patience)
        self.recorder = Recorder(fetch, calls.resolve, self.surroundings)
        self.recorder.watch, self.recorder.given_text = foreign.watch, foreign.given_text
        self.recorder.reading = Reading(invocation.function, invocation.args, invocation.kwargs)
        for source in sources:
            self.recorder.stand_ins[id(source)] = (source, self.recorder.tensor(source))
        self.structure: Any = None
        self.outputs: list[np.ndarray] = []
        # A Python `0` is how a sum over nothing, or an early return, spells a float.
        self.bare_zeros: list[bool] = []
        # By the identity of each tensor that reaches the result through a foreign call: the error for its gradient.
        self.spoilt: dict[int, Exception] = {}
        self._homes: list[Home] = []
        self._staged_stores = staged_stores
        # What the function stored. The outputs after the first `result_count` are for these.
        self.stores: list[Found] = []
        self.result_count = 0
        self.carried: set[int] = set()

    @property
    def tensors(self) -> list[Any]:
        return [tensor for tensor, _, _ in self.recorder.tensors.values()]

    def run(self) -> None:
        recorder, tape = self.recorder, self.recorder.tape
        try:
            with recorder.running(), np.errstate(all="ignore"):
                try:
                    self._run()
                finally:
                    collector = Collector(recorder)
                    stores = collector.collect(self._staged_stores or ())
                self._keep(collector, stores)
        except Exception as error:
            if isinstance(error, Unsupported):
                recorder.refuse(f"{error.reason}. {WAY_OUT}", _line_of(error))
            if tape.refusal in (None, error):
                raise
            raise tape.refusal.with_traceback(error.__traceback__) from None
        finally:
            tape.finished = True
            self.surroundings.undo()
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
        args, kwargs = tuple(map(self._argument, args)), {name: self._argument(each) for name, each in kwargs.items()}
        result = self.recorder.call(function, *args, **kwargs)
        self.structure = trees.mapped(self._output, result)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, (list, dict)):
            self.surroundings.met_value(value)
        seen = trees.mapped(self._array, value)
        if (whole := joined(seen, library.Complex)) is not seen:
            return whole
        # The function may change a list or a dict, whose items are seen when it loads them.
        return value if isinstance(value, (list, dict)) and self._has_source else seen

    def _array(self, value: Any) -> Any:
        known, is_staged = self.recorder.stand_ins, self.surroundings.probing or self._staged_stores is not None
        if is_numeric(value) and id(value) not in known and (is_staged or not value.flags.writeable):
            known[id(value)] = (value, self.recorder.adopt(value.copy("K"), outside=False))
        return hooks.see(value)

    @property
    def _has_source(self) -> bool:
        """Without it, no hook sees what the function loads."""
        code = getattr(getattr(self.invocation.function, "__func__", self.invocation.function), "__code__", None)
        return code is None or rewritten(code, code.co_filename, hooks) is not None

    def _keep(self, collector: Collector, stores: list[Found]) -> None:
        self.result_count, self.carried = len(self.outputs), collector.carried
        if self.surroundings.probing:
            stores = [each for each in stores if each.key is not None]
        elif self._staged_stores is not None:
            stores = [each for key in self._staged_stores for each in stores if each.key == key]
        self.stores = stores if self.recorder.tensors else []
        for array in (array for each in self.stores for array in each.arrays):
            self._output(array, is_seen=True)
        for _, line in () if self.outputs else collector.lost_writes():
            raise self.recorder.tape.refuse(LostWrite.at(line))
        for line, slot in self.recorder.tape.equal_keys.items():
            error = NotDifferentiableError(f"{line}: {_EQUAL_KEYS}")
            self.recorder.blame.call(error, [slot]).is_certain = True

    def reached_by(self, places: Sequence[int]) -> tuple[int, ...]:
        """The tensors, by identity, that the outputs at those places have a derivative by."""
        homes, met = [self._homes[place] for place in places if self._homes[place]], self.recorder.tensors
        if not homes:
            return ()
        found = self.recorder.tape.reverse(
            [(home, made_up(home)) for home in homes], [each[2] for each in met.values()], True
        )
        return tuple(key for key, gradient in zip(met, found, strict=True) if gradient is not None)

    def _output(self, leaf: Any, is_seen: bool = False) -> Any:
        value = leaf if is_seen else hooks.see(leaf)
        if type(value) is foreign.Sealed:
            value._refuse()
        if isinstance(value, Model) and hasattr(value, "_as_array"):
            value = library.asarray(value)
        if self.recorder.tensors and isinstance(value, (library.Complex, complex, np.complexfloating)):
            return Parts(*(self._output(part, is_seen=True) for part in library.asarray(value).parts))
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
        raise self.recorder.refuse(
            f"it returns a {type(value).__name__}. Return arrays or numbers, alone or in tuples, lists and dicts.",
            f"`{origins.name_of(self.invocation.function)}`",
        )

    def results(self, float_dtype: np.dtype[Any]) -> list[np.ndarray]:
        with np.errstate(over="ignore"):
            results = [y.astype(float_dtype) if y.dtype.kind == "f" else y for y in self.outputs[: self.result_count]]
        return results + self.outputs[self.result_count :]

    def gradients(self, cotangents: Sequence[np.ndarray], tensors: Sequence[Any]) -> list[np.ndarray | None]:
        met = self.recorder.tensors
        seeds = [(home, seed) for home, seed in zip(self._homes, cotangents, strict=True) if home]
        return self.recorder.tape.reverse(seeds, [met[id(each)][2] if id(each) in met else 0 for each in tensors])


def _line_of(error: Exception) -> str | None:
    places = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
    return next((f"{file}:{line}" for file, line in reversed(places) if is_user_file(file)), None)
