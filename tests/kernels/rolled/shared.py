"""Memory that Python shares where capture would copy. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""

import numpy as np


def decayed_in_place_as_it_grows(x, w):
    out = np.zeros(0)
    for row in x:
        if row[0] > 0:
            out = np.append(out, row @ w)
        out *= 0.9
    return out.sum()


def grown_array_changed_under_its_last_name(x, w):
    out = last = np.zeros(1)
    for row in x:
        if row[0] > -1:
            last = np.append(out, row @ w)
            out = last
    out[0] = 5.0
    return last.sum()


def grown_array_seen_under_an_older_name(x, w):
    out = before = np.ones(1)
    for row in x:
        before = out
        if row[0] > 0:
            out = np.append(out, row @ w)
    out *= 2
    return before.sum()


def start_changed_while_it_may_be_shared(x, w):
    out = start = w * 1.0
    for row in x:
        start[0] += 1
        if row[0] > 0.5:
            out = np.append(out, row @ w)
    return out.sum()


def start_changed_afterwards(x, w):
    out = start = w * 1.0
    for row in x:
        if row[0] > 1.5:
            out = np.append(out, row @ w)
    start *= 3
    return out.sum()


def shrinking_view_written_through(x, w):
    y = x @ w
    rest = y
    while len(rest) and rest[0] < 1:
        rest[0] *= 2
        rest = rest[1:]
    return y


def shrinking_view_of_a_changing_array(x, w):
    y = x @ w
    rest = y
    total = 0.0
    while len(rest) and rest[0] < 1:
        y *= 0.5
        total += rest[0]
        rest = rest[1:]
    return total


def selection_or_the_array_itself(x, w):
    y = x @ w
    kept = y[y > 0] if y[0] > 0 else y
    kept *= 2
    return y


def list_rebound_or_kept(x, w):
    items = first = [1.0]
    for v in x @ w:
        items.append(v)
        if v > 0.5:
            items = items[1:]
    return sum(first) + sum(items)
