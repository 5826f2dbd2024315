"""The layers made so far, with an id for every number that they compute.

An ONNX value is a *view*: an array of its own shape that holds those ids. Reshape, Transpose, Slice and their
kind run on the ids and make no layer. Only when an operator computes does the view turn into a Crop, Select
or Concat, and only if the numbers are not already in place. With a fixed batch above 1, views follow the first
window and hold `FOREIGN` for the others.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ticktrim.graph.layers import Cast, Concat, Crop, Layer, Select, Shape
from ticktrim.graph.network import INPUT

FOREIGN = -1
_MAX_SHIFTS = 4  # of one value, side by side; any more and time has in truth become the channels


class Unsupported(Exception):
    """No typed layer does this. The message says why, for `inspect`."""


class Location(NamedTuple):
    source: np.ndarray  # which value, by its number
    step: np.ndarray
    place: np.ndarray  # across the width
    channel: np.ndarray


class Ledger:
    def __init__(self, window: Shape, double: bool) -> None:
        self.layers: list[Layer] = []
        self.names = [INPUT]
        self.shapes = {INPUT: window}
        self.doubles = {INPUT} if double else set()
        self.labels: dict[str, str] = {}  # what to call a layer: a whole name, or a stem to number
        self._starts = {INPUT: 0}
        self._table = np.array([[0], [1], [window.channels]])  # each value's first id, width and channels
        self._size = math.prod(window)
        self._rearranged: dict[tuple, str] = {}

    def add(self, kind: type[Layer], inputs: tuple[str, ...], *fields: Any, **options: Any) -> str:
        layer = kind(f"#{len(self.names)}", inputs, *fields, **options)
        self.layers.append(layer)
        self.names.append(layer.name)
        shape = self.shapes[layer.name] = layer.shape(*(self.shapes[name] for name in inputs))
        self._starts[layer.name] = self._size
        self._table = np.column_stack([self._table, [self._size, shape.width, shape.channels]])
        self._size += math.prod(shape)
        if kind is not Cast and self.doubles.intersection(inputs):
            self.doubles.add(layer.name)
        return layer.name

    def ids(self, name: str) -> np.ndarray:
        return self._starts[name] + np.arange(math.prod(self.shapes[name])).reshape(self.shapes[name])

    def locate(self, view: np.ndarray) -> Location:
        starts, widths, channels = self._table
        source = np.searchsorted(starts, view, side="right") - 1
        row, channel = np.divmod(view - starts[source], channels[source])
        step, place = np.divmod(row, widths[source])
        return Location(source, step, place, channel)

    def view(self, name: str, order: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A view of `shape` whose elements number `order` are the layer's numbers."""
        view = np.full(math.prod(shape), FOREIGN)
        view[order.ravel()] = self.ids(name).ravel()
        return view.reshape(shape)

    def value(self, grid: np.ndarray) -> str:
        """The name of a value that holds exactly the ids in a (steps, width, channels) grid."""
        if not self._streams(grid):
            raise Unsupported("it mixes time with another axis")
        source, step, place, channel = self.locate(grid[[0, min(1, len(grid) - 1)]])
        runs = np.stack([source[0], step[0], np.maximum(step[1] - step[0], 1)], axis=-1)
        if (runs == runs[0, 0]).all():
            number, start, stride = runs[0, 0].tolist()
            name = self._crop(self.names[number], start, len(grid), stride)
            return self._select(name, place[0] * self.shapes[name].channels + channel[0])
        if (runs != runs[0]).any():
            flat = self.value(grid.reshape(len(grid), 1, -1))
            return self._select(flat, np.arange(grid[0].size).reshape(grid[0].shape))
        parts: dict[tuple, list[int]] = {}
        for column, run in enumerate(runs[0].tolist()):
            parts.setdefault(tuple(run), []).append(column)
        joined = self._once(Concat, tuple(self.value(grid[..., columns]) for columns in parts.values()))
        order = np.argsort(np.concatenate(list(parts.values())))
        return self._select(joined, order + len(order) * np.arange(grid.shape[1])[:, None])

    def order(self, *views: np.ndarray) -> np.ndarray:
        """Element numbers as (steps, width, channels), such that the views' numbers need least moving.

        The views share a shape. The one with most steps decides, then the one with fewest repeats.
        """
        own = np.flatnonzero(views[0] != FOREIGN)
        view = max(views, key=lambda view: self._richness(view.ravel()[own])) if views[1:] else views[0]
        ids = view.ravel()[own]
        first = self.names[int(self.locate(ids[:1]).source[0])]
        whole = self.ids(first)
        if ids.size == whole.size and np.array_equal(np.sort(ids), whole.ravel()):
            return own[np.argsort(ids)].reshape(whole.shape)
        by_source = own[self._by_source(ids)]
        if self._streams(view.ravel()[by_source]):
            return by_source
        elements = np.arange(view.size).reshape(view.shape)
        for axis, size in enumerate(view.shape):
            rows = np.moveaxis(elements, axis, 0).reshape(size, -1)
            by_axis = rows[:, None, view.ravel()[rows[0]] != FOREIGN]
            if size > 1 and by_axis.size == own.size and self._streams(view.ravel()[by_axis]):
                return by_axis
        raise Unsupported("it reads steps that are not evenly spaced")

    def settle(self, view: np.ndarray) -> tuple[str, np.ndarray]:
        """One value that holds each of the view's numbers once, and the same view of that value."""
        ids, where = np.unique(view, return_inverse=True)
        order = self.order(ids)
        name = self.value(ids[order])
        return name, self.view(name, order, ids.shape)[where]

    def row_order(self, rows: np.ndarray) -> np.ndarray:
        """Row numbers as (steps, width), for a (rows, channels) view."""
        own = np.flatnonzero(rows[:, 0] != FOREIGN)
        _, step, place, _ = self.locate(rows[own, 0])
        return _split(own[np.lexsort((place, step))], step)

    def _richness(self, ids: np.ndarray) -> tuple[int, int]:
        steps, numbers = np.bincount(self.locate(ids).step), np.diff(np.sort(ids))
        return int(np.count_nonzero(steps)), int(np.count_nonzero(numbers))

    def _by_source(self, ids: np.ndarray) -> np.ndarray:
        source, step, place, channel = self.locate(ids)
        rank, first = np.empty_like(step), np.empty_like(step)
        for number in np.unique(source):
            members = source == number
            rank[members] = np.unique(step[members], return_inverse=True)[1]
            first[members] = members.argmax()
        steps = _split(np.lexsort((channel, first, place, rank)), rank)
        return steps.reshape(len(steps), len(_split(steps[0], place[steps[0]])), -1)

    def _streams(self, grid: np.ndarray) -> bool:
        """Whether each column of the grid is one column of some value, at evenly rising steps."""
        if (grid == FOREIGN).any():
            return False
        source, step, place, channel = self.locate(grid)
        starts = np.unique(source[0] * (step.max() + 1) + step[0]) // (step.max() + 1)
        hops = np.diff(step, axis=0)
        steady = all((each == each[0]).all() for each in (source, place, channel))
        return bool(steady and (hops > 0).all() and (hops == hops[:1]).all()) and (
            np.bincount(starts).max() <= _MAX_SHIFTS
        )

    def _crop(self, name: str, start: int, count: int, stride: int) -> str:
        if count == self.shapes[name].steps:
            return name
        return self._once(Crop, (name,), start, start + (count - 1) * stride + 1, stride)

    def _select(self, name: str, index: np.ndarray) -> str:
        unchanged = index.shape == self.shapes[name][1:] and (index.ravel() == np.arange(index.size)).all()
        return name if unchanged else self._once(Select, (name,), index)

    def _once(self, kind: type[Layer], inputs: tuple[str, ...], *fields: Any) -> str:
        key = (kind, inputs, *((np.shape(field), np.asarray(field).tobytes()) for field in fields))
        if key not in self._rearranged:
            self._rearranged[key] = self.add(kind, inputs, *fields)
        return self._rearranged[key]


def _split(items: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`items` as one row for each distinct key if all are equally common, or else as a single row."""
    counts = np.unique(keys, return_counts=True)[1]
    return items.reshape(len(counts) if (counts == counts[0]).all() else 1, -1)
