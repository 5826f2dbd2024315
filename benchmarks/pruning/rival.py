"""Torch-Pruning on the same networks, with the same distillation, at no less latency than ticktrim's model."""

import copy
import io
import warnings
from dataclasses import dataclass
from itertools import product

import numpy as np
import torch
import torch_pruning
from torch import nn

from benchmarks.pruning import networks, runs
from benchmarks.pruning.ingredients import cell, distiller_of
from benchmarks.pruning.subject import SPEEDUPS, Subject
from ticktrim.compression.dataset import load_dataset
from ticktrim.fidelity import fidelity
from ticktrim.graph.emit import emit
from ticktrim.graph.execute import signals
from ticktrim.graph.lower import lower
from ticktrim.graph.network import Network
from ticktrim.graph.trim import trim

HEADER = (
    "model",
    "ticktrim",
    "Torch-Pruning, distilled",
    "before distilling",
    "its best setting",
    "our loss over its loss",
)
RATIOS = np.arange(1, 15) / 16
_TRIAL = 0.05  # of the distillation, to choose among its settings on validation rows
_SAME_SPEED = 1.03  # speeds within this ratio count as equal
_NEAR = 0.85  # a setting takes part if it reaches this fraction of the fastest one's speed


@dataclass(frozen=True)
class Pruned:
    """Torch-Pruning's model for one setting."""

    setting: str
    onnx: bytes  # as torch exports it, which is what its user would serve
    speedup: float

    @property
    def network(self) -> Network:
        return trim(lower(self.onnx))


def compare(subject: Subject) -> list[str]:
    ours = runs.compress(subject, "window", SPEEDUPS[subject.name]).onnx
    our_speedup = subject.speedup(ours)
    module = networks.load(subject.name, subject.onnx)
    with torch.no_grad():
        found = module(torch.tensor(subject.test_windows[:64]))
    np.testing.assert_allclose(found, subject.dense_signals[:64], atol=1e-5)

    entrants = _entrants(subject, module, our_speedup)
    if not entrants:
        return [cell(subject, ours), "cannot prune it", "–", "cutting an LSTM raises an error", "–"]
    distiller = distiller_of(load_dataset(subject.path, subject.data))
    checks = distiller.validation.thinned(1024)
    best = max(
        entrants,
        key=lambda each: fidelity(signals(distiller(each.network, _TRIAL), checks.windows), checks.signals),
    )
    before, after = (subject.fidelity(subject.signals(model)) for model in (best.onnx, emit(distiller(best.network))))
    their_speedup = subject.speedup(best.onnx)
    loss_ratio = (1 - subject.fidelity(subject.signals(ours))) / (1 - after)
    return [
        cell(subject, ours),
        f"{after:.3f} at {their_speedup:.1f}×",
        f"{before:.3f}",
        best.setting,
        f"{loss_ratio:.2f}",
    ]


def _entrants(subject: Subject, module: nn.Module, speedup: float) -> list[Pruned]:
    """For each setting, the least pruned model at the highest speed that does not pass ours."""
    awkward = {type(part) for part in module.modules()} & {nn.LSTM, nn.MultiheadAttention}
    entrants = []
    for norm, scope, spared in product((1, 2), ("uniform", "global", "isomorphic"), (None, *awkward)):
        slower = []
        for ratio in RATIOS:
            model = _prune(module, subject.window, float(ratio), norm, scope, spared)
            if model is None:
                continue
            setting = f"L{norm}, {scope} {ratio:.0%}"
            setting += f", {spared.__name__} left whole" if spared else ""
            pruned = Pruned(setting, model, subject.speedup(model, rounds=3))
            if pruned.speedup > speedup:
                break
            slower.append(pruned)
        if slower:
            fastest = max(each.speedup for each in slower)
            entrants.append(next(each for each in slower if each.speedup * _SAME_SPEED >= fastest))
    fastest = max((each.speedup for each in entrants), default=0)
    return [each for each in entrants if each.speedup >= _NEAR * fastest]


def _prune(module: nn.Module, window: int, ratio: float, norm: int, scope: str, spared: type | None) -> bytes | None:
    """None where Torch-Pruning fails or removes nothing."""
    pruned, example = copy.deepcopy(module), torch.zeros(1, window, 20)
    parts = list(pruned.modules())
    cuts_heads = isinstance(pruned, networks.Transformer) and spared is None
    try:
        torch_pruning.pruner.MetaPruner(
            pruned,
            example,
            importance=torch_pruning.importance.GroupMagnitudeImportance(p=norm),
            pruning_ratio=ratio,
            global_pruning=scope != "uniform",
            isomorphic=scope == "isomorphic",
            round_to=2 if cuts_heads else 8,  # it rounds each of the 4 heads, and at 8 gives up on them
            ignored_layers=[part for part in parts if type(part) in (networks.Head, spared)],
            num_heads={part: part.num_heads for part in parts if isinstance(part, nn.MultiheadAttention)},
            unwrapped_parameters=[(pruned.p, 1)] if isinstance(pruned, networks.Transformer) else None,
        ).step()
        pruned(example)
    except (IndexError, RuntimeError, AssertionError):
        return None
    sizes = [sum(weight.numel() for weight in each.parameters()) for each in (pruned, module)]
    return _export(pruned, example) if sizes[0] < sizes[1] else None


def _export(module: nn.Module, example: torch.Tensor) -> bytes:
    """With the batch fixed at 1, which lets onnxruntime fold the exporter's shape arithmetic away."""
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module, (example,), file, opset_version=20, dynamo=False)
    return file.getvalue()
