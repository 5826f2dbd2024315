from contextlib import ExitStack

import pytest

from testkit.harness import serving
from tests.client.tiny import MODEL


@pytest.fixture(scope="session")
def model_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("client") / "tiny.onnx"
    path.write_bytes(MODEL)
    return path


@pytest.fixture(scope="module")
def server(model_path):
    with serving(model_path) as served:
        yield served


@pytest.fixture
def start(model_path):
    """Starts a server that the test may kill."""
    with ExitStack() as stack:
        yield lambda *options, model=model_path: stack.enter_context(serving(model, *options))
