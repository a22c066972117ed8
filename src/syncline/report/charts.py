"""The geometry of a line chart. However long the run, a line has a bounded number of points."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from syncline.report.history import Curve

# The plot's edges, within an SVG of 360 by 190.
LEFT, RIGHT, TOP, BOTTOM = 46, 348, 8, 168
_MOST_POINTS, _MOST_DOTS = 120, 12
_LARGEST = 1e300  # so that a range can't overflow


@dataclass(frozen=True)
class Line:
    run: int
    points: str
    band: str  # outlines the extremes, where a point stands for several steps
    dots: list[tuple[str, str]]
    readings: str  # "step:value" for each point


@dataclass(frozen=True)
class Chart:
    title: str
    metric: str
    lines: list[Line]
    x_ticks: list[tuple[str, str]]  # position, label
    y_ticks: list[tuple[str, str]]


@dataclass(frozen=True)
class _Bucket:
    step: int
    mean: float
    low: float
    high: float


def chart(
    title: str, metric: str, curves: Sequence[Curve], last_step: int, deviations: Sequence[Curve] = ()
) -> Chart:
    """One curve for each run, which may be empty. At least one is not. `deviations` make the bands, if given."""
    runs = {run: _buckets(curve) for run, curve in enumerate(curves) if curve}
    for run in runs if deviations else ():
        pairs = zip(runs[run], _buckets(deviations[run]), strict=True)
        runs[run] = [_Bucket(b.step, b.mean, b.mean - d.mean, b.mean + d.mean) for b, d in pairs]
    buckets = [bucket for run in runs.values() for bucket in run]
    levels = _levels(min(b.low for b in buckets), max(b.high for b in buckets))
    last_step = max(1, last_step)

    def x(step: float) -> str:
        return f"{LEFT + (RIGHT - LEFT) * step / last_step:.1f}"

    def y(value: float) -> str:
        return f"{BOTTOM - (BOTTOM - TOP) * ((value - levels[0]) / (levels[-1] - levels[0])):.1f}"

    lines = []
    for run, own in runs.items():
        points = [(x(b.step), y(b.mean)) for b in own]
        outline = [(x(b.step), y(b.high)) for b in own] + [(x(b.step), y(b.low)) for b in reversed(own)]
        band = _joined(outline) if deviations or len(own) < len(curves[run]) else ""
        readings = " ".join(f"{b.step}:{figure(b.mean)}" for b in own)
        lines.append(Line(run, _joined(points), band, points if len(own) <= _MOST_DOTS else [], readings))
    steps = range(0, last_step + 1, max(1, int(_round_up(last_step / 5))))
    x_ticks, y_ticks = [(x(step), _short(step)) for step in steps], [(y(v), _short(v)) for v in levels]
    return Chart(title, metric, lines, x_ticks, y_ticks)


def figure(value: float) -> str:
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else _tidy(f"{value:.3g}")


def _short(value: float) -> str:
    for size, suffix in ((1e9, "G"), (1e6, "M"), (1e3, "k")):
        if size <= abs(value) < size * 1000:
            return f"{value / size:.4g}{suffix}"
    if abs(value) < 1e-3:  # the zeros wouldn't fit beside the axis
        return _tidy(re.sub(r"\.?0*e", "e", f"{value:.3e}"))
    return _tidy(f"{value:.4g}")


def _tidy(number: str) -> str:
    return number.replace("e-0", "e-").replace("e+", "e") if float(number) else "0"


def _buckets(curve: Curve) -> list[_Bucket]:
    size, buckets = math.ceil(len(curve) / _MOST_POINTS), []
    for start in range(0, len(curve), size):
        part = curve[start : start + size]
        values = [max(-_LARGEST, min(_LARGEST, value)) for _, value in part]
        buckets.append(_Bucket(part[len(part) // 2][0], sum(values) / len(part), min(values), max(values)))
    return buckets


def _levels(low: float, high: float) -> list[float]:
    """Round values, evenly spaced, that cover the range and that four digits can tell apart."""
    size = max(abs(low), abs(high))
    if size < 1 / _LARGEST:
        return [0, 0.5, 1]
    if low == high:
        low, high = min(0, low), max(0, high)
    elif high - low < size / 100:
        low, high = low - size / 100, high + size / 100
    gap = _round_up((high - low) / 5)
    return [gap * index for index in range(math.floor(low / gap), math.ceil(high / gap) + 1)]


def _round_up(value: float) -> float:
    """To 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(value))
    return next(power * factor for factor in (1, 2, 5, 10) if power * factor >= value * (1 - 1e-9))


def _joined(points: Sequence[tuple[str, str]]) -> str:
    return " ".join(map(",".join, points))
