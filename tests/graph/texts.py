"""Models written in ONNX's text format, for cases that no exporter here produces."""

import numpy as np
import onnx.parser
from onnx import numpy_helper


def model(body, source="float[N, 6, 4] x", result="float[] y", opset=20, **weights):
    """A weight given as a tuple is random, of that shape."""
    text = f'<ir_version: 10, opset_import: ["": {opset}]> test ({source}) => ({result}) {{ {body} }}'
    proto, rng = onnx.parser.parse_model(text), np.random.default_rng(0)
    for name, weight in weights.items():
        array = rng.normal(0, 0.5, weight).astype(np.float32) if isinstance(weight, tuple) else np.asarray(weight)
        proto.graph.initializer.append(numpy_helper.from_array(array, name))
    return proto.SerializeToString()
