"""The charts of `sweep` and of the report. Plain figures, without pyplot's global state."""

import io
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, LogLocator, NullLocator, PercentFormatter

from ticktrim.bundle.manifest import Manifest
from ticktrim.compression.outcome import Curve
from ticktrim.units import format_us

INK, MUTED, GRID, BLUE, RED = "#1c2430", "#667085", "#e6e9ee", "#1f5fbf", "#b42318"
_COLOURS = colormaps["tab10"](np.arange(10))
_STROKES = (("-", "o"), ("--", "s"), ("-.", "^"), (":", "D"))  # tell curves of one colour apart
_LEGEND_ROWS = 22
_LONGEST_NAME = 32
_SMALLEST_LOSS = 1e-4  # the fidelity axis is logarithmic in 1 − fidelity down to this, and linear below


def curves_chart(curves: Sequence[Curve], kept: dict[str, int] | None = None) -> Figure:
    """Every curve on one chart, with accuracy below where there are labels. Rings mark the `kept` widths."""
    labelled = any(point.accuracy is not None for curve in curves for point in curve.points)
    columns = max(1, math.ceil(len(curves) / _LEGEND_ROWS))
    figure = Figure(figsize=(7 + 2.6 * columns, 6.6 if labelled else 4.8), dpi=130, layout="constrained")
    panels = figure.subplots(2, sharex=True, height_ratios=[5, 2]) if labelled else [figure.subplots()]
    for index, curve in enumerate(curves):
        stroke, marker = _STROKES[index // len(_COLOURS) % len(_STROKES)]
        colour = INK if curve.kind == "history" else _COLOURS[index % len(_COLOURS)]
        style: dict[str, Any] = {
            "color": colour,
            "linestyle": stroke,
            "marker": marker,
            "markersize": 3.2,
            "linewidth": 1.4,
        }
        ratios = [point.ratio for point in curve.points]
        losses = [_loss(point.fidelity) for point in curve.points]
        panels[0].plot(ratios, losses, **style)
        if labelled:
            panels[1].plot(ratios, np.array([point.accuracy for point in curve.points], float), **style)
        if kept and kept.get(curve.layer, curve.dense_width) < curve.dense_width:
            ratio = 1 - kept[curve.layer] / curve.dense_width
            loss = np.exp(np.interp(ratio, ratios, np.log(np.add(losses, _SMALLEST_LOSS)))) - _SMALLEST_LOSS
            panels[0].plot(ratio, loss, "o", markersize=10, fillstyle="none", color=colour, markeredgewidth=1.6)
    _fidelity_axis(panels[0], max((_loss(p.fidelity) for curve in curves for p in curve.points), default=1))
    if labelled:
        _plain(panels[1], "accuracy")
        panels[1].yaxis.set_major_formatter(PercentFormatter(1))
    panels[-1].xaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    panels[-1].set_xticks(np.arange(10) / 10)
    panels[-1].set_xlabel("share removed from one layer, the others dense", color=MUTED)
    if curves:
        # Handles are passed by hand, or matplotlib would drop names that start with an underscore.
        handles = [line for line in panels[0].lines if line.get_fillstyle() != "none"]
        labels = [_legend_entry(curve) for curve in curves]
        legend = figure.legend(
            handles,
            labels,
            loc="outside right upper",
            ncols=columns,
            frameon=False,
            fontsize=9,
            handlelength=3,
        )
        for text in legend.get_texts():
            text.set(parse_math=False, color=INK)
    return figure


def ladder_chart(manifest: Manifest) -> Figure:
    """Test fidelity against latency for every rung, with the budget and the fidelity floor."""
    figure = Figure(figsize=(9.6, 3.6), layout="constrained")
    axes = figure.subplots()
    points = [(rung.latency.p99_us, _loss(rung.test_fidelity)) for rung in manifest.ladder]
    rungs = (manifest.dense, *manifest.ladder)
    medians_us = [rung.latency.p50_us for rung in rungs]
    losses = [_loss(rung.test_fidelity) for rung in rungs]
    axes.hlines(losses, medians_us, [rung.latency.p99_us for rung in rungs], color=BLUE, linewidth=1.2, zorder=1.5)
    axes.plot(medians_us, losses, "|", color=BLUE, markersize=8, markeredgewidth=1.4)
    axes.plot(*zip(*points, strict=True), "o", color=BLUE, markerfacecolor="white")
    axes.plot(*points[manifest.chosen], "o", color=BLUE, markersize=10)
    names = {point: f"rung {index}" for index, point in enumerate(points)}
    names[points[manifest.chosen]] = "chosen"
    dense = (manifest.dense.latency.p99_us, 0.0)
    axes.plot(*dense, "s", color=INK)
    for point, name in ({dense: "dense"} | names).items():
        axes.annotate(name, point, (9, 0), textcoords="offset points", va="center", color=INK, fontsize=9)
    floor = _loss(manifest.min_fidelity)
    limit: dict[str, Any] = {"color": RED, "linestyle": "--", "linewidth": 1}
    note: dict[str, Any] = {"textcoords": "offset points", "color": RED, "fontsize": 9}
    axes.axvline(manifest.budget_us, **limit)
    axes.annotate("budget", (manifest.budget_us, 1), (4, -11), xycoords=("data", "axes fraction"), **note)
    axes.axhline(floor, **limit)
    axes.annotate("fidelity floor", (1, floor), (0, 4), xycoords=("axes fraction", "data"), ha="right", **note)
    _fidelity_axis(axes, max(floor, *(loss for _, loss in points)))
    times_us = [manifest.budget_us, dense[0], *medians_us, *(time_us for time_us, _ in points)]
    low_us, high_us = min(times_us) / 1.3, max(times_us) * 1.4
    axes.set(xscale="log", xlim=(low_us, high_us))
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 1.5, 2, 3, 5, 7) if high_us < 30 * low_us else (1, 2, 5)))
    axes.xaxis.set_minor_locator(NullLocator())
    axes.xaxis.set_major_formatter(FuncFormatter(lambda time_us, _: format_us(time_us).replace(".0 ", " ")))
    axes.set_xlabel(f"tick latency, from p50 to p99, at {manifest.rate_hz:,g} ticks/s", color=MUTED)
    return figure


