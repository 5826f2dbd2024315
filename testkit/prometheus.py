"""A real Prometheus on loopback, scraping the given servers under the shipped alert rules."""

import json
import shutil
import socket
import subprocess
import tempfile
import urllib.parse
import urllib.request
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import pytest

from testkit.harness import wait_until

DEPLOY = Path(__file__).parent.parent / "deploy"
needs_prometheus = pytest.mark.skipif(not shutil.which("promtool"), reason="install prometheus")


@dataclass
class Running:
    url: str

    def get(self, path, **parameters):
        with urllib.request.urlopen(f"{self.url}/api/v1/{path}?{urllib.parse.urlencode(parameters)}") as response:
            return json.load(response)["data"]

    def query(self, expression):
        return self.get("query", query=expression)["result"]

    def firing(self):
        return {alert["labels"]["alertname"] for alert in self.get("alerts")["alerts"] if alert["state"] == "firing"}

    def targets_up(self):
        try:
            return len(self.query("up == 1"))
        except OSError:
            return 0


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def prometheus(*metrics_urls, interval="1s", port=None):
    """Yields once every server has been scraped."""
    targets = [urllib.parse.urlsplit(url).netloc for url in metrics_urls]
    config = {
        "global": {"scrape_interval": interval, "evaluation_interval": "1s"},
        "rule_files": [str(DEPLOY / "prometheus" / "alerts.yml")],
        "scrape_configs": [{"job_name": "ticktrim", "static_configs": [{"targets": targets}]}],
    }
    address = f"127.0.0.1:{port or free_port()}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "prometheus.yml").write_text(json.dumps(config))
        options = ["--config.file=prometheus.yml", "--storage.tsdb.path=data", f"--web.listen-address={address}"]
        with subprocess.Popen(["prometheus", *options, "--log.level=error"], cwd=folder) as process:
            try:
                running = Running(f"http://{address}")
                wait_until(lambda: running.targets_up() == len(targets))
                yield running
            finally:
                process.kill()
