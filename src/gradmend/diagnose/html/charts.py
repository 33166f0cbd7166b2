"""Losses, gradient norms and update sizes over the steps."""

import math
from collections.abc import Callable, Container, Iterable, Sequence

from gradmend.diagnose.html.markup import Markup, tag
from gradmend.diagnose.report import Box

Series = Sequence[tuple[int, float]]
_WIDTH, _HEIGHT = 160, 24
_FLOOR = _HEIGHT - 5


def latest(box: Box) -> str:
    """The box's last gradient norm, as text."""
    if not box.norms:
        return "none" if box.state == "starved" else ""
    norm = box.norms[-1][1]
    return "NaN" if math.isnan(norm) else f"{norm:.3g}"


def history(series: Series, steps: range) -> Markup:
    """Sizes over the steps, on a log scale of their own range. A dot is a zero and a bar is NaN or infinity."""
    return _chart(series, steps, _log_scale(size for _, size in series), marks_zeros=True)


def loss(series: Series) -> Markup:
    """On a log scale, unless the loss goes below zero."""
    steps, finite = range(series[0][0], series[-1][0] + 1), [value for _, value in series if math.isfinite(value)]
    if min(finite, default=0.0) >= 0:
        return history(series, steps)
    low, span = min(finite), max(finite) - min(finite) or 1.0
    return _chart(series, steps, lambda value: (value - low) / span, marks_zeros=False)


def _chart(series: Series, steps: range, height: Callable[[float], float], marks_zeros: bool) -> Markup:
    line, zeros, faults = [], [], []
    for step, norm in series:
        x = f"{3 + (_WIDTH - 6) * (step - steps.start) / max(len(steps) - 1, 1):.0f}"
        if not math.isfinite(norm):
            faults.append(f"M{x} 4V{_FLOOR}")
        elif norm == 0 and marks_zeros:
            zeros.append(f"M{x} {_FLOOR}h0")
        else:
            line.append(f"{x} {_FLOOR - 2 - (_FLOOR - 5) * height(norm):.1f}")
    paths = {"line": f"M{' '.join(line)}h0" if line else "", "zeros": "".join(zeros), "faults": "".join(faults)}
    return tag(
        "svg",
        tag("title", _extent(series)),
        (tag("path", d=path, class_=kind) for kind, path in paths.items() if path),
        class_="history",
        viewBox=f"0 0 {_WIDTH} {_HEIGHT}",
    )


def overview(boxes: Sequence[Box], cut_names: Container[str]) -> Markup:
    """Every box as one bar, as tall as its last norm, that links to its row."""
    height = _log_scale(box.norms[-1][1] for box in boxes if box.norms)

    def bar(index: int, box: Box) -> Markup:
        norm = box.norms[-1][1] if box.norms else 0.0
        share = 0.3 + 0.7 * height(norm) if 0 < norm < math.inf else 0.08 if box.state == "plain" else 0.2
        return tag(
            "a",
            tag("i", style=f"height:{share:.0%}"),
            href=f"#box-{index}",
            title=f"{box.name} {latest(box)}".strip(),
            class_=f"{box.state} cut" if box.name in cut_names else box.state,
        )

    return tag("nav", (bar(index, box) for index, box in enumerate(boxes)), aria_label="All layers, in order")


def _log_scale(norms: Iterable[float]) -> Callable[[float], float]:
    """Maps the positive, finite norms into 0..1. It spans at least a factor of ten, so that noise looks flat."""
    logs = [math.log10(norm) for norm in norms if 0 < norm < math.inf] or [0.0]
    middle, span = (min(logs) + max(logs)) / 2, max(max(logs) - min(logs), 1.0)
    return lambda norm: 0.5 + (math.log10(norm) - middle) / span


def _extent(series: Series) -> str:
    finite = [norm for _, norm in series if math.isfinite(norm)]
    return f"from {min(finite):.3g} to {max(finite):.3g}" if finite else "never finite"
