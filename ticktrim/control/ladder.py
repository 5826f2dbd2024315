"""A bundle's ladder, as the loop reads it."""

from dataclasses import replace
from statistics import median

import numpy as np

from ticktrim.bundle.manifest import Latency, Manifest, Rung


def usable_rungs(manifest: Manifest) -> list[Rung]:
    """The chosen model, then the faster ones. The slower ones are for `pin`: the engineer chose against them.

    A bundle of release 0.1.0 may hold a rung that was below the floor on the test rows.
    """
    faster = manifest.ladder[manifest.chosen + 1 :]
    floor = manifest.min_fidelity
    return [manifest.model, *(rung for rung in faster if min(rung.fidelity, rung.test_fidelity) >= floor)]


def with_clipped_tails(manifest: Manifest) -> Manifest:
    """One noisy moment in `compress` inflates a rung's p99, which would bar that rung for ever.

    So each p99 is capped at its p50 times the ladder's median p99/p50, and all figures are put in the ladder's order.
    """
    measured = [rung.latency for rung in manifest.ladder]
    tail = median(latency.p99_us / latency.p50_us for latency in measured)
    rows = [(latency.p50_us, min(latency.p99_us, tail * latency.p50_us), latency.work_us) for latency in measured]
    figures = np.sort(rows, axis=0)[::-1].tolist()
    ladder = (replace(rung, latency=Latency(*row)) for rung, row in zip(manifest.ladder, figures, strict=True))
    return replace(manifest, ladder=tuple(ladder))


def is_faster(rung: Rung, other: Rung) -> bool:
    """By p99 and work together: two streamed models may have the same p99, and differ only in their catch-up."""
    return rung.latency.p99_us * rung.latency.work_us < other.latency.p99_us * other.latency.work_us
