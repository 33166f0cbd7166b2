"""Edge-preserving bilateral filter of a grey image with learnable spatial and range widths."""
import numpy as np
KIND = "parallel"
WRT = (0, 1, 2)


def bell(d, sigma):
    return np.exp(-(d ** 2) / (2 * sigma ** 2))


def kernel(img, sigma_space, sigma_range, radius=2):
    h, w = img.shape
    gy, gx = np.mgrid[-radius:radius + 1, -radius:radius + 1]
    spatial = bell(np.hypot(gy, gx), sigma_space)
    smooth = img.copy()
    for y in range(h):
        y_lo, y_hi = max(y - radius, 0), min(y + radius + 1, h)
        for x in range(w):
            x_lo, x_hi = max(x - radius, 0), min(x + radius + 1, w)
            region = img[y_lo:y_hi, x_lo:x_hi]
            wts = bell(region - img[y, x], sigma_range)
            wts *= spatial[y_lo - y + radius:y_hi - y + radius, x_lo - x + radius:x_hi - x + radius]
            smooth[y, x] = np.average(region, weights=wts)
    return smooth


def inputs(rng, scale):
    h, w, r = {1: (6, 6, 1), 2: (5, 8, 2), 3: (192, 192, 3)}[scale]
    return rng.uniform(size=(h, w)), np.array(1.5), np.array(0.3), r
