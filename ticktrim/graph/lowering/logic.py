"""Rules for comparisons, `Where`, ids and embeddings.

Layers compute only floats. So a boolean is 0 or 1, and an integer is a float without a fraction.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ticktrim.graph.layers import COMPARISONS, Activation, Choose, Combine, Crop, Fill, Layer, Lookup, Select
from ticktrim.graph.lowering import attention, elementwise, layout
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Partial, Result, Rule
from ticktrim.graph.network import Network

_SOFTPLUS_IS_LINEAR = 20  # from here on, softplus(x) rounds to x in float32

# By ONNX operator: the comparison, and whether its operands change places.
_COMPARING = {
    "Equal": ("equal", False),
    "Less": ("less", False),
    "LessOrEqual": ("less_or_equal", False),
    "Greater": ("less", True),
    "GreaterOrEqual": ("less_or_equal", True),
}


@dataclass(frozen=True)
class _Whole(Partial):
    """Booleans or integers, whose `view` holds them as floats."""


@dataclass(frozen=True)
class _Widened(Partial):
    """The float32 numbers of `view` as float64, which is how torch's older exporter gives them to IsInf."""


class _AsFloats(NodeContext):
    """A node that sees the floats which stand for its booleans and integers."""

    def view(self, position: int = 0, channel_axis: int | None = None) -> np.ndarray:
        whole = self.partial(position)
        return whole.view if isinstance(whole, _Whole) else super().view(position, channel_axis)

    def example(self, position: int) -> np.ndarray:
        value = super().example(position)
        return value if value.dtype.kind == "f" else value.astype(np.float32)


def _as_floats(context: NodeContext) -> _AsFloats:
    return _AsFloats(context.lowering, context.node)


def _in_precision(context: NodeContext, view: np.ndarray, double: bool) -> np.ndarray:
    if double and not context.elements.is_double(view):
        raise Unsupported("it turns float32 into float64")
    return view if double else elementwise.narrowed(context, view)


def _operands(context: NodeContext, positions: tuple[int, ...], like: np.ndarray | None = None) -> list[np.ndarray]:
    """Views of these inputs in one precision: that of `like`, or else of the first input that is computed."""
    floats = _as_floats(context)
    views = {position: floats.view(position) for position in positions if context.varies(position)}
    like = np.broadcast_to(next(iter(views.values())) if like is None else like, context.shape)
    return [
        _in_precision(context, views[position], context.elements.is_double(like))
        if position in views
        else elementwise.fill(context, like, context.constant(position))
        for position in positions
    ]


def compare(context: NodeContext) -> Result:
    comparison, exchanged = _COMPARING[context.operator]
    return _Whole(elementwise.combine(context, comparison, *_operands(context, (1, 0) if exchanged else (0, 1))))


def connect(context: NodeContext) -> Result:
    """And, Or and Xor."""
    operation = {"And": "min", "Or": "max", "Xor": "equal"}[context.operator]
    result = elementwise.combine(context, operation, *_operands(context, (0, 1)))
    return _Whole(_is_zero(context, result) if context.operator == "Xor" else result)


def _is_zero(context: NodeContext, view: np.ndarray) -> np.ndarray:
    return elementwise.combine(context, "equal", view, elementwise.fill(context, view, 0))


def is_nan(context: NodeContext) -> Result:
    if isinstance(context.partial(), attention.AttentionScores):
        return attention.is_nan(context)
    return _Whole(elementwise.activate(context, context.view(), "is_nan"))


def is_inf(context: NodeContext) -> Result:
    widened = context.partial()
    view = widened.view if isinstance(widened, _Widened) else context.view()
    negative = context.attributes.get("detect_negative", 1)
    positive = context.attributes.get("detect_positive", 1)
    if negative and positive:
        view = elementwise.activate(context, view, "abs")
    sought = np.inf if positive else -np.inf if negative else np.nan  # nothing equals a NaN
    return _Whole(elementwise.combine(context, "equal", view, elementwise.fill(context, view, sought)))


def where(context: NodeContext) -> Result:
    masks_scores = any(isinstance(context.partial(position), attention.AttentionScores) for position in (1, 2))
    only_moves = context.dtype.kind == "f" and not context.varies(0) and context.varies(1) and context.varies(2)
    if masks_scores or only_moves:
        return attention.where(context)
    floats = _as_floats(context)
    like = floats.view(next(position for position in (1, 2, 0) if context.varies(position)))
    if context.dtype.kind == "f":
        like = _in_precision(context, like, _wants_double(context))
    chosen = elementwise.between(context, Choose, _operands(context, (0, 1, 2), like))
    return chosen if context.dtype.kind == "f" else _Whole(chosen)


def _wants_double(context: NodeContext) -> bool:
    if context.dtype not in (np.float32, np.float64):
        raise Unsupported(f"it computes in {context.dtype}")
    return context.dtype == np.float64


