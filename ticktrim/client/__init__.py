"""The Python clients and the replay load generator."""
