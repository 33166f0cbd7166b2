"""The search and the def-use analysis, on flows and source text made by hand."""

import linecache
import random

import pytest

from gradmend.diagnose import noise, search
from gradmend.diagnose.defuse import Reach
from gradmend.diagnose.flow import Cut, Edge, Flow, Node, Place, Position


def cut_at(line):
    return Cut("discrete-op", "Round", (Position("train.py", line),))


def test_a_chain_far_deeper_than_the_recursion_limit():
    flow = Flow()
    node = source = flow.add(Node("w", Place()))
    for depth in range(50_000):
        node = flow.add(Node("Mul", Place(), [Edge(node, cut_at(depth) if depth in (7, 40_000) else None)] * 2))
    verdicts = search.Routes([node]).verdicts({0: source}, flow.nodes)
    assert [verdict.cut for verdict in verdicts] == [cut_at(7), cut_at(40_000)]


def test_only_a_source_with_no_way_round_a_noisy_op_gets_a_floor():
    flow = Flow()
    flow.sources = behind, beside, after = [flow.add(Node(name, Place())) for name in "abc"]
    softmax = flow.add(Node("Softmax", Place(), [Edge(behind), Edge(beside)], noisy=True))
    edges = [Edge(softmax), Edge(behind, cut_at(3)), Edge(beside), Edge(after)]
    flow.losses = [flow.add(Node("AddN", Place(), edges))]
    [(index, floor)] = noise.floors(flow, [6e-8, 6e-8, 6e-8]).items()
    assert index == 0
    assert 6e-7 < floor < 1e-3


@pytest.mark.parametrize("seed", range(20))
def test_the_cuts_are_those_on_the_cheapest_of_all_paths(seed):
    rng, flow = random.Random(seed), Flow()
    source = flow.add(Node("w", Place()))
    paths = {source: [()]}
    for number in range(10):
        origins = [rng.choice(flow.nodes) for _ in range(2)]
        edges = [
            Edge(origin, cut_at(2 * number + n) if rng.random() < 0.7 else None) for n, origin in enumerate(origins)
        ]
        node = flow.add(Node("Add", Place(), edges))
        paths[node] = [(*path, edge.cut) if edge.cut else path for edge in edges for path in paths[edge.origin]]
    fewest = min(map(len, paths[node]))
    found = {verdict.cut for verdict in search.Routes([node]).verdicts({0: source}, flow.nodes)}
    assert found == {cut for path in paths[node] if len(path) == fewest for cut in path}


@pytest.mark.parametrize(
    ("middle", "reaches"),
    [
        ("b = 2 * a", True),
        ("b = []; b.append(a)", True),
        ("b = zeros(3); b[0] = a", True),
        ("b = 1 if a else 0", True),
        ("b = a.shape[0]", False),
        ("b = a; b = 0", False),
        ("print(a); b = 0", False),
    ],
)
def test_whether_a_value_that_left_can_reach_a_later_line(middle, reaches):
    name, lines = f"<{middle}>", ["a = x.numpy()\n", f"{middle}\n", "loss = square(b)\n"]
    linecache.cache[name] = (0, None, lines, name)
    assert Reach()((Position(name, 1, "<module>"),), (Position(name, 3, "<module>"),)) is reaches
