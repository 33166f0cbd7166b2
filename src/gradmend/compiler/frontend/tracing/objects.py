"""Real Python objects: passing values to and from them, and reading and changing their attributes."""

from __future__ import annotations

import inspect
import operator
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np

from gradmend.compiler import trees
from gradmend.compiler.errors import NeedsValue, Unsupported
from gradmend.compiler.frontend import origins
from gradmend.compiler.frontend.library import asarray, lookup
from gradmend.compiler.frontend.library.constants import changeable
from gradmend.compiler.frontend.library.tensors import dtype_of
from gradmend.compiler.frontend.models import Model, modeller_of
from gradmend.compiler.frontend.origins import offers
from gradmend.compiler.frontend.surface import Surface
from gradmend.compiler.frontend.tracing import outside, pools
from gradmend.compiler.frontend.tracing.builder import builder
from gradmend.compiler.frontend.tracing.facts import CannotRoll, Unusable
from gradmend.compiler.frontend.tracing.frames import Frame
from gradmend.compiler.frontend.tracing.lists import Listed
from gradmend.compiler.frontend.tracing.records import Fields
from gradmend.compiler.frontend.tracing.values import NOTHING, UNBOUND, present, settled
from gradmend.compiler.ir.sizes import Sym
from gradmend.frameworks import owner as framework_of

_PLAIN = (int, float, complex, str, type(None), np.generic, np.dtype, type, range)
# What `solve_ivp` reads from a function.
_EVENT_FLAGS = ("terminal", "direction")
_CONTAINERS = (tuple, list, dict, set, str, np.ndarray)


def is_followed(function: Any) -> bool:
    """Whether capture reads the source of `function`, in place of calling it."""
    module = origins.module_of(function)
    if module.startswith("gradmend."):
        return not module.startswith("gradmend.compiler.") or module.endswith("prelude")
    return any(origins.is_users(function, package) for package in ("", *builder().packages))


def holds_traced(value: Any) -> bool:
    if isinstance(value, _PLAIN):
        return False
    if isinstance(value, Model):
        return value._is_traced
    if isinstance(value, (Surface, Sym, Unusable)) or offers(value, "_as_array") or offers(value, "_is_lazy"):
        return True
    if isinstance(value, slice):
        return holds_traced((value.start, value.stop, value.step))
    if isinstance(value, (tuple, list, dict)):
        return any(map(holds_traced, up_to_date(value).values() if isinstance(value, dict) else value))
    return not isinstance(value, (np.ndarray, ModuleType)) and framework_of(value) is not None


def real(value: Any) -> Any:
    """`value` for code that knows nothing of tracing. Arrays are read-only, as a change to them would be lost."""
    if isinstance(value, _PLAIN):
        return value
    value = settled(present(value))
    if isinstance(value, Model):
        return value._real()
    if isinstance(value, Sym):
        return operator.index(value)
    if isinstance(value, Surface):
        array = np.array(value._needed(), value.dtype)
        array.flags.writeable = False
        return array if array.ndim else array[()]
    if isinstance(value, np.ndarray):
        view = value.view()
        view.flags.writeable = False
        return view
    if isinstance(value, slice):
        return slice(real(value.start), real(value.stop), real(value.step))
    if isinstance(value, Listed):
        return [real(item) for item in value]
    if offers(value, "_is_lazy"):
        return value.real()
    if id(up_to_date(value)) in builder().attributes and not isinstance(value, dict):
        raise NeedsValue("an object that may hold traced values is passed to code that cannot be followed")
    return trees.mapped(real, value) if isinstance(value, (tuple, list, dict)) and holds_changeable(value) else value


def holds_changeable(tree: Any) -> bool:
    leaves = trees.leaves(tree)
    return leaves[0] is not tree and any(not isinstance(leaf, _PLAIN) for leaf in leaves) if leaves else False


