"""The reference networks and their training. Needs torch."""
