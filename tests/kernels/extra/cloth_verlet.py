"""Final shape of a cloth pinned at two corners, by Verlet steps, stick constraints and contact with a floor."""
import math
import numpy as np
KIND = "sequential"
WRT = (0, 1, 2)


class Particle:
    def __init__(self, pos):
        self.pos = np.array(pos)
        self.old = np.array(pos)
        self.pinned = False

    def update(self, acc, dt):
        if self.pinned:
            return
        vel = (self.pos - self.old) * 0.98
        self.old = self.pos
        self.pos = self.pos + vel + acc * dt * dt
        if self.pos[2] < 0:
            self.pos[2] = 0


class Stick:
    def __init__(self, p1, p2):
        self.p1 = p1
        self.p2 = p2
        self.rest = math.dist(p1.pos, p2.pos)

    def solve(self, stiffness):
        delta = self.p2.pos - self.p1.pos
        length = math.sqrt(delta[0] ** 2 + delta[1] ** 2 + delta[2] ** 2)
        fix = delta * (0.5 * stiffness * (length - self.rest) / length)
        if not self.p1.pinned:
            self.p1.pos += fix
        if not self.p2.pinned:
            self.p2.pos -= fix


def kernel(start, stiffness, wind, steps, dt=0.04):
    rows, cols = start.shape[0], start.shape[1]
    grid = [[Particle(start[r][c]) for c in range(cols)] for r in range(rows)]
    grid[0][0].pinned = True
    grid[0][-1].pinned = True
    sticks = [Stick(grid[r][c], grid[r][c + 1]) for r in range(rows) for c in range(cols - 1)]
    sticks += [Stick(grid[r][c], grid[r + 1][c]) for r in range(rows - 1) for c in range(cols)]

    acc = wind + np.array([0, 0, -9.81])
    for step in range(steps):
        for line in grid:
            for p in line:
                p.update(acc, dt)
        for it in range(3):
            for s in sticks:
                s.solve(stiffness)
    return np.array([[p.pos for p in line] for line in grid])


def inputs(rng, scale):
    rows, cols, steps = {1: (3, 3, 8), 2: (3, 4, 11), 3: (16, 16, 40)}[scale]
    y, x = np.indices((rows, cols)) * 0.3
    start = np.dstack([x, y, np.full_like(x, 0.35)]) + 0.01 * rng.normal(size=(rows, cols, 3))
    return start, np.array(rng.uniform(0.6, 0.9)), np.array([0.3, 1.0, 0.0]) + 0.1 * rng.normal(size=3), steps
