"""What the tests and the benchmarks share: real servers, small models and traffic."""
