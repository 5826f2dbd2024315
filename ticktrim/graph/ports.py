"""A model's inputs: what each axis is, as the user says or the graph shows. Where neither does, it is refused."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import onnx

from ticktrim.errors import InputError
from ticktrim.graph.axes import RECURRENT, mixes_time_first, time_axis, time_evidence
from ticktrim.graph.options import ModelOptions
from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.trace import Trace, trace

MAX_WINDOW_NUMBERS = 2**24

Axes = tuple[str, ...]
Dimension = int | str  # a size, or the name of one that the file leaves open

_EITHER_LAYOUT = "pass --layout batch,time,features or --layout batch,features,time"
_CROSSTALK = 0.1  # rows of a batch may move each other this much, as a share of their own move: int8 scales do


class UnknownLayoutError(InputError):
    """The input's axes can be read in two ways."""


@dataclass(frozen=True)
class Port:
    """One input of a model's file."""

    name: str
    dtype: np.dtype
    declared: tuple[Dimension, ...]
    axes: Axes = ()  # a flat window has one more of these than the file declares
    sizes: tuple[Dimension, ...] = ()  # along `axes`; only the batch may be open
    is_unusual: bool = False  # whether it took a closer look to tell its axes, so that they must be recorded

    def __str__(self) -> str:
        return f"the model's input {self.name!r}, ({', '.join(map(str, self.declared))}),"

    def size(self, axis: str) -> Dimension:
        """1 for an axis that the input lacks."""
        return self.sizes[self.axes.index(axis)] if axis in self.axes else 1

    @property
    def columns(self) -> int:
        """How many of a tick's numbers it takes."""
        return math.prod(int(size) for axis, size in zip(self.axes, self.sizes, strict=True) if axis == "features")

    def shape(self, batch: int) -> tuple[int, ...]:
        """As the model takes it."""
        sizes = [size if isinstance(size, int) else batch for size in self.sizes]
        return tuple(sizes) if len(sizes) == len(self.declared) else (sizes[0], math.prod(sizes[1:]))

    def example(self, shape: Sequence[int]) -> np.ndarray:
        """Numbers that a logarithm takes, or ids that any table has."""
        if math.prod(shape) > MAX_WINDOW_NUMBERS:
            raise InputError(f"{self} is over {MAX_WINDOW_NUMBERS:,} numbers: use a smaller one")
        if self.dtype.kind == "f":
            return np.random.default_rng(0).uniform(1, 2, shape).astype(self.dtype)
        return np.zeros(shape, self.dtype)


def declared_ports(graph: onnx.GraphProto) -> list[Port]:
    """The inputs in the model's order, their axes not yet named."""
    weights = {tensor.name for tensor in graph.initializer}
    ports = []
    for value in graph.input:
        if value.name in weights:
            continue
        tensor = value.type.tensor_type
        dtype = np.dtype(onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type) if tensor.elem_type else object)
        if dtype.kind not in "fiub" or not tensor.HasField("shape"):
            raise InputError(f"the model's input {value.name!r} is not numbers of a stated shape: export it so")
        dims = tuple(dim.dim_value if dim.dim_value > 0 else dim.dim_param or "batch" for dim in tensor.shape.dim)
        ports.append(Port(value.name, dtype, dims))
    if not ports:
        raise InputError("the model has no input: export it again")
    return ports


def with_axes(model: onnx.ModelProto, ports: list[Port], states: list[Port], options: ModelOptions) -> list[Port]:
    """The `ports` that a tick fills, with their axes named. Carried `states` are needed only to run the model."""
    if options.axes and len(options.axes) not in (1, len(ports)):
        raise InputError(f"the layout describes {len(options.axes)} inputs and the model has {len(ports)}")
    if len(options.axes) == len(ports):
        given = list(zip(ports, options.axes, strict=True))
        settled = [_settled(port, axes, options.window) for port, axes in given]
        if len({port.size("time") for port in settled if "time" in port.axes}) > 1:
            raise InputError("the model's inputs have time axes of different lengths: correct --layout")
    else:
        main = max(ports, key=lambda port: (len(port.declared), port.dtype.kind == "f"))
        if options.axes:
            main = _settled(main, options.axes[0], options.window)
        else:
            main = _inferred(main, _trial(model, main, ports, states, options.window), options.window)
        settled = [main if port.name == main.name else _beside(main, port) for port in ports]
    if options.window not in (None, window_of(settled)):
        raise InputError(f"the window is given as {options.window} and the model reads {window_of(settled)}: drop it")
    return settled


