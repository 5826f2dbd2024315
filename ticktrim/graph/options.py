"""What a user may say about a model that its file does not."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ticktrim.errors import InputError

if TYPE_CHECKING:
    from ticktrim.graph.signature import Signature

_AXIS_NAMES = ("batch", "time", "features", "1")


@dataclass(frozen=True)
class ModelOptions:
    """Every command and call that takes a model takes these. What is left out is read from the file."""

    layout: str | None = None  # the input's axes, as in "time,batch,features"; with several inputs, joined by "+"
    window: int | None = None  # T, where the input leaves it open or is flat
    carried: Mapping[str, str] | None = None  # by output, the input that it feeds on the next tick
    missing: bool | None = None  # whether NaN in a tick means "missing"

    def __post_init__(self) -> None:
        if self.window is not None and (not hasattr(self.window, "__index__") or self.window < 1):
            raise InputError(f"the window is {self.window!r}: give a whole number of ticks, 1 or more")
        for axes in self.axes:
            if not set(axes) <= set(_AXIS_NAMES) or axes.count("batch") > 1 or axes.count("time") > 1:
                raise InputError(
                    f"the layout {self.layout!r} is not understood: name each axis of the input as batch, time, "
                    "features or 1, as in time,batch,features"
                )

    @property
    def axes(self) -> list[tuple[str, ...]]:
        """The layout, as the names of each input's axes. Empty if none was given."""
        if self.layout is None:
            return []
        return [tuple(name.strip() for name in part.split(",")) for part in self.layout.split("+")]

    def check_stored(self, signature: "Signature") -> None:
        """A bundle's models have their options built in, so none may say otherwise."""
        stored = {"layout": signature.layout, "window": signature.window, "missing": signature.missing}
        for name, value in stored.items():
            if getattr(self, name) not in (None, value):
                raise InputError(
                    f"the bundle stores its {name}, {value}: drop that option, or compress the model again"
                )
        if self.carried is not None:
            raise InputError("the bundle stores which state its model carries: drop that option")


NO_OPTIONS = ModelOptions()
