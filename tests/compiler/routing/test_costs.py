"""Which array code becomes machine code, and that its arrays cross over uncopied and unharmed."""

import numpy as np
import pytest
import torch

import gradmend
from gradmend.compiler.backends.cpu.llvm import machine
from tests.compiler import oracle
from tests.compiler.cpu.harness import normal


def softmax(x):
    grown = np.exp(x - x.max(-1, keepdims=True))
    return grown / grown.sum(-1, keepdims=True)


def many_ops(x):
    return softmax(softmax(softmax(x)))


def layer(x, w):
    return np.tanh(x @ w)


def normal_equations(a, x):
    return (a @ x) @ a


@pytest.mark.parametrize(
    ("function", "shapes", "route"),
    [
        (softmax, [(32, 100)], "tensor"),
        (many_ops, [(8, 10)], "tensor"),
        (many_ops, [(32, 100)], "native"),
        (softmax, [(1024, 1000)], "native"),
        (normal_equations, [(1024, 1000), (1000,)], "native"),
    ],
)
def test_array_code_is_compiled_where_that_spares_passes_over_large_arrays_or_many_starts(function, shapes, route):
    assert gradmend.differentiable(function).explain(*map(torch.zeros, shapes)).startswith(route)


@pytest.mark.parametrize(
    ("features", "route"), [("+avx2,+sse4a", "tensor"), ("+avx512vl", "tensor"), ("+avx512vl,+sse4a", "native")]
)
def test_a_large_product_stays_with_pytorch_unless_that_leaves_half_of_each_vector_idle(features, route, monkeypatch):
    monkeypatch.setattr(machine, "host", lambda: machine.Target("x86_64", "", features))
    assert gradmend.differentiable(layer).explain(torch.zeros(1024, 1000), torch.zeros(1000, 1000)).startswith(route)


def test_explain_gives_the_route_of_complex_arguments():
    assert gradmend.differentiable(lambda z: z * z).explain(torch.ones(3, dtype=torch.complex64)).startswith("tensor")


def test_results_outlive_later_calls_and_may_be_changed_in_place():
    op = gradmend.differentiable(softmax, route="native")
    arrays = normal(*[(100, 200)] * 4)
    inputs = [torch.tensor(array, requires_grad=True) for array in arrays]
    results = [op(x) for x in inputs]
    for result in results:
        result.mul_(2).square().sum().backward()
    for x, result in zip(inputs, results, strict=True):
        wanted = 2 * torch.softmax(x, -1)
        torch.testing.assert_close(result, wanted)
        torch.testing.assert_close(x.grad, torch.autograd.grad(wanted.square().sum(), x)[0])


def test_a_large_input_that_changes_before_the_backward_pass_is_refused():
    x = torch.rand(100, 200, requires_grad=True) * 1
    result = gradmend.differentiable(softmax, route="native")(x)
    x += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        result.sum().backward()


def test_an_input_is_copied_where_pytorch_lets_it_change():
    (array,) = normal((100, 200))
    x = torch.tensor(array, requires_grad=True)
    with torch.autograd.graph.allow_mutation_on_saved_tensors():
        result = gradmend.differentiable(softmax, route="native")(changing := x * 1)
        changing.mul_(2)
        result.square().sum().backward()
    torch.testing.assert_close(x.grad, torch.autograd.grad(torch.softmax(x, -1).square().sum(), x)[0])


def test_indices_are_copied_even_if_they_are_large():
    places, table = np.zeros(20_000, int), torch.ones(3, requires_grad=True)
    result = gradmend.differentiable(lambda table, at: table[at], route="native")(table, torch.from_numpy(places))
    places[:] = 2
    result.sum().backward()
    assert table.grad.tolist() == [20_000, 0, 0]


def appended_in_either_arm(x):
    out = np.array([])
    for value in x:
        out = np.append(out, 1) if value > 1 else np.append(out, value * value)
    return out


def test_an_array_that_both_arms_append_to_is_compiled():
    oracle.check(gradmend.differentiable(appended_in_either_arm, route="native"), appended_in_either_arm, normal(40))


def logged_until(x, end):
    log, clock = x[None], 0.0
    while clock < end:
        log = np.vstack((log, np.sin(log[-1]) + clock))
        clock += 0.25
    return log


def test_an_array_that_grows_by_a_known_clock_is_compiled_for_each_end():
    op = gradmend.differentiable(logged_until, route="native")
    for end in (200.0, 0.6, 25.0):
        oracle.check(lambda x, end=end: op(x, end), lambda x, end=end: logged_until(x, end), normal(3))


def upper_products(x):
    out = np.eye(x.shape[1], dtype=x.dtype)
    for i in range(x.shape[1] - 1):
        out[i + 1 :, i] = out[i, i + 1 :] = x[:, i] @ x[:, i + 1 :]
    return out


def test_a_triangle_of_a_large_product_is_one_product():
    (x,) = normal((300, 200))
    op = gradmend.differentiable(upper_products)
    assert op.explain(torch.tensor(x)).startswith("native: loop")
    oracle.check(op, upper_products, [x])


def test_a_row_that_machine_code_drops_leaks_no_nan_through_the_product_before_it():
    def kept_rows(x, w):
        scores, total = x @ w, 0.0
        for i in range(1, len(scores)):
            total = 0.5 * total + np.tanh(scores[i]).sum()
        return total

    x, w = normal((400, 300), (300, 200))
    x[0] = np.inf
    op = gradmend.differentiable(kept_rows)
    np.testing.assert_allclose(oracle.slopes(op, x, w)[2], oracle.slopes(op, np.nan_to_num(x, posinf=0), w)[2])


@pytest.mark.parametrize("gram", [lambda x: x @ x.T, lambda x: x.T @ x])
def test_a_product_with_the_transpose_has_both_derivatives(gram):
    x, direction = map(torch.tensor, normal((150, 120), (150, 120)))

    def curvature(function):
        return torch.func.jvp(torch.func.grad(lambda x: function(x).sin().sum()), (x,), (direction,))

    torch.testing.assert_close(curvature(gradmend.differentiable(gram, route="tensor")), curvature(gram))
