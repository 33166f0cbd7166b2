"""Each value against NumPy's hard function, and each gradient against differences of the soft one."""

import numpy as np
import pytest
from scipy.special import expit, softmax
from sklearn.metrics import f1_score, jaccard_score

from gradmend import differentiable
from gradmend import surrogates as s
from tests.checks.toolkit import SLOW_ON_JAX, toolkit

RNG = np.random.default_rng(0)
X = np.float32(2 * RNG.normal(size=(4, 5)))
LABELS = np.float32(RNG.random((4, 5)) < [[1], [0.5], [0.5], [0.5]])
EDGES = np.linspace(-3, 3, 5)


def staircase(x, temperature):
    return np.floor(x) + 0.5 * np.tanh((x - np.floor(x) - 0.5) / temperature) / np.tanh(0.5 / temperature)


def soft_top_two(x):
    """Sigmoids whose common cut moves so that their sum stays what it is at X."""
    start = np.sort(X, 1)[:, -3:-1].mean(1, keepdims=True).astype(float)
    cut, wanted = start, expit(X - start).sum(1, keepdims=True)
    for _ in range(5):
        shares = expit(x - cut)
        cut = cut + (shares.sum(1, keepdims=True) - wanted) / (shares * (1 - shares)).sum(1, keepdims=True)
    return expit(x - cut)


def f1_loss(p):
    return 1 - np.mean(2 * (LABELS * p).sum(0) / (LABELS + p).sum(0))


def iou_loss(p):
    return 1 - (LABELS * p).sum() / (LABELS + p - LABELS * p).sum()


def same(surrogate, function):
    return surrogate, function, function


# The surrogate, its value, and the function whose gradient it has.
CASES = {
    "round": (s.round, np.round, lambda x: x),
    "warm round": (lambda x: s.round(x, 0.3), np.round, lambda x: staircase(x, 0.3)),
    "floor": (s.floor, np.floor, lambda x: x),
    "warm floor": (lambda x: s.floor(x, 0.3), np.floor, lambda x: staircase(x - 0.5, 0.3)),
    "sign": (lambda x: s.sign(x, 2.0), np.sign, lambda x: np.tanh(x / 2)),
    "threshold": (lambda x: s.threshold(x, 0.5, 0.7), lambda x: x > 0.5, lambda x: expit((x - 0.5) / 0.7)),
    "clip": (lambda x: s.clip(x, -1, 1), lambda x: np.clip(x, -1, 1), lambda x: x),
    "warm clip": (
        lambda x: s.clip(x, 0, temperature=0.5),
        lambda x: np.maximum(x, 0),
        lambda x: 0.5 * np.logaddexp(0, 2 * x),
    ),
    "quantize": (
        lambda x: s.quantize(x, 2, 0, 1.5),
        lambda x: np.round(np.clip(x, 0, 1.5) * 2) / 2,
        lambda x: np.clip(x, 0, 1.5),
    ),
    "argmax": (lambda x: s.one_hot_argmax(x, 0, 2.0), lambda x: x == x.max(0), lambda x: softmax(x / 2, 0)),
    "top_k": (lambda x: s.top_k(x, 2), lambda x: x >= np.sort(x, 1)[:, -2:-1], soft_top_two),
    "rank": (
        lambda x: s.rank(x, 0),
        lambda x: x.argsort(0).argsort(0),
        lambda x: expit(x[:, None] - x[None]).sum(1),
    ),
    "histogram": (
        lambda x: s.histogram(x, 4, (-3, 3)),
        lambda x: np.histogram(x, EDGES)[0],
        lambda x: -np.diff(expit((x.reshape(-1, 1) - EDGES) / 0.75).sum(0)),
    ),
    "histogram of rows": (
        lambda x: s.histogram(x, EDGES, axis=1),
        lambda x: [np.histogram(row, EDGES)[0] for row in x],
        lambda x: -np.diff(expit((x[..., None] - EDGES) / 0.75).sum(1)),
    ),
    "straight_through": (lambda x: s.straight_through(x > 0, x * x), lambda x: x > 0, lambda x: x * x),
    "sqrt": same(s.safe_sqrt, lambda x: np.sqrt(np.maximum(x, 0))),
    "norm": same(lambda x: s.safe_norm(x, axis=1), lambda x: np.linalg.norm(x, axis=1)),
    "divide": same(lambda x: s.safe_divide(x, LABELS * 2), lambda x: x * LABELS / 2),
    "f1": same(lambda x: s.soft_f1_loss(LABELS, x * x / 30), lambda x: f1_loss(x * x / 30)),
    "iou": same(lambda x: s.soft_iou_loss(LABELS, x * x / 30), lambda x: iou_loss(x * x / 30)),
}


@pytest.fixture(params=SLOW_ON_JAX)
def k(request):
    return toolkit(request.param)


def upstream_for(hard):
    return np.float32(np.random.default_rng(1).normal(size=np.shape(hard(X))))


def expected_gradient(soft, upstream):
    steps = 1e-6 * np.eye(X.size).reshape(-1, *X.shape)
    return np.reshape([np.sum(upstream * (soft(X + h) - soft(X - h))) / 2e-6 for h in steps], X.shape)


