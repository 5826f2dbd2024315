"""`ticktrim serve` that ends when its standard input does, and so with the demo, even by kill -9."""

import os
import runpy
import signal
import sys
import tempfile
import threading
from pathlib import Path


def _end_with_parent() -> None:
    os.read(0, 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # until the server takes it over
    threading.Thread(target=_end_with_parent, daemon=True).start()
    with tempfile.TemporaryDirectory(prefix="ticktrim-") as state:
        sys.argv[1:] = ["serve", *sys.argv[1:], *(["--state", state] if Path(sys.argv[1]).is_dir() else [])]
        runpy.run_module("ticktrim", run_name="__main__")
