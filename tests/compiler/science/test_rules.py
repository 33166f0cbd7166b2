"""Sparse and banded matrices, splines, filter design and distributions."""

import numpy as np
import pytest
from scipy import interpolate, linalg, ndimage, signal, sparse, special, stats
from scipy.sparse import linalg as solvers

import gradmend
from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.science.checking import Cases, differences

CASES = case = Cases()
RNG = np.random.default_rng(0)
N = 40
G, X, NOISE = np.linspace(0.01, 0.99, N), np.linspace(0, 1, 9) ** 1.2, RNG.normal(size=100)
LINE = sparse.diags([-1.0, 2.5, -1.0], [-1, 0, 1], (N, N), "csc")
SCATTERED = (sparse.random_array((N, N), density=0.1, rng=RNG) + 3 * sparse.eye_array(N)).tocsc()
FACTORS = solvers.splu(SCATTERED)


@case(1, 2, quick=True)
def sparse_solves(p):
    built = sparse.diags([-p[0] * G[1:], 3 + p[1] * G, -1], [-1, 0, 1], format="csr")
    rhs = np.sin(p[0] * G)
    return solvers.spsolve(built, rhs) + solvers.spsolve(SCATTERED + p[1] * LINE, G) + FACTORS.solve(rhs, "T")


@case(1, 2, quick=True)
def sparse_products(p):
    x = np.sin(p[0] * G)
    return LINE @ x + LINE * x + x @ SCATTERED + SCATTERED.dot(x) + (SCATTERED * p[1]).T @ x


@case(1, 2)
def sparse_algebra(p):
    weights = sparse.diags(1 + p[0] * G)
    stiffness = LINE.T @ weights @ LINE - sparse.eye(N) / p[1]
    degrees = np.asarray(stiffness.sum(axis=1)).ravel()
    blocks = sparse.bmat([[stiffness, None], [weights, LINE]]).tocsr()
    parts = stiffness.diagonal(1).sum() + blocks[30:50, :N].toarray().sum() + stiffness.multiply(SCATTERED).sum()
    return degrees + parts + (sparse.kron(weights, np.eye(2)) @ np.tile(G, 2))[:N]


@case(1, 2)
def sparse_assembly(p):
    rows, columns, values = [], [], []
    for element in range(19):
        for i, j in np.ndindex(2, 2):
            rows.append(element + i)
            columns.append(element + j)
            values.append((p[0] + G[element] * p[1]) * (1 if i == j else -1))
    matrix = sparse.coo_matrix((values, (rows, columns)), shape=(20, 20)).tolil()
    matrix[0, :] = 0
    matrix[0, 0] = p[0]
    return solvers.spsolve(matrix.tocsr(), G[:20])


@case(1, 2)
def sparse_entry_by_entry(p):
    matrix = sparse.lil_matrix((20, 20))
    for i in range(20):
        matrix[i, i] = 2 + p[0] * G[i]
        if i:
            matrix[i, i - 1] = -p[1] / 4
    return solvers.spsolve(matrix.tocsc(), G[:20])


@case(1, 2)
def sparse_data_changed_in_place(p):
    scaled, replaced = SCATTERED.copy(), LINE.tocsr()
    scaled.data *= p[0] + np.arange(scaled.nnz) / 99
    replaced.data = replaced.data + p[1]
    return solvers.spsolve(scaled, G) + replaced @ G


@case(1, 2)
def time_steps(p):
    factors, u = solvers.splu((sparse.identity(N) + p[0] * LINE).tocsc()), G * p[1]
    for _ in range(30):
        u = factors.solve(u + np.tanh(u))
    return u


@case(1, 2)
def iterations(p):
    x, status = solvers.cg(LINE + sparse.diags(p[0] * G), G * p[1], rtol=1e-13)
    return x + status + solvers.gmres(SCATTERED, np.sin(G * p[0]), rtol=1e-13)[0]


@case(1, 2, quick=True)
def bands_and_triangles(p):
    bands = np.stack([G * p[0], 5 + G * p[1], -G, np.sin(G * p[0])])
    triangle = np.outer(G, G) * p[0] + np.eye(N) * p[1]
    banded = linalg.solve_banded((1, 2), bands, np.stack([G, G * p[1]], 1))[:, 1]
    symmetric = linalg.solveh_banded(bands[:2], G) + linalg.solveh_banded(bands[1:], G, lower=True)
    return (
        banded + symmetric + linalg.solve_triangular(triangle, G, "T") + linalg.lu_solve(linalg.lu_factor(triangle), G)
    )


