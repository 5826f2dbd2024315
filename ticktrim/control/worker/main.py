"""The server's child process: `python -m ticktrim.control.worker.main FD`, with a socket at FD."""

import os
import signal
import sys
import threading
import traceback
from multiprocessing.connection import Connection


def _end_with_parent() -> None:
    """Nothing is ever written to standard input. It ends when the parent does, even by kill -9."""
    os.read(0, 1)
    os._exit(0)


def main() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the whole group, and is the parent's
    threading.Thread(target=_end_with_parent, daemon=True).start()

    # Imported only now, so that loading them cannot outlive the parent.
    from ticktrim.bundle.store import Bundle
    from ticktrim.control.worker import jobs
    from ticktrim.control.worker.live_windows import LiveWindows

    connection = Connection(int(sys.argv[1]))
    try:
        while True:
            match jobs.receive(connection):
                case jobs.Begin(name, manifest, files), blobs:
                    live = LiveWindows(Bundle(name, manifest, dict(zip(files, blobs, strict=True))))
                case jobs.Serving(), [model]:
                    live.follow(model)
                case jobs.Score(), windows:
                    jobs.send(connection, live.score(windows))
                case jobs.Reprune(slowdown, budget_us), _:
                    try:
                        result = live.reprune(slowdown, budget_us)
                    except Exception as error:  # the server raises an alert; the windows are worth keeping
                        traceback.print_exc()
                        result = jobs.Failed(f"{type(error).__name__}: {error}"), []
                    jobs.send(connection, *result)
    except (EOFError, ConnectionError):
        return


if __name__ == "__main__":
    main()
