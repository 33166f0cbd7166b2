"""Whose rules a tensor follows. The truth is the undecorated function, on real tensors or on NumPy's arrays."""

import itertools
import linecache
import warnings

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from gradmend.compiler.trees import leaves
from tests.compiler.library.harness import ARRAYS, cases
from tests.frameworks.drivers import imported, value_and_gradient

IMPORTS = {
    "torch": "import torch",
    "jax": "import jax, jax.numpy as jnp",
    "tensorflow": "import tensorflow as tf",
    None: "",
}
NAMES = ("m", "t", "v", "i", "lab")
NAMED = """
def named(*tensors):
    return [("float" in str(x.dtype)) + 2 * ("32" in str(x.dtype)) + 4 * ("64" in str(x.dtype)) for x in tensors]
"""
_numbers = itertools.count()


def defined(text, framework):
    """`f` of a module that imports the framework."""
    source, scope = f"{IMPORTS[framework]}\nimport numpy as np\n{text}\n", {"__name__": "case"}
    filename = f"<dialect case {next(_numbers)}>"
    linecache.cache[filename] = (len(source), None, source.splitlines(True), filename)
    exec(compile(source, filename, "exec"), scope)
    return scope["f"]


def function_of(case, framework):
    """Statements are separated by `;`, and the last is the result."""
    *steps, result = (step.strip().replace("|", ";") for step in case.lstrip("!").split(";"))
    body = "".join(f"    {step}\n" for step in steps)
    return defined(f"def f({', '.join(NAMES)}):\n{body}    return {result}{NAMED}", framework)


def arrays():
    return [ARRAYS[name].astype(np.float32 if ARRAYS[name].dtype.kind == "f" else np.int32) for name in NAMES]


def tensors(framework):
    module = imported(framework)
    if framework == "torch":
        return [module.tensor(each, dtype=module.int64 if each.dtype.kind == "i" else None) for each in arrays()]
    return list(map(module.constant if framework == "tensorflow" else module.numpy.asarray, arrays()))


@pytest.fixture
def framework(request):
    """With JAX in its default setting, of 32 bits."""
    module = imported(request.param)
    with module.enable_x64(False) if request.param == "jax" else warnings.catch_warnings(action="ignore"):
        yield request.param


def on(*names):
    return pytest.mark.parametrize("framework", names, indirect=True)


def assert_gives(wanted, function, framework, routes=("recorded", "tensor"), **options):
    for route in routes:
        got = gradmend.differentiable(function, route=route, **options)(*tensors(framework))
        for ours, theirs in zip(*(map(np.asarray, leaves(each)) for each in (got, wanted)), strict=True):
            assert (ours.shape, ours.dtype.kind) == (theirs.shape, theirs.dtype.kind), route
            np.testing.assert_allclose(ours, theirs, rtol=2e-5, atol=1e-6, err_msg=route)


def assert_as_tensors(case, framework, **options):
    """A leading `!` marks a case that may have to run as Python."""
    function, routes = function_of(case, framework), ("recorded", None if case.startswith("!") else "tensor")
    assert_gives(function(*tensors(framework)), function, framework, routes, **options)


def assert_ambiguous(case, framework):
    function = function_of(case, framework)
    for route in ("recorded", None):
        with pytest.raises(NotDifferentiableError, match=r'<dialect case \d+>:\d.*arrays="numpy".*arrays="tensors"'):
            gradmend.differentiable(function, route=route)(*tensors(framework))
    assert_as_tensors(case, framework, arrays="tensors")
    for stated, options in ((function, {"arrays": "numpy"}), (function_of(case, None), {})):
        assert_gives(function(*arrays()), stated, framework, [None], **options)


@on("torch")
@cases(
    """
    m.std()
    m[1:].T.var(axis=0, keepdims=True)
    (np.float32(2) * m).sum(0).std()
    m.max(1)[0]
    (-m).min(axis=0)[1]
    y = v * 1; found = y.sort(); y
    v.repeat(2)
    m.repeat(2, 1)
    (m > 0).nonzero()[0]
    t[0, :, lab]
    y = t * 1; y[1, :, [0, 1, 2, 4]] = m[:, :4]; y
    m[[[0, 1], [1, 2]]]
    !y = v * 1; first = y[0]; y[0] = 5; first + y
    !y = v * 1; y[0], y[1] = y[1], y[0]; y
    !y = v * 1; total = y[0]; total += y[1]; total + y
    !loss = v.sum(); total = loss; total += 1; total * loss
    """
)
def test_torch_differs(case, framework):
    assert_ambiguous(case, framework)


@on("jax", "tensorflow")
@cases(
    """
    skip = v; v += v * v; v + skip
    y = m * 2; row = y[1]; row *= 3; y
    y = v * 1; before = [y]; y -= 1; before[0]
    y = v * 1; start = y; for n in range(9): y += start[n % 6]; y
    """
)
def test_an_immutable_tensor_is_rebound(case, framework):
    assert_ambiguous(case, framework)


