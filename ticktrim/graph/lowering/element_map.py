"""The layers made so far, with an id for every number that they compute.

An ONNX value is a *view*: an array of its own shape that holds those ids. Reshape, Transpose, Slice and their
kind run on the ids and make no layer. Only when an operator computes does the view turn into a Crop, Select,
Concat or Rearrange, and only if the numbers are not already in place. With a fixed batch above 1, views follow the
first window and hold `OTHER_WINDOW` for the others.

A *grid* is a view in the layers' own layout, (steps, width, channels). An *order* has that shape too, but holds
positions in a flattened view: `view.ravel()[order]` is a grid.
"""

import math
from typing import Any, NamedTuple

import numpy as np

from ticktrim.graph.layers import Concat, Crop, Layer, Rearrange, Select, Shape, Stack
from ticktrim.graph.network import INPUT, is_double

OTHER_WINDOW = -1

# One step may hold this many time-shifted copies of a value. With more, time has in truth become the channels.
_MAX_SHIFTS = 4


class Unsupported(Exception):
    """No typed layer does this. The message says why, for `inspect`."""


class Location(NamedTuple):
    """Where each id of a view lies. Every field has the view's shape."""

    source: np.ndarray  # which value, as an index into `ElementMap.names`
    step: np.ndarray
    place: np.ndarray  # across the width
    channel: np.ndarray


