"""`ticktrim score`."""

import sys
import threading
import time
from collections import Counter
from pathlib import Path
from typing import Annotated

import typer

from ticktrim.cli.data import DataArgument, DataOptions, takes_data_options
from ticktrim.cli.export import ModelOrBundle
from ticktrim.cli.model_options import takes_model_options
from ticktrim.errors import InputError
from ticktrim.graph.options import ModelOptions
from ticktrim.units import printable

_TERMINAL_INTERVAL_S = 0.2
_LOG_INTERVAL_S = 10.0


@takes_model_options
@takes_data_options
def score(
    model: ModelOrBundle,
    data: DataArgument,
    out: Annotated[Path, typer.Option(metavar="FILE.parquet", help="Gets a row for each tick.", show_default=False)],
    threads: Annotated[int | None, typer.Option(min=1, help="It changes no signal. Default: all cores.")] = None,
    replace: Annotated[bool, typer.Option("--replace", help="Replace the file if it exists.")] = False,
    *,
    data_options: DataOptions,
    model_options: ModelOptions,
) -> None:
    """Write the signal that a server would have given for each tick."""
    from ticktrim.backtest.measures import Measures
    from ticktrim.backtest.output import as_frame, writing
    from ticktrim.backtest.scorer import Scorer
    from ticktrim.engine.batches import has_signal
    from ticktrim.engine.model import load
    from ticktrim.flags import FLAGS
    from ticktrim.market.read import SIMULATED, data_files

    sources = data if data == [SIMULATED] else list(map(str, data_files(data)))
    _check_destination(out, sources, replace)
    loaded = load(model, **vars(model_options))
    scorer = Scorer(loaded, threads)
    measures = Measures(loaded.signature)
    counts = Counter[str]()
    with writing(out) as write:
        files = data_options.read_each(sources, loaded.signature)
        for number in range(1, len(sources) + 1):
            ticks = next(files)  # `enumerate` would hold on to the last file while it read this one
            with _Progress(f"{number}/{len(sources)} {printable(ticks.source)}", len(ticks)) as progress:
                scored = scorer.score(ticks, progress.advance)
            write(as_frame(scored, loaded))
            measures.add(scored)
            counts.update(rows=len(ticks), signals=int(has_signal(scored.signals).sum()))
            counts.update({name: int((scored.flags & bit > 0).sum()) for name, bit in FLAGS.items()})
            del ticks, scored  # before the next file is read

    flagged = "".join(f", {counts[name]:,} flagged {name}" for name in FLAGS if counts[name])
    print(f"Scored {counts['rows']:,} ticks with version {loaded.version}: {counts['signals']:,} signals{flagged}.")
    print(*measures.lines(), f"Signals: {out}", sep="\n")


def _check_destination(out: Path, sources: list[str], replace: bool) -> None:
    if out.suffix != ".parquet" or out.is_dir():
        raise InputError(f"cannot write signals to {out}: give --out a file that ends in .parquet")
    if out.exists() and any(Path(source).exists() and out.samefile(source) for source in sources):
        raise InputError(f"{out} is one of the data's files: choose another --out")
    if out.exists() and not replace:
        raise InputError(f"{out} exists: pass --replace, or choose another --out")


class _Progress:
    """One file's progress on stderr: a line that a terminal rewrites, or one now and then for a log."""

    def __init__(self, title: str, total: int) -> None:
        self._title = title
        self._total = total
        self._done = 0
        self._is_terminal = sys.stderr.isatty()
        self._lock = threading.Lock()
        self._began_s = self._shown_s = time.monotonic()

    def __enter__(self) -> "_Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._show(end="\n")

    def advance(self, rows: int) -> None:
        with self._lock:
            self._done = min(self._done + rows, self._total)  # the last file's rows that it continues count too
            if time.monotonic() - self._shown_s > (_TERMINAL_INTERVAL_S if self._is_terminal else _LOG_INTERVAL_S):
                self._show(end="" if self._is_terminal else "\n")

    def _show(self, end: str) -> None:
        self._shown_s = time.monotonic()
        rate = self._done / (self._shown_s - self._began_s)
        line = f"{self._title}: {self._done / self._total:.0%} of {self._total:,} ticks, {rate:,.0f} a second"
        print(f"\r\x1b[K{line}" if self._is_terminal else line, end=end, file=sys.stderr, flush=True)
