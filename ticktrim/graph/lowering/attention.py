"""Rules for `MatMul`, and for attention, which exporters spread over many nodes.

A product of two computed values starts `AttentionScores`. Scaling, masking and Softmax are noted on them, and the
product with the values makes the layer. If anything else reads them, those nodes become an opaque layer.
"""

from dataclasses import dataclass, replace

import numpy as np

from ticktrim.graph.layers import HIDDEN, Attention
from ticktrim.graph.lowering import dense, elementwise
from ticktrim.graph.lowering.element_map import OTHER_WINDOW, Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Partial, Result, Rule


@dataclass(frozen=True)
class AttentionScores(Partial):
    """query·keyᵀ × scale + mask, not yet a layer. `view` holds positions in its (heads, queries, keys) array."""

    query: np.ndarray  # ids, (heads, steps, size)
    key: np.ndarray
    mask: np.ndarray
    scale: np.ndarray  # Keras masks by multiplying, so this too has a number for each score
    normalized: bool = False  # whether Softmax has been applied


@dataclass(frozen=True)
class _NotANumber(Partial):
    """IsNaN of the scores, by which torch finds rows that the mask hides entirely."""


def matmul(context: NodeContext) -> Result:
    scores = context.partial(0)
    if isinstance(scores, AttentionScores) and scores.normalized and context.varies(1):
        return _attend(context, scores, context.view(1)).reshape(context.shape)
    scores = context.partial(1)
    if isinstance(scores, AttentionScores) and scores.normalized and context.varies(0):  # valuesᵀ @ scoresᵀ
        mixed = _attend(context, replace(scores, view=_transposed(scores.view)), _transposed(context.view(0)))
        return _transposed(mixed).reshape(context.shape)
    if not context.varies(1):
        return dense.with_weight(context, context.view(0, channel_axis=-1), context.constant(1)).reshape(context.shape)
    if context.example(0).ndim < 2 or context.example(1).ndim < 2:
        raise Unsupported("it multiplies by a vector")
    if not context.varies(0):  # W @ x = (xᵀ @ Wᵀ)ᵀ
        turned = dense.with_weight(context, _transposed(context.view(1)), _transposed(context.constant(0)))
        *leading, rows, columns = context.shape
        return _transposed(turned.reshape(*leading, columns, rows))
    return _scores(context.view(0), _transposed(context.view(1)))


def einsum(context: NodeContext) -> Result:
    """With its axes reordered and merged, an Einsum of two is (shared, rows, summed) @ (shared, summed, columns)."""
    inputs, _, result = context.attributes["equation"].replace(" ", "").partition("->")
    terms = inputs.split(",")
    if len(terms) != 2 or "." in inputs or not result:
        raise Unsupported("it is not a plain product of two")
    # The left factor is the scores if there are any, and never the constant.
    first = 1 if not context.varies(0) or isinstance(context.partial(1), AttentionScores) else 0
    second = 1 - first
    left, right = terms[first], terms[second]
    shared = [letter for letter in left if letter in right and letter in result]
    summed = [letter for letter in left if letter in right and letter not in result]
    rows = [letter for letter in left if letter not in right]
    columns = [letter for letter in right if letter not in left]
    takes_diagonal = any(len(set(term)) < len(term) for term in terms)
    if sorted(shared + rows + columns) != sorted(result) or takes_diagonal:
        raise Unsupported("it is not a plain product of two")
    sizes = dict(zip(left + right, context.example(first).shape + context.example(second).shape, strict=True))

    def merged(array: np.ndarray, letters: str, *groups: list[str]) -> np.ndarray:
        """With one axis for each group of letters."""
        ordered = array.transpose([letters.index(letter) for group in groups for letter in group])
        return ordered.reshape([np.prod([sizes[letter] for letter in group], dtype=int) for group in groups])

    def restored(array: np.ndarray) -> np.ndarray:
        """A (shared, rows, columns) product with the axes of the Einsum's result."""
        letters = shared + rows + columns
        return array.reshape([sizes[each] for each in letters]).transpose([letters.index(each) for each in result])

    other = context.view(second) if context.varies(second) else context.constant(second)
    other = merged(other, right, shared, summed, columns)
    scores = context.partial(first)
    if isinstance(scores, AttentionScores) and scores.normalized and context.varies(second):
        scores = replace(scores, view=merged(scores.view, left, shared, rows, summed))
        return restored(_attend(context, scores, other))
    view = merged(context.view(first), left, shared, rows, summed)
    if not context.varies(second):
        return restored(dense.with_weight(context, view, other))
    scores = _scores(view, _transposed(other))
    return replace(scores, view=restored(scores.view))


