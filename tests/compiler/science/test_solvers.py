"""Roots, minima, integrals and hand-written bisections."""

import math

import numpy as np
import pytest
from scipy import integrate, optimize, special, stats

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.science.checking import Cases, compare, differences

CASES = case = Cases()
X = np.linspace(0, 2, 15)
NOISE = np.random.default_rng(0).normal(size=15) / 20
TIGHT = {"xtol": 1e-14, "ftol": 1e-14, "gtol": 1e-14}


def kepler(e, eccentricity, anomaly):
    return e - eccentricity * np.sin(e) - anomaly


def decay(x, height, rate):
    return height * np.exp(-rate * x)


@case(0.3, 1.2, quick=True)
def bracketed_roots(p):
    return [
        solve(kepler, 0, 6, args=tuple(p), xtol=1e-14) for solve in (optimize.brentq, optimize.bisect, optimize.ridder)
    ]


@case(0.3, 1.2)
def open_roots(p):
    secant = optimize.newton(kepler, p[1], args=(p[0], p[1]))
    newton = optimize.newton(lambda e: kepler(e, *p), 1.0, lambda e: 1 - p[0] * math.cos(e), tol=1e-12)
    scalar = optimize.root_scalar(kepler, args=(p[0], p[1]), bracket=[0, 6])
    root, details = optimize.brentq(kepler, 0, 3 * p[1], tuple(p), full_output=True)
    return [secant, newton, scalar.root, root * details.converged]


@case(0.3, 1.2)
def roots_in_loops(p):
    total = np.zeros(len(X))
    for i in range(len(X)):
        total[i] = optimize.brentq(lambda e: kepler(e, p[0], p[1] * X[i] + total[i - 1]), -1, 50, xtol=1e-14)  # noqa: B023
    return total + np.array([optimize.fsolve(kepler, 1.0, (p[0], m), xtol=1e-13)[0] for m in X])


@case(0.3, 1.2)
def array_newton(p):
    return optimize.newton(lambda e: kepler(e, p[0], p[1] * X), X + 0.1, tol=1e-13)


@case(2, 0.5, quick=True)
def systems(p):
    def circle(z):
        x, y = z
        return [x * x + y * y - p[0], x - p[1] * y]

    fixed = optimize.fixed_point(lambda x: np.sqrt(p / (x + 3)), [1.0, 1.0], xtol=1e-13)
    return optimize.fsolve(circle, (1, 1), xtol=1e-13) + optimize.root(circle, [1, 1], tol=1e-13).x ** 2 + fixed


@case(0.4, 1.5)
def nested_solvers(p):
    def area(width):
        return integrate.quad(lambda x: np.exp(-p[0] * x * x), 0, width)[0] - p[1] / 2

    return optimize.brentq(area, 0.01, 5, xtol=1e-13)


@case(1.0, 2.0, quick=True)
def bounded_minimum(p):
    def cost(z):
        return (z[0] - p[0]) ** 2 + (z[1] - 3) ** 2 + z[0] * z[1] / 2

    found = optimize.minimize(
        cost, [0.0, 0.0], bounds=[(None, None), (0, p[1])], method="SLSQP", jac="3-point", tol=1e-15
    )
    return [found.x[0], found.x[1], found.fun]


@case(1.0, 2.0)
def constrained_minimum(p):
    constraints = [
        {"type": "eq", "fun": lambda z: z.sum() - p[1]},
        {"type": "ineq", "fun": lambda z: z[0] - 2 * p[0]},
        {"type": "ineq", "fun": lambda z: 10 - z[1]},
    ]

    def cost(z):
        return z @ (z * [1, 2, 3]), 2 * z * [1, 2, 3]

    return optimize.minimize(cost, np.ones(3), jac=True, constraints=constraints, tol=1e-15).x


@case(1.0, 2.0)
def scalar_minima(p):
    inside = optimize.minimize_scalar(lambda x: (x - p[0]) ** 2 + p[1] * x * x)
    return [inside.x, inside.fun, optimize.fminbound(lambda x: (x - p[1]) ** 2, 0, 5, xtol=1e-12)]


@case(2.0, 1.3)
def fits(p):
    y = decay(X, *p) + NOISE
    best, spread = optimize.curve_fit(decay, X, y, **TIGHT)
    robust = optimize.least_squares(lambda z: decay(X, *z) - y, [1, 1], "3-point", loss="soft_l1", f_scale=0.1, **TIGHT)
    held = optimize.least_squares(lambda z: decay(X, *z) - y, [1, 0.5], "3-point", (0, [5, 1]), **TIGHT)
    return np.concatenate([best, np.diag(spread), robust.x, held.x, [held.cost]])


