"""From a network to the tables of its per-tick step: rules make series, and a plan places them in memory."""
