from tests.compiler.library.harness import cases, check

IMPORTS = """
import scipy.fft, scipy.fftpack, scipy.linalg as sl
from scipy import integrate, interpolate, ndimage as nd, signal, spatial, special, stats
from scipy.spatial import distance
B, A = signal.butter(3, 0.3)
SOS = signal.butter(4, 0.2, output="sos")
"""
ANYWHERE = (
    "erf erfc erfcx expit log_expit ndtr log_ndtr gamma gammaln rgamma digamma exprel softplus softmax log_softmax"
)
IN_UNIT = "erfinv erfcinv ndtri logit entr loggamma factorial exp10"
OF_TWO = "xlogy xlog1py rel_entr kl_div huber pseudo_huber beta betaln binom poch boxcox boxcox1p"
BY_VALUES = "j0 j1 y0 y1 i0 i1 k0 k1 i0e i1e expi exp1 dawsn erfi k0e k1e ellipk ellipe"
WITH_ORDER = "jv yv iv kv ive kve spherical_jn gammainc gammaincc gammaincinv stdtr stdtrit polygamma"


@cases(
    """
    special.{anywhere}(3 * m)
    special.{in_unit}(p)
    special.{of_two}(p, r)
    !special.wofz(p), special.lambertw(p)
    special.{by_values}(p)
    special.{with_order}(2, p)
    special.betainc(2, 3, p), special.betaincinv(2, 3, p), special.hyp1f1(1, 2.5, p), special.hyp2f1(1, 2, 3.5, p)
    special.log_ndtr(40 * v), special.erfcx(40 * p), special.exprel(v / 100), special.erfinv(v / 1e9)
    special.xlogy(0, 0 * p)
    special.logsumexp(m), special.logsumexp(t, (0, 2), keepdims=True), special.logsumexp(m, 1, n * n)
    special.softmax(m, 1)
    special.logsumexp(m, 0, n, return_sign=True), special.comb(5 + p, 2), special.multigammaln(3 + p, 2)
    special.eval_legendre(3, v), special.eval_chebyt(4, v), special.eval_hermite(2, v), special.boxcox(p, 0.0)
    """,
    anywhere=ANYWHERE.split(),
    in_unit=IN_UNIT.split(),
    of_two=OF_TWO.split(),
    by_values=BY_VALUES.split(),
    with_order=WITH_ORDER.split(),
)
def test_special(case):
    check(case, IMPORTS)


@cases(
    """
    D = stats.{plain}; D.pdf(v), D.logpdf(p + 1, c, 2), D.cdf(v, loc=c), D.sf(v, scale=c), D.ppf(p, c, r), D.isf(p)
    D = stats.{plain}(c, 2); D.logcdf(p + 1), D.logsf(p + 1), stats.{plain}(0.1, 3).pdf(v)
    D = stats.{shaped}; D.pdf(v, c + 1), D.logpdf(p, c, scale=r), D.cdf(v, c), D.sf(v, c), D.ppf(p, c)
    stats.t.logpdf(v, 3 + c, w), stats.gamma.logpdf(p, a=c, scale=r), stats.beta.pdf(v, c, 2), stats.chi2.pdf(p, c)
    D = stats.{by_values}; D.cdf(v), D.sf(v), D.ppf(p)
    stats.poisson.logpmf(i, p), stats.binom.pmf(i, 4, p), stats.bernoulli(p).pmf(i % 2)
    stats.nbinom.logpmf(i, 1 + c, p)
    stats.multivariate_normal.logpdf(m.T, q, spd), stats.multivariate_normal(q, c).pdf(s[0]), stats.norm.logcdf(30 * v)
    stats.multivariate_normal([0, 1], [[2, 1], [1, 3]]).logpdf(m[:, :2]), stats.multivariate_normal.pdf(v, c, 2)
    stats.{summary}(m * m), stats.{summary}(m * m, axis=1), stats.{summary}(p, axis=None)
    stats.skew(v, bias=False), stats.kurtosis(v, fisher=False, bias=False), stats.moment(m, 3), stats.entropy(p, r, 2)
    stats.pearsonr(v, w)[0], stats.pearsonr(m, n, axis=1).statistic, stats.trim_mean(sig, 0.2)
    tuple(stats.pearsonr(v, w)), tuple(stats.pearsonr(sig, sig[::-1] + sig / 9)), tuple(stats.pearsonr(k, k**2))
    stats.wasserstein_distance(v, q), stats.wasserstein_distance(v, w, p, r), stats.energy_distance(v, q)
    """,
    plain=["norm", "logistic", "laplace", "cauchy", "gumbel_r", "uniform", "expon", "halfnorm", "rayleigh"],
    shaped=["lognorm", "weibull_min"],
    by_values=["t(4)", "gamma(2.5)", "chi2(3)", "beta(2, 3)"],
    summary=[
        "zscore",
        "skew",
        "kurtosis",
        "sem",
        "variation",
        "gmean",
        "hmean",
        "iqr",
        "entropy",
        "median_abs_deviation",
    ],
)
def test_stats(case):
    check(case, IMPORTS)


