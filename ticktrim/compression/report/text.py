"""A compression run as plain text."""

from ticktrim.compression.outcome import Outcome
from ticktrim.units import aligned, format_us


def layer_table(outcome: Outcome) -> str:
    """Each layer's width before and after, its precision, and the reason for it."""
    rows = [("layer", "width", "precision", "why")]
    for row in outcome.layers:
        precision = f"{row.precision} int8" if row.precision in ("static", "dynamic") else row.precision or ""
        kind = "ticks" if row.kind == "history" else row.kind
        rows.append((row.layer, f"{row.dense_width} -> {row.width} {kind}", precision, row.reason))
    return aligned(rows)


def summary_text(outcome: Outcome) -> str:
    """A few sentences on latency and fidelity, with any warning."""
    manifest = outcome.manifest
    lines = [
        *outcome.notes,
        f"Tick-latency p99 is {format_us(manifest.model.latency.p99_us)} against a budget of "
        f"{format_us(manifest.budget_us)}, for {manifest.calls} calls at {manifest.rate_hz:g} ticks/s. "
        f"Speed-up {outcome.speedup:.2f}×, fidelity {manifest.model.test_fidelity:.4f} on test rows.",
    ]
    if manifest.model.test_fidelity < manifest.min_fidelity:
        lines.append(
            f"That is below the floor of {manifest.min_fidelity:g}, which held on validation rows: "
            "read the report before you ship it."
        )
    if outcome.recorded:
        lines.append(f"At the data's recorded spacing, p99 is {format_us(outcome.recorded.p99_us)}.")
    return "\n".join(lines)
