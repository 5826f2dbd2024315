"""`ticktrim inspect`. The text is drawn from the same facts that `--json` prints."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ticktrim.cli.data import DataOptions, takes_data_options
from ticktrim.cli.ladder import bundle_ladder_table
from ticktrim.cli.model_options import takes_model_options
from ticktrim.errors import InputError
from ticktrim.graph.options import ModelOptions
from ticktrim.units import aligned, format_us

if TYPE_CHECKING:
    import numpy as np

Facts = dict[str, Any]
_MODEL_SUFFIXES = (".onnx", ".pt", ".pt2", ".pth", ".h5", ".keras")  # read_model says how to convert the others to ONNX


@takes_model_options
@takes_data_options
def inspect(
    paths: Annotated[
        list[str],
        typer.Argument(metavar="PATH...", help="Data files or globs, an ONNX model, or a bundle."),
    ],
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
    *,
    data_options: DataOptions,
    model_options: ModelOptions,
) -> None:
    """Describe market data, an ONNX model or a bundle, as ticktrim understands it."""
    path = Path(paths[0])
    is_bundle = (path / "manifest.json").exists()
    is_model = path.suffix.lower() in _MODEL_SUFFIXES
    if (is_bundle or is_model) and len(paths) > 1:
        raise InputError(f"{path} is a model, and other paths follow it: inspect one model at a time")
    if is_bundle:
        from ticktrim.bundle.store import MODEL, read_bundle

        bundle = read_bundle(path)
        model_options.check_stored(bundle.manifest.signature)
        model = _model_facts(bundle.files[MODEL], bundle.name, bundle.calibration)
        facts = {"kind": "bundle", **asdict(bundle.manifest), "model": model}
        sections = [_bundle_text(facts), bundle_ladder_table(bundle.manifest), *_model_text(model)]
    elif is_model:
        from ticktrim.graph.source import read_model

        facts = _model_facts(read_model(path, model_options), path.stem)
        sections = _model_text(facts)
    else:
        from ticktrim.market.summary import summarise

        facts = summarise(data_options.read(paths))
        sections = _data_text(facts)
    print(json.dumps(facts, indent=2) if as_json else "\n\n".join(sections))


def _model_facts(content: bytes, name: str, calibration: "np.ndarray | None" = None) -> Facts:
    from ticktrim.engine.model import Model
    from ticktrim.graph.describe import describe
    from ticktrim.graph.lower import lower
    from ticktrim.measure.engine import time_against_window

    network = lower(content, calibration)
    model = Model(content, name, network)
    return {
        "kind": "model",
        "name": name,
        "version": model.version,
        "bytes": len(content),
        **describe(network),
        "streaming": asdict(model.streaming) | {"summary": str(model.streaming)},
        "state_bytes": model.state_bytes,
        "times": time_against_window(model)._asdict(),
    }


def _data_text(facts: Facts) -> list[str]:
    from ticktrim.market.ticks import abridged

    symbols = [f"{symbol} ({rows:,})" for symbol, rows in facts["symbols"].items()]
    lines = [("layout", facts["layout"]), ("rows", f"{facts['rows']:,}"), ("symbols", abridged(symbols))]
    if facts["kind"] == "book":
        lines += _book_lines(facts)
    lines += _time_lines(facts["times"])
    if facts["labels"]:
        lines.append(("labels", ", ".join(f"{label} ({rows:,})" for label, rows in facts["labels"].items())))
    if facts["kind"] == "book":
        return [aligned(lines)]
    lines.append(("features", facts["width"]))
    names = facts["names"] or range(1, facts["width"] + 1)
    low, mean, high = ([f"{value:.5g}" for value in facts[key]] for key in ("low", "mean", "high"))
    return [aligned(lines), aligned([("feature", "low", "mean", "high"), *zip(names, low, mean, high, strict=True)])]


def _book_lines(facts: Facts) -> list[tuple[str, str]]:
    mean = "none: no row has both sides"
    if facts["mean_mid"] is not None:
        mean = f"{facts['mean_mid']:.8g}, with a mean spread of {facts['mean_spread']:.4g}"
    oddities = (
        "{rows_with_an_empty_level:,} with an empty level, {one_sided_rows:,} one-sided, "
        "{empty_rows:,} empty, {locked_rows:,} locked, {crossed_rows:,} crossed"
    )
    return [("levels", facts["levels"]), ("mean mid", mean), ("books", oddities.format_map(facts))]


def _time_lines(times: Facts | None) -> list[tuple[str, str]]:
    if not times:
        return [("times", "none, so trading breaks cannot be found")]
    lines = [("times", f"{times['first']} to {times['last']}")]
    if times["median_gap_s"] is not None:
        median, longest = (format_us(1e6 * times[key]) for key in ("median_gap_s", "longest_gap_s"))
        steps = f"{times['repeated']:,} repeated times, {times['backwards']:,} steps back"
        lines.append(("gaps", f"median {median}, longest {longest}; {steps}"))
    lines.append(("breaks", f"{times['breaks']:,} pauses over {times['break_s']:g} s"))
    return lines


def _bundle_text(facts: Facts) -> str:
    budget = f"tick-latency p99 of {format_us(facts['budget_us'])} at {facts['rate_hz']:g} ticks/s"
    lines = [
        ("bundle", f"format {facts['format_version']}, all {len(facts['checksums'])} checksums match"),
        ("budget", f"{budget}, {facts['calls']} calls"),
        ("floor", f"fidelity {facts['min_fidelity']:g}"),
        ("measured on", facts["cpu"]),
    ]
    return aligned(lines)


def _speed_lines(times: Facts, holdups: list[Facts]) -> list[tuple[str, str]]:
    answer, work, window = (format_us(times[key]) for key in ("answer_us", "work_us", "window_us"))
    lines = [("time here", f"{answer} to answer, {work} with the catch-up; {window} for a window in onnxruntime")]
    for holdup in holdups:
        cost = format_us(holdup["time_share"] * times["answer_us"])
        later = {0: "It takes", 1: "It and the layer after it take"}
        subject = later.get(holdup["followers"], f"It and the {holdup['followers']} layers after it take")
        lines.append(("held back", f"{holdup['layer']}: {holdup['reason']}. {subject} about {cost} of the answer."))
    return lines


def _model_text(facts: Facts) -> list[str]:
    from ticktrim.market.ticks import abridged

    meaning = facts["meaning"]
    streaming = facts["streaming"]
    shape = " × ".join(map(str, facts["signal_shape"])) or "1"
    reads = f"{facts['window']} ticks × {facts['features']} {facts['dtype']}, as ({facts['layout']})"
    lines = [
        ("model", f"{facts['name']}, version {facts['version']}"),
        ("size", f"{facts['parameters']:,} parameters, {facts['bytes']:,} bytes"),
        ("input", f"{facts['input_name']}: {reads}"),
        ("columns", abridged(meaning["inputs"]) or "not named, so data is matched by width alone"),
        ("output", f"{facts['output_name']}: {', '.join(meaning['outputs']) or shape}"),
    ]
    if facts["carried"]:
        lines.append(("carries", f"its recurrent state from tick to tick, with a burn-in of {facts['window']} ticks"))
    if facts["missing"]:
        lines.append(("NaN", "in a tick means a missing value"))
    if meaning["break_s"]:
        lines.append(("breaks", f"a pause over {meaning['break_s']:g} s restarts the window"))
    if meaning["threshold"] is not None:
        lines.append(("labels", f"{meaning['horizon']} ticks ahead, flat within {1e4 * meaning['threshold']:.3f} bp"))
    lines += [("streaming", streaming["summary"]), ("state", f"{facts['state_bytes']:,} bytes per symbol")]
    lines += _speed_lines(facts["times"], streaming["holdups"])
    lines += [("left alone", f"{layer['layer']}: {layer['reason']}") for layer in facts["left_alone"]]

    def row(layer: Facts) -> tuple[str, ...]:
        shape = "{steps} × {width} × {channels}".format_map(layer)
        runs = ""
        if layer["name"] in streaming["streamed"]:
            runs = "per tick"
        elif reason := streaming["windowed"].get(layer["name"]):
            runs = f"on the window: {reason}"
        return layer["name"], layer["kind"], shape, f"{layer['parameters']:,}", layer["precision"], runs

    header = ("layer", "kind", "steps × width × channels", "parameters", "precision", "runs")
    layers = [layer for layer in facts["layers"] if layer["precision"] != "float64"]
    if len(layers) < len(facts["layers"]):
        lines.append(("features", f"a float64 step of {len(facts['layers']) - len(layers)} layers comes first"))
    return [aligned(lines), aligned([header, *map(row, layers)])]
