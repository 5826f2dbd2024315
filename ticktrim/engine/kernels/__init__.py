"""The compiled step: one numba function, the same for every model, that walks a plan's tables."""