def window_of(ports: Sequence[Port]) -> int:
    return max(int(port.size("time")) for port in ports)


def state_axes(port: Port) -> Port:
    """A carried state's open axis is the batch, and the others are its numbers."""
    axes = tuple("features" if isinstance(size, int) else "batch" for size in port.declared)
    if axes.count("batch") > 1:
        raise InputError(f"{port} is a carried state that leaves its size open: fix all but the batch axis")
    return replace(port, axes=axes, sizes=port.declared)


def _settled(port: Port, axes: Axes, window: int | None) -> Port:
    """The port with these axes, which must fit it."""
    sizes = list(port.declared)
    is_flat = len(sizes) == 2 and axes in (("batch", "time", "features"), ("batch", "features", "time"))
    if is_flat and isinstance(sizes[1], int):
        if window is None or sizes[1] % window:
            raise InputError(
                f"{port} is a flat window: pass --window with its number of ticks, a divisor of {sizes[1]}"
            )
        sizes[1:] = [window if axis == "time" else sizes[1] // window for axis in axes[1:]]
    if len(axes) != len(sizes) or any(size != 1 for axis, size in zip(axes, sizes, strict=True) if axis == "1"):
        raise InputError(f"{port} does not have the layout {','.join(axes)}: name each of its axes in --layout")
    for index, (axis, size) in enumerate(zip(axes, sizes, strict=True)):
        if axis == "features" and not isinstance(size, int):
            raise InputError(f"{port} leaves the number of features open: export it with that fixed")
        if axis == "time" and not isinstance(size, int):
            if window is None:
                raise InputError(
                    f"{port} has the layout {','.join(axes)} and leaves the window's size open: pass --window "
                    "with the number of ticks that it was trained on"
                )
            sizes[index] = int(window)
        if axis == "time" and window not in (None, sizes[index]):
            raise InputError(f"the window is given as {window} and {port} reads {size}: correct --window or --layout")
    return replace(port, axes=axes, sizes=tuple(sizes))


def _beside(main: Port, port: Port) -> Port:
    """A further input has the main one's batch and time where it has their sizes. Without time, it is context."""
    axes = ["features"] * len(port.declared)
    for name in ("batch", "time"):
        if name not in main.axes or (name == "time" and main.size("time") == 1):
            continue
        own = main.axes.index(name)
        is_flat = len(main.axes) > len(main.declared)
        sizes = (main.size(name),) if is_flat else (main.size(name), main.declared[own])
        matches = [at for at, size in enumerate(port.declared) if size in sizes and axes[at] == "features"]
        if name == "batch" and not matches:
            matches = [at for at, size in enumerate(port.declared[:1]) if not isinstance(size, int)]
        if matches:
            axes[own if own in matches else matches[0]] = name
    return _settled(port, tuple(axes), int(main.size("time")))


def _trial(model: onnx.ModelProto, main: Port, ports: list[Port], states: list[Port], window: int | None) -> Trace:
    """A run before it is known which open axis is time and which the batch. It tries the batch first."""
    try:
        return trace(model, _feed(main, ports, states, first=1, others=window or 1))
    except ERRORS:
        if not main.declared:
            raise
        if window:
            return trace(model, _feed(main, ports, states, first=window, others=1))
        may_be_time_major = (
            not isinstance(main.declared[0], int) and main.declared[1:2] == (1,) and len(main.declared) == 3
        )
        if may_be_time_major or any(not isinstance(size, int) for size in main.declared[1:]):
            raise InputError(
                f"{main} leaves the window's size open, and cannot run on one tick: pass --window"
            ) from None
        raise


def _feed(main: Port, ports: list[Port], states: list[Port], first: int, others: int) -> dict[str, np.ndarray]:
    """`first` is the size of the main input's first axis, if that is open, and `others` that of other open axes."""

    def size(dimension: Dimension, axis: int) -> int:
        if isinstance(dimension, int):
            return dimension
        is_like_a_later_axis = dimension != main.declared[0] and dimension in main.declared
        return first if axis == 0 and not is_like_a_later_axis else others

    feed = {port.name: port.example([size(each, axis) for axis, each in enumerate(port.declared)]) for port in ports}
    return feed | {port.name: port.example(port.shape(1)) for port in states}


def _inferred(port: Port, trial: Trace, window: int | None) -> Port:
    rank = len(port.declared)
    if rank < 2:
        is_batch = any(not isinstance(size, int) for size in port.declared)
        return _settled(port, ("batch",) if is_batch else ("features",) * rank, window)
    evidence = time_evidence(trial, port.name, range(rank))
    if evidence and evidence[0] == 0:
        return _settled(
            port, ("time", "batch", "features") if rank == 3 else ("time", *["features"] * (rank - 1)), window
        )
    if not evidence and _mixes_rows(trial, port):
        layout = "time,batch,features" if rank == 3 else ",".join(["time", *["features"] * (rank - 1)])
        raise UnknownLayoutError(
            f"{port} is not a batch of separate rows along its first axis: if that is time, pass --layout {layout}; "
            "otherwise pass a --layout that starts with batch"
        )
    if rank == 2:
        return _two_axes(port, trial, window)
    if rank == 3:
        return _three_axes(port, trial, window)
    if rank == 4 and port.declared[1] == 1:
        return _settled(port, ("batch", "1", "time", "features"), window)
    if not evidence:
        raise InputError(f"{port} does not show which axis is time: pass --layout, as in batch,time,features,features")
    return _settled(port, ("batch", *("time" if at == evidence[0] else "features" for at in range(1, rank))), window)


def _two_axes(port: Port, trial: Trace, window: int | None) -> Port:
    """One tick, unless the model unfolds it and runs a cell along one of the new axes."""
    for name in (node.output[0] for node in trial.nodes if node.op_type == "Reshape" and node.input[0] == port.name):
        shape = trial.values[name].shape
        long = [axis for axis, size in enumerate(shape) if axis > 0 and size > 1]
        evidence = time_evidence(trial, name, long) if len(long) == 2 else None
        if evidence is None or window == 1:
            continue
        axis, operator = evidence
        axes = ("batch", "time", "features") if axis == long[0] else ("batch", "features", "time")
        if operator not in RECURRENT and window is None:  # kernels slide across a book's levels too
            raise InputError(f"{port} may be one tick or a flat window: pass --window 1 or --window {shape[axis]}")
        if window not in (None, shape[axis]):
            break
        return _settled(port, axes, shape[axis])
    if window in (None, 1):
        return _settled(port, ("batch", "features"), window)
    raise InputError(
        f"{port} is a flat window in an unknown order: pass --layout batch,time,features if it holds one tick "
        "after another, or batch,features,time if one feature after another"
    )


def _three_axes(port: Port, trial: Trace, window: int | None) -> Port:
    _, first, last = port.declared
    time = time_axis(trial, port.name)
    if isinstance(first, int) != isinstance(last, int):  # the number of features is never open
        time = "first" if isinstance(last, int) else "last"
    if time.startswith("probably") and first == last != 1:  # no tick's width would show that a guess was wrong
        raise UnknownLayoutError(f"{port} is square and either axis may be time: {_EITHER_LAYOUT}")
    if time == "probably last" and not mixes_time_first(trial, port.name):
        raise UnknownLayoutError(
            f"{port} is mixed along its second axis first, so either axis may be time: {_EITHER_LAYOUT}"
        )
    axes = ("batch", "features", "time") if time == "last" else ("batch", "time", "features")
    return replace(_settled(port, axes, window), is_unusual=time == "probably last")


def _mixes_rows(trial: Trace, port: Port) -> bool:
    """Whether a change to the input's first row reaches the results for the other rows, or there are no such."""
    rows = port.declared[0] if isinstance(port.declared[0], int) else 2
    if rows == 1 or port.dtype.kind != "f":
        return False
    runner = session(trial.model.SerializeToString())
    feed: Mapping[str, np.ndarray] = {value.name: trial.values[value.name] for value in runner.get_inputs()}
    given = port.example((rows, *feed[port.name].shape[1:]))
    changed = given.copy()
    changed[0] = np.random.default_rng(1).uniform(1, 2, given.shape[1:])
    try:
        results = [runner.run(None, {**feed, port.name: each}) for each in (given, changed)]
    except ERRORS:
        return False  # other inputs have as many rows, or the open axis takes only one
    for before, after in zip(*results, strict=True):
        if isinstance(before, np.ndarray) and before.dtype.kind == "f":
            moves = np.abs(after - before)
            by_row = [np.moveaxis(moves, axis, 0) for axis, size in enumerate(moves.shape) if size == rows]
            if np.any(moves > 0) and all(each[1:].max() > _CROSSTALK * each[0].max() for each in by_row):
                return True
    return False
