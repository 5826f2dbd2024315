import numpy as np

from testkit import bundles
from ticktrim import Client
from ticktrim.engine.model import Model
from ticktrim.measure.server_process import timed_server


def test_models_take_turns_at_one_address_and_work_is_counted():
    wide, narrow = Model(bundles.mlp(16), "wide"), Model(bundles.mlp(4), "narrow")
    [window] = bundles.random_windows(1)
    with timed_server(wide) as server, Client(server.address, timeout_s=60) as client:
        before_s = server.busy_s()
        for model in (narrow, wide, wide, narrow):
            server.serve(model)
            answer = client.predict(window)
            assert answer.version == model.version
            np.testing.assert_allclose(answer.signal, bundles.signals(model.onnx, [window])[0], atol=1e-5)
        assert server.busy_s() > before_s
