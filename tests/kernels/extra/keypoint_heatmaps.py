"""Draws a clipped Gaussian blob for every visible joint, merging the people in an image by the maximum."""
import numpy as np
KIND = "parallel"
WRT = (0, 1)


def draw_blob(canvas, center, sigma, radius):
    height, width = canvas.shape
    cx, cy = int(round(center[0])), int(round(center[1]))
    x0, x1 = max(0, cx - radius), min(width, cx + radius + 1)
    y0, y1 = max(0, cy - radius), min(height, cy + radius + 1)
    if x0 >= x1 or y0 >= y1:
        return
    yy, xx = np.ogrid[y0:y1, x0:x1]
    blob = np.exp(-((xx - center[0]) ** 2 + (yy - center[1]) ** 2) / (2 * sigma ** 2))
    region = canvas[y0:y1, x0:x1]
    np.maximum(region, blob, out=region)


def kernel(joints, sigmas, visible, size, radius=3):
    batch, people, num_joints = visible.shape
    maps = np.zeros((batch, num_joints) + size)
    for b in range(batch):
        for p in range(people):
            for j, pt in enumerate(joints[b, p]):
                if visible[b, p, j] > 0:
                    draw_blob(maps[b, j], pt, sigmas[j], radius)
    return np.moveaxis(maps, 1, -1)


def inputs(rng, scale):
    b, p, j, size, radius = {1: (2, 2, 3, (6, 6), 2), 2: (1, 3, 2, (7, 9), 3), 3: (32, 8, 17, (64, 48), 6)}[scale]
    xy = np.stack([rng.integers(-1, size[1] + 1, (b, p, j)), rng.integers(-1, size[0] + 1, (b, p, j))], -1)
    visible = (rng.uniform(size=(b, p, j)) < 0.8).astype(int)
    return xy + rng.uniform(-0.4, 0.4, xy.shape), rng.uniform(1, 2, j), visible, size, radius
