"""Rules for the fused operators in a file that onnxruntime has optimised. Each is the operators that it replaced."""

import math
from dataclasses import replace

import numpy as np
from onnx import helper

from ticktrim.graph.layers import Function, Normalize
from ticktrim.graph.lowering import attention, dense, elementwise, sliding
from ticktrim.graph.lowering.element_map import Unsupported
from ticktrim.graph.lowering.node_context import NodeContext, Partial, Result, Rule

# onnxruntime's defaults for attributes.
_QUICK_GELU_ALPHA = 1.702
_SKIP_EPSILON = 1e-12
_RMS_EPSILON = 1e-5

# The attributes for which a FusedConv's `activation_params` stand.
_PARAMETERS = {"LeakyRelu": ("alpha",), "HardSigmoid": ("alpha", "beta"), "Clip": ("min", "max")}


class _Activating(NodeContext):
    """The activation that is fused into a node, as a node of its own that reads `view`."""

    def __init__(self, fused: NodeContext, view: np.ndarray, settings: dict[str, float]) -> None:
        node = helper.make_node(fused.attributes["activation"], fused.node.input[:1], fused.node.output)
        super().__init__(fused.lowering, node)
        self.attributes = settings
        self._view = view

    def view(self, position: int = 0, channel_axis: int | None = None) -> np.ndarray:
        return self._view


def _activated(context: NodeContext, view: np.ndarray, settings: dict[str, float]) -> np.ndarray:
    name = context.attributes.get("activation")
    if name is None:
        return view
    if name not in elementwise.RULES:
        raise Unsupported(f"there is no rule for its activation, {name}")
    return np.asarray(elementwise.RULES[name](_Activating(context, view, settings)))


def _plus(context: NodeContext, view: np.ndarray, position: int) -> np.ndarray:
    """Adds an optional input, whether it is computed or constant."""
    if context.has(position) and context.varies(position):
        return elementwise.combine(context, "add", view, context.view(position))
    return elementwise.affine(context, view, shift=context.constant(position, 0))


def fused_conv(context: NodeContext) -> np.ndarray:
    """activation(Conv(x) + the fourth input)"""
    names = _PARAMETERS.get(context.attributes.get("activation", ""), ())
    settings = dict(zip(names, context.attributes.get("activation_params", ()), strict=False))
    return _activated(context, _plus(context, sliding.conv(context), 3), settings)


def fused_gemm(context: NodeContext) -> np.ndarray:
    prefix = "activation_"
    settings = {key.removeprefix(prefix): value for key, value in context.attributes.items() if key.startswith(prefix)}
    return _activated(context, dense.gemm(context), settings)


def fused_matmul(context: NodeContext) -> Result:
    """alpha × A @ B, where either may be transposed."""
    if context.attributes.get("transBatchA") or context.attributes.get("transBatchB"):
        raise Unsupported("it moves its batch axes")
    alpha = context.attributes.get("alpha", 1)
    product = attention.matmul(_Transposing(context.lowering, context.node))
    if isinstance(product, attention.AttentionScores):
        return replace(product, scale=product.scale * alpha)
    return elementwise.affine(context, np.asarray(product), scale=alpha)


class _Transposing(NodeContext):
    """A FusedMatMul as a MatMul, whose inputs are already transposed."""

    def _turned(self, array: np.ndarray, position: int) -> np.ndarray:
        return array.swapaxes(-1, -2) if self.attributes.get(("transA", "transB")[position]) else array

    def view(self, position: int = 0, channel_axis: int | None = None) -> np.ndarray:
        return self._turned(super().view(position, channel_axis), position)

    def example(self, position: int) -> np.ndarray:
        return self._turned(super().example(position), position)

    def partial(self, position: int = 0) -> Partial | None:
        partial = super().partial(position)
        return partial and replace(partial, view=self._turned(partial.view, position))


def biased_gelu(context: NodeContext) -> np.ndarray:
    """BiasGelu, and FastGelu, which approximates by tanh."""
    function: Function = "gelu_tanh" if context.operator == "FastGelu" else "gelu"
    return elementwise.activate(context, _plus(context, context.view(), 1), function)


def quick_gelu(context: NodeContext) -> np.ndarray:
    """x × sigmoid(alpha × x), which is SiLU for an alpha of 1."""
    view = context.view()
    scaled = elementwise.affine(context, view, scale=context.attributes.get("alpha", _QUICK_GELU_ALPHA))
    return elementwise.combine(context, "mul", view, elementwise.activate(context, scaled, "sigmoid"))


def skip_normalization(context: NodeContext) -> list[Result | None]:
    """LayerNorm or RMSNorm of x + skip + bias. The fourth output is that sum."""
    is_rms = "Simplified" in context.operator
    total = _plus(context, _plus(context, context.view(), 3 if is_rms else 4), 1)
    epsilon = context.attributes.get("epsilon", _SKIP_EPSILON)
    if is_rms:
        result = elementwise.affine(context, _over_rms(context, total, total.shape[-1], epsilon), context.constant(2))
    else:
        normalized = elementwise.over_channels(context, total, total.shape[-1], Normalize, epsilon)
        result = elementwise.affine(context, normalized, context.constant(2), context.constant(3, 0))
    return [result, None, None, total]


def rms_normalization(context: NodeContext) -> np.ndarray:
    view = context.view(0, channel_axis=-1)
    size = math.prod(view.shape[context.attributes.get("axis", -1) :])
    normalized = _over_rms(context, view, size, context.attributes.get("epsilon", _RMS_EPSILON))
    return elementwise.affine(context, normalized, context.constant(1))


def _over_rms(context: NodeContext, view: np.ndarray, size: int, epsilon: float) -> np.ndarray:
    """x / √(mean x² + epsilon), over the view's last `size` numbers."""
    rows = view.reshape(-1, size)
    mean_square = sliding.reduce_rows(context, elementwise.combine(context, "mul", rows, rows), "mean")
    root = elementwise.activate(context, elementwise.affine(context, mean_square, shift=epsilon), "sqrt")
    return elementwise.combine(context, "div", rows, root[:, None]).reshape(view.shape)


RULES: dict[str, Rule] = {
    **dict.fromkeys(("BiasGelu", "FastGelu"), biased_gelu),
    **dict.fromkeys(("RMSNormalization", "SimplifiedLayerNormalization"), rms_normalization),
    **dict.fromkeys(("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"), skip_normalization),
    "FusedConv": fused_conv,
    "FusedGemm": fused_gemm,
    "FusedMatMul": fused_matmul,
    "QuickGelu": quick_gelu,
}
