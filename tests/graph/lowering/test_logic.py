import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as fn

from tests.graph import texts
from tests.graph.architectures import Lambda, chain, last, steps
from tests.graph.lowering.checks import F, T, assert_compresses, exported, kernel_stream, random_rows, typed
from ticktrim.engine.checks import SignalError
from ticktrim.graph.emit import emit
from ticktrim.graph.lower import lower

ZERO = np.float32(0)


def halves(count=24):
    """Ticks that often lie on a threshold, or equal one another."""
    return np.random.default_rng(0).integers(-3, 4, (count, 4)).astype(np.float32) / 2


def with_ids():
    rows = random_rows(6 * T)
    rows[:, -1] = np.random.default_rng(0).integers(-5, 5, len(rows))
    return rows


def embedding():
    joined = Lambda(lambda x, table: torch.cat([x[..., :-1], table(x[..., -1].long())], 2), nn.Embedding(5, 6))
    return chain(joined, steps(nn.GRU(F + 5, 10, batch_first=True)), last, nn.Linear(10, 3))


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "condition",
    [
        *(f"c = {name}(x, half)" for name in ("Less", "LessOrEqual", "Equal", "Greater", "GreaterOrEqual")),
        "c = Less(levels, x)",
        "c = GreaterOrEqual(x, n)",
        "c = Cast <to = 9> (x)",
        "a = Less(x, half) c = Not(a)",
        *(f"a = Less(x, half) b = Less(n, half) c = {name}(a, b)" for name in ("And", "Or", "Xor")),
        "m = ReduceMax(x, two) c = Less(m, half)",
        "m = ReduceMax(x, one) c = Equal(x, m)",
    ],
)
def test_conditions_choose_as_onnxruntime_does(condition, dtype):
    kind = "float" if dtype == np.float32 else "double"
    constants = {"half": dtype(0.5), "levels": np.array([-1, 0, 0.5, 1], dtype), "one": [1], "two": [2]}
    body = f"n = Neg(x) {condition} w = Where(c, n, levels) f = CastLike(c, x) y = Sum(w, f, n)"
    typed(texts.model(body, f"{kind}[N, 6, 4] x", f"{kind}[] y", **constants), halves().astype(dtype))


@pytest.mark.parametrize("operator", ["Floor", "Ceil", "Round"])
def test_rounding(operator):
    typed(texts.model(f"y = {operator}(x)"), halves())


@pytest.mark.parametrize("body", ["d = Div(x, step)", "s = Sub(x, step) d = Mul(s, share)"])
def test_a_number_on_the_edge_of_a_bucket_falls_as_in_onnxruntime(body):
    model = texts.model(f"{body} y = Floor(d)", step=np.float32(41), share=np.float32(1 / 41))
    typed(model, 41 * np.arange(1, 97, dtype=np.float32).reshape(-1, 4))


def test_what_is_not_chosen_leaves_no_trace():
    body = "l = Log(x) r = Reciprocal(x) a = IsNaN(l) b = IsInf(l) c = Or(a, b) s = Add(l, r) y = Where(c, zero, s)"
    typed(texts.model(body, zero=ZERO), halves())


def test_ids_may_be_shifted_clamped_and_mapped():
    body = "i = Cast <to = 7> (x) j = Add(i, one) k = Clip(j, low, high) m = Gather(map, k) y = Gather(table, m)"
    typed(texts.model(body, one=1, low=0, high=2, map=[3, 0, 1], table=(4, 3)), 2 * halves() + 0.5)


@pytest.mark.parametrize("dynamo", [False, True])
def test_an_embedding_streams_and_shrinks(dynamo):
    assert_compresses(typed(exported(embedding, dynamo), with_ids()), with_ids(), widths=[6, 10])


@pytest.mark.parametrize("unknown", [5, -6, 1e30])
def test_an_id_without_a_row_gives_no_signal_until_it_has_left_the_window(unknown):
    rows = with_ids()
    stream = kernel_stream(typed(exported(embedding), rows))
    rows[T, -1] = unknown
    stream.prime(rows[:T])
    for row in rows[T : 2 * T]:
        with pytest.raises(SignalError):
            stream.push(row)
    assert np.isfinite(stream.push(rows[2 * T])).all()


@pytest.mark.parametrize("dynamo", [False, True])
def test_choices_between_layers_leave_them_prunable(dynamo):
    def build():
        gate = Lambda(lambda x, test: torch.where(test(x) > 0, x, 0.1 * x * x), nn.Linear(10, 1))
        return chain(torch.nan_to_num, nn.Linear(F, 10), gate, nn.Flatten(), nn.Linear(T * 10, 3))

    assert_compresses(typed(exported(build, dynamo)), random_rows(6 * T), widths=[10])


@pytest.mark.parametrize("build", [embedding, lambda: chain(torch.nan_to_num, nn.Linear(F, 3))])
def test_emitting_and_reading_back_adds_no_layers(build):
    network = lower(exported(build))
    assert sorted(lower(emit(network)).by_name) == sorted(network.by_name)


def test_the_default_exporters_softplus_is_one_layer():
    assert list(typed(exported(lambda: chain(fn.softplus), dynamo=True), 15 * random_rows()).by_name) == ["softplus1"]
