import numpy as np
import pytest
from scipy import special

from tests.engine.networks import Draft, model_of
from ticktrim.engine.checks import SignalError
from ticktrim.engine.model import Model
from ticktrim.graph import layers as L

MAGNITUDES = np.concatenate([np.geomspace(1e-30, 1e30, 600), np.linspace(0, 30, 3001)])
BOTH_SIGNS = np.concatenate([MAGNITUDES, -MAGNITUDES])

# The definition in float64, where it is tried, and the absolute error allowed beside a relative 4e-7.
FUNCTIONS = {
    "exp": (np.exp, np.linspace(-200, 88, 5000), 1e-37),
    "tanh": (np.tanh, BOTH_SIGNS, 0),
    "sigmoid": (special.expit, BOTH_SIGNS, 1e-37),
    "erf": (special.erf, BOTH_SIGNS, 6e-7),
    "gelu": (lambda x: x * special.ndtr(x), BOTH_SIGNS, 6e-7),
    "gelu_tanh": (lambda x: x * special.expit(np.sqrt(8 / np.pi) * (x + 0.044715 * x**3)), BOTH_SIGNS, 1e-7),
    "softplus": (lambda x: np.logaddexp(x, 0), BOTH_SIGNS, 2e-7),
    "elu": (lambda x: np.where(x < 0, 0.2 * np.expm1(np.minimum(x, 0)), x), BOTH_SIGNS, 1e-7),
    "log": (np.log, MAGNITUDES[MAGNITUDES > 0], 0),
    "sqrt": (np.sqrt, MAGNITUDES, 0),
    "reciprocal": (np.reciprocal, BOTH_SIGNS[BOTH_SIGNS != 0], 0),
    "sign": (np.sign, BOTH_SIGNS, 0),
}


def stream_of(draft):
    return Model(draft.network(), "functions", check=False).stream()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("name", FUNCTIONS)
def test_functions_are_accurate_over_their_whole_range(name, dtype):
    definition, inputs, atol = FUNCTIONS[name]
    draft, x = Draft(1, len(inputs), dtype=dtype), inputs.astype(dtype)
    draft.activation(name)
    np.testing.assert_allclose(stream_of(draft).push(x), definition(x.astype(np.float64)), 4e-7, atol)


@pytest.mark.parametrize("name", [*FUNCTIONS, "relu", "leaky_relu", "clip", "abs", "max", "min"])
def test_no_function_turns_a_nan_into_a_number(name):
    draft = Draft(1, 2)
    root = draft.activation("sqrt")
    if name in ("max", "min"):
        draft.add(L.Combine, name, on=("input", root))
    else:
        draft.activation(name)
    with pytest.raises(SignalError):
        stream_of(draft).push([1, -1])


def test_the_callers_denormals_survive_a_push():
    draft = Draft(1, 2)
    draft.activation("tanh")
    model_of(draft.network()).stream().push([0, 0])
    assert (np.float32([1e-30]) * np.float32(1e-10)).view(np.uint32)[0] > 0
