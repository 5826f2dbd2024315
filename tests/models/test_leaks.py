import numpy as np
import pytest

from ticktrim.errors import InputError
from ticktrim.market.ticks import Run, Ticks
from ticktrim.market.windows import split
from ticktrim.models.leaks import refuse_leaks

ROWS = 3000
RANDOM = np.random.default_rng(0)
MID = 2000 + RANDOM.standard_normal(ROWS).cumsum()
TARGET, NOISE = RANDOM.standard_normal((2, ROWS))
LABELS = np.digitize(TARGET, [-0.43, 0.43])
HONEST = {
    "mid": MID,
    "mid_lag1": np.roll(MID, 1),
    "return_5": MID - np.roll(MID, 5),
    "signal": 0.5 * TARGET + NOISE,
    "opposite": -0.5 * TARGET - NOISE,
    "sine": np.sin(np.arange(ROWS) / 9),
    "cosine": np.cos(np.arange(ROWS) / 9),
    "constant": np.ones(ROWS),
}


def check(features, answers=LABELS, allowed=()):
    ticks = Ticks(np.column_stack(list(features.values())), tuple(features), (Run("A", 0, ROWS),))
    refuse_leaks(split(ticks, 10).train.where(slice(10, None)), answers, allowed)


@pytest.mark.parametrize(
    ("values", "answers", "finding"),
    [
        (TARGET, LABELS, "alone explains 9"),
        (np.exp(TARGET + 0.5 * NOISE), LABELS, "alone explains"),
        (np.abs(TARGET), LABELS, "alone explains"),
        (-TARGET, TARGET, "alone explains"),
        (np.roll(TARGET, -3), LABELS, "alone explains 9.% of the label 3 ticks later"),
        (np.roll(MID, -1), LABELS, "holds .* of mid 1 ticks later"),
        (np.roll(MID, -10) / MID - 1, LABELS, "holds .* of mid 10 ticks later"),
    ],
)
def test_only_the_leak_is_refused_until_the_user_insists(values, answers, finding):
    features = {**HONEST, "x7": values}
    with pytest.raises(InputError, match=f"away: x7 {finding}[^;]*--allow-leak x7"):
        check(features, answers)
    check(features, answers, allowed=["x*"])
