"""Fine-tuning by distillation: the student learns the dense model's signals, so no labels are needed.

torch is imported only when it is used. Without it, compression refits and does not fine-tune.
"""

import importlib.util
from collections.abc import Callable

import numpy as np

from ticktrim.devices import check_device
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import signals
from ticktrim.graph.network import Network


def available() -> bool:
    return importlib.util.find_spec("torch") is not None


def finetune(
    student: Network,
    windows: np.ndarray,
    targets: np.ndarray,
    validation_windows: np.ndarray,
    validation_targets: np.ndarray,
    *,
    steps: int,
    device: str = "cpu",
    seed: int = 0,
    progress: Callable[[int, int], None] | None = None,
) -> Network:
    """The best checkpoint on the validation windows, or `student` itself where none is better.

    Windows are (N, T, F) and targets are the dense signals. `progress` gets the steps done and `steps`.
    """
    if steps == 0:
        return student
    check_device(device)
    from ticktrim.compression.finetuning.distil import distil

    tuned = distil(student, (windows, targets), (validation_windows, validation_targets), steps, device, seed, progress)
    # onnxruntime has the last word: it is what will run, int8 rounding included.
    return max(
        (student, tuned),
        key=lambda network: fidelity(signals(network, validation_windows), validation_targets),
    )
