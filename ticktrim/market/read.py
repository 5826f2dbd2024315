"""The one reader: files in any supported format become Ticks."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from ticktrim.errors import InputError
from ticktrim.graph.signature import Meaning
from ticktrim.market.choices import Choices, matches, read_choices
from ticktrim.market.file import message_file, read_file
from ticktrim.market.labels import UNKNOWN
from ticktrim.market.layouts import name_key
from ticktrim.market.simulate import simulate
from ticktrim.market.ticks import Run, Ticks, abridged
from ticktrim.market.times import DAY_NS, is_time_of_day, rising
from ticktrim.tick_rules import BREAK_S

SIMULATED = "simulated"
SIMULATED_ROWS = 100_000

Source = str | os.PathLike[str]


def read(
    paths: Source | Iterable[Source],
    *,
    columns: Mapping[str, str] | None = None,
    features: Iterable[str] = (),
    encoding: str | None = None,
    roles: Source | None = None,
    break_s: float = BREAK_S,
    meaning: Meaning | None = None,
    allow_nan: bool = False,
) -> Ticks:
    """Reads files, globs or the word 'simulated'. The arguments are the command line's options: see docs/data.md.

    `meaning` is that of the model that the data is for. What it keeps, and then the file `roles`, settles whatever
    the other arguments leave open. `allow_nan` is for a model that takes NaN as a missing feature.
    """
    sources = [paths] if isinstance(paths, str | os.PathLike) else list(paths)
    if sources == [SIMULATED]:
        if features:
            raise InputError("the simulated market is a book, and is read whole: leave out --features")
        return replace(simulate(SIMULATED_ROWS), break_s=break_s)
    meaning = meaning or Meaning()
    kept = read_choices(Path(roles)) if roles else Choices()
    choices = Choices(
        {**dict(meaning.columns), **kept.columns, **(columns or {})},
        ((features,) if isinstance(features, str) else tuple(features)) or kept.features,
        encoding or kept.encoding,
    )
    try:
        "".encode(choices.encoding or "utf-8")
    except LookupError:
        raise InputError(f"--encoding {choices.encoding} is unknown: name one such as cp1252, gbk or utf-16") from None
    parts = [
        replace(read_file(path, choices, meaning.inputs, allow_nan), break_s=break_s) for path in data_files(sources)
    ]
    parts = [replace(part, order=_time_order(part), columns=choices.columns) for part in parts]
    names = list(dict.fromkeys(name for part in parts for name in part.roles))
    for theirs in columns or {}:
        if not any(matches(theirs, name) for name in names):
            raise InputError(
                f"--columns names {theirs!r}, but the data's columns are {abridged(names)}: "
                "put the file's own name first, as in THEIRS=OURS"
            )
    return _with_classes(parts[0] if len(parts) == 1 else _join(parts))


def data_files(sources: Iterable[Source]) -> list[Path]:
    """The files that these paths and globs name, each once."""
    files: dict[Path, Path] = {}
    for source in sources:
        path = Path(os.path.expanduser(source))  # Path.expanduser raises for an unknown user
        found = [path] if path.exists() else map(Path, glob.glob(str(path), recursive=True))
        found = sorted(filter(Path.is_file, found), key=_natural)
        if path.is_dir():
            raise InputError(f"{path} is a folder: give its files, as in '{path / '*.csv'}'")
        if not found:
            raise InputError(f"no file matches {source}: check the path")
        for file in found:
            files.setdefault(file.resolve(), file)
    if not files:
        raise InputError("no data was given: name a file, a glob or 'simulated'")
    # A glob over a LOBSTER folder also finds the message files, which are read with their books.
    messages = {found.resolve() for found in map(message_file, files.values()) if found}
    return [file for real, file in files.items() if real not in messages]


def _natural(path: Path) -> list[str | int]:
    """day2 before day10."""
    return [int(part) if at % 2 else part for at, part in enumerate(re.split(r"(\d+)", str(path)))]


def _join(parts: list[Ticks]) -> Ticks:
    """Empties `parts`, so that the rows are held only once."""
    first = replace(parts[0], rows=parts[0].rows[:0].copy())
    columns = [_same_columns(first, part) for part in parts]
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    timed = all(part.times_ns is not None for part in parts)
    notes = list(dict.fromkeys(note for part in parts for note in part.notes))
    # Ordered by the time of day alone, a later day's morning would train a model to be tested on an earlier day.
    dated = all(part.times_ns is not None and not is_time_of_day(part.times_ns) for part in parts)
    if not dated and any(part.times_ns is not None for part in parts):
        notes.append("some files have no date, in a column or in their name, so all are taken in the order given")
    labelled = any(part.targets is not None for part in parts)
    joined = replace(
        first,
        rows=np.empty((starts[-1], first.rows.shape[1]), np.result_type(*(part.rows for part in parts))),
        series=tuple(
            Run(symbol, offset + start, offset + stop)
            for part, offset in zip(parts, starts, strict=False)
            for symbol, start, stop in (part.series if timed else part.runs)  # breaks outlive the times
        ),
        times_ns=np.concatenate([part.times_ns for part in parts]) if timed else None,
        targets=np.concatenate([_own_targets(part) for part in parts]) if labelled else None,
        order=np.concatenate([_own_order(part) + offset for part, offset in zip(parts, starts, strict=False)]),
        labels_by_horizon={
            horizon: np.concatenate([part.labels_by_horizon[horizon] for part in parts])
            for horizon in first.labels_by_horizon
            if all(part.labels_by_horizon for part in parts)
        },
        source=f"{first.source} and {len(parts) - 1} more",
        layout=", ".join(dict.fromkeys(part.layout for part in parts)),
        notes=tuple(notes),
        file_order=None,
        roles={name: role for part in parts for name, role in part.roles.items()},
    )
    while parts:
        at = len(parts) - 1
        joined.rows[starts[at] : starts[at + 1]] = parts.pop().rows[:, columns[at]]
    return replace(joined, order=_time_order(joined)) if dated else joined


def _own_targets(part: Ticks) -> np.ndarray:
    return np.full(len(part), np.nan) if part.targets is None else part.targets


def _own_order(part: Ticks) -> np.ndarray:
    return np.arange(len(part)) if part.order is None else part.order


def _same_columns(first: Ticks, part: Ticks) -> list[int] | slice:
    """Where `part` has each of the first file's columns."""
    wanted, held = (list(map(name_key, ticks.names)) for ticks in (first, part))
    if sorted(wanted) != sorted(held) or first.rows.shape[1] != part.rows.shape[1]:
        one, other = (
            f"{ticks.source} has {ticks.rows.shape[1]} columns ({abridged(ticks.names) or 'unnamed'})"
            for ticks in (first, part)
        )
        raise InputError(f"{one} but {other}: give files of one kind and depth together")
    return slice(None) if wanted == held else list(map(held.index, wanted))


