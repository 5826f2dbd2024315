"""The figures as tables for docs/benchmarks.md."""

import numpy as np

from benchmarks.peers.load import CLIENTS
from benchmarks.peers.round_trips import PEERS, STREAM, TRITON, WINDOW, Figures, Results
from benchmarks.publish import table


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
        rows.append([f"`ticktrim.{name}`", f"{stubs:.0f}", f"{ours:.0f}", f"{ours / stubs:.2f}×"])
    return table(["client", "stubs, p50 µs", "ours, p50 µs", "ratio"], rows)


def breakdown(parts_us: dict[str, float]) -> str:
    total_us = sum(parts_us.values())
    rows = [[part, f"{us:.1f}", f"{us / total_us:.0%}"] for part, us in {**parts_us, "round trip": total_us}.items()]
    return table(["part", "µs", "share"], rows)


def _titled(name: str, figures: Figures) -> str:
    return name if figures.fidelity is None else f"{name} (fidelity {figures.fidelity:.3f})"


def _percentiles(figures: Figures, client: str) -> str:
    enough = len(figures.times_us[client]) >= 1000
    return " / ".join(f"{figures.percentile(client, p):.0f}" if p < 99.9 or enough else "–" for p in (50, 99, 99.9))
