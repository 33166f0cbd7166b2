"""The contract's derivatives on each framework: ties, kinks, untaken branches, second order and half precision."""

import numpy as np
import pytest

import gradmend
from gradmend.compiler.backends.framework import pointwise
from gradmend.compiler.backends.framework.ops import ops_for
from gradmend.compiler.backends.framework.plan import plan_for
from gradmend.compiler.frontend.tracing import capture_graph
from gradmend.compiler.ir.ops.elementwise import ELEMENTWISE
from tests.compiler import oracle
from tests.compiler.framework.support import check, lowered, normal
from tests.compiler.oracle import KERNELS, listing, loaded
from tests.frameworks.drivers import FRAMEWORKS, imported, value_and_gradient, weights_for

everywhere = pytest.mark.parametrize("framework", FRAMEWORKS)
INTEGER_ONLY = {"bitwise_and", "bitwise_or", "bitwise_xor", "left_shift", "right_shift"}
FOR_INTEGERS = INTEGER_ONLY | {"floor_divide", "remainder", "power", "absolute", "sign", "maximum", "to_bool", "rint"}


def gradient(framework, function, *arrays, mode="eager"):
    return value_and_gradient(framework, listing(lowered(function)), arrays, mode)[1]


@everywhere
def test_every_elementwise_primitive_has_numpys_value(framework):
    imported(framework)
    ops = ops_for(framework, [])
    samples = {"float": ([-2.5, 0.3, 0.5, 1.0, 1.5], [0.7, -0.2, 2.0, 0.1, 3.0]), "int": ([-7, 0, 3, 8], [2, 3, 0, 5])}
    for name, rule in ELEMENTWISE.items():
        kinds = ["float"] * (name not in INTEGER_ONLY) + ["int"] * (name in FOR_INTEGERS)
        for kind in () if name == "where" or name.startswith("logical") else kinds:
            arrays = [np.array(sample) for sample in samples[kind][: len(rule.partials)]]
            got = pointwise.apply(ops, name, kind, *(ops.constant(array, array.dtype) for array in arrays))
            with np.errstate(all="ignore"):
                np.testing.assert_allclose(np.asarray(got), rule.numpy(*arrays), rtol=1e-7, err_msg=name)


@everywhere
def test_ties_go_to_the_branch_taken(framework):
    def ties(x):
        first = last = -np.inf
        for value in x:
            if value > first:
                first = value
            if value >= last:
                last = value
        return first + 10 * last + 100 * x.max() + 1000 * np.maximum(x[2], x[1]) + abs(x[0]) + np.sort(x)[-1] / 2

    (found,) = gradient(framework, ties, np.array([0.0, 3, 3, 1, 3, 1, 0, 2, 1, 1]))
    np.testing.assert_allclose(found / weights_for(()), [0, 101, 1000, 0, 10.5, 0, 0, 0, 0, 0])


@everywhere
def test_a_branch_not_taken_leaks_no_nan(framework):
    def guarded(x, w):
        total = np.sum(np.where(x > 0, np.sqrt(x) * w, 0.0))
        for row in x:
            if not np.isnan(row[0]):
                total += np.dot(row, w)
                for k in range(len(w)):
                    total += row[k] * w[k] + (np.log(row[k]) / row[k] if row[k] > 0 else 0.0)
        return total

    check(
        guarded,
        [np.array([[0.0, 2, -1], [np.nan, 1, 3], [4, 0, -2]]) - [0, 1e-3, 0] - [1e-3, 0, 0], *normal(3)],
        framework,
    )
    np.testing.assert_array_equal(gradient(framework, lambda x: np.where(x > 0, 1 / x, 0.0), np.zeros(2)), [[0, 0]])


@everywhere
def test_a_product_with_rows_that_are_dropped_leaks_no_nan(framework):
    def dropped(x, w):
        return np.where(np.isnan(x).any(1, keepdims=True), 0.0, x @ w)

    check(dropped, [np.array([[1.0, 2, 3], [np.nan, 1, np.inf]]), *normal((3, 4))], framework)


def _rectified(x, w):
    product = x @ w
    return np.where(product > 0, product, 0.0)


