"""The Python client and the replay load generator."""
