import numpy as np
import pytest
from scipy import integrate, interpolate, sparse

import gradmend
from tests.compiler.science.checking import Cases, differences

CASES = case = Cases()
T = np.linspace(0, 5, 11)
TIGHT = {"rtol": 1e-10, "atol": 1e-12}
FORCING = interpolate.interp1d(np.linspace(-1, 9, 8), np.arange(8.0) % 3, "cubic")
GRID = np.linspace(0, 1, 30)
LAPLACIAN = sparse.diags([1.0, -2.0, 1.0], [-1, 0, 1], (30, 30), "csr") * 900


def predation(t, y, a, b):
    prey, hunters = y
    return [a * prey - b * prey * hunters, 0.1 * prey * hunters - 0.4 * hunters]


@case(1.1, 0.4, quick=True)
def explicit(p):
    return integrate.solve_ivp(predation, (0, 5), [10 * p[0], 5], t_eval=T, args=tuple(p), **TIGHT).y


@case(1.1, 0.4)
def backwards_with_moving_times(p):
    return integrate.solve_ivp(predation, (p[1], -5), [2, 5], "RK23", -T * p[1], args=p, rtol=1e-8, atol=1e-10).y


@case(1.1, 0.4)
def last_state_without_t_eval(p):
    solution = integrate.solve_ivp(predation, (0, 5 * p[0]), [10, 5], "DOP853", args=tuple(p), **TIGHT)
    assert solution.success
    return solution.y[:, -1] + solution.t[-1]


@case(1.1, 0.4)
def dense_output(p):
    solution = integrate.solve_ivp(predation, (0, 5), [10, 5], dense_output=True, args=tuple(p), **TIGHT)
    return solution.sol(T[::-1] * p[1]) + solution.sol(2.0)[:, None]


@case(0.4, 3.0)
def stiff_chemistry(p):
    def robertson(t, y):
        slow, fast, back = p[0] / 10 * y[0], p[1] * 1e7 * y[1] ** 2, 1e4 * y[1] * y[2]
        return np.array([back - slow, slow - back - fast, fast])

    times = np.logspace(-2, 4, 7)
    return integrate.solve_ivp(robertson, (0, 1e4), [1, 0, 0], "LSODA", times, rtol=1e-11, atol=1e-16).y * [
        [1],
        [1e4],
        [1],
    ]


@case(0.4, 3.0)
def stiff_heat(p):
    def heating(t, u):
        return p[0] * (LAPLACIAN @ u) + p[1] * np.sin(t) - u**3

    return integrate.solve_ivp(heating, (0, 5), np.sin(np.pi * GRID), "Radau", T, rtol=1e-9, atol=1e-11).y


@case(
    1.1,
    0.4,
)
def odeint_with_a_table(p):
    return integrate.odeint(lambda y, t, k: FORCING(t) - k * y ** p[0], p[1], T, args=(p[1],), rtol=1e-12, atol=1e-12)


@case(0.0, 30.0)
def at_rest(p):
    """The value is zero throughout, so its steps alone would be far too long for the derivative."""
    return integrate.solve_ivp(lambda t, y: p[0] * 1e3 * np.sin(p[1] * t) - y, (0, 5), [0.0], t_eval=T, **TIGHT).y


@case(1.1, 0.4)
def doses_at_fixed_times(p):
    def dosing(t, y):
        return -p[0] * max(y[0], 0.0) + (p[1] if t < 1.25 else 0.0)

    return integrate.solve_ivp(dosing, (0, 5), [1.0], t_eval=T, rtol=1e-12, atol=1e-13).y


def lands(t, y, *_):
    return y[0]


lands.terminal, lands.direction = True, -1


@case(9.8, 0.2)
def events(p):
    def flight(t, y, gravity):
        return [y[1], -gravity - p[1] * y[1] * abs(y[1])]

    solution = integrate.solve_ivp(flight, (0, 9), [1, 10], events=[lands, lambda t, y, _: y[1]], args=(p[0],), **TIGHT)
    (landing, apex), states = solution.t_events, solution.y_events
    return [landing[0], apex[0], states[0][0, 1], states[1][0][0], solution.t[-1], solution.y[1, -1]]


@case(9.8, 0.2)
def event_defined_inside(p):
    def reaches(t, y):
        return y[0] - p[1]

    reaches.terminal = True
    return integrate.solve_ivp(lambda t, y: -y * p[0] / 9, (0, 9), [1.0], events=reaches, **TIGHT).t_events[0][0]


class Reactor:
    def __init__(self, rates):
        self.rates = rates

    def slope(self, t, y):
        change = np.zeros_like(y)
        change[0] = -self.rates[0] * y[0]
        change[1] = self.rates[0] * y[0] - self.rates[1] * y[1]
        return change


@case(1.1, 0.4)
def method_in_a_loop(p):
    reactor, state, found = Reactor(p), np.zeros(2), []
    for day in range(4):
        state = integrate.solve_ivp(reactor.slope, (day, day + 1), state + np.array([1, 0]), "BDF", **TIGHT).y[:, -1]
        found.append(state[1])
    return np.array(found)


@case.each()
def test_compiled(name, monkeypatch):
    case.check(name, monkeypatch)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["event_defined_inside", "odeint_with_a_table"])
def test_in_a_function_that_cannot_be_compiled(name):
    case.check_recorded(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["explicit", "events"])
def test_second_derivatives(name):
    function, point = case[name]

    def loss(p):
        return np.sum(np.asarray(function(p)) ** 2)

    wanted = differences(lambda at: differences(loss, at, 1e-3), point, 1e-3)
    np.testing.assert_allclose(gradmend.hessian(loss)(point), wanted, 2e-3)


@pytest.mark.slow
def test_the_value_is_scipys_at_its_loose_default_tolerance():
    def last(p):
        return integrate.solve_ivp(predation, (0, 5), [10, 5], t_eval=T, args=tuple(p)).y.sum()

    point = np.array([1.1, 0.4])
    assert gradmend.value_and_grad(last)(point)[0] == pytest.approx(last(point), 1e-12)


@pytest.mark.slow
def test_a_jump_at_a_time_that_moves_is_refused():
    def dosed(stop):
        return integrate.solve_ivp(lambda t, y: (t < stop) - y, (0, 5), [0.0], t_eval=T).y.sum()

    with pytest.raises(RuntimeError, match="jumps at a point that moves"):
        gradmend.grad(dosed)(1.3)


@pytest.mark.slow
def test_a_solution_that_blows_up_gives_no_slope():
    with pytest.raises(RuntimeError, match="step size"):
        gradmend.grad(lambda a: integrate.solve_ivp(lambda t, y: a * y * y, (0, 5), [1.0], t_eval=T).y.sum())(1.0)