def arithmetic(context: NodeContext) -> Result:
    """Add, Mul and Div by a constant mask or scale the scores. On anything else they are elementwise."""
    position = 0 if context.varies(0) else 1
    scores = context.partial(position)
    if not isinstance(scores, AttentionScores) or scores.normalized or context.varies(1 - position):
        return elementwise.arithmetic(context)
    constant = context.constant(1 - position)
    if context.operator == "Add":
        return _masked(scores, context.shape, constant)
    if context.operator == "Div" and position == 1:
        return elementwise.arithmetic(context)
    factor = _spread(scores, context.shape, constant if context.operator == "Mul" else 1 / constant)
    if np.isinf(scores.mask[factor <= 0]).any():
        raise Unsupported("it scales away its own mask")
    return replace(
        scores, view=scores.view.reshape(context.shape), scale=scores.scale * factor, mask=scores.mask * factor
    )


def where(context: NodeContext) -> Result:
    """Where masks the scores, or picks between two computed values by a constant condition."""
    position, other = (1, 2) if context.varies(1) else (2, 1)
    scores = context.partial(position)
    if isinstance(scores, AttentionScores) and not context.varies(other):
        condition = context.partial(0)
        if isinstance(condition, _NotANumber) and condition.view is scores.view and position == 2:
            return scores  # no score is NaN: `_attend` refuses a mask that hides a whole row
        if not scores.normalized and (context.constant(other) <= HIDDEN).all():
            visible = context.constant(0) == (position == 1)
            return _masked(scores, context.shape, np.where(visible, 0, -np.inf))
    if context.varies(0) or not (context.varies(1) and context.varies(2)):
        raise Unsupported("it chooses between values")
    return np.where(context.constant(0), context.view(1), context.view(2))


def is_nan(context: NodeContext) -> Result:
    scores = context.partial()
    if not isinstance(scores, AttentionScores):
        raise Unsupported("there is no rule for it")
    return _NotANumber(scores.view)


def softmax(context: NodeContext) -> Result:
    scores = context.partial()
    if not isinstance(scores, AttentionScores) or scores.normalized:
        return elementwise.softmax(context)
    one_axis = context.opset >= elementwise.SOFTMAX_ONE_AXIS_OPSET
    axis = context.attributes.get("axis", -1 if one_axis else 1)
    if one_axis or axis % scores.view.ndim == scores.view.ndim - 1:
        for candidate in (scores, _exchanged(scores)):
            if _runs_over_keys(candidate, axis):
                return replace(candidate, normalized=True)
    raise Unsupported("it normalises scores over something other than the keys")


def _runs_over_keys(scores: AttentionScores, axis: int) -> bool:
    """Whether each line along `axis` holds one query's scores for all the keys, in order."""
    lines = np.moveaxis(scores.view, axis, -1)
    keys = scores.mask.shape[2]
    query = lines[..., :1] // keys
    return lines.shape[-1] == keys and bool((lines == query * keys + np.arange(keys)).all())


def _exchanged(scores: AttentionScores) -> AttentionScores:
    """The same scores, with the product's first factor taken for the keys."""
    mask, scale = (table.swapaxes(1, 2).copy() for table in (scores.mask, scores.scale))
    places = np.arange(mask.size).reshape(mask.shape).swapaxes(1, 2).ravel()
    return AttentionScores(places[scores.view], scores.key, scores.query, mask, scale)


