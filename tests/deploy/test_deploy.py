"""Everything in deploy/ that can be checked without a container engine."""

import json
import re
import shlex
import shutil
import subprocess
import sys

import kubernetes_validate
import pytest
import yaml
from typer.main import get_command

from testkit import bundles
from testkit.harness import serving, wait_until
from testkit.prometheus import DEPLOY, needs_prometheus, prometheus
from testkit.traffic import ticking
from ticktrim.cli.main import app

KUBERNETES = "1.33"
MANIFESTS = {path.stem: yaml.safe_load(path.read_text()) for path in sorted(DEPLOY.glob("kubernetes/*.yaml"))}
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
[CONTAINER] = MANIFESTS["statefulset"]["spec"]["template"]["spec"]["containers"]


def succeeds(*command):
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@needs_prometheus
def test_the_alert_rules_pass_their_cases():
    succeeds("promtool", "check", "config", DEPLOY / "prometheus/prometheus.yml")
    succeeds("promtool", "test", "rules", DEPLOY / "prometheus/alerts_test.yml")


@pytest.mark.parametrize("alert", [rule["alert"] for rule in RULES])
def test_every_alert_has_a_case_and_a_remedy(alert):
    assert f"alertname: {alert}\n" in (DEPLOY / "prometheus/alerts_test.yml").read_text()
    assert f"`{alert}`" in (DEPLOY.parent / "docs/operations.md").read_text("utf-8")


@needs_prometheus
def test_every_dashboard_query_and_every_rules_metric_has_data_from_a_real_server(tmp_path):
    dashboard = json.loads((DEPLOY / "grafana/dashboard.json").read_text())
    queries = [
        target["expr"].replace("$instance", ".+").replace("$__rate_interval", "1m")
        for panel in dashboard["panels"]
        for target in panel["targets"]
    ]
    metric, label = re.fullmatch(r"label_values\((\w+), (\w+)\)", dashboard["templating"]["list"][1]["query"]).groups()
    selectors = {selector for rule in RULES for selector in re.findall(r"ticktrim_\w+(?:\{.*?\})?", rule["expr"])}
    assert len(queries) > 15
    assert len(selectors) > 15
    bundles.write(tmp_path / "bundle")
    with serving(tmp_path / "bundle") as served, prometheus(served.metrics_url) as source, ticking(served):
        wait_until(lambda: source.query("rate(ticktrim_ticks_total[1m]) > 0"))
        assert [query for query in [*queries, *selectors] if not source.query(query)] == []
        assert source.query(metric)[0]["metric"][label] in served.metrics_url
        assert 1e-6 < float(source.query(queries[0])[0]["value"][1]) < 10
        rules = source.get("rules")["groups"][0]["rules"]
        assert {rule["health"] for rule in rules} == {"ok"}


@pytest.mark.parametrize("name", MANIFESTS)
def test_a_manifest_follows_its_schema(name):
    kubernetes_validate.validate(MANIFESTS[name], KUBERNETES, strict=True)
    with pytest.raises(kubernetes_validate.ValidationError):
        kubernetes_validate.validate({**MANIFESTS[name], "spec": {"misspelt": 1}}, KUBERNETES, strict=True)


def test_a_pod_has_two_whole_cores_and_probes_the_health_port():
    resources = CONTAINER["resources"]
    assert resources["requests"] == resources["limits"]
    assert resources["limits"]["cpu"] == "4"  # the kubelet packs two on the hyperthreads of one core
    [port] = {CONTAINER[f"{kind}Probe"]["grpc"]["port"] for kind in ("startup", "readiness", "liveness")}
    assert f"--health=0.0.0.0:{port}" in CONTAINER["args"]


def test_a_pod_has_memory_for_a_swap_at_its_limit_of_state():
    parsed = get_command(app).commands["serve"].make_context("serve", CONTAINER["args"][1:]).params
    limit_mb = 1024 * int(CONTAINER["resources"]["limits"]["memory"].removesuffix("Gi"))
    assert 2 * parsed["max_state_mb"] + 1024 <= limit_mb  # the rest is for the server and its child


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="needs systemd")
def test_the_systemd_template_is_valid_and_gives_each_core_its_own_ports(tmp_path):
    unit = (DEPLOY / "systemd/ticktrim@.service").read_text().replace("/opt/ticktrim/bin/ticktrim", sys.executable)

    def complaints(text):
        (tmp_path / "ticktrim@.service").write_text(text)
        done = subprocess.run(["systemd-analyze", "verify", tmp_path / "ticktrim@08.service"], capture_output=True)
        return done.returncode, done.stderr

    assert complaints(unit) == (0, b"")
    assert b"Restort" in complaints(unit.replace("Restart=", "Restort="))[1]
    line = re.search(r"ExecStart=\S+ serve (.*) \$OPTIONS", unit.replace("\\\n", ""))[1]
    arguments = shlex.split(line.replace("%i", "08").replace("${HOST}", "127.0.0.1"))
    parsed = get_command(app).commands["serve"].make_context("serve", arguments).params
    assert (parsed["cpu"], *parsed["listen"], parsed["metrics"]) == (8, "127.0.0.1:50008", "127.0.0.1:9408")


def test_compose_follows_its_schema_and_publishes_only_on_loopback():
    succeeds(sys.executable, "-m", "check_jsonschema", "--builtin-schema", "compose-spec", DEPLOY / "compose.yaml")
    services = COMPOSE["services"].values()
    assert {port.split(":")[0] for service in services for port in service["ports"]} == {"127.0.0.1"}
    mounted = [volume.split(":")[0] for service in services for volume in service["volumes"] if volume[0] == "."]
    assert [(DEPLOY / path).exists() for path in mounted] == [True] * 4


@pytest.mark.parametrize("arguments", [CONTAINER["args"], COMPOSE["services"]["ticktrim"]["command"]])
def test_the_containers_arguments_are_ones_that_serve_takes(arguments):
    name, *rest = arguments
    parsed = get_command(app).commands[name].make_context(name, rest).params
    assert "0.0.0.0:50051" in parsed["listen"]
