import shutil
import socket
import ssl
import subprocess
import sys
import urllib.request

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from prometheus_client import CollectorRegistry

from testkit.harness import serving
from testkit.models import FEATURES, WINDOW, lstm
from testkit.talk import Conversation, connect, describe, expected, random_rows, same
from testkit.tls import self_signed
from ticktrim.errors import InputError
from ticktrim.server import listen
from ticktrim.server.exporter import export
from ticktrim.server.listen import Endpoints, ServerTls, parse_address

LOCAL, PUBLIC = parse_address("127.0.0.1:0"), parse_address("0.0.0.0:0")


@pytest.fixture(scope="module")
def pem(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tls")
    for name in ("server", "client", "stranger"):
        self_signed(folder, name)
    return folder


@pytest.mark.parametrize(
    ("text", "wanted", "local"),
    [
        ("localhost:80", "127.0.0.1:80", True),
        ("[::1]:80", "[::1]:80", True),
        ("[::]:80", "[::]:80", False),
        ("0:80", "0.0.0.0:80", False),
        ("unix:///run/t.sock", "unix:/run/t.sock", True),
    ],
)
def test_addresses(text, wanted, local):
    assert (str(parse_address(text)), parse_address(text).is_local) == (wanted, local)


@pytest.mark.parametrize("text", ["50051", ":50051", "127.0.0.1", "127.0.0.1:70000", "127.0.0.1:http"])
def test_what_is_not_an_address(text):
    with pytest.raises(InputError, match="HOST:PORT"):
        parse_address(text)


def test_other_hosts_need_client_certificates_or_a_waiver(monkeypatch):
    monkeypatch.setattr(listen, "check_free", lambda *_: None)  # so that nothing binds beyond loopback
    one_way, mutual = ServerTls("c", "k", None), ServerTls("c", "k", "ca")
    for endpoints in (
        Endpoints((LOCAL, PUBLIC), LOCAL),
        Endpoints((PUBLIC,), LOCAL, tls=one_way),
        Endpoints((PUBLIC,), LOCAL, insecure_metrics=True),
        Endpoints((LOCAL,), PUBLIC),
        Endpoints((LOCAL,), PUBLIC, tls=one_way),
    ):
        with pytest.raises(InputError, match="--tls-client-ca, or --insecure"):
            endpoints.check()
    for endpoints, metrics_tls in (
        (Endpoints((PUBLIC,), PUBLIC, insecure=True), None),
        (Endpoints((PUBLIC,), PUBLIC, tls=mutual), mutual),
        (Endpoints((PUBLIC,), PUBLIC, tls=mutual, insecure_metrics=True), None),
        (Endpoints((PUBLIC,), LOCAL, PUBLIC, tls=mutual), None),
    ):
        endpoints.check()
        assert endpoints.metrics_tls == metrics_tls


def test_a_port_in_use_is_one_line_and_status_2(lstm_server, lstm_path):
    command = [
        sys.executable,
        "-m",
        "ticktrim",
        "serve",
        lstm_path,
        "--listen",
        lstm_server.address,
        "--metrics",
        "off",
    ]
    result = subprocess.run(command, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert result.stderr.count("\n") == 1 and "already in use" in result.stderr


def test_a_unix_path_is_taken_over_only_from_a_dead_server(small_server, tmp_path):
    with pytest.raises(InputError, match="another server"):
        listen.check_free(parse_address(small_server.address), "--listen")
    (tmp_path / "file").write_text("mine")
    with pytest.raises(InputError, match="a file is in the way"):
        listen.check_free(parse_address(f"unix:{tmp_path}/file"), "--listen")
    with socket.socket(socket.AF_UNIX) as dead:
        dead.bind(f"{tmp_path}/dead")
    listen.check_free(parse_address(f"unix:{tmp_path}/dead"), "--listen")


def test_a_key_that_does_not_match_is_explained(pem):
    with pytest.raises(InputError, match="matching"):
        ServerTls(pem / "server.pem", pem / "client.key", None).context()


def secure(address, pem, name=None):
    own = [(pem / f"{name}.{kind}").read_bytes() for kind in ("key", "pem")] if name else []
    credentials = grpc.ssl_channel_credentials((pem / "server.pem").read_bytes(), *own)
    return grpc.secure_channel(
        address, credentials, [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
    )


def test_tls_files_are_renewed_in_place_and_open_streams_go_on(lstm_path, tmp_path, transport):
    live, old, new = (tmp_path / name for name in ("live", "old", "new"))
    for folder in (old, new):
        folder.mkdir()
        self_signed(folder, "server")
    shutil.copytree(old, live)
    tls = ["--tls-cert", live / "server.pem", "--tls-key", live / "server.key"]
    rows = random_rows(2000, FEATURES)
    with serving(lstm_path, *tls, env=transport) as served, Conversation(secure(served.address, old)) as talk:
        replies = talk.push_all("A", rows[:1000])
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            describe(connect(served.address))
        shutil.copy(new / "server.pem", live)  # for now, its key does not match
        assert describe(secure(served.address, old)).name == "lstm"
        assert "keeping the last good TLS files" in served.output()
        shutil.copy(new / "server.key", live)
        assert describe(secure(served.address, new)).name == "lstm"
        with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
            describe(secure(served.address, old))
        replies += talk.push_all("A", rows[1000:], first=1001)
    assert same([reply.signal for reply in replies[WINDOW - 1 :]], expected(lstm(), rows, WINDOW))


def test_mutual_tls_with_a_plain_port_for_probes(lstm_path, pem, transport):
    tls = ["--tls-cert", pem / "server.pem", "--tls-key", pem / "server.key", "--tls-client-ca", pem / "client.pem"]
    with serving(lstm_path, *tls, "--health", "127.0.0.1:0", env=transport) as served:
        assert describe(secure(served.address, pem, "client")).name == "lstm"
        for name in (None, "stranger"):
            with pytest.raises(grpc.RpcError, match="UNAVAILABLE"):
                describe(secure(served.address, pem, name))
        probes = connect(served.output().split("health on ")[1].split()[0])
        reply = health_pb2_grpc.HealthStub(probes).Check(health_pb2.HealthCheckRequest(), timeout=30)
        assert reply.status == reply.SERVING
        with pytest.raises(grpc.RpcError, match="UNIMPLEMENTED"):
            describe(probes)


def test_metrics_behind_mutual_tls_with_a_renewed_certificate(pem, tmp_path):
    self_signed(tmp_path, "server")
    tls = ServerTls(tmp_path / "server.pem", tmp_path / "server.key", pem / "client.pem")
    http, url = export(CollectorRegistry(), LOCAL, tls)
    self_signed(tmp_path, "server")
    context = ssl.create_default_context(cafile=tmp_path / "server.pem")
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=context))
    try:
        with pytest.raises(OSError):
            opener.open(url, timeout=30)
        context.load_cert_chain(pem / "client.pem", pem / "client.key")
        with socket.create_connection(("127.0.0.1", http.server_port)):  # a silent caller holds up no scrape
            assert opener.open(url, timeout=5).status == 200
    finally:
        http.socket.shutdown(socket.SHUT_RDWR)  # wakes its thread
        http.shutdown()
        http.server_close()