def _time_order(ticks: Ticks) -> np.ndarray | None:
    """By the clock where there is one, but never reordering one series' own rows."""
    order = ticks.order
    if ticks.times_ns is not None and len(ticks.series) > 1:
        clock = []
        earlier_runs: Counter[str] = Counter()  # where the clock restarts with each run, a run counts as a day
        for symbol, start, stop in ticks.series:
            clock.append(rising(ticks.times_ns[start:stop]) + DAY_NS * earlier_runs[symbol])
            earlier_runs[symbol] += is_time_of_day(ticks.times_ns[start:stop])
        given = _own_order(ticks)
        order = given[np.argsort(np.concatenate(clock)[given], kind="stable")]
    return None if order is None or (np.diff(order) == 1).all() else order


def _with_classes(ticks: Ticks) -> Ticks:
    """Numbers the labels from 0, by what all the files hold together."""
    if ticks.targets is None:
        return ticks
    known = ticks.targets[~np.isnan(ticks.targets)]
    if not len(known) or known.min() < -1 or known.max() > np.iinfo(np.int8).max or (known != known.round()).any():
        note = "the label column holds no classes, so it can only be a target for regression"
    elif (known.min(), known.max()) == (1, 3):
        note = "left out the labels 1, 2, 3, which could run either way: write 0, 1, 2 for down, flat, up"
    else:
        is_signed = known.min() == -1 and known.max() <= 1
        return replace(ticks, labels=np.nan_to_num(ticks.targets + is_signed, nan=UNKNOWN).astype(np.int8))
    return replace(ticks, notes=(*ticks.notes, note))
