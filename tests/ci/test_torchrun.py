import json
import socket
import sys

import pytest

from tests.commands import python

SCRIPT = """\
import os
import torch

rank = int(os.environ["RANK"])
torch.distributed.init_process_group("gloo")
shared, own, sound = (torch.nn.Parameter(torch.ones(2)) for _ in range(3))
optimizer = torch.optim.SGD([shared, own, sound], lr=0.1)
for step in range(3):
    optimizer.zero_grad()
    loss = shared.round().sum() + (sound**2).sum()
    loss = loss + (own.sign() if rank == 1 else own**2).sum()
    loss.backward()
    torch.distributed.all_reduce(sound.grad)
    optimizer.step()
torch.distributed.destroy_process_group()
"""


@pytest.mark.slow
def test_each_finding_is_printed_once_whichever_rank_makes_it(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    words = ["-m", "gradmend", "run", "--json", "report.json", "--format", "github", "train.py"]
    done = python(tmp_path, *launch, *words, GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    assert done.returncode == 1
    assert [done.stderr.count(f"--> train.py:{line}") for line in (10, 11)] == [1, 1], done.stderr
    assert done.stderr.count("gradmend: 2 findings") == done.stderr.count("gradmend: ") == 1
    assert done.stdout.count("::error") == 2
    assert [found["line"] for found in json.loads((tmp_path / "report.json").read_text())["findings"]] == [10, 11]
