"""The training loop behind `finetune`."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ticktrim.compression.finetuning.soap import Soap
from ticktrim.compression.finetuning.torch_backend import TRAINED, TorchLayers, Weights
from ticktrim.fidelity import signal_variance
from ticktrim.graph.execute import execute
from ticktrim.graph.layers import Cast, Conv, Layer, Opaque
from ticktrim.graph.network import INPUT, Network

BATCH = 128
RATE = 0.025  # the peak step, as a share of each tensor's typical weight
WIDE = 128  # a layer with more inputs takes smaller steps, since they all add up in its output
FAR = 0.04  # a student that has lost less fidelity takes smaller steps, or their noise would undo the gain
WARM_UP = 0.05  # of the steps
CHECKS = 4
CHUNK = 512  # windows per call outside training steps
FROZEN_BYTES = 400 * 2**20  # for what the frozen layers compute; windows past this are left out

Pairs = tuple[np.ndarray, np.ndarray]  # windows and the dense model's signals on them


@dataclass(frozen=True, eq=False)
class _Examples:
    values: dict[str, np.ndarray]  # what the trained layers read, for every window
    targets: np.ndarray
    device: str

    def error(self, model: TorchLayers, rows: np.ndarray) -> Tensor:
        """Squared error in signal space, summed: what fidelity counts."""
        given = {name: self._tensor(value[rows]) for name, value in self.values.items()}
        return (model(given).flatten(1) - self._tensor(self.targets[rows]).flatten(1)).square().sum()

    @torch.no_grad()
    def total_error(self, model: TorchLayers) -> float:
        rows = np.arange(len(self.targets))
        return sum(float(self.error(model, rows[start : start + CHUNK])) for start in rows[::CHUNK])

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)


def distil(
    student: Network,
    training: Pairs,
    validation: Pairs,
    steps: int,
    device: str,
    seed: int,
    progress: Callable[[int, int], None] | None,
) -> Network:
    layers = _reachable(student)
    if not any(type(layer) in TRAINED for layer in layers):
        return student
    model = TorchLayers(layers, device)
    examples, held_out = (_examples(student, layers, *pairs, device) for pairs in (training, validation))
    optimisers = [_optimiser(student.by_name[name], model.weights[name], field) for name, field in model.parameters]
    best, least_error = student, held_out.total_error(model)
    random = np.random.default_rng(seed)
    with torch.no_grad():
        mean_error = float(examples.error(model, random.integers(len(examples.targets), size=CHUNK))) / CHUNK + 1e-20
    scale = 1 / (BATCH * mean_error)  # gradients near 1, whatever the units
    lost = mean_error / max(signal_variance(examples.targets), 1e-20)
    peak = RATE * min(1, (lost / FAR) ** 0.5)
    for step in range(steps):
        loss = examples.error(model, random.integers(len(examples.targets), size=BATCH)) * scale
        gradients = torch.autograd.grad(loss, list(model.parameters.values()))
        rate = peak * min((step + 1) / (WARM_UP * steps), (steps - step) / ((1 - WARM_UP) * steps))
        if torch.nn.utils.get_total_norm(gradients).isfinite():  # sqrt and log have no slope at zero
            for (optimiser, size), gradient in zip(optimisers, gradients, strict=True):
                optimiser.step(gradient, rate * size)
        if (step + 1) * CHECKS // steps > step * CHECKS // steps:
            error = held_out.total_error(model)
            if error < least_error:
                best, least_error = student.replacing(*model.trained()), error
        if progress:
            progress(step + 1, steps)
    return best


def _reachable(network: Network) -> tuple[Layer, ...]:
    """The layers that gradients can train: none that feeds the feature step's cast or an opaque layer."""
    walls = (layer for layer in network.layers if isinstance(layer, Cast | Opaque) or layer.name in network.doubles)
    frozen = {layer.name for layer in network.needed(layer.name for layer in walls)}
    return network.needed([network.output], frozen)


def _examples(
    network: Network, layers: tuple[Layer, ...], windows: np.ndarray, targets: np.ndarray, device: str
) -> _Examples:
    """Runs the frozen layers once, in onnxruntime."""
    read = {name for layer in layers for name in layer.inputs}.difference(layer.name for layer in layers)
    frozen = sorted(read - {INPUT})
    window_bytes = 4 * sum(int(np.prod(network.shapes[name])) for name in frozen)
    stride = 1 + len(windows) * window_bytes // FROZEN_BYTES
    values = {INPUT: windows[::stride, :, None]}
    if frozen:
        values.update(zip(frozen, execute(network, values, frozen), strict=True))
    return _Examples({name: values[name] for name in read}, targets[::stride], device)


def _optimiser(layer: Layer, weights: Weights, field: str) -> tuple[Soap, float]:
    """A tensor's optimiser, and the size that its steps are a share of."""
    tensor = weights[field]
    inputs = 1  # a bias or a scale
    if field in ("weight", "recurrence"):
        inputs = tensor.shape[:3].numel() if isinstance(layer, Conv) else len(tensor)
    # A bias may start at zero, so it borrows the size of its layer's weight.
    sized = (tensor, weights["weight" if "weight" in weights else "scale"])
    size = max(float(each.detach().square().mean().sqrt()) for each in sized)
    return Soap(tensor, inputs), size * min(1, (WIDE / inputs) ** 0.5)