@pytest.mark.parametrize("name", CASES)
def test_the_value_is_hard_and_the_gradient_is_soft(k, name):
    surrogate, hard, soft = CASES[name]
    value, upstream = k.numpy(surrogate(k.floats(X))), upstream_for(hard)
    assert value.dtype == np.float32
    np.testing.assert_allclose(value, hard(X), rtol=1e-5)
    (gradient,) = k.grad(lambda x: surrogate(x) * k.floats(upstream), k.floats(X))
    np.testing.assert_allclose(k.numpy(gradient), expected_gradient(soft, upstream), atol=2e-5)


@pytest.mark.parametrize("name", CASES)
def test_on_numpy_arrays_and_inside_differentiable(name):
    surrogate, hard, soft = CASES[name]
    value, upstream, k = surrogate(X), upstream_for(hard), toolkit("torch")
    assert isinstance(value, (np.ndarray, np.floating))
    np.testing.assert_allclose(value, hard(X), rtol=1e-5)
    for route in ("recorded", "tensor"):
        (gradient,) = k.grad(differentiable(lambda x: surrogate(x) * upstream, route=route), k.floats(X))
        np.testing.assert_allclose(k.numpy(gradient), expected_gradient(soft, upstream), atol=2e-5)


def weighted_sum(k, names=CASES):
    cases = [CASES[name] for name in names]

    def total(x):
        return sum(k.sum(surrogate(x) * k.floats(upstream_for(hard))) for surrogate, hard, _ in cases)

    return total, sum(expected_gradient(soft, upstream_for(hard)) for _, hard, soft in cases)


@pytest.mark.parametrize(
    "name", [*(pytest.param(name, marks=pytest.mark.slow) for name in ("tensorflow", "torch")), "jax"]
)
def test_in_a_compiled_step(name):
    k = toolkit(name)
    # torch.compile starts afresh after each op, which is slow.
    total, expected = weighted_sum(k, ["top_k", "iou"] if k.name == "torch" else CASES)
    np.testing.assert_allclose(k.numpy(k.staged_grad(total, k.floats(X))[0]), expected, atol=2e-4)


def test_with_an_unknown_batch_size():
    import tensorflow as tf

    k = toolkit("tensorflow")
    total, expected = weighted_sum(k)
    step = tf.function(lambda x: k.grad(total, x)[0], input_signature=[tf.TensorSpec([None, 5])], autograph=False)
    np.testing.assert_allclose(step(X), expected, atol=2e-4)


def test_under_vmap():
    import jax

    for name in ("round", "top_k", "sqrt"):
        np.testing.assert_allclose(jax.vmap(CASES[name][0])(X), CASES[name][1](X), rtol=1e-6)


def test_singular_points_have_a_zero_gradient(k):
    def total(x):
        return k.sum(s.safe_sqrt(x)) + s.safe_norm(x) + k.sum(s.safe_divide(x + 1, x))

    assert k.numpy(total(k.floats([0, 0]))) == 0
    assert k.numpy(k.grad(total, k.floats([0, 0]))[0]).tolist() == [0, 0]
    assert all(np.isnan(k.numpy(surrogate(k.floats(np.nan)))) for surrogate in (s.safe_sqrt, s.sign))


def test_ties_and_masked_scores(k):
    scores, upstream = [2.0, -np.inf, 2.0, 2.0, -np.inf], k.floats([1, 2, 3, 4, 5])
    expected = {s.one_hot_argmax: [1, 0, 0, 0, 0], s.rank: [2, 0, 3, 4, 1], lambda x: s.top_k(x, 2): [1, 0, 1, 0, 0]}
    for surrogate, value in expected.items():
        assert k.numpy(surrogate(k.floats(scores))).tolist() == value
        gradient = k.numpy(k.grad(lambda x, f=surrogate: f(x) * upstream, k.floats(scores))[0])
        assert np.isfinite(gradient).all() and gradient[0] < 0 and gradient[1] == 0


def test_levels_and_bounds_learn(k):
    x = k.floats([-3.0, 0.0, 2.0, 5.0])
    assert k.numpy(k.grad(lambda high: s.clip(x, -1.0, high), k.floats(1.0))[0]) == 2
    assert k.numpy(k.grad(lambda level: s.threshold(x, level), k.floats(1.0))[0]) < 0
    np.testing.assert_allclose(k.numpy(k.grad(lambda high: s.quantize(x, 8, 0.0, high), k.floats(1.0))[0]), 2)


def test_plain_numbers_lists_and_integers_are_operands_too(k):
    def total(x):
        steps = s.threshold(0, x) + s.straight_through([1, 2], x) + s.clip(5, 0, x)
        return steps + s.safe_divide(2, x) + s.safe_divide(x, 0) + s.straight_through(x, 0)

    x = np.float32([-1, 2])
    np.testing.assert_allclose(k.numpy(total(k.floats(x))), [-2, 7])
    expected = 2 - expit(x) * expit(-x) - 2 / x**2
    for grad in (k.grad, k.grad if k.name == "torch" else k.staged_grad):
        np.testing.assert_allclose(k.numpy(grad(total, k.floats(x))[0]), expected, rtol=1e-5)
    assert k.numpy(s.one_hot_argmax(k.tensor(np.int32([1, 3, 2])))).tolist() == [0, 1, 0]


