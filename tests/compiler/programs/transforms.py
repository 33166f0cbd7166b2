"""Runs a program under a transform of PyTorch's or JAX's. Each mode gives the outputs and the gradient of a case."""

import numpy as np

from tests.frameworks.drivers import imported, weights_for


class Inconsistent(Exception):
    """A transform disagrees with the plain gradient."""


def tensor(framework, array):
    if framework is None:
        return array.copy()
    module = imported(framework)
    return module.tensor(array) if framework == "torch" else module.numpy.asarray(array)


def _parts(framework, function, case):
    """The framework's transforms, the weighted sum with the outputs beside it, and the inputs."""
    module = imported(framework)

    def loss(*tensors):
        outputs = function(*tensors)
        return sum((out * tensor(framework, weights_for(out.shape))).sum() for out in outputs), outputs

    return module.func if framework == "torch" else module, loss, tuple(tensor(framework, x) for x in case.arrays)


def _arrays(tensors):
    return [np.asarray(each) for each in tensors]


def _require_close(what, got, wanted, tolerance):
    for ours, theirs in zip(_arrays(got), _arrays(wanted), strict=True):
        if not np.allclose(ours, theirs, rtol=tolerance, atol=tolerance * (1 + np.abs(theirs).max(initial=0))):
            raise Inconsistent(f"{what} differs")


def _directions(framework, case):
    return tuple(tensor(framework, along.astype(case.arrays[0].dtype)) for along in case.directions)


def mapped(framework, function, case):
    """The case is the second of two rows. The first shares `w` and `v`, and takes other branches."""
    transforms, loss, (_, w, v) = _parts(framework, function, case)
    rows = tensor(framework, np.stack([-0.9 * case.arrays[0][::-1], case.arrays[0]]))
    gradients, outputs = transforms.vmap(transforms.grad(loss, (0, 1, 2), has_aux=True), (0, None, None))(rows, w, v)
    return _arrays(each[1] for each in outputs), _arrays(each[1] for each in gradients)


def forward(framework, function, case):
    """The slope stands in for a gradient that has it."""
    transforms, loss, inputs = _parts(framework, function, case)
    _, slope, outputs = transforms.jvp(loss, inputs, _directions(framework, case), has_aux=True)
    length = sum(np.sum(along**2) for along in case.directions)
    return _arrays(outputs), [along * float(slope) / length for along in case.directions]


def second(framework, function, case):
    """A Hessian-vector product, against differences of the gradient, which is judged in its turn."""
    transforms, loss, inputs = _parts(framework, function, case)
    gradient, directions = transforms.grad(loss, (0, 1, 2), has_aux=True), _directions(framework, case)

    def slope(*tensors):
        gradients, outputs = gradient(*tensors)
        return sum((each * along).sum() for each, along in zip(gradients, directions, strict=True)), (
            outputs,
            gradients,
        )

    products, (outputs, gradients) = transforms.grad(slope, (0, 1, 2), has_aux=True)(*inputs)
    above, below = (
        gradient(*(x + by * along for x, along in zip(inputs, directions, strict=True)))[0] for by in (1e-6, -1e-6)
    )
    differences = [(a - b) / 2e-6 for a, b in zip(above, below, strict=True)]
    _require_close("the Hessian-vector product", products, differences, 1e-4)
    return _arrays(outputs), _arrays(gradients)


MODES = {"vmap": mapped, "forward": forward, "second": second}
# Code that runs as Python has a first derivative in reverse mode only.
MAY_DECLINE = ("forward", "second")
