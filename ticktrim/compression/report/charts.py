"""The charts of `sweep` and of the report. Plain figures, without pyplot's global state."""

import io
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from ticktrim.bundle.manifest import Manifest
from ticktrim.compression.outcome import Curve, Outcome
from ticktrim.units import format_us

INK = "#1c2430"
MUTED = "#667085"
GRID = "#e6e9ee"
BLUE = "#1f5fbf"
RED = "#b42318"
_COLOURS = colormaps["tab10"](np.arange(10))
_STROKES = (("-", "o"), ("--", "s"), ("-.", "^"), (":", "D"))  # tell curves of one colour apart
_LEGEND_ROWS = 22
_LONGEST_NAME = 32
_SMALLEST_LOSS = 1e-4  # the fidelity axis is logarithmic in 1 − fidelity down to this, and linear below
_LEAST_SHOWN_LOSS = 0.01  # a fidelity axis always reaches down this far
# The axes of latency and speed-up are logarithmic, so these are ratios.
_LEFT_MARGIN = 1.3
_RIGHT_MARGIN = 1.4  # leaves room for a name
_NARROW_RANGE = 30  # an axis that spans less gets more marks


def curves_chart(curves: Sequence[Curve], kept: dict[str, int] | None = None) -> Figure:
    """Every curve on one chart, with accuracy below where there are labels. Rings mark the `kept` widths."""
    points = [point for curve in curves for point in curve.points]
    labelled = any(point.accuracy is not None for point in points)
    legend_columns = max(1, math.ceil(len(curves) / _LEGEND_ROWS))
    figure = Figure(figsize=(7 + 2.6 * legend_columns, 6.6 if labelled else 4.8), dpi=130, layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[5, 2]) if labelled else [figure.subplots()]
    lines: list[Line2D] = []
    for index, curve in enumerate(curves):
        style = _curve_style(curve, index)
        ratios = [point.ratio for point in curve.points]
        losses = [_loss(point.fidelity) for point in curve.points]
        lines += panels[0].plot(ratios, losses, **style)
        if labelled:
            panels[1].plot(ratios, np.array([point.accuracy for point in curve.points], float), **style)
        if kept and kept.get(curve.layer, curve.dense_width) < curve.dense_width:
            ratio = 1 - kept[curve.layer] / curve.dense_width
            log_losses = np.log(np.add(losses, _SMALLEST_LOSS))  # so that the ring lies on the line as it is drawn
            loss = np.exp(np.interp(ratio, ratios, log_losses)) - _SMALLEST_LOSS
            panels[0].plot(ratio, loss, "o", markersize=10, fillstyle="none", color=style["color"], markeredgewidth=1.6)
    _fidelity_axis(panels[0], max((_loss(point.fidelity) for point in points), default=1))
    if labelled:
        _style_axes(panels[1], "accuracy")
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[-1].set_xticks(np.arange(10) / 10)
    panels[-1].set_xlabel("share removed from one layer, the others dense", color=MUTED)
    if curves:
        # Lines and labels are passed by hand, or matplotlib would drop names that start with an underscore.
        labels = [_legend_entry(curve) for curve in curves]
        legend = figure.legend(
            lines, labels, loc="outside right upper", ncols=legend_columns, frameon=False, fontsize=9, handlelength=3
        )
        for text in legend.get_texts():
            text.set(parse_math=False, color=INK)
    return figure


def _curve_style(curve: Curve, index: int) -> dict[str, Any]:
    stroke, marker = _STROKES[index // len(_COLOURS) % len(_STROKES)]
    colour = INK if curve.kind == "history" else _COLOURS[index % len(_COLOURS)]
    return {"color": colour, "linestyle": stroke, "marker": marker, "markersize": 3.2, "linewidth": 1.4}


def ladder_chart(manifest: Manifest) -> Figure:
    """Test fidelity against latency for every rung, with the budget and the fidelity floor."""
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    axes = figure.subplots()
    rungs = (manifest.dense, *manifest.ladder)
    p50s_us = [rung.latency.p50_us for rung in rungs]
    p99s_us = [rung.latency.p99_us for rung in rungs]
    losses = [_loss(rung.test_fidelity) for rung in rungs]
    axes.hlines(losses, p50s_us, p99s_us, color=BLUE, linewidth=1.2, zorder=1.5)
    axes.plot(p50s_us, losses, "|", color=BLUE, markersize=8, markeredgewidth=1.4)
    _mark_rungs(axes, manifest)
    _mark_limits(axes, manifest)
    _fidelity_axis(axes, max(_loss(manifest.min_fidelity), *losses))
    _log_axis(axes, [manifest.budget_us, *p50s_us, *p99s_us], lambda time_us: format_us(time_us).replace(".0 ", " "))
    axes.set_xlabel(f"tick latency, from p50 to p99, at {manifest.rate_hz:,g} ticks/s", color=MUTED)
    return figure


def _mark_rungs(axes: Axes, manifest: Manifest) -> None:
    """A named point at each model's p99."""
    points = [(rung.latency.p99_us, _loss(rung.test_fidelity)) for rung in manifest.ladder]
    chosen = points[manifest.chosen]
    dense = (manifest.dense.latency.p99_us, 0.0)
    axes.plot(*zip(*points, strict=True), "o", color=BLUE, markerfacecolor="white")
    axes.plot(*chosen, "o", color=BLUE, markersize=10)
    axes.plot(*dense, "s", color=INK)
    # Where points coincide, the last name is the one shown.
    names = {dense: "dense", **{point: f"rung {index}" for index, point in enumerate(points)}, chosen: "chosen"}
    for point, name in names.items():
        axes.annotate(name, point, (9, 0), textcoords="offset points", va="center", color=INK, fontsize=9)


def _mark_limits(axes: Axes, manifest: Manifest) -> None:
    """Dashed lines at the budget and the fidelity floor."""
    floor = _loss(manifest.min_fidelity)
    line: dict[str, Any] = {"color": RED, "linestyle": "--", "linewidth": 1}
    note: dict[str, Any] = {"textcoords": "offset points", "color": RED, "fontsize": 9}
    axes.axvline(manifest.budget_us, **line)
    axes.annotate("budget", (manifest.budget_us, 1), (4, -11), xycoords=("data", "axes fraction"), **note)
    axes.axhline(floor, **line)
    axes.annotate("fidelity floor", (1, floor), (0, 4), xycoords=("axes fraction", "data"), ha="right", **note)


def _log_axis(axes: Axes, values: Sequence[float], label: Callable[[float], str]) -> None:
    low = min(values) / _LEFT_MARGIN
    high = max(values) * _RIGHT_MARGIN
    axes.set(xscale="log", xlim=(low, high))
    marks = (1, 1.5, 2, 3, 5, 7) if high < _NARROW_RANGE * low else (1, 2, 5)
    axes.xaxis.set_major_locator(LogLocator(subs=marks))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda value, _: label(value)))


