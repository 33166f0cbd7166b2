"""What a function stores is stored once for each call, and keeps its gradient."""

import configparser
import copy
import inspect
import json
import logging
import math
import pickle
import shelve
import subprocess
from types import SimpleNamespace

import numpy as np
import pytest

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.oracle import check, slopes
from tests.frameworks.drivers import imported

pytestmark = pytest.mark.filterwarnings("ignore::gradmend.compiler.errors.SlowRouteWarning")
torch = imported("torch")
X = np.array([0.3, -0.7, 1.2])
TOTAL = 0.0


def with_penalty(self, x):
    self.penalty = (self.w**2).sum()
    self.parts = {"first": x[0] * self.w[0], "label": "kept"}
    return x * self.w


def with_carried_state(self, x):
    for i in range(len(x)):
        self.h = self.h * 0.5 + x[i] * self.w
    return self.h * x


def with_buffers(self, x):
    self.mean.mul_(0.5).add_(0.5 * x.detach())
    self.count += 1
    self.peak = (x * self.w).detach()
    return (x - self.mean) * self.w * self.count


def without_grad(self, x):
    with torch.no_grad():
        self.mean += x * self.w
        scale = (x * self.w).abs().sum()
    self.w.data.clamp_(-0.9, 0.9)
    return x * self.w / scale + self.mean


def with_a_log(self, x):
    y = x * self.w
    self.log.append(y.sum())
    self.table["last"] = y * 2
    return y * len(self.log)


def network():
    net = torch.nn.Module()
    net.w = torch.nn.Parameter(torch.tensor([0.5, -1.5, 2.0], dtype=torch.float64))
    for name, value in {"mean": torch.zeros(3).double(), "count": torch.tensor(0), "peak": torch.zeros(3)}.items():
        net.register_buffer(name, value)
    net.h, net.log, net.table, net.penalty, net.parts = torch.zeros(3).double(), [], {}, 0.0, {"first": 0.0}
    return net


@pytest.mark.parametrize("forward", [with_penalty, with_carried_state, with_buffers, without_grad, with_a_log])
def test_state_on_a_module(forward, mend):
    def outcome(function):
        net, x = network(), torch.tensor(X, requires_grad=True)
        last = [function(net, x * step) for step in (1, 2, 3)][-1]
        loss = last.sum() + net.penalty + net.parts["first"] + sum(net.log) + sum(net.table.values(), x).sum()
        kept = [net.w, net.mean, net.count, net.peak, net.h]
        return [loss, *torch.autograd.grad(loss, [x, net.w]), *kept], [each.requires_grad for each in kept]

    (got, flags), (wanted, wanted_flags) = outcome(mend(forward)), outcome(forward)
    assert flags == wanted_flags
    for ours, theirs in zip(got, wanted, strict=True):
        np.testing.assert_allclose(ours.detach(), theirs.detach(), rtol=1e-6)


def fill(x, out):
    for i in range(len(x)):
        out[i] = x[i] ** 2 + out[i]


def test_a_write_to_an_argument_keeps_its_gradient(mend):
    x, out, op = torch.tensor(X, requires_grad=True), torch.ones(3).double(), mend(fill)
    op(x, out)
    op(2 * x, out)
    out.sum().backward()
    np.testing.assert_allclose([out.detach(), x.grad], [1 + 5 * X**2, 10 * X])


def test_a_numpy_argument_is_written(mend):
    out = np.ones(3)
    mend(fill)(X, out)
    np.testing.assert_allclose(out, 1 + X**2)


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_a_write_that_would_be_lost_raises(framework, route):
    with pytest.raises(NotDifferentiableError, match=r"test_state\.py:\d+.*Return the array"):
        slopes(gradmend.differentiable(fill, route=route), X, X, framework=framework)


def test_an_argument_that_cannot_be_written_is_copied(mend):
    def doubled(x):
        x[0] = 2 * x[1]
        return x * x

    check(mend(doubled), doubled, [X])


