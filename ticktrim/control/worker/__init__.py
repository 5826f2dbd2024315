"""Both ends of the low-priority child process that scores live fidelity and re-prunes."""
