"""Memory that Python shares where capture would copy. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""

from collections import defaultdict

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


class _Box:
    def __init__(self, value):
        self.value = value


def best_object_changed_afterwards(x, w):
    first = best = _Box(w[0])
    for row in x:
        if row[0] > best.value + 1:
            best = _Box(row[0])
    best.value *= 3
    return first.value


def one_array_in_many_objects(x, w):
    start = w * 1.0
    boxes = [_Box(start) for row in x if row[0] > -1]
    for box in boxes:
        box.value += 1
    return sum((box.value for box in boxes)) + w


def one_array_in_two_objects(x, w):
    boxes = []
    for row in x:
        y = row * w
        if row[0] > -1:
            boxes.append(_Box(y))
            boxes.append(_Box(y))
    for box in boxes:
        box.value *= 2
    return sum((box.value for box in boxes)) + w


def rows_changed_through_objects(x, w):
    y = x * w
    boxes = [_Box(row) for row in y if row[0] > -1]
    for box in boxes:
        box.value *= 2
    return y


def array_changed_after_an_object_took_it(x, w):
    boxes = []
    for row in x:
        y = row * w
        if row[0] > -1:
            boxes.append(_Box(y))
        y *= 2
    return sum((box.value for box in boxes)) + w


def attribute_read_before_it_changes(x, w):
    bodies = [_Body(row) for row in x if row[0] > -9]
    seen = []
    for body in bodies:
        if body.position[0] > 0:
            seen.append(body.position)
    for body in bodies:
        body.position *= w
    return sum(seen) + w


def attribute_carried_round_a_loop(x, w):
    bodies = [_Body(row) for row in x if row[0] > -9]
    last = w * 1.0
    total = 0.0
    for body in bodies:
        bodies[0].position *= 0.5
        total += last.sum()
        if body.position[0] > -1:
            last = body.position
    return total


def part_of_an_attribute_in_another(x, w):
    bodies = [_Body(row) for row in x if row[0] > -9]
    boxes = [_Box(body.position[:2]) for body in bodies]
    for body in bodies:
        body.position *= w
    return sum((box.value for box in boxes))


def part_changed_through_another(x, w):
    bodies = [_Body(row) for row in x if row[0] > -9]
    boxes = [_Box(body.position[:2]) for body in bodies]
    for box in boxes:
        box.value *= w[:2]
    return sum((body.position for body in bodies))


def one_bucket_many_times(x, w):
    buckets = [[]] * 3
    for row in x:
        buckets[np.argmax(row)].append(row @ w)
    return sum(buckets[0])


def bucket_that_grows_while_it_is_read(x, w):
    buckets = [[w[0]] for _ in range(3)]
    total = 0.0
    for row in x:
        for v in buckets[np.argmax(row)]:
            total += v
            if len(buckets[0]) < 4:
                buckets[0].append(row[0])
    return total


def one_array_under_many_keys(x, w):
    zero = np.zeros(3)
    sums = {}
    for row in x:
        label = int(row[0] > 0)
        if label not in sums:
            sums[label] = zero
        sums[label] += row * w
    return sum(sums.values())


def value_changed_through_a_name(x, w):
    sums = defaultdict(lambda: np.zeros(3))
    for row in x:
        total = sums[int(row[0] > 0)]
        total += row * w
    return sum(sums.values())


def both_shapes_used_in_one_loop(x, w):
    table = np.ones(x.shape)
    flat = table.ravel()
    total = 0.0
    for i in range(len(x)):
        total += table[i - 1] @ w
        flat[3 * i] = x[i, 0]
    return total


def both_shapes_written_in_one_branch(x, w):
    table = np.ones(x.shape)
    flat = table.ravel()
    if x[0, 0] > 0:
        flat[0] = w[0]
    else:
        table[1] = w
    return table + flat.reshape(x.shape)


def ravel_that_is_a_copy(x, w):
    table = x.T * 2
    flat = table.ravel()
    flat[1] = w[0]
    return table


def sum_changed_under_an_older_name(x, w):
    total = before = 0
    for row in x:
        if row[0] > -1:
            before = total
            total += row * w
    return before + w


def sum_that_is_another_array_too(x, w):
    total, y = (0, w * 1.0)
    if x[0, 0] > -1:
        total = y
    total += x[1]
    return y


def sum_kept_before_it_changes(x, w):
    total = 0
    if x[0, 0] > 0:
        total = total + x[0] * w
    before = total
    if x[1, 0] > -1:
        total += x[1]
    return before + w


def sum_listed_before_it_changes(x, w):
    total, seen = (0, [])
    for row in x:
        seen.append(total)
        if row[0] > 0:
            total += row * w
    return sum(seen) + w


def last_item_under_its_old_name(x, w):
    items = []
    last = w * 1.0
    for row in x:
        last = row * w
        items.append(last)
    items[-1] += 1
    return last


def item_carried_while_it_is_updated(x, w):
    items = [w * 1.0]
    last = w * 0.0
    total = 0.0
    for row in x:
        items[-1] += 1
        total += last.sum()
        last = row * w
        items.append(last)
    return total


def item_carried_out_of_its_loop(x, w):
    items = []
    last = w * 1.0
    for row in x:
        last = np.tanh(last + row)
        items.append(last)
    for item in items:
        item *= 2
    return last


def item_chosen_by_a_branch(x, w):
    items = [row * w for row in x]
    best = items[0] if x[0, 0] > 0 else items[1]
    for i in range(len(x)):
        items[i] += 1
    return best


def item_in_two_lists(x, w):
    items, others = ([], [])
    for row in x:
        y = row * w
        items.append(y)
        others.append(y)
    for i in range(len(x)):
        items[i] += 1
    return np.array(others)


def item_passed_on(x, w):
    items = [row * w for row in x]
    others = [a for a in items]
    for i in range(len(x)):
        items[i] += 1
    return np.array(others)


def item_in_a_joined_list(x, w):
    items = [row * w for row in x]
    others = items + [w]
    for i in range(len(x)):
        items[i] += 1
    return np.array(others)


def array_in_a_joined_list(x, w):
    y = w * 1.0
    others = [row * w for row in x] + [y]
    y += 1
    return np.array(others)


def item_listed_again_after_its_update(x, w):
    items = [w * 1.0]
    for row in x:
        items[-1] *= row
        items.append(items[-1])
    return np.array(items)


def shared_item_joined_on_and_updated(x, w):
    items, y = ([row * w for row in x], w * 3)
    for row in x:
        items[-1] += 1
        if row[1] > 0:
            items = items + [y]
    return sum(items)


def item_changed_in_the_next_iteration(x, w):
    pairs, current = ([(w * 3, 1.0)], w * 2)
    for row in x:
        current[0] += 1
        if row[1] > -0.5:
            current = pairs[-1][0]
        pairs.append((row * w, row[0]))
    return sum((pair[0] for pair in pairs))


def one_array_listed_many_times(x, w):
    y = w * 1.0
    o = [y for r in x]
    for a in o:
        a *= 0.99
    return np.array(o)


def list_copied_before_its_arrays_change(x, w):
    o = [r * w for r in x]
    c = list(o)
    for a in o:
        a *= 2
    return np.array(c)


def item_read_before_the_list_grows(x, w):
    o = [r * w for r in x]
    first = o[0]
    for r in x:
        o.append(r * 1.0)
    for a in o:
        a *= 2
    return first


def arrays_changed_through_a_slice(x, w):
    o = [r * w for r in x]
    c = o[1:]
    for a in c:
        a *= 2
    return np.array(o)


def row_read_after_it_is_replaced(x, w):
    bs = [[0.0, 1.0]]
    t = 0.0
    for v in x @ w:
        last = bs[-1]
        if v > 0:
            bs.pop()
            bs.append([v, 2.0])
        t += last[0]
    return t