def adopted(result: Any, sources: Iterable[Any] = ()) -> Any:
    """What a real call returned, such that the user's code may go on to change it if it is new."""
    if isinstance(result, _PLAIN):
        return result
    sources = list(sources)
    if type(result) is np.ndarray and result.ndim and result.dtype.kind in "biufc" and result.dtype != np.uint64:
        arrays = [leaf for leaf in trees.leaves(tuple(sources)) if isinstance(leaf, np.ndarray)]
        if not result.flags.writeable or any(np.may_share_memory(result, array) for array in arrays):
            return result
        return asarray(result)._copied()
    if any(result is source for source in sources):
        return result
    if type(result) is list:
        return Listed(adopted(item, sources) for item in result)
    if type(result) is tuple:
        return tuple(adopted(item, sources) for item in result)
    if modeller_of(result) is not None:
        return changeable(result)
    return allocated(result) if isinstance(result, (dict, set)) else settled(result)


def allocated(made: Any) -> Any:
    b = builder()
    if id(made) not in b.allocated and type(made) is dict:
        b.attributes[id(made)] = Fields("dict")
        note_entries(made)
        pools.admit(made)
    b.allocated.setdefault(id(made), (made, b.region))
    return made


def note_entries(target: Any) -> None:
    """A dict that the function made keeps its values as variables too, so that loops and branches can change them."""
    if type(target) is dict and (frame := builder().attributes.get(id(target))) is not None:
        frame.entries = {str(place): value for place, value in enumerate(target.values())}


def up_to_date(target: Any) -> Any:
    """`target`, whose own values are now those of its variables, if it is such a dict or a view of one."""
    if (view := builder().dict_views.get(id(target))) is not None:
        up_to_date(view[1])
    if type(target) is dict and (frame := builder().attributes.get(id(target))) is not None:
        target.update({key: frame.read(str(place)) for place, key in enumerate(target)})
    return target


def variable_for(target: Any, key: Any) -> tuple[Frame, str] | None:
    frame = builder().attributes.get(id(target)) if type(target) is dict and key in target else None
    return None if frame is None else (frame, str(list(target).index(key)))


def allocated_with_attributes(made: Any) -> Any:
    builder().attributes[id(made)] = Fields("object")
    return allocated(made)


@contextmanager
def changing(target: Any) -> Iterator[None]:
    b = builder()
    if isinstance(target, np.ndarray):
        b.ask_to_write(target)
    if id(target) not in b.allocated:
        if not isinstance(target, (list, dict)) or len(b.regions) > 1 or id(target) in b.argument_copies:
            raise Unsupported(f"a {type(target).__name__} that outlives the call is changed")
        b.note_effect()
        b.effects.before_changing(target)
        yield
        return
    if b.allocated[id(target)][1] is not b.region:
        raise CannotRoll(f"a {type(target).__name__} is changed inside a loop or branch")
    if (fields := b.attributes.get(id(target))) is not None:
        fields.before_change()
    b.note_effect()
    up_to_date(target)
    yield
    note_entries(target)


