"""Decides how wide each layer stays, from its sensitivity and its measured cost."""