@cases(
    """
    distance.cdist(m * m, n[:3] ** 2, "{metric}"), distance.pdist(m * m, "{metric}")
    distance.{metric}(p, r)
    distance.cdist(m, m), distance.cdist(m, n, "minkowski", p=3), distance.cdist(m, n, "euclidean", w=p[:5])
    distance.cdist(m.T, n.T, "mahalanobis"), distance.cdist(m, n, "seuclidean"), distance.mahalanobis(q, s[0], spd)
    distance.cdist(m, n, lambda a, b: np.abs(a - b).max()), spatial.distance_matrix(m, n, 1)
    distance.squareform(distance.pdist(m)), distance.squareform(distance.cdist(m, m)), distance.directed_hausdorff(m, n)
    sl.solve(s, q), sl.solve(spd, m, assume_a="pos"), sl.inv(s, check_finite=False), sl.det(s), sl.norm(m), sl.pinv(m)
    sl.cholesky(spd), sl.cholesky(spd, lower=True), sl.cho_solve(sl.cho_factor(spd), m), sl.eigvalsh(s), sl.svdvals(m)
    sl.solve_triangular(s, q), sl.solve_triangular(s, m, "T", True, True), sl.solve_banded((1, 1), m[:3], n[0])
    sl.expm(s), sl.expm(t[..., :4] / 9), sl.expm(1j * s), sl.block_diag(m, c, k), sl.toeplitz(v, k), sl.circulant(v)
    sl.svd(m, full_matrices=False), sl.qr(m.T, mode="economic"), sl.orthogonal_procrustes(m.T, n.T)
    sl.lstsq(m.T, n[0])[0]
    sl.lu_solve(sl.lu_factor(np.tri(4) + np.eye(4, k=1) / 2), m)
    !sl.eigvals(s), sl.sqrtm(spd), sl.logm(spd), sl.sqrtm(spd @ (s @ s.T))
    values, vectors = sl.eigh(s); values, vectors**2
    scipy.fft.{cosine}(m), scipy.fft.{cosine}(t, 3, norm="ortho"), scipy.fftpack.{cosine}(m, norm="ortho")
    scipy.fft.rfft(v), scipy.fft.fft2(m), scipy.fftpack.fft(v), scipy.fft.fftshift(v), scipy.fftpack.ifft2(m)
    integrate.trapezoid(v, p), integrate.cumulative_trapezoid(m, dx=c, initial=0), integrate.simpson(m, dx=0.3, axis=0)
    interpolate.interp1d(v, w, fill_value="extrapolate")(m)
    a = 0 * p; f = interpolate.interp1d(np.arange(6), a, copy=False, assume_sorted=True); a[:] = v; f(5 * r)
    a = 2 * v; f = interpolate.interp1d(np.arange(6), a, "cubic", -1, False, assume_sorted=True); a[:] = w; f(r)
    a = np.zeros(6); f = interpolate.interp1d(np.arange(6), a, copy=False, assume_sorted=True); a[:] = 3; f(r)
    interpolate.interp1d(q, t, axis=1, bounds_error=False, fill_value=0)(v)
    interpolate.interp1d(np.arange(6), v, "cubic")(5 * p), interpolate.interp1d([0, 0.5, 1], [1, 3, 2])(p)
    S = interpolate.CubicSpline(np.arange(4), t, 1, "natural"); S(v), S(p, 1)
    interpolate.CubicSpline(np.arange(6), v)(c)
    interpolate.PchipInterpolator([0, 1, 2], [0, 3, 4])(p), interpolate.CubicSpline([0, 1, 2], [0, 3, 1])(m)
    interpolate.RegularGridInterpolator((np.arange(4), np.arange(5)), m)(np.c_[p, r] * 3)
    interpolate.RegularGridInterpolator(([0, 1], [0, 1]), np.eye(2), bounds_error=False, fill_value=0)((v, r))
    """,
    metric=[
        "euclidean",
        "sqeuclidean",
        "cityblock",
        "chebyshev",
        "cosine",
        "correlation",
        "canberra",
        "braycurtis",
        "jensenshannon",
    ],
    cosine=["dct", "idct", "dst", "dctn", "idctn"],
)
def test_distances_matrices_and_interpolation(case):
    check(case, IMPORTS)


