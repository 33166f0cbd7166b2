"""Weekly new cases in an age-structured SEIR epidemic where a lockdown starts and ends with the level of infection."""
import numpy as np
KIND = "growing"
WRT = (0, 1, 2)


def kernel(params, contacts, I0, pop, weeks):
    beta = params[0]
    sigma = 1 / params[1]
    gamma = 1 / params[2]
    effect = params[3]

    S = np.array([pop - I0])
    E = np.zeros((1, len(pop)))
    I = np.array([I0])
    cases = np.array([])
    lockdown = False
    dt = 0.25

    for step in range(int(weeks * 7 / dt)):
        share = sum(I[-1]) / sum(pop)
        if lockdown == False and share > 0.02:
            lockdown = True
        elif lockdown == True and share < 0.008:
            lockdown = False

        b = beta
        if lockdown:
            b = beta * (1 - effect)
        infected = S[-1] * (1 - np.exp(-b * np.matmul(contacts, I[-1] / pop) * dt))
        sick = sigma * E[-1] * dt
        recovered = gamma * I[-1] * dt

        S = np.vstack([S, S[-1] - infected])
        E = np.vstack([E, E[-1] + infected - sick])
        I = np.append(I, [I[-1] + sick - recovered], axis=0)
        cases = np.append(cases, sick.sum())

    weekly = cases.reshape(weeks, -1).sum(axis=1)
    return weekly, np.max(I, axis=0), 1 - S[-1] / pop


def inputs(rng, scale):
    groups, weeks = {1: (2, 2), 2: (3, 3), 3: (16, 104)}[scale]
    pop = rng.uniform(8, 12, groups)
    params = np.array([0.7, 3.0, 5.0, 0.85]) * rng.uniform(0.95, 1.05, 4)
    return params, rng.uniform(0.3, 1.7, (groups, groups)) / groups, rng.uniform(0.1, 0.15, groups), pop, weeks
