"""Compliance and displacements of a clamped plate, assembled from constant-strain triangles and solved densely."""
import numpy as np
KIND = "parallel"
WRT = (0, 1)


def element_stiffness(xy, D):
    (x1, y1), (x2, y2), (x3, y3) = xy
    two_area = np.linalg.det(np.column_stack((np.ones(3), xy)))
    B = np.zeros((3, 6))
    B[0, 0::2] = B[2, 1::2] = [y2 - y3, y3 - y1, y1 - y2]
    B[1, 1::2] = B[2, 0::2] = [x3 - x2, x1 - x3, x2 - x1]
    B /= two_area
    return 0.5 * two_area * B.T @ D @ B


def kernel(density, nodes, triangles, load, n_clamped, nu=0.3, penal=3):
    D = 100 / (1 - nu ** 2) * np.array([[1, nu, 0], [nu, 1, 0], [0, 0, (1 - nu) / 2]])
    ndof = 2 * len(nodes)
    K = np.zeros((ndof, ndof))
    for e, tri in enumerate(triangles):
        dofs = [2 * node + d for node in tri for d in (0, 1)]
        K[np.ix_(dofs, dofs)] += (1e-3 + density[e] ** penal) * element_stiffness(nodes[tri], D)
    free = slice(2 * n_clamped, None)
    u = np.zeros(ndof)
    u[free] = np.linalg.solve(K[free, free], load[free])
    return load @ u, u.reshape(-1, 2)


def inputs(rng, scale):
    nx, ny = {1: (3, 3), 2: (5, 2), 3: (40, 16)}[scale]
    nodes = np.indices((nx, ny)).reshape(2, -1).T + rng.uniform(-0.1, 0.1, (nx * ny, 2))
    corner = np.array([i * ny + j for i in range(nx - 1) for j in range(ny - 1)])[:, None]
    triangles = np.vstack([corner + [0, ny, ny + 1], corner + [0, ny + 1, 1]])
    load = np.zeros(2 * nx * ny)
    load[-1] = -1
    return rng.uniform(0.5, 1, len(triangles)), nodes, triangles, load, ny
