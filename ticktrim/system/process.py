"""The one way to start a child process. It ends with its parent, even if that is killed by `kill -9`."""

import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe
from typing import Any, Self


class Child:
    """Runs `function(connection, *arguments)` in a fresh interpreter, whose `connection` is joined to this object's.

    multiprocessing would run the user's main script again in the child, and gRPC does not survive a fork.
    """

    def __init__(
        self, function: Callable[..., None], *arguments: Any, environment: Mapping[str, str] | None = None
    ) -> None:
        self.connection, theirs = Pipe()
        with theirs:
            self._process = subprocess.Popen(
                # -P: a module in the working directory must not stand in for a library.
                [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                env={**os.environ, **(environment or {})},
                process_group=0,  # Ctrl-C goes to the parent alone, which then ends the child in good order
            )
        self.pid = self._process.pid
        with suppress(ConnectionError):  # a child that died at once shows at the first receive
            self.connection.send((function, arguments))

    def kill(self) -> None:
        """Ends the child at once. Any thread may call it."""
        self._process.kill()

    def close(self) -> None:
        """Asks the child to end, and waits until it has."""
        self.connection.close()
        self._process.communicate()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _end_with_parent() -> None:
    """Nothing is ever written to standard input, so the read returns only when the parent closes it or dies."""
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


def _main() -> None:
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # so that `with` blocks clean up
    threading.Thread(target=_end_with_parent, daemon=True).start()
    connection = Connection(int(sys.argv[1]))
    try:
        function, arguments = connection.recv()
        function(connection, *arguments)
    except (EOFError, ConnectionError):
        pass  # the parent is gone
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # it is ending already


if __name__ == "__main__":
    _main()
