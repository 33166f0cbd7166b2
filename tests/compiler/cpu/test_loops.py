"""Values against plain NumPy and gradients against finite differences, however the loops are scheduled."""

import math
import re

import llvmlite.binding as llvm
import numpy as np
import pytest

from gradmend.compiler.backends.cpu import pipeline
from gradmend.compiler.backends.cpu.interface import Interface
from gradmend.compiler.backends.cpu.llvm import machine
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import tracing
from tests.compiler.cpu.harness import check, normal, scheduled, value_and_gradient
from tests.compiler.oracle import KERNELS, loaded
from tests.compiler.programs import generate, judge


def core(name):
    return loaded(KERNELS / f"core_{name}.py").kernel


def newton_roots(x, w):
    out = np.zeros(len(x))
    for i in range(len(x)):
        target, root = 1 + x[i, 0] ** 2 * 50 + w[0, 0] ** 2, 1.0
        while abs(root * root - target) > 1e-6:
            root = (root + target / root) / 2
        out[i] = root
    return out


def pairs(x, w):
    force, energy = np.zeros_like(x), 0.0
    for a in range(len(x)):
        for b in range(a + 1, len(x)):
            gap = x[a, 0] - x[b, 0]
            if abs(gap) > 1:
                continue
            energy += math.exp(-gap * gap) * w[0, 0]
            force[a, 1] += gap**3
            force[b, 1] -= gap**3
    return energy, force


def soft_histogram(x, w):
    counts = np.zeros(5)
    for i in range(len(x)):
        for k in range(x.shape[1]):
            counts[int(abs(x[i, k]) * 3) % 5] += x[i, k] * w[k, 0]
    return counts


def reversed_windows(x, w):
    out = np.zeros((len(x), x.shape[1] - 2))
    for i in range(len(x)):
        for k in range(out.shape[1]):
            for tap in range(3):
                out[i, k] += x[i, -1 - k - tap] * w[tap, 1]
    return out


def first_crossing(x, w):
    out = np.zeros(len(x))
    for i in range(len(x)):
        level = 0.0
        for k in range(x.shape[1]):
            level = 0.9 * level + x[i, k] * w[k, 0]
            if level > 1:
                break
        out[i] = level
    return out


def counted_places(x, w):
    flat, place = np.zeros(x.size), 0
    for i in range(len(x)):
        for k in range(x.shape[1]):
            flat[place] = x[i, k] * w[k, 0] * place
            place += 1
    return flat, place * w[0, 0]


def reused_scratch(x, w):
    out, scratch = np.zeros(len(x)), np.zeros(x.shape[1])
    for i in range(len(x)):
        for k in range(x.shape[1]):
            scratch[k] = math.tanh(x[i, k] * w[k, 0])
        for k in range(1, x.shape[1]):
            out[i] += scratch[k] * scratch[k - 1]
    return out


def arrays_in_loops(x, w):
    state, out = np.zeros(w.shape[1]), np.zeros((len(x), 3))
    for i in range(len(x)):
        state = np.tanh(x[i] @ w + 0.5 * state[::-1])
        out[i] = state.max(), np.sort(state)[1], np.cumsum(state)[-2] * np.prod(state[:2])
    return out


def small_matrices(x, w):
    total = 0.0
    for i in range(len(x)):
        matrix = w[:5, :5] + np.outer(x[i, :5], x[i, 1:6])
        total += np.linalg.slogdet(matrix)[1] + np.linalg.det(matrix) / 50 + np.linalg.det(matrix[:3, :3])
        positive = matrix @ matrix.T + np.eye(5)
        total += np.linalg.solve(positive, x[i, :5])[2] + np.linalg.cholesky(positive)[3, 1]
    return total


def columns_in_place(x, w):
    work = x.copy()
    for i in range(work.shape[1]):
        for j in range(i):
            work[:, i] -= np.tanh(work[:, j] @ work[:, i]) * work[:, j] * w[i, j] / 9
    return work


def table_product(x, w):
    out = np.zeros((len(x), w.shape[1]))
    for i in range(len(x)):
        for k in range(len(w)):
            for j in range(w.shape[1]):
                out[i, j] += w[int(3 * x[i, k]), int(3 * w[k, j])] * x[i, k]
    return out


def compressor(x, w):
    out, level, loud = np.zeros(x.size), 0.0, 0.0
    for n, sample in enumerate(x.ravel()):
        wanted = math.log(0.1 + sample**2) if sample > -1 else w[int(-3 * sample), 1]
        level += (0.5 if wanted > level else 0.1) * (wanted - level)
        if level > -1:
            loud += math.tanh(level * w[0, 0])
        out[n] = sample * 2 ** (level / 5)
    return out, loud


