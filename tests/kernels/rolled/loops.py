"""Functions whose loops must stay loops. Each public one takes `x` of shape (n, 3) and `w` of shape (3,)."""

import collections
import dataclasses
import functools
import itertools
import math

import numpy as np


def rows_appended_to_a_list(x, w):
    out = []
    for row in x:
        line = []
        for weight in w:
            line.append(row[0] * weight)
        out.append(line)
    return np.array(out)


def rows_filled_after_they_are_appended(x, w):
    out = []
    for i in range(len(x)):
        out.append([])
        for j in range(len(w)):
            out[i].append(x[i, j] * w[j])
    return np.array(out)


def table_of_lists(x, w):
    table = [[0] * (len(w) + 1) for _ in range(len(x) + 1)]
    for i in range(1, len(x) + 1):
        for j in range(1, len(w) + 1):
            table[i][j] = max(table[i - 1][j], table[i][j - 1]) + x[i - 1][j - 1] * w[j - 1]
    return table[-1][-1]


def nested_comprehensions(x, w):
    return np.array([[sum(a * b for a, b in zip(row, w, strict=True)) * c for c in w] for row in x])


def filtered_list(x, w):
    kept = [row @ w for row in x if row[0] > 0]
    return sum(kept) / max(len(kept), 1)


def counter_across_loops(x, w):
    out, at = np.zeros(x.size), 0
    for row in x:
        for j in range(3):
            out[at] = row[j] * w[j]
            at += 1
    return out


def counted_while(x, w):
    i, total = 0, 0
    while i < len(x):
        total += x[i] @ w
        i += 1
    return total * i


def best_and_its_place(x, w):
    best = None
    for i, row in enumerate(x):
        score = row @ w
        if best is None or score > best:
            best, place = score, i
    return best * x[place]


def returns_from_a_loop(x, w):
    for row in x:
        for value in row:
            if value > 1.5:
                return value * w
    return w


def appended_scalars(x, w):
    out = np.array([])
    for row in x:
        out = np.append(out, row @ w)
    return out


def appended_to_an_empty_list(x, w):
    out = []
    for row in x:
        out = np.append(out, row * w)
    return out


def stacked_from_none(x, w):
    out = None
    for row in x:
        if out is None:
            out = (row * w)[None]
        else:
            out = np.vstack([out, row * w])
    return out


def reads_what_it_has_appended(x, w):
    out = w[:1]
    for row in x:
        out = np.append(out, 0.5 * out[-1] + row[0])
    return out


def states_in_a_list(x, w):
    states = [w]
    for row in x:
        states.append(np.tanh(states[-1] + row))
    return np.stack(states[1:])


def two_rows_swapped(x, w):
    old, new = np.zeros(4), np.zeros(4)
    for row in x:
        for j in range(1, 4):
            new[j] = min(old[j], new[j - 1]) + row[j - 1] * w[j - 1]
        old, new = new, old
    return old


def sum_that_becomes_an_array(x, w):
    total = 0
    for row in x:
        total += row * w
    return total


def tuple_state(x, w):
    state = (w, 0.0)
    for row in x:
        state = (state[0] * 0.5 + row, state[1] + state[0] @ row)
    return state


@dataclasses.dataclass
class _Body:
    place: float
    speed: float = 0.0

    def push(self, force):
        self.speed += force - 0.1 * self.place
        self.place += 0.2 * self.speed


def attributes_of_a_local_object(x, w):
    body = _Body(w[0])
    for row in x:
        body.push(row[0])
    return body.place


def entries_of_a_local_dict(x, w):
    state = {"level": w[0], "trend": 0}
    for row in x:
        state["trend"] = 0.9 * state["trend"] + row[1]
        state["level"] += state["trend"]
    return state["level"]


def nonlocal_total(x, w):
    total = 0.0

    def add(value):
        nonlocal total
        total += value

    for row in x:
        add(row @ w)
    return total


def iteration_tools(x, w):
    pairs = sum(abs(a - b) @ w for a, b in itertools.pairwise(x))
    grid = sum(x[i, j] * w[j] for i, j in itertools.product(range(len(x)), range(3)))
    nearest = min(range(len(x)), key=lambda i: abs(x[i] @ w))
    return pairs + grid + x[nearest, 0] + functools.reduce(lambda a, b: math.tanh(a) + b, x[:, 0])


def lists_of_python_numbers(x, w):
    return np.array([p * w[0] + q * r for p, q, r in x.tolist()])


