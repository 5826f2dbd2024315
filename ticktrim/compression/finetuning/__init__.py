"""Trains a pruned network to repeat the dense model's signals."""
