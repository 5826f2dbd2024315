"""The metrics port."""

import socket
import threading
from dataclasses import replace
from socketserver import ThreadingMixIn
from typing import Any
from wsgiref.simple_server import WSGIRequestHandler, WSGIServer

from prometheus_client import CollectorRegistry, make_wsgi_app

from ticktrim.server.certificates import Certificates
from ticktrim.server.listen import Address, ServerTls


class _Handler(WSGIRequestHandler):
    timeout = 10  # seconds: prometheus_client's own server waits for a silent caller for ever

    def log_message(self, *_: object) -> None:
        pass


def export(registry: CollectorRegistry, address: Address, tls: ServerTls | None) -> tuple[WSGIServer, str]:
    """Starts the server and returns it with its URL. Its threads take after the one that calls this."""
    certificates = Certificates(tls, "http/1.1") if tls else None

    class Server(ThreadingMixIn, WSGIServer):
        daemon_threads = True
        address_family = socket.AF_INET6 if ":" in address.host else socket.AF_INET

        def finish_request(self, request: Any, client_address: Any) -> None:
            """Runs in the caller's own thread, so that a slow handshake holds up no other."""
            if certificates:
                request.settimeout(_Handler.timeout)
                with certificates.current().context.wrap_socket(request, server_side=True) as secured:
                    super().finish_request(secured, client_address)
            else:
                super().finish_request(request, client_address)

        def handle_error(self, *_: object) -> None:
            """A caller that hung up, or had no certificate."""

    server = Server((address.host, address.port or 0), _Handler)
    server.set_app(make_wsgi_app(registry))
    threading.Thread(target=server.serve_forever, args=(60,), name="metrics", daemon=True).start()
    return server, f"{'https' if tls else 'http'}://{replace(address, port=server.server_port)}/metrics"
