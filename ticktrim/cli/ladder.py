"""The table of a ladder's rungs, as `compress`, `inspect` and `status` print it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from ticktrim.units import aligned, format_us

if TYPE_CHECKING:
    from ticktrim.bundle.manifest import Manifest, Rung


@dataclass(frozen=True)
class LadderRow:
    """One rung. A server describes its rungs by the first four fields only."""

    name: str
    version: str
    fidelity: float
    p99_us: float
    test_fidelity: float | None = None
    p50_us: float | None = None
    work_us: float | None = None
    history: int | None = None


# By field of LadderRow: the column's title, and how a value is written.
_COLUMNS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "name": ("rung", str),
    "version": ("version", str),
    "fidelity": ("fidelity", "{:.4f}".format),
    "test_fidelity": ("on test rows", "{:.4f}".format),
    "p50_us": ("tick p50", format_us),
    "p99_us": ("tick p99", format_us),
    "work_us": ("work/tick", format_us),
    "history": ("history", str),
}


def rung_name(index: int, *, chosen: bool, serving: bool = False) -> str:
    """A rung's place on the ladder, as in `2` or `1 (chosen, serving)`."""
    notes = [note for note, applies in (("chosen", chosen), ("serving", serving)) if applies]
    return f"{index} ({', '.join(notes)})" if notes else str(index)


def ladder_table(rows: Sequence[LadderRow]) -> str:
    """Has the columns that every row gives."""
    columns = []
    for field, (title, write) in _COLUMNS.items():
        values = [getattr(row, field) for row in rows]
        if None not in values:
            columns.append([title, *map(write, values)])
    return aligned(zip(*columns, strict=True))


def bundle_ladder_table(manifest: "Manifest") -> str:
    """The dense model, then every rung."""
    rows = [_row(rung_name(at, chosen=at == manifest.chosen), rung) for at, rung in enumerate(manifest.ladder)]
    return ladder_table([_row("dense", manifest.dense), *rows])


def _row(name: str, rung: "Rung") -> LadderRow:
    return LadderRow(
        name=name,
        version=rung.version,
        fidelity=rung.fidelity,
        test_fidelity=rung.test_fidelity,
        p50_us=rung.latency.p50_us,
        p99_us=rung.latency.p99_us,
        work_us=rung.latency.work_us,
        history=rung.history,
    )
