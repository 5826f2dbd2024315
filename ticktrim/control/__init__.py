"""Holding the budget in production: watch p99, step along the ladder, re-prune, deploy and pin."""
