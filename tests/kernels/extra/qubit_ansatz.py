"""Expected Pauli Z of each qubit after layers of rotations and a ring of CNOT gates on a state vector."""
import cmath
import numpy as np
KIND = "sequential"
WRT = (0,)


def rotation(theta, phi):
    c, s = np.cos(theta / 2), np.sin(theta / 2)
    return np.diag([cmath.exp(-0.5j * phi), cmath.exp(0.5j * phi)]) @ np.array([[c, -s], [s, c]])


def apply_gate(psi, U, q):
    bit = 1 << q
    for i in range(len(psi)):
        if not i & bit:
            a, b = psi[i], psi[i | bit]
            psi[i] = U[0, 0] * a + U[0, 1] * b
            psi[i | bit] = U[1, 0] * a + U[1, 1] * b


def kernel(angles):
    n = angles.shape[1]
    basis = np.arange(2 ** n)
    psi = np.zeros(2 ** n, dtype=np.complex128)
    psi[0] = 1
    for layer in angles:
        for q in range(n):
            apply_gate(psi, rotation(*layer[q]), q)
        for q in range(n):
            psi = psi[basis ^ (((basis >> q) & 1) << ((q + 1) % n))]
    prob = (psi.conj() * psi).real
    return np.array([prob @ (1 - 2 * ((basis >> q) & 1)) for q in range(n)])


def inputs(rng, scale):
    return (rng.uniform(-np.pi, np.pi, {1: (2, 3, 2), 2: (3, 4, 2), 3: (8, 12, 2)}[scale]),)
