"""The choice between the kernels and onnxruntime, and what `inspect` says holds a model back."""

import numpy as np
import pytest

from tests.engine.networks import Draft, deeplob_like, random_rows, stock_signals, streamed
from tests.engine.planner.test_attention import transformer
from ticktrim.engine.model import Model
from ticktrim.graph import layers as L
from ticktrim.graph.emit import emit
from ticktrim.graph.network import INPUT


def streaming_of(network):
    return Model(network, "test", check=False).streaming


def test_the_kernels_run_first_only_if_they_save_more_than_the_handover_costs():
    draft = Draft(40, 200)
    draft.conv(200)
    draft.opaque()
    assert streaming_of(draft.network()).streamed == ("conv0",)

    draft = Draft(40, 200)
    draft.activation("relu")
    draft.opaque()
    assert "would save next to nothing" in streaming_of(draft.network()).fallback


def test_a_typed_model_goes_to_onnxruntime_where_the_kernels_lanes_would_be_empty(caplog):
    draft = Draft(60, 40)
    draft.add(L.Combine, "sub", on=(INPUT, draft.last()))
    draft.add(L.Select, np.arange(40).reshape(40, 1))
    draft.conv(1, L.Span(5), L.Span(5))
    onnx = emit(draft.network())
    model = Model(onnx, "thin")
    assert "little can be done ahead" in model.streaming.fallback and not caplog.records
    rows = random_rows(model, 70)
    np.testing.assert_array_equal(streamed(model.stream(), rows), stock_signals(onnx, model.signature, rows))


def test_nothing_holds_back_a_model_that_works_ahead():
    assert streaming_of(deeplob_like()).holdups == ()
    assert streaming_of(transformer(32, "causal", positions=True)).holdups == ()


def from_the_last_row(draft):
    draft.add(L.Combine, "sub", on=(draft.top, draft.last()))


def turned(draft):
    draft.add(L.Rearrange, np.arange(np.prod(draft.shape)).reshape(draft.shape).transpose(1, 2, 0))


@pytest.mark.parametrize(
    ("add", "words"),
    [
        (lambda draft: draft.add(L.Attention, 2, 0.3, on=(draft.top,) * 3), "a causal mask would prevent"),
        (lambda draft: draft.recurrent("gru", 8, reverse=True), "backwards in time"),
        (from_the_last_row, "the window's mean or last row"),
        (turned, "mixes the steps"),
        (Draft.opaque, "onnxruntime does (Atan"),
    ],
)
def test_the_first_layer_that_waits_for_the_whole_window_is_named_with_its_cost(add, words):
    draft = Draft(30, 8)
    draft.conv(32, L.Span(5))
    add(draft)
    cause = draft.top
    draft.conv(64)
    draft.activation("tanh")
    [holdup] = streaming_of(draft.network()).holdups
    assert (holdup.layer, holdup.followers) == (cause, 2)
    assert words in holdup.reason and 0.5 < holdup.time_share <= 1
