import json

import pytest

from testkit import bundles
from ticktrim.bundle.store import MANIFEST, read_bundle
from ticktrim.errors import InputError


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (["chosen"], 2, "chooses rung-2.onnx, which is not model.onnx"),
        (["format_version"], 0, "format_version is 0"),
        (["budget_us"], -5, "budget_us is -5"),
        (["rate_hz"], 0, "rate_hz is 0"),
        (["min_fidelity"], -1, "between 0 and 1"),
        (["signal_variance"], 0, "signal_variance is 0"),
        (["input_low", 1], 6, "input_low is above input_high"),
        (["input_high"], [5], "must each have 4 numbers"),
        (["signature", "window"], 0, "window is 0"),
        (["signature", "meaning", "inputs"], ["x"], "1 inputs are named, of 4"),
        (["signature", "meaning", "break_s"], -1, "break_s is -1"),
        (["ladder", 2, "latency", "p50_us"], 0, "for rung-2.onnx, p50_us is 0"),
        (["dense", "latency", "p50_us"], 1e9, "p50_us is above p99_us"),
        (["ladder", 0, "version"], "0123456789ab", "the version is 0123456789ab"),
        (["ladder", 0, "file"], "rung-2.onnx", "the same file"),
        (["ladder", 1, "test_fidelity"], 1.5, "above 1"),
        (["ladder", 1, "history"], 9, "9 ticks, of a window of 8"),
        (["ladder", 1, "widths", "hidden"], 0, "width of hidden is 0"),
    ],
)
def test_an_edited_manifest_is_refused_with_the_value_at_fault(tmp_path, keys, value, cause):
    bundles.write(tmp_path / "bundle")
    path = tmp_path / "bundle" / MANIFEST
    entry = manifest = json.loads(path.read_bytes())
    for key in keys[:-1]:
        entry = entry[key]
    entry[keys[-1]] = value
    path.write_text(json.dumps(manifest), "utf-8")
    with pytest.raises(InputError, match=cause):
        read_bundle(tmp_path / "bundle")
