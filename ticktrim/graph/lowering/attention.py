"""Rules for `MatMul`, and for attention, which exporters spread over many nodes.

A product of two computed values starts `Scores`. Scaling, masking and Softmax are noted on them, and the product
with the values makes the layer. If anything else reads them, those nodes become a wall.
"""

from dataclasses import dataclass, replace

import numpy as np

from ticktrim.graph.layers import Attention
from ticktrim.graph.lowering import dense, elementwise
from ticktrim.graph.lowering.element_map import FOREIGN, Unsupported
from ticktrim.graph.lowering.node_context import Partial, Result, Rule, Site

_HIDDEN = -1e9  # no score outweighs a mask this low


@dataclass(frozen=True)
class Scores(Partial):
    """`view` holds positions in the (heads, query steps, key steps) array of products × scale + mask."""

    query: np.ndarray  # ids, (heads, steps, size)
    key: np.ndarray
    mask: np.ndarray
    scale: np.ndarray  # Keras masks by multiplying, so this too has a number for each score
    normalized: bool = False


@dataclass(frozen=True)
class _NotANumber(Partial):
    """Where a row of scores was masked out entirely."""


def matmul(site: Site) -> Result:
    scores = site.partial(0)
    if isinstance(scores, Scores) and scores.normalized and site.varies(1):
        return _attend(site, scores, site.view(1)).reshape(site.shape)
    scores = site.partial(1)
    if isinstance(scores, Scores) and scores.normalized and site.varies(0):
        mixed = _attend(site, replace(scores, view=scores.view.swapaxes(-1, -2)), site.view(0).swapaxes(-1, -2))
        return mixed.swapaxes(-1, -2).reshape(site.shape)
    if not site.varies(1):
        return dense.with_weight(site, site.view(0, channel_axis=-1), site.constant(1)).reshape(site.shape)
    if site.example(0).ndim < 2 or site.example(1).ndim < 2:
        raise Unsupported("it multiplies by a vector")
    if not site.varies(0):
        turned = dense.with_weight(site, site.view(1).swapaxes(-1, -2), site.constant(0).swapaxes(-1, -2))
        return turned.reshape(*site.shape[:-2], *site.shape[:-3:-1]).swapaxes(-1, -2)
    return _scores(site.view(0), site.view(1).swapaxes(-1, -2))


def einsum(site: Site) -> Result:
    """With its axes reordered and merged, an Einsum of two is a MatMul."""
    terms, _, result = site.attributes["equation"].replace(" ", "").partition("->")
    if terms.count(",") != 1 or "." in terms or not result:
        raise Unsupported("it is not a plain product of two")
    first = 1 if not site.varies(0) or isinstance(site.partial(1), Scores) else 0
    left, right = terms.split(",")[first], terms.split(",")[1 - first]
    shared, summed = ([a for a in left if a in right and (a in result) == kept] for kept in (True, False))
    rows, columns = [a for a in left if a not in right], [a for a in right if a not in left]
    if sorted(shared + rows + columns) != sorted(result) or len({*left}) + len({*right}) < len(terms) - 1:
        raise Unsupported("it is not a plain product of two")
    sizes = dict(zip(left + right, site.example(first).shape + site.example(1 - first).shape, strict=True))

    def merged(array: np.ndarray, letters: str, *groups: list[str]) -> np.ndarray:
        ordered = array.transpose([letters.index(letter) for group in groups for letter in group])
        return ordered.reshape([np.prod([sizes[letter] for letter in group], dtype=int) for group in groups])

    def restored(array: np.ndarray) -> np.ndarray:
        letters = shared + rows + columns
        return array.reshape([sizes[each] for each in letters]).transpose([letters.index(each) for each in result])

    scores, other = site.partial(first), site.view(1 - first) if site.varies(1 - first) else site.constant(1 - first)
    other = merged(other, right, shared, summed, columns)
    if isinstance(scores, Scores) and scores.normalized and site.varies(1 - first):
        return restored(_attend(site, replace(scores, view=merged(scores.view, left, shared, rows, summed)), other))
    view = merged(site.view(first), left, shared, rows, summed)
    if not site.varies(1 - first):
        return restored(dense.with_weight(site, view, other))
    scores = _scores(view, other.swapaxes(-1, -2))
    return replace(scores, view=restored(scores.view))


def arithmetic(site: Site) -> Result:
    position = 0 if site.varies(0) else 1
    scores = site.partial(position)
    if not isinstance(scores, Scores) or scores.normalized or site.varies(1 - position):
        return elementwise.arithmetic(site)
    constant = site.constant(1 - position)
    if site.operator == "Add":
        return _masked(scores, site.shape, constant)
    if site.operator == "Div" and position == 1:
        return elementwise.arithmetic(site)
    factor = _spread(scores, site.shape, constant if site.operator == "Mul" else 1 / constant)
    if np.isinf(scores.mask[factor <= 0]).any():
        raise Unsupported("it scales away its own mask")
    return replace(scores, view=scores.view.reshape(site.shape), scale=scores.scale * factor, mask=scores.mask * factor)


def where(site: Site) -> Result:
    position = 1 if site.varies(1) else 2
    scores = site.partial(position)
    if isinstance(scores, Scores) and not site.varies(3 - position):
        flagged = site.partial(0)
        if isinstance(flagged, _NotANumber) and flagged.view is scores.view and position == 2:
            return scores  # no row is: `_attend` refuses a mask that hides a whole one
        if not scores.normalized and (site.constant(3 - position) <= _HIDDEN).all():
            return _masked(scores, site.shape, np.where(site.constant(0) == (position == 1), 0, -np.inf))
    if site.varies(0) or not (site.varies(1) and site.varies(2)):
        raise Unsupported("it chooses between values")
    return np.where(site.constant(0), site.view(1), site.view(2))


