"""Whether a node is the operator that its rule was written for, with no setting that the rule has never heard of."""

from functools import cache

import onnx
from onnx.helper import get_attribute_value

from ticktrim.graph.lowering.element_map import Unsupported

_KNOWN_OPSET = 22  # the rules were written against ONNX's own operators up to here, attributes included

_FUSED_ACTIVATION = "activation activation_alpha activation_beta activation_gamma"
_CONV = "auto_pad dilations group kernel_shape pads strides"
_TREES = (
    "base_values nodes_falsenodeids nodes_featureids nodes_hitrates nodes_missing_value_tracks_true nodes_modes "
    "nodes_nodeids nodes_treeids nodes_truenodeids nodes_values post_transform"
)

# By domain, the operators that are newer or from elsewhere, with the attributes that their rules account for.
_OTHERS = {
    "": {
        "Attention": "is_causal kv_num_heads q_num_heads scale softcap",
        "RMSNormalization": "axis epsilon",
        "SimplifiedLayerNormalization": "axis epsilon stash_type",
    },
    "ai.onnx.ml": {
        "ArrayFeatureExtractor": "",
        "Binarizer": "threshold",
        "Imputer": "imputed_value_floats replaced_value_float",
        "LinearRegressor": "coefficients intercepts post_transform targets",
        "Scaler": "offset scale",
        "TreeEnsembleClassifier": f"{_TREES} class_ids class_nodeids class_treeids class_weights "
        "classlabels_int64s classlabels_strings",
        "TreeEnsembleRegressor": f"{_TREES} aggregate_function n_targets target_ids target_nodeids target_treeids "
        "target_weights",
    },
    "com.microsoft": {
        "BiasGelu": "",
        "DynamicQuantizeLSTM": "activations clip direction hidden_size input_forget",
        "DynamicQuantizeMatMul": "",
        "FastGelu": "",
        "FusedConv": f"{_CONV} activation activation_params",
        "FusedGemm": f"alpha beta transA transB {_FUSED_ACTIVATION}",
        "FusedMatMul": "alpha transA transB transBatchA transBatchB",
        "Gelu": "",
        "QGemm": "alpha transA transB",
        "QuickGelu": "alpha",
        "SkipLayerNormalization": "epsilon",
        "SkipSimplifiedLayerNormalization": "epsilon",
    },
}


def check_known(node: onnx.NodeProto) -> None:
    """Raises `Unsupported` for a namesake from another domain, or an unknown attribute that is not at its default."""
    domain = node.domain.removesuffix("ai.onnx")
    listed = _OTHERS.get(domain, {}).get(node.op_type)
    schemas = [] if domain else _schemas().get(node.op_type, [])
    if listed is None and not schemas:
        raise Unsupported(f"there is no rule for it in the domain {node.domain or 'ai.onnx'}")
    known = {name for schema in schemas if schema.since_version <= _KNOWN_OPSET for name in schema.attributes}
    known.update((listed or "").split())
    for attribute in node.attribute:
        defaults = [
            schema.attributes[attribute.name].default_value for schema in schemas if attribute.name in schema.attributes
        ]
        is_default = any(each.name and get_attribute_value(each) == get_attribute_value(attribute) for each in defaults)
        if attribute.name not in known and not is_default:
            raise Unsupported(f"there is no rule for its attribute {attribute.name}")


@cache
def _schemas() -> dict[str, list[onnx.defs.OpSchema]]:
    """Every version of each of ONNX's own operators."""
    schemas: dict[str, list[onnx.defs.OpSchema]] = {}
    for schema in onnx.defs.get_all_schemas_with_history():
        if not schema.domain:
            schemas.setdefault(schema.name, []).append(schema)
    return schemas
