"""The choice of int8 layers, on real rounding and made-up times."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

from tests.graph import zoo
from ticktrim.compression.pruning.calibration import weight_layers
from ticktrim.compression.quantization import Probes, choose_int8_layers
from ticktrim.compression.samples import Sample
from ticktrim.engine.model import Model
from ticktrim.graph.layers import Activation
from ticktrim.graph.lower import lower
from ticktrim.graph.network import INPUT

LOSS_IS_CHEAP = 1.0  # as loss per log time
LOSS_IS_DEAR = 1e-9
lowered = cache(lower)


def layer_names(name="mlp"):
    return [layer.name for layer in weight_layers(zoo.network(name))]


def choose(cost, mode="auto", loss_per_log_time=LOSS_IS_CHEAP, name="mlp", clipped=True, **options):
    """`cost` gives a model's time from a list of each weight layer's precision."""

    def time_costs(models):
        forms = ([layer.int8 for layer in weight_layers(lowered(model.onnx))] for model in models)
        return np.array([cost([form and ("static" if form.static else "dynamic") for form in each]) for each in forms])

    network = zoo.network(name)
    if clipped:  # as a model from `train` is
        first, *others = network.layers
        clip = Activation("clip", (INPUT,), "clip", -4.0, 4.0)
        network = network.with_layers([clip, replace(first, inputs=("clip",)), *others])
    windows = zoo.windows(network.signature, 96)
    probes = Probes(windows, Sample.of(Model(network, name), windows), np.concatenate(windows[:8]), time_costs)
    return choose_int8_layers(network, mode, loss_per_log_time, probes, **options)


def first_layer_halves(precisions):
    return 0.5 if precisions[0] == "static" else 1.0


def test_auto_takes_only_the_layer_and_the_kind_that_save_time():
    first, *others = layer_names()
    selection = choose(first_layer_halves)
    assert selection.precisions == {first: "static"}
    assert "50% less" in selection.reasons[first]
    assert all(selection.reasons[name].startswith("not worth it") for name in others)


@pytest.mark.parametrize("int8_cost", [1.2, 1.0, 0.98])
def test_auto_declines_int8_that_is_slower_or_gains_no_more_than_noise(int8_cost):
    assert choose(lambda precisions: int8_cost if any(precisions) else 1.0).precisions == {}


def test_auto_declines_int8_that_loses_more_than_pruning_would():
    assert choose(first_layer_halves, loss_per_log_time=LOSS_IS_DEAR).precisions == {}


def test_static_layers_that_gain_only_together_are_taken_together():
    selection = choose(lambda precisions: 0.5 if set(precisions) == {"static"} else 1.0)
    assert selection.precisions == dict.fromkeys(layer_names(), "static")


def test_layers_that_gain_alone_but_not_together_stay_float():
    selection = choose(lambda precisions: 0.8 if sum(map(bool, precisions)) == 1 else 1.0)
    assert selection.precisions == {}
    assert all("not in the whole model" in reason for reason in selection.reasons.values())


def test_a_layer_that_gains_nothing_is_not_carried_along_by_its_neighbours():
    selection = choose(lambda precisions: 0.5 if precisions[:2] == ["static", "static"] else 1.0)
    assert selection.precisions == dict.fromkeys(layer_names()[:2], "static")


def test_a_layer_that_gains_only_once_another_has_paid_for_the_guard_is_taken():
    def cost(precisions):
        return 1.0 + 0.1 * any(precisions) - 0.4 * (precisions[0] == "dynamic") - 0.1 * (precisions[1] == "dynamic")

    assert choose(cost).precisions == dict.fromkeys(layer_names()[:2], "dynamic")


def test_int8_that_a_stream_would_not_match_is_declined_whatever_it_gains():
    selection = choose(lambda precisions: 0.5 if set(precisions) == {"static"} else 1.0, clipped=False)
    assert selection.precisions == {}


def test_a_mode_overrides_the_times():
    assert choose(first_layer_halves, "float").precisions == {}
    slower = choose(lambda precisions: 1.0 + precisions.count("static") + 2 * precisions.count("dynamic"), "int8")
    assert slower.precisions == dict.fromkeys(layer_names(), "static")


def test_layers_that_are_not_offered_stay_float():
    assert choose(first_layer_halves, among=layer_names()[1:]).precisions == {}


def test_a_gru_stays_float_with_its_reason():
    gru = layer_names("gru")[0]
    selection = choose(lambda precisions: 1.0, "int8", name="gru")
    assert gru not in selection.precisions and "no int8 GRU" in selection.reasons[gru]
