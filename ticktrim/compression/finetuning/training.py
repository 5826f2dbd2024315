"""The training loop of fine-tuning. Importing this module imports torch."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ticktrim.compression.finetuning.soap import ParameterGroup, Soap
from ticktrim.compression.finetuning.torch_backend import TorchLayers, Weights, trained_fields
from ticktrim.compression.samples import Sample
from ticktrim.fidelity import signal_variance
from ticktrim.graph.execute import execute
from ticktrim.graph.layers import Cast, Conv, Layer, Lookup, Opaque, Trees
from ticktrim.graph.network import INPUT, Network

BATCH_WINDOWS = 128
PEAK_RATE = 0.025  # the largest step, relative to each tensor's typical weight
FULL_RATE_FAN_IN = 128  # a layer with more inputs takes smaller steps, since they all add up in its output
FULL_RATE_LOSS = 0.04  # a student that has lost less fidelity takes smaller steps, or their noise would undo the gain
WARM_UP_FRACTION = 0.05  # of the steps
CHECKPOINTS = 4  # how many times the student is scored on the validation windows
SCORING_WINDOWS = 512  # per call, outside training steps
FROZEN_BYTES = 400 * 2**20  # for what the frozen layers compute; windows past this are left out
_TINY = 1e-20  # keeps a division finite when the student is perfect or the signal constant
_SEED = 0


@dataclass(frozen=True, eq=False)
class _Activations:
    """What the trainable layers read on each window, and the dense signals that they should give."""

    values: dict[str, np.ndarray]
    targets: np.ndarray
    device: str

    def error(self, model: TorchLayers, rows: np.ndarray) -> Tensor:
        """Squared error in signal space, summed: what fidelity counts."""
        given = {name: self._tensor(value[rows]) for name, value in self.values.items()}
        difference = model(given).flatten(1) - self._tensor(self.targets[rows]).reshape(len(rows), -1)
        return difference.square().sum()

    def batch_error(self, model: TorchLayers, random: np.random.Generator, size: int) -> Tensor:
        return self.error(model, random.integers(len(self.targets), size=size))

    @torch.no_grad()
    def total_error(self, model: TorchLayers) -> float:
        rows = np.arange(len(self.targets))
        starts = range(0, len(rows), SCORING_WINDOWS)
        return sum(float(self.error(model, rows[start : start + SCORING_WINDOWS])) for start in starts)

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.as_tensor(array, dtype=torch.float32, device=self.device)


def best_checkpoint(
    student: Network,
    training: Sample,
    validation: Sample,
    steps: int,
    device: str = "cpu",
    make_optimiser: Callable[[list[ParameterGroup]], Soap | torch.optim.Optimizer] = Soap,
) -> Network:
    """Trains the student to give the samples' signals. Returns `student` itself if no checkpoint is better."""
    layers = _trainable_layers(student)
    if not any(trained_fields(layer) for layer in layers):
        return student
    model = TorchLayers(layers, device)
    examples = _activations(student, layers, training, device)
    held_out = _activations(student, layers, validation, device)
    parameters = list(model.parameters.values())
    groups = [_parameter_group(student.by_name[name], model.weights[name], field) for name, field in model.parameters]
    optimiser = make_optimiser(groups)
    random = np.random.default_rng(_SEED)

    with torch.no_grad():
        mean_error = float(examples.batch_error(model, random, SCORING_WINDOWS)) / SCORING_WINDOWS + _TINY
    loss_scale = 1 / (BATCH_WINDOWS * mean_error)  # gradients near 1, whatever the signal's units
    lost_fidelity = mean_error / max(signal_variance(examples.targets), _TINY)
    peak_rate = PEAK_RATE * min(1, (lost_fidelity / FULL_RATE_LOSS) ** 0.5)

    best = student
    least_error = held_out.total_error(model)
    for step in range(steps):
        loss = examples.batch_error(model, random, BATCH_WINDOWS) * loss_scale
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)  # none reach a condition or an id
        if torch.nn.utils.get_total_norm(gradients).isfinite():  # sqrt and log have no slope at zero
            rate = peak_rate * _schedule(step, steps)
            for group, gradient in zip(optimiser.param_groups, gradients, strict=True):
                group["params"][0].grad = gradient.contiguous()
                group["lr"] = rate * group["step_size"]
            optimiser.step()
        if _is_checkpoint(step, steps):
            error = held_out.total_error(model)
            if error < least_error:
                best = student.replacing(*model.trained())
                least_error = error
    return best


def _schedule(step: int, steps: int) -> float:
    """The learning rate as a fraction of its peak: a linear rise, then a linear fall."""
    rising = (step + 1) / (WARM_UP_FRACTION * steps)
    falling = (steps - step) / ((1 - WARM_UP_FRACTION) * steps)
    return min(rising, falling)


def _is_checkpoint(step: int, steps: int) -> bool:
    """Whether this step ends one of `CHECKPOINTS` equal parts of the run."""
    return (step + 1) * CHECKPOINTS // steps > step * CHECKPOINTS // steps


def _trainable_layers(network: Network) -> tuple[Layer, ...]:
    """The layers that gradients reach: none that feeds the feature step's cast, trees or an opaque layer."""
    barriers = network.doubles | {layer.name for layer in network.layers if isinstance(layer, Cast | Trees | Opaque)}
    frozen = {layer.name for layer in network.needed(barriers)}
    return network.needed([network.output], frozen)


def _activations(network: Network, trainable: tuple[Layer, ...], sample: Sample, device: str) -> _Activations:
    """Runs the frozen layers once, in onnxruntime."""
    read = {name for layer in trainable for name in layer.inputs} - {layer.name for layer in trainable}
    frozen = sorted(read - {INPUT})
    window_bytes = np.float32().nbytes * sum(int(np.prod(network.shapes[name])) for name in frozen)
    stride = 1 + len(sample.windows) * window_bytes // FROZEN_BYTES
    values = {INPUT: sample.windows[::stride, :, None]}
    if frozen:
        values.update(zip(frozen, execute(network, values, frozen), strict=True))
    return _Activations({name: values[name] for name in read}, sample.signals[::stride], device)


def _parameter_group(layer: Layer, weights: Weights, field: str) -> ParameterGroup:
    """One tensor for the optimiser. Its learning rate is the schedule's times "step_size"."""
    tensor = weights[field]
    fan_in = 1  # a bias or a scale
    if field in ("weight", "recurrence") and not isinstance(layer, Lookup):
        fan_in = tensor.shape[:3].numel() if isinstance(layer, Conv) else len(tensor)
    # A bias may start at zero, so it borrows the size of its layer's weight.
    main_weight = weights["weight" if "weight" in weights else "scale"]
    typical_weight = max(_root_mean_square(tensor), _root_mean_square(main_weight))
    step_size = typical_weight * min(1, (FULL_RATE_FAN_IN / fan_in) ** 0.5)
    return {"params": [tensor], "rows": fan_in, "step_size": step_size}


def _root_mean_square(tensor: Tensor) -> float:
    return float(tensor.detach().square().mean().sqrt())
