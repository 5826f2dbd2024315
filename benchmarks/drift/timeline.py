"""The README's chart: p99 through a spell of contention, and which model answered."""

import itertools

import numpy as np
from matplotlib.figure import Figure

from ticktrim.compression.report.charts import BLUE, GRID, INK, MUTED, RED

NAMES = {"step": "faster rung", "climb": "slower rung", "undo": "earlier rung", "adopt": "re-pruned"}
COLOURS = {"original": "#c9d8f0", "re-pruned": "#c5e5cf"}


def plot(traffic, budget_us, contention_s, swaps, manifest):
    zero_s, stop_s = contention_s
    figure = Figure(figsize=(9, 3.9), dpi=140, layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=[6, 1])
    edges_s = np.arange(np.ceil(traffic.at_s[0] - zero_s), traffic.at_s[-1] - zero_s)
    p99_us = [traffic.p99_us(zero_s + start, zero_s + stop) for start, stop in itertools.pairwise(edges_s)]
    highest_us = 1.2 * max(np.percentile(p99_us, 98), budget_us)
    top.axvspan(0, stop_s - zero_s, color=GRID, alpha=0.7, linewidth=0)
    top.text((stop_s - zero_s) / 2, 0.94 * highest_us, "another process shares the core", ha="center", color=MUTED)
    top.stairs(p99_us, edges_s, baseline=None, color=BLUE, linewidth=1.8)
    top.axhline(budget_us, color=RED, linewidth=1, linestyle="--")
    top.annotate("budget", (edges_s[0], budget_us), (4, 4), textcoords="offset points", color=RED)
    top.set(ylim=(0, highest_us), xlim=edges_s[[0, -1]], ylabel="tick-latency p99 of each second, µs")
    top.set_title("Holding the budget: an LSTM answers 500 window calls a second", loc="left", color=INK)

    starts_s = [edges_s[0], *(swap.at_s - zero_s for swap in swaps), edges_s[-1]]
    names = ["original", *("original" if s.version == manifest.model.version else NAMES[s.action] for s in swaps)]
    for name, (start_s, end_s) in zip(names, itertools.pairwise(starts_s), strict=True):
        bottom.axvspan(start_s, end_s, facecolor=COLOURS.get(name, "#f6dfb8"), edgecolor="white", linewidth=2)
        if (end_s - start_s) / (edges_s[-1] - edges_s[0]) > 0.008 * len(name):
            bottom.text((start_s + end_s) / 2, 0.45, name, ha="center", va="center", color=INK, fontsize=9)
    for start_s in starts_s[1:-1]:
        top.axvline(start_s, ymax=0.9, color=MUTED, linewidth=0.6, linestyle=":")
    bottom.set(yticks=[], ylabel="model", xlabel="seconds since the contention began")
    top.spines[["top", "right"]].set_visible(False)
    bottom.spines[:].set_visible(False)
    return figure
