"""A torch module as self-contained ONNX that gives the module's own signals."""

import contextlib
import io
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np

from ticktrim.errors import InputError
from ticktrim.graph.agreement import Reference, nudged
from ticktrim.graph.session import ERRORS, session

_OPSET = 20
_MAX_CAUSE_CHARACTERS = 300
_USUAL_AXES = ("batch", "time", "features")
_OUTLIER = 100  # times the usual


def export(module: Any, examples: Any, output_name: str = "signal", axes: tuple[str, ...] = _USUAL_AXES) -> bytes:
    """Exports a `torch.nn.Module` in evaluation mode, with a dynamic batch axis, and leaves it as it was.

    `examples` is (windows, T, features), and `axes` names the axes that the module takes them in. An export holds
    only the path that one example took through `forward`, so it is compared with the module on all of them.
    """
    import torch

    windows = np.asarray(torch.as_tensor(examples).cpu())
    windows = np.concatenate([windows, _edge_cases(windows[0])])
    with _evaluating(module):
        inputs = [_arranged(window, axes) for window in windows]
        reference = _reference(module, inputs)
        causes = []
        for exporter in (_traced, _captured):
            try:
                model = exporter(module, _tensor(module, inputs[0]), axes, output_name)
                if reference.is_matched_by(_signals(model, inputs, reference.signals.shape[1])[reference.is_finite]):
                    return model
                causes.append(
                    "its export gives other signals than the module, as happens where forward branches on a tensor "
                    "or calls .item() or numpy"
                )
            except (RuntimeError, TypeError, ValueError, ImportError, *ERRORS) as error:
                causes.append(_one_line(error))
    raise InputError(
        f"torch cannot export the module ({causes[0]}): write forward in torch operations alone, with torch.where "
        "for a choice"
    )


def _traced(module: Any, example: Any, axes: tuple[str, ...], output_name: str) -> bytes:
    """torch's older exporter, which it means to remove. It takes a tenth of the time of the other."""
    import torch

    file = io.BytesIO()
    open_axes = {"window": {axes.index("batch"): "batch"}} if "batch" in axes else {}
    torch.onnx.export(module, (example,), file, dynamic_axes=open_axes, dynamo=False, **_names(output_name))
    return file.getvalue()


def _captured(module: Any, example: Any, axes: tuple[str, ...], output_name: str) -> bytes:
    """torch's default exporter."""
    import torch

    shapes = None
    if "batch" in axes:
        axis = axes.index("batch")
        example = torch.cat([example, example], axis)  # it takes an axis of size 1 for fixed
        shapes = ({axis: torch.export.Dim("batch")},)
    with contextlib.redirect_stderr(io.StringIO()):  # where it fails, it prints the graph so far
        program = torch.onnx.export(module, (example,), dynamic_shapes=shapes, verbose=False, **_names(output_name))
    assert program is not None
    return program.model_proto.SerializeToString()


def _names(output_name: str) -> dict[str, Any]:
    return {"input_names": ["window"], "output_names": [output_name], "opset_version": _OPSET}


@contextlib.contextmanager
def _evaluating(module: Any) -> Iterator[None]:
    """Also turns off attention's fast path, a single operator that ONNX lacks."""
    import torch

    modes = {part: part.training for part in module.modules()}
    had_fast_path = torch.backends.mha.get_fastpath_enabled()
    torch.backends.mha.set_fastpath_enabled(False)
    module.eval()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        torch.backends.mha.set_fastpath_enabled(had_fast_path)
        for part, training in modes.items():
            part.training = training


def _edge_cases(window: np.ndarray) -> np.ndarray:
    """The windows that `forward` is likeliest to treat apart: all zero, standing still, and with an outlier."""
    spiked = window.copy()
    spiked[-1] *= _OUTLIER
    return np.stack([np.zeros_like(window), np.broadcast_to(window[-1], window.shape), spiked])


def _arranged(window: np.ndarray, axes: tuple[str, ...]) -> np.ndarray:
    """One (T, features) window with these axes."""
    if axes.count("features") != 1 or ("time" not in axes and len(window) > 1):
        raise InputError(f"a torch module's layout needs one axis of features, and one of time: not {','.join(axes)}")
    ordered = window.T if "time" in axes[axes.index("features") :] else window
    sizes = {"time": window.shape[0], "features": window.shape[1]}
    return np.ascontiguousarray(ordered).reshape([sizes.get(axis, 1) for axis in axes])


def _tensor(module: Any, numbers: np.ndarray) -> Any:
    import torch

    return torch.tensor(numbers, device=next((weight.device for weight in module.parameters()), "cpu"))


def _reference(module: Any, inputs: list[np.ndarray]) -> Reference:
    """The module's own signals. Where it raises on any but the first input, they are NaN."""
    import torch

    def signal(numbers: np.ndarray) -> np.ndarray:
        with torch.no_grad():
            result = module(_tensor(module, numbers))
        return np.concatenate([tensor.cpu().double().numpy().ravel() for tensor in _tensors(result)])

    try:
        first = signal(inputs[0])
    except (RuntimeError, TypeError, ValueError, IndexError, AssertionError) as error:
        raise InputError(
            f"torch cannot export the module, which fails on an input of shape {inputs[0].shape} "
            f"({_one_line(error)}): check the window, the layout and the data's columns"
        ) from error

    def signal_or_nan(numbers: np.ndarray) -> np.ndarray:
        with contextlib.suppress(RuntimeError, ValueError, IndexError, AssertionError, ArithmeticError):
            return signal(numbers)
        return np.full_like(first, np.nan)

    reference = Reference.of([*map(signal_or_nan, inputs)], [signal_or_nan(nudged(each)) for each in inputs])
    if not reference.is_finite.any():
        raise InputError("the module's signal is not finite on this data: give the features that it was trained on")
    return reference


def _tensors(result: Any) -> list[Any]:
    """The tensors in what `forward` returns, in the order in which they are exported."""
    if isinstance(result, dict):
        result = list(result.values())
    if isinstance(result, tuple | list):
        return [tensor for part in result for tensor in _tensors(part)]
    return [] if result is None else [result]


def _signals(model: bytes, inputs: list[np.ndarray], size: int) -> np.ndarray:
    """NaN where the model fails."""
    runner = session(model)
    signals = np.full((len(inputs), size), np.nan)
    for signal, numbers in zip(signals, inputs, strict=True):
        with contextlib.suppress(*ERRORS):
            signal[:] = np.concatenate([np.ravel(each) for each in runner.run(None, {"window": numbers})])
    return signals


def _one_line(error: Exception) -> str:
    return " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
