"""What the server and its worker say to each other.

A message is one MessagePack frame, then its models and arrays as frames of raw bytes: those are never
copied into an encoding, which would hold the server's GIL.
"""

from collections.abc import Sequence
from multiprocessing.connection import Connection

import msgspec

from ticktrim.bundle.manifest import Manifest, Rung

MIN_WINDOWS = 1000  # the live windows that a re-prune needs: the older half to fit, the newer to judge


class Begin(msgspec.Struct, tag=True):
    """A bundle, with one blob per file. Not answered."""

    name: str
    manifest: Manifest
    files: tuple[str, ...]


class Serving(msgspec.Struct, tag=True):
    """The model in service, as one blob. Not answered."""


class Score(msgspec.Struct, tag=True):
    """Live windows, one blob each, oldest first."""


class Scored(msgspec.Struct, tag=True):
    """The answer to `Score`."""

    fidelity: float | None  # None until the model in service has met enough windows
    windows: int  # held for a re-prune


class Reprune(msgspec.Struct, tag=True):
    """Asks for a model that holds the budget while everything runs `slowdown` times slower than measured."""

    slowdown: float
    budget_us: float


class Repruned(msgspec.Struct, tag=True):
    """With the new model as a blob. Both fidelities are on live windows that it was not fitted to."""

    rung: Rung
    fidelity: float
    rival_fidelity: float  # of the model in service
    margin: float  # by how much the two fidelities could differ by chance
    fitted_windows: int
    judged_windows: int


class Declined(msgspec.Struct, tag=True):
    """The re-prune ran as it should, and there is no model to offer."""

    reason: str


class Failed(msgspec.Struct, tag=True):
    """The job, or the worker itself, went wrong."""

    reason: str


Message = Begin | Serving | Score | Scored | Reprune | Repruned | Declined | Failed
Result = tuple[Message, list[bytes]]  # a message and its blobs
_decoder = msgspec.msgpack.Decoder(tuple[Message, int])


def send(connection: Connection, message: Message, blobs: Sequence[bytes] = ()) -> None:
    for frame in (msgspec.msgpack.encode((message, len(blobs))), *blobs):
        connection.send_bytes(frame)


def receive(connection: Connection) -> Result:
    message, count = _decoder.decode(connection.recv_bytes())
    return message, [connection.recv_bytes() for _ in range(count)]
