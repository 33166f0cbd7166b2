"""Each framework's own engine gives the step of a single device, for the same global batch."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.distributed import replica
from tests.layers.backend import assert_all_close

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def single_device():
    return replica.fitted(replica.compiled_model())


def free_ports():
    with socket.create_server(("127.0.0.1", 0)) as one, socket.create_server(("127.0.0.1", 0)) as other:
        return [str(each.getsockname()[1]) for each in (one, other)]


def run_together(commands, backend, folder):
    """What each command printed. All must succeed."""
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    settings = {"KERAS_BACKEND": backend, "GLOO_SOCKET_IFNAME": loopback, "no_grpc_proxy": "127.0.0.1"}
    logs = [folder / f"{rank}.log" for rank in range(len(commands))]
    with ExitStack() as stack:
        processes = []
        for command, log in zip(commands, logs, strict=True):
            output = stack.enter_context(log.open("w"))
            processes.append(
                subprocess.Popen(
                    [sys.executable, *command], cwd=ROOT, env=os.environ | settings, stdout=output, stderr=output
                )
            )
            stack.callback(processes[-1].wait)
            stack.callback(processes[-1].kill)
        for process, log in zip(processes, logs, strict=True):
            assert process.wait(180) == 0, log.read_text()[-4000:]
    return [log.read_text() for log in logs]


@pytest.mark.parametrize(
    ("engine", "backend", "processes"),
    [
        ("mirrored", "tensorflow", 1),
        pytest.param("multi_worker", "tensorflow", 2, marks=pytest.mark.slow),
        pytest.param("ddp", "torch", 2, marks=pytest.mark.slow),
        pytest.param("data_parallel", "jax", 1, marks=pytest.mark.slow),
    ],
)
def test_the_step_and_the_metric_are_those_of_one_device(single_device, tmp_path, engine, backend, processes):
    ports, outputs = free_ports(), [tmp_path / f"{rank}.json" for rank in range(processes)]
    commands = [
        ["-m", replica.__name__, engine, output, *([str(rank), *ports] if processes > 1 else [])]
        for rank, output in enumerate(outputs)
    ]
    run_together(commands, backend, tmp_path)
    assert abs(single_device["kappa"]) > 0.1
    for output in outputs:
        result = json.loads(output.read_text())
        assert_all_close(result["weights"], single_device["weights"])
        assert result["kappa"] == pytest.approx(single_device["kappa"], abs=1e-6)
        assert result["loss"] == pytest.approx(single_device["loss"], abs=1e-5)


@pytest.mark.slow
def test_a_cut_is_reported_once_for_all_replicas(tmp_path):
    script, report = Path(__file__).with_name("cut_on_replicas.py"), tmp_path / "report.json"
    command = [sys.executable, "-m", "gradmend", "run", "--json", report, script]
    result = subprocess.run(command, capture_output=True, text=True, timeout=180)
    (finding,) = json.loads(report.read_text())["findings"]
    assert (finding["cause"], finding["line"], len(finding["variables"])) == ("discrete-op", 12, 2)
    assert result.stderr.count("error[discrete-op]") == 1
