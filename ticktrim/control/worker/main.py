"""The worker's own end: what the child process does."""

import signal
import traceback
from multiprocessing.connection import Connection

from ticktrim.bundle.store import Bundle
from ticktrim.control.worker import jobs
from ticktrim.control.worker.live_windows import LiveWindows


def answer_jobs(connection: Connection) -> None:
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # it has nothing to clean up, and need not finish a long call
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