@on("jax")
def test_jax_sorts_a_copy(framework):
    assert_ambiguous("y = v * 1; y.sort(); y", framework)


@on("tensorflow")
def test_tensorflow_reads_a_list_as_a_tuple(framework):
    assert_ambiguous("m[[0, 2]]", framework)


@on("torch", "jax", "tensorflow")
@cases(
    """
    v += 1; y = m * 2; y -= m[0]; v, y
    !a, b = m[0] * 1, m * 1; left, right = b[:, 0], b[:, 1]; left += 1; right += 2; a, left * right
    total = 0.0; for n in range(len(v)): total += v[n] * v[n - 1]; total
    h = m[0] * 0; for row in m: h += row * h + 1; h
    h = np.zeros(5, np.float32); for row in m: h = row - h; h
    m[1:, None, ::2] @ t[0, :3], abs(-v) ** 2, v > 0, i // 2, i / 2, isinstance(v, np.ndarray)
    """
)
def test_what_agrees_is_not_refused(case, framework):
    assert_as_tensors(case, framework)


@on("torch")
@cases(
    """
    m.max(), m.sum(1), m.mean(axis=0, keepdims=True), m.argmax(1), v.argsort(), m.cumsum(1), m.T, m.round(), m.trace()
    m.transpose(1, 0), t.transpose(0, 1), m.flatten(), t.flatten(1), m.squeeze(0), v.repeat(2, 3), m.view(5, 4)
    m.sum(1, True), m.take(lab), t[:, 0, lab], t[0, lab % 4], m[lab % 4, lab], m[m > 0].sum(), m.clip(0, 1)
    y = m * 1; row = y[0]; row += 1; y[1, 2] += y[0, 0]; y[2] *= 2; y
    m.unsqueeze(0).std(), m.max(1)[0], v.repeat(2), t[0, :, lab]
    m.std(), m.var(1, False, True), m.max(axis=1).values, m.size(0), m.size()[1], m.sort(0, True)[1]
    torch.exp(m).std(), m.std()
    m.std() * (2 if m.dtype == torch.float32 else 3), m.dtype is torch.float32, i.dtype.is_floating_point
    isinstance(m, torch.Tensor), isinstance(m[0, 0], torch.Tensor), torch.is_tensor(m.sum()), m.std()
    isinstance(m.numpy(), np.ndarray), torch.is_tensor(m.numpy()), m.numpy().std(), np.asarray(m).max(1), m.std()
    m.median(), m.median(1)[0], t.median(1, True)[1], m.narrow(1, -3, 2), (m > 0).nonzero(as_tuple=True)[1].sum()
    named(i / 2, i * 0.5, i * v, v * np.sqrt(2), v * v[0].double(), i.sqrt(), i.float(), (v > 0).sum() / 3)
    named(torch.zeros(2), torch.tensor([1.0]), torch.arange(0, 1, 0.5), torch.eye(2), torch.full((2,), 0.5), v.t())
    named(v.double(), i.sum(dtype=torch.int32)), v.half().float(), (i * 50).byte().sum(), (v[0] > 0).float()
    y = v.clone(); first = y[0]; y[0] = 5; y[1].mul_(2); y.flatten()[2] = 0; first + y
    y = v.clone(); y[0], y[1] = y[1], y[0]; y.exp_().sub_(1); y
    !y = v.clone(); kept = []; for n in range(20): y[0] = y[0] + 1| kept.append(y[0]); torch.stack(kept)
    !y = v.clone(); best = max(y[0], y[1]); for n in range(len(y)): y[n] /= best; y
    !y = v.clone(); last = y[0]; for n in range(20): y[1] = y[1] + 1| y[2] = last| last = y[1]; y
    !y = v.clone(); y.detach()[0] = 0; y.data.mul_(2); y
    y = v.double(); 1e9 * (y.masked_fill(y > 0, 0.1) - torch.tensor([0.1], dtype=torch.float64)) * (y > 0)
    1e9 * (torch.full((2,), 0.1, dtype=float) - 0.1), v.t()
    !total = torch.tensor(0.0); same = total; for x in v: total += x; same
    y = m.clone(); for n in range(1, len(y)): y[n, 0] = min(y[n - 1, 0], y[n - 1, 1]) + y[n, 2]; y
    !m.kthvalue(2)[0], v.unfold(0, 2, 2).std(), v.clone().lerp_(v * 2, 0.5), m.mode(1).indices, v.put(i[:2], v[:2])
    m.data.std(), m.detach().max(0)[0], v[(v > 0).byte()].sum(), torch.argsort(i, descending=True, stable=True)
    """
)
def test_torch_code(case, framework):
    assert_as_tensors(case, framework)


