"""ticktrim against its peers. `make bench` installs them, runs this, and so writes docs/benchmarks.md."""

import argparse
import os
import signal
from time import monotonic

from benchmarks.peers import breakdown, cases, chart, clients, in_process, round_trips, tables, transports
from benchmarks.peers.servers import CLIENT_CORE, SERVER_CORE
from benchmarks.publish import DOCS, publish

PARTS = ("bundles", "servers", "transports", "in-process", "clients", "breakdown")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}; default: all")
    parser.add_argument("--models", nargs="+", choices=cases.MODELS, help="only these; prints, but writes no docs")
    parser.add_argument("--scale", type=float, default=1, help="of every run's length; below 1 writes no docs")
    options = parser.parse_args()
    parts, scale = options.parts or PARTS, options.scale
    if not set(parts) <= set(PARTS):
        parser.error(f"the parts are {', '.join(PARTS)}")
    if CLIENT_CORE == SERVER_CORE:
        parser.error("client and server need a core each")
    trial = options.models or scale < 1

    def show(name: str, text: str) -> None:
        print(f"\n{name}\n{text}", flush=True) if trial else publish("benchmarks.md", name, text)

    chosen = [cases.case(name) for name in options.models or cases.MODELS]
    if "bundles" in parts:
        for case in chosen:
            for calls in (calls for name, calls in cases.SPEEDUPS if name == case.name):
                case.bundle(calls)
    os.sched_setaffinity(0, {CLIENT_CORE})
    if "servers" in parts:
        results = {}
        for case in chosen:
            began_s = monotonic()
            results[case.name] = round_trips.measure(case, scale)
            print(tables.servers({case.name: results[case.name]}), f"\n({monotonic() - began_s:.0f} s)\n", flush=True)
        for make in (tables.servers, tables.losses):
            show(make.__name__, make(results))
        chart.draw(results, (cases.CACHE if trial else DOCS / "img") / "round-trips.png")
    if "transports" in parts:
        names = options.models or transports.MODELS
        times_us = {name: transports.round_trips(cases.case(name), scale) for name in names}
        rates_hz = transports.sustained(cases.case(transports.FLOODED_MODEL), scale)
        show("transports", transports.report(times_us, rates_hz))
    if "in-process" in parts:
        show("in-process", tables.in_process({case.name: in_process.measure(case, scale) for case in chosen}))
    if "clients" in parts:
        show("clients", tables.clients(clients.measure(cases.case("lstm"), scale)))
    if "breakdown" in parts:
        show("breakdown", tables.breakdown(breakdown.measure(cases.case("lstm"), scale)))


signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that no suspended server is left behind
main()
