"""The shipped model, trained on the simulated market by `make demo-model`, and the tour that uses it."""
