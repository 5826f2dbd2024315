import json

from tests.graph import architectures, zoo
from ticktrim.graph.describe import describe


def test_it_counts_the_parameters_that_torch_counts():
    module, _ = architectures.build("lstm")
    described = json.loads(json.dumps(describe(zoo.network("lstm"))))
    assert described["parameters"] == sum(weight.numel() for weight in module.parameters())
    assert [layer["kind"] for layer in described["layers"]] == ["lstm", "lstm", "crop", "conv", "softmax"]
    assert described["left_alone"] == []


def test_it_says_what_was_left_alone_and_why():
    [opaque] = describe(zoo.network("unknown"))["left_alone"]
    assert opaque == {"layer": "opaque1", "reason": "CumSum: there is no rule for it; Sin: there is no rule for it"}
