"""Allocation over plain tables: a row per layer, a column per option. No model in sight.

Each rule returns a path, a list of choices (one option per layer) from the slowest to the fastest, along which
the caller looks for the first that really fits.
"""

from collections.abc import Sequence

import numpy as np

Table = Sequence[Sequence[float]]
Picks = tuple[int, ...]  # a choice: for each layer, the column of its option


def optimal_path(costs: Table, losses: Table) -> list[Picks]:
    """Every choice that no other beats in both total cost and total loss.

    Exact: a partial choice that is beaten cannot begin one that is not, so only the frontier is extended.
    """
    cost = np.zeros(1)  # of each partial choice on the frontier
    loss = np.zeros(1)
    choices = np.zeros((1, 0), dtype=np.int16)
    for option_costs, option_losses in zip(costs, losses, strict=True):
        cost = np.add.outer(cost, option_costs).ravel()
        loss = np.add.outer(loss, option_losses).ravel()
        order = np.lexsort((loss, cost))  # cheapest first
        best_so_far = np.minimum.accumulate(loss[order])
        frontier = order[np.r_[True, best_so_far[1:] < best_so_far[:-1]]]  # those that lose less than any cheaper one
        parent, option = np.divmod(frontier, len(option_costs))
        choices = np.column_stack([choices[parent], option.astype(np.int16)])
        cost = cost[frontier]
        loss = loss[frontier]
    return [tuple(choice) for choice in choices[::-1].tolist()]


def above_floor(scores: Table, floor: float) -> Picks:
    """For each layer, the last option that scores at least `floor`. Options run from dense to small."""
    return tuple(max((i for i, score in enumerate(row) if score >= floor), default=0) for row in scores)


def threshold_path(scores: Table) -> list[Picks]:
    """One floor shared by all layers, lowered step by step.

    With each option's fraction of the dense width as its score, this is uniform shrinking.
    """
    floors = sorted({score for row in scores for score in row}, reverse=True)
    return list(dict.fromkeys(above_floor(scores, floor) for floor in [np.inf, *floors]))
