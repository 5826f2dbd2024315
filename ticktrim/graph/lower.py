"""ONNX to typed layers, checked against onnxruntime."""

from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from ticktrim.graph.agreement import agrees, probe_windows
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Activation, Combine, Conv, Crop, Layer, Opaque, Recurrent, Shape
from ticktrim.graph.lowering import attention, elementwise, layout, quantized, recurrent, sliding
from ticktrim.graph.lowering import opaque as walls
from ticktrim.graph.lowering.element_map import FOREIGN, Ledger, Unsupported
from ticktrim.graph.lowering.fold import REWRITES, fold
from ticktrim.graph.lowering.node_context import Lowering, Partial, Rule, Site
from ticktrim.graph.lowering.recognize import spelt_out
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.session import ERRORS, ort, session
from ticktrim.graph.signature import Signature
from ticktrim.graph.source import examine, refusing_failures
from ticktrim.graph.trace import Trace, reads

RULES: dict[str, Rule] = {
    **layout.RULES,
    **elementwise.RULES,
    **sliding.RULES,
    **attention.RULES,  # takes over the arithmetic that attention scores may pass through
    **quantized.RULES,
    **recurrent.RULES,
}

# Operators whose results' shapes follow the numbers in their inputs from this one on.
_SHAPED_BY = {
    "NonZero": 0, "Unique": 0, "NonMaxSuppression": 0, "Range": 0, "ConstantOfShape": 0, "Compress": 1,
    "Reshape": 1, "Slice": 1, "Expand": 1, "Tile": 1, "TopK": 1, "Split": 1,
}  # fmt: skip


def lower(model: bytes) -> Network:
    """Always gives the model's signals: at worst, the whole of it is one `Opaque` that says why."""
    signature, trace = examine(model)
    with refusing_failures():
        reference = session(model)
    try:
        network = _typed(signature, trace)
        _check(network, reference)
    except (Unsupported, *ERRORS) as error:
        reason = " ".join(str(error).split())[:200]
        network = _finished(Network(signature, tuple(walls.whole_model(signature, trace, reason))), {})
    return network


def _typed(signature: Signature, trace: Trace) -> Network:
    ledger = Ledger(Shape(signature.window, 1, signature.features), signature.dtype == "float64")
    window = np.full(trace.values[signature.input_name].shape, FOREIGN)
    window[:1] = signature.arrange(ledger.ids(INPUT).swapaxes(0, 1))
    lowering = Lowering(trace, ledger, {signature.input_name: window})
    readers = Counter(name for node in trace.nodes for name in set(reads(node)))
    for node in trace.nodes:
        if trace.varying.intersection(node.input[_SHAPED_BY.get(node.op_type, len(node.input)) :]):
            raise Unsupported(f"{node.op_type}: its result's shape depends on the window")
        _apply(Site(lowering, node))
        for name in node.output:
            if readers[name] > 1 and name not in lowering.partials:
                with suppress(Unsupported):
                    lowering.view(name)  # one wall for all its readers, not a copy in each of theirs
    output = _signal(lowering, lowering.view(signature.output_name)[:1])
    network = Network(signature, tuple(ledger.layers))
    network = fold(network.with_layers(network.needed([output])), (spelt_out,))
    return _finished(fold(network, REWRITES), ledger.labels)


def _apply(site: Site) -> None:
    lowering, outputs = site.lowering, site.node.output
    try:
        if site.operator not in RULES:
            raise Unsupported("there is no rule for it")
        if not all(np.size(lowering.trace.values[name]) for name in outputs[:1] if name):
            return  # an empty value
        results = RULES[site.operator](site)
    except (Unsupported, ValueError, IndexError) as error:  # the last two: numpy, on a form that no rule foresaw
        lowering.reasons.update(dict.fromkeys(filter(None, outputs), f"{site.operator}: {error}"))
        return
    for name, result in zip(outputs, results if isinstance(results, Sequence) else [results], strict=False):
        if result is None:
            lowering.reasons[name] = f"{site.operator}: the model reads its inner state"
        elif isinstance(result, Partial):
            lowering.partials[name] = result
        else:
            lowering.views[name] = result


def _signal(lowering: Lowering, ids: np.ndarray) -> str:
    """The value that, flattened, is the signal."""
    ledger = lowering.ledger
    try:
        steps, width, _ = ledger.order(ids).shape
    except Unsupported:
        steps = width = 1
    name = lowering.value(ids.reshape(steps, width, -1), "the output")
    return ledger.add(Crop, (name,), 0, steps) if name == INPUT else name


def _finished(network: Network, labels: Mapping[str, str]) -> Network:
    """With names for people, and each wall tried on a batch."""
    names, counts = {INPUT: INPUT}, Counter[str]()
    given = {name: label for name, label in labels.items() if label not in ("conv", "pad", "sum")}
    layers = []
    for layer in network.layers:
        name = given.get(layer.name)
        stem = labels[layer.name] if layer.name in labels and not name else _stem(layer, network)
        while not name or name in names.values():
            counts[stem] += 1
            name = f"{stem}{counts[stem]}" if f"{stem}{counts[stem]}" not in given.values() else None
        names[layer.name] = name
        layer = replace(layer, name=name, inputs=tuple(names[each] for each in layer.inputs))
        if isinstance(layer, Conv) and stem == "conv":
            layer = replace(layer, unit_kind="filters")
        layers.append(walls.with_batching(layer) if isinstance(layer, Opaque) else layer)
    return network.with_layers(layers)


def _stem(layer: Layer, network: Network) -> str:
    match layer:
        case Conv():
            steps, width, _ = network.shapes[layer.name]
            slides = (layer.time.taps > 1 and steps > 1) or (layer.across.taps > 1 and width > 1)
            return "conv" if slides else "dense"
        case Recurrent():
            return layer.cell
        case Activation():
            return layer.function
        case Combine():
            return layer.operation
    return type(layer).__name__.lower()


def _check(network: Network, reference: ort.InferenceSession) -> None:
    """Compares signals on random windows, allowing for what rounding alone does to the model."""
    signature, rng = network.signature, np.random.default_rng(1)
    windows = probe_windows(signature)
    nudged = windows * (1 + 4 * np.finfo(signature.dtype).eps * rng.choice([-1, 1], windows.shape))
    rows = signature.batch if isinstance(signature.batch, int) else 1

    def run(window: np.ndarray) -> np.ndarray:
        batch = signature.arrange(window[None].repeat(rows, axis=0)).astype(signature.dtype, order="C")
        return reference.run(None, {signature.input_name: batch})[0][0]

    for window, other, ours in zip(windows, nudged, signals(network, windows), strict=True):
        theirs, beside = run(window), run(other)
        if np.isfinite(theirs).all() and np.isfinite(beside).all():
            slack = 20 * np.abs(theirs - beside).max()
            if not agrees(ours, theirs, int8=network.has_int8, slack=slack):
                raise Unsupported("its typed layers gave other signals than onnxruntime")
