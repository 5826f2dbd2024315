"""One run of a model in onnxruntime with every value kept, which gives all shapes and all constants."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import helper, numpy_helper

from ticktrim.errors import InputError
from ticktrim.graph.session import session

# Operators whose results hold their inputs' own numbers, perhaps moved or of another type.
_COPYING = (
    "Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Slice", "Split", "Gather", "Concat",
    "ArrayFeatureExtractor",
)  # fmt: skip


@dataclass(frozen=True)
class Trace:
    """A model with every value that it computed for one example."""

    model: onnx.ModelProto  # with its functions, and the branches that shapes decide, inlined
    nodes: list[onnx.NodeProto]  # those that depend on the window's numbers, in order
    values: dict[str, Any]  # by name: an array, or a list for a sequence
    varying: set[str]  # the values that depend on the window's numbers; the others are constants


def trace(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> Trace:
    """Runs again after inlining each `If` that the window does not decide, until none is left."""
    model = flattened(model)
    while True:
        values = _run(model, feed)
        _check_deterministic(model, values)
        nodes = []
        varying = set(feed)
        for node in model.graph.node:
            if node.op_type not in ("Shape", "Size") and varying.intersection(reads(node)):
                nodes.append(node)
                varying.update(filter(None, node.output))
        decided = [node for node in nodes if node.op_type == "If" and node.input[0] not in varying]
        if not decided:
            return Trace(model, nodes, values, varying)
        model = _with_branches(model, {node.output[0]: bool(values[node.input[0]]) for node in decided})


def flattened(model: onnx.ModelProto) -> onnx.ModelProto:
    """With its functions inlined, and each node after those that it reads. onnxruntime takes them in any order."""
    model = onnx.inliner.inline_local_functions(model) if model.functions else model
    nodes = model.graph.node
    makers = {name: index for index, node in enumerate(nodes) for name in node.output}
    needs = {index: [makers[name] for name in reads(node) if name in makers] for index, node in enumerate(nodes)}
    if all(need < index for index in needs for need in needs[index]):
        return model
    ordered = onnx.ModelProto()
    ordered.CopyFrom(model)
    del ordered.graph.node[:]
    try:
        ordered.graph.node.extend(nodes[index] for index in TopologicalSorter(needs).static_order())
    except CycleError:
        raise InputError("the model's nodes read each other in a circle: export it again") from None
    return ordered


def copies_of(nodes: Iterable[onnx.NodeProto], name: str) -> set[str]:
    """A value, and those that its numbers reach with no arithmetic on the way."""
    copies = {name}
    for node in nodes:
        data = node.input if node.op_type == "Concat" else node.input[:1]
        if node.op_type in _COPYING and copies.intersection(data):
            copies.update(node.output)
    return copies


def opsets(model: onnx.ModelProto) -> dict[str, int]:
    """The model's opset versions by domain, with "" for ONNX's own."""
    return {opset.domain.removesuffix("ai.onnx"): opset.version for opset in model.opset_import}


def attributes(node: onnx.NodeProto) -> dict[str, Any]:
    values = {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}
    return {name: value.decode() if isinstance(value, bytes) else value for name, value in values.items()}


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def reads(node: onnx.NodeProto) -> list[str]:
    """A node's inputs, and what its subgraphs capture."""
    names = [name for name in node.input if name]
    for graph in subgraphs(node):
        own = {value.name for value in graph.input} | {tensor.name for tensor in graph.initializer}
        own.update(name for inner in graph.node for name in inner.output)
        used = [name for inner in graph.node for name in reads(inner)] + [out.name for out in graph.output]
        names += [name for name in used if name not in own]
    return names


def rename(graph: onnx.GraphProto, prefix: str, outer: dict[str, str]) -> None:
    """Gives every name the prefix, subgraphs included, except those that stand for the `outer` values."""
    declared: list[Any] = [*graph.input, *graph.output, *graph.initializer, *graph.value_info]
    for value in declared:
        value.name = outer.get(value.name, prefix + value.name)
    for node in graph.node:
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [outer.get(name, name and prefix + name) for name in names]
        for inner in subgraphs(node):
            rename(inner, prefix, outer)


def _run(model: onnx.ModelProto, feed: Mapping[str, np.ndarray]) -> dict[str, Any]:
    names = [name for node in model.graph.node for name in node.output if name]
    exposed = onnx.ModelProto()
    exposed.CopyFrom(model)
    del exposed.graph.output[:], exposed.graph.value_info[:]
    exposed.graph.output.extend(onnx.ValueInfoProto(name=name) for name in names)
    results = session(exposed.SerializeToString(), optimize=False).run(names, feed)
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    return {**constants, **feed, **dict(zip(names, results, strict=True))}


def _check_deterministic(model: onnx.ModelProto, values: dict[str, Any]) -> None:
    for node in model.graph.node:
        # Dropout's third input says whether it is training.
        drops = node.op_type == "Dropout" and len(node.input) > 2 and values.get(node.input[2])
        if drops or node.op_type.startswith(("Random", "Bernoulli", "Multinomial")):
            raise InputError(f"the model draws random numbers ({node.op_type}): export it in evaluation mode")


def _with_branches(model: onnx.ModelProto, conditions: dict[str, bool]) -> onnx.ModelProto:
    """`conditions` holds each decided `If`'s, by the name of its first output."""
    inlined = onnx.ModelProto()
    inlined.CopyFrom(model)
    del inlined.graph.node[:]
    for node in model.graph.node:
        if node.output[0] not in conditions:
            inlined.graph.node.append(node)
            continue
        branch = attributes(node)["then_branch" if conditions[node.output[0]] else "else_branch"]
        inlined.graph.initializer.extend(branch.initializer)
        inlined.graph.node.extend(branch.node)
        for inner, outer in zip(branch.output, node.output, strict=True):
            inlined.graph.node.append(helper.make_node("Identity", [inner.name], [outer]))
    return inlined
