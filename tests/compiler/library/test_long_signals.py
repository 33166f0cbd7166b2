"""Transforms, convolutions and searches at sizes where they take other ways than short ones do."""

import re

import numpy as np
import pytest
from scipy import ndimage, signal

import gradmend
from gradmend.compiler.ir.graph import ops_in
from tests.compiler import oracle
from tests.compiler.cpu.harness import check, compiled, normal, scheduled


def spectra(x):
    size = x.shape[-1]
    half, whole = np.fft.rfft(x), np.fft.ifft(np.fft.fft(x + 1j * x**2) * x)
    return np.fft.irfft(half * (half + 2j) / size, size) + np.abs(whole) + np.fft.irfft(x, 2 * size + 1)[..., :size]


def spectra_in_a_loop(x):
    for _ in range(3):
        x = np.tanh(np.fft.irfft(np.fft.rfft(x) * 1j, len(x)) + x)
    return x


@pytest.mark.parametrize(("function", "shape"), [(spectra, (2, 34)), (spectra, (2, 37)), (spectra_in_a_loop, (38,))])
def test_transforms_that_machine_code_leaves_to_numpy(function, shape):
    check(function, *normal(shape))


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("shapes", [[(700,), (301,)], [(300,), (701,)], [(40, 33), (17, 16)]])
def test_scipys_long_convolutions_take_transforms(mode, shapes):
    def reverberated(x, response):
        return signal.fftconvolve(x, response, mode)

    arrays = normal(*shapes)
    assert "fft" in {op.name for op in ops_in(compiled(reverberated, *arrays)[0].graph.body)}
    oracle.check(gradmend.differentiable(reverberated, route="tensor"), reverberated, arrays)


@pytest.mark.parametrize("route", ["native", "tensor", "recorded"])
def test_a_gap_in_a_long_convolution_stays_where_it_is(route):
    def smoothed(x, taps):
        return np.convolve(x[0], taps[0], "valid")

    x, taps = normal((1, 9000), (1, 600))
    x[0, 4000] = np.nan
    found, *_ = oracle.slopes(gradmend.differentiable(smoothed, route=route), x, taps)
    np.testing.assert_allclose(found, smoothed(x, taps), atol=1e-10)


@pytest.mark.parametrize("route", ["native", "tensor", "recorded"])
def test_a_long_convolution_keeps_its_small_terms(route):
    def summed(p):
        return np.log(np.convolve(p[0], p[0]))

    p = np.exp(-0.1 * np.arange(2100.0))[None]
    np.testing.assert_allclose(oracle.slopes(gradmend.differentiable(summed, route=route), p)[0], summed(p), atol=1e-10)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, taps: np.convolve(x + 1j * x * x, taps, "valid").imag, [(4096 + 299,), (300,)]),
        (lambda x, taps: signal.convolve2d(x, taps, "same"), [(70, 83), (17, 20)]),
        (lambda x, taps: ndimage.convolve1d(x, taps, axis=0), [(4003, 2), (301,)]),
    ],
)
def test_a_framework_convolves_long_arrays_in_blocks(function, shapes):
    oracle.check(gradmend.differentiable(function, route="tensor"), function, normal(*shapes))


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_table_whose_length_varies_is_bisected(side):
    def places(table, x):
        return np.searchsorted(table, x, side) + np.searchsorted(table[table > x[0]], x, side)

    rng = np.random.default_rng(0)
    for size, first in ((17, 0.0), (32, 9.0), (1000, -9.0)):
        table, x = np.sort(rng.normal(size=size).round(1)), np.array([first, np.nan, *rng.normal(size=40).round(1)])
        kernel, inputs = compiled(places, table, x)
        assert all(len(result.shape) < 2 for op in ops_in(kernel.graph.body) for result in op.results)
        np.testing.assert_array_equal(kernel(inputs)[0][0], places(table, x))


def framed(x):
    places = np.arange(10)[None] + 3 * np.arange((len(x) - 10) // 3)[:, None]
    return (x[places] * x[places[::-1, ::-1]]).sum(1) + np.convolve(x, x[:40])[: len(places)]


def test_windows_are_read_by_formula_and_not_through_a_table_of_places():
    check(framed, *normal((90,)))
    forward, backward = scheduled(lambda x, taps: np.convolve(x, taps), *normal((5000,), (100,)))
    assert not re.search(r"int64\[.+\]", forward + backward)


def test_kernels_that_differ_only_in_their_evenly_spaced_places_share_no_code():
    (x,) = normal((3, 40))
    for places in (np.arange(10), np.arange(10) + 1, np.arange(10) * 2, np.arange(10)[::-1], np.arange(10) ** 2 // 3):
        check(lambda rows, places=places: rows[:, places] ** 2, x)