def last_rows(x, w):
    history = w[:1, : x.shape[1]]
    for row in x:
        history = np.vstack([history, np.tanh(history[-1] * row + history[len(history) // 2])])
    return history


NESTS = [core("matmul"), core("l1"), core("maxplus"), newton_roots, pairs, soft_histogram, reversed_windows]
NESTS += [first_crossing, counted_places, reused_scratch, arrays_in_loops, small_matrices]
NESTS += [columns_in_place, table_product, compressor, last_rows]


@pytest.mark.parametrize("function", NESTS, ids=lambda function: f"{function.__module__[-7:]}.{function.__name__}")
@pytest.mark.sampled(2)
def test_nests_at_sizes_that_divide_nothing(function, eager_schedule):
    check(function, *normal((19, 21), (21, 37)))


@pytest.mark.parametrize("batch", [1, 2, 16, 35])
def test_recurrences_with_the_batch_in_lanes(batch, eager_schedule):
    check(core("softdtw"), *normal((batch, 9), (batch, 11)))
    check(core("biquad"), *normal((batch, 45)), np.array([0.2, 0.3, 0.1, -1.2, 0.5]))


@pytest.mark.parametrize("huge", [False, True])
def test_long_code_is_right_with_less_optimisation(huge, monkeypatch):
    monkeypatch.setattr(pipeline, "LONG_MODULE", 0)
    monkeypatch.setattr(machine, "LONG_MODULE", 0)
    monkeypatch.setattr(machine, "_HUGE_MODULE", 0 if huge else 10**9)
    for function in (core("maxplus"), newton_roots, soft_histogram, arrays_in_loops):
        check(function, *normal((19, 21), (21, 37)))


@pytest.mark.parametrize("triple", ["aarch64-unknown-linux-gnu", "arm64-apple-darwin"])
def test_the_same_loops_compile_for_arm(triple):
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    graph, _, _ = tracing.capture_graph(core("softdtw"), *normal((32, 128), (32, 128)))
    code = pipeline.build(Interface(graph), machine.Target(triple, "generic", "+neon")).code
    # The processor's number in an ELF header and in a Mach-O header.
    assert code[18:20] == b"\xb7\x00" or code[4:8] == b"\x0c\x00\x00\x01"


def test_single_precision(eager_schedule):
    check(core("l1"), *normal((9, 21), (21, 70), dtype=np.float32))
    check(core("softdtw"), *normal((21, 9), (21, 11), dtype=np.float32))


@pytest.mark.parametrize("seed", range(16))
@pytest.mark.sampled(3)
def test_random_programs(seed, eager_schedule):
    function = judge.compiled(generate.program(seed))
    for case in judge.cases(function, seed):
        try:
            check(function, *case.arrays)
        except Unsupported as refusal:
            pytest.skip(str(refusal))


@pytest.mark.parametrize(("cpu", "features"), [("x86-64", ""), ("haswell", "+avx2,+fma")])
def test_narrower_vectors(cpu, features, eager_schedule, monkeypatch):
    host = machine.host()
    if host.architecture != "x86_64" or not host.has("avx2"):
        pytest.skip("needs an x86-64 processor with AVX2")
    monkeypatch.setattr(machine, "host", lambda: machine.Target(host.triple, cpu, features))
    for function in (core("maxplus"), newton_roots, soft_histogram):
        check(function, *normal((19, 21), (21, 37)))
    check(core("softdtw"), *normal((21, 9), (21, 11), dtype=np.float32))


@pytest.mark.parametrize("name", ["l1", "maxplus"])
def test_a_custom_product_gets_a_tile_and_threads(name):
    forward, _ = scheduled(core(name), *normal((128, 784), (784, 256)))
    assert "threaded" in forward
    assert re.search("lanes=(32|64)", forward)


@pytest.mark.parametrize("function", [counted_places, reused_scratch])
def test_rows_that_only_seem_to_depend_on_each_other_get_threads(function):
    forward, _ = scheduled(function, *normal((128, 5000), (5000, 2)))
    assert "threaded" in forward


def test_the_costly_parts_of_a_recurrence_get_lanes():
    for text in scheduled(compressor, *normal((50, 100), (21, 37))):
        loops = re.split(r"\n\s*for ", text)[1:]
        assert all("lanes" in loop.partition("\n")[0] for loop in loops if re.search(r"\b(log|power)\(", loop))
        assert "power(" in text


def test_a_batch_too_small_for_lanes_has_a_version_without():
    coefficients = np.array([0.2, 0.3, 0.1, -1.2, 0.5])
    assert re.search(r"less\(v\d+, \d+\)\nif", scheduled(core("biquad"), *normal((32, 1200)), coefficients)[0])
    for batch in (1, 17):
        check(core("biquad"), *normal((batch, 1200)), coefficients)


def test_the_first_of_equal_maxima_gets_the_gradient():
    x, w = np.array([[1.0, 2.0, 2.0]] * 2), np.zeros((3, 1))
    _, (by_x, _) = value_and_gradient(core("maxplus"), x, w)
    assert (by_x != 0).tolist() == [[False, True, False]] * 2


def test_a_branch_not_taken_leaks_no_nan(eager_schedule):
    def guarded(x):
        out = np.zeros(len(x))
        for i in range(len(x)):
            out[i] = math.sqrt(x[i]) + math.log(x[i]) if x[i] > 0 else 2 * x[i]
        return out + np.where(x > 0, np.sqrt(x), 0.0)

    (x,) = normal((41,))
    x[3] = 0.0
    _, (gradient,) = value_and_gradient(guarded, x)
    positive = np.where(x > 0, x, 1.0)
    wanted = np.where(x > 0, 1 / np.sqrt(positive) + 1 / positive, 2.0) * np.cos(1.0 + np.arange(41))
    np.testing.assert_allclose(gradient, wanted)