@case(2.0, 1.3)
def nonnegative_fit(p):
    return optimize.nnls(np.stack([X, X**2, np.ones(15)], 1), p[0] * X - X**2 / 9 + p[1])[0]


@case(1.3, 0.7, quick=True)
def integrals(p):
    moving = integrate.quad(lambda x, a: np.exp(-a * x * x), -p[1], p[0], args=(p[0],))[0]
    endless, _ = integrate.quad(lambda x: x ** p[1] * np.exp(-p[0] * x), 0, np.inf, epsrel=1e-12, epsabs=0)
    return [moving, endless]


@case(1.3, 0.7)
def awkward_integrals(p):
    pendulum = integrate.quad(lambda x: 1 / np.sqrt(np.cos(x) - np.cos(p[0])), 0, p[0], epsrel=1e-11)[0]
    step = integrate.quad(lambda x: x * x if x < p[1] else 5.0, 0, 2, points=[p[1]])[0]
    kink = integrate.quad(lambda x: abs(x - p[1]), 0, 2, epsabs=1e-13)[0]
    normal = integrate.quad(lambda x: x * x * stats.norm.pdf(x, p[1], p[0]), -np.inf, np.inf)[0]
    wave = integrate.quad(lambda x: special.j0(p[0] * x), 0, 3, weight="cos", wvar=p[1])[0]
    vanishing = integrate.quad(lambda x: (p[0] - 1.3) * np.sin(90 * x) ** 2, 0, 3)[0]
    return [pendulum, step, kink, normal, wave, vanishing]


@case(1.3, 0.7)
def multiple_integrals(p):
    double = integrate.dblquad(lambda y, x: np.sin(p[0] * x * y), 0, p[1], 0, lambda x: p[0] + x)[0]
    vector = integrate.quad_vec(lambda x: np.exp(-p * x), 0, 1)[0]
    return vector + double + integrate.fixed_quad(lambda x: x ** p[0], 0, p[1], n=8)[0]


def bisect(f, lo, hi, tolerance=1e-13):
    f_lo = f(lo)
    while hi - lo > tolerance:
        mid = 0.5 * (lo + hi)
        f_mid = f(mid)
        if f_mid == 0:
            return mid
        if f_lo * f_mid < 0:
            hi = mid
        else:
            lo, f_lo = mid, f_mid
    return (lo + hi) / 2


@case(0.3, 1.2, quick=True)
def bisection_in_a_helper(p):
    return bisect(lambda e: kepler(e, p[0], p[1]), 0.0, 6.0)


@case(0.3, 1.2)
def bisection_by_signs(p):
    a, b = 0, 4 * p[1]
    for _ in range(200):
        c = a + (b - a) / 2
        if abs(kepler(c, *p)) < 1e-13:
            break
        if np.sign(kepler(c, *p)) == np.sign(kepler(a, *p)):
            a = c
        else:
            b = c
    return c


@case(0.3, 1.2, quick=True)
def bisection_of_arrays(p):
    lo, hi = np.zeros(15), np.full(15, 9.0)
    for _ in range(55):
        mid = (lo + hi) / 2
        above = mid**3 + p[0] * mid > p[1] + X
        lo, hi = np.where(above, lo, mid), np.where(above, mid, hi)
    return lo


@case(0.3, 1.2)
def bisection_by_halving_a_step(p):
    x, low, step = p[0] * X, -2.0, 4.0
    for _ in range(55):
        step /= 2
        threshold = low + step
        shares = np.maximum(x - threshold, 0) ** 2
        low = threshold if shares.sum() >= p[1] else low
    return shares


@case(0.3, 1.2)
def bisection_over_a_simulation(p):
    lo, hi = 0.0, 5.0
    while hi - lo > 1e-13:
        rate = (lo + hi) / 2
        level = 1.0
        for _ in range(20):
            level += p[0] / 9 - 0.1 * rate * level
        lo, hi = (rate, hi) if level > p[1] / 3 else (lo, rate)
    return rate


@case(0.3, 1.2)
def bisection_without_a_root_inside(p):
    lo, hi = 0.0, p[0]
    for _ in range(60):
        mid = (lo + hi) / 2
        if mid > p[1]:
            hi = mid
        else:
            lo = mid
    return mid


