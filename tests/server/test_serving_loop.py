"""The runtime on an event loop, with the test in the place of the transport."""

import asyncio
import weakref

from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import random_rows
from ticktrim.bundle.manifest import version_of
from ticktrim.runtime.limits import Limits
from ticktrim.runtime.runtime import Runtime, warmed
from ticktrim.runtime.sequences import Connection
from ticktrim.server.inference import inference_methods
from ticktrim.server.serving_loop import ServingLoop
from ticktrim.wire import inference_pb2 as oip

ROWS = random_rows(400, FEATURES)


def new_loop():
    return ServingLoop(Runtime(warmed(lstm(0), "lstm"), Limits()), "replica")


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


def test_catch_up_waits_until_the_reply_has_left():
    async def story():
        serving = new_loop()
        symbol = serving.runtime.open_symbol()
        serving.runtime.prime(symbol, ROWS[:WINDOW], 0, 0)
        serving.background.resume()
        serving.background.pause()
        await turns(1000)
        assert symbol.stream.behind > 0
        serving.background.resume()
        await turns(1000)
        assert symbol.stream.behind == 0

    asyncio.run(story())


def test_a_swap_returns_once_the_new_model_answers_and_the_old_one_is_freed():
    async def story():
        serving = new_loop()
        old = weakref.ref(serving.runtime.model)
        for _ in range(20):
            serving.runtime.prime(serving.runtime.open_symbol(), ROWS[:WINDOW], 0, 0)
        await serving.swap(await serving.load(lstm(1)))
        assert serving.runtime.model.version == version_of(lstm(1)) and old() is None

    asyncio.run(story())


def test_shutting_down_waits_for_a_batch_in_progress():
    async def story():
        serving = new_loop()
        request = oip.ModelInferRequest(model_name="lstm", raw_input_contents=[ROWS.tobytes()])
        request.inputs.add(name="window", datatype="FP32", shape=(len(ROWS) // WINDOW, WINDOW, FEATURES))
        batch = asyncio.create_task(
            inference_methods(serving)["ModelInfer"].answer(request.SerializeToString(), 0, Connection())
        )
        await asyncio.sleep(0)
        await serving.calls.drain(quiet_s=0)
        assert oip.ModelInferResponse.FromString(batch.result()).outputs[0].shape[0] == len(ROWS) // WINDOW

    asyncio.run(story())
