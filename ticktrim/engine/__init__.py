"""Tick to signal: window and stream execution, kernels, the scheduler and the latency probe."""
