"""Calibrates a box model of the atmosphere on Keeling and Whorf's Mauna Loa record, as statsmodels ships it.

The model is plain SciPy and pandas. Usage: python examples/carbon.py [plot.png]
"""

import sys

import numpy as np
from matplotlib.figure import Figure
from scipy.integrate import solve_ivp
from scipy.optimize import least_squares
from statsmodels.datasets import co2

import gradmend

PREINDUSTRIAL, UPTAKE_YEARS = 280.0, 50.0
NAMES = ("start, ppm", "emissions, ppm a year", "their growth a year", "sine", "cosine", "second sine", "second cosine")
GUESS = np.array([310.0, 1.0, 0.01, 0.0, 0.0, 0.0, 0.0])

# Five months have no measurement.
RECORD = co2.load_pandas().data["co2"].resample("MS").mean()
YEARS = ((RECORD.index - RECORD.index[0]).days / 365.25).to_numpy()


def change(t, level, emissions, growth, seasons):
    angle = 2 * np.pi * t
    breathing = seasons @ np.array([np.sin(angle), np.cos(angle), np.sin(2 * angle), np.cos(2 * angle)])
    return emissions * np.exp(growth * t) - (level - PREINDUSTRIAL) / UPTAKE_YEARS + breathing * level / PREINDUSTRIAL


def simulate(p):
    span = (0, YEARS[-1])
    return solve_ivp(change, span, [p[0]], t_eval=YEARS, args=(p[1], p[2], p[3:]), rtol=1e-8, max_step=0.1).y[0]


def residuals(p):
    return (simulate(p) - RECORD).dropna().to_numpy()


def calibrate():
    return least_squares(residuals, GUESS, gradmend.jacobian(residuals), x_scale="jac")


def plot(p, path):
    figure, fitted = Figure(figsize=(8, 5), layout="constrained"), simulate(p)
    levels, errors = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    levels.plot(RECORD.index, RECORD, ".", color="0.3", markersize=3, label="Mauna Loa, monthly mean")
    levels.plot(RECORD.index, fitted, linewidth=0.8, label="calibrated model")
    levels.set_ylabel("CO$_2$, ppm")
    levels.legend()
    errors.plot(RECORD.index, RECORD - fitted, color="0.3", linewidth=0.8)
    errors.set_ylabel("residual, ppm")
    figure.savefig(path, dpi=90)


if __name__ == "__main__":
    fit = calibrate()
    for name, value in zip(NAMES, fit.x, strict=True):
        print(f"{name:22} {value:9.4f}")
    print(f"root mean square error: {np.sqrt(np.mean(fit.fun**2)):.2f} ppm, after {fit.njev} Jacobians")
    plot(fit.x, sys.argv[1] if len(sys.argv) > 1 else "carbon.png")
