"""The filter design of `scipy.signal`, differentiable in the frequencies."""

import math
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np

from gradmend.compiler.frontend.library.creation import iota, ones, zeros
from gradmend.compiler.frontend.library.implicit import on_host
from gradmend.compiler.frontend.library.joining import concatenate, stack
from gradmend.compiler.frontend.library.registry import Namespace, only
from gradmend.compiler.frontend.library.scipy.filters import signal
from gradmend.compiler.frontend.library.scipy.probing import constant
from gradmend.compiler.frontend.library.scipy.roots import Options, solver
from gradmend.compiler.frontend.library.transcendental import cos, exp, sqrt, tan
from gradmend.compiler.frontend.library.values import Traced, as_kind, asarray, doubles, require
from gradmend.compiler.ir.types import INT

MODULE = "scipy.signal"
_BANDS = {"lowpass": "l low lp", "highpass": "h high hp", "bandpass": "band pass bp", "bandstop": "bs bands stop"}


def _product(x: Traced) -> Any:
    return math.prod(x, start=asarray(1.0))


def _polynomial(roots: Traced) -> Traced:
    found = as_kind(ones(1), "c")
    for root in roots:
        found = concatenate([found, zeros(1)]) - root * concatenate([zeros(1), found])
    return found.real


def _moved(band: str, z: Traced, p: Traced, gain: Any, edges: Traced) -> tuple[Traced, Traced, Any]:
    """From the lowpass prototype, whose edge is at 1, to the band."""
    extra = len(p) - len(z)
    if band in ("highpass", "bandstop"):
        z, p, gain = concatenate([1 / z, zeros(extra)]), 1 / p, gain * (_product(-z) / _product(-p)).real
        extra = 0
    if band in ("lowpass", "highpass"):
        return z * edges[0], p * edges[0], gain * edges[0] ** extra
    width = edges[1] - edges[0]
    z, p = (each * (width / 2) for each in (z, p))
    z, p = (concatenate([x + sqrt(x * x - edges[0] * edges[1]), x - sqrt(x * x - edges[0] * edges[1])]) for x in (z, p))
    return concatenate([z, zeros(extra)]), p, gain * width**extra


def _sections(z: Traced, p: Traced, gain: Any) -> Traced:
    """SciPy says which zeros and poles go together."""
    count = (len(p) + 1) // 2
    z, p = (concatenate([each, zeros(2 * count - len(each))]) for each in (z, p))

    def pairs(given: Any) -> list[np.ndarray]:
        roots = [real + 1j * imaginary for real, imaginary in given]
        sections = import_module(MODULE).zpk2sos(*roots, 1.0)
        halves = zip(roots, (sections[:, :3], sections[:, 3:]), strict=True)
        return [abs(np.array(list(map(np.roots, rows)))[..., None] - own).argmin(-1) for own, rows in halves]

    places = on_host("zpk2sos", pairs, [(each.real, each.imag) for each in (z, p)], *[((count, 2), INT)] * 2)
    halves = (roots[chosen] for roots, chosen in zip((z, p), places, strict=True))
    result = concatenate(
        [stack([ones(count), -(x[:, 0] + x[:, 1]).real, (x[:, 0] * x[:, 1]).real], 1) for x in halves], 1
    )
    result[0, :3] *= gain
    return result