def stretches_chart(stretches: Sequence[float], floor: float) -> Figure:
    """Fidelity over consecutive parts of the test rows."""
    figure = Figure(figsize=(9.6, 2.2), layout="constrained")
    axes = figure.subplots()
    values = 1 - np.array([_loss(value) for value in stretches])
    axes.stairs(values, np.linspace(0, 1, len(values) + 1), baseline=None, color=BLUE, linewidth=1.8)
    axes.axhline(floor, color=RED, linestyle="--", linewidth=1)
    margin = 0.08 * max(1 - min(floor, values.min()), 0.01)
    axes.set(xlim=(0, 1), ylim=(min(floor, values.min()) - margin, 1 + margin))
    axes.xaxis.set_major_formatter(PercentFormatter(1))
    axes.set_xlabel("test rows, oldest first", color=MUTED)
    _plain(axes, "fidelity")
    return figure


def svg(figure: Figure) -> str:
    """The figure as an element for a page. Its text stays text, so that a browser can search it."""
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "ticktrim"}):
        figure.savefig(buffer, format="svg", metadata=dict.fromkeys(("Date", "Creator", "Format", "Type")))
    text = buffer.getvalue()
    return text[text.index("<svg") :]


def _loss(fidelity: float) -> float:
    """Anything worse than a constant is drawn at the axis's end."""
    return min(max(1 - fidelity, 0.0), 1.0)


def _legend_entry(curve: Curve) -> str:
    name = curve.layer if len(curve.layer) <= _LONGEST_NAME else "…" + curve.layer[1 - _LONGEST_NAME :]
    return f"{name} ({curve.dense_width} {'ticks' if curve.kind == 'history' else curve.kind})"


def _fidelity_axis(axes: Axes, worst_loss: float) -> None:
    """Choices are made between 0.9 and 0.999, which a linear axis would press into its top tenth."""
    axes.set_yscale("symlog", linthresh=_SMALLEST_LOSS, linscale=0.3)
    losses = [0, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1]
    axes.set_yticks(losses, [f"{1 - loss:g}" for loss in losses])
    axes.set_ylim(max(worst_loss, 0.01) * 1.6, -_SMALLEST_LOSS)
    axes.yaxis.set_minor_locator(NullLocator())
    _plain(axes, "fidelity")


def _plain(axes: Axes, quantity: str) -> None:
    axes.set_ylabel(quantity, color=MUTED)
    axes.grid(color=GRID, linewidth=0.8)
    axes.set_axisbelow(True)
    axes.tick_params(length=0, labelcolor=MUTED, labelsize=9)
    axes.spines[:].set_visible(False)
