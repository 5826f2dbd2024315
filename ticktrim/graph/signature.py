"""What a model reads and writes, as its callers see it."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np

InputLayout = Literal["batch,time,features", "batch,1,time,features", "batch,features,time"]


@dataclass(frozen=True)
class Meaning:
    """What the numbers stand for. Stored as JSON in the ONNX metadata entry `ticktrim`, where known."""

    inputs: tuple[str, ...] = ()  # a tick's columns, in order
    outputs: tuple[str, ...] = ()  # a signal's columns, in order
    break_s: float | None = None  # a longer pause is a trading break
    horizon: int | None = None  # `train` labelled ticks by the mid-price this many ticks on
    threshold: float | None = None  # and called a smaller relative move flat
    columns: tuple[tuple[str, str], ...] = ()  # the --columns choices that its data was read with


@dataclass(frozen=True)
class Signature:
    """A model's one input and one output. Manifests store it field by field."""

    input_name: str
    output_name: str
    window: int  # T
    features: int
    dtype: Literal["float32", "float64"]  # of the input
    layout: InputLayout
    batch: int | str  # the declared batch axis: a size, or a dynamic axis's name
    signal_shape: tuple[int, ...]  # the output without its batch axis
    meaning: Meaning = Meaning()
    # Whether NaN in a tick means "missing". Manifests of 0.1.0 do not say, so it takes no part in comparisons.
    missing: bool = field(default=False, compare=False)
    carried: bool = False  # whether its recurrent layers run on from tick to tick. `window` is then the burn-in

    def arrange(self, windows: np.ndarray) -> np.ndarray:
        """(batch, T, features) as the ONNX input takes it. A view."""
        if self.layout == "batch,1,time,features":
            return windows[:, None]
        return windows.transpose(0, 2, 1) if self.layout == "batch,features,time" else windows