def list_of_arrays_updated(x, w):
    sums = [np.zeros(3) for _ in range(2)]
    for i, row in enumerate(x):
        sums[i % 2] = sums[i % 2] + row * w
    return np.array(sums)


def window_kept_in_a_list(x, w):
    recent, out = [0.0, 0.0, 0.0], []
    for value in x[:, 0]:
        recent = [value, *recent[:-1]]
        out.append(np.dot(recent, w))
    return np.array(out)


def window_popped_from_a_list(x, w):
    recent, out = [0.0, 0.0, 0.0], []
    for value in x[:, 0]:
        recent.pop()
        recent.insert(0, value)
        out.append(np.dot(recent, w))
    return np.array(out)


def appends_in_a_while(x, w):
    out, i = [], 0
    while i < len(x):
        out.append(x[i] @ w)
        i += 2
    return np.array(out)


def loop_over_chosen_places(x, w):
    total = 0.0
    for i in np.where(x[:, 0] > 0)[0]:
        total += x[i] @ w
    return total


def runge_kutta(x, w):
    def f(s):
        return np.array([s[1], -w[0] * s[0] - w[1] * s[1]])

    s = np.array([1.0, 0.0])
    traj = [s]
    h = 0.01
    for u in x[:, 0]:
        k1 = f(s)
        k2 = f(s + h / 2 * k1)
        k3 = f(s + h / 2 * k2)
        k4 = f(s + h * k3)
        s = s + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4) + u * h
        traj.append(s)
    return np.array(traj)


def delay_line(x, w):
    d = collections.deque([0.0] * 3, maxlen=3)
    out = []
    for v in x[:, 0]:
        d.appendleft(v)
        out.append(sum(a * b for a, b in zip(d, w)))
    return np.array(out)


def viterbi(x, w):
    T = len(x)
    score = np.zeros((T, 3))
    back = np.zeros((T, 3), dtype=int)
    score[0] = x[0]
    for t in range(1, T):
        for s in range(3):
            c = score[t - 1] + w * s
            back[t, s] = np.argmax(c)
            score[t, s] = c[back[t, s]] + x[t, s]
    path = [int(np.argmax(score[-1]))]
    for t in range(T - 1, 0, -1):
        path.append(back[t, path[-1]])
    path.reverse()
    return sum(x[t, s] ** 2 for t, s in enumerate(path))


def insertion_sort(x, w):
    a = list(x[:, 0] * w[0])
    for i in range(1, len(a)):
        j = i
        while j > 0 and a[j - 1] > a[j]:
            a[j - 1], a[j] = a[j], a[j - 1]
            j -= 1
    return np.array(a)


def discounted_returns(x, w):
    g = 0
    out = []
    for r in reversed(x[:, 0]):
        g = r + w[0] * 0.1 * g
        out.insert(0, g)
    return np.array(out)


def list_reversed_by_a_slice(x, w):
    g = 0
    out = []
    for r in x[::-1, 0]:
        g = r + 0.9 * g
        out.append(g)
    return np.array(out[::-1]) * w[0]


def soft_histogram(x, w):
    h = [0.0] * 8
    for v in x.ravel():
        p = (np.tanh(v) + 1) * 3.4
        i = int(p)
        f = p - i
        h[i] += 1 - f
        h[i + 1] += f
    return np.array(h) * w[0]


def nearest_neighbours(x, w):
    tot = 0
    for i in range(len(x)):
        d = [np.linalg.norm(x[i] - x[j]) for j in range(len(x)) if j != i]
        if d:
            tot += np.mean(sorted(d)[:2])
    return tot * w[0]


def discounted_by_rank(x, w):
    s = x @ w
    order = sorted(range(len(s)), key=lambda i: -s[i])
    return sum(s[k] / math.log2(r + 2) for r, k in enumerate(order))


def kalman_filter(x, w):
    m = np.zeros(3)
    P = np.eye(3)
    ll = 0.0
    for z in x:
        P = P + np.diag(w**2)
        S = P + np.eye(3)
        K = P @ np.linalg.inv(S)
        e = z - m
        ll -= 0.5 * (e @ np.linalg.solve(S, e) + np.log(np.linalg.det(S)))
        m = m + K @ e
        P = (np.eye(3) - K) @ P
    return ll