FACTOR = linalg.cholesky_banded(np.stack([-G, 3 + G]))


@case(1, 2)
def tridiagonal_forms(p):
    side, middle = -p[0] * G, 3 + p[1] * G
    factored = linalg.cho_solve_banded((linalg.cholesky_banded(np.stack([middle, side]), lower=True), True), G)
    *_, solution, status = linalg.lapack.dgtsv(side[1:], middle, G[1:], G)
    modes = linalg.eigh_tridiagonal(middle, side[1:], select="i", select_range=(0, 2))[0].sum()
    spread = linalg.solve_continuous_lyapunov(np.array([[-p[0], 1], [0, -p[1]]]), np.eye(2)).sum()
    return factored + solution + status + modes + spread + linalg.cho_solve_banded((FACTOR, False), middle)


@case(1, 2)
def complex_bands(p):
    return abs(linalg.solve_banded((1, 1), np.stack([1j * G, 2 + 1j * p[0] * G, G * p[1]]), G + 1j))


@case(0.4, 2)
def exponentials(p):
    return linalg.expm(np.array([[-p[0], p[1]], [p[0], -p[1]]]) * 9)[0, 0] + solvers.expm_multiply(-p[0] * LINE, G)


@case(3, 0.9, quick=True)
def hermite_splines(p):
    x, y = X * p[1], np.sin(p[0] * X)
    makers = (interpolate.CubicSpline, interpolate.PchipInterpolator, interpolate.Akima1DInterpolator)
    return [make(x, y)(G * 0.8) for make in makers]


@case(3, 0.9)
def spline_ends_and_calculus(p):
    y = np.sin(p[0] * X)
    ends = ("natural", "clamped", ((1, p[1]), (2, p[0])))
    periodic = interpolate.CubicSpline(X, np.append(y[:-1], 0.0), bc_type="periodic")(G * 3)
    spline = interpolate.CubicSpline(X, y)
    calculus = spline.derivative()(G) + spline(G, 2) + spline.antiderivative()(G) + spline.integrate(0.1, p[1])
    return [periodic, calculus, *(interpolate.CubicSpline(X, y, bc_type=each)(G) for each in ends)]


@case(3, 0.9)
def b_splines(p):
    y, at = np.sin(p[0] * X), G * p[1]
    tck, fitted = interpolate.splrep(X, y), interpolate.InterpolatedUnivariateSpline(X, y, k=4)
    steps = [interpolate.interp1d(X, y, kind)(at) for kind in ("quadratic", "nearest", "previous", "next")]
    found = [interpolate.splev(at, tck), interpolate.splev(at, tck, der=1), fitted(at) + fitted.integral(0, p[1])]
    return [*steps, *found, interpolate.make_interp_spline(X, y, 5)(at)]


SMOOTH = interpolate.UnivariateSpline(G, np.sin(5 * G) + NOISE[:N] / 9, s=0.3)
SHEET = interpolate.RectBivariateSpline(X, X, np.sin(3 * X[:, None] + X**2))
TABLE = interpolate.RegularGridInterpolator((X, X), np.outer(X, 1 - X))
CURVE = interpolate.CubicSpline(X, X**3)


@case(0.7, 0.9)
def tables(p):
    x, y = G * p[0], G[::-1] * p[1]
    return [SMOOTH(x), SMOOTH.derivative()(x), SHEET.ev(x, y), SHEET(x, p[1], dx=1)[:, 0], TABLE((x, y)), CURVE(y)]


@case(3, 0.9)
def fitted_sheet(p):
    return interpolate.RectBivariateSpline(X, X[:7], np.sin(p[0] * X[:, None] + X[:7]))(G[::9] * p[1], G[:20:5])


@case(0.2, 0.5)
def butterworth(p):
    return signal.filtfilt(*signal.butter(3, p[0]), NOISE) + signal.lfilter(*signal.butter(2, p, "bandpass"), NOISE)


@case(0.2, 0.5)
def other_designs(p):
    sections = signal.cheby1(3, 1, p[0] * 50, "high", output="sos", fs=100)
    designs = [
        signal.ellip(3, 1, 40, p, "bandstop"),
        signal.bessel(2, p[0], analog=True),
        signal.iirnotch(p[0], 9 * p[1]),
    ]
    designs.append(signal.bilinear([p[0]], [1, p[1], 2], 10))
    taps = [signal.firwin(11, p[0]), signal.firwin(11, p, pass_zero=False), signal.windows.gaussian(7, p[1])]
    coefficients = [part for pair in designs for part in pair]
    return np.concatenate([sections.ravel(), signal.sosfiltfilt(sections, NOISE), *coefficients, *taps])


