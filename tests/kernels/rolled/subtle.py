"""Corners of Python's containers and iterators. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""

import collections
import copy
import enum
import heapq
import itertools
from typing import NamedTuple

import numpy as np


class _Ranked(NamedTuple):
    a: float
    b: float

    def __lt__(self, other):
        return self.b < other.b


class _Box:
    def __init__(self, v):
        self.v = v

    def __lt__(self, other):
        return self.v < other.v


class _Colour(enum.Enum):
    A = 1
    B = 2


def list_in_tuple_after_pop(x, w):
    items = []
    for r in x:
        items.append((r[0], [r[1], r[2]]))
    first = items.pop(0)
    return first[1][0]


def list_in_tuple_after_set(x, w):
    items = []
    for r in x:
        items.append((r[0], [r[1], r[2]]))
    first = items[0]
    items[0] = items[1]
    return first[1][0]


def heap_of_paths(x, w):
    h = []
    for r in x:
        heapq.heappush(h, (r[0], [r[1], r[2]]))
    c, p = heapq.heappop(h)
    return c + p[0]


def list_sought(x, w):
    seen = []
    for r in x:
        seen.append([int(r[0] > 0), int(r[1] > 0)])
    return w * ([int(w[0] > 0), 7] in seen)


def number_among_tuples(x, w):
    seen = []
    for r in x:
        seen.append((int(r[0] > 0), 1))
    return w * (1 in seen)


def deque_copied(x, w):
    d = collections.deque(w, maxlen=3)
    e = copy.copy(d)
    e.append(x[0, 0])
    return sum(e)


def deque_added(x, w):
    d = collections.deque(w, maxlen=3)
    return sum(d + d)


def deque_compared(x, w):
    d = collections.deque()
    return w * (d == [])


def deque_class(x, w):
    d = collections.deque()
    return w * isinstance(d, list)


def tuples_with_their_own_order(x, w):
    h = []
    for r in x:
        heapq.heappush(h, _Ranked(r[0], r[1]))
    return h[0].a


def tuples_sorted_in_their_own_order(x, w):
    return sorted([_Ranked(r[0], r[1]) for r in x])[0].a


def reflected_comparison(x, w):
    a, b, t = _Box(w[0]), _Box(w[1]), 0.0
    for r in x:
        if a > b:
            t += r[1]
        a.v = r[0]
    return t


def tuple_identity(x, w):
    p = [(r[0], r[1]) for r in x]
    t = 0.0
    for a in p:
        for b in p:
            if a is not b:
                t += a[0] * b[1]
    return t


def buckets_copied_deeply(x, w):
    b = [[] for _ in range(2)]
    for r in x:
        b[int(r[0] > 0)].append(r[1])
    c = copy.deepcopy(b)
    for r in x:
        c[int(r[1] > 0)].append(r[2])
    return sum(b[0]) + sum(b[1]) + 0 * w


def objects_copied_deeply(x, w):
    b = [_Box(r[0]) for r in x]
    c = copy.deepcopy(b)
    for o in c:
        o.v += 1
    return sum(o.v for o in b)


def array_held_twice_copied_deeply(x, w):
    a = w * 1
    c = copy.deepcopy([a, a])
    c[0] += 1
    return c[1]


def any_with_effects(x, w):
    s = np.zeros(1)

    def visit(v):
        s[0] += v
        return v > 0

    any(visit(r[0]) for r in x)
    return s


def all_with_effects(x, w):
    seen = set()

    def new(v):
        if v in seen:
            return False
        seen.add(v)
        return True

    all(new(int(r[0] * 2)) for r in x)
    return w * len(seen)


def next_with_effects(x, w):
    s = []

    def g():
        for r in x:
            s.append(r[1])
            if r[0] > 0:
                yield r[0]

    return next(g(), 0.0) + sum(s)


def next_without_end(x, w):
    return w * next(i for i in itertools.count() if i > abs(w[0]) * 3)


def any_that_assigns(x, w):
    k = 0.0
    if any((k := r[1]) > 0 for r in x):
        return k
    return -k


def islice_with_effects(x, w):
    s = np.zeros(1)

    def g():
        for i in (1, 2, 3):
            s[0] += i
            yield i

    return w * sum(itertools.islice(g(), 2)) + s


def pairwise_written(x, w):
    v = x[:, 0].copy()
    for i, (a, b) in enumerate(itertools.pairwise(v)):
        v[i + 1] = a + b
    return v


def pairwise_list_written(x, w):
    v = [r[0] for r in x]
    for i, (a, b) in enumerate(itertools.pairwise(v)):
        v[i + 1] = a + b
    return np.array(v)


def product_written(x, w):
    v = x[:, 0].copy()
    for a, b in itertools.product(v, w):
        v[-1] += a * b
    return v


def product_of_enumerate_written(x, w):
    v = x[:, 0].copy()
    for (i, a), b in itertools.product(enumerate(v), w):
        v[-1] += a * b
    return v


def combinations_written(x, w):
    v = x[:, 0].copy()
    for a, b in itertools.combinations(v, 2):
        v[-1] += a * b
    return v


def empty_slice_assigned(x, w):
    v = [r[0] for r in x]
    v[2:2] = [w[0]]
    return np.array(v)[:4]


def slice_at_the_end_assigned(x, w):
    v = w.tolist()
    v[3:] = [x[0, 0]]
    return np.array(v)


def dict_view_read_later(x, w):
    d = {"a": w[0], "b": w[1]}
    v = d.values()
    d["a"] = w[2]
    return sum(v)


def dict_changed_ahead_of_its_loop(x, w):
    d = {"a": w[0], "b": w[1]}
    t = 0.0
    for k, v in d.items():
        d["b"] += v
        t += v
    return t


def sum_that_gains_an_axis(x, w):
    t = 0
    for r in x:
        if r[0] > 5:
            t += r
    t += w[None]
    return t


def empty_list_or_array(x, w):
    o = []
    for r in x:
        if r[0] > 5:
            o = np.append(o, r[1])
    return np.sum(o + [1.0])


def class_of_item(x, w):
    v = [1, 2.5] * 10
    t = 0.0
    for i in range(len(x)):
        match v[i]:
            case int():
                t += x[i, 0]
    return t


def none_or_a_member(x, w):
    s = None
    t = 0.0
    for r in x:
        if s is _Colour.A:
            t += r[1]
        if r[0] > 0:
            s = _Colour.A
    return t


def attributes_as_a_dict(x, w):
    o = _Box(w[0])
    t = 0.0
    for r in x:
        t += o.__dict__["v"]
        o.v = r[0]
    return t


def unzipped_as_an_index(x, w):
    p = [(int(r[0] > 0), r[1]) for r in x[:2]]
    i, v = zip(*p)
    return x[i]


def column_ravelled(x, w):
    a = x.copy()
    a[:, 0].ravel()[0] = w[0]
    a[1].ravel()[0] = w[1]
    return a


def transpose_made_contiguous(x, w):
    a = x.copy()
    np.ascontiguousarray(a.T)[0, 0] = w[0]
    np.ascontiguousarray(a)[1, 0] = w[1]
    return a


def dict_view_searched_later(x, w):
    table = {"a": 1.0, "b": 2.0}
    values = table.values()
    table["a"] = 3.0
    return w * (3.0 in values) + np.fromiter(values, float).sum()


def two_yields_in_one_statement(x, w):
    def pairs():
        for row in x:
            (yield row[0]), (yield row[1])

    total = 0.0
    for value in pairs():
        total += value
        if value > 0.1:
            break
    return total


def flag_of_either_type_is_inverted(x, w):
    rising, total = False, 0.0
    for row in x:
        total += ~rising * row @ w
        if row[0] > 0:
            rising = row[1] > 0
    return total


def flags_of_either_type_are_added(x, w):
    first, second, total = True, True, 0.0
    for row in x:
        if row[0] > 0:
            first, second = row[1] > 0, row[2] > 0
        total += (first + second) * row @ w
    return total