@on("jax")
@cases(
    """
    skip = v; v += jnp.tanh(v); v + skip
    v.at[0].set(1).sort(), v[9], v[-9], m[i, 7], m.at[7].get(), v.sort(), v[i[0] * 3]
    named(i / 2, i * v, v * np.ones(6), jnp.zeros(2), i.mean(), v.astype(float), jnp.sqrt(2), jnp.sin(v))
    isinstance(v, jax.Array), isinstance(v[0], jnp.ndarray), v.argmax().dtype == jnp.int32, i * 3**19 * 3
    a = np.array(v); a[0] = 0; b = v.at[:2].add(1); c = b; c *= 2; a, b, c, v
    !jnp.exp(v).argsort(descending=True), jax.lax.fori_loop(0, 2, lambda n, x: x.sort() + x[7], v)
    """
)
def test_jax_code(case, framework):
    assert_as_tensors(case, framework)


@on("tensorflow")
@cases(
    """
    skip = v; v += tf.tanh(v); v + skip
    a = v.numpy(); a[0] = 0; b = np.array(v); b += 1; a, b, v, np.zeros(2, np.float32) + m[[0, 1]]
    named(v * np.ones(6), tf.zeros(2), tf.constant(1.0), tf.range(2.0), v * np.sqrt(2), i / 2, tf.exp(v))
    isinstance(v, tf.Tensor), tf.is_tensor(v), v.dtype.is_floating, named(tf.range(2), tf.constant(1))
    """
)
def test_tensorflow_code(case, framework):
    assert_as_tensors(case, framework)


@on("torch", "jax", "tensorflow")
@cases(
    """
    y = m * 1; y[0] = 0; row = y[1]; row += 1; y.fill(y.sum()); y.std(), y.max(1)
    y = v.copy(); y.partition(2); skip = y; y += 1; skip.sum(), m.std(ddof=1), m.size
    """
)
def test_numpy_code(case, framework):
    function = function_of(case, framework)
    assert_gives(function(*arrays()), function, framework)


@on("torch")
@cases(
    """
    np.exp(m).sum(), m.std(), m.max(1), t[0, :, lab]
    [np.sum(row) for row in m], m.std()
    """
)
def test_a_tensor_that_numpy_is_given_is_numpys(case, framework):
    function = function_of(case, framework)
    assert_gives(function(*arrays()), function, framework)


MODULE = """
def spread(x, scale):
    return x.std(0) * scale.{use}

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.ParameterList([torch.nn.Parameter(torch.arange(3.0))])

    def {name}(self, x):
        return spread(x, self.weights[0]) + self.weights[0].var()

f = Net().{name}
"""


@pytest.mark.parametrize(("name", "use"), [("forward", "sum()"), ("other", "numel()")])
@pytest.mark.parametrize("route", [None, "recorded"])
def test_a_module_and_its_helpers_show_tensors_for_arguments_and_weights(name, use, route):
    torch = imported("torch")
    method = defined(MODULE.format(name=name, use=use), "torch")
    x = torch.tensor(ARRAYS["m"], dtype=torch.float32, requires_grad=True)
    results = [function(x).sum() for function in (method, gradmend.differentiable(method, route=route))]
    wanted, got = ([each, *torch.autograd.grad(each, [x, method.__self__.weights[0]])] for each in results)
    torch.testing.assert_close(got, wanted)


@pytest.mark.parametrize("route", [None, "recorded"])
def test_an_op_that_is_told_keeps_its_reading_inside_another(route):
    text = "import gradmend\ninner = gradmend.differentiable(lambda x: x.std(), arrays='numpy')\n"
    function = defined(text + "def f(x):\n    return [inner(x), x.unsqueeze(0).std()]", "torch")
    outputs, _ = value_and_gradient("torch", gradmend.differentiable(function, route=route), [ARRAYS["v"]])
    np.testing.assert_allclose(outputs, [ARRAYS["v"].std(), ARRAYS["v"].std(ddof=1)])


@on("torch")
@cases(
    """
    y = m.clone(); y.diagonal().mul_(2); y
    m.diagonal().zero_(); i
    y = v * 1; y.flatten()[0] = 0; y
    """
)
def test_a_write_that_cannot_be_followed_is_refused(case, framework):
    with pytest.raises(NotDifferentiableError, match=r"<dialect case \d+>:\d.*Change a copy"):
        gradmend.differentiable(function_of(case, framework), route="recorded")(*tensors(framework))


def test_the_refusal_reaches_the_caller_of_a_staged_function():
    function = gradmend.differentiable(defined("def f(x):\n    skip = x\n    x += 1\n    return [x * skip]", "jax"))
    with pytest.raises(NotDifferentiableError, match=r'>:5: .*arrays="numpy"'):
        value_and_gradient("jax", function, [ARRAYS["v"]], "staged")


def test_an_unknown_kind_of_array_is_refused():
    with pytest.raises(ValueError, match="arrays must be 'numpy', 'tensors' or None"):
        gradmend.differentiable(np.sum, arrays="torch")
