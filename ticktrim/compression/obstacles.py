"""Goals that no choice of widths can reach, found before any model is fitted, and refused with their cause."""

import math
from dataclasses import replace

import numpy as np

from ticktrim.compression.goal import MAX_LOAD, Goal
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.pruning.prune import HISTORY, Pruner
from ticktrim.compression.quantization import int8_kinds
from ticktrim.compression.sensitivity import vector_widths
from ticktrim.engine.model import Model
from ticktrim.errors import BudgetError
from ticktrim.graph.layers import Crop, Int8, Opaque, Select
from ticktrim.graph.network import INPUT, Network
from ticktrim.graph.signature import Signature
from ticktrim.measure.engine import EngineTimer, time_back_to_back
from ticktrim.measure.served import ServedTime, ServerTimer
from ticktrim.units import format_us

_SAFE_RATE_HZ = 2000  # any server keeps up with this by itself
_CLEAR_MISS = 1.25  # a model that is this many times too slow is not so by noise


def check_server(goal: Goal, server: ServerTimer, signature: Signature) -> None:
    """Raises `BudgetError` if the server misses the goal even with a model that computes nothing."""
    if goal.budget_us is None and goal.rate_hz <= _SAFE_RATE_HZ:
        return
    idle = _idle_model(signature)
    if _server_obstacle(goal, server.time([idle], quick=True)[0]) is None:
        return
    if obstacle := _server_obstacle(goal, server.time([idle])[0]):  # a quick measurement's tail is too noisy
        raise BudgetError(f"no model reaches {goal}. {obstacle}")


def _server_obstacle(goal: Goal, served: ServedTime) -> str | None:
    if served.load > MAX_LOAD:
        return (
            f"The obstacle is the rate: with no model at all, the server keeps up with about "
            f"{goal.capacity_hz(served.load):,.0f} ticks/s. Lower --rate, and spread symbols over more servers"
        )
    if goal.budget_us is not None and served.latency.p99_us > goal.budget_us:
        return (
            f"The obstacle is the server's own work: with no model at all, its p99 on this machine is "
            f"{format_us(served.latency.p99_us)}. Raise --budget, or measure on a quieter machine"
        )
    return None


def _idle_model(signature: Signature) -> Model:
    """It takes and gives what the real model does, and only copies one number."""
    newest = Crop("newest", (INPUT,), signature.window - 1, signature.window)
    copies = Select("copies", (newest.name,), np.zeros((1, math.prod(signature.signal_shape)), int))
    return Model(Network(signature, (newest, copies)), "idle")


def check_layers(goal: Goal, engine: EngineTimer, pruner: Pruner, history: bool) -> None:
    """Raises `BudgetError` if the model is clearly too slow even with every layer at its narrowest."""
    if goal.wants_fastest:
        return
    widths = {name: tried[-1][1] for name, tried in vector_widths(pruner).items() if history or name != HISTORY}
    narrowest = pruner.unfitted(widths)
    dynamic = (layer for layer in weight_layers(narrowest) if "dynamic" in int8_kinds(layer))
    in_int8 = narrowest.replacing(*(replace(layer, int8=Int8()) for layer in dynamic))
    for network in (narrowest, in_int8):
        model = Model(network, "narrowest", check=False)
        if not _is_clearly_too_slow(goal, engine, model):
            return
    speedup = max(engine.speedup(Model(each, "narrowest", check=False))[0] for each in (narrowest, in_int8))
    raise BudgetError(
        f"no model reaches {goal}. With every layer at its narrowest, whatever the fidelity, the speed-up is only "
        f"{speedup:.2f}×. {layer_obstacle(pruner)}"
    )


def _is_clearly_too_slow(goal: Goal, engine: EngineTimer, model: Model) -> bool:
    """By the engine's time alone, which the server can only add to."""
    speedup, work_us = engine.speedup(model)
    if work_us * goal.rate_hz / 1e6 > _CLEAR_MISS * MAX_LOAD:
        return True
    if goal.budget_us is not None:
        [time] = time_back_to_back([model], engine.rows, engine.calls)
        return time.answer_us > _CLEAR_MISS * goal.budget_us
    assert goal.speedup is not None
    return _CLEAR_MISS * speedup < goal.speedup


def layer_obstacle(pruner: Pruner) -> str:
    """Why the model cannot get smaller, as a sentence with its remedy."""
    if frozen := [layer for layer in pruner.dense.layers if isinstance(layer, Opaque)]:
        return (
            f"The obstacle is frozen layers: {', '.join(layer.name for layer in frozen)} and the channels that touch "
            f"them cannot shrink ({frozen[0].reason}). Ask for less, or see `ticktrim inspect` for what to change"
        )
    if not pruner.groups:
        return "The obstacle is frozen layers: no layer has channels that can go. Ask for less"
    return "The obstacle is the time that each layer takes at any width. Ask for less, or train fewer layers"
