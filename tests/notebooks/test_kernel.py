"""`%%gradmend` and a bare `watch()`, in a real Jupyter kernel."""

import os
import sys
from collections import defaultdict

import pytest
from jupyter_client.manager import KernelManager

STEP = "def loss(w):\n    return jnp.{}(w).sum()\ngradient = jax.grad(loss)(jnp.ones(2))\n"


@pytest.fixture(scope="module")
def execute(tmp_path_factory):
    """Gives the status of a cell, and its outputs by kind."""
    folder = tmp_path_factory.mktemp("kernel")
    manager = KernelManager()
    manager.kernel_spec.argv = [sys.executable, "-m", "ipykernel_launcher", "-f", "{connection_file}"]
    manager.start_kernel(cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder)})
    client = manager.client()

    def execute(code):
        outputs = defaultdict(str)

        def keep(message):
            content = message["content"]
            outputs[content.get("name")] += content.get("text", "")
            outputs["errors"] += content.get("ename", "")
            for kind, data in content.get("data", {}).items():
                outputs[kind] += data

        reply = client.execute_interactive(code, output_hook=keep, timeout=120, stop_on_error=False)["content"]
        outputs["cell"] = f"Cell In[{reply['execution_count']}]"
        return reply["status"], outputs

    try:
        client.start_channels()
        client.wait_for_ready(300)
        assert execute("%load_ext gradmend\nimport gradmend, jax, jax.numpy as jnp")[0] == "ok"
        yield execute
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)


def test_the_report_stands_under_the_cell(execute):
    status, outputs = execute("%%gradmend\n" + STEP.format("round"))
    assert status == "ok"
    assert f"discrete-op at {outputs['cell']}, line 3" in outputs["text/plain"]
    assert "error[discrete-op]" in outputs["text/html"]
    assert execute("print(gradient)")[1]["stdout"] == "[0. 0.]\n"
    assert "error[" not in execute(STEP.format("round"))[1]["stderr"]


def test_options_and_an_all_clear(execute):
    status, outputs = execute("%%gradmend --steps 2\nfor _ in range(9):\n    jax.grad(lambda w: w * w)(1.0)")
    assert (status, outputs["errors"]) == ("ok", "")
    assert "2 steps" in outputs["text/plain"]
    assert "error[" not in execute("%%gradmend --ignore discrete-op\n" + STEP.format("round"))[1]["text/plain"]
    assert "'unsued' is not a cause" in execute("%%gradmend --ignore unsued\npass")[1]["stderr"]


def test_a_failing_cell_fails_once_and_still_gets_its_report(execute):
    status, outputs = execute("%%gradmend\n" + STEP.format("round") + "1 / 0")
    assert (status, outputs["errors"]) == ("error", "ZeroDivisionError")
    assert "discrete-op" in outputs["text/plain"]


def test_a_bare_watch_gives_each_later_cell_its_verdict(execute):
    execute("gradmend.watch()")
    assert "is watching" in execute("gradmend.watch()")[1]["text/plain"]
    assert not execute("x = 1")[1]["stderr"]
    outputs = execute(STEP.format("round"))[1]
    assert outputs["stderr"].count("error[discrete-op]") == 1
    assert outputs["stderr"].endswith(f"discrete-op at {outputs['cell']}, line 2\n")
    assert "no lost gradient" in execute(STEP.format("sin"))[1]["stderr"]
    execute("gradmend.watch().stop()")
    assert not execute(STEP.format("round"))[1]["stderr"]
