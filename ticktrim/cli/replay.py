"""`ticktrim replay`."""

import json
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer

from ticktrim.cli.data import DataArgument, DataOptions, takes_data_options
from ticktrim.cli.tls import CaOption, CertOption, KeyOption, client_tls
from ticktrim.errors import InputError
from ticktrim.units import aligned, format_us, parse_duration_us

if TYPE_CHECKING:
    from ticktrim.client.outcome import Replay
    from ticktrim.market.ticks import Ticks, TickSchema
    from ticktrim.wire.signals_pb2 import Description


_TIMES = {"round_trip_us": "round trip", "tick_latency_us": "tick latency", "lateness_us": "sent late by"}


@takes_data_options
def replay(
    data: DataArgument,
    target: Annotated[
        list[str],
        typer.Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH. Repeat it for replicas to fail over to."),
    ],
    model_name: Annotated[
        str | None, typer.Option("--model", metavar="NAME", help="Which of the server's models, if it has several.")
    ] = None,
    rate: Annotated[float, typer.Option(help="Ticks a second over all symbols, for Poisson timing.")] = 1000,
    timing: Annotated[
        Literal["poisson", "recorded"], typer.Option(help="Space ticks at random, or by the data's times.")
    ] = "poisson",
    speed: Annotated[float, typer.Option(help="Play recorded timing this many times as fast.")] = 1,
    calls: Annotated[Literal["stream", "window"], typer.Option(help="Send single ticks, or whole windows.")] = "stream",
    symbols: Annotated[int, typer.Option(help="Cut each symbol's rows into this many, sent side by side.")] = 1,
    count: Annotated[int | None, typer.Option(help="Stop after this many ticks.")] = None,
    duration: Annotated[str | None, typer.Option(metavar="TIME", help="Stop after this long, as in 30s.")] = None,
    save: Annotated[
        Path | None,
        typer.Option(help="Write each tick's signal, version, flags and times to a new .csv or .parquet file."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the figures as JSON.")] = False,
    timeout: Annotated[
        str, typer.Option(metavar="TIME", help="Give up on a server that is silent for this long.")
    ] = "5s",
    seed: Annotated[int, typer.Option(min=0, help="For the Poisson arrivals.")] = 0,
    tls_ca: CaOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
    *,
    data_options: DataOptions,
) -> None:
    """Send recorded ticks to a server, and print round-trip and tick-latency percentiles."""
    from ticktrim.client.blocking import Client
    from ticktrim.client.replay import replay as send_ticks

    if save and (save.suffix not in (".csv", ".parquet") or save.exists() or not save.parent.is_dir()):
        raise InputError(f"cannot save to {save}: name a new .csv or .parquet file in a folder that exists")
    duration_s = parse_duration_us(duration) / 1e6 if duration else None
    timeout_s = parse_duration_us(timeout) / 1e6
    tls = client_tls(tls_ca, tls_cert, tls_key)
    with Client(target, model=model_name, timeout_s=timeout_s, tls=tls) as client:
        model = client.model
    schema = _schema(model)
    ticks = data_options.read(data, schema.meaning, model.missing).for_model(schema)
    result = send_ticks(
        target,
        ticks.rows,
        model_name=model_name,
        runs=ticks.runs,
        times_ns=ticks.times_ns,
        rate_hz=rate if timing == "poisson" else None,
        speed=speed,
        calls=calls,
        symbols=symbols,
        count=count,
        duration_s=duration_s,
        seed=seed,
        timeout_s=timeout_s,
        tls=tls,
        starting=_announce,
    )
    print(json.dumps(result.summary(), indent=2) if as_json else _as_text(result.summary()))
    if save:
        _save(save, result, ticks, model)


def _announce(ticks: int, duration_s: float) -> None:
    print(f"Sending {ticks:,} ticks over {duration_s:,.1f} s. Ctrl-C stops early.", file=sys.stderr)


def _schema(model: "Description") -> "TickSchema":
    from ticktrim.graph.signature import Meaning
    from ticktrim.market.ticks import TickSchema
    from ticktrim.tick_rules import BREAK_S

    own_break_s = None if model.break_s in (0, BREAK_S) else model.break_s  # --break may replace a mere default
    meaning = Meaning(tuple(model.inputs), tuple(model.outputs), own_break_s)
    return TickSchema(model.window, model.features, model.dtype, tuple(model.signal_shape), meaning)


def _as_text(summary: dict[str, Any]) -> str:
    counts = {
        "signals": summary["signals"],
        "warming up": summary["warming_up"],
        "out of range": summary["out_of_range"],
        "stale": summary["stale"],
        "burning in": summary["burning_in"],
        "failovers": summary["failovers"],
        **{f"errors ({reason})": count for reason, count in summary["errors"].items()},
    }
    lines = [
        f"{summary['ticks']:,} ticks to {summary['model']} in {summary['duration_s']:.1f} s, "
        f"{summary['rate_hz']:,.0f} a second: "
        + ", ".join(f"{count:,} {what}" for what, count in counts.items() if count or what == "signals")
    ]
    if not summary["signals"]:
        return lines[0]
    lines += [f"model version {version}: {count:,} signals" for version, count in summary["versions"].items()]
    header = ("", *summary["round_trip_us"])  # the percentiles' names
    rows = [(title, *map(format_us, summary[key].values())) for key, title in _TIMES.items()]
    lines += ["", aligned([header, *rows])]
    if budget_us := summary["budget_us"]:
        side = "inside" if summary["tick_latency_us"]["p99"] <= budget_us else "over"
        lines += ["", f"Tick latency's p99 is {side} the budget of {format_us(budget_us)}."]
    if summary["stale"]:
        lines.append(f"{summary['stale']:,} replies were stale: their ticks waited longer than the server's --max-age.")
    return "\n".join(lines)


def _save(path: Path, result: "Replay", ticks: "Ticks", model: "Description") -> None:
    import numpy as np
    import polars as pl

    from ticktrim.flags import flag_names

    series = np.searchsorted([run.stop for run in ticks.series], result.rows, "right")
    columns = {"row": pl.Series(result.rows), "symbol": pl.Series([run.symbol for run in ticks.series]).gather(series)}
    if ticks.times_ns is not None:
        columns["time_ns"] = pl.Series(ticks.times_ns[result.rows])
    columns["version"] = pl.Series([version or None for version in result.version], dtype=pl.String)
    columns["flags"] = pl.Series([flag_names(flags) for flags in result.flags.tolist()], dtype=pl.String)
    signals = result.signals.reshape(len(result.rows), -1)
    for name, values in zip(model.outputs or range(signals.shape[1]), signals.T, strict=True):
        columns[f"signal_{name}"] = pl.Series(values, nan_to_null=True)
    table = pl.DataFrame({**columns, "round_trip_us": result.round_trip_us, "tick_latency_us": result.tick_latency_us})
    if path.suffix == ".csv":
        table.write_csv(path)
    else:
        table.write_parquet(path)
