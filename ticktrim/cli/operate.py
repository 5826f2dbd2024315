"""`status`, `pin`, `unpin` and `release`: the commands for whoever is on call."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ticktrim.cli.ladder import LadderRow, ladder_table, rung_name
from ticktrim.cli.tls import CaOption, CertOption, KeyOption, client_tls
from ticktrim.units import aligned, format_us

if TYPE_CHECKING:
    from ticktrim.wire.signals_pb2 import Description

StateOption = Annotated[Path | None, Option(metavar="DIR", help="The server's --state, if it was given one.")]
ReplicaOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Which of this host's servers, if there are several.")
]
ModelOption = Annotated[str | None, Option(metavar="NAME", help="Which of the server's models, if it has several.")]


def status(
    target: Annotated[str, Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH.")] = "127.0.0.1:50051",
    model: ModelOption = None,
    as_json: Annotated[bool, Option("--json", help="Print the server's description as JSON.")] = False,
    tls_ca: CaOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
) -> None:
    """Show each model's version, budget, p99, alerts and last decisions."""
    from google.protobuf.json_format import MessageToDict

    from ticktrim.client.blocking import describe_server
    from ticktrim.client.session import choose_model

    server = describe_server(target, client_tls(tls_ca, tls_cert, tls_key))
    if model:
        server = choose_model(server, model)
    if as_json:
        fields = MessageToDict(server, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(json.dumps(fields, indent=2))
    else:
        print(*map(_status_text, server.models or [server]), sep="\n\n\n")


def pin(
    version: Annotated[str, Argument(metavar="VERSION", help="As status shows it, or its first few characters.")],
    target: ReplicaOption = None,
    state: StateOption = None,
    model: ModelOption = None,
) -> None:
    """Serve one version and freeze the loop, until unpin. Run it on the server's host."""
    from ticktrim.control import pins

    folder = pins.find_folder(state, target, model)
    version = pins.find_version(folder, version)
    live = pins.set_pin(folder, version)
    print(f"{version} is pinned and serves." if live else f"{version} is pinned, for when the server starts.")


def unpin(target: ReplicaOption = None, state: StateOption = None, model: ModelOption = None) -> None:
    """Return to the bundle's model and let the loop work again. Run it on the server's host."""
    from ticktrim.control import pins

    live = pins.set_pin(pins.find_folder(state, target, model), None)
    print("Nothing is pinned." if live else "Nothing is pinned, for when the server starts.")


def release(target: ReplicaOption = None, state: StateOption = None, model: ModelOption = None) -> None:
    """Let a new bundle that is held for its signals go live. Run it on the server's host."""
    from ticktrim.control import pins

    version, live = pins.release_held(pins.find_folder(state, target, model))
    print(f"{version} is released." if live else f"{version} is released, for when the server starts.")


def _status_text(server: "Description") -> str:
    control = server.control
    sections = [aligned(_activity_lines(server) + _loop_lines(server))]
    if control.ladder:
        sections.append(f"ladder, as measured when each rung was made\n{ladder_table(_ladder_rows(server))}")
    if control.decisions:
        decisions = [(_utc(each.time_ns), each.action, each.version, each.reason) for each in control.decisions]
        sections.append(f"last decisions (UTC)\n{aligned(decisions)}")
    return "\n\n".join(sections)


def _activity_lines(server: "Description") -> list[tuple[str, str]]:
    activity = server.activity
    latency = "no ticks in the last 10 s"
    if activity.HasField("p99_us"):
        latency = f"p99 {format_us(activity.p99_us)}, p50 {format_us(activity.p50_us)} over the last 10 s"
    return [
        ("model", f"{server.name} {server.version}{' (pinned)' if server.control.pinned else ''}"),
        ("budget", format_us(server.budget_us) if server.HasField("budget_us") else "none"),
        ("tick latency", latency),
        ("load", f"{activity.load:.0%}"),
        ("ticks", f"{activity.ticks:,} in {activity.uptime_s:,.0f} s, and {activity.errors:,} errors"),
        ("streams", f"{activity.streams:,}, with {activity.symbols:,} symbols"),
    ]


def _loop_lines(server: "Description") -> list[tuple[str, str]]:
    if not server.HasField("control"):
        return [("loop", "none: only a bundle has one")]
    control = server.control
    return [
        ("loop", f"{control.reprune}{', frozen until unpin' if control.pinned else ''}"),
        ("live fidelity", f"{control.live_fidelity:.4f}" if control.HasField("live_fidelity") else "unknown"),
        *(("alert", alert) for alert in control.alerts),
    ]


def _ladder_rows(server: "Description") -> list[LadderRow]:
    rows = []
    for index, rung in enumerate(server.control.ladder):
        name = rung_name(index, chosen=rung.version == server.control.chosen, serving=rung.version == server.version)
        rows.append(LadderRow(name, rung.version, rung.fidelity, rung.p99_us))
    return rows


def _utc(time_ns: int) -> str:
    return f"{datetime.fromtimestamp(time_ns / 1e9, UTC):%Y-%m-%d %H:%M:%S}"
