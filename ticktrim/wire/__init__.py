"""The messages of `proto/`: generated stubs (`make proto`), and codecs that move arrays without a loop."""