@case(1.7, 0.3)
def widths_and_peaks(p):
    blurred = ndimage.gaussian_filter1d(NOISE, p[0])
    return blurred[signal.find_peaks(blurred, height=p[1] / 9)[0]].sum()


@case(2.0, 1.5)
def incomplete_functions(p):
    gamma, beta = special.gammainc(p[0], 9 * G), special.betainc(p[0], p[1], G)
    return [gamma, beta, stats.t.cdf(6 * G - 3, p[0]), stats.gamma.ppf(G, p[0], scale=p[1])]


@case(2.5, 1.5)
def quantiles_by_shape(p):
    return [stats.beta.ppf(G, *p), stats.t.ppf(G, 3 * p[0]), stats.chi2.sf(9 * G, p[0]), stats.f.cdf(3 * G, *p)]


@case(0.3, 1.5)
def further_families(p):
    frozen = [stats.genextreme(p[0], 0, p[1]), stats.genpareto(-p[0], 0, p[1]), stats.invgamma(p[1]), stats.fisk(p[1])]
    frozen += [
        stats.truncnorm(-p[0], p[1], 0.2, 2),
        stats.pareto(p[1], -1),
        stats.gumbel_l(*p),
        stats.halfcauchy(0, p[1]),
    ]
    found = [[each.logpdf(G), each.cdf(G), each.sf(G), each.ppf(G)] for each in frozen]
    return [
        *found,
        [stats.skewnorm.pdf(G, *p), stats.invgauss.cdf(G, p[1]), stats.invgauss.pdf(G, p[1]), stats.f.pdf(G, *p)],
    ]


@case(0.3, 1.5)
def counts_and_moments(p):
    k = np.arange(1, 6)
    frozen = [stats.poisson(p[1]), stats.binom(7, p[0]), stats.nbinom(p[1], p[0]), stats.geom(p[0])]
    found = [each.cdf(k + 0.5) + each.sf(k) * each.pmf(k) + each.mean() * each.std() for each in frozen]
    moments = stats.lognorm.mean(p[0]) + stats.weibull_min(p[1]).var() + stats.norm.interval(0.9, *p)[1]
    return [*found, stats.betabinom.logpmf(k, 6, *p) + moments + stats.dirichlet.logpdf([0.4, 0.6], p)]


@case(0.3, 1.5)
def estimates(p):
    line = stats.linregress(G, np.exp(p[0] * G) + p[1] * NOISE[:N])
    slope, intercept, r, chance, error = line
    density = stats.gaussian_kde(NOISE * p[0], p[1] / 4)(G) + stats.gaussian_kde(NOISE + p[1]).logpdf(G)
    return np.concatenate([density, [slope, intercept, r, chance, error, line.intercept_stderr]])


@case(0.3, 1.5)
def bessel_functions(p):
    return special.j1(p[0] * G) + special.kv(2, G + p[1]) + special.spherical_jn(0, p[1] * G)


@case.each()
def test_compiled(name, monkeypatch):
    case.check(name, monkeypatch)


@case.each(["sparse_solves", "sparse_products", "tables", "time_steps", "incomplete_functions", "butterworth"])
def test_in_a_function_that_cannot_be_compiled(name):
    case.check_recorded(name)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sparse_solves", "bands_and_triangles", "bessel_functions"])
def test_second_derivatives(name):
    function, point = case[name]

    def loss(p):
        return np.sum(function(p) ** 2)

    wanted = differences(lambda at: differences(loss, at, 1e-4), point, 1e-4)
    np.testing.assert_allclose(gradmend.hessian(loss)(point), wanted, 1e-3, 1e-5 * abs(wanted).max())


def test_a_write_to_the_data_of_a_matrix_that_outlives_the_call_is_refused():
    matrix = LINE.copy()

    def scaled(a):
        matrix.data[:] = a * LINE.data
        return (matrix @ G).sum()

    with pytest.raises(NotDifferentiableError, match=r"test_rules\.py"):
        gradmend.grad(scaled)(2.0)


def test_a_matrix_or_a_table_that_changes_between_calls_is_read_again():
    matrix, table = LINE.copy(), interpolate.CubicSpline(X, X**2)
    slope = gradmend.grad(lambda a: (matrix @ (a * G)).sum() + table(a))
    before = slope(0.5)
    matrix.data *= 2
    assert slope(0.5) == pytest.approx(before + (LINE @ G).sum())
    table.c[:] *= 3
    assert slope(0.5) == pytest.approx(before + (LINE @ G).sum() + 2)