def by_method(name: str, target: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The result of the special method `name`, if the user's own class defines it."""
    if isinstance(target, (*_PLAIN, Surface, Sym, tuple, list, dict, np.ndarray)) and not _is_users_class(type(target)):
        return NotImplemented
    method = getattr(type(target), name, None)
    if isinstance(method, FunctionType) and is_followed(method):
        return builder().call(watched(getattr, type(target), name), target, *args, **kwargs)
    return NotImplemented


def _is_users_class(kind: type) -> bool:
    return kind.__module__.partition(".")[0] not in ("builtins", "numpy", "gradmend")


def indexer_of(container: Any) -> Any:
    """The library's version of an object such as `np.r_`."""
    return lookup(getattr(container, "__getitem__", None))


def get_attribute(target: Any, name: str) -> Any:
    target = present(target)
    if isinstance(target, Sym):
        target = asarray(target)
    if isinstance(target, Surface):
        found = dtype_of(target) if name == "dtype" else getattr(target, name)
        return Shape(found) if name == "shape" else settled(found)
    if outside.is_variable(target, name):
        return outside.read(target, name)
    if isinstance(target, Model) or (name in _EVENT_FLAGS and offers(target, "keyword_defaults")):
        return settled(getattr(target, name))
    if isinstance(target, ModuleType):
        return settled(watched(getattr, target, name))
    if (attributes := builder().attributes.get(id(up_to_date(target)))) is not None and name in attributes.entries:
        return attributes.read(name)
    if name == "__dict__" and (attributes is not None or builder().changes.places):
        raise NeedsValue("`__dict__` of an object that may hold traced values is read")
    described = inspect.getattr_static(type(target), name, None)
    if isinstance(described, property) and isinstance(described.fget, FunctionType) and is_followed(described.fget):
        return builder().call(watched(getattr, type(target), name).fget, target)
    if isinstance(target, super):
        found = getattr(target, name)
        builder().guards.is_repeatable &= isinstance(found, MethodType)
        return settled(found)
    # What a container or an array holds was noted when it came in.
    is_covered = (
        id(target) in builder().allocated
        or type(target) in _CONTAINERS
        or isinstance(target, (Listed, Shape, np.generic))
    )
    is_covered |= isinstance(target, tuple) and name in getattr(target, "_fields", ())
    if id(target) in builder().attributes and described is not None:
        watched(getattr, type(target), name)
    return settled(getattr(target, name) if is_covered else watched(getattr, target, name))


def watched(read: Callable[[Any, str], Any], target: Any, name: str) -> Any:
    return builder().guards.watch(read, target, name, read(target, name))


class Shape(tuple[Any, ...]):
    """A tuple that also answers as a framework's shape does."""

    def as_list(self) -> Listed:
        return Listed(self)

    @property
    def rank(self) -> int:
        return len(self)

    ndims = rank

    def __getitem__(self, key: Any) -> Any:
        found = super().__getitem__(key)
        return Shape(found) if isinstance(key, slice) else found


def assigns_by_method(target: Any, name: str) -> bool:
    if isinstance(target, Surface):
        return False
    described = inspect.getattr_static(type(target), name, None)
    return isinstance(described, property) or is_followed(type(target).__setattr__)


def _attribute_or_none(target: Any, name: str) -> Any:
    return getattr(target, name, None)


def _attribute_or_unbound(target: Any, name: str) -> Any:
    return getattr(target, name, UNBOUND)


def put_attribute(target: Any, name: str, value: Any) -> None:
    """For an object that the function made."""
    b = builder()
    attributes = b.attributes[id(target)]
    attributes.assign(name, value)
    # Code that is not followed sees the real attribute, which cannot hold what differs between iterations.
    object.__setattr__(target, name, value if b.region is attributes.home else NOTHING)


def set_attribute(target: Any, name: str, value: Any) -> None:
    b = builder()
    if isinstance(target, Model):
        target._assign(name, value)
    elif (
        offers(target, "keyword_defaults")
        and target.parent is not None
        and target.parent.home is b.region
        and name in _EVENT_FLAGS
    ):
        vars(target)[name] = real(value)
    elif isinstance(target, Surface):
        if name not in ("real", "imag", "flat"):
            raise Unsupported(f"`.{name}` of an array is assigned")
        setattr(target, name, value)
    elif assigns_by_method(target, name):
        setter = getattr(watched(_attribute_or_none, type(target), name), "fset", None)
        if not (isinstance(setter, FunctionType) and is_followed(setter)) or is_followed(type(target).__setattr__):
            raise Unsupported("an attribute is assigned through a method")
        b.call(setter, target, value)
    elif id(target) in b.attributes:
        put_attribute(target, name, value)
    elif id(target) in b.layers_called:
        raise Unsupported("an attribute of a sub-layer is assigned between its calls")
    elif len(b.regions) > 1 or outside.is_variable(target, name) or not isinstance(value, _PLAIN):
        outside.assign(outside.Place(target, name, _attribute_or_unbound, setattr), value)
    else:
        b.note_effect()
        b.effects.set_attribute(target, name, value)
