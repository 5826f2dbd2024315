import pytest
from prometheus_client import start_http_server

from testkit.prometheus import free_port
from ticktrim.control.prometheus import NoDataError, Prometheus
from ticktrim.errors import InputError


@pytest.mark.parametrize(
    "url", ["localhost:9090", "file:///x", "http://", "http://a:b@127.0.0.1", "http://127.0.0.1:x"]
)
def test_a_bad_prometheus_url_is_refused(url):
    with pytest.raises(InputError, match="--prometheus takes a URL"):
        Prometheus(url, "one")


def test_prometheus_is_asked_directly_whatever_the_proxy_variables_say(monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    server, _ = start_http_server(0, "127.0.0.1")  # it answers, though not as Prometheus would
    try:
        with pytest.raises(NoDataError, match="JSON"):
            Prometheus(f"http://127.0.0.1:{server.server_port}", "one").buckets()
    finally:
        server.shutdown()
        server.server_close()
