"""Fits an ODE's parameters with `solve_ivp` unchanged, beside finite differences, torchdiffeq and Diffrax.

Each integrates with Dormand and Prince's pair in float64, at the same tolerances. A rival that is not installed is
left out. Times are CPU times, of all threads.
"""

import time
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
from scipy import integrate, optimize

import gradmend

TOLERANCES = {"rtol": 1e-6, "atol": 1e-8}
TIMES = np.linspace(0, 10, 50)
ROUNDS, ITERATIONS = 5, 10


class Problem(NamedTuple):
    # Of a library's `stack`, the state and the parameters.
    slope: object
    start: np.ndarray
    truth: np.ndarray


def predation(stack, y, p):
    return stack([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])


def community(stack, y, p):
    return y * (1 - y - p.reshape(10, 10) @ y)


def problems():
    rng = np.random.default_rng(0)
    return {
        "predator and prey": Problem(predation, np.array([10.0, 5.0]), np.array([1.1, 0.4, 0.1, 0.4])),
        "ten species": Problem(community, rng.uniform(0.02, 1, 10), rng.uniform(0, 0.5, 100)),
    }


def solution(problem, p):
    def slope(t, y):
        return problem.slope(np.array, y, p)

    return integrate.solve_ivp(slope, (0, TIMES[-1]), problem.start, t_eval=TIMES, **TOLERANCES).y.T


def misfit(problem, observed):
    return lambda p: np.sum((solution(problem, p) - observed) ** 2)


def with_gradmend(problem, observed):
    return gradmend.value_and_grad(misfit(problem, observed))


def with_differences(problem, observed):
    loss = misfit(problem, observed)

    def step(p):
        value = loss(p)
        return value, np.array([(loss(p + change) - value) / 1e-7 for change in 1e-7 * np.eye(len(p))])

    return step


def with_torchdiffeq(problem, observed):
    import torch
    from torchdiffeq import odeint

    torch.set_num_threads(1)
    start, times, target = map(torch.tensor, (problem.start, TIMES, observed))

    def step(values):
        p = torch.tensor(values, requires_grad=True)
        states = odeint(lambda t, y: problem.slope(torch.stack, y, p), start, times, method="dopri5", **TOLERANCES)
        value = ((states - target) ** 2).sum()
        return value.item(), torch.autograd.grad(value, p)[0].numpy()

    return step


def with_diffrax(problem, observed):
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    term = diffrax.ODETerm(lambda t, y, p: problem.slope(jax.numpy.stack, y, p))
    options = {"saveat": diffrax.SaveAt(ts=TIMES), "stepsize_controller": diffrax.PIDController(**TOLERANCES)}

    def loss(p):
        found = diffrax.diffeqsolve(term, diffrax.Dopri5(), 0, TIMES[-1], None, problem.start, p, **options)
        return ((found.ys - observed) ** 2).sum()

    compiled = jax.jit(jax.value_and_grad(loss))
    return lambda p: tuple(map(np.asarray, compiled(p)))


def seconds(call):
    before = time.process_time()
    call()
    return time.process_time() - before


def main():
    makers = {"gradmend": with_gradmend, "differences": with_differences}
    rivals = {"torchdiffeq": with_torchdiffeq, "diffrax": with_diffrax}
    makers |= {name: make for name, make in rivals.items() if find_spec(name)}
    for title, problem in problems().items():
        observed, guess = solution(problem, problem.truth), 1.1 * problem.truth
        steps = {name: make(problem, observed) for name, make in makers.items()}
        first = {name: seconds(lambda step=step, guess=guess: step(guess)) for name, step in steps.items()}
        best = dict.fromkeys(steps, np.inf)
        for _ in range(ROUNDS):
            for name, step in steps.items():
                for _ in range(20 if best[name] < 0.01 else 1):
                    best[name] = min(best[name], seconds(lambda step=step, guess=guess: step(guess)))
        print(f"\n{title}, {len(guess)} unknowns: value and gradient, then {ITERATIONS} iterations of L-BFGS")
        print(f"{'':12} {'first, s':>9} {'best, ms':>9} {'ratio':>7} {'gradient':>9} {'fit, s':>7} {'misfit':>9}")
        ours = steps["gradmend"](guess)[1]
        for name, step in steps.items():
            gap, before = abs(step(guess)[1] - ours).max() / abs(ours).max(), time.process_time()
            fit = optimize.minimize(step, guess, jac=True, method="L-BFGS-B", options={"maxiter": ITERATIONS})
            figures = f"{first[name]:9.2f} {best[name] * 1e3:9.2f} {best[name] / best['gradmend']:7.1f} {gap:9.0e}"
            print(f"{name:12} {figures} {time.process_time() - before:7.2f} {fit.fun:9.1e}", flush=True)


if __name__ == "__main__":
    main()
