"""Lets the processes that `torchrun` starts speak with one voice, through the key-value store of its agent.

No rank ever waits for another, so a rank that has died or hangs cannot hold up a report.
"""

import hashlib
import os
import pickle
from collections import Counter
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta
from functools import cache
from importlib import import_module
from typing import Any

from gradmend.diagnose.report import Finding, Report, in_source_order

_said: Counter[str] = Counter()


@cache
def _store() -> Any:
    """None where this is not one of several ranks."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True" or os.environ.get("WORLD_SIZE", "1") == "1":
        return None
    with suppress(ImportError, KeyError, ValueError, RuntimeError):
        distributed = import_module("torch.distributed")
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        attempt = f"gradmend/{os.environ['TORCHELASTIC_RUN_ID']}/{os.environ['TORCHELASTIC_RESTART_COUNT']}"
        return distributed.PrefixStore(attempt, distributed.TCPStore(host, port, timeout=timedelta(seconds=10)))
    return None


def is_first(message: str) -> bool:
    """Whether no other rank has yet said this as often as this one has."""
    if (store := _store()) is not None:
        _said[message] += 1
        with suppress(RuntimeError):  # Without the store, every rank speaks.
            return bool(store.add(f"{hashlib.sha256(ascii(message).encode()).hexdigest()}/{_said[message]}", 1) == 1)
    return True


def gathered(report: Report, has_failed: bool) -> Report | None:
    """The report of all ranks, for the last one to end. The others get None.

    `torchrun` ends all ranks when one fails, so a failing rank gets what is known by then.
    """
    if (store := _store()) is not None:
        with suppress(RuntimeError):
            keys = [f"report/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))]
            store.set(f"report/{os.environ['RANK']}", pickle.dumps(report))
            if store.add("ended", 1) < len(keys) and not has_failed:
                return None
            return _merged([pickle.loads(store.get(key)) for key in keys if store.check([key])])
    return report


def _merged(reports: list[Report]) -> Report:
    return replace(
        max(reports, key=lambda report: (len(report.findings), report.steps)),
        findings=_distinct([found for report in reports for found in report.findings]),
        notes=_distinct([note for report in reports for note in report.notes]),
        gaps=list(dict.fromkeys(gap for report in reports for gap in report.gaps)),
        error=max(report.error for report in reports),
    )


def _distinct(findings: list[Finding]) -> list[Finding]:
    first = {(found.cause, *in_source_order(found)): found for found in reversed(findings)}
    return sorted(first.values(), key=in_source_order)
