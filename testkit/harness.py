"""A real server in a child process, on free loopback ports."""

import os
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families


@dataclass
class Served:
    process: subprocess.Popen
    log: Path  # stdout and stderr
    address: str = ""
    metrics_url: str = ""

    def output(self):
        return self.log.read_text()

    def samples(self):
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        with direct.open(self.metrics_url, timeout=30) as response:
            families = text_string_to_metric_families(response.read().decode())
        return [sample for family in families for sample in family.samples]

    def metric(self, name, /, **labels):
        """The sum of the samples that have this name and these labels."""
        found = [s.value for s in self.samples() if s.name == name and labels.items() <= s.labels.items()]
        assert found, f"no sample {name} {labels}"
        return sum(found)


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"still not true after {seconds} s"
        time.sleep(0.02)
    return result


@contextmanager
def serving(model, *options, command=(sys.executable, "-m", "ticktrim", "serve"), env=None):
    """`ticktrim serve MODEL OPTIONS`, ready to answer. Its default state folder is a temporary one."""
    options = [str(option) for option in options]
    for door in ("--listen", "--metrics"):
        if door not in options:
            options += [door, "127.0.0.1:0"]
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        process = subprocess.Popen(
            [*command, str(model), *options],
            stdout=log,
            stderr=log,
            env={**os.environ, "XDG_STATE_HOME": folder, **(env or {})},
        )
        served = Served(process, Path(log.name))
        try:
            wait_until(lambda: "ready" in served.output().splitlines() or process.poll() is not None, 240)
            assert process.poll() is None, served.output()
            for line in reversed(served.output().splitlines()):
                if line.startswith("listening on "):
                    served.address = line.removeprefix("listening on ")
                elif line.startswith("metrics on "):
                    served.metrics_url = line.removeprefix("metrics on ")
            yield served
        finally:
            process.terminate()
            try:
                process.wait(20)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