def test_arguments_that_share_memory_are_refused(mend):
    whole = torch.ones(4)
    with pytest.raises(NotDifferentiableError, match="shares its memory"):
        gradmend.differentiable(fill)(whole[:3], whole[1:])


class Simulator:
    def __init__(self):
        self.u, self.v, self.time = np.array([1.0, 2.0, 3.0]), np.zeros(3), 0.0

    def step(self, rate):
        for i in range(1, 3):
            self.v[i] = self.u[i] - rate[i] * (self.u[i] - self.u[i - 1])
        self.u[1:] = self.v[1:]
        self.time += math.exp(rate[0])
        return self.u.sum() * self.time


@pytest.mark.parametrize("framework", ["torch", "jax", "tensorflow"])
def test_numpy_state_carries_the_gradient_from_call_to_call(mend, framework):
    def third(step, rate):
        simulator = Simulator()
        result = [step(simulator, rate) for _ in range(3)][-1]
        assert type(simulator.u) is np.ndarray
        return result

    op = mend(Simulator.step)
    check(lambda rate: third(op, rate), lambda rate: third(Simulator.step, rate), [X], framework)


def test_numpy_state_starts_afresh_after_a_backward_pass(mend):
    simulator, op, rate = Simulator(), mend(Simulator.step), torch.tensor(X, requires_grad=True)
    for _ in range(3):
        before = copy.deepcopy(simulator)
        result = op(simulator, rate)
        (gradient,) = torch.autograd.grad(result, rate)
        np.testing.assert_allclose(result.detach(), copy.deepcopy(before).step(X))
        wanted = (copy.deepcopy(before).step(X + 1e-6) - before.step(X - 1e-6)) / 2e-6
        assert gradient.sum().item() == pytest.approx(wanted, rel=1e-5)


def test_a_stored_number_is_a_float_with_a_gradient(mend):
    box, x = SimpleNamespace(), torch.tensor(X, requires_grad=True)

    def logged(x):
        global TOTAL
        box.loss = TOTAL = float((x**2).sum())
        return x.sum()

    (mend(logged)(x) + 0.5 * box.loss).backward()
    assert json.loads(json.dumps([box.loss, TOTAL])) == pytest.approx([(X**2).sum()] * 2)
    np.testing.assert_allclose(x.grad, 1 + X)


@pytest.mark.parametrize("framework", ["jax", "tensorflow"])
def test_a_stored_value_in_a_staged_graph(mend, framework):
    def penalised(box, x):
        box.penalty = (x**2).sum()
        return x * 3

    def loss(function, x):
        box = SimpleNamespace(penalty=0.0)
        return function(box, x) + box.penalty

    op = mend(penalised)
    check(lambda x: loss(op, x), lambda x: loss(penalised, x), [X], framework, "graph")


def test_a_variable_is_assigned_at_each_run_of_a_graph(mend):
    tf = imported("tensorflow")
    mean = tf.Variable(np.zeros(3))

    def centred(x):
        mean.assign(0.5 * mean + 0.5 * x)
        return x - mean

    op = mend(centred)
    staged = tf.function(lambda x: op(x), autograph=False)
    results = [staged(tf.constant(X)) for _ in range(2)]
    np.testing.assert_allclose([results[-1], mean.numpy()], [X / 4, 3 * X / 4])


def test_what_was_read_of_a_variable_does_not_see_a_later_assignment(mend):
    tf = imported("tensorflow")
    mean = tf.Variable(X)

    def drift(x):
        before = [mean[1:], tf.reshape(mean, (1, 3)), tf.identity(mean), tf.transpose(mean), tf.convert_to_tensor(mean)]
        before += [mean.numpy(), tf.expand_dims(mean, 0), tf.stop_gradient(mean)]
        mean.assign(mean + x)
        return tf.stack([tf.reduce_sum(each) for each in before])

    wanted = drift(tf.constant(X))
    mean.assign(X)
    np.testing.assert_allclose(mend(drift)(tf.constant(X)), wanted)


