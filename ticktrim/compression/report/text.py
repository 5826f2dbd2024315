"""A compression run as plain text."""

from ticktrim.compression.outcome import Outcome
from ticktrim.compression.outliers import OUTLIER_SIZE
from ticktrim.units import aligned, format_us


def format_rate(rate_hz: float) -> str:
    """To two figures, since a capacity is an estimate."""
    return f"{float(f'{rate_hz:.2g}'):,.0f} ticks/s"


def layer_table(outcome: Outcome) -> str:
    """Each layer's width before and after, its precision, and the reason for it."""
    rows = [("layer", "width", "precision", "why")]
    for row in outcome.layers:
        precision = f"{row.precision} int8" if row.precision in ("static", "dynamic") else row.precision or ""
        kind = "ticks" if row.kind == "history" else row.kind
        rows.append((row.layer, f"{row.dense_width} -> {row.width} {kind}", precision, row.reason))
    return aligned(rows)


def summary_text(outcome: Outcome) -> str:
    """A few sentences on latency, capacity and fidelity, with any warning."""
    manifest = outcome.manifest
    latency = manifest.model.latency
    dense = manifest.dense.latency
    lines = [
        *outcome.notes,
        f"Latency: p50 {format_us(latency.p50_us)} and p99 {format_us(latency.p99_us)}, against "
        f"{format_us(dense.p50_us)} and {format_us(dense.p99_us)} dense, for {manifest.calls} calls at "
        f"{manifest.rate_hz:g} ticks/s. The budget is {format_us(manifest.budget_us)}.",
        f"Capacity: about {format_rate(outcome.capacity_hz)}, against {format_rate(outcome.dense_capacity_hz)} dense. "
        f"The engine does {outcome.speedup:.2f}× less work per tick.",
        f"Fidelity: {manifest.model.test_fidelity:.4f} on the test rows.",
    ]
    if outcome.outlier_fidelity is not None and outcome.outlier_fidelity < manifest.min_fidelity:
        lines.append(
            f"With a value {OUTLIER_SIZE:,} times the usual in the window, it is {outcome.outlier_fidelity:.4f}: "
            "do not trade on signals that the server flags."
        )
    if outcome.recorded:
        lines.append(f"At the data's recorded spacing, p99 is {format_us(outcome.recorded.p99_us)}.")
    return "\n".join(lines)
