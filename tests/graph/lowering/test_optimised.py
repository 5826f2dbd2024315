import onnx
import pytest
from torch import nn

from tests.graph.architectures import Lambda, chain, last, residual, turn
from tests.graph.lowering.checks import F, exported, typed
from ticktrim.graph.session import ort


def optimised(model, path):
    options = ort.SessionOptions()
    options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    ort.InferenceSession(model, options)
    return path.read_bytes()


def convolved(activation):
    return chain(turn, nn.Conv1d(F, 10, 3), activation, turn, last, nn.Linear(10, 3))


def scaled_attention(x, packed):
    query, key, value = packed(x).chunk(3, -1)
    return (query @ turn(key) / 2).softmax(-1) @ value


def rms_norm(x, gain):
    return x / (x.pow(2).mean(-1, keepdim=True) + 1e-3).sqrt() * gain.bias


@pytest.mark.parametrize(
    ("operator", "build"),
    [
        ("FusedConv", lambda: convolved(nn.ReLU())),
        ("FusedConv", lambda: convolved(nn.LeakyReLU(0.3))),
        ("FusedConv", lambda: convolved(nn.Hardtanh(-0.2, 0.4))),
        ("FusedConv", lambda: convolved(nn.Hardsigmoid())),
        ("FusedGemm", lambda: chain(last, nn.Linear(F, 10), nn.LeakyReLU(0.3), nn.Linear(10, 3))),
        ("FusedMatMul", lambda: chain(Lambda(scaled_attention, nn.Linear(F, 12)), last)),
        ("QuickGelu", lambda: chain(nn.Linear(F, 10), nn.SiLU(), last)),
        ("BiasGelu", lambda: chain(nn.Linear(F, 10), nn.GELU(), last)),
        ("SkipLayerNormalization", lambda: chain(residual(nn.Linear(F, F)), nn.LayerNorm(F), last)),
        ("SimplifiedLayerNormalization", lambda: chain(Lambda(rms_norm, nn.Linear(1, F)), last)),
    ],
)
def test_fused_operators_are_the_layers_that_they_replaced(operator, build, tmp_path):
    model = optimised(exported(build), tmp_path / "optimised.onnx")
    assert operator in [node.op_type for node in onnx.load_from_string(model).graph.node]
    typed(model)
