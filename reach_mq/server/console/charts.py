"""The geometry of the charts. The template draws it as SVG."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby

from reach_mq.history.figures import Sample, Window
from reach_mq.history.traces import duration

LEFT, RIGHT, TOP, BOTTOM = 54, 392, 10, 140

Values = Sequence[float | None]


@dataclass
class Chart:
    title: str
    paths: list[tuple[str, str, str]]  # the label, the CSS class and the SVG path
    ticks: list[tuple[float, str]]
    tips: list[tuple[float, float, str]]  # where a slot begins, its width, and what it held
    since: str


def of_tasks(series: list[Sample], window: Window) -> list[Chart]:
    return [_throughput(series, window), _latency(series, window)]


def _throughput(series: list[Sample], window: Window) -> Chart:
    ended = [sample.tasks or None for sample in series]
    failed = [sample.failed or None for sample in series]
    title = f"Tasks per {_short(window.width * 1000)}"
    return _chart(title, window, _count, [("ended", "bars", ended), ("unsuccessful", "bars bad", failed)])


def _latency(series: list[Sample], window: Window) -> Chart:
    p95, median = ([sample.quantile(share) for sample in series] for share in (0.95, 0.5))
    return _chart("Latency", window, _short, [("p95", "line warn", p95), ("median", "line", median)])


def backlog(ready: Values, window: Window) -> Chart:
    return _chart("Backlog", window, _count, [("tasks waiting", "line", ready)])


def _chart(
    title: str, window: Window, label: Callable[[float], str], lines: list[tuple[str, str, Values]]
) -> Chart:
    top = _round_up(max((value or 0 for *_, values in lines for value in values), default=0))
    step = (RIGHT - LEFT) / window.slots

    def y(value: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * value / top, 1)

    def path(style: str, values: Values) -> str:
        points = [
            None if value is None else (LEFT + (i + 0.5) * step, y(value)) for i, value in enumerate(values)
        ]
        if style.startswith("bars"):
            return "".join(f"M{x:.1f} {BOTTOM}V{min(to, BOTTOM - 1)}" for x, to in filter(None, points))
        # A gap stays a gap, and a lone point is a dot.
        runs = (filter(None, run) for present, run in groupby(points, bool) if present)
        return "".join("M" + "L".join(f"{x:.1f} {to}" for x, to in run) + "h0" for run in runs)

    tips = []
    for slot in range(window.slots):
        if seen := [
            f"{name}: {label(value)}" for name, _, values in lines if (value := values[slot]) is not None
        ]:
            age = (window.slots - 1 - slot) * window.width
            when = f"{_short(age * 1000)} ago" if age else "now"
            tips.append((round(LEFT + slot * step, 1), round(step, 1), "\n".join([when, *seen])))
    paths = [(name, style, path(style, values)) for name, style, values in lines]
    ticks = [(y(value), label(value)) for value in (0, top / 2, top)]
    return Chart(title, paths, ticks, tips, f"{_short(window.slots * window.width * 1000)} ago")


def _round_up(value: float) -> float:
    """To a number whose half is round too."""
    if value <= 2:
        return 2
    unit = 10.0 ** math.floor(math.log10(value))
    return next(unit * factor for factor in (1, 2, 4, 6, 8, 10) if unit * factor >= value)


def _short(ms: float) -> str:
    return duration(ms).replace(".0 ", " ")


def _count(value: float) -> str:
    return f"{value / 1000:,.0f}k" if value >= 100_000 else f"{value:,.0f}"
