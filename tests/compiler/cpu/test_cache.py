"""The disk cache saves compiling, and can cost nothing worse."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from gradmend.compiler.backends.cpu import cache, pipeline
from tests.compiler.cpu.harness import check, normal


def smoothed(x, rate=0.37):
    level, out = 0.0, np.zeros(len(x))
    for i in range(len(x)):
        level += rate * (x[i] - level)
        out[i] = level
    return out


@pytest.fixture
def builds(monkeypatch):
    made, build = [], pipeline.build
    monkeypatch.setattr(pipeline, "build", lambda *given: made.append(given) or build(*given))
    return made


def test_a_new_batch_size_or_constant_does_not_recompile(builds):
    check(smoothed, *normal((5,)))
    check(smoothed, *normal((33,)))
    check(lambda x: smoothed(x, 0.81), *normal((7,)))
    assert len(builds) == 1
    check(smoothed, *normal((5,), dtype=np.float32))
    assert len(builds) == 2


@pytest.mark.parametrize("damage", [lambda b: b"", lambda b: b[: len(b) // 2], lambda b: b[:-99] + b"\xcc" * 99])
def test_a_damaged_entry_is_replaced(damage, builds, cache_folder):
    check(smoothed, *normal((5,)))
    for entry in cache_folder.iterdir():
        entry.write_bytes(damage(entry.read_bytes()))
    for _ in range(2):
        check(smoothed, *normal((5,)))
    assert len(builds) == 2


def test_an_entry_under_another_name_is_not_used(cache_folder):
    cache.cached("first", lambda: b"one")
    (first,) = cache_folder.iterdir()
    cache.cached("second", lambda: b"two")
    (second,) = set(cache_folder.iterdir()) - {first}
    second.write_bytes(first.read_bytes())
    assert cache.cached("second", lambda: b"two") == b"two"


def test_a_cache_that_cannot_be_written_only_costs_compiling(builds, cache_folder):
    cache_folder.write_text("a file is in the way")
    for _ in range(2):
        check(smoothed, *normal((5,)))
    assert len(builds) == 2


def test_the_oldest_entries_go_when_it_is_full(cache_folder, monkeypatch):
    monkeypatch.setattr(cache, "_MOST_BYTES", 2500)
    for key in "abc":
        cache.cached(key, lambda: bytes(1000))
        for entry in cache_folder.iterdir():
            os.utime(entry, (0, entry.stat().st_mtime - 10))
    assert [len(cache.cached(key, bytes)) for key in "bca"] == [1000, 1000, 0]


def test_processes_may_fill_it_together_and_fork(builds, cache_folder):
    script = """
import os
from tests.compiler.cpu.harness import check, compiled, normal, run
from tests.compiler.cpu.test_cache import smoothed
from tests.compiler.cpu.test_kernel import l1

check(smoothed, *normal((5,)))
kernel, inputs = compiled(l1, *normal((64, 300), (300, 300)))
wanted = run(kernel, inputs)[1][0]
if hasattr(os, "fork"):
    if not os.fork():
        os._exit(int((run(kernel, inputs)[1][0] != wanted).any()))
    assert os.wait()[1] == 0
"""
    processes = [subprocess.Popen([sys.executable, "-c", script], cwd=Path(__file__).parents[3]) for _ in range(2)]
    assert [process.wait(120) for process in processes] == [0, 0]
    check(smoothed, *normal((5,)))
    assert not builds
    assert not list(cache_folder.glob("unfinished*"))
