"""From ONNX operators to typed layers: one small rule per operator, over index arrays."""