def valid_neighbours(x, w):
    out = np.zeros_like(x)
    for i in range(len(x)):
        for j in range(3):
            vals = []
            for di, dj in ((0, 1), (1, 0), (0, -1), (-1, 0)):
                a, b = i + di, j + dj
                if 0 <= a < len(x) and 0 <= b < 3:
                    vals.append(x[a, b])
            out[i, j] = max(vals) * w[j] + sum(vals) / len(vals)
    return out


def median_filter(x, w):
    return np.array([np.median(x[max(0, i - 2) : i + 3, 0]) for i in range(len(x))]) * w[0]


def unzipped_pairs(x, w):
    p = [(row @ w, row[0]) for row in x]
    a, b = zip(*p)
    return np.dot(a, b)


def bisection(x, w):
    out = np.empty(len(x))
    for i, t in enumerate(x[:, 0]):
        lo, hi = -9.0, 9.0
        for _ in range(60):
            mid = (lo + hi) / 2
            if mid**3 + mid > t * w[0]:
                hi = mid
            else:
                lo = mid
        out[i] = lo + t
    return out


def array_stencil(x, w):
    u = x.copy()
    for _ in range(30):
        un = u.copy()
        u[1:-1] = un[1:-1] + 0.1 * w * (un[2:] - 2 * un[1:-1] + un[:-2])
    return u


def loop_stencil(x, w):
    u = x.copy()
    for _ in range(30):
        new = u.copy()
        for i in range(1, len(u) - 1):
            new[i] = 0.5 * (u[i - 1] + u[i + 1]) * w
        u = new
    return u


def velocity_updated_in_place(x, w):
    pos = w.copy()
    vel = np.zeros(3)
    hist = []
    for f in x:
        vel += 0.1 * (f - pos)
        pos = pos + 0.1 * vel
        hist.append(pos)
    return np.array(hist)


def normalised_in_place(x, w):
    a = np.ones(3) / 3
    ll = 0
    for row in x:
        a = a * np.exp(row * w)
        c = a.sum()
        a /= c
        ll += np.log(c)
    return ll


def normalised_then_appended(x, w):
    al = [np.ones(3)]
    for row in x:
        a = al[-1] * np.exp(row * w)
        a /= a.sum()
        al.append(a)
    return np.array(al)


def edit_distance_by_rows(x, w):
    prev = list(range(4))
    for i, row in enumerate(x, 1):
        cur = [i]
        for j in range(1, 4):
            cur.append(min(prev[j] + 1, cur[j - 1] + 1, prev[j - 1] + abs(row[j - 1] - w[j - 1])))
        prev = cur
    return prev[-1]


def index_of_the_best(x, w):
    s = [r @ w for r in x]
    k = s.index(max(s))
    return x[k] * s[k]


def seeded_noise(x, w):
    rng = np.random.default_rng(0)
    y = w[0]
    t = 0
    for r in x:
        y = 0.5 * y + r[0] * rng.normal()
        t += y
    return t


def first_match(x, w):
    k = next((i for i, r in enumerate(x) if r[0] > 1), 0)
    return x[k] @ w


def state_machine(x, w):
    t = 0
    mode = "up"
    for r in x:
        if mode == "up":
            t += r[0] * w[0]
            if r[1] > 0:
                mode = "down"
        else:
            t -= r[0] * w[1]
            if r[1] < 0:
                mode = "up"
    return t


def flag_that_counts(x, w):
    on = False
    t = 0
    for r in x:
        on = 1 if r[0] > 0 else on
        t += on * r[1] * w[0]
    return t


def list_items_updated_in_place(x, w):
    acc = [np.zeros(3) for _ in range(2)]
    for i, r in enumerate(x):
        acc[i % 2] += r * w
    return np.array(acc)


def warning_that_never_prints(x, w):
    t = 0
    for i, r in enumerate(x):
        t += r @ w
        if np.isnan(t):
            print("nan at", i)
    return t


def clock_that_runs_in_floats(x, w):
    t, y, path = 0.0, w[0], []
    while t < 0.1 * len(x):
        y -= 0.1 * y * w[1] ** 2
        t += 0.1
        path.append(y)
    return np.array(path) * x[0, 0]


def pairs_of_a_prefix(x, w):
    count = int((x[:, 0] > -1).sum())
    return sum(abs(x[i] - x[j]) @ w for i, j in itertools.combinations(range(count), 2)) + w[0]


def _windows(line, size):
    return np.array([line[start : start + size] for start in range(len(line) - size + 1)])


def windows_of_two_sizes(x, w):
    line = np.concatenate([w, x[:, 0]])
    return sum(np.sum(_windows(line, size) ** 2) for size in (2, 3))
