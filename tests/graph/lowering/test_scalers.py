import numpy as np
import onnx
import pytest

from tests.graph import texts
from tests.graph.lowering.checks import random_rows, typed


def per_tick(body):
    """The operators of `ai.onnx.ml` take one row for each tick."""
    text = f"r = Reshape(x, rows) {body} y = Reshape(s, window)"
    model = onnx.load_from_string(texts.model(text, "float[1, 6, 4] x", rows=[6, 4], window=[1, -1]))
    model.opset_import.append(onnx.helper.make_opsetid("ai.onnx.ml", 1))
    return model.SerializeToString()


@pytest.mark.parametrize(
    "operator",
    [
        "Scaler <offset = [1.0, 2.0, 3.0, 4.0], scale = [0.5, 2.0, -1.0, 3.0]>",
        "Scaler <offset = [30000.0], scale = [3.0]>",
        "Imputer <imputed_value_floats = [1.0, 2.0, 3.0, 4.0], replaced_value_float = 30000.0>",
        "LinearRegressor <coefficients = [1.0, 2.0, 3.0, 4.0, 0.5, 0.5, 0.0, 1.0], intercepts = [1.0, 9.0], "
        "targets = 2>",
    ],
)
def test_scikit_learns_operators(operator):
    typed(per_tick(f"s = ai.onnx.ml.{operator} (r)"), np.round(30_000 + random_rows(features=4)))