def test_a_variable_that_is_cast_to_its_own_dtype_sees_a_later_assignment(mend):
    tf = imported("tensorflow")
    mean = tf.Variable(X)

    def drift(x):
        same, other = tf.cast(mean, tf.float64), tf.cast(mean, tf.float32)
        mean.assign(mean + x)
        return same + 10 * tf.cast(other, tf.float64)

    wanted = drift(tf.constant(X))
    mean.assign(X)
    np.testing.assert_allclose(mend(drift)(tf.constant(X)), wanted)


def test_state_that_a_staged_graph_cannot_differentiate_is_refused():
    jax, op = imported("jax"), gradmend.differentiable(Simulator.step)
    simulator = Simulator()
    with pytest.raises(NotDifferentiableError, match="Pass the state in"):
        jax.jit(lambda rate: op(simulator, rate) + op(simulator, rate))(X)


def with_decay(self, x):
    self.decay = math.exp(-(x[0] ** 2))
    return x * 2


def test_a_stored_python_number_has_its_gradient_in_the_rest_of_a_staged_graph():
    jax, op, box = imported("jax"), gradmend.differentiable(with_decay), SimpleNamespace(decay=0.0)
    staged = jax.jit(jax.value_and_grad(lambda x: op(box, x).sum() + box.decay))
    for x in (X, 2 * X):
        value, gradient = jax.block_until_ready(staged(x))
        decay = math.exp(-(x[0] ** 2))
        np.testing.assert_allclose([value, box.decay], [2 * x.sum() + decay, decay], rtol=1e-5)
        np.testing.assert_allclose(gradient, [2 - 2 * x[0] * decay, 2, 2], rtol=1e-5)


def test_a_stored_python_number_has_its_gradient_in_each_row_of_a_map():
    op, box, rows = gradmend.differentiable(with_decay), SimpleNamespace(decay=0.0), np.stack([X, 2 * X])
    gradient = torch.vmap(torch.func.grad(lambda x: op(box, x).sum() + box.decay))(torch.tensor(rows))
    np.testing.assert_allclose(gradient[:, 0], 2 - 2 * rows[:, 0] * np.exp(-(rows[:, 0] ** 2)))


def test_state_that_is_replaced_unread(mend):
    def replace(box, w, v):
        box.h = box.h * v
        for i in range(len(w)):
            box.h = w * 0.5
            box.h[i] = v[i]
        return v * 2

    w, v = torch.tensor(X, requires_grad=True), torch.tensor(2 * X, requires_grad=True)
    mend(replace)(box := SimpleNamespace(h=v * 0.5), w, v)
    box.h.sum().backward()
    assert (w.grad.tolist(), v.grad.tolist()) == ([0.5, 0.5, 0], [0, 0, 1])


def test_containers_among_the_arguments(mend):
    def noted(x, seen, table):
        seen.append(x * 2)
        table["sum"] = x.sum()
        return x

    x, seen, table = torch.tensor(X, requires_grad=True), [1.0], {}
    mend(noted)(x, seen, table)
    (seen[1].sum() + table["sum"]).backward()
    assert (len(seen), x.grad.tolist()) == (2, [3, 3, 3])


def test_equal_keys_do_not_share_a_gradient():
    def memoised(x):
        memo, total = {}, 0.0
        for value in [*x.tolist(), x[0]]:
            total += memo.setdefault(value, value**3)
        return total

    check(gradmend.differentiable(memoised), memoised, [X])
    with pytest.raises(NotDifferentiableError, match=r"test_state\.py:\d+: two differentiated values are equal"):
        slopes(gradmend.differentiable(memoised), np.ones(2))


def by_files(x, folder):
    np.savetxt(folder / "in.txt", x)
    subprocess.run(["cp", folder / "in.txt", folder / "out.txt"], check=True)
    return np.loadtxt(folder / "out.txt") * x


