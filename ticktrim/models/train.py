"""Ticks in, a dense ONNX model and its scores out."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor, nn

from ticktrim.errors import InputError
from ticktrim.graph.export import export
from ticktrim.graph.files import MAX_MODEL_BYTES
from ticktrim.graph.signature import Meaning
from ticktrim.graph.source import with_meaning
from ticktrim.market.ticks import Ticks
from ticktrim.market.windows import Splits, Windows
from ticktrim.models.features import BookFeatures, Standardise
from ticktrim.models.labelling import has_numeric_target, labelled_splits, target_splits
from ticktrim.models.leaks import refuse_leaks
from ticktrim.models.networks import ARCHITECTURES, Architecture
from ticktrim.models.tasks import Classification, Regression, Task

_EXPORT_WINDOWS = 16  # on which the network is compared with its export
LINEAR = "linear"  # the baseline, which can also be asked for as an architecture
LINEAR_TICKS = 10  # how much of the window the linear baseline reads
_CHECKS = 15  # of the validation loss, in a full run
_PATIENCE = 4  # checks without a new best, before training stops
_LEAST_PATIENCE_STEPS = 200  # a deep network may sit on a plateau this long before it learns anything
_EVALUATION_BATCH = 256  # windows evaluated at a time
_FITTED_WINDOWS = 50_000  # for the feature step's statistics and the linear baseline
_VALIDATED_BATCHES = 32  # training batches' worth of windows in each check
_TESTED_WINDOWS = 20_000
_LEAST_CHECK_INTERVAL = 20  # steps between checks, however small the data
_WARM_UP_STEPS = 30
_WEIGHT_DECAY = 0.05
_LARGEST_GRADIENT_NORM = 1.0
_AVERAGING_POWER = 8  # early on, the running average weighs step n by about n to this power less one
_BASELINE_ITERATIONS = 100


@dataclass(frozen=True)
class TrainingSettings:
    """The options of `ticktrim train`. None stands for the architecture's or the data's default."""

    arch: str
    window: int | None = None
    width: int | None = None
    steps: int | None = None
    horizon: int | None = None
    threshold: float | None = None
    seed: int = 0
    device: str = "cpu"
    allowed_leaks: tuple[str, ...] = ()
    predict: Literal["class", "return"] | None = None


@dataclass(frozen=True)
class Trained:
    """A trained model as ONNX, with what it was trained on and how it scored."""

    model: bytes
    meaning: Meaning
    splits: Splits
    parameters: int
    steps: int  # taken, before stopping
    best_step: int  # whose weights were kept
    tested: int  # windows behind the scores
    scores: dict[str, dict[str, float]]  # by measure, then by model: the network, the linear one and a constant
    linear_wins: bool  # whether the linear model beats the network


# (steps done, most steps, the best validation loss so far)
ProgressCallback = Callable[[int, int, float], None]


def train(ticks: Ticks, settings: TrainingSettings, progress: ProgressCallback = lambda *_: None) -> Trained:
    """Labels and splits the ticks, trains a network, and scores it beside two baselines on the test windows."""
    chosen = {name: value for name in ("window", "width", "steps") if (value := getattr(settings, name))}
    if settings.arch == LINEAR:
        if chosen:
            raise InputError(
                f"the linear model reads {LINEAR_TICKS} ticks and is solved exactly: leave out --{min(chosen)}"
            )
        architecture = None
        window = LINEAR_TICKS + (BookFeatures if ticks.is_book else Standardise).look_back
    else:
        architecture = replace(ARCHITECTURES[settings.arch], **chosen)
        window = architecture.window
    task, splits, meaning = _prepared(ticks, window, settings)
    refuse_leaks(splits.train, task.answers_by_row(splits.train.ticks), settings.allowed_leaks)
    step = feature_step(splits.train)
    test = _thinned(splits.test, _TESTED_WINDOWS)

    outputs = {}
    steps = 0
    best_step = 0
    if architecture:
        network = _new_network(architecture, window - step.look_back, ticks.rows.shape[1], task, settings.seed)
        model = nn.Sequential(step, network)
        try:
            model.to(settings.device)
        except TypeError:
            raise InputError(
                f"{settings.device} has no float64, which a book's features need: use --device cpu"
            ) from None
        steps, best_step = _fit(model, task, splits, architecture, settings.seed, progress)
        outputs[settings.arch] = _outputs(model, test)
        model.cpu()
    linear = _linear_baseline(step, task, splits.train)
    outputs[LINEAR] = _outputs(nn.Sequential(step, linear), _newest(test, LINEAR_TICKS + step.look_back))
    outputs[task.constant_name] = task.constant(splits.train).expand(len(test), -1)
    by_model = {name: task.scores(each, test) for name, each in outputs.items()}
    scores = {measure: {name: each[measure] for name, each in by_model.items()} for measure in by_model[LINEAR]}

    written = network if architecture else linear
    named = nn.Sequential()
    for name, part in (("features", step), (settings.arch, written), (task.last_step_name, task.last_step())):
        named.add_module(name, part)
    exported = export(named, test.take(slice(_EXPORT_WINDOWS)), output_name=task.output_name)
    exported = with_meaning(exported, meaning, "batch,time,features")
    ranking = scores[task.deciding_measure]
    linear_wins = ranking[LINEAR] > ranking[settings.arch]
    parameters = _parameter_count(written)
    return Trained(exported, meaning, splits, parameters, steps, best_step, len(test), scores, linear_wins)


def _prepared(ticks: Ticks, window: int, settings: TrainingSettings) -> tuple[Task, Splits, Meaning]:
    """By default a class is predicted, unless the data's own target is a number."""
    is_numeric = has_numeric_target(ticks) and settings.threshold is None
    if settings.predict == "class" or (settings.predict is None and not is_numeric):
        return Classification(), *labelled_splits(ticks, window, settings.horizon, settings.threshold)
    if settings.threshold is not None:
        raise InputError("a return has no flat class: leave out --threshold")
    splits, meaning = target_splits(ticks, window, settings.horizon)
    return Regression.of(splits.train), splits, meaning


