from dataclasses import dataclass, replace
from inspect import isabstract
from typing import get_args

import numpy as np
import pytest

from tests.graph import oracle, zoo
from ticktrim.compression.pruning.ties import find_groups
from ticktrim.graph import layers
from ticktrim.graph.dependence import SameChannels, SameStep
from ticktrim.graph.emit import emit
from ticktrim.graph.history import shorten
from ticktrim.graph.layers import BaseLayer, Layer, Pool, Span
from ticktrim.graph.trim import trim

DESCRIPTION = {
    "shape": lambda self, shape: shape,
    "steps_read": lambda self: SameStep(),
    "channel_ties": lambda self: SameChannels(),
    "with_channels": lambda self, reads, writes: self,
}


def new_kind(methods):
    return dataclass(frozen=True, eq=False)(type("Novel", (BaseLayer,), methods))


def ending_in(kind):
    network = zoo.network("lstm")
    return replace(network, layers=(*network.layers, kind("novel", (network.output,))))


@pytest.mark.parametrize("missing", DESCRIPTION)
def test_a_kind_that_leaves_anything_unsaid_cannot_be_made(missing):
    kind = new_kind({name: method for name, method in DESCRIPTION.items() if name != missing})
    with pytest.raises(TypeError, match=missing):
        kind("novel", ("input",))


def test_a_kind_that_describes_itself_needs_no_case_in_the_passes_but_one_in_each_back_end():
    network = ending_in(new_kind(DESCRIPTION))
    assert trim(network).output == shorten(network, 3).output == "novel"
    assert [group.name for group in find_groups(network)] == ["lstm1", "lstm2"]
    with pytest.raises(AssertionError, match="Novel"):
        emit(network)


@pytest.mark.parametrize(
    ("method", "run"),
    [("steps_read", trim), ("steps_read", lambda network: shorten(network, 3)), ("channel_ties", find_groups)],
)
def test_a_description_that_a_pass_does_not_know_is_an_error(method, run):
    network = ending_in(new_kind({**DESCRIPTION, method: lambda self: "unheard of"}))
    with pytest.raises(AssertionError, match="unheard of"):
        run(network)


def test_the_union_lists_every_kind():
    public = [value for name, value in vars(layers).items() if isinstance(value, type) and not name.startswith("_")]
    assert {kind for kind in public if issubclass(kind, BaseLayer) and not isabstract(kind)} == set(get_args(Layer))


@pytest.mark.parametrize("span", [Span(), Span(3), Span(3, 2, 1, 1, 1), Span(2, 1, 3, 3, 0), Span(4, 3, 2, 0, 5)])
def test_positions_are_what_a_sliding_window_covers(span):
    numbered = np.arange(11.0)[:, None, None]
    covered = oracle.patches(Pool("pool", (), "max", span), numbered, np.nan)[:, 0, :, 0, 0]
    positions = span.positions(11)
    np.testing.assert_array_equal(np.where((positions >= 0) & (positions < 11), positions, np.nan), covered)
