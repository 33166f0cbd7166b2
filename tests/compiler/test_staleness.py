"""Every way of reading something from outside the function sees it change."""

import collections
import dataclasses
import enum
import functools
import itertools
import operator
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import gradmend
from tests.compiler.oracle import check

X = np.random.default_rng(0).normal(size=(4, 3))
LEVEL = 1.0


@dataclasses.dataclass
class Settings:
    gain: float = 1.0

    def __call__(self, x):
        return x * self.gain

    def __rmul__(self, x):
        return x * self.gain

    __array_ufunc__ = None


class Slotted:
    __slots__ = ("gain",)


class Forwarding:
    def __init__(self, table):
        self.table = table

    def __getattr__(self, name):
        return self.table[name]

    def __getitem__(self, name):
        return self.table[name]


class Base:
    gain = 1.0

    @classmethod
    def of_class(cls):
        return cls.gain


class Derived(Base):
    def inherited(self):
        return super().gain


class Mode(enum.Enum):
    ONLY = SimpleNamespace(gain=1.0)


def defaulted(gain=1.0, *, named=1.0):
    return gain * named


def drawn(source):
    yield source.gain


class World:
    """Holds one number in many forms. `set` changes them all, in place where that can be done."""

    def __init__(self):
        self.settings, self.slotted, self.table, self.array = Settings(), Slotted(), {}, np.zeros(2000)
        self.forwarding, self.queue, self.derived = Forwarding(self.table), collections.deque(), Derived()
        self.view, self.nested, self.long, self.members = self.array[1::7], ([], {}), [0.0] * 2000, set()
        self.zero_axes, self.objects, self.shrinking = np.zeros(()), np.array([None]), []
        self.ordered, self.values, self.bytes = collections.OrderedDict(), self.table.values(), bytearray(1)
        self.bound, self.polynomial = functools.partial(operator.getitem, self.table), np.poly1d([1.0, 1.0])
        self.vectorised = np.vectorize(lambda value: value * self.settings.gain)

    def set(self, gain):
        global LEVEL
        LEVEL = self.settings.gain = self.slotted.gain = self.table["gain"] = Base.gain = gain
        self.array[1000 + 2] = self.long[1500] = self.objects[0] = self.ordered["gain"] = Mode.ONLY.value.gain = gain
        self.zero_axes[()] = self.nested[1]["gain"] = self.polynomial.coeffs[0] = defaulted.attribute = gain
        self.nested[0][:], self.shrinking[:], self.bytes[0] = [gain], [0] * int(gain), int(gain)
        self.queue.append(gain)
        self.members.add(gain)
        defaulted.__kwdefaults__["named"] = gain
        vars(self).update({f"has_{gain:.0f}": True})


READERS = {
    "dataclass": lambda x, w: x * w.settings.gain,
    "callable object": lambda x, w: w.settings(x),
    "reflected operator": lambda x, w: x * w.settings,
    "asdict": lambda x, w: x * dataclasses.asdict(w.settings)["gain"],
    "vars": lambda x, w: x * vars(w.settings)["gain"],
    "__dict__": lambda x, w: x * w.settings.__dict__["gain"],
    "getattr": lambda x, w: x * getattr(w.settings, "gain", 0),
    "getattr default": lambda x, w: x * getattr(w, "has_2", 3),
    "hasattr": lambda x, w: x * (1 + hasattr(w, "has_2")),
    "attrgetter": lambda x, w: x * operator.attrgetter("settings.gain")(w),
    "equality": lambda x, w: x * (1 + (w.settings == Settings(2.0))),
    "text": lambda x, w: x * (1 + ("2" in f"{w.settings}")),
    "repr": lambda x, w: x * (1 + ("2" in repr(w.settings))),
    "slots": lambda x, w: x * w.slotted.gain,
    "__getattr__": lambda x, w: x * w.forwarding.gain,
    "__getitem__": lambda x, w: x * w.forwarding["gain"],
    "class attribute": lambda x, w: x * Derived.gain,
    "class method": lambda x, w: x * Derived.of_class(),
    "super": lambda x, w: x * w.derived.inherited(),
    "new instance": lambda x, w: x * Derived().gain,
    "enum": lambda x, w: x * Mode.ONLY.value.gain,
    "global": lambda x, w: x * LEVEL,
    "globals()": lambda x, w: x * globals()["LEVEL"],
    "module": lambda x, w: x * sys.modules[__name__].LEVEL,
    "function attribute": lambda x, w: x * defaulted.attribute,
    "keyword default": lambda x, w: x * defaulted(),
    "generator": lambda x, w: x * sum(drawn(w.settings)),
    "sort key": lambda x, w: x * min([1, 2, 3], key=lambda value: abs(value - LEVEL)),
    "dict.get": lambda x, w: x * w.table.get("gain"),
    "dict view": lambda x, w: x * sum(w.values),
    "unpacked dict": lambda x, w: Settings(**w.table)(x),
    "ordered dict": lambda x, w: x * w.ordered["gain"],
    "partial": lambda x, w: x * w.bound("gain"),
    "deque": lambda x, w: x * w.queue[-1],
    "set": lambda x, w: x * (1 + (2.0 in w.members)),
    "nested": lambda x, w: x * w.nested[0][0] * w.nested[1]["gain"],
    "length": lambda x, w: x * len(w.shrinking),
    "long list": lambda x, w: x * w.long[1500],
    "chain": lambda x, w: x * sum(itertools.chain(*w.nested[:1])),
    "bytearray": lambda x, w: x * w.bytes[0],
    "large array": lambda x, w: x * w.array.sum(),
    "view": lambda x, w: x * w.view.max(),
    "array with no axes": lambda x, w: x * w.zero_axes,
    "array of objects": lambda x, w: x * w.objects[0],
    "polynomial": lambda x, w: w.polynomial(x),
    "polynomial of a constant": lambda x, w: x * w.polynomial(1.0),
    "vectorize": lambda x, w: w.vectorised(x),
    "vectorize of a constant": lambda x, w: x * w.vectorised(np.ones(3)),
    "callback on constants": lambda x, w: x * np.fromfunction(lambda i: i * LEVEL, (3,)),
}


@pytest.mark.parametrize("as_argument", [False, True])
@pytest.mark.parametrize("name", READERS)
def test_a_change_is_seen(name, as_argument):
    read, world = READERS[name], World()
    op = gradmend.differentiable(read if as_argument else lambda x: read(x, world))
    for gain in (1.0, 1.0, 1.0, 2.0, 3.0, 1.0):
        world.set(gain)
        check(lambda x: op(x, world) if as_argument else op(x), lambda x: read(x, world), [X])


@pytest.mark.parametrize("route", [None, "tensor", "native"])
def test_an_object_that_keeps_an_array_does_not_miss_a_later_write(route):
    import torch

    def masked_sum(x):
        table = np.zeros(4)
        masked = np.ma.array(table)
        table[:] = x
        return masked.sum() * x

    with pytest.raises(TypeError, match=r"test_staleness\.py:\d+"):
        gradmend.differentiable(masked_sum, route=route)(torch.ones(4, requires_grad=True))
