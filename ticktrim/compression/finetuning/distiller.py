"""The lessons that every candidate of one run is fine-tuned on."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ticktrim.compression.dataset import Dataset
from ticktrim.compression.finetuning.augment import drifted
from ticktrim.compression.finetuning.finetune import finetune
from ticktrim.compression.samples import Sample
from ticktrim.graph.execute import signals
from ticktrim.graph.network import Network
from ticktrim.graph.trim import trim

FINETUNE_STEPS = 1200
_MOST_WINDOWS = 40_000
_WINDOWS_PER_STEP = 64  # so that a short run does not wait for the dense model to label what it will not see
_CHECK_WINDOWS = 1024


@dataclass(frozen=True, eq=False)
class Distiller:
    study: Dataset
    validation: Sample
    steps: int = FINETUNE_STEPS
    device: str = "cpu"
    drift: bool = True  # off only as the benchmark's baseline

    def __call__(self, student: Network, share: float = 1.0) -> Network:
        """Fine-tunes for that share of the steps."""
        lessons, checks = self._lessons, self.validation.thinned(_CHECK_WINDOWS)
        examples = lessons.windows, lessons.signals, checks.windows, checks.signals
        return finetune(student, *examples, steps=max(1, round(share * self.steps)), device=self.device)

    @cached_property
    def _lessons(self) -> Sample:
        study = self.study
        windows = study.windows(study.splits.train, min(_MOST_WINDOWS, _WINDOWS_PER_STEP * self.steps))
        if self.drift and not study.ticks.is_book:
            windows = drifted(windows)
        targets = signals(trim(study.network), windows)
        # A drifted window may lie where the dense model has no signal.
        finite = np.isfinite(targets).reshape(len(targets), -1).all(axis=1)
        return Sample(windows, targets) if finite.all() else Sample(windows[finite], targets[finite])