def cast(context: NodeContext) -> Result:
    before = context.example(0).dtype
    after = context.dtype
    if (before, after) == (np.float32, np.float64):
        context.lowering.reasons[context.node.output[0]] = "Cast: it turns float32 into float64"  # for other readers
        return _Widened(context.view())
    if before.kind == after.kind == "f":
        return elementwise.cast(context)
    view = _as_floats(context).view()
    if after.kind == "f":
        return _in_precision(context, view, _wants_double(context))
    if after.kind == "b":
        is_boolean = before.kind == "b" or _holds_booleans(context, view)
        return _Whole(view if is_boolean else _is_zero(context, _is_zero(context, view)))
    if before.kind != "b" and after not in (np.int32, np.int64):
        raise Unsupported(f"it turns {before} into {after}")
    is_whole = before.kind != "f" or _is_truncated(context, view)
    return _Whole(view if is_whole else elementwise.activate(context, view, "trunc"))


def _is_truncated(context: NodeContext, view: np.ndarray) -> bool:
    """Whether it has no fractions already, as where an emitted model casts ids back."""
    maker = context.elements.maker(view)
    if not (isinstance(maker, Activation) and maker.function == "trunc"):
        return False
    return bool(np.isin(view[view != OTHER_WINDOW], context.elements.ids(maker.name)).all())


def _holds_booleans(context: NodeContext, view: np.ndarray) -> bool:
    """Whether all its numbers are 0 or 1 already, as where an emitted model casts a condition back."""
    elements = context.elements
    booleans: set[str] = set()
    for layer in elements.layers:
        match layer:
            case Activation(function="is_nan"):
                booleans.add(layer.name)
            case Combine() if layer.operation in COMPARISONS:
                booleans.add(layer.name)
            case Combine(operation="min" | "max") | Crop() | Select() if booleans.issuperset(layer.inputs):
                booleans.add(layer.name)
    sources = np.unique(elements.locate(view[view != OTHER_WINDOW]).source)
    return booleans.issuperset(elements.names[number] for number in sources)


def gather(context: NodeContext) -> Result | list[Result]:
    """An embedding, if the table is the constant and the index is computed."""
    if context.varies(0):
        return layout.move(context)
    table = context.constant(0)
    if context.attributes.get("axis", 0) % table.ndim:
        raise Unsupported("it looks up a table by another axis than its first")
    is_float = table.dtype.kind == "f"
    double = is_float and _wants_double(context)
    ids = _in_precision(context, _as_floats(context).view(1), double).reshape(-1, 1)
    rows = table.reshape(len(table), -1).astype(np.float64 if double else np.float32)
    order = context.elements.row_order(ids)
    name = context.label(context.elements.add(Lookup, (context.value(ids[order]),), rows))
    channels = rows.shape[1]
    view = context.elements.view(name, order[..., None] * channels + np.arange(channels), context.shape)
    return view if is_float else _Whole(view)


def _also_on_integers(rule: Rule) -> Rule:
    """For an operator that gives whole numbers from whole numbers, such as one that shifts or clamps an id."""

    def extended(context: NodeContext) -> Result | Sequence[Result | None]:
        if context.dtype.kind == "f":
            return rule(context)
        if context.dtype not in (np.int32, np.int64):
            raise Unsupported(f"it computes in {context.dtype}")
        return _Whole(np.asarray(rule(_as_floats(context))))

    return extended


def drop_softplus_guard(network: Network, layer: Layer) -> list[Layer] | None:
    """A rewrite: where(x > 20, x, softplus(x)), as torch's default exporter writes it, is softplus(x)."""
    if not isinstance(layer, Choose) or layer.name in network.doubles:
        return None
    x = layer.inputs[1]
    match [network.by_name.get(name) for name in layer.inputs]:
        case [Combine(operation="less") as test, _, Activation(function="softplus") as softplus]:
            threshold = network.by_name.get(test.inputs[0])
            is_guard = isinstance(threshold, Fill) and threshold.table.min() >= _SOFTPLUS_IS_LINEAR
            if is_guard and test.inputs[1] == softplus.inputs[0] == x:
                return [Activation(layer.name, (x,), "softplus")]
    return None


RULES: dict[str, Rule] = {
    **{name: _also_on_integers(attention.RULES[name]) for name in ("Add", "Mul")},
    **{name: _also_on_integers(elementwise.RULES[name]) for name in ("Abs", "Clip", "Max", "Min", "Neg", "Sub")},
    **dict.fromkeys(_COMPARING, compare),
    **dict.fromkeys(("And", "Or", "Xor"), connect),
    **dict.fromkeys(("Cast", "CastLike"), cast),
    "Gather": gather,
    "IsInf": is_inf,
    "IsNaN": is_nan,
    "Not": lambda context: _Whole(_is_zero(context, _as_floats(context).view())),
    "Where": where,
}