def _skipping_gaps(x, w):
    state = np.ones(3)
    for row in x:
        state = np.where(np.isnan(row).any(), state, np.tanh(row @ w + (state * row) @ w))
    return state


@everywhere
@pytest.mark.parametrize("function", [_rectified, _skipping_gaps])
def test_a_product_leaks_no_nan_that_is_dropped_later(framework, function):
    x, w = normal((9, 3), (3, 3))
    x[2, 1] = np.nan
    check(function, [x, w], framework)


def test_a_product_is_left_plain_where_its_nan_would_not_be_dropped():
    def layers(x, w):
        return np.tanh(x @ w) @ w

    graph, _, sizes = capture_graph(layers, *normal((4, 3), (3, 3)))
    assert not plan_for(graph, sizes).guards.droppable


@everywhere
def test_infinities_keep_their_meaning_and_flat_is_zero(framework):
    assert gradient(framework, np.sqrt, np.zeros(1))[0] == np.inf
    np.testing.assert_array_equal(
        gradient(framework, lambda x, y: np.floor(x), np.ones(2), np.ones(2)), np.zeros((2, 2))
    )


@pytest.mark.parametrize(("framework", "mode"), [(name, "eager") for name in FRAMEWORKS] + [("tensorflow", "unknown")])
def test_factorisations_have_numpys_signs(framework, mode):
    def factors(x):
        singular = np.linalg.det(x[:3] * [1, 1, 0])
        return *np.linalg.svd(x, full_matrices=False), *np.linalg.eigh(x.T @ x), *np.linalg.qr(x), singular

    check(factors, normal((5, 3)), framework, mode)


def _curved(x):
    state = 0.5
    for t in range(len(x)):
        state = np.sin(state) * x[t] + (np.sqrt(x[t]) if x[t] > 0 else x[t] ** 2)
    # The last term is at its minimum, so the cotangent of its `exp` is zero.
    return state + np.prod(x) + (np.exp(x[0]) - np.exp(0.7)) ** 2


def _hessian(framework, function, x):
    module = imported(framework)
    if framework == "jax":
        return module.jit(module.hessian(function))(x)
    if framework == "torch":
        return module.autograd.functional.hessian(function, module.tensor(x))

    @module.function
    def run(tensor):
        return module.hessians(function(tensor), tensor)[0]

    return run(module.constant(x))


@everywhere
def test_second_derivatives(framework):
    x, h = np.array([0.7, -0.4, 1.3, -1.1, 0.9, 0.2, -0.8, 0.5, 1.2, 0.3]), 1e-4
    steps = h * np.eye(len(x))
    wanted = [
        [_curved(x + a + b) - _curved(x + a - b) - _curved(x - a + b) + _curved(x - a - b) for a in steps]
        for b in steps
    ]
    np.testing.assert_allclose(_hessian(framework, lowered(_curved), x), np.array(wanted) / (4 * h * h), atol=1e-5)


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_vmap_and_forward_mode(framework):
    module = imported(framework)
    transforms, make = (module.func, module.tensor) if framework == "torch" else (module, module.numpy.asarray)
    (rows,) = normal((3, 10))
    wanted = [gradient(framework, _curved, row)[0] / weights_for(()) for row in rows]
    op = lowered(_curved)
    np.testing.assert_allclose(transforms.vmap(transforms.grad(op))(make(rows)), wanted)
    np.testing.assert_allclose(transforms.jvp(op, (make(rows[0]),), (make(rows[1]),))[1], wanted[0] @ rows[1])


def _shares_of_the_largest(v, total):
    out = v.copy()
    for i in range(len(v)):
        out[i] = out[i] + out.max() / total
    return out


def test_forward_mode_through_a_scalar_whose_tangent_pytorch_widens():
    torch, op, v = imported("torch"), lowered(_shares_of_the_largest), np.linspace(1, 2, 20)
    given = torch.tensor(v, dtype=torch.float32)
    _, slope = torch.func.jvp(lambda v: op(v, v[0] * 50.0), (given,), (torch.ones(20),))
    above, below = (_shares_of_the_largest(v + by, (v[0] + by) * 50) for by in (1e-6, -1e-6))
    np.testing.assert_allclose(slope, (above - below) / 2e-6, rtol=1e-4)


