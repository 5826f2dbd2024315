"""Compression as a user runs it, against Torch-Pruning, and ingredient by ingredient."""

import ticktrim.graph  # noqa: F401  (turns onnxruntime's telemetry off before anything imports it)
