import pytest

from tests.graph import zoo
from ticktrim.bundle.manifest import Latency
from ticktrim.compression.goal import Goal
from ticktrim.compression.obstacles import check_layers, check_server
from ticktrim.compression.pruning.prune import Pruner
from ticktrim.engine.model import Model
from ticktrim.errors import BudgetError
from ticktrim.measure.engine import EngineTimer
from ticktrim.measure.served import ServedTime


class Server:
    """Runs the model, and reports made-up times: a load, and each p99 in turn."""

    def __init__(self, load, *p99s_us):
        self.times = (ServedTime(Latency(1, p99_us, 1), load) for p99_us in p99s_us)

    def time(self, models, quick=False):
        [model] = models
        assert model.predict(zoo.windows(model.signature, 1)[0]).shape == model.signature.signal_shape
        return [next(self.times)]


@pytest.mark.parametrize("name", ["mlp", "book", "per_tick", "scalar"])
def test_the_server_s_own_work_refuses_a_budget_only_when_measured_twice(name):
    signature = zoo.network(name).signature
    check_server(Goal(budget_us=50), Server(0.1, 80, 40), signature)
    with pytest.raises(BudgetError, match=r"server's own work: .* 70\.0 µs"):
        check_server(Goal(budget_us=50), Server(0.1, 80, 70), signature)


def test_a_rate_beyond_the_server_is_refused_with_the_rate_that_it_can_take():
    with pytest.raises(BudgetError, match=r"the rate: .* 30,000 ticks/s"):
        check_server(Goal(speedup=2, rate_hz=100_000), Server(3.0, 1, 1), zoo.network("mlp").signature)


@pytest.mark.parametrize(("name", "cause"), [("unknown", "frozen layers: opaque1"), ("mlp", "at any width")])
def test_a_speedup_beyond_the_narrowest_model_is_refused_with_its_cause(name, cause):
    network = zoo.network(name)
    windows = zoo.windows(network.signature, 8)
    engine = EngineTimer(Model(network, name), windows[0], "window")
    with pytest.raises(BudgetError, match=cause):
        check_layers(Goal(speedup=1e4), engine, Pruner(network, windows), history=True)