def by_a_settings_file(x, folder):
    settings = configparser.ConfigParser()
    settings["model"] = {"rate": f"{x[0]}"}
    with open(folder / "model.ini", "w") as file:
        settings.write(file)
    return float(subprocess.check_output(["tail", "-n2", folder / "model.ini"]).split()[-1]) * x


def by_an_object(x, folder):
    settings = configparser.ConfigParser()
    settings.read_string(f"[model]\nrate = {x[0]}")
    return settings.getfloat("model", "rate") * x


def by_brackets(x, folder):
    settings = configparser.ConfigParser()
    settings["model"] = {"rate": f"{x[0]}"}
    return settings.getfloat("model", "rate") * x


def by_a_section(x, folder):
    settings = configparser.ConfigParser()
    settings.add_section("model")
    settings["model"]["rate"] = str(x[0])
    return float(settings["model"]["rate"]) * x


def by_a_shelf(x, folder):
    with shelve.open(str(folder / "shelf")) as shelf:
        shelf["rate"] = str(x[0])
        return float(shelf["rate"]) * x


def by_an_array_of_text(x, folder):
    cells = np.array(["0" * 30])
    cells[0] = str(x[0])
    return cells.astype(float) * x


def by_a_log(x, folder):
    log = logging.Logger("rates")
    log.addHandler(handler := logging.FileHandler(folder / "rates.log"))
    log.warning("%s", x[0])
    handler.close()
    return np.loadtxt(folder / "rates.log") * x


def test_settings_that_are_only_written_keep_the_gradient(tmp_path):
    def noting(x):
        settings = configparser.ConfigParser()
        settings["model"] = {"rate": f"{x[0]}"}
        settings["model"]["size"] = f"{len(x)}"
        if "model" in settings:
            with open(tmp_path / "model.ini", "w") as file:
                settings.write(file)
        return x * x

    check(gradmend.differentiable(noting), noting, [X])
    assert "size = 3" in (tmp_path / "model.ini").read_text()


@pytest.mark.parametrize(
    "function",
    [by_files, by_a_settings_file, by_an_object, by_brackets, by_a_section, by_a_shelf, by_an_array_of_text, by_a_log],
)
def test_numbers_that_come_back_as_text_are_no_constants(function, tmp_path):
    with pytest.raises(NotDifferentiableError):
        slopes(lambda x: gradmend.differentiable(function)(x, tmp_path), X)


def squares(x, power=2):
    return np.sum(x**power)


@gradmend.differentiable
def cubes(x):
    return np.sum(x**3)


def test_an_op_is_pickled_and_shows_its_signature():
    ops = [cubes, gradmend.differentiable(squares, route="native"), gradmend.opaque(squares, gradient="zero")]
    for op, power in zip(pickle.loads(pickle.dumps(ops)), (3, 2, 2), strict=True):
        assert slopes(op, X)[0] == pytest.approx(np.sum(X**power))
    assert inspect.isfunction(ops[1])
    assert inspect.getfullargspec(ops[1]).args == ["x", "power"]


@pytest.mark.parametrize("way", ["torch.func", "dual tensors", "tensorflow"])
def test_what_is_stored_keeps_its_tangent(way):
    box = SimpleNamespace()

    @gradmend.differentiable
    def noted(x):
        box.square = x * x
        return x

    def stored(x):
        noted(x)
        return box.square

    if way == "torch.func":
        _, tangent = torch.func.jvp(stored, (torch.tensor(X),), (torch.tensor(X),))
    elif way == "dual tensors":
        with (dual := torch.autograd.forward_ad).dual_level():
            tangent = dual.unpack_dual(stored(dual.make_dual(torch.tensor(X), torch.tensor(X)))).tangent
    else:
        tf = imported("tensorflow")
        with tf.autodiff.ForwardAccumulator(x := tf.constant(X), tf.constant(X)) as accumulator:
            tangent = accumulator.jvp(stored(x))
    np.testing.assert_allclose(tangent, 2 * X * X)
