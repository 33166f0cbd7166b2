"""What a function stores outside itself, and how that is put in place with its gradient once the op has run."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import numpy as np

from gradmend import frameworks
from gradmend._usercode import user_line
from gradmend.compiler import trees
from gradmend.compiler.backend import backend_for
from gradmend.compiler.errors import NotDifferentiableError

Sources = Mapping[Hashable, Any]


class Keeper(Protocol):
    """What keeping state needs of a framework. `frameworks/<name>/state.py` provides it."""

    def carries_gradient(self, tensor: Any) -> bool:
        """Whether a derivative through it may yet be asked for."""

    def detached(self, tensor: Any) -> Any: ...

    def can_write(self, tensor: Any, is_detached: bool) -> bool:
        """A detached write changes the values alone, as `assign` does or a write under `no_grad`."""

    def write(self, tensor: Any, value: Any, is_detached: bool) -> None: ...

    def copied(self, tensor: Any) -> Any:
        """What an op can keep for its backward pass while `tensor` is overwritten."""

    def after_backward(self, tensor: Any, action: Callable[[], None]) -> bool:
        """False, unless a backward pass uses up the graph that it passes through."""

    def trace_of(self, tensor: Any) -> Any:
        """The graph that is being staged."""


def keeper_of(tensor: Any) -> Keeper:
    keeper: Keeper = frameworks.load(frameworks.owner(tensor) or "", "state")
    return keeper


def can_write(array: Any, is_detached: bool = False) -> bool:
    return array.flags.writeable if isinstance(array, np.ndarray) else keeper_of(array).can_write(array, is_detached)


class LostWrite(NotDifferentiableError):
    @classmethod
    def at(cls, line: object) -> LostWrite:
        return cls(
            f"{line}: this writes into an array that cannot be changed here (a TensorFlow or JAX tensor, a PyTorch "
            "leaf that requires grad, or a constant of a staged graph), and no result depends on it. Return the array."
        )


@dataclass(frozen=True, eq=False)
class Stored:
    """Stands for the next of the op's outputs, in something that the function stored."""

    dtype: Any
    is_number: bool
    is_tensor: bool
    # The sources that it has a derivative by. None if it has one by a sub-layer's weights.
    reaches: tuple[Hashable, ...] | None


@dataclass(frozen=True, eq=False)
class Source:
    """Stands for one of the op's own inputs."""

    key: Hashable


class Made(NamedTuple):
    """Stands for an object that the function made. One that is stored twice has one key."""

    kind: type
    key: int
    attributes: dict[str, Any]


@dataclass(frozen=True, eq=False)
class StoredList(Stored):
    """A long list of doubles, which leaves the op as one array."""


class Store(NamedTuple):
    """`structure` goes to `target`, which is a function or else an input to overwrite."""

    target: Callable[[Any], Any] | Source
    structure: Any
    is_detached: bool = False


class Number(float):
    """A Python float that the function stored. In arithmetic, and for PyTorch, it still has its gradient."""

    tensor: Any
    history: History

    @classmethod
    def of(cls, tensor: Any, history: History) -> Number:
        number = cls(tensor.item())
        number.tensor, number.history = tensor, history
        return number

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = trees.mapped(lambda leaf: leaf.tensor if type(leaf) is cls else leaf, (args, kwargs or {}))
        return function(*args, **kwargs)

    @classmethod
    def each_of(cls, vector: Any, history: History) -> list[Number]:
        """Most are never used, so each takes its tensor out of the vector when that is asked for."""
        numbers = list(map(cls, vector.tolist()))
        for place, number in enumerate(numbers):
            vars(number).update(history=history, element=(vector, place))
        return numbers

    def __getattr__(self, name: str) -> Any:
        if name == "tensor" and "element" in vars(self):
            self.tensor = operator.getitem(*self.element)
            return self.tensor
        if name in ("backward", "item", "detach"):
            return getattr(self.tensor, name)
        raise AttributeError(f"'float' object has no attribute '{name}'")

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (float(self),)


