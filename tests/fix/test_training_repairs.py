"""Repairs to training loops: as text from a marked line, and then from the script alone with every run."""

import ast

import pytest

from gradmend.fix.trials.runner import Worker
from tests.fix.scripts import SCRIPTS
from tests.fix.toolkit import mend, patches, write

LIBRARIES = {
    "frozen adapter": (
        "model = PeftModel.from_pretrained(base, folder)  # <- not-watched\n",
        "PeftModel.from_pretrained(base, folder, is_trainable=True)",
    ),
    "checkpointing": (
        "model.gradient_checkpointing_enable()  # <- outside-tape\n",
        'gradient_checkpointing_enable(gradient_checkpointing_kwargs={"use_reentrant": False})',
    ),
    "generate": (
        "out = model.generate(ids, output_logits=True)  # <- outside-tape\nlogits = torch.stack(out.logits, 1)\n",
        "logits = model(out.sequences[:, :-1]).logits[:, -len(out.logits) :]\n",
    ),
    "16-bit weights": (
        "model = Model.from_pretrained(name, dtype=torch.bfloat16)  # <- not-updated\n",
        "dtype=torch.float32",
    ),
    "no loss returned": (
        "def training_step(self, batch):\n    loss = f(batch)  # <- not-updated\n    self.log('loss', loss)\n",
        "loss)\n    return loss\n",
    ),
    "manual optimisation": (
        "def training_step(self, batch):\n    self.manual_backward(f(batch))  # <- not-updated\n",
        "    self.optimizers().step()\n",
    ),
}


@pytest.mark.parametrize("name", SCRIPTS)
def test_the_maintainers_patch_is_among_the_first(name):
    text, wanted = SCRIPTS[name]
    found = [patch.edit.text() for patch in patches(text)]
    assert all(map(ast.parse, found))
    assert any(wanted in patched for patched in found[:3]), found


@pytest.mark.parametrize("name", LIBRARIES)
def test_the_usual_answer_under_a_library(name):
    text, wanted = LIBRARIES[name]
    assert wanted in patches("import torch\n" + text)[0].edit.text()


@pytest.fixture(scope="module")
def workers(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imports")
    torch, jax = (Worker(write(folder, f"import {name}\n", f"{name[0]}.py")) for name in ("torch._dynamo", "jax"))
    with torch, jax:
        yield {"torch": torch, "jax": jax}


QUICK = (
    "torch: two cuts in one loss",
    "torch: a forward that reads its parameter and loops in NumPy",
    "torch: never cleared",
)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name in QUICK else pytest.mark.slow) for name in SCRIPTS]
)
def test_the_script_is_mended(workers, tmp_path, name):
    text, wanted = SCRIPTS[name]
    script = write(tmp_path, text)
    outcome = mend(workers[name.partition(":")[0]], script, approximate=True)
    assert outcome.mended and not outcome.mended.blocking, [why for _, why in outcome.rejected]
    assert wanted in outcome.mended.texts[script] and "torch.tensor([" not in outcome.mended.texts[script]
