"""`ticktrim inspect`. The text is drawn from the same facts that `--json` prints."""

import json
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer

from ticktrim.cli.data import BreakOption, ColumnsOption, read_data
from ticktrim.errors import InputError
from ticktrim.units import aligned, format_us, printable

Facts = dict[str, Any]
_MODEL_SUFFIXES = (".onnx", ".pt", ".pt2", ".pth", ".h5", ".keras")  # read_model explains all but the first


def inspect(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Data files or globs, an ONNX model, or a bundle."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    columns: ColumnsOption = None,
    pause: BreakOption = None,
) -> None:
    """Describe market data, an ONNX model or a bundle, as ticktrim understands it."""
    path = Path(paths[0])
    is_bundle, is_model = (path / "manifest.json").exists(), path.suffix.lower() in _MODEL_SUFFIXES
    if (is_bundle or is_model) and len(paths) > 1:
        raise InputError(f"{path} is a model, and other paths follow it: inspect one model at a time")
    if is_bundle:
        facts, show = _bundle_facts(path), _bundle_text
    elif is_model:
        from ticktrim.graph.source import read_model

        facts, show = _model_facts(read_model(path), path.stem), _model_text
    else:
        from ticktrim.market.summary import summarise

        facts, show = summarise(read_data(paths, columns, pause)), _data_text
    print(json.dumps(facts, indent=2) if as_json else "\n\n".join(filter(None, show(facts))))


def _model_facts(content: bytes, name: str) -> Facts:
    from ticktrim.engine.model import Model
    from ticktrim.graph.describe import describe
    from ticktrim.graph.lower import lower

    network = lower(content)
    model = Model(content, name, network)
    return {
        "kind": "model",
        "name": name,
        "version": model.version,
        "bytes": len(content),
        **describe(network),
        "streaming": asdict(model.streaming) | {"summary": str(model.streaming)},
        "state_bytes": model.state_bytes,
    }


def _bundle_facts(path: Path) -> Facts:
    from ticktrim.bundle.store import MODEL, read_bundle

    bundle = read_bundle(path)
    return {"kind": "bundle", **asdict(bundle.manifest), "model": _model_facts(bundle.files[MODEL], bundle.name)}


def _data_text(facts: Facts) -> list[str]:
    from ticktrim.market.ticks import abridged

    symbols = [f"{symbol} ({rows:,})" for symbol, rows in facts["symbols"].items()]
    lines = [("layout", facts["layout"]), ("rows", f"{facts['rows']:,}"), ("symbols", abridged(symbols))]
    if facts["kind"] == "book":
        mean = "none: no row has both sides"
        if facts["mean_mid"] is not None:
            mean = f"{facts['mean_mid']:.8g}, with a mean spread of {facts['mean_spread']:.4g}"
        odd = (
            "{rows_with_an_empty_level:,} with an empty level, {one_sided_rows:,} one-sided, "
            "{empty_rows:,} empty, {locked_rows:,} locked, {crossed_rows:,} crossed"
        )
        lines += [("levels", facts["levels"]), ("mean mid", mean), ("books", odd.format_map(facts))]
    if times := facts["times"]:
        lines.append(("times", f"{times['first']} to {times['last']}"))
        if times["median_gap_s"] is not None:
            median, longest = (format_us(1e6 * times[key]) for key in ("median_gap_s", "longest_gap_s"))
            steps = f"{times['repeated']:,} repeated times, {times['backwards']:,} steps back"
            lines.append(("gaps", f"median {median}, longest {longest}; {steps}"))
        lines.append(("breaks", f"{times['breaks']:,} pauses over {times['break_s']:g} s"))
    else:
        lines.append(("times", "none, so trading breaks cannot be found"))
    if facts["labels"]:
        lines.append(("labels", ", ".join(f"{label} ({rows:,})" for label, rows in facts["labels"].items())))
    if facts["kind"] == "book":
        return [_aligned(lines)]
    names = facts["names"] or range(1, facts["width"] + 1)
    ranges = zip(names, *([f"{x:.5g}" for x in facts[key]] for key in ("low", "mean", "high")), strict=True)
    return [_aligned([*lines, ("features", facts["width"])]), _aligned([("feature", "low", "mean", "high"), *ranges])]


