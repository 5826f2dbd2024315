"""How much the planner computes and keeps. That its results are right is tested in test_compile.py."""

import pytest

from tests.engine.networks import Draft, assert_same_signals
from ticktrim.engine.model import Model
from ticktrim.engine.planner import layout
from ticktrim.engine.planner.rules import Derivation
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit


def program_of(draft):
    network = draft.network()
    return layout.make_program(network, [network.output])


def test_an_answer_multiplies_only_the_newest_tap_of_each_convolution():
    draft = Draft(64, 20)
    for dilation in (1, 2, 4):
        draft.conv(32, L.Span(3, dilation=dilation, before=2 * dilation))
    draft.last()
    assert program_of(draft).answer_products == 20 * 32 + 2 * 32 * 32


def test_an_answer_multiplies_no_recurrent_weight():
    draft = Draft(50, 20)
    draft.recurrent("lstm", 10)
    draft.recurrent("gru", 7, linear_before_reset=True)
    draft.last()
    assert program_of(draft).answer_products == 20 * 40 + 10 * 21


def test_only_columns_that_touch_padding_are_series_of_their_own():
    draft = Draft(30, 4)
    name = draft.conv(4, L.Span(5, before=2, after=2))
    series = Derivation(draft.network(), [name]).series
    assert sorted((each.slack, each.reach) for each in series if each.reach > 1) == [
        (0, 25),
        (1, 26),
        (26, 26),
        (27, 27),
    ]


@pytest.mark.parametrize("head", ["last", "mean", "flatten"])
def test_a_recurrent_models_state_grows_no_faster_than_its_window(head):
    def draft_of(window):
        draft = Draft(window, 8)
        draft.recurrent("lstm", 32)
        if head == "last":
            draft.last()
        else:
            draft.add(L.Pool, "mean", L.Span(window)) if head == "mean" else draft.conv(8, L.Span(window))
        return draft

    assert program_of(draft_of(400)).state_bytes <= 10.5 * program_of(draft_of(40)).state_bytes
    assert_same_signals(draft_of(40).network())


def test_a_large_flattened_layer_is_summed_in_pieces():
    draft = Draft(40, 30)
    draft.conv(400, L.Span(40))
    assert program_of(draft).header["levels"] == 1 + 4  # 39 taps of 48 KB, ten to a piece
    assert_same_signals(draft.network())


def test_a_state_out_of_all_proportion_falls_back_to_the_window(monkeypatch):
    monkeypatch.setattr(layout, "MAX_STATE_BYTES", 10_000)
    draft = Draft(50, 4)
    draft.recurrent("lstm", 16)
    assert "per symbol" in Model(emit(draft.network()), "wide").streaming.fallback
