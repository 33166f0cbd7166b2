"""Every marked script for PyTorch and JAX is located, and every healthy one is left alone."""

import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.diagnose.forking import MARK, Server, mistake, sections

CASES = Path(__file__).parents[2] / "cases"
FINE_TUNING = sorted((CASES / "torch" / "finetune").glob("[!_]*.py"))
LIBRARIES = {"torch": ("transformers", "peft", "accelerate", "lightning"), "jax": ("flax", "equinox", "optax")}


def scripts():
    for framework in ("torch", "jax"):
        folder = CASES / framework
        for path in (*sorted(folder.glob("*.py")), *sorted(folder.glob("reports/*.py"))):
            yield pytest.param(framework, path.read_text(), id=f"{framework}-{path.stem}", marks=pytest.mark.slow)
        for name, text in sections(folder / "idioms.txt").items():
            yield pytest.param(framework, text, id=f"{framework}-{name}")
    for name, text in sections(CASES / "jax" / "learning.txt").items():
        yield pytest.param("jax", text, id=f"jax-{name}")


@pytest.mark.parametrize(("framework", "text"), list(scripts()))
@pytest.mark.sampled(3)
def test_script(servers, tmp_path, framework, text):
    result = servers(framework).run(tmp_path, text)
    assert mistake(text, result) is None, result.stderr
    marked = {n for n, line in enumerate(text.splitlines(), 1) if MARK.search(line) and "innocent" not in line}
    if marked:
        assert {line for line, _ in result.found()} <= marked
        assert result.status == 1
    else:
        assert result.report["steps"] > 0
        assert all(note["op"] == "optimizer" for note in result.report["notes"])


def needs(framework):
    missing = [name for name in LIBRARIES[framework] if find_spec(name) is None]
    return [pytest.mark.slow, pytest.mark.skipif(bool(missing), reason=f"needs {', '.join(missing)}")]


@pytest.fixture(scope="module")
def library_server():
    started = Server("torch._dynamo", "transformers.trainer", "peft", "lightning", OMP_NUM_THREADS="1")
    yield started
    started.close()


@pytest.mark.parametrize("case", [pytest.param(case, id=case.stem, marks=needs("torch")) for case in FINE_TUNING])
def test_fine_tuning(library_server, tmp_path, case):
    for module in case.parent.glob("_*.py"):
        shutil.copy(module, tmp_path)
    result = library_server.run(tmp_path, case.read_text())
    assert mistake(case.read_text(), result) is None, result.stderr
    remedy = {
        "adapter_loaded_frozen": "is_trainable=True",
        "checkpointing_with_a_head": '"use_reentrant": False',
        "lightning_manual_no_step": "self.optimizers().step()",
        "lightning_no_return": "return loss",
        "loss_from_generate": "call the model on the generated tokens",
    }
    assert remedy.get(case.stem, "") in result.stderr


@pytest.mark.parametrize(
    "text",
    [pytest.param(text, id=name, marks=needs("jax")) for name, text in sections(CASES / "jax/libraries.txt").items()],
)
def test_a_jax_library(servers, tmp_path, text):
    result = servers("jax").run(tmp_path, text)
    assert mistake(text, result) is None, result.stderr
