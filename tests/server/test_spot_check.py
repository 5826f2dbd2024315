"""A step that goes wrong only after the check at load has passed it."""

import asyncio

import numpy as np
import pytest

from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import expected, random_rows, same
from ticktrim.engine.model import Model
from ticktrim.graph.lower import lower
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.server.spot_check import SpotCheck

ROWS = random_rows(60, FEATURES)
TRUTH = expected(lstm(0), ROWS, WINDOW)


@pytest.mark.parametrize(("step_of", "differences"), [(lstm(0), 0), (lstm(1), 1)], ids=["right", "wrong"])
def test_a_wrong_step_is_found_counted_and_replaced_by_onnxruntime(step_of, differences, caplog):
    async def story():
        model = Model(lstm(0), "lstm", lower(step_of), check=False)
        serving = ServingLoop(Runtime(model, Limits()), "replica")
        spot_check, symbol, signals = SpotCheck(serving), serving.runtime.open_symbol(), []
        for row in ROWS:
            if signal := serving.runtime.push(symbol, row.tobytes(), False, 0, 0):
                signals.append(np.frombuffer(signal, np.float32))
            await spot_check.check()
        assert same(signals[0], TRUTH[0]) != bool(differences)
        assert same(signals[1:], TRUTH[1:])
        counted = serving.registry.get_sample_value
        assert counted("ticktrim_spot_checks_total", {"result": "different"}) == differences
        assert counted("ticktrim_spot_checks_total", {"result": "same"}) == (0 if differences else len(TRUTH))
        assert counted("ticktrim_step_fault") == differences
        assert ("whole window" in caplog.text) == bool(model.streaming.fallback) == bool(differences)

    asyncio.run(story())
