"""Brier score after isotonic calibration of the scores, by pooling adjacent violators on a stack."""
import numpy as np
KIND = "growing"
WRT = (0, 1)


def pava(y, w):
    blocks = []  # [mean, weight, count]
    for yi, wi in zip(y, w):
        blocks.append([yi, wi, 1])
        while len(blocks) > 1 and blocks[-2][0] > blocks[-1][0]:
            mean, weight, count = blocks.pop()
            top = blocks[-1]
            top[0] = (top[0] * top[1] + mean * weight) / (top[1] + weight)
            top[1] += weight
            top[2] += count
    fit = []
    for mean, _, count in blocks:
        fit.extend([mean] * count)
    return np.array(fit)


def kernel(pred, weight, covariate, outcome):
    order = covariate.argsort()
    calibrated = np.empty_like(pred)
    calibrated[order] = pava(pred[order], weight[order])
    return calibrated, np.average((calibrated - outcome) ** 2, weights=weight)


def inputs(rng, scale):
    n = {1: 12, 2: 21, 3: 50000}[scale]
    x = rng.normal(size=n)
    pred = 1 / (1 + np.exp(-x - 0.8 * rng.normal(size=n)))
    return pred, rng.uniform(0.5, 2, n), x, (rng.uniform(size=n) < pred).astype(float)
