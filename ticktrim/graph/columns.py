"""A name for each number of a signal, as files and the C library give them."""

import math

from ticktrim.graph.signature import Signature


def signal_columns(signature: Signature) -> tuple[str, ...]:
    """The model's own names where it has them. If it gives several rows of those, each name gets its row's number."""
    count = math.prod(signature.signal_shape)
    names = signature.meaning.outputs
    if len(names) == count:
        return names
    if names and count % len(names) == 0:
        return tuple(f"{name}_{row}" for row in range(count // len(names)) for name in names)
    return tuple(f"{signature.output_name}_{index}" for index in range(count))
