"""Sensitivity, allocation, pruning, refit, fine-tuning, quantization and the report."""
