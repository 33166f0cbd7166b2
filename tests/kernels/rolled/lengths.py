"""Lengths that vary. Each public function takes `x` of shape (n, 3) and `w` of shape (3,)."""

import heapq

import numpy as np


def appended_until_a_break(x, w):
    out = np.zeros(1)
    for r in x:
        out = np.append(out, r @ w)
        if r[0] > 1:
            break
    return out.mean()


def steps_of_uneven_size(x, w):
    t = 0.0
    ts = []
    y = x[0] * w
    while t < 3:
        t += 0.1 + abs(y[0]) * 0.1
        y = np.sin(y + x[1])
        ts.append(y[1])
    return np.mean(ts)


def path_traced_back(x, w):
    i, j = (len(x) - 1, 2)
    path = [(i, j)]
    while i > 0 or j > 0:
        if i == 0:
            j -= 1
        elif j == 0:
            i -= 1
        elif x[i, j] > 0:
            i -= 1
        else:
            i, j = (i - 1, j - 1)
        path.append((i, j))
    path.reverse()
    return sum((x[a, b] * w[b] for a, b in path)) / len(path)


def suppression_by_a_filtered_list(x, w):
    s = x @ w
    order = list(np.argsort(-s))
    keep = []
    while order:
        i = order.pop(0)
        keep.append(i)
        order = [j for j in order if np.abs(x[j] - x[i]).sum() > 1.5]
    return sum((s[i] for i in keep))


def suppression_by_deleting(x, w):
    s = x @ w
    idx = np.argsort(s)
    pick = []
    while len(idx) > 0:
        last = len(idx) - 1
        i = idx[last]
        pick.append(i)
        d = np.abs(x[idx[:last]] - x[i]).sum(1)
        idx = np.delete(idx, np.concatenate(([last], np.where(d < 1.5)[0])))
    return x[pick].sum(0)


def nearest_removed_each_time(x, w):
    left = list(range(1, len(x)))
    cur = 0
    total = 0.0
    while left:
        nxt = min(left, key=lambda j: np.sum((x[j] - x[cur]) ** 2))
        total += np.linalg.norm((x[nxt] - x[cur]) * w)
        left.remove(nxt)
        cur = nxt
    return total


def stack_spliced(x, w):
    st = []
    d = 0.0
    for v in x @ w:
        st.append(v)
        while len(st) >= 3 and abs(st[-1] - st[-2]) >= abs(st[-2] - st[-3]):
            d += abs(st[-2] - st[-3]) ** 3
            del st[-3:-1]
    return d


def shortest_paths_by_a_heap(x, w):
    n = len(x)
    dist = np.full(n, np.inf)
    dist[0] = 0
    h = [(0.0, 0)]
    while h:
        d, i = heapq.heappop(h)
        if d > dist[i]:
            continue
        for j in range(n):
            c = d + np.sum(((x[i] - x[j]) * w) ** 2)
            if c < dist[j]:
                dist[j] = c
                heapq.heappush(h, (c, j))
    return dist


def groups_of_unique_labels(x, w):
    lab = (x[:, 0] > 0).astype(int) + (x[:, 1] > 0)
    t = 0.0
    for c in np.unique(lab):
        m = x[lab == c]
        t += ((m - m.mean(0)) ** 2).sum(0) @ w
    return t


def shorter_at_each_step(x, w):
    p = x * w
    for _ in range(len(x) - 1):
        p = 0.3 * p[:-1] + 0.7 * p[1:]
    return p[0]


def list_cut_to_a_window(x, w):
    buf = []
    out = []
    for v in x @ w:
        buf.append(v)
        if len(buf) > 4:
            buf = buf[1:]
        out.append(np.median(buf))
    return np.array(out)


def selections_listed_and_joined(x, w):
    out = []
    for r in x:
        out.append((r * w)[r > 0])
    return np.concatenate(out).sum()


def list_that_becomes_an_array(x, w):
    out = []
    for row in x:
        if row[0] > 0:
            out = np.append(out, row @ w)
    return np.sum(out)


def scaled_after_it_has_grown(x, w):
    out = np.zeros((3, 1))
    for row in x:
        if row[0] > 0:
            out = np.hstack([out, (row * w + out[:, -1])[:, None]])
    out /= 2
    return out.sum(1)


def grown_and_emptied(x, w):
    run, total = (np.zeros(0), 0.0)
    for row in x:
        run = np.append(run, row @ w)
        if row[0] > 0.5:
            total += run.max()
            run = np.zeros(0)
    return total + run.sum()


def appended_to_an_earlier_state(x, w):
    out = np.zeros(1)
    for row in x:
        base = out
        for v in row:
            if v > 0:
                out = np.append(base, v * w[0])
    return out.sum()


def appended_twice_to_one_state(x, w):
    out = np.zeros(1)
    for row in x:
        if row[0] > 0:
            base = out
            out = np.append(base, row[1])
            out = np.append(base, row @ w)
    return out.sum()


def one_element_broadcast(x, w):
    h = np.zeros(1)
    kept = x[:, 0]
    if kept[0] > 0:
        kept = kept[kept > 0]
    for row in x:
        h = h + row * w
    return h * kept.sum()


def one_list_guards_another(x, w):
    places, heights = [], []
    for i, row in enumerate(x):
        height = row @ w
        if places and i - places[-1] < 2:
            if height <= heights[-1]:
                continue
            places.pop()
            heights.pop()
        places.append(i)
        heights.append(height)
    return sum(place * height for place, height in zip(places, heights, strict=True))


def read_only_after_a_flag_is_set(x, w):
    rises, has_risen, total = [], False, 0.0
    for row in x:
        total += rises[-1] @ row if has_risen else row[0]
        if row[1] > 0:
            rises.append(row * w)
            has_risen = True
    return total


def dict_of_matrices_by_parent(x, w):
    world, total = {}, 0.0
    for joint, row in enumerate(x):
        parent = joint - 1 - int(row[0] > 0)
        local = np.outer(row, w)
        world[joint] = local if parent < 0 else world[parent] @ local
        total += world[joint][0, 1]
    return total


def open_grid_around_each_point(x, w):
    canvas = np.zeros((5, 6))
    for row in x:
        top, left = int(abs(row[0])) % 4, int(abs(row[1])) % 4
        down, across = np.ogrid[top : min(top + 3, 5), left : min(left + 3, 6)]
        canvas[top : top + 3, left : left + 3] += np.exp(-((down - row[2]) ** 2) - (across * w[0]) ** 2)
    return canvas
