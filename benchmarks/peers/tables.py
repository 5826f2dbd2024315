"""The figures as the tables of docs/performance.md."""

import numpy as np

from benchmarks.peers.load import CLIENTS
from benchmarks.peers.round_trips import COMPRESSED, ECHO, PEERS, STREAM, TRITON, WINDOW, Figures, Results
from benchmarks.publish import table

# Percentile, our contender, and how many times lower than Triton's on the dense model it should be.
TARGETS = [
    (99, STREAM, {"deeplob": 4, "LSTM A": 2, "LSTM B": 4}),
    (50, STREAM, {"deeplob": 5, "LSTM A": 3.5, "LSTM B": 15}),
    (99, COMPRESSED["stream"], {"deeplob": 6, "lstm": 3}),
]
ECHO_TARGET = 1.15


def verdict(met: bool) -> str:
    return "met" if met else "**missed**"


def targets(results: dict[str, Results]) -> str:
    rows = []
    for percent, ours, factors in TARGETS:
        for model in (model for model in factors if model in results):
            figures = results[model].figures
            ratios = [figures[TRITON].percentile(c, percent) / figures[ours].percentile(c, percent) for c in CLIENTS]
            cells = [f"{ratio:.1f}× {verdict(ratio >= factors[model])}" for ratio in ratios]
            what = "dense" if ours == STREAM else f"compressed (fidelity {figures[ours].fidelity:.3f})"
            rows.append([f"p{percent} against Triton", f"{model}, {what}", f"{factors[model]}× lower", *cells])
    for model, result in results.items():
        if ours := result.figures.get(COMPRESSED["stream"]):
            ratios = [ours.percentile(c, 50) / result.figures[ECHO].percentile(c, 50) for c in CLIENTS]
            cells = [f"{ratio:.2f}× {verdict(ratio <= ECHO_TARGET)}" for ratio in ratios]
            what = f"{model}, compressed (fidelity {ours.fidelity:.3f})"
            rows.append(["p50 against a bare echo", what, f"at most {ECHO_TARGET}×", *cells])
    return table(["round trip", "model", "target", *(f"{client} client" for client in CLIENTS)], rows)


def servers(results: dict[str, Results]) -> str:
    header = ["server", *(f"{client} client: p50 / p99 / p99.9" for client in CLIENTS), "most ticks/s", "MB"]
    sections = []
    for model, result in results.items():
        rows = [
            [
                _titled(name, it),
                *(_percentiles(it, c) for c in CLIENTS),
                f"{it.sustained_hz:,.0f}",
                f"{it.memory_mb:.0f}",
            ]
            for name, it in result.figures.items()
        ]
        rows.insert(1, ["floor of a native Triton", f"{result.native_floor_us:.0f}", "", "", ""])
        counts = " and ".join(f"{len(times):,}" for times in result.figures[TRITON].times_us.values())
        sections.append(
            f"**{model}** at {result.rate_hz:,.0f} ticks/s; {counts} ticks per server.\n\n{table(header, rows)}"
        )
    return "\n\n".join(sections)


def effects(results: dict[str, Results]) -> str:
    steps = {"streaming alone": STREAM, "compression alone": COMPRESSED["window"], "both": COMPRESSED["stream"]}
    rows = []
    for model, result in results.items():
        base = result.figures[WINDOW]
        for step, name in steps.items():
            if it := result.figures.get(name):
                gains = [base.percentile("C++", p) / it.percentile("C++", p) for p in (50, 99)]
                gains.append(it.sustained_hz / base.sustained_hz)
                kept = "same signals" if it.fidelity is None else f"{it.fidelity:.3f}"
                rows.append([model, step, kept, *(f"{gain:.1f}×" for gain in gains)])
    return table(["model", "step", "fidelity", "p50 lower", "p99 lower", "rate higher"], rows)


def losses(results: dict[str, Results]) -> str:
    measures = {  # each is signed so that less is better
        "p50 µs": lambda it: it.percentile("C++", 50),
        "p99 µs": lambda it: it.percentile("C++", 99),
        "most ticks/s": lambda it: -it.sustained_hz,
        "MB": lambda it: it.memory_mb,
    }
    rows = []
    for model, result in results.items():
        for name in (WINDOW, STREAM):
            cells = []
            for cost in measures.values():
                best, peer = min((cost(result.figures[peer]), peer) for peer in PEERS)
                ours = cost(result.figures[name])
                cells.append(f"{abs(ours):,.0f} against {abs(best):,.0f} ({peer.split()[0]})" if ours > best else "")
            rows += [[model, name.split()[1], *cells]] if any(cells) else []
    return table(["model", "calls", *measures], rows)


def in_process(results: dict[str, dict[str, list[float]]]) -> str:
    rows = [
        [model, *(" / ".join(f"{p:.0f}" for p in np.percentile(times, [50, 99])) for times in result.values())]
        for model, result in results.items()
    ]
    return table(["p50 / p99 µs", *next(iter(results.values()))], rows)


def clients(results: dict[str, tuple[list[float], list[float]]]) -> str:
    rows = []
    for name, times_us in results.items():
        stubs, ours = map(np.median, times_us)
        rows.append(
            [f"`ticktrim.{name}`", f"{stubs:.0f}", f"{ours:.0f}", f"{ours / stubs:.2f}× {verdict(ours <= stubs)}"]
        )
    return table(["client", "stubs, p50 µs", "ours, p50 µs", "target: no slower"], rows)


def breakdown(parts_us: dict[str, float]) -> str:
    total_us = sum(parts_us.values())
    rows = [[part, f"{us:.1f}", f"{us / total_us:.0%}"] for part, us in {**parts_us, "round trip": total_us}.items()]
    return table(["part", "µs", "share"], rows)


def _titled(name: str, figures: Figures) -> str:
    return name if figures.fidelity is None else f"{name} (fidelity {figures.fidelity:.3f})"


def _percentiles(figures: Figures, client: str) -> str:
    enough = len(figures.times_us[client]) >= 1000
    return " / ".join(f"{figures.percentile(client, p):.0f}" if p < 99.9 or enough else "–" for p in (50, 99, 99.9))
