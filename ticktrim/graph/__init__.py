"""ONNX to a small set of typed layers and back; which channels are tied; where time runs."""
