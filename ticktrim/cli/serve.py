"""`ticktrim serve`."""

import math
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

from ticktrim.cli.model_options import takes_model_options
from ticktrim.errors import InputError
from ticktrim.graph.options import ModelOptions
from ticktrim.runtime.limits import MB, Limits
from ticktrim.system.cores import share_cores
from ticktrim.tick_rules import BREAK_S
from ticktrim.units import parse_duration_us


@takes_model_options
def serve(
    models: Annotated[list[Path], Argument(metavar="MODEL...", help="ONNX files or bundles.")],
    listen: Annotated[
        list[str], Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH; port 0 picks one. Repeatable.")
    ] = ["127.0.0.1:50051"],  # noqa: B006
    metrics: Annotated[str, Option(metavar="ADDRESS", help="Where /metrics is, or off.")] = "127.0.0.1:9464",
    health: Annotated[
        str | None, Option(metavar="ADDRESS", help="A plaintext port for health checks alone, for probes.")
    ] = None,
    budget: Annotated[
        str | None, Option(metavar="TIME", help="The bound on tick-latency p99. [default: the bundle's]")
    ] = None,
    reprune: Annotated[
        Literal["auto", "ladder", "off"],
        Option(help="On a breach: step down and re-prune, only step down the ladder, or hold the model."),
    ] = "auto",
    prometheus: Annotated[
        str | None, Option(metavar="URL", help="Read p99 from this Prometheus, not the server's own histogram.")
    ] = None,
    state: Annotated[
        Path | None, Option(metavar="DIR", help="Where decisions, pins and the models that served are kept.")
    ] = None,
    transport: Annotated[
        Literal["auto", "poll", "grpcio"],
        Option(help="What speaks gRPC: libnghttp2, polled, or grpcio. auto polls where that library is installed."),
    ] = "auto",
    max_age: Annotated[str, Option(metavar="TIME", help="Flag a reply as stale if its tick waited longer.")] = "10ms",
    pause: Annotated[
        str,
        Option(
            "--break", metavar="TIME", help="For a model that states none: the pause that restarts a window, or off."
        ),
    ] = f"{BREAK_S:g}s",
    record: Annotated[
        Path | None, Option(metavar="DIR", help="Write each tick, signal, flag and version to Parquet files here.")
    ] = None,
    record_mb: Annotated[int, Option(min=1, help="The most that those files take. The oldest make room.")] = 10_240,
    cpu: Annotated[int | None, Option(metavar="N", help="Pin the server to this core.")] = None,
    stay_hot: Annotated[
        bool, Option("--stay-hot", help="Spend the whole of --cpu on keeping the model in cache.")
    ] = False,
    catch_up_slice: Annotated[
        str, Option("--slice", metavar="TIME", help="How long catch-up may keep a tick waiting, or off.")
    ] = "20us",
    tls_cert: Annotated[Path | None, Option(metavar="PEM", help="The server's certificate chain.")] = None,
    tls_key: Annotated[Path | None, Option(metavar="PEM", help="Its private key.")] = None,
    tls_client_ca: Annotated[
        Path | None, Option(metavar="PEM", help="Admit only clients whose certificate this authority signed.")
    ] = None,
    insecure: Annotated[
        bool, Option("--insecure", help="Let other hosts connect to any port without authentication.")
    ] = False,
    insecure_metrics: Annotated[
        bool, Option("--insecure-metrics", help="The same for the metrics port alone.")
    ] = False,
    max_message_mb: Annotated[int, Option(min=1, max=2047, help="The largest message.")] = Limits.message_bytes // MB,
    max_streams: Annotated[int, Option(min=1, max=1 << 20, help="Open streams.")] = Limits.streams,
    max_symbols: Annotated[int, Option(min=1, max=1 << 30, help="Symbols, over all clients.")] = Limits.symbols,
    max_state_mb: Annotated[int, Option(min=1, help="Memory for all symbols' state.")] = Limits.state_bytes // MB,
    sequence_idle: Annotated[
        str, Option(metavar="TIME", help="At a limit, evict Triton-style sequences that were quiet this long.")
    ] = "10m",
    *,
    model_options: ModelOptions,
) -> None:
    """Serve models over gRPC, and hold each bundle inside its budget."""
    if (tls_cert or tls_key or tls_client_ca) and not (tls_cert and tls_key):
        raise InputError("TLS needs the server's certificate and its key: pass both --tls-cert and --tls-key")
    if stay_hot and cpu is None:
        raise InputError("--stay-hot spends a whole core: name one with --cpu")

    from ticktrim.control.loop import Settings
    from ticktrim.control.serve import serve_paths
    from ticktrim.runtime.limits import Limits
    from ticktrim.runtime.recording.records import Destination
    from ticktrim.server.listen import Endpoints, ServerTls, parse_address
    from ticktrim.server.run import Options
    from ticktrim.server.transport import choose_transport

    options = Options(
        endpoints=Endpoints(
            grpc=tuple(map(parse_address, listen)),
            metrics=None if metrics == "off" else parse_address(metrics),
            health=None if health is None else parse_address(health),
            tls=ServerTls(tls_cert, tls_key, tls_client_ca) if tls_cert and tls_key else None,
            insecure=insecure,
            insecure_metrics=insecure_metrics,
        ),
        limits=Limits(
            message_bytes=max_message_mb * MB,
            streams=max_streams,
            symbols=max_symbols,
            state_bytes=max_state_mb * MB,
            sequence_idle_s=parse_duration_us(sequence_idle) / 1e6,
            max_age_s=parse_duration_us(max_age) / 1e6,
        ),
        cores=share_cores(cpu),
        budget_us=None if budget is None else parse_duration_us(budget),
        stay_hot=stay_hot,
        break_s=None if pause == "off" else parse_duration_us(pause) / 1e6,
        transport=choose_transport(transport),
        slice_us=math.inf if catch_up_slice == "off" else parse_duration_us(catch_up_slice),
    )
    serve_paths(
        [Settings(path, reprune, prometheus, state) for path in models],
        options,
        lambda ready: print(*ready.lines, "ready", sep="\n", flush=True),
        model_options,
        Destination(record, record_mb * MB) if record else None,
    )