@solver("butter cheby1 cheby2 ellip bessel iirfilter", MODULE)
def _infinite_response(name: str, order: Any, options: Options) -> Any:
    edges, rate, is_analog = (
        doubles(options.pop("Wn")).reshape(-1),
        options.pop("fs", None),
        options.pop("analog", False),
    )
    given, output = options.pop("btype", "band" if name == "iirfilter" else "low").lower(), options.pop("output", "ba")
    only(f"{name}: output", output, "ba", "zpk", *["sos"] * (not is_analog))
    band = next((full for full, short in _BANDS.items() if given in (full, *short.split())), None)
    if band is None or len(edges) != 1 + band.startswith("band"):
        raise ValueError(f"`Wn` does not suit a filter of the type {given!r}")
    settings = {key: constant(value, key) for key, value in options.items()}
    design = getattr(import_module(MODULE), name)
    z, p, gain = design(constant(order, "N"), Wn=1.0, btype="low", analog=True, output="zpk", **settings)
    edges = edges if rate is None else 2 * edges / rate
    is_valid = (edges > 0) & ((edges < 1) | is_analog) & ((edges[0] < edges[-1]) | (len(edges) == 1))
    require(is_valid, ValueError, "the critical frequencies must ascend, and lie between 0 and the Nyquist frequency")
    z, p = (asarray(np.asarray(each, complex).reshape(-1)) for each in (z, p))
    z, p, gain = _moved(band, z, p, gain, edges if is_analog else tan(np.pi / 2 * edges))
    if not is_analog:
        gain = gain * (_product(1 - z) / _product(1 - p)).real
        z, p = concatenate([(1 + z) / (1 - z), -ones(len(p) - len(z))]), (1 + p) / (1 - p)
    if output == "ba":
        return gain * _polynomial(z), _polynomial(p)
    return _sections(z, p, gain) if output == "sos" else (z, p, gain)


@signal()
def firwin(
    numtaps: Any, cutoff: Any, *, window: Any = "hamming", pass_zero: Any = True, scale: bool = True, fs: Any = None
) -> Traced:
    count, edges = constant(numtaps, "numtaps"), doubles(cutoff).reshape(-1) * (1.0 if fs is None else 2 / doubles(fs))
    pass_zero = pass_zero in ("lowpass", "bandstop") if isinstance(pass_zero, str) else bool(pass_zero)
    ends_open = len(edges) % 2 != pass_zero
    if ends_open and count % 2 == 0:
        raise ValueError(
            "A filter with an even number of coefficients must have zero response at the Nyquist frequency."
        )
    require((edges > 0) & (edges < 1), ValueError, "cutoff frequencies must lie between 0 and fs/2")
    bands, places = (
        concatenate([zeros(int(pass_zero)), edges, ones(int(ends_open))]).reshape(-1, 2),
        iota(count) - (count - 1) / 2,
    )
    steps = bands[..., None] * np.sinc(bands[..., None] * places)
    taps = (steps[:, 1] - steps[:, 0]).sum(0) * import_module(MODULE).get_window(
        constant(window, "window"), count, fftbins=False
    )
    centre = 0.0 if pass_zero else 1.0 if ends_open and len(edges) == 1 else bands[0].mean()
    return taps / (taps * cos(np.pi * places * centre)).sum() if scale else taps


def _resonator(is_notch: bool, w0: Any, Q: Any, fs: Any = 2.0) -> tuple[Traced, Traced]:
    angle = 2 * np.pi * doubles(w0) / fs
    gain = 1 / (1 + tan(angle / Q / 2))
    top = gain * stack([1.0, -2 * cos(angle), 1.0]) if is_notch else (1 - gain) * np.array([1.0, 0.0, -1.0])
    return top, stack([1.0, -2 * gain * cos(angle), 2 * gain - 1])


@signal()
def bilinear(b: Any, a: Any, fs: Any = 1.0) -> tuple[Traced, Traced]:
    b, a = doubles(b).reshape(-1), doubles(a).reshape(-1)
    require((b[0] != 0) & (a[0] != 0), NotImplementedError, "bilinear: leading zeros are not supported")
    degree = max(len(b), len(a)) - 1
    # Row k has the coefficients that s**k turns into.
    rows = np.array([np.atleast_1d(np.poly([1.0] * k + [-1.0] * (degree - k))) for k in range(degree + 1)])
    top, bottom = ((each[::-1] * (2 * doubles(fs)) ** iota(len(each))) @ rows[: len(each)] for each in (b, a))
    return top / bottom[0], bottom / bottom[0]


signal.update({"iirnotch": partial(_resonator, True), "iirpeak": partial(_resonator, False)})
Namespace("scipy.signal.windows").update(
    {"gaussian": lambda M, std, sym=True: exp(-(((iota(M) - (M - bool(sym)) / 2) / doubles(std)) ** 2) / 2)}
)
