"""Joint positions of a skeleton for each frame, chaining axis-angle rotations down the kinematic tree."""
import numpy as np
KIND = "sequential"
WRT = (0, 1)


def rodrigues(rvec):
    theta = np.linalg.norm(rvec)
    if np.isclose(theta, 0):
        return np.eye(3)
    kx, ky, kz = rvec / theta
    K = np.array([[0, -kz, ky],
                  [kz, 0, -kx],
                  [-ky, kx, 0]])
    return np.eye(3) + np.sin(theta) * K + (1 - np.cos(theta)) * (K @ K)


def kernel(poses, offsets, parents):
    n_frames, n_joints = len(poses), len(parents)
    xyz = np.zeros((n_frames, n_joints, 3))
    for f in range(n_frames):
        angles = np.reshape(poses[f], (-1, 3))
        world = {}
        for joint, parent in enumerate(parents):
            local = np.eye(4)
            local[:3, :3] = rodrigues(angles[joint])
            local[:3, 3] = offsets[joint]
            world[joint] = local if parent == -1 else world[parent] @ local
            xyz[f, joint] = world[joint][:3, -1]
    return xyz - xyz[:, [0]]


def inputs(rng, scale):
    frames, joints = {1: (2, 4), 2: (3, 6), 3: (1024, 24)}[scale]
    parents = np.array([-1] + [rng.integers(max(0, j - 3), j) for j in range(1, joints)])
    return 0.6 * rng.normal(size=(frames, joints * 3)), 0.3 * rng.normal(size=(joints, 3)), parents