class ElementMap:
    """Collects layers, and maps each id to the value, step, place and channel that it stands for."""

    def __init__(self, window: Shape, double: bool) -> None:
        self.layers: list[Layer] = []
        self.names = [INPUT]
        self.shapes = {INPUT: window}
        self.doubles = {INPUT} if double else set()
        self.labels: dict[str, str] = {}  # what to call a layer: a whole name, or a stem to number
        self._starts = {INPUT: 0}  # by value, its first id
        self._table = np.array([[0], [1], [window.channels]])  # a column for each value: first id, width, channels
        self._next_id = math.prod(window)
        self._rearranged: dict[tuple, str] = {}

    def add(self, kind: type[Layer], inputs: tuple[str, ...], *fields: Any, **options: Any) -> str:
        """Adds a layer, and returns the name that it has until lowering ends."""
        layer = kind(f"#{len(self.names)}", inputs, *fields, **options)
        shape = layer.shape(*(self.shapes[name] for name in inputs))
        self.layers.append(layer)
        self.names.append(layer.name)
        self.shapes[layer.name] = shape
        self._starts[layer.name] = self._next_id
        self._table = np.column_stack([self._table, [self._next_id, shape.width, shape.channels]])
        self._next_id += math.prod(shape)
        if is_double(layer, self.doubles):
            self.doubles.add(layer.name)
        return layer.name

    def ids(self, name: str) -> np.ndarray:
        """The grid of a whole value."""
        return self._starts[name] + np.arange(math.prod(self.shapes[name])).reshape(self.shapes[name])

    def locate(self, view: np.ndarray) -> Location:
        starts, widths, channels = self._table
        source = np.searchsorted(starts, view, side="right") - 1
        row, channel = np.divmod(view - starts[source], channels[source])
        step, place = np.divmod(row, widths[source])
        return Location(source, step, place, channel)

    def first_source(self, view: np.ndarray) -> str:
        """The value that holds the view's first number."""
        return self.names[int(self.locate(view.ravel()[:1]).source[0])]

    def maker(self, view: np.ndarray) -> Layer | None:
        """The layer that computes the view's first number, unless that lies in the window itself."""
        name = self.first_source(view)
        return next((layer for layer in self.layers if layer.name == name), None)

    def is_double(self, view: np.ndarray) -> bool:
        return self.first_source(view) in self.doubles

    def runs_over_time(self, view: np.ndarray, axis: int) -> bool:
        """Whether the step changes along this axis, and neither place nor channel does."""
        _, step, place, channel = (np.diff(field, axis=axis) for field in self.locate(view))
        own = np.delete(view, 0, axis) != OTHER_WINDOW
        return bool(step[own].any() and not place[own].any() and not channel[own].any())

    def stacked(self, view: np.ndarray, axis: int) -> np.ndarray:
        """The same numbers in one value whose steps lie along this axis, from whichever steps of whichever values."""
        positions = np.moveaxis(np.arange(view.size).reshape(view.shape), axis, 0).reshape(view.shape[axis], -1)
        within_step = self.order(view.ravel()[positions[0]])
        if len(within_step) > 1:
            raise Unsupported("it mixes time with another axis")
        order = positions[:, within_step[0]]
        grid = view.ravel()[order]
        source, step, place, channel = (np.diff(field, axis=0) for field in self.locate(grid))
        follows = ((source == 0) & (step == 1) & (place == 0) & (channel == 0)).all(axis=(1, 2))
        parts = tuple(self.value(run) for run in np.split(grid, np.flatnonzero(~follows) + 1))
        return self.view(parts[0] if len(parts) == 1 else self.add(Stack, parts), order, view.shape)

    def view(self, name: str, order: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
        """A view of `shape` that holds the value's numbers at the flat positions `order`."""
        view = np.full(math.prod(shape), OTHER_WINDOW)
        view[order.ravel()] = self.ids(name).ravel()
        return view.reshape(shape)

    def value(self, grid: np.ndarray) -> str:
        """The name of a value that holds exactly the grid. Adds a Crop, Select or Concat where one is needed."""
        if not self._keeps_time(grid):
            raise Unsupported("it mixes time with another axis")
        # Steps are evenly spaced, so the first two tell each column's run: its value, first step and stride.
        source, step, place, channel = self.locate(grid[[0, min(1, len(grid) - 1)]])
        runs = np.stack([source[0], step[0], np.maximum(step[1] - step[0], 1)], axis=-1)
        if (runs == runs[0, 0]).all():
            number, start, stride = runs[0, 0].tolist()
            name = self._crop(self.names[number], start, len(grid), stride)
            return self._select(name, place[0] * self.shapes[name].channels + channel[0])
        if (runs != runs[0]).any():  # runs differ across the width, and Concat joins only channels
            flat = self.value(grid.reshape(len(grid), 1, -1))
            return self._select(flat, np.arange(grid[0].size).reshape(grid[0].shape))
        channels_by_run: dict[tuple, list[int]] = {}
        for index, run in enumerate(runs[0].tolist()):
            channels_by_run.setdefault(tuple(run), []).append(index)
        parts = tuple(self.value(grid[..., channels]) for channels in channels_by_run.values())
        joined = self._add_once(Concat, parts)
        original_order = np.argsort(np.concatenate(list(channels_by_run.values())))
        _, width, channels = grid.shape
        return self._select(joined, original_order + channels * np.arange(width)[:, None])

    def rearranged(self, grid: np.ndarray) -> str:
        """As `value`, for a grid that mixes time with another axis."""
        if (grid == OTHER_WINDOW).any():
            raise Unsupported("it mixes the windows of a batch")
        try:
            name, view = self.consolidate(grid)
        except Unsupported:  # lay the values that it reads end to end
            names = [self.names[number] for number in np.unique(self.locate(grid).source)]
            ids = [self.ids(each).reshape(1, 1, -1) for each in names]
            flat = tuple(self._rearrange(each, whole) for each, whole in zip(names, ids, strict=True))
            name = flat[0] if len(flat) == 1 else self._add_once(Concat, flat)
            view = self._starts[name] + np.searchsorted(np.concatenate(ids, axis=None), grid)
        return self._rearrange(name, view)

    def order(self, *views: np.ndarray) -> np.ndarray:
        """The order in which the views' numbers need least moving.

        The views share a shape. The one with most steps decides, then the one with fewest repeats.
        """
        own = np.flatnonzero(views[0] != OTHER_WINDOW)
        view = max(views, key=lambda view: self._variety(view.ravel()[own])) if views[1:] else views[0]
        ids = view.ravel()[own]

        # Best: the view is one whole value, so nothing need move.
        whole = self.ids(self.first_source(ids))
        if ids.size == whole.size and np.array_equal(np.sort(ids), whole.ravel()):
            return own[np.argsort(ids)].reshape(whole.shape)

        # An outer product repeats each number a few times. With the copies across the width, its channels stay apart.
        repeats = ids.size // whole.size
        if whole.shape[1] == 1 and 1 < repeats < whole.shape[2] and np.array_equal(np.sort(ids), whole.repeat(repeats)):
            return own[np.argsort(ids, kind="stable")].reshape(len(whole), -1, repeats).swapaxes(1, 2)

        # Next: each number keeps its step, place and channel within the value that it comes from.
        by_source = own[self._order_by_source(ids)]
        if self._keeps_time(view.ravel()[by_source]):
            return by_source

        # Last: some axis of the view is time, and all the others become channels.
        positions = np.arange(view.size).reshape(view.shape)
        for axis, size in enumerate(view.shape):
            rows = np.moveaxis(positions, axis, 0).reshape(size, -1)
            by_axis = rows[:, None, view.ravel()[rows[0]] != OTHER_WINDOW]
            if size > 1 and by_axis.size == own.size and self._keeps_time(view.ravel()[by_axis]):
                return by_axis
        raise Unsupported("it reads steps that are not evenly spaced")

    def consolidate(self, view: np.ndarray) -> tuple[str, np.ndarray]:
        """One value that holds each of the view's numbers once, and the same view of that value."""
        ids, where = np.unique(view, return_inverse=True)
        order = self.order(ids)
        name = self.value(ids[order])
        return name, self.view(name, order, ids.shape)[where]

    def row_order(self, rows: np.ndarray) -> np.ndarray:
        """Row numbers as (steps, width), for a (rows, channels) view."""
        own = np.flatnonzero(rows[:, 0] != OTHER_WINDOW)
        _, step, place, _ = self.locate(rows[own, 0])
        return _in_rows(own[np.lexsort((place, step))], step)

    def _variety(self, ids: np.ndarray) -> tuple[int, int]:
        """Grows with the number of distinct steps, then with that of distinct ids."""
        steps = np.count_nonzero(np.bincount(self.locate(ids).step))
        changes = np.count_nonzero(np.diff(np.sort(ids)))
        return int(steps), int(changes)

    def _order_by_source(self, ids: np.ndarray) -> np.ndarray:
        """Lines up the nth step of every value that `ids` reads, and puts those values side by side."""
        source, step, place, channel = self.locate(ids)
        nth_step = np.empty_like(step)
        first_seen = np.empty_like(step)  # where in `ids` the number's value first appears
        for number in np.unique(source):
            members = source == number
            nth_step[members] = np.unique(step[members], return_inverse=True)[1]
            first_seen[members] = members.argmax()
        steps = _in_rows(np.lexsort((channel, first_seen, place, nth_step)), nth_step)
        width = len(_in_rows(steps[0], place[steps[0]]))
        return steps.reshape(len(steps), width, -1)

    def _keeps_time(self, grid: np.ndarray) -> bool:
        """Whether each column of the grid is one column of some value, at evenly rising steps."""
        if (grid == OTHER_WINDOW).any():
            return False
        source, step, place, channel = self.locate(grid)
        if any((each != each[0]).any() for each in (source, place, channel)):
            return False
        strides = np.diff(step, axis=0)
        if (strides <= 0).any() or (strides != strides[:1]).any():
            return False
        # A shift is a distinct pair of a value and a first step, packed here into one integer.
        base = step.max() + 1
        shifts = np.unique(source[0] * base + step[0])
        shifts_by_value = np.bincount(shifts // base)
        return bool(shifts_by_value.max() <= _MAX_SHIFTS)

    def _crop(self, name: str, start: int, count: int, stride: int) -> str:
        if count == self.shapes[name].steps:
            return name
        return self._add_once(Crop, (name,), start, start + (count - 1) * stride + 1, stride)

    def _select(self, name: str, index: np.ndarray) -> str:
        unchanged = index.shape == self.shapes[name][1:] and (index.ravel() == np.arange(index.size)).all()
        return name if unchanged else self._add_once(Select, (name,), index)

    def _rearrange(self, name: str, grid: np.ndarray) -> str:
        return self._add_once(Rearrange, (name,), grid - self._starts[name])

    def _add_once(self, kind: type[Layer], inputs: tuple[str, ...], *fields: Any) -> str:
        """As `add`, but gives the earlier layer if the very same one was added this way before."""
        key = (kind, inputs, *((np.shape(field), np.asarray(field).tobytes()) for field in fields))
        if key not in self._rearranged:
            self._rearranged[key] = self.add(kind, inputs, *fields)
        return self._rearranged[key]


def _in_rows(items: np.ndarray, keys: np.ndarray) -> np.ndarray:
    """`items` as one row for each distinct key if all are equally common, or else as a single row."""
    _, counts = np.unique(keys, return_counts=True)
    return items.reshape(len(counts) if (counts == counts[0]).all() else 1, -1)