def test_forward_mode_over_a_tape_in_tensorflow():
    tf = imported("tensorflow")
    x, along = normal(10, 10)
    tensor = tf.constant(x)
    with tf.autodiff.ForwardAccumulator(tensor, tf.constant(along)) as forward:
        with tf.GradientTape() as tape:
            tape.watch(tensor)
            value = lowered(_curved)(tensor)
        found = tape.gradient(value, tensor)
    np.testing.assert_allclose(forward.jvp(value), oracle.slope(_curved, [x], 0, along) / weights_for(()), rtol=1e-6)
    np.testing.assert_allclose(forward.jvp(found), _hessian("torch", lowered(_curved), x).numpy() @ along)


def test_changing_a_result_changes_nothing_else():
    def copies(x):
        return x.copy(), x[::2].copy(), np.full(3, x[0]), x + 1, x + 1

    x = imported("torch").zeros(4)
    for result in lowered(copies)(x):
        assert result.add_(1).view(-1)[0] in (1, 2)
    assert not x.any()


def test_under_torch_compile():
    check(loaded(KERNELS / "core_l1.py").kernel, normal((4, 5), (5, 3)), "torch", "staged")


@everywhere
@pytest.mark.parametrize("half", ["float16", "bfloat16"])
def test_half_precision_sums_in_single(framework, half):
    def total(x):
        result = 0.0
        for value in x:
            result = result + value * value
        return result

    module = imported(framework)
    x = {"tensorflow": module, "torch": module, "jax": getattr(module, "numpy", None)}[framework]
    x = x.ones(4096, dtype=getattr(x, half))
    result = lowered(total)(x)
    assert (result.dtype, float(result)) == (x.dtype, 4096)


def _looked_up(x, w):
    return sum(w[int(value)] * value for value in x)


@pytest.mark.parametrize(("framework", "mode"), [(name, "eager") for name in FRAMEWORKS] + [("tensorflow", "unknown")])
def test_a_bad_index_raises(framework, mode):
    error = IndexError if mode == "eager" else imported(framework).errors.InvalidArgumentError
    with pytest.raises(error, match=r"out of bounds.*test_derivatives\.py"):
        gradient(framework, _looked_up, np.array([0.5, 1.5, 9.5]), np.ones(4), mode=mode)


def test_where_nothing_can_raise_a_bad_index_gives_nan():
    arrays = [np.array([0.5, 1.5, 9.5]), np.ones(4)]
    (value,), (by_x, _) = value_and_gradient("tensorflow", listing(lowered(_looked_up)), arrays, "xla")
    assert np.isnan(value)
    assert np.isnan(by_x).all()


def test_a_recurrence_is_exported_with_its_gradient(tmp_path):
    tf, kernel = imported("tensorflow"), loaded(KERNELS / "core_biquad.py").kernel
    module = tf.Module()
    signature = [tf.TensorSpec((None, 40), tf.float64), tf.TensorSpec((5,), tf.float64)]
    module.run = tf.function(gradmend.differentiable(kernel), input_signature=signature)
    tf.saved_model.save(module, str(tmp_path))
    oracle.check(tf.saved_model.load(str(tmp_path)).run, kernel, [*normal((3, 40)), np.full(5, 0.2)], "tensorflow")


def test_a_branch_in_an_exported_loop_leaks_no_nan(tmp_path):
    def rooted(x, w):
        state = w
        for row in x:
            state = np.where(row > state, np.sqrt(row - state) * w[0], 0.5 * state)
        return state

    tf = imported("tensorflow")
    module = tf.Module()
    signature = [tf.TensorSpec((None, 3), tf.float64), tf.TensorSpec((3,), tf.float64)]
    module.run = tf.function(gradmend.differentiable(rooted), input_signature=signature)
    tf.saved_model.save(module, str(tmp_path))
    oracle.check(tf.saved_model.load(str(tmp_path)).run, rooted, normal((6, 3), 3), "tensorflow")


@everywhere
def test_the_sign_of_nan_is_nan(framework):
    (value,), _ = value_and_gradient(framework, listing(lowered(np.sign)), [np.array([np.nan, -2, 0, 3])], "eager")
    np.testing.assert_array_equal(value, [np.nan, -1, 0, 1])
