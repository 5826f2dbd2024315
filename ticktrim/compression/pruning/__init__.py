"""Removes channels and history from a network, and refits what is left."""
