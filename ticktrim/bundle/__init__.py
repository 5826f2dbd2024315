"""The stored format: the folder that `compress` writes and `serve` reads."""
