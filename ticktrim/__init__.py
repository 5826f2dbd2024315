"""Fit an order-book network to a per-tick latency budget, serve it over gRPC, and keep it there."""

from importlib import import_module
from typing import Any

from ticktrim.errors import BudgetError, InputError, TicktrimError

# Lazy, so that a client never loads numba and a server never loads torch.
_HOMES = {
    "AsyncClient": "ticktrim.client.aio",
    "Client": "ticktrim.client.blocking",
    "compress": "ticktrim.compression.pipeline",
    "load": "ticktrim.engine.model",
}
__all__ = ["BudgetError", "InputError", "TicktrimError"]
__all__ += list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'ticktrim' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