def _bundle_text(facts: Facts) -> list[str]:
    def rung(name: str, rung: Facts) -> tuple[object, ...]:
        times = (format_us(rung["latency"][key]) for key in ("p50_us", "p99_us", "work_us"))
        fidelities = (f"{rung[key]:.4f}" for key in ("fidelity", "test_fidelity"))
        return name, rung["version"], *fidelities, *times, rung["history"]

    budget = f"tick-latency p99 of {format_us(facts['budget_us'])} at {facts['rate_hz']:g} ticks/s"
    lines = [
        ("bundle", f"format {facts['format_version']}, all {len(facts['checksums'])} checksums match"),
        ("budget", f"{budget}, {facts['calls']} calls"),
        ("floor", f"fidelity {facts['min_fidelity']:g}"),
        ("measured on", facts["cpu"]),
    ]
    ladder = [
        ("rung", "version", "fidelity", "on test", "p50", "p99", "work/tick", "history"),
        rung("dense", facts["dense"]),
        *(rung(f"{at} (chosen)" if at == facts["chosen"] else str(at), one) for at, one in enumerate(facts["ladder"])),
    ]
    return [_aligned(lines), _aligned(ladder), *_model_text(facts["model"])]


def _model_text(facts: Facts) -> list[str]:
    from ticktrim.market.ticks import abridged

    meaning, streaming = facts["meaning"], facts["streaming"]
    shape = " × ".join(map(str, facts["signal_shape"])) or "1"
    reads = f"{facts['window']} ticks × {facts['features']} {facts['dtype']}, as ({facts['layout']})"
    lines = [
        ("model", f"{facts['name']}, version {facts['version']}"),
        ("size", f"{facts['parameters']:,} parameters, {facts['bytes']:,} bytes"),
        ("input", f"{facts['input_name']}: {reads}"),
        ("columns", abridged(meaning["inputs"]) or "not named, so data is matched by width alone"),
        ("output", f"{facts['output_name']}: {', '.join(meaning['outputs']) or shape}"),
    ]
    if meaning["break_s"]:
        lines.append(("breaks", f"a pause over {meaning['break_s']:g} s restarts the window"))
    if meaning["threshold"] is not None:
        lines.append(("labels", f"{meaning['horizon']} ticks ahead, flat within {1e4 * meaning['threshold']:.3f} bp"))
    lines += [("streaming", streaming["summary"]), ("state", f"{facts['state_bytes']:,} bytes per symbol")]
    lines += [("left alone", f"{wall['layer']}: {wall['reason']}") for wall in facts["left_alone"]]

    def row(layer: Facts) -> tuple[str, ...]:
        shape = "{steps} × {width} × {channels}".format_map(layer)
        reason = streaming["windowed"].get(layer["name"])
        runs = "per tick" if layer["name"] in streaming["streamed"] else f"on the window: {reason}" if reason else ""
        return layer["name"], layer["kind"], shape, f"{layer['parameters']:,}", layer["precision"], runs

    header = ("layer", "kind", "steps × width × channels", "parameters", "precision", "runs")
    layers = [layer for layer in facts["layers"] if layer["precision"] != "float64"]
    if len(layers) < len(facts["layers"]):
        lines.append(("features", f"a float64 step of {len(facts['layers']) - len(layers)} layers comes first"))
    return [_aligned(lines), _aligned([header, *map(row, layers)])]


def _aligned(rows: Iterable[Sequence[object]]) -> str:
    return aligned([[printable(str(cell)) for cell in row] for row in rows])