def _arithmetic(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    def method(self: Number, *others: Any) -> Any:
        operands = [*others, self] if is_reflected else [self, *others]
        is_plain = all(type(each) in (int, float, Number) for each in operands)
        if not is_plain and not any(map(frameworks.owner, others)):
            return NotImplemented
        live = [each for each in operands if type(each) is Number and not (is_plain and each.history.is_spent)]
        plain = (float(each) if type(each) is Number else each for each in operands)
        given = [each.tensor if any(each is x for x in live) else x for each, x in zip(operands, plain, strict=True)]
        result = getattr(operator, name)(*given)
        return Number.of(result, live[0].history) if is_plain and live else result

    return method


for _name in ("add", "sub", "mul", "truediv", "pow", "neg", "abs"):
    setattr(Number, f"__{_name}__", _arithmetic(_name))
    if hasattr(float, f"__r{_name}__"):
        setattr(Number, f"__r{_name}__", _arithmetic(_name, is_reflected=True))


class History:
    """The graph behind what one call stored. PyTorch frees it in the backward pass; later calls then start afresh."""

    is_spent = False

    def spend(self) -> None:
        self.is_spent = True


class _Kept(NamedTuple):
    history: History
    # Undecorated, it would be NumPy's, which has no graph that a later call could run into.
    is_numpys: bool


class _Shadow(NamedTuple):
    """The gradient of a NumPy array that differentiated values were written into."""

    values: bytes
    tensor: Any
    history: History


_kept: dict[int, _Kept] = {}
_shadows: dict[int, _Shadow] = {}


def _remember(table: dict[int, Any], holder: Any, entry: Any) -> None:
    if id(holder) not in table:
        weakref.finalize(holder, table.pop, id(holder), None)
    table[id(holder)] = entry


def root_of(array: np.ndarray) -> np.ndarray:
    """The array whose memory `array` views. `as_strided` puts an object of its own between them."""
    base = array.base
    while base is not None:
        array = base if isinstance(base, np.ndarray) else array
        base = getattr(base, "base", None)
    return array


def has_shadows() -> bool:
    for key, shadow in list(_shadows.items()):
        if shadow.history.is_spent or not keeper_of(shadow.tensor).carries_gradient(shadow.tensor):
            _shadows.pop(key, None)
    return bool(_shadows)


def shadow_of(array: np.ndarray) -> Any:
    """A tensor with the gradient of the whole of the array's memory, if an earlier call left one."""
    if not _shadows or not has_shadows() or (shadow := _shadows.get(id(root := root_of(array)))) is None:
        return None
    return shadow.tensor if shadow.values == root.tobytes() else None


def was_stored(sources: Iterable[Any]) -> bool:
    """Whether an earlier call left one of them, so that `as_input` may have to detach it."""
    return not _kept.keys().isdisjoint(map(id, sources))


def as_input(source: Any, is_written: bool, reaches_result: Callable[[], bool]) -> Any:
    """What the op is given for one of its sources."""
    kept = _kept.get(id(source))
    if kept is not None and kept.history.is_spent and (kept.is_numpys or not reaches_result()):
        source = keeper_of(source).detached(source)
    return keeper_of(source).copied(source) if is_written and frameworks.owner(source) else source


def written_by(stores: Iterable[Store]) -> set[Hashable]:
    return {store.target.key for store in stores if isinstance(store.target, Source)}


def put_in_place(stores: Sequence[Store], outputs: Iterable[Any], sources: Sources, results: Sequence[Any]) -> None:
    """`outputs` has a tensor or a NumPy array for each `Stored`. `results` are what the op returns."""
    history, remaining = History(), iter(outputs)
    _refuse_shared_memory([sources[key] for key in written_by(stores)], list(sources.values()))
    found = [
        (store, trees.mapped(partial(_value_for, remaining, sources, history), store.structure)) for store in stores
    ]
    for result in filter(frameworks.owner, results):
        keeper_of(result).after_backward(result, history.spend)
    made: dict[int, Any] = {}
    for store, value in found:
        if not isinstance(store.target, Source):
            store.target(_with_objects(value, made))
        elif isinstance(target := sources[store.target.key], np.ndarray):
            _write_array(target, value, history)
        else:
            keeper_of(target).write(target, value, store.is_detached)


def _with_objects(tree: Any, made: dict[int, Any]) -> Any:
    def built(stand_in: Made) -> Any:
        if stand_in.key not in made:
            made[stand_in.key] = object.__new__(stand_in.kind)
            for name, value in stand_in.attributes.items():
                object.__setattr__(made[stand_in.key], name, _with_objects(value, made))
        return made[stand_in.key]

    return trees.folded(Made, built, tree)


def _value_for(outputs: Any, sources: Sources, history: History, leaf: Any) -> Any:
    if not isinstance(leaf, Stored):
        return sources[leaf.key] if isinstance(leaf, Source) else leaf
    value = next(outputs)
    if (framework := frameworks.owner(value)) is not None:
        backend, keeper = backend_for(framework), keeper_of(value)
        tensor = backend.cast(value, leaf.dtype)
        behind = [tensor] if leaf.reaches is None else [sources.get(key) for key in leaf.reaches]
        if any(frameworks.owner(each) and keeper.carries_gradient(each) for each in behind):
            if not keeper.after_backward(tensor, history.spend):
                return list(tensor) if isinstance(leaf, StoredList) else tensor
            if isinstance(leaf, StoredList):
                return Number.each_of(tensor, history)
            _remember(_kept, tensor, _Kept(history, not leaf.is_tensor))
            return Number.of(tensor, history) if leaf.is_number else tensor
        is_tensor = not (leaf.is_number or isinstance(leaf, StoredList)) and (leaf.is_tensor or leaf.reaches != ())
        if is_tensor or (value := backend.concrete(tensor)) is None:
            return keeper.detached(tensor)
    array = np.array(value, leaf.dtype if isinstance(leaf.dtype, np.dtype) else None)
    if isinstance(leaf, StoredList):
        return array.tolist() if leaf.is_number else list(array)
    return array.item() if leaf.is_number else array if array.shape else array[()]


def _write_array(target: np.ndarray, value: Any, history: History) -> None:
    framework = frameworks.owner(value)
    if framework is None:
        target[...] = value
        return
    values = backend_for(framework).concrete(value)
    if values is not None and not np.array_equal(target.astype(values.dtype), values, equal_nan=True):
        target[...] = values
    if keeper_of(value).carries_gradient(value):
        root = root_of(target)
        _remember(_shadows, root, _Shadow(root.tobytes(), value, history))


def _memory_of(source: Any) -> np.ndarray | None:
    if isinstance(source, np.ndarray):
        return source
    if not can_write(source, is_detached=True):
        return None
    backend = backend_for(frameworks.owner(source) or "")
    return None if backend.on_accelerator([source]) else backend.concrete(source)


def _refuse_shared_memory(written: Sequence[Any], sources: Sequence[Any]) -> None:
    """The op saw each source as an array of its own."""
    memories = {id(each): memory for each in sources if written and (memory := _memory_of(each)) is not None}
    for key in memories.keys() & map(id, written):
        if any(other != key and np.shares_memory(memories[key], memory) for other, memory in memories.items()):
            raise NotDifferentiableError(
                f"{user_line()}: the function writes into an array that shares its memory with another of its inputs. "
                "Pass the whole array and slice it inside, or pass a copy."
            )
