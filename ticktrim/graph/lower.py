"""ONNX to typed layers, checked against onnxruntime."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice

import numpy as np

from ticktrim.graph import guard
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Crop, Opaque, Shape
from ticktrim.graph.lowering import (
    attention,
    elementwise,
    layout,
    logic,
    opaque,
    optimised,
    over_time,
    quantized,
    recurrent,
    scalers,
    sliding,
    trees,
)
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, ElementMap, Unsupported
from ticktrim.graph.lowering.fold import REWRITES, fold
from ticktrim.graph.lowering.fuse import fuse_layernorm_gelu
from ticktrim.graph.lowering.known import check_known
from ticktrim.graph.lowering.naming import with_names
from ticktrim.graph.lowering.node_context import Lowering, NodeContext, Partial, Rule
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.probes import NOTHING_TO_CHECK, probes
from ticktrim.graph.session import ERRORS, ort, session
from ticktrim.graph.signature import Signature
from ticktrim.graph.source import examine, refusing_failures
from ticktrim.graph.trace import Trace, reads

log = logging.getLogger(__name__)

RULES: dict[str, Rule] = {
    **layout.RULES,
    **elementwise.RULES,
    **sliding.RULES,
    **attention.RULES,  # takes over the arithmetic that attention scores may pass through
    **logic.RULES,  # these two take over what is not attention from its rules
    **over_time.RULES,
    **optimised.RULES,
    **scalers.RULES,
    **quantized.RULES,
    **recurrent.RULES,
    **trees.RULES,
}

# Operators whose results' shapes depend on the numbers in their inputs, with the first such input's position.
_SHAPED_BY = {
    "NonZero": 0, "Unique": 0, "NonMaxSuppression": 0, "Range": 0, "ConstantOfShape": 0, "Compress": 1,
    "Reshape": 1, "Slice": 1, "Expand": 1, "Tile": 1, "TopK": 1, "Split": 1,
}  # fmt: skip

_MISMATCH = "its typed layers gave other signals than onnxruntime"
_MAX_REASON_CHARACTERS = 200
_CHECKED_PROBES = 3
_KEPT_WINDOWS = 24  # of the calibration windows


def lower(model: bytes, calibration: np.ndarray | None = None) -> Network:
    """Always gives the model's signals: at worst, the whole of it is one `Opaque` that says why.

    That is checked on the `calibration` windows, (n, T, features), or else on made-up ones.
    """
    if plain := guard.unguarded(model):
        one_window, guarded_layers = plain
        network = replace(lower(one_window, calibration), signature=examine(model)[0])
        return guard.with_guarded(network, guarded_layers)
    signature, trace = examine(model)
    with refusing_failures():
        reference = session(model)
    try:
        network = _typed(signature, trace)
        if calibration is not None:
            network = replace(network, calibration=calibration[:: max(1, len(calibration) // _KEPT_WINDOWS)].copy())
        _check(network, reference)
    except (Unsupported, *ERRORS) as error:
        reason = " ".join(str(error).split())[:_MAX_REASON_CHARACTERS]
        network = _finished(Network(signature, tuple(opaque.whole_model(signature, trace, reason))), {})
    return network


def _typed(signature: Signature, trace: Trace) -> Network:
    """Applies a rule to each node in turn, then simplifies the layers."""
    elements = ElementMap(Shape(signature.window, 1, signature.features), signature.dtype == "float64")
    window = np.full(trace.values[signature.input_name].shape, OTHER_WINDOW)
    window[:1] = signature.arrange(elements.ids(INPUT).swapaxes(0, 1))
    lowering = Lowering(trace, elements, {signature.input_name: window})
    readers = Counter(name for node in trace.nodes for name in set(reads(node)))
    for node in trace.nodes:
        if node.op_type in _SHAPED_BY and trace.varying.intersection(node.input[_SHAPED_BY[node.op_type] :]):
            raise Unsupported(f"{node.op_type}: its result's shape depends on the window")
        read = [name for name in node.output if readers[name] or name == signature.output_name]
        _apply_rule(NodeContext(lowering, node), read)
        if len(read) > 1 and not any(name in lowering.views or name in lowering.partials for name in read):
            with suppress(Unsupported):
                lowering.views |= opaque.enclosing_all(elements, trace, read, lowering.views, lowering.reasons)
        for name in node.output:
            if readers[name] > 1 and name not in lowering.partials:
                with suppress(Unsupported):
                    lowering.view(name)  # if it is opaque, one layer serves all its readers
    output = _signal(lowering, lowering.view(signature.output_name)[:1])
    network = Network(signature, tuple(elements.layers))
    network = network.with_layers(network.needed([output]))
    network = fold(network, (fuse_layernorm_gelu, over_time.fuse_softmax_pool, logic.drop_softplus_guard))
    return _finished(fold(network, REWRITES), elements.labels)


def _apply_rule(context: NodeContext, read: Sequence[str]) -> None:
    """Records the views of a node's outputs, or why it has none. `read` names those that the model goes on to use."""
    lowering = context.lowering
    outputs = context.node.output
    try:
        if context.operator not in RULES:
            raise Unsupported("there is no rule for it")
        check_known(context.node)
        if not all(np.size(lowering.trace.values[name]) for name in outputs[:1] if name):
            return  # an empty value
        results = RULES[context.operator](context)
    except (Unsupported, ValueError, IndexError) as error:  # the last two: numpy, on a form that no rule foresaw
        lowering.reasons.update(dict.fromkeys(filter(None, outputs), f"{context.operator}: {error}"))
        return
    if not isinstance(results, Sequence):
        results = [results]
    by_name = dict(zip(outputs, results, strict=False))
    if any(name in read and result is None for name, result in by_name.items()):
        # The whole node is opaque, or else it would run twice: as a typed layer, and again for that output.
        lowering.reasons.update(dict.fromkeys(read, f"{context.operator}: the model reads its inner state"))
        return
    for name, result in by_name.items():
        if isinstance(result, Partial):
            lowering.partials[name] = result
        elif result is not None:
            lowering.views[name] = result


