"""`status`, `pin` and `unpin`: the commands for whoever is on call."""

import json
from datetime import UTC, datetime
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from ticktrim.cli.tls import CaOption, CertOption, KeyOption, client_tls
from ticktrim.units import format_us

if TYPE_CHECKING:
    from ticktrim.wire.signals_pb2 import Description

StateOption = Annotated[Path | None, Option(metavar="DIR", help="The server's --state, if it was given one.")]
ReplicaOption = Annotated[
    str | None, Option(metavar="ADDRESS", help="Which of this host's servers, if there are several.")
]


def status(
    target: Annotated[str, Option(metavar="ADDRESS", help="HOST:PORT or unix:PATH.")] = "127.0.0.1:50051",
    as_json: Annotated[bool, Option("--json", help="Print the server's description as JSON.")] = False,
    tls_ca: CaOption = None,
    tls_cert: CertOption = None,
    tls_key: KeyOption = None,
) -> None:
    """Show a server's model, budget, p99, alerts and last decisions."""
    from google.protobuf.json_format import MessageToDict

    from ticktrim.client.blocking import Client

    with Client(target, tls=client_tls(tls_ca, tls_cert, tls_key)) as client:
        server = client.model
    if as_json:
        fields = MessageToDict(server, always_print_fields_with_no_presence=True, preserving_proto_field_name=True)
        print(json.dumps(fields, indent=2))
    else:
        for line in _lines(server):
            print("".join(letter if letter.isprintable() else " " for letter in line))


def pin(
    version: Annotated[str, Argument(metavar="VERSION", help="As status shows it, or its first few characters.")],
    target: ReplicaOption = None,
    state: StateOption = None,
) -> None:
    """Serve one version and freeze the loop, until unpin. Run it on the server's host."""
    from ticktrim.control import pins

    folder = pins.find_folder(state, target)
    version = pins.find_version(folder, version)
    live = pins.set_pin(folder, version)
    print(f"{version} is pinned and serves." if live else f"{version} is pinned, for when the server starts.")


def unpin(target: ReplicaOption = None, state: StateOption = None) -> None:
    """Return to the bundle's model and let the loop work again. Run it on the server's host."""
    from ticktrim.control import pins

    live = pins.set_pin(pins.find_folder(state, target), None)
    print("Nothing is pinned." if live else "Nothing is pinned, for when the server starts.")


def _lines(server: "Description") -> list[str]:
    activity, control = server.activity, server.control
    latency = "no ticks in the last 10 s"
    if activity.HasField("p99_us"):
        latency = f"p99 {format_us(activity.p99_us)}, p50 {format_us(activity.p50_us)} over the last 10 s"
    rows = [
        ("model", f"{server.name} {server.version}{' (pinned)' if control.pinned else ''}"),
        ("budget", format_us(server.budget_us) if server.HasField("budget_us") else "none"),
        ("tick latency", latency),
        ("load", f"{activity.load:.0%}"),
        ("ticks", f"{activity.ticks:,} in {activity.uptime_s:,.0f} s, and {activity.errors:,} errors"),
        ("streams", f"{activity.streams:,}, with {activity.symbols:,} symbols"),
    ]
    if not server.HasField("control"):
        rows.append(("loop", "none: only a bundle has one"))
    else:
        rows.append(("loop", f"{control.reprune}{', frozen until unpin' if control.pinned else ''}"))
        rows.append(
            ("live fidelity", f"{control.live_fidelity:.4f}" if control.HasField("live_fidelity") else "unknown")
        )
        rows += [("alert", alert) for alert in control.alerts]
    lines = [f"{title:15}{text}" for title, text in rows]
    if control.ladder:
        lines += ["", f"{'ladder':15}fidelity  p99 when made"]
    for rung in control.ladder:
        notes = [note for note, it in (("chosen", control.chosen), ("serving", server.version)) if it == rung.version]
        lines.append(
            f"{rung.version:15}{rung.fidelity:8.4f}  {format_us(rung.p99_us):>13}  {', '.join(notes)}".rstrip()
        )
    if control.decisions:
        lines += ["", "last decisions (UTC)"]
    for decision in control.decisions:
        time = datetime.fromtimestamp(decision.time_ns / 1e9, UTC)
        lines.append(f"{time:%Y-%m-%d %H:%M:%S}  {decision.action:8}{decision.version}  {decision.reason}")
    return lines
