"""Fine-tuning by distillation: the student learns the dense model's signals, so no labels are needed.

torch is imported only when it is used. Without it, compression refits and does not fine-tune.
"""

import importlib.util
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ticktrim.compression.dataset import Dataset
from ticktrim.compression.finetuning.augment import shift_regimes
from ticktrim.compression.samples import Sample
from ticktrim.devices import check_device
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import signals
from ticktrim.graph.layers import Lookup
from ticktrim.graph.network import Network
from ticktrim.graph.trim import trim

FINETUNE_STEPS = 1200
_MOST_WINDOWS = 40_000
_WINDOWS_PER_STEP = 64  # so that a short run does not wait for the dense model to label what it will not see
_CHECKPOINT_WINDOWS = 1024  # of the validation windows, to choose between checkpoints


def can_finetune() -> bool:
    """Whether torch is installed, which fine-tuning needs."""
    return importlib.util.find_spec("torch") is not None


@dataclass(frozen=True, eq=False)
class Distiller:
    """Fine-tunes the candidates of one run, all on the same training set."""

    dataset: Dataset
    validation: Sample
    steps: int = FINETUNE_STEPS
    device: str = "cpu"
    drift: bool = True  # whether to shift regimes; off only as the benchmark's baseline

    def __call__(self, student: Network, share: float = 1.0) -> Network:
        """Fine-tunes for that share of the steps."""
        steps = max(1, round(share * self.steps))
        return finetune(student, self.training_set, self.validation.thinned(_CHECKPOINT_WINDOWS), steps, self.device)

    @cached_property
    def training_set(self) -> Sample:
        """Training windows with the dense model's signals. Features are shifted to other regimes; books and ids not."""
        count = min(_MOST_WINDOWS, _WINDOWS_PER_STEP * self.steps)
        windows = self.dataset.windows(self.dataset.splits.train, count)
        has_ids = any(isinstance(layer, Lookup) for layer in self.dataset.network.layers)
        if self.drift and not self.dataset.ticks.is_book and not has_ids:
            windows = shift_regimes(windows)
        targets = signals(trim(self.dataset.network), windows)
        # A shifted window may lie where the dense model has no signal.
        finite = np.isfinite(targets).reshape(len(targets), -1).all(axis=1)
        return Sample(windows, targets) if finite.all() else Sample(windows[finite], targets[finite])


def finetune(student: Network, training: Sample, validation: Sample, steps: int, device: str = "cpu") -> Network:
    """The best checkpoint on the validation windows, or `student` itself where none is better."""
    check_device(device)
    from ticktrim.compression.finetuning.training import best_checkpoint

    tuned = best_checkpoint(student, training, validation, steps, device)
    # Judged again in onnxruntime, since that is what will run, int8 rounding included.
    return max((student, tuned), key=lambda network: fidelity(signals(network, validation.windows), validation.signals))