def _signal(lowering: Lowering, ids: np.ndarray) -> str:
    """The value that, flattened, is the signal."""
    elements = lowering.elements
    try:
        steps, width, _ = elements.order(ids).shape
    except Unsupported:
        steps = width = 1
    name = lowering.value(ids.reshape(steps, width, -1))
    return elements.add(Crop, (name,), 0, steps) if name == INPUT else name  # a network has at least one layer


def _finished(network: Network, labels: Mapping[str, str]) -> Network:
    """With names for people, and each opaque layer tried on a batch."""
    named = with_names(network, labels)
    return named.replacing(*(opaque.with_batching(layer) for layer in named.layers if isinstance(layer, Opaque)))


def _check(network: Network, reference: ort.InferenceSession) -> None:
    """Raises `Unsupported` unless the layers are seen to give the signals of the model as it was given."""
    signature = network.signature
    rows = signature.batch if isinstance(signature.batch, int) else 1

    def predict(window: np.ndarray) -> np.ndarray:
        batch = signature.arrange(window[None].repeat(rows, axis=0)).astype(signature.dtype, order="C")
        try:
            return reference.run(None, {signature.input_name: batch})[0][0]
        except ERRORS:  # an id that the model's table lacks, say
            return np.full(signature.signal_shape, np.nan)

    checked = list(islice(probes(network, predict), _CHECKED_PROBES))
    if not checked:
        log.warning("a model runs whole in onnxruntime, because %s: compress it, on your data", NOTHING_TO_CHECK)
        raise Unsupported(NOTHING_TO_CHECK)
    compared = [probe.windows[probe.reference.is_finite] for probe in checked]
    ours = np.split(
        signals(network, np.concatenate(compared)), np.cumsum([len(each) for each in compared[:-1]]).astype(int)
    )
    for probe, each in zip(checked, ours, strict=True):
        if not probe.is_matched_by(each, int8=network.has_int8):
            log.warning("a model runs whole in onnxruntime, because %s: please report this fault", _MISMATCH)
            raise Unsupported(_MISMATCH)
