import os
from pathlib import Path

import pytest
from hypothesis import settings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # some tests import onnxruntime before ticktrim
settings.register_profile("ticktrim", derandomize=True, deadline=None, database=None)
settings.load_profile("ticktrim")


@pytest.fixture(scope="session")
def real_data():
    """The folder that holds `market/` and `models/`. Neither may be committed."""
    folder = os.environ.get("TICKTRIM_TEST_DATA")
    if not folder:
        pytest.skip("set TICKTRIM_TEST_DATA to run the tests on real data")
    return Path(folder)


@pytest.fixture(scope="session", autouse=True)
def _own_state(tmp_path_factory):
    """Servers started by tests keep their state out of the developer's home."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield
