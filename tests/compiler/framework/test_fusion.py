"""Custom reductions hold no M x K x N intermediate: in chunks on any framework, and as Triton kernels."""

import numpy as np
import pytest

from gradmend.compiler.backends.framework import dialect, fusion, plan
from tests.compiler.framework.support import cases, check, lowered, named, normal, ops_of
from tests.compiler.oracle import KERNELS, listing, loaded
from tests.frameworks.drivers import imported, value_and_gradient, weights_for

REDUCTIONS, reduction = cases()
l1, maxplus = (loaded(KERNELS / f"core_{name}.py").kernel for name in ("l1", "maxplus"))
TABLE = np.sin(np.arange(64.0))


def l1_in_arrays(x, w):
    return -np.abs(x[:, :, None] - w).sum(1)


def maxplus_in_arrays(x, w):
    return (x[:, :, None] + w).max(1)


@reduction
def smooth(x, w):
    gap = x[:, :, None] - w * w[0, 0]
    return np.sum(np.tanh(gap) + np.log1p(gap * gap) * w[0] + np.abs(gap) ** 1.5 + np.expm1(gap / 4) * np.rint(gap), 1)


@reduction
def guarded_root(x, w):
    gap = x[:, :, None] * w
    return np.where(gap > 0, np.sqrt(gap), np.minimum(gap, -0.5)).sum(1)


@reduction
def nearest(x, w):
    return ((x[:, None, :] - w.T) ** 2).min(2)


@reduction
def looked_up(x, w):
    rows, columns = (np.clip(each * 2 + 4, 0, 7).astype(int) for each in (x, w))
    return np.sum(TABLE[rows[:, :, None] * 8 + columns] * x[:, :, None] * w, 1)


@reduction
def batched(x, w):
    a, b = np.stack([x, -x]), np.stack([w, w * w])
    return np.maximum(a[:, :, :, None], b[:, None]).sum(2)


@pytest.fixture
def small_ones_fuse(monkeypatch):
    monkeypatch.setattr(fusion, "SMALLEST", 0)
    monkeypatch.setattr(plan, "_plans", type(plan._plans)())


@pytest.mark.parametrize("function", [l1, maxplus, *REDUCTIONS], ids=named)
def test_nothing_is_as_large_as_the_formula(function):
    ops = ops_of(function, normal((3, 40), (40, 50)))
    inner = {each for op in ops if op.name == "fused" for each in op.params["body"].body}
    assert max(dialect.volume(result.shape) for op in ops if op not in inner for result in op.results) <= 2 * 128 * 50


@pytest.mark.parametrize(
    ("framework", "mode"), [("torch", "eager"), ("jax", "staged"), ("tensorflow", "unknown"), ("tensorflow", "xla")]
)
@pytest.mark.parametrize("function", [l1_in_arrays, maxplus_in_arrays], ids=named)
def test_in_chunks(function, framework, mode):
    x, w = normal((130, 96), (96, 101))
    terms, weights = x[:, :, None] + (w if function is maxplus_in_arrays else -w), weights_for((130, 101))[:, None]
    slopes = weights * (terms == terms.max(1, keepdims=True) if function is maxplus_in_arrays else -np.sign(terms))
    (value,), (by_x, by_w) = value_and_gradient(framework, listing(lowered(function)), [x, w], mode)
    np.testing.assert_allclose(value, function(x, w))
    np.testing.assert_allclose(by_x, slopes.sum(2), atol=1e-12)
    np.testing.assert_allclose(by_w, slopes.sum(0) * (1 if function is maxplus_in_arrays else -1), atol=1e-12)


def test_the_backward_pass_saves_only_the_operands():
    torch, saved = imported("torch"), {}

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    x, w = (torch.tensor(array, requires_grad=True) for array in normal((256, 128), (128, 128)))
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        lowered(l1)(x, w)
    assert 0 < sum(saved.values()) <= 2 * (x.nbytes + w.nbytes)


@pytest.fixture
def launches(monkeypatch, small_ones_fuse):
    """Triton's interpreter, with small tiles and shares so that edges and splits are met. Gives the kernels run."""
    imported("torch")
    pytest.importorskip("triton")
    from gradmend.frameworks.torch import kernels

    sources, compiled = [], kernels.compiled.__wrapped__
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setattr(kernels, "TILE", 8)
    monkeypatch.setattr(kernels, "_SHORTEST_SHARE", 7)
    monkeypatch.setattr(kernels, "compiled", lambda source: sources.append(source) or compiled(source))
    return sources


@pytest.mark.filterwarnings("error::gradmend.compiler.errors.SlowRouteWarning", "ignore::RuntimeWarning")
class TestTriton:
    @pytest.mark.parametrize("dtype", [np.float64, np.float32])
    @pytest.mark.parametrize("function", [l1, maxplus, *REDUCTIONS], ids=named)
    def test_in_the_interpreter(self, function, dtype, launches):
        check(function, [array.astype(dtype) for array in normal((9, 11), (11, 10))])
        assert len(launches) == 1 if function in (maxplus, nearest) else len(launches) >= 3

    def test_a_tie_goes_to_the_first(self, launches):
        _, (by_x, _) = value_and_gradient("torch", listing(lowered(maxplus)), [np.ones((9, 11)), np.ones((11, 10))])
        assert launches
        assert by_x[:, 0].all()
        assert not by_x[:, 1:].any()

    def test_second_derivatives(self, launches):
        torch = imported("torch")
        tensors = [torch.tensor(array, requires_grad=True) for array in normal((5, 4), (4, 5))]
        assert torch.autograd.gradgradcheck(
            lowered(lambda x, w: np.sin(x[:, :, None] * w).sum(1)), tensors, fast_mode=True
        )
        assert launches

    @pytest.mark.parametrize("function", [l1, maxplus, smooth, guarded_root, batched], ids=named)
    def test_they_compile_for_an_h100(self, function, launches, monkeypatch, tmp_path):
        import triton
        from triton.backends.compiler import GPUTarget

        from gradmend.frameworks.torch import kernels

        check(function, normal((9, 11), (11, 10)))
        monkeypatch.delenv("TRITON_INTERPRET")
        monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
        for source in launches[:2]:
            kernel = kernels.compiled(source)
            types = {name: "*fp32" if name[0] in "po" else "i32" for name in kernel.arg_names}
            types |= {**dict.fromkeys(("FLOAT", "I", "J"), "constexpr")}
            constants = {"FLOAT": triton.language.float32, "I": 64, "J": 64}
            built = triton.compile(triton.compiler.ASTSource(kernel, types, constants), GPUTarget("cuda", 90, 32))
            assert built.asm["cubin"]
