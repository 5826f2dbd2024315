"""Errors that a user can act on. The command line prints them as one line and exits with their status."""


class TicktrimError(Exception):
    """The base of every error that ticktrim raises on purpose."""

    exit_status = 1


class InputError(TicktrimError, ValueError):
    """A file, option or tick is wrong. The message names the cause and the remedy."""

    exit_status = 2


class BudgetError(TicktrimError):
    """No model above the fidelity floor meets the budget or the rate. The message has the best figures."""
