from dataclasses import replace

import pytest

from tests.graph import zoo
from ticktrim.compression.pruning.ties import find_groups, kind_of
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower
from ticktrim.graph.trim import trim


@pytest.mark.parametrize("name", zoo.TYPED)
def test_every_typed_architecture_can_shrink(name):
    assert find_groups(zoo.network(name))


def test_heads_and_feed_forward_widths_are_layers():
    assert {"heads", "neurons"} <= {group.kind for group in find_groups(zoo.network("transformer"))}


def test_a_layers_units_are_called_by_what_it_is_whatever_its_name():
    layers = zoo.network("tcn").by_name
    assert kind_of(replace(layers["conv1"], name="encoder")) == "filters"
    assert kind_of(replace(layers["dense1"], name="converter")) == "neurons"
    assert kind_of(zoo.network("lstm").by_name["lstm1"]) == "units"


@pytest.mark.parametrize("name", ["tcn", "deeplob"])
def test_an_emitted_model_keeps_its_groups_names_and_kinds(name):
    network = trim(zoo.network(name))
    before, after = (
        [(group.name, group.kind) for group in find_groups(each)] for each in (network, lower(emit(network)))
    )
    assert after == before