def is_nan(site: Site) -> Result:
    scores = site.partial()
    if not isinstance(scores, Scores):
        raise Unsupported("there is no rule for it")
    return _NotANumber(scores.view)


def softmax(site: Site) -> Result:
    scores, axis = site.partial(), site.attributes.get("axis", -1 if site.opset >= 13 else 1)
    if not isinstance(scores, Scores) or scores.normalized:
        return elementwise.softmax(site)
    last_axis = axis % scores.view.ndim == scores.view.ndim - 1
    for candidate in (scores, _exchanged(scores)) if last_axis or site.opset >= 13 else ():
        rows, keys = np.moveaxis(candidate.view, axis, -1), candidate.mask.shape[2]
        if rows.shape[-1] == keys and (rows - rows[..., :1] // keys * keys == np.arange(keys)).all():
            return replace(candidate, normalized=True)
    raise Unsupported("it normalises scores over something other than the keys")


def _exchanged(scores: Scores) -> Scores:
    """The same scores, with the product's first factor taken for the keys."""
    mask, scale = (table.swapaxes(1, 2).copy() for table in (scores.mask, scores.scale))
    places = np.arange(mask.size).reshape(mask.shape).swapaxes(1, 2).ravel()
    return Scores(places[scores.view], scores.key, scores.query, mask, scale)


def fused(site: Site) -> Result:
    """The Attention operator of opset 23."""
    if site.attributes.get("softcap") or any(site.node.input[4:]) or len(site.shape) != 4:
        raise Unsupported("it caps its scores, keeps a cache or packs its heads")
    if len({site.example(position).shape[1] for position in range(3)}) > 1:
        raise Unsupported("its heads share keys")
    scores, mask = _scores(site.view(0), site.view(1)), site.constant(3, np.float32(0))
    mask = np.where(mask, 0, -np.inf) if mask.dtype == bool else mask
    if site.attributes.get("is_causal"):
        mask = mask + np.triu(np.full(scores.mask.shape[1:], -np.inf), 1)
    scores = replace(scores, scale=scores.scale * site.attributes.get("scale", scores.query.shape[2] ** -0.5))
    return _attend(site, _masked(scores, scores.view.shape, mask), site.view(2)).reshape(site.shape)


def _scores(query: np.ndarray, key: np.ndarray) -> Scores:
    leading = np.broadcast_shapes(query.shape[:-2], key.shape[:-2])
    query, key = _by_head(query, leading), _by_head(key, leading)
    mask = np.zeros((*query.shape[:2], key.shape[1]), np.float32)
    return Scores(np.arange(mask.size).reshape(*leading, *mask.shape[1:]), query, key, mask, np.ones_like(mask))


def _by_head(view: np.ndarray, leading: tuple[int, ...]) -> np.ndarray:
    return np.broadcast_to(view, (*leading, *view.shape[-2:])).reshape(-1, *view.shape[-2:])


def _masked(scores: Scores, shape: tuple[int, ...], addend: np.ndarray) -> Scores:
    return replace(scores, view=scores.view.reshape(shape), mask=scores.mask + _spread(scores, shape, addend))


def _spread(scores: Scores, shape: tuple[int, ...], constant: np.ndarray) -> np.ndarray:
    """A constant that meets the scores in a result of `shape`, as (heads, query steps, key steps)."""
    if np.prod(shape) != scores.mask.size or len(np.unique(scores.view)) != scores.mask.size:
        raise Unsupported("it reads part of the attention scores")
    table = np.empty_like(scores.mask)
    table.flat[scores.view.ravel()] = np.broadcast_to(constant, shape).ravel()
    return table


def _attend(site: Site, scores: Scores, value: np.ndarray) -> np.ndarray:
    """A view of scores @ value, as (heads, query steps, size)."""
    leading = np.broadcast_shapes(scores.view.shape[:-2], value.shape[:-2])
    weights, value = _by_head(scores.view, leading), _by_head(value, leading)
    if not np.array_equal(weights, np.arange(scores.mask.size).reshape(scores.mask.shape)):
        raise Unsupported("its attention scores are rearranged")
    own = np.flatnonzero(value[:, 0, 0] != FOREIGN)
    masks = scores.mask[own]
    scales = np.unique(scores.scale[own][masks > _HIDDEN])
    if (masks != masks[0]).any() or masks.max(axis=2).min() <= _HIDDEN or len(scales) > 1:
        raise Unsupported("its attention mask differs between heads, hides a whole row or reweights the scores")
    if site.example(1).dtype != np.float32:
        raise Unsupported("its attention is float64")
    grids = [each[own].swapaxes(0, 1).reshape(each.shape[1], 1, -1) for each in (scores.query, scores.key, value)]
    inputs, mask = tuple(map(site.value, grids)), masks[0] if masks.any() else None
    name = site.label(site.ledger.add(Attention, inputs, len(own), float(scales[0]), mask))
    shape = (*weights.shape[:2], value.shape[2])
    return site.ledger.view(name, np.arange(np.prod(shape)).reshape(shape)[own].swapaxes(0, 1), shape)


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