def trade_off_chart(outcome: Outcome) -> Figure:
    """Validation fidelity against speed-up: a line through the refitted models, and the bundle's rungs."""
    manifest = outcome.manifest
    figure = Figure(figsize=(9.6, 3.8), layout="constrained")
    axes = figure.subplots()
    speedups = [point.speedup for point in outcome.trade_off]
    losses = [_loss(point.fidelity) for point in outcome.trade_off]
    axes.plot(speedups, losses, "o-", color=MUTED, markersize=3.5, linewidth=1.2, label="refitted only")
    rungs = [(manifest.dense.latency.work_us / rung.latency.work_us, _loss(rung.fidelity)) for rung in manifest.ladder]
    rungs[manifest.chosen] = (outcome.speedup, _loss(manifest.model.fidelity))
    axes.plot(*zip(*rungs, strict=True), "o", color=BLUE, markerfacecolor="white", label="rungs")
    axes.plot(*rungs[manifest.chosen], "o", color=BLUE, markersize=10, label="chosen")
    floor = _loss(manifest.min_fidelity)
    axes.axhline(floor, color=RED, linestyle="--", linewidth=1, label="fidelity floor")
    _fidelity_axis(axes, max(floor, *losses))
    _log_axis(axes, [1.0, *speedups, *(speedup for speedup, _ in rungs)], lambda speedup: f"{speedup:g}×")
    axes.set_xlabel("speed-up: the dense model's work per tick over this model's", color=MUTED)
    axes.legend(loc="upper right", frameon=False, fontsize=9, labelcolor=INK)
    return figure


def stretches_chart(stretches: Sequence[float], floor: float) -> Figure:
    """Fidelity over consecutive parts of the test rows."""
    figure = Figure(figsize=(9.6, 2.2), layout="constrained")
    axes = figure.subplots()
    values = 1 - np.array([_loss(value) for value in stretches])
    axes.stairs(values, np.linspace(0, 1, len(values) + 1), baseline=None, color=BLUE, linewidth=1.8)
    axes.axhline(floor, color=RED, linestyle="--", linewidth=1)
    lowest = min(floor, values.min())
    margin = 0.08 * max(1 - lowest, _LEAST_SHOWN_LOSS)
    axes.set(xlim=(0, 1), ylim=(lowest - margin, 1 + margin))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("test rows, oldest first", color=MUTED)
    _style_axes(axes, "fidelity")
    return figure


def svg(figure: Figure) -> str:
    """The figure as an element for a page. Its text stays text, so that a browser can search it."""
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ticktrim"}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    text = buffer.getvalue()
    return text[text.index("<svg") :]


def _loss(fidelity: float) -> float:
    """1 − fidelity. Anything worse than a constant is drawn at the axis's end."""
    return min(max(1 - fidelity, 0.0), 1.0)


def _legend_entry(curve: Curve) -> str:
    name = curve.layer if len(curve.layer) <= _LONGEST_NAME else "…" + curve.layer[1 - _LONGEST_NAME :]
    return f"{name} ({curve.dense_width} {'ticks' if curve.kind == 'history' else curve.kind})"


def _fidelity_axis(axes: Axes, worst_loss: float) -> None:
    """A logarithmic axis: the fidelities that matter, 0.9 to 0.999, would fill only a tenth of a linear one."""
    axes.set_yscale("symlog", linthresh=_SMALLEST_LOSS, linscale=0.3)
    losses = [0, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1]
    axes.set_yticks(losses, [f"{1 - loss:g}" for loss in losses])
    axes.set_ylim(max(worst_loss, _LEAST_SHOWN_LOSS) * 1.6, -_SMALLEST_LOSS)
    axes.yaxis.set_minor_locator(NullLocator())
    _style_axes(axes, "fidelity")


def _style_axes(axes: Axes, quantity: str) -> None:
    axes.set_ylabel(quantity, color=MUTED)
    axes.grid(color=GRID, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, labelcolor=MUTED, labelsize=9)
    axes.spines[:].set_visible(False)
