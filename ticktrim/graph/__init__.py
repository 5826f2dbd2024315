"""ONNX to a small set of typed layers and back, and the passes over those layers."""

import os

# onnxruntime's wheels report each model to Microsoft, from a thread of their own, unless told before they load.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
