"""Fine-tuning with SOAP against torch's AdamW, from the same pruned network and on the same batches.

python -m benchmarks.optimisers [--models lstm tcn mlp] [--kept 0.5 0.25] [--steps N]

Both get the same schedule and the same step size for each tensor. AdamW's learning rate is then multiplied or
divided by three for as long as its fidelity improves. SOAP's is the one that `compress` uses.
"""

import argparse
import time
from collections.abc import Callable
from typing import NamedTuple

import torch

from benchmarks.publish import publish, real_data, table
from ticktrim.compression.dataset import load_dataset
from ticktrim.compression.finetuning.distiller import FINETUNE_STEPS, Distiller
from ticktrim.compression.finetuning.soap import MOMENTUM, SQUARE_DECAY, ParameterGroup, Soap
from ticktrim.compression.finetuning.training import best_checkpoint
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.fidelity import fidelity
from ticktrim.graph.execute import signals
from ticktrim.graph.network import Network

MODELS = ("lstm", "tcn", "mlp")
KEPT = (0.5, 0.25)  # the share of its units that every prunable layer keeps
CALIBRATION_WINDOWS = 2048
VALIDATION_WINDOWS = 3072
CHECKPOINT_WINDOWS = 1024
RATE_FACTOR = 3.0
HEADER = ["model", "units kept", "SOAP", "AdamW, equal steps", "AdamW, equal CPU time"]


class Score(NamedTuple):
    """One fine-tuning: its fidelity on validation windows, and what it cost."""

    fidelity: float
    cpu_s: float

    def __str__(self) -> str:
        return f"{self.fidelity:.4f} in {self.cpu_s:.1f} s"


def adamw(rate_multiple: float) -> Callable[[list[ParameterGroup]], torch.optim.Optimizer]:
    """With SOAP's moment decays and, like it, no weight decay: the student has no noise to overfit."""

    def make(groups: list[ParameterGroup]) -> torch.optim.Optimizer:
        scaled = [{**group, "step_size": rate_multiple * group["step_size"]} for group in groups]
        return torch.optim.AdamW(scaled, betas=(MOMENTUM, SQUARE_DECAY), weight_decay=0, fused=True)

    return make


def best_rate(score_at: Callable[[float], Score]) -> tuple[float, Score]:
    """Climbs from a multiple of one until the rates on both sides are worse."""
    scores = {0: score_at(1.0)}  # by the power of RATE_FACTOR
    while True:
        best = max(scores, key=lambda power: scores[power].fidelity)
        untried = [power for power in (best + 1, best - 1) if power not in scores]
        if not untried:
            return RATE_FACTOR**best, scores[best]
        scores[untried[0]] = score_at(RATE_FACTOR ** untried[0])


def compare(name: str, kept: float, steps: int) -> list[str]:
    folder = real_data() / "models"
    dataset = load_dataset(folder / f"{name}.onnx", folder / "xet_features.parquet")
    pruner = Pruner(dataset.network, dataset.windows(dataset.splits.train, CALIBRATION_WINDOWS))
    student = pruner.prune({layer: max(1, int(kept * group.width)) for layer, group in pruner.groups.items()})
    validation = dataset.validation(VALIDATION_WINDOWS)
    training = Distiller(dataset, validation, steps).training_set
    checks = validation.thinned(CHECKPOINT_WINDOWS)

    def fidelity_of(network: Network) -> float:
        return fidelity(signals(network, validation.windows), validation.signals)

    def run(label: str, make_optimiser: Callable, steps: int) -> Score:
        start_s = time.process_time()
        tuned = best_checkpoint(student, training, checks, steps, make_optimiser=make_optimiser)
        cpu_s = time.process_time() - start_s
        score = Score(fidelity_of(tuned), cpu_s)
        print(f"{name}, {label}, {steps} steps: {score}", flush=True)
        return score

    best_checkpoint(student, training, checks, 1, make_optimiser=adamw(1))  # torch's first step loads code
    soap = run("SOAP", Soap, steps)
    rate, equal_steps = best_rate(lambda rate: run(f"AdamW at {rate:.2g}×", adamw(rate), steps))
    equal_time = run(f"AdamW at {rate:.2g}×", adamw(rate), round(steps * soap.cpu_s / equal_steps.cpu_s))
    return [name, f"{kept:.0%}", *(f"{score.fidelity:.4f}" for score in (soap, equal_steps, equal_time))]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--kept", nargs="+", type=float, default=KEPT)
    parser.add_argument("--steps", type=int, default=FINETUNE_STEPS)
    options = parser.parse_args()
    torch.set_num_threads(1)
    rows = [compare(name, kept, options.steps) for name in options.models for kept in options.kept]
    publish("benchmarks.md", "optimisers", table(HEADER, rows))
