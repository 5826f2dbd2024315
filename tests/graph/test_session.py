import os
import subprocess
import sys

import numpy as np
import pytest

from ticktrim.graph.session import denormals_off


def has_denormals():
    return bool((np.float32([1e-38]) * np.float32(0.01)).view(np.uint32)[0])


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's fenv_t")
def test_denormals_are_off_inside_the_block_alone():
    assert has_denormals()
    with denormals_off():
        assert not has_denormals()
    assert has_denormals()


def test_telemetry_is_off_before_onnxruntime_loads():
    script = (
        "import os, sys\n"
        "sys.addaudithook(lambda event, args: event == 'import' and args[0] == 'onnxruntime'"
        " and print(os.environ.get('ORT_DISABLE_TELEMETRY')))\n"
        "import ticktrim.graph.session"
    )
    environment = {name: value for name, value in os.environ.items() if name != "ORT_DISABLE_TELEMETRY"}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True).split() == ["1"]
