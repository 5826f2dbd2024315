"""The compiled step: a few numba functions, the same for every model, that walk a program's tables."""
