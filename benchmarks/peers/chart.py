"""The round trips as one picture."""

from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator, NullFormatter, StrMethodFormatter

from benchmarks.peers.round_trips import COMPRESSED, PEERS, STREAM, WINDOW, Results

_SHOWN = {**dict.fromkeys(PEERS, "#777777"), WINDOW: "#6aa6d8", STREAM: "#1565b0", COMPRESSED["stream"]: "#d9641e"}


def draw(results: dict[str, Results], path: Path) -> None:
    shown = {model: [name for name in _SHOWN if name in result.figures] for model, result in results.items()}
    heights = [len(names) for names in shown.values()]
    figure = Figure(figsize=(9, 1 + 0.3 * sum(heights)), layout="constrained")
    panels = figure.subplots(len(results), sharex=True, squeeze=False, height_ratios=heights)[:, 0]
    for panel, (model, result) in zip(panels, results.items(), strict=True):
        labels = []
        for row, name in enumerate(shown[model]):
            figures, colour = result.figures[name], _SHOWN[name]
            p50, p99 = (figures.percentile("C++", percent) for percent in (50, 99))
            panel.plot([p50, p99], [row, row], color=colour, marker="|", markersize=8)
            panel.plot(p50, row, "o", color=colour)
            for time_us, shift, side in ((p50, -7, "right"), (p99, 5, "left")):
                panel.annotate(
                    f"{time_us:,.0f}",
                    (time_us, row),
                    (shift, 0),
                    textcoords="offset points",
                    ha=side,
                    va="center",
                    size=8,
                )
            labels.append(name if figures.fidelity is None else f"and compressed (fidelity {figures.fidelity:.3f})")
        panel.set_yticks(range(len(labels)), labels, size=9)
        panel.set(xscale="log", ylim=(len(labels) - 0.4, -0.6))
        panel.set_title(f"{model}, {result.rate_hz:,.0f} ticks/s", loc="left", size=10, weight="bold")
        panel.margins(x=0.08)
        panel.grid(axis="x", color="#e8e8e8")
        panel.tick_params(which="both", length=0)
        panel.spines[:].set_visible(False)
    panels[-1].xaxis.set(
        major_locator=LogLocator(subs=(1, 2, 5)),
        major_formatter=StrMethodFormatter("{x:,.0f}"),
        minor_formatter=NullFormatter(),
    )
    panels[-1].set_xlabel("gRPC round trip in µs, C++ client, from p50 (dot) to p99")
    figure.savefig(path, dpi=110)
