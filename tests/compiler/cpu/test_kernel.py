"""What a compiled function promises its caller."""

import gc
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from scipy import special

from gradmend.compiler.backends import cpu
from gradmend.compiler.backends.cpu import workspace
from gradmend.compiler.errors import Unsupported
from gradmend.compiler.frontend import tracing
from tests.compiler.cpu.harness import check, compiled, normal, run, value_and_gradient
from tests.compiler.oracle import KERNELS, loaded

l1 = loaded(KERNELS / "core_l1.py").kernel


def picked(table, places):
    out = np.zeros(len(places))
    for i in range(len(places)):
        out[i] = table[places[i], 0] ** 2
    return out


@pytest.mark.parametrize("bad", [7, -8, 2**40, -(2**63)])
@pytest.mark.parametrize("where", [0, 17, 40])
def test_an_index_out_of_range_raises_and_names_the_line(bad, where, eager_schedule):
    (table,), places = normal((7, 2)), np.arange(41) % 14 - 7
    kernel, inputs = compiled(picked, table, places)
    places[where] = bad
    with pytest.raises(IndexError, match=r"test_kernel.py:\d+: `out\[i\] = table"):
        kernel([*inputs[:-1], places])
    places[where] = 0
    np.testing.assert_allclose(kernel([*inputs[:-1], places])[0][0], picked(table, places))


def test_an_index_made_from_nan_raises():
    def sampled(x):
        return sum(x[int(x[i])] for i in range(len(x)))

    with pytest.raises(Unsupported):
        value_and_gradient(sampled, np.array([1.0, np.nan, 0.0]))


def test_an_array_too_large_for_memory_raises():
    def huge(x, size):
        work = np.zeros((size[0], size[0]))
        work[size[1], size[1]] = x[0]
        return work[size[2], size[2]]

    with pytest.raises(MemoryError):
        value_and_gradient(huge, np.ones(2), np.array([2**32, 1, 1]))


def test_an_input_of_another_shape_is_refused():
    kernel, inputs = compiled(l1, *normal((4, 5), (5, 3)))
    with pytest.raises(ValueError, match=r"shape \(5, 2\) where .* expects \(5, 3\)"):
        kernel([*inputs[:-1], np.zeros((5, 2))])


def test_what_has_no_machine_code_is_unsupported():
    graph, (x,), _ = tracing.capture_graph(lambda x: special.digamma(x), np.array([0.5, 2.0]), batch=False)
    tangent = cpu.compile_graph(graph).jvp([0])
    np.testing.assert_allclose(tangent.wrt(())([x, np.ones(2)])[0][1], special.polygamma(1, x))
    with pytest.raises(Unsupported, match="trigamma"):
        tangent([x, x])


def test_a_pullback_in_a_cycle_leaves_its_workspace_whole():
    kernel, inputs = compiled(lambda x: np.cumprod(np.sin(x), 1), *normal((100, 100)))
    _, (expected,) = run(kernel, inputs)
    for _ in range(3):
        cycle = [kernel(inputs)]
        cycle.append(cycle)
        del cycle
        gc.collect()
        np.testing.assert_array_equal(run(kernel, inputs)[1][0], expected)


def test_the_gradient_ignores_later_changes_to_inputs_and_outputs():
    def grown(x):
        out = np.exp(x)
        for i in range(1, len(x)):
            out[i] = out[i] * out[i - 1]
        return out

    (x,) = normal((6,))
    kernel, inputs = compiled(grown, x)
    _, (wanted,) = run(kernel, inputs)
    (out,), pullback = kernel(inputs)
    weights = np.cos(1.0 + np.arange(6))
    out[:], inputs[-1][:] = 9, 9
    kernel(inputs)
    for _ in range(2):
        np.testing.assert_array_equal(pullback([weights])[-1], wanted)


@pytest.mark.parametrize("hold", [lambda a: a, lambda a: a[5:].T.view(np.int64), memoryview])
def test_a_large_result_is_recycled_only_once_nothing_sees_it(hold):
    kernel, (size, x) = compiled(lambda x: np.cumsum(x, 1) ** 2, *normal((100, 100)))
    held = [hold(array) for (array,) in run(kernel, [size, x])]
    before = [np.array(each) for each in held]
    places = {run(kernel, [size, x + step])[0][0].ctypes.data for step in range(1, 6)}
    assert all(map(np.array_equal, held, before))
    assert len(places) == 1


def test_strided_and_read_only_inputs():
    x, w = normal((5, 8), (3, 5))
    x.flags.writeable = False
    check(l1, x.T[::2], w.T)


def test_calls_from_several_threads_give_the_same_bits(eager_schedule):
    kernel, inputs = compiled(l1, *normal((40, 50), (50, 70)))
    batches = [[*inputs[:-2], *normal((40, 50), (50, 70), seed=seed)] for seed in range(8)]
    alone = [run(kernel, batch) for batch in batches]
    with ThreadPoolExecutor(4) as pool:
        together = list(pool.map(lambda batch: run(kernel, batch), batches * 20))
    for got, wanted in zip(together, alone * 20, strict=True):
        assert all(map(np.array_equal, [*got[0], *got[1]], [*wanted[0], *wanted[1]]))


def test_memory_follows_the_arrays_and_is_given_back():
    arrays = normal((200, 200), (200, 200))
    run(*compiled(l1, *arrays))
    gc.collect()
    tracemalloc.start()
    try:
        run(*compiled(l1, *arrays))
        gc.collect()
        left, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 50 * arrays[0].nbytes
    assert left < arrays[0].nbytes


def test_a_workspace_frees_only_its_allocations_once_modules_are_torn_down(monkeypatch):
    space, freed = workspace.Workspace(None, 1, 1), []
    space._table[:], space._free = (64, 128, 16), freed.append
    for name in ("ALLOCATION", "SLOT_WORDS"):
        monkeypatch.setattr(workspace.support, name, None)
    del space
    assert freed == [16]
