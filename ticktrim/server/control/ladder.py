"""A bundle's ladder, as the loop reads it."""

from dataclasses import astuple, replace

from ticktrim.bundle.manifest import Latency, Manifest, Rung


def usable_rungs(manifest: Manifest) -> list[Rung]:
    """The chosen model, then the faster ones. The slower ones are for `pin`: the engineer chose against them."""
    faster = manifest.ladder[manifest.chosen + 1 :]
    return [manifest.model, *(rung for rung in faster if rung.fidelity >= manifest.min_fidelity)]


def in_order(manifest: Manifest) -> Manifest:
    """The ladder's order is surer than any one rung's measured tail, so the figures are sorted to follow it."""
    columns = zip(*(astuple(rung.latency) for rung in manifest.ladder), strict=True)
    figures = zip(*(sorted(column, reverse=True) for column in columns), strict=True)
    ladder = (replace(rung, latency=Latency(*row)) for rung, row in zip(manifest.ladder, figures, strict=True))
    return replace(manifest, ladder=tuple(ladder))


def is_faster(rung: Rung, other: Rung) -> bool:
    """By p99, or by work at about the same p99: a streamed model may differ only in its catch-up."""
    one, two = rung.latency, other.latency
    return one.p99_us * one.work_us < two.p99_us * two.work_us
