"""Python's own objects and tools. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""

import enum
import itertools
import math
import operator
import warnings
from collections import Counter
from dataclasses import dataclass, replace

import numpy as np


def sorted_by_an_item_getter(x, w):
    o = [(r @ w, i) for i, r in enumerate(x)]
    o.sort(key=operator.itemgetter(0))
    return np.array([a * i for a, i in o[:2]])


def counted_labels(x, w):
    c = Counter((int(v > 0) for v in x[:, 0]))
    return sum((r @ w / c[int(r[0] > 0)] for r in x))


def table_of_functions(x, w):
    total = 0.0
    for row in x:
        kind = "up" if row[0] > 0 else "down"
        payoff = {"up": lambda s: max(s - w[0], 0), "down": lambda s: w[1] * s}[kind]
        total += payoff(row[1]) * {"up": w[2], "down": 2.0}[kind] + [np.sin, np.cos, abs][np.argmax(row)](row @ w)
    return total


def diagonal_updated_through_flat(x, w):
    k = x.T @ x
    k.flat[::4] += w
    return k


class _Doubled:
    def __init__(self, value):
        self._value = value

    @property
    def value(self):
        return self._value / 2

    @value.setter
    def value(self, new):
        self._value = new * 2

    def __getitem__(self, key):
        return self._value[key].copy()

    def __setitem__(self, key, new):
        self._value[key] = new


def updated_through_methods(x, w):
    held = _Doubled(x * 1.0)
    held.value += w
    held[0] *= w
    return held.value


class _Body:
    def __init__(self, position):
        self.position = np.array(position)
        self.before = np.array(position)
        self.is_fixed = False
        self.leader = None

    def move(self, force):
        if self.is_fixed:
            return
        speed = self.position - self.before
        self.before = self.position
        self.position = self.position + 0.5 * speed + force
        if self.position[2] < -1:
            self.position[2] = -1


class _Link:
    def __init__(self, one, other):
        self.one = one
        self.other = other

    def pull(self):
        gap = 0.2 * np.tanh(self.other.position - self.one.position)
        self.one.position += gap
        self.other.position -= gap


class _Box:
    def __init__(self, value):
        self.value = value


def list_of_dicts_sorted(x, w):
    found = []
    for row in x:
        if row[0] > 0:
            found.append({"row": row, "score": row @ w})
    found.sort(key=lambda each: each["score"])
    return sum((each["row"][1] * each["score"] * rank for rank, each in enumerate(found)))


def linked_bodies(x, w):
    bodies = [_Body(row) for row in x]
    bodies[0].is_fixed = True
    links = [_Link(bodies[i], bodies[i + 1]) for i in range(len(x) - 1)]
    for step in range(20):
        for body in bodies:
            body.move(0.1 * w)
        for link in links:
            link.pull()
    return np.array([body.position + body.before for body in bodies])


def objects_told_apart(x, w):
    bodies = [_Body(row) for row in x]
    for body in bodies:
        for other in bodies:
            if other is not body and other != bodies[0] and (other.position @ w > body.position @ w):
                body.leader = other
    return sum((body.position @ body.leader.position for body in bodies if body.leader is not None))


def dicts_changed_in_a_list(x, w):
    states = [{"level": row[0], "hits": 0} for row in x]
    for row in x:
        state = states[np.argmax(row) % len(x)]
        state["level"] = np.tanh(state["level"] + row @ w)
        state["hits"] += 1
    return np.array([state["level"] * state["hits"] for state in states])


def attributes_that_share_an_array(x, w):
    bodies = [_Body(row) for row in x]
    for body in bodies:
        if body.position[0] > 0:
            body.before = body.position
        body.position *= w
    return np.array([body.before for body in bodies])


def one_object_listed_many_times(x, w):
    box, boxes = (_Box(0.0), [])
    for row in x:
        box.value = box.value + row @ w
        if row[0] > 0:
            boxes.append(box)
    return sum((each.value for each in boxes)) + box.value


def matched_tuple(x, w):
    total = 0.0
    for i, row in enumerate(x):
        match (i % 3, int(row[0] > 0)):
            case [0, 0]:
                continue
            case [1 | 2 as k, 1] if row[1] > 0:
                total += k * row @ w
            case [_, side]:
                total = total * 0.9 + side * w[0]
    return total


def sums_started_by_hand(x, w):
    sums = {}
    for row in x:
        label = int(row[0] > 0)
        if label not in sums:
            sums[label] = np.zeros(3)
        sums[label] += row * w
    for label, total in sums.items():
        sums[label] = total * (label + 1)
    return sum(sums.values())


def grid_of_cells(x, w):
    cells = {}
    for i, row in enumerate(x):
        cells.setdefault((math.floor(row[0]), math.floor(row[1])), []).append(i)
    total = 0.0
    for (a, b), members in cells.items():
        for j in cells.get((a + 1, b), []):
            total += np.tanh((x[members] - x[j]) @ w).sum()
    return total


def set_that_empties(x, w):
    left = set(range(1, len(x)))
    here = 0
    total = 0.0
    while left:
        nearest = min(left, key=lambda j: np.sum((x[j] - x[here]) ** 2))
        total += (x[nearest] - x[here]) ** 2 @ w
        left.remove(nearest)
        here = nearest
    return total


def written_through_both_shapes(x, w):
    table = np.zeros(x.shape)
    flat = table.ravel()
    pairs = flat.reshape(3, -1)
    for i in range(x.size):
        flat[i] = x.flat[-1 - i] * w[i % 3]
    for i in range(len(x)):
        table[i] *= x[i]
    np.add.at(pairs, np.argmax(x, 1), x[:, 0])
    for i in range(len(x)):
        table.flat[2 * i] += w[0]
    return (table, flat)


def sum_that_may_stay_a_scalar(x, w):
    out = np.zeros_like(x)
    for i in range(len(x)):
        force = 0
        for other in x:
            if other[0] > x[i, 0]:
                force += np.tanh(other - x[i]) * w
        out[i] = force / 2
    return out


def ordered_pairs(x, w):
    total = 0.0
    for a, b in itertools.permutations(range(len(x)), 2):
        if x[a, 0] > 0:
            total += np.sin(x[a] @ w - 2 * x[b, 1])
    for a, b, c in itertools.combinations(x[:, 0], 3):
        total += a * b * b * np.sin(c)
    return total + sum((a[0] * b[1] for a, b in itertools.combinations_with_replacement(x, 2)))


def list_replaced_or_appended_to(x, w):
    items = [w[0], w[1]]
    if x[0, 0] > 0:
        items = [w[2]]
    else:
        items.append(x[1] @ w)
    run, total = ([], 0.0)
    for v in x @ w:
        if v > 0.5:
            total += sum(run) ** 2
            run = []
        else:
            run.append(v)
    return total + sum(items)


def _windows(v, k):
    for i in range(len(v) - k + 1):
        yield v[i : i + k]


def generator_left_by_a_return(x, w):

    def first():
        for a in _windows(x @ w, 2):
            if a[0] > 0.5:
                return a * 2
        return w[:2]

    return first()


def generator_left_between_its_effects(x, w):
    calls = np.zeros(1)

    def g():
        for r in x:
            yield r[0]
            calls[0] += 1
            yield r[1]
            calls[0] += 10
        calls[0] += 1000

    for v in g():
        if v > 1:
            break
        if v < 0:
            continue
        calls[0] += v
    return calls * w[0]


def counted_without_end(x, w):
    y = x[0] @ w
    for k in itertools.count():
        y = y * 0.5
        if abs(y) < 0.01:
            break
    return y * k


class _Kind(enum.Enum):
    A = 0
    B = 1


def state_as_an_enum(x, w):
    s = _Kind.A
    t = 0.0
    for r in x:
        if s is _Kind.A and r[0] > 0.5:
            s = _Kind.B
        elif s == _Kind.B and r[0] < 0:
            s = _Kind.A
        if s == _Kind.B:
            t += r @ w
    return t


@dataclass(frozen=True)
class _St:
    a: float
    b: float = 0.0


def frozen_dataclass_replaced(x, w):
    s = _St(w[0])
    for r in x:
        s = replace(s, a=np.tanh(s.a + r[0]), b=s.b + s.a)
    return s.b


def pooled_blocks(x, w):
    bs = []
    for v in x @ w:
        bs.append([v, 1])
        while len(bs) > 1 and bs[-2][0] > bs[-1][0]:
            m, n = bs.pop()
            bs[-1][0] = (m * n + bs[-1][0] * bs[-1][1]) / (n + bs[-1][1])
            bs[-1][1] += n
    return sum((m * m * n for m, n in bs))


def slice_of_a_list_assigned(x, w):
    b = [0.0] * 3
    o = []
    for v in x[:, 0]:
        b[1:] = b[:-1]
        b[0] = v
        o.append(np.dot(b, w))
    return np.array(o)


def listed_arrays_changed_in_place(x, w):
    o = [r * w for r in x]
    for y in o:
        y /= np.linalg.norm(y)
    return np.array(o)


def warning_that_never_shows(x, w):
    t = 0.0
    for r in x:
        if r[0] > 10:
            warnings.warn(f"big {r[0]}")
            continue
        t += r @ w
    return t
