"""The spectral estimates of `scipy.signal`."""

from importlib import import_module
from typing import Any

from gradmend.compiler.frontend.library.arithmetic import squared_magnitude
from gradmend.compiler.frontend.library.axes import as_int, one_axis
from gradmend.compiler.frontend.library.creation import iota
from gradmend.compiler.frontend.library.fourier import rfft
from gradmend.compiler.frontend.library.padding import extended, windows
from gradmend.compiler.frontend.library.products import conjugated
from gradmend.compiler.frontend.library.registry import ENTRIES, only
from gradmend.compiler.frontend.library.scipy.filters import detrend as detrended
from gradmend.compiler.frontend.library.scipy.filters import signal
from gradmend.compiler.frontend.library.shapes import moveaxis
from gradmend.compiler.frontend.library.transcendental import angle, sqrt
from gradmend.compiler.frontend.library.values import Traced, doubles, floats, in_precision, real_only


class _Frames:
    """How a signal is cut into overlapping, windowed frames."""

    def __init__(
        self, x: Any, axis: Any, fs: Any, window: Any, nperseg: Any, noverlap: Any, nfft: Any, share: int = 2
    ) -> None:
        self.axis, self.fs = one_axis(axis, floats(x).ndim), doubles(fs)
        if isinstance(window, (str, tuple)):
            width = min(256 if nperseg is None else as_int(nperseg), as_int(floats(x).shape[self.axis]))
            window = import_module("scipy.signal").get_window(window, width)
        self.window = floats(window)
        self.width = len(self.window)
        self.size = self.width if nfft is None else as_int(nfft)
        self.step = self.width - (self.width // share if noverlap is None else as_int(noverlap))
        if self.step < 1 or self.size < self.width:
            raise ValueError("noverlap must be less than nperseg, and nfft at least nperseg.")
        self.frequencies = iota(self.size // 2 + 1) * (self.fs / self.size)

    def spectra(self, x: Any, detrend: Any, scaling: str, padding: tuple[int, int] = (0, 0)) -> Traced:
        """Frames on the last axis but one, frequencies on the last."""
        only("detrend", detrend, False, "constant", "linear")
        only("scaling", scaling, "density", "spectrum")
        x = extended(moveaxis(real_only(floats(x), "a spectral estimate"), self.axis, -1), -1, *padding)
        frames = windows(x, x.ndim - 1, self.width, self.step)
        scale = sqrt(self.fs * (self.window @ self.window)) if scaling == "density" else abs(self.window.sum())
        return rfft(
            (detrended(frames, -1, detrend) if detrend else frames) * in_precision(self.window / scale, x.dtype),
            self.size,
        )

    def one_sided(self, power: Traced) -> Traced:
        twice = 2 * iota(self.size // 2 + 1)
        return power * in_precision(1 + ((twice > 0) & (twice < self.size)), power.dtype)

    def over_time(self, values: Traced, start: float) -> tuple[Traced, Traced, Traced]:
        times = (iota(values.shape[-2]) * self.step + start) / self.fs
        return self.frequencies, times, moveaxis(values, -1, self.axis)


@signal()
def csd(
    x: Any,
    y: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: Any = None,
    noverlap: Any = None,
    nfft: Any = None,
    detrend: Any = "constant",
    *,
    scaling: str = "density",
    axis: Any = -1,
) -> tuple[Traced, Traced]:
    frames = _Frames(x, axis, fs, window, nperseg, noverlap, nfft)
    first = frames.spectra(x, detrend, scaling)
    power = squared_magnitude(first) if y is x else conjugated(first) * frames.spectra(y, detrend, scaling)
    return frames.frequencies, moveaxis(frames.one_sided(power.mean(-2)), -1, frames.axis)


@signal()
def welch(x: Any, *args: Any, **kwargs: Any) -> Any:
    return ENTRIES["scipy.signal"]["csd"](x, x, *args, **kwargs)


@signal()
def periodogram(
    x: Any,
    fs: Any = 1.0,
    window: Any = "boxcar",
    nfft: Any = None,
    detrend: Any = "constant",
    *,
    scaling: str = "density",
    axis: Any = -1,
) -> tuple[Traced, Traced]:
    x = moveaxis(moveaxis(floats(x), axis, -1)[..., :nfft], -1, axis)
    return csd(
        x, x, fs, "boxcar" if window is None else window, x.shape[axis], 0, nfft, detrend, scaling=scaling, axis=axis
    )


@signal()
def spectrogram(
    x: Any,
    fs: Any = 1.0,
    window: Any = ("tukey", 0.25),
    nperseg: Any = None,
    noverlap: Any = None,
    nfft: Any = None,
    detrend: Any = "constant",
    *,
    scaling: str = "density",
    axis: Any = -1,
    mode: str = "psd",
) -> tuple[Traced, Traced, Traced]:
    only("spectrogram: mode", mode, "psd", "complex", "magnitude", "angle")
    frames = _Frames(x, axis, fs, window, nperseg, noverlap, nfft, share=8)
    values = frames.spectra(x, detrend, scaling)
    if mode != "complex":
        values = (
            frames.one_sided(squared_magnitude(values))
            if mode == "psd"
            else (angle if mode == "angle" else abs)(values)
        )
    return frames.over_time(values, frames.width / 2)


@signal()
def stft(
    x: Any,
    fs: Any = 1.0,
    window: Any = "hann",
    nperseg: Any = 256,
    noverlap: Any = None,
    nfft: Any = None,
    detrend: Any = False,
    *,
    boundary: Any = "zeros",
    padded: bool = True,
    axis: Any = -1,
) -> tuple[Traced, Traced, Traced]:
    only("stft: boundary", boundary, "zeros", None)
    frames = _Frames(x, axis, fs, window, nperseg, noverlap, nfft)
    edge = frames.width // 2 if boundary else 0
    rest = (frames.width - floats(x).shape[axis] - 2 * edge) % frames.step if padded else 0
    return frames.over_time(
        frames.spectra(x, detrend, "spectrum", (edge, edge + rest)), 0 if boundary else frames.width / 2
    )