@case(0.3, 1.2)
def other_searches_are_left_alone(p):
    lo, hi, best = 0, 14, 0.0
    while hi - lo > 1:
        mid = (lo + hi) // 2
        lo, hi = (mid, hi) if X[mid] < p[1] else (lo, mid)
    for noise in NOISE:
        proposal = best + p[0] * noise
        if proposal > best:
            best = proposal
    return p[0] * X[lo] + best


@case.each()
def test_compiled(name, monkeypatch):
    case.check(name, monkeypatch)


@case.each(
    [
        "bracketed_roots",
        "systems",
        "bisection_in_a_helper",
        "bisection_of_arrays",
        "bisection_by_signs",
        "multiple_integrals",
    ]
)
def test_in_a_function_that_cannot_be_compiled(name):
    case.check_recorded(name)


@case.each(["bisection_in_a_helper", "systems", "constrained_minimum", "multiple_integrals"])
def test_second_derivatives(name):
    function, point = case[name]

    def loss(p):
        return np.sum(np.asarray(function(p)) ** 2)

    wanted = differences(lambda at: differences(loss, at, 1e-3), point, 1e-3)
    np.testing.assert_allclose(gradmend.hessian(loss)(point), wanted, 1e-3, 1e-4)


def golden_section(p):
    a, b, ratio = 0.0, 5.0, (5**0.5 - 1) / 2
    for _ in range(50):
        c, d = b - ratio * (b - a), a + ratio * (b - a)
        if (c - p) ** 2 < (d - p) ** 2:
            b = d
        else:
            a = c
    return a


def quantile_by_counting(p):
    lo, hi = 0.0, 5.0
    for _ in range(50):
        mid = (lo + hi) / 2
        if np.sum(p * X < mid) > 7:
            hi = mid
        else:
            lo = mid
    return mid


def by_recursion(p, lo=0.0, hi=5.0):
    mid = (lo + hi) / 2
    if hi - lo < 1e-6:
        return mid
    return by_recursion(p, lo, mid) if mid * mid > p else by_recursion(p, mid, hi)


@pytest.mark.parametrize("search", [golden_section, quantile_by_counting, by_recursion])
def test_a_search_for_no_known_root_gives_no_slope(search):
    with pytest.raises(NotDifferentiableError, match=r"test_solvers.py:\d+.*narrows a bracket"):
        gradmend.grad(search)(1.5)


def test_a_search_whose_result_only_selects_is_no_error():
    gradient = gradmend.grad(lambda p: np.sum(p * X * (p * X > quantile_by_counting(p) + 0.01)))(1.5)
    assert gradient == pytest.approx(X[8:].sum())


def test_a_search_among_constants_is_no_error():
    assert gradmend.grad(lambda p: p * golden_section(2.0) * quantile_by_counting(1.0))(1.5) == pytest.approx(2)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "solve",
    [
        lambda p: optimize.fsolve(lambda x: x * x + p, 1.0)[0],
        lambda p: optimize.brentq(lambda x: x + 9 * np.sign(x - p), 0, 3),
        lambda p: optimize.minimize(lambda z: optimize_me(z, p), [-1.0, 1.0], options={"maxiter": 2}).x[0],
    ],
)
def test_a_solve_that_fails_gives_no_slope(solve):
    with pytest.raises(RuntimeError, match="did not converge"):
        gradmend.grad(solve)(1.5)


def optimize_me(z, p):
    return (p - z[0]) ** 2 + 100 * (z[1] - z[0] ** 2) ** 2


@pytest.mark.slow
def test_a_jump_that_moves_within_an_integral_is_refused():
    with pytest.raises(RuntimeError, match="`points`"):
        gradmend.grad(lambda p: integrate.quad(lambda x: x if x < p else 5.0, 0, 2)[0])(0.7)


def test_the_way_out_of_a_refusal_works():
    def evolved(p):
        return optimize.brute(lambda x: (x[0] - p[0]) ** 2 * (1 + p[1]), [(0, 3)], finish=optimize.fmin_bfgs)[0] * p[1]

    point = np.array([1.2, 0.7])
    with pytest.raises(NotDifferentiableError, match="opaque"):
        gradmend.grad(evolved)(point)
    wrapped = gradmend.opaque(evolved, gradient="finite-difference")
    compare(lambda p: wrapped(p), evolved, point, 1e-2)
