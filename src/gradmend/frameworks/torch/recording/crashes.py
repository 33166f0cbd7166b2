"""Traces autograd's two errors about its saved values back to the line that spoiled them."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from gradmend.diagnose.causes import overwritten, stale_graph
from gradmend.diagnose.flow import Cut, Stack
from gradmend.frameworks.torch.recording import values
from gradmend.frameworks.torch.recording.sites import Step

_CHANGED = re.compile(r"modified by an inplace operation: \[\S+ \[([\d, ]*)\]\].*?expected version (\d+)")
_FREED = "Trying to backward through the graph a second time"


def explain(error: BaseException, step: Step | None, stack: Stack) -> Cut | None:
    """`step` is None if the pass that failed was not recorded."""
    running, times = (step.slopes.running, step.tape.times) if step else (None, {})
    if match := _CHANGED.search(str(error)):
        size = math.prod(map(int, re.findall(r"\d+", match[1])))
        memories = list(_saved_memories(step.slopes.function)) if step else []
        needed = overwritten.Needed(running, times[running] + 1 if running else 0, memories, int(match[2]), size)
        return overwritten.locate(needed, step.tape.writes if step else (), stack)
    if _FREED in str(error):
        failed = stale_graph.Pass(stack, step.losses if step else ())
        return stale_graph.locate(failed, step.tape.freeing if step else (), running, times)
    return None


def _saved_memories(function: Any) -> Iterator[int | None]:
    for name in (name for name in dir(function) if name.startswith("_raw_saved_")):
        saved = getattr(function, name)
        for each in saved if isinstance(saved, Sequence) else [saved]:
            if (tensor := getattr(each, "data", None)) is not None:
                yield values.memory(tensor)
