"""Under `torch.utils.checkpoint`, a function that draws or has other effects runs once, and its run is remembered.

PyTorch restores only its own generator when it computes a segment again. Other draws would give a gradient that
belongs to another value.
"""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch

from gradmend.compiler.backend import HostFunction, Pullback

Run = tuple[Sequence[np.ndarray], Pullback]


@dataclass
class _Runs:
    made: list[Run] = field(default_factory=list)
    # For each backward pass, the runs that it has not been given yet.
    remaining: dict[int, Iterator[Run]] = field(default_factory=dict)


_runs: WeakKeyDictionary[Any, _Runs] = WeakKeyDictionary()


def _segments() -> Iterator[tuple[Any, bool]]:
    """Those that the caller is in, innermost first: PyTorch's object for each, and whether it is being repeated."""
    module = sys.modules.get("torch.utils.checkpoint")
    for frame, _ in traceback.walk_stack(sys._getframe()) if module else ():
        if frame.f_globals is vars(module):
            names = frame.f_locals
            if (generator := names.get("gen")) is not None and generator.gi_frame is not None:
                yield generator.gi_frame.f_locals.get("new_frame"), False
            elif frame.f_code.co_name in ("forward", "backward", "unpack_hook"):
                yield names.get("ctx", names.get("frame")), frame.f_code.co_name != "forward"


def is_repeating() -> bool:
    return any(is_repeated and segment in _runs for segment, is_repeated in _segments() if segment is not None)


def run_once(function: HostFunction) -> HostFunction:
    segments = dict(each for each in _segments() if each[0] is not None)
    if not segments:
        return function

    def remembered(inputs: Sequence[np.ndarray]) -> Run:
        repeated = next((_runs[each] for each, is_repeated in segments.items() if is_repeated and each in _runs), None)
        task = torch._C._current_graph_task_id()
        run = repeated and next(repeated.remaining.setdefault(task, iter(repeated.made)), None)
        run = run or function(inputs)
        for segment in (each for each, is_repeated in segments.items() if not is_repeated):
            _runs.setdefault(segment, _Runs()).made.append(run)
        return run

    return remembered
