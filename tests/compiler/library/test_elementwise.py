from tests.compiler.library.harness import cases, check

SMOOTH = """exp expm1 log log1p log2 log10 sqrt sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arctanh square
negative positive abs sign conj reciprocal exp2 angle real imag isnan isinf isfinite sinc rint"""
REAL = "cbrt fabs floor ceil trunc signbit deg2rad rad2deg round isposinf isneginf logical_not nan_to_num"
BINARY = """add subtract multiply divide floor_divide remainder fmod maximum minimum fmax fmin hypot arctan2 copysign
logaddexp logaddexp2 heaviside less less_equal greater greater_equal equal not_equal logical_and logical_or logical_xor
isclose divmod"""
INTEGER = "add subtract multiply floor_divide remainder fmod maximum bitwise_and bitwise_or bitwise_xor less gcd lcm"
MATH = """sin cos tan sinh cosh tanh asin acos atan asinh atanh exp expm1 log log2 log10 log1p sqrt erf erfc gamma
lgamma
fabs floor ceil degrees radians isnan isfinite modf"""


@cases(
    """
    np.{smooth}(p)
    np.{smooth}(p + 1j * v)
    np.{real}(3 * m)
    np.{binary}(m, n[0])
    np.{binary}(0.3, v)
    np.{integer}(j, i)
    math.{math}(p[0])
    math.trunc(float(3 * p[0]))
    cmath.{cmath}(complex(v[0], v[1]))
    """,
    smooth=SMOOTH.split(),
    real=REAL.split(),
    binary=BINARY.split(),
    integer=INTEGER.split(),
    math=MATH.split(),
    cmath=["exp", "log", "sqrt", "sin", "acos", "atanh", "phase", "polar"],
)
def test_each_function(case):
    check(case)


@cases(
    """
    p ** {power}
    p ** v, 2 ** v, i ** 2, np.float_power(p, 2), np.ldexp(v, i), np.arccosh(1 + p)
    (v + 1j * w) * (p - 2j) / (r + 1j), (v + 1j) ** 3, (v + 1j) ** 0.3, np.exp(1j * v).conj()
    np.clip(m, -0.5, n + 2), m.clip(0), np.clip(v, None, c), np.round(m, 1), np.modf(3 * v)
    out = np.zeros(6); np.multiply(v, w, out=out); np.add(out, 1, out); out
    np.divide(v, w, out=np.ones(6), where=w > 0)
    i << 2, j >> 1, ~j, i.astype(np.uint8) - 3, (j * 100).astype(np.int8), -j // 2, j % 4, i & 1
    (v > 0) & (w < 0), (v > 0) ^ (w > 0), ~(v > 0), (v > 0) + 1, (v > 0) * w
    v += w; v *= 2; v[1:] -= v[:-1]; v /= p; v
    math.hypot(v[0], v[1], 2), math.atan2(v[0], v[1]), math.pow(p[0], v[1]), math.log(p[0], 3), math.fsum(v)
    math.dist(v, w), math.prod(v), math.copysign(v[0], -1), math.fmod(v[0], 0.3), math.isclose(v[0], v[1])
    np.frexp(50 * v), np.frexp(2.0**j), np.frexp(0 * v), math.frexp(v[0]), math.gcd(i[0], j[4])
    np.i0(m), np.log(np.i0(700 * p))
    np.clip(v, 0, 1, v); np.dot(m, n.T, s); v, s, np.sum(m, 0, None, None, True), m.std(0, None, None, 1)
    abs(v[0]), round(v[0] * 5), float(v[1]), int(v[2] * 4), divmod(v[0], 0.3), v[0].item(), np.float64(v[0])
    statistics.mean(v), statistics.fmean(v), statistics.pvariance(v.tolist()), statistics.stdev(v.tolist())
    np.nan_to_num(np.where(v > 0, v, np.nan), nan=2.0), np.allclose(v, w), np.array_equal(v, v)
    """,
    power=[0, 1, 2, 3, -1, -2, 0.5, -0.5, 1.7, 20],
)
def test_operators_and_options(case):
    check(case)


@cases(
    """
    np.{ufunc}.reduce(m), np.{ufunc}.reduce(m, 1, keepdims=True), np.{ufunc}.accumulate(m, 1)
    np.{ufunc}.outer(v, k), np.{ufunc}.reduceat(v, [0, 4, 1, 2]), np.{ufunc}.reduceat(m, [0, 2, 3, 1, 3], 1)
    np.{ufunc}.at(v, i, w); v
    np.add.at(m, (lab % 4, lab), q); np.add.at(m, [0, 0], n[0]); m
    np.vectorize(lambda a, b: a * b if a > 0 else b)(m, n[0])
    np.apply_along_axis(lambda row: np.cumsum(row) * c, {axis}, t), np.apply_along_axis(np.sum, {axis}, t)
    np.apply_over_axes(np.sum, t, [0, 2])
    g = np.random.{source}(3); g.normal(v, p), g.uniform(c, 2, (2, 3)), g.lognormal(v), g.exponential(c)
    np.random.seed(1); np.random.normal(v, c), np.random.uniform(v, 9)
    np.fromfunction(lambda a, b: a * c + b, (2, 3))
    !np.piecewise(v, [v < 0, v > 0.5], [lambda a: a * a, np.exp, 3.0])
    """,
    ufunc=["add", "multiply", "maximum", "minimum", "subtract", "logaddexp", "hypot"],
    axis=[0, 1, -1],
    source=["default_rng", "RandomState"],
)
def test_applying(case):
    check(case)
