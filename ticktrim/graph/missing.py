"""Whether a model shows that it takes NaN for "missing"."""

from contextlib import suppress

import numpy as np
import onnx

from ticktrim.graph.session import ERRORS, session
from ticktrim.graph.trace import Trace, attributes, copies_of


def handles_missing(trace: Trace, input_name: str) -> bool:
    """True if some operator looks for NaN in the input itself, and a window of nothing else gives a finite signal."""
    copies = copies_of(trace.nodes, input_name)
    if not any(_looks_for_nan(node) for node in trace.nodes if node.input[0] in copies):
        return False
    feed = {value.name: trace.values[value.name] for value in trace.model.graph.input if value.name in trace.varying}
    feed[input_name] = np.full_like(feed[input_name], np.nan)
    with suppress(*ERRORS):
        return bool(np.isfinite(session(trace.model.SerializeToString()).run(None, feed)[0]).all())
    return False


def _looks_for_nan(node: onnx.NodeProto) -> bool:
    if node.op_type.startswith("TreeEnsemble"):
        # Trees that know of no missing values send none down a true branch. XGBoost's may not either, yet always
        # know of them; it alone splits by "less than".
        settings = attributes(node)
        return any(settings.get("nodes_missing_value_tracks_true", ())) or b"BRANCH_LT" in settings.get(
            "nodes_modes", ()
        )
    if node.op_type == "Imputer":
        return bool(np.isnan(attributes(node).get("replaced_value_float", 0.0)))
    return node.op_type == "IsNaN" or (node.op_type == "Equal" and node.input[0] == node.input[1])