def _new_network(architecture: Architecture, steps: int, features: int, task: Task, seed: int) -> nn.Module:
    sizes = (steps, features, architecture.width, task.outputs)
    with torch.device("meta"):  # counted before any memory is taken
        parameters = _parameter_count(architecture.build(*sizes))
    if np.float32().nbytes * parameters > MAX_MODEL_BYTES:
        raise InputError(
            f"{parameters:,} parameters are over a model's limit of {MAX_MODEL_BYTES >> 30} GiB: "
            "use a smaller --width or --window"
        )
    torch.manual_seed(seed)
    return architecture.build(*sizes)


def _parameter_count(network: nn.Module) -> int:
    return sum(weight.numel() for weight in network.parameters())


def feature_step(training: Windows) -> BookFeatures | Standardise:
    """The model's first part, with statistics from the training windows alone."""
    newest = _newest(_thinned(training, _FITTED_WINDOWS), 2)
    rows = torch.from_numpy(newest.take(slice(None)))
    return BookFeatures(rows) if training.ticks.is_book else Standardise(rows[:, -1])


def _fit(
    model: nn.Module, task: Task, splits: Splits, architecture: Architecture, seed: int, progress: ProgressCallback
) -> tuple[int, int]:
    """Leaves the model at its best validation loss. Returns the steps taken and the best one."""
    device = next(model.parameters()).device
    validation = _thinned(splits.validation, _VALIDATED_BATCHES * architecture.batch)
    answers = task.answers(splits.train)
    random = np.random.default_rng(seed)
    most_steps = architecture.steps
    optimiser = torch.optim.AdamW(
        model.parameters(), architecture.learning_rate, weight_decay=_WEIGHT_DECAY, fused=True
    )
    # A short warm-up, then a straight line down to zero.
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimiser, lambda done: min((done + 1) / _WARM_UP_STEPS, 1 - done / most_steps)
    )
    # Small data is checked at every pass over it, since it is overfitted within a few.
    steps_per_pass = max(_LEAST_CHECK_INTERVAL, len(answers) // architecture.batch)
    check_interval = max(1, min(most_steps // _CHECKS, steps_per_pass))
    patience_steps = max(_PATIENCE * check_interval, _LEAST_PATIENCE_STEPS)
    # What is judged and kept is a running average of the weights: an early stop then loses nothing to the
    # noise of a learning rate that is still high.
    average = copy.deepcopy(model).to(device)  # `to` repacks recurrent weights for cuDNN
    pairs = list(zip(average.state_dict().values(), model.state_dict().values(), strict=True))
    best_loss = math.inf
    best_step = 0
    best_weights = {}
    for done in range(1, most_steps + 1):
        positions = random.integers(len(answers), size=architecture.batch)
        outputs = model.train()(torch.from_numpy(splits.train.take(positions)).to(device))
        optimiser.zero_grad()
        task.loss(outputs, answers[positions].to(device)).backward()
        nn.utils.clip_grad_norm_(model.parameters(), _LARGEST_GRADIENT_NORM)
        optimiser.step()
        schedule.step()
        # 1 at the first step, so that the average forgets the random start.
        newest_share = max(1 / check_interval, _AVERAGING_POWER / (done - 1 + _AVERAGING_POWER))
        for averaged, current in pairs:
            if current.is_floating_point():
                averaged.lerp_(current, newest_share)
        if done % check_interval == 0 or done == most_steps:
            loss = task.loss(_outputs(average, validation), task.answers(validation)).item()
            if loss < best_loss:
                best_loss = loss
                best_step = done
                best_weights = copy.deepcopy(average.state_dict())
            if done - best_step >= patience_steps:
                break
        progress(done, most_steps, best_loss)
    if not best_weights:
        raise InputError("the validation loss was never finite: look for extreme values in the data")
    model.load_state_dict(best_weights)
    return done, best_step


@torch.no_grad()
def _outputs(model: nn.Module, windows: Windows) -> Tensor:
    device = next(model.buffers()).device
    batches = (
        windows.take(slice(start, start + _EVALUATION_BATCH)) for start in range(0, len(windows), _EVALUATION_BATCH)
    )
    return torch.cat([model.eval()(torch.from_numpy(batch).to(device)).cpu() for batch in batches])


def _linear_baseline(step: nn.Module, task: Task, training: Windows) -> nn.Module:
    """Logistic or ridge regression on the same features of the newest ticks, solved to convergence."""
    training = _thinned(training, _FITTED_WINDOWS)
    inputs = _outputs(step, _newest(training, LINEAR_TICKS + step.look_back)).flatten(1)
    answers = task.answers(training)
    linear = nn.Linear(inputs.shape[1], task.outputs)
    for weights in linear.parameters():
        nn.init.zeros_(weights)
    optimiser = torch.optim.LBFGS(linear.parameters(), max_iter=_BASELINE_ITERATIONS, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimiser.zero_grad()
        value = task.loss(linear(inputs), answers) + linear.weight.square().sum() / len(answers)
        value.backward()
        return value.detach()

    optimiser.step(loss)
    return nn.Sequential(nn.Flatten(), linear)


def _thinned(windows: Windows, most: int) -> Windows:
    """At most this many windows, evenly spaced."""
    return windows.where(np.linspace(0, len(windows) - 1, min(most, len(windows))).round().astype(int))


def _newest(windows: Windows, ticks: int) -> Windows:
    """The same windows, cut to their newest ticks."""
    return replace(windows, window=min(ticks, windows.window))
