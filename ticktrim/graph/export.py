"""A torch module as self-contained ONNX."""

import io
import warnings
from typing import Any

from ticktrim.errors import InputError

_OPSET = 20
_MAX_CAUSE_CHARACTERS = 300


def export(module: Any, example: Any, output_name: str = "signal") -> bytes:
    """Exports a `torch.nn.Module` in evaluation mode, with a dynamic batch axis, and leaves it as it was.

    `example` is a tensor or array that the module takes, batch axis included.
    """
    import torch

    modes = {part: part.training for part in module.modules()}
    device = next((weight.device for weight in module.parameters()), "cpu")
    file = io.BytesIO()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            # The tracing exporter takes a tenth of the time of the default one, and keeps LSTMs whole.
            torch.onnx.export(
                module.eval(),
                (torch.as_tensor(example, device=device)[:1],),
                file,
                input_names=["window"],
                output_names=[output_name],
                dynamic_axes={"window": {0: "batch"}, output_name: {0: "batch"}},
                opset_version=_OPSET,
                dynamo=False,
            )
    except (RuntimeError, TypeError, ValueError) as error:
        cause = " ".join(str(error).split())[:_MAX_CAUSE_CHARACTERS]
        raise InputError(f"torch cannot export the module ({cause}): export it to ONNX yourself") from error
    finally:
        for part, training in modes.items():
            part.training = training
    return file.getvalue()
