"""Reduces flows to the layers that the HTML page draws, and keeps each layer's gradient norms."""

import math
from collections import defaultdict
from collections.abc import Sequence

from gradmend.diagnose.flow import Flow, Node, Role
from gradmend.diagnose.history import History
from gradmend.diagnose.recorder import Request, Source
from gradmend.diagnose.report import Box, Report
from gradmend.diagnose.search import Routes, box_of

_MOST_POINTS = 256
_MOST_BOXES = 2000
_SETTLED_STEPS = 8  # before this, no finding about updates is made


class Picture:
    def __init__(self, report: Report) -> None:
        self._report = report
        self._boxes: dict[str, Box] = {}
        self._home: dict[str, Box] = {}
        self._stride = 1
        self._last_step: dict[object, int] = {}

    def draw(self, flow: Flow, sources: Sequence[Source]) -> None:
        """Add the part of a flow that lies between its sources and its loss."""
        if len(self._boxes) > _MOST_BOXES:
            return
        useful = Routes(flow.losses).distance
        held = {node: source for node, source in zip(flow.sources, sources, strict=True) if node is not None}
        feeds: dict[Node, tuple[str, ...]] = {}  # the boxes in which a value was last seen
        for node in flow.nodes:
            before = tuple(dict.fromkeys(name for edge in node.inputs for name in feeds.get(edge.origin, ())))
            if node in held:
                feeds[node] = (self._house(held[node]).name,)
            elif before and node in useful:
                name = box_of(node) if node.role is not Role.CONSTANT else ""
                feeds[node] = (self._box(name, before).name,) if name else before
        for source in sources:
            self._house(source)
        self._box("loss", [name for loss in flow.losses for name in feeds.get(loss, ())])
        self._report.boxes = sorted(self._boxes.values(), key=lambda box: box.name == "loss")

    def _box(self, name: str, inputs: Sequence[str] = ()) -> Box:
        box = self._boxes.get(name) or self._boxes.setdefault(name, Box(name))
        box.inputs += [other for other in dict.fromkeys(inputs) if other != name and other not in box.inputs]
        return box

    def _house(self, source: Source) -> Box:
        if source.name not in self._home:
            self._home[source.name] = box = self._box(
                source.made.layer or source.name.rpartition("/")[0] or source.name
            )
            box.variables.append(source.name)
            box.state = "healthy"
        return self._home[source.name]

    def plot(self, request: Request, step: int, history: History) -> None:
        """Keep this step's loss and norms, at a spacing that doubles whenever a series grows too long."""
        self._plot_updates(step, history)
        last = self._last_step.get(request.stack)
        if last is not None and step - last < self._stride:
            return
        self._last_step[request.stack] = step
        if request.loss is not None and request.stack == next(iter(self._last_step)):
            self._report.losses.append((step, request.loss))
        totals: dict[str, float] = defaultdict(float)
        for source, norm in zip(request.sources, request.norms, strict=True):
            if source.name in self._home:
                name = self._home[source.name].name
                totals[name] = math.hypot(totals[name], norm or 0.0)
        for name, total in totals.items():
            self._boxes[name].norms.append((step, total))
        if any(len(self._boxes[name].norms) > _MOST_POINTS for name in totals):
            self._stride *= 2
            self._report.losses = self._report.losses[::2]
            for box in self._boxes.values():
                box.norms = box.norms[::2] if len(box.norms) > _MOST_POINTS // 2 else box.norms

    def _plot_updates(self, step: int, history: History) -> None:
        """The fastest of each box's sources, leaving out a bias that has only just left zero."""
        speeds: dict[str, float] = {}
        for name, motion in history.motions.items() if history.looked_at == history.steps > 1 else ():
            if name in self._home and (motion.first.any() or len(self._home[name].variables) == 1):
                box = self._home[name].name
                speeds[box] = max(motion.speed, speeds.get(box, 0.0))
        if history.looked_at == history.steps >= _SETTLED_STEPS:
            self._report.has_seen_updates |= any(each.source.key and not each.is_still for each in history.fed)
        for name, speed in speeds.items():
            if len(self._boxes[name].updates) < _MOST_POINTS:
                self._boxes[name].updates.append((step, speed))

    def colour(self) -> None:
        """Mark the boxes that the report's findings starve."""
        starved = {name for finding in self._report.findings for name in finding.variables}
        for box in self._boxes.values():
            if box.variables:
                box.state = "healthy" if starved.isdisjoint(box.variables) else "starved"
        for finding in (*self._report.findings, *self._report.notes):
            if finding.layer not in self._boxes:
                homes = (self._home[name].name for name in finding.variables if name in self._home)
                function = finding.position.function
                fallback = next(homes, "") if finding.cause in ("unused", "not-watched", "integer-dtype") else "loss"
                finding.layer = function if function in self._boxes else fallback
