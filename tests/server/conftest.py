import pytest
from onnx import TensorProto

from testkit import models
from testkit.harness import serving
from testkit.talk import Conversation, connect


@pytest.fixture(scope="session")
def lstm_path(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "lstm.onnx"
    path.write_bytes(models.lstm())
    return path


@pytest.fixture(scope="session", params=["poll", "grpcio"])
def transport(request):
    """The environment that chooses each transport in turn."""
    return {"TICKTRIM_TRANSPORT": request.param}


@pytest.fixture(scope="session")
def lstm_server(lstm_path, transport):
    with serving(lstm_path, "--budget", "83us", env=transport) as served:
        yield served


@pytest.fixture(scope="session")
def small_server(tmp_path_factory, transport):
    """A float64 model behind low limits, on a Unix socket."""
    folder = tmp_path_factory.mktemp("small")
    (folder / "book.onnx").write_bytes(models.linear(dtype=TensorProto.DOUBLE))
    limits = ["--max-streams", 3, "--max-symbols", 3, "--max-message-mb", 1]
    with serving(folder / "book.onnx", "--listen", f"unix:{folder}/s", *limits, env=transport) as served:
        yield served


@pytest.fixture
def channel(lstm_server):
    with connect(lstm_server.address) as channel:
        yield channel


@pytest.fixture
def talk(channel):
    with Conversation(channel) as talk:
        yield talk