def test_a_temperature_anneals_inside_a_graph():
    import tensorflow as tf

    k, temperature = toolkit("tensorflow"), tf.Variable(1.0, trainable=False)
    slope = tf.function(lambda x: k.grad(lambda x: s.sign(x, temperature), x)[0])
    assert slope(tf.zeros(())) == 1
    temperature.assign(0.25)
    assert slope(tf.zeros(())) == 4


def test_the_edges_of_a_histogram_are_numpys():
    x = np.array([0, 0.25, 0.5, 1, 1, 1.5, -1, np.inf])
    assert s.histogram(x, 4, (0, 1)).tolist() == np.histogram(x, 4, (0, 1))[0].tolist()


def test_hard_predictions_give_scikit_learns_scores():
    truth, guess = RNG.integers(0, 3, (2, 50))
    for labels in (truth, truth[:, None], np.eye(3)[truth]):
        assert 1 - s.soft_f1_loss(labels, np.eye(3)[guess]) == pytest.approx(f1_score(truth, guess, average="macro"))
        iou = 1 - s.soft_iou_loss(labels, np.eye(3)[guess], class_axis=-1)
        assert iou == pytest.approx(jaccard_score(truth, guess, average="macro"))
    truth, guess = truth > 0, (guess > 0).astype(float)
    for labels, predictions in ((truth, guess), (truth, guess[:, None]), (truth[:, None], guess)):
        assert 1 - s.soft_f1_loss(labels, predictions) == pytest.approx(f1_score(truth, guess))
        assert 1 - s.soft_iou_loss(labels, predictions) == pytest.approx(jaccard_score(truth, guess))


def test_classes_that_the_labels_lack_and_sample_weights_count_as_in_scikit_learn():
    truth, guess, weights = [0, 1, 1, 1, 0], [0, 1, 2, 0, 2], np.array([1, 2, 0.5, 1, 3])
    for loss, score in ((s.soft_f1_loss, f1_score), (s.soft_iou_loss, jaccard_score)):
        for given in (None, weights):
            ours = loss(np.array(truth), np.eye(4)[guess], -1, sample_weight=given)
            assert 1 - ours == pytest.approx(score(truth, guess, average="macro", sample_weight=given))
        assert loss(np.zeros(3), np.array([0.0, 1, 0])) == 1


@pytest.mark.parametrize(
    ("labels", "predictions", "message"),
    [
        ([1, 2, 3], np.eye(3), "need labels"),
        ([0, -1, 2], np.eye(3), "need labels"),
        ([0, 0.5, 2], np.eye(3), "need labels"),
        ([0, 255, 255], [0, 1, 1], "need labels"),
        ([0, np.nan, 1], [0, 1, 1], "need labels"),
        ([0, 1, 2], 1 - 5 * np.eye(3), "outside"),
    ],
)
def test_labels_and_predictions_out_of_range_are_refused(k, labels, predictions, message):
    with pytest.raises(ValueError, match=message):
        s.soft_f1_loss(k.floats(labels), k.floats(predictions))


def test_a_norm_keeps_its_digits_at_the_ends_of_the_range(k):
    for size in (1e-25, 1e25):
        x = k.floats([3 * size, 4 * size])
        np.testing.assert_allclose(k.numpy(s.safe_norm(x)), 5 * size, rtol=1e-6)
        np.testing.assert_allclose(k.numpy(k.grad(s.safe_norm, x)[0]), [0.6, 0.8], rtol=1e-6)


def test_float32_samples_on_an_edge_fall_as_in_numpy():
    x = np.float32(np.arange(11) / 10)
    for bins in ((10, (0, 1)), (np.arange(9) / 10,)):
        assert s.histogram(toolkit("torch").floats(x), *bins).tolist() == np.histogram(x, *bins)[0].tolist()


def test_a_batch_without_positives_still_teaches(k):
    for loss in (s.soft_f1_loss, s.soft_iou_loss):
        assert k.numpy(loss(np.zeros(2), k.floats([0, 0]))) == 0
        assert (k.numpy(k.grad(lambda p, f=loss: f(np.zeros(2), p), k.floats([0.2, 0.9]))[0]) > 0.05).all()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: s.sign(X, 0), "temperature must be a positive"),
        (lambda: s.round(X, -1.0), "temperature must be a positive"),
        (lambda: s.clip(X, 1, 0), "low must be below high"),
        (lambda: s.quantize(X, 0), "bits must be an integer"),
        (lambda: s.top_k(X, 6), "cannot pick 6 of 5"),
        (lambda: s.histogram(X, 4), "needs range"),
        (lambda: s.histogram(X, [1, 0]), "rising order"),
        (lambda: s.straight_through(X.argmax(1), X), "of one shape"),
        (lambda: s.soft_iou_loss(np.zeros(4), X), "give class_axis"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
