"""Fine-tuning by distillation: the student learns the dense model's signals, so no labels are needed.

torch is imported only when it is used. Without it, compression refits and does not fine-tune.
"""

import importlib.util
from collections.abc import Callable

import numpy as np

from ticktrim.errors import InputError
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import signals
from ticktrim.graph.network import Network


def available() -> bool:
    return importlib.util.find_spec("torch") is not None


def check_device(device: str) -> None:
    """Call this before long work, so that a wrong `--device` is refused at once."""
    if not available():
        raise InputError("fine-tuning needs torch: install ticktrim[train], or pass --finetune-steps 0")
    import torch

    try:
        torch.ones(1, device=device).cpu()
    except (RuntimeError, AssertionError, ImportError) as error:  # torch raises all three for missing devices
        cause = str(error).splitlines()[0].split(". ")[0][:100]
        raise InputError(f"torch cannot use the device {device!r} ({cause}): pass --device cpu") from error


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
    from ticktrim.compression.distil import distil

    tuned = distil(
        student, (windows, targets), (validation_windows, validation_targets), steps, device, seed, progress
    )
    # onnxruntime has the last word: it is what will run, int8 rounding included.
    return max(
        (student, tuned),
        key=lambda network: fidelity(signals(network, validation_windows), validation_targets),
    )
