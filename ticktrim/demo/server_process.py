"""`ticktrim serve` in a child process that ends with the demo."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection
from pathlib import Path

from ticktrim.control.loop import Settings
from ticktrim.control.serve import serve_paths
from ticktrim.errors import TicktrimError
from ticktrim.server.listen import Address, Endpoints
from ticktrim.server.run import Options
from ticktrim.system.process import Child


@contextmanager
def serving(path: Path, budget_us: float) -> Iterator[str]:
    """Serves a bundle on a free loopback port, whose address this yields."""
    with Child(_serve, path.resolve(), budget_us) as child:
        try:
            address = child.connection.recv()
        except EOFError:
            raise TicktrimError("the demo's server did not start: see its message above") from None
        yield address


def _serve(connection: Connection, path: Path, budget_us: float) -> None:
    with tempfile.TemporaryDirectory(prefix="ticktrim-") as state:
        settings = Settings(path, state=Path(state))
        options = Options(Endpoints(grpc=(Address("127.0.0.1", 0),), metrics=None), budget_us=budget_us)
        serve_paths([settings], options, lambda ready: connection.send(ready.addresses[0]))