def fused(context: NodeContext) -> Result:
    """The Attention operator of opset 23."""
    if context.attributes.get("softcap") or any(context.node.input[4:]) or len(context.shape) != 4:
        raise Unsupported("it caps its scores, keeps a cache or packs its heads")
    if len({context.example(position).shape[1] for position in range(3)}) > 1:
        raise Unsupported("its heads share keys")
    scores = _scores(context.view(0), context.view(1))
    mask = context.constant(3, np.float32(0))
    mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    if context.attributes.get("is_causal"):
        mask = mask + np.triu(np.full(scores.mask.shape[1:], -np.inf), 1)
    scores = replace(scores, scale=scores.scale * context.attributes.get("scale", scores.query.shape[2] ** -0.5))
    return _attend(context, _masked(scores, scores.view.shape, mask), context.view(2)).reshape(context.shape)


def _transposed(array: np.ndarray) -> np.ndarray:
    return array.swapaxes(-1, -2)


def _scores(query: np.ndarray, key: np.ndarray) -> AttentionScores:
    """query @ keyᵀ, for views that end in (steps, size). All their leading axes count as heads."""
    leading = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    query, key = _by_head(query, leading), _by_head(key, leading)
    mask = np.zeros((*query.shape[:2], key.shape[1]), np.float32)
    return AttentionScores(
        np.arange(mask.size).reshape(*leading, *mask.shape[1:]), query, key, mask, np.ones_like(mask)
    )


def _by_head(view: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(view, (*leading, *view.shape[-2:])).reshape(-1, *view.shape[-2:])


def _masked(scores: AttentionScores, shape: tuple[int, ...], addend: np.ndarray) -> AttentionScores:
    return replace(scores, view=scores.view.reshape(shape), mask=scores.mask + _spread(scores, shape, addend))


def _spread(scores: AttentionScores, shape: tuple[int, ...], constant: np.ndarray) -> np.ndarray:
    """A constant that meets the scores in a result of `shape`, as (heads, query steps, key steps)."""
    if np.prod(shape) != scores.mask.size or len(np.unique(scores.view)) != scores.mask.size:
        raise Unsupported("it reads part of the attention scores")
    table = np.empty_like(scores.mask)
    table.flat[scores.view.ravel()] = np.broadcast_to(constant, shape).ravel()
    return table


def _attend(context: NodeContext, scores: AttentionScores, value: np.ndarray) -> np.ndarray:
    """A view of scores @ value, as (heads, query steps, size)."""
    leading = np.broadcast_shapes(scores.view.shape[:-2], value.shape[:-2])
    weights, value = _by_head(scores.view, leading), _by_head(value, leading)
    if not np.array_equal(weights, np.arange(scores.mask.size).reshape(scores.mask.shape)):
        raise Unsupported("its attention scores are rearranged")
    own = np.flatnonzero(value[:, 0, 0] != OTHER_WINDOW)
    masks = scores.mask[own]
    scales = np.unique(scores.scale[own][masks > HIDDEN])
    hides_a_row = masks.max(axis=2).min() <= HIDDEN
    if (masks != masks[0]).any() or hides_a_row or len(scales) > 1:
        raise Unsupported("its attention mask differs between heads, hides a whole row or reweights the scores")
    if context.example(1).dtype != np.float32:
        raise Unsupported("its attention is float64")
    by_head = (scores.query, scores.key, value)
    inputs = tuple(context.value(each[own].swapaxes(0, 1).reshape(each.shape[1], 1, -1)) for each in by_head)
    mask = masks[0] if masks.any() else None
    name = context.label(context.elements.add(Attention, inputs, len(own), float(scales[0]), mask))
    shape = (*weights.shape[:2], value.shape[2])
    order = np.arange(np.prod(shape)).reshape(shape)[own].swapaxes(0, 1)
    return context.elements.view(name, order, shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("Add", "Mul", "Div"), arithmetic),
    "Attention": fused,
    "Einsum": einsum,
    "Gemm": dense.gemm,
    "IsNaN": is_nan,
    "MatMul": matmul,
    "Softmax": softmax,
    "Where": where,
}
