import numpy as np
import pytest

from gradmend.compiler.errors import NotDifferentiableError
from tests.compiler.library.harness import cases, check, function_of
from tests.compiler.python.helper import value_and_gradient


@cases(
    """
    la.norm(v, {vector}), la.norm(t, {vector}, 1, True), la.vector_norm(m, ord={vector})
    la.norm(m, {matrix}), la.norm(t, {matrix}, (2, 0), True)
    la.norm(t), la.norm(v + 1j * w), la.matrix_norm(t), la.norm(c), la.norm(m, axis=-1)
    la.solve(s, q), la.solve(s, m), la.solve(t[..., :4], q), la.solve(s, t), la.solve(s + 1j * spd, q), la.inv(s)
    la.det(s), la.det(t[..., 1:]), la.slogdet(s), la.slogdet(s).logabsdet, la.inv(t[..., :4] + 1j * s)
    la.cholesky(spd), la.cholesky(spd, upper=True), la.eigh(s), la.eigh(s, "U")[1] ** 2, la.eigvalsh(s + 1j * spd[::-1])
    la.svd({rectangle}, full_matrices=False), la.svdvals({rectangle}), la.qr({rectangle}), la.pinv({rectangle})
    la.svd(s), la.svd(s + 1j * spd, compute_uv=False), la.pinv(m + 1j * n), la.pinv(m, 0.5), la.matrix_rank(m)
    la.pinv(m[:, :2] @ n[:2], 1e-14), la.pinv(np.eye(3) * c)
    la.lstsq(m.T, n[0]), la.lstsq(m.T, n.T, rcond=None), la.lstsq(m, q)
    la.matrix_power(s, 5), la.matrix_power(s, -2), la.matrix_power(s, 0), la.multi_dot([q, s, m]), la.cond(s)
    la.cond(s, 1)
    !la.svd(m), la.svd(m.T), la.qr(m.T, "complete")
    !U, S, Vh = la.svd(img[:, :3]); U[:, :3], S, Vh
    !la.eig(s)[0], la.eig(s)[1] ** 2, la.eig(spd)[1] ** 2, la.eigvals(t[..., :4])
    !la.eigh(s + 1j * spd[::-1]), la.eigh(s + 1j * spd[::-1], "U")
    !la.det(s + 1j * spd), la.slogdet(s + 1j * spd), la.eig(s + 1j * spd)
    """,
    vector=[2, 1, 0, 3, -1.5, "np.inf", "-np.inf"],
    matrix=[None, "'fro'", "'nuc'", 1, -1, 2, -2, "np.inf"],
    rectangle=["m", "m.T", "t"],
)
def test_linear_algebra(case):
    check(case)


@cases(
    """
    np.fft.{one}(m), np.fft.{one}(m, 6, 0), np.fft.{one}(v, 3, norm="ortho"), np.fft.{one}(v, norm="forward")
    np.fft.{many}(t), np.fft.{many}(t, (3, 6), (1, 0), "ortho")
    np.fft.fft(v + 1j * w), np.fft.ifft(v + 1j * w), np.fft.irfft(v + 1j * w), np.fft.irfft(v + 1j * w, 7)
    np.fft.fftshift(m), np.fft.ifftshift(m, 1), np.fft.fftfreq(len(v), c) * v, np.fft.rfftfreq(5, c)
    np.fft.fftfreq(5, c)
    """,
    one=["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"],
    many=["fft2", "ifft2", "rfft2", "irfft2", "fftn", "ifftn", "rfftn", "irfftn"],
)
def test_fourier(case):
    check(case)


def test_arbitrary_singular_vectors_refuse_a_gradient():
    function, args = function_of("la.svd(img[:, :3]).U")
    with pytest.raises(NotDifferentiableError, match="arbitrary"):
        value_and_gradient(function, *args)


@cases("la.norm(0 * v) \n np.std(0 * v) \n np.hypot(0 * v, 0) \n abs(0j * v) \n np.angle(0j * v) \n la.norm(0 * v, 3)")
def test_a_length_of_zero_has_slope_zero(case):
    function, args = function_of(case)
    np.testing.assert_array_equal(value_and_gradient(function, *args)[1][0], 0)
