"""Data files to arrays, labels and splits, and the simulated market."""
