"""The model's flow: a row for each layer, with long uneventful stretches folded away."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import groupby

from gradmend.diagnose.html import charts
from gradmend.diagnose.html.lanes import Row, in_flow_order, lay_out
from gradmend.diagnose.html.markup import Markup, count, tag
from gradmend.diagnose.report import Finding, Report

_HEIGHT, _MIDDLE = 26, 13
_LANE, _MARGIN, _WIDEST = 16, 12, 160
_ALWAYS_OPEN = 40  # rows
_CONTEXT = 4  # rows left open around a cut, a change of state and either end
_SHORTEST_FOLD = 6


def loss(report: Report) -> Markup:
    (first, start), (last, end) = report.losses[0], report.losses[-1]
    caption = f"{start:.4g} at step {first:,}, and {end:.4g} at step {last:,}."
    chart = charts.loss(report.losses)
    return tag("section", tag("h2", "Loss"), tag("div", chart, class_="loss"), tag("p", caption, class_="caption"))


def picture(report: Report) -> Markup:
    cuts: dict[str, list[tuple[int, Finding]]] = {}
    for number, finding in enumerate(report.findings):
        cuts.setdefault(finding.layer, []).append((number, finding))
    boxes = in_flow_order(report.boxes)
    legend = tag(
        "p",
        tag("span", "gets a gradient", class_="key healthy"),
        tag("span", "starved", class_="key starved"),
        tag("span", "has no variables", class_="key plain"),
        tag("span", "cut", class_="key cut"),
        class_="legend",
    )
    return tag(
        "section",
        tag("h2", "Flow, from the inputs to the loss"),
        legend,
        charts.overview(boxes, cuts),
        tag("p", "One bar a layer, as tall as its last gradient norm on a log scale.", class_="caption"),
        _Table(lay_out(boxes), cuts).markup(),
    )


class _Table:
    def __init__(self, rows: Sequence[Row], cuts: Mapping[str, list[tuple[int, Finding]]]) -> None:
        self._rows, self._cuts = rows, cuts
        last_lane = max(lane for row in rows for lane in (row.lane, *row.feeds))
        self._spacing = min(_LANE, _WIDEST / max(last_lane, 1))
        self._width = round(2 * _MARGIN + last_lane * self._spacing)
        steps = [step for row in rows for step, _ in (*row.box.norms, *row.box.updates)]
        self._steps = range(min(steps), max(steps) + 1) if steps else range(0)

    def markup(self) -> Markup:
        steps = f"gradient, steps {self._steps[0]:,}\N{EN DASH}{self._steps[-1]:,}" if self._steps else ""
        titles = (tag("span", title) for title in ("", "layer", steps, "update / weight", "last norm"))
        return tag(
            "div",
            tag("div", titles, class_="row titles"),
            self._stretches(),
            class_="flow",
            style=f"--lanes:{self._width}px",
        )

    def _stretches(self) -> Iterator[Markup]:
        shown = {index + offset for index in self._landmarks() for offset in range(-_CONTEXT, _CONTEXT + 1)}
        for is_shown, group in groupby(range(len(self._rows)), shown.__contains__):
            stretch = list(group)
            if is_shown or len(stretch) < _SHORTEST_FOLD or len(self._rows) <= _ALWAYS_OPEN:
                yield from map(self._row, stretch)
            else:
                yield tag("details", self._summary(stretch), map(self._row, stretch))

    def _landmarks(self) -> Iterator[int]:
        yield from (0, len(self._rows) - 1)
        state = None
        for index, row in enumerate(self._rows):
            changed = row.box.state not in ("plain", state)
            if changed or row.box.name in self._cuts:
                yield index
            if changed:
                state = row.box.state

    def _summary(self, stretch: Sequence[int]) -> Markup:
        boxes = [self._rows[index].box for index in stretch]
        state = next((box.state for box in boxes if box.state != "plain"), "plain")
        words = f"{count(len(boxes), 'more layer')}{'' if state == 'plain' else f', {state}'}"
        return tag(
            "summary",
            self._drawing(self._uprights(self._rows[stretch[0]].entering)),
            tag("span", tag("b", words), f" {boxes[0].name} … {boxes[-1].name}", class_="name"),
            class_=f"row {state}",
        )

    def _row(self, index: int) -> Markup:
        row = self._rows[index]
        cuts = self._cuts.get(row.box.name, [])
        name = tag(
            "span",
            tag("span", row.box.name, title=", ".join(row.box.variables) or row.box.name, class_="text"),
            tag("small", f"also fed by {', '.join(row.loops)}") if row.loops else "",
            (tag("a", _badge(finding), href=f"#finding-{number}", class_="badge") for number, finding in cuts),
            class_="name",
        )
        return tag(
            "div",
            self._drawing(self._edges(row), self._marker(row, bool(cuts))),
            name,
            (charts.history(each, self._steps) if each else tag("span") for each in (row.box.norms, row.box.updates)),
            tag("span", charts.latest(row.box), class_="norm"),
            id=f"box-{index}",
            class_=f"row {row.box.state}{' cut' if cuts else ''}",
        )

    def _x(self, lane: int) -> int:
        return round(_MARGIN + lane * self._spacing)

    def _uprights(self, lanes: Iterable[int]) -> str:
        return "".join(f"M{x} 0V{_HEIGHT}" for x in sorted({self._x(lane) for lane in lanes}))

    def _edges(self, row: Row) -> str:
        x = self._x(row.lane)
        arriving = f"M{x} 0V{_MIDDLE}" if row.lane in row.entering else ""
        leaving = "".join(f"M{x} {_MIDDLE}Q{to} {_MIDDLE} {to} {_HEIGHT}" for to in map(self._x, row.feeds))
        return self._uprights(row.entering - {row.lane}) + arriving + leaving

    def _marker(self, row: Row, is_cut: bool) -> Markup:
        x = self._x(row.lane)
        if is_cut:
            return tag("path", d=f"M{x - 6} {_MIDDLE - 6}l12 12m0 -12l-12 12", class_="cross")
        return tag("circle", cx=x, cy=_MIDDLE, r=3 if row.box.state == "plain" else 5)

    def _drawing(self, edges: str, marker: str = "") -> Markup:
        return tag("svg", tag("path", d=edges), marker, class_="lanes", width=self._width, height=_HEIGHT)


def _badge(finding: Finding) -> str:
    return f"{finding.cause}, line {finding.line}" if finding.line else finding.cause