@cases(
    """
    nd.{slide}(img, m[:3, :2], mode="{mode}", cval=c), nd.{slide}1d(img, q, 0, mode="{mode}", origin=-1)
    nd.gaussian_filter(img, 1.1 * c, mode="{mode}", radius=3), nd.uniform_filter(img, (2, 3), mode="{mode}")
    nd.gaussian_filter(t, (0, 1, 5), (0, 1, 2)), nd.gaussian_filter1d(sig, 2.0, order=3)
    nd.gaussian_filter(t, 1, axes=(1, 2))
    !nd.gaussian_filter(img, 1.1 * c)
    nd.convolve1d(m, q, 0), nd.convolve(m, n), nd.grey_dilation(m, structure=n[:, :2])
    nd.sobel(img), nd.prewitt(t, 0), nd.laplace(img), nd.gaussian_laplace(img, 1)
    nd.gaussian_gradient_magnitude(img, 1)
    nd.{rank}_filter(img, 3), nd.{rank}_filter(img, footprint=[[1, 0], [1, 1]], mode="wrap")
    nd.maximum_filter1d(img, 4, 0)
    nd.grey_{shape}(img, (2, 3)), nd.grey_{shape}(img, structure=m[:2, :3]), nd.center_of_mass(img * img)
    nd.map_coordinates(img, [5 * v, 5 * w], order={order}, mode="{edge}", cval=0.5)
    nd.shift(img, k[:2], order={order}), nd.zoom(img, (1.5, 0.6), order={order}), nd.rotate(img, 21, order={order})
    nd.affine_transform(img, s[:2, :2], q[:2], (4, 5), order=1), nd.rotate(img, 90)
    nd.rotate(img, 9 * c, reshape=False)
    nd.zoom(m, 2, order=1, mode="nearest", grid_mode=True), nd.affine_transform(img, s[:2, :3], mode="mirror")
    """,
    slide=["convolve", "correlate"],
    mode=["reflect", "mirror", "nearest", "wrap", "constant"],
    rank=["maximum", "minimum", "median"],
    shape=["erosion", "dilation", "opening", "closing"],
    order=[0, 1, 2, 3],
    edge=["constant", "nearest", "mirror", "reflect", "grid-wrap", "grid-constant"],
)
def test_ndimage(case):
    check(case, IMPORTS)


@cases(
    """
    signal.{slide}({pair}, "{mode}")
    signal.{line}({vectors}, "{mode}")
    signal.fftconvolve(m, n[:, :2], "{mode}", 1), signal.fftconvolve(t, s[None, :3, :2], "{mode}", (1, 2))
    signal.convolve2d(img, m, "same", "symm"), signal.correlate2d(img, m, "full", "wrap")
    signal.convolve2d(img, m, fillvalue=c)
    signal.lfilter(B, A, sig), signal.lfilter(k, 2, m, 0), signal.lfilter(k, [1, c / 2], m)
    signal.lfilter([1], [1, -1.5], v)
    signal.lfilter(B, A, m, zi=n[:, :3]), signal.lfilter(k, [2, c], v, zi=q[:2]), signal.lfilter(q, 1, v[:2], zi=k)
    signal.lfilter_zi(k, [1, c]), signal.sosfilt(SOS, img, 0), signal.sosfilt(SOS, v, zi=s[:2, :2])
    signal.sosfiltfilt(SOS, sig)
    signal.filtfilt(B, A, sig), signal.filtfilt(k, [1, c / 2], sig, padtype="even")
    signal.filtfilt(B, A, img, 0, padlen=3)
    signal.savgol_filter(sig, 7, 2), signal.savgol_filter(img, 4, 2, 1, 0.5, 0)
    signal.savgol_filter(sig, 5, 2, mode="mirror")
    ~signal.freqz(k, q, 5), signal.freqz(v, worN=p, fs=4), signal.freqz(k, 2, 4, True)
    signal.detrend(m), signal.detrend(m, 0, "constant"), signal.hilbert(v), signal.hilbert(m), signal.medfilt(img, 3)
    signal.resample(sig, 31), signal.resample_poly(sig, 2, 3), signal.decimate(sig, 2), signal.resample(m, 9, axis=1)
    signal.periodogram(sig, 8.0), signal.periodogram(m, window="hann", scaling="spectrum", axis=0)
    signal.periodogram(v, nfft=4)
    signal.welch(sig, nperseg=16), signal.welch(img, 2.0, nperseg=4, nfft=7, detrend="linear")
    signal.csd(v, w, nperseg=4)
    signal.spectrogram(sig, nperseg=16), signal.spectrogram(img, nperseg=4, mode="magnitude")
    signal.stft(sig, nperseg=16)
    signal.stft(img, nperseg=5, noverlap=2, axis=0), signal.stft(sig, nperseg=8, boundary=None, padded=False)
    """,
    slide=["convolve", "correlate", "fftconvolve", "convolve2d", "correlate2d"],
    line=["convolve", "correlate"],
    pair=["img, m", "m, img"],
    vectors=["v, q", "k, v"],
    mode=["full", "same", "valid"],
)
def test_signal(case):
    check(case, IMPORTS)
