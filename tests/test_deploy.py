"""The deployment files, as far as they can be checked without a container engine."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from specfleet_common.protocol.keys import Keys
from specfleet_common.settings import load_settings, unknown_variables

ROOT = Path(__file__).parents[1]
KUBERNETES = ROOT / "deploy/kubernetes"
ROLES = ("gateway", "orchestrator", "draft", "target")


def read(path):
    return list(yaml.safe_load_all(path.read_text()))


def settings_under(variables, monkeypatch):
    for name, value in variables.items():
        monkeypatch.setenv(name, value or "")
    assert unknown_variables() == []
    return load_settings({})


@pytest.mark.parametrize("role", ROLES)
def test_compose_checks_each_role_where_it_listens_and_lets_it_drain(role, monkeypatch):
    service = read(ROOT / "docker-compose.yml")[0]["services"][role]
    settings = settings_under(service["environment"], monkeypatch)
    assert f":{settings.metrics_port}/ready" in service["healthcheck"]["test"][-1]
    assert int(service["stop_grace_period"].removesuffix("s")) > settings.drain_s
    (found,) = read(ROOT / "deploy/prometheus.yml")[0]["scrape_configs"][0]["dns_sd_configs"]
    assert (role in found["names"], found["port"]) == (True, settings.metrics_port)


def test_compose_publishes_on_localhost_only_and_leaves_the_workers_free_to_scale():
    services = read(ROOT / "docker-compose.yml")[0]["services"]
    ports = {name: service.get("ports", []) for name, service in services.items()}
    assert {port.split(":")[0] for own in ports.values() for port in own} == {"127.0.0.1"}
    assert ports["orchestrator"] == ports["draft"] == ports["target"] == []


def test_the_manifests_follow_their_schemas_and_scale_on_the_real_streams(monkeypatch):
    (kustomization,) = read(KUBERNETES / "kustomization.yaml")
    literals = kustomization["configMapGenerator"][0]["literals"]
    keys = Keys(settings_under(dict(line.split("=") for line in literals), monkeypatch).namespace)
    files = [*kustomization["resources"], *(patch["path"] for patch in kustomization["patches"])]
    resources = [resource for file in files for resource in read(KUBERNETES / file)]
    deployments = {r["metadata"]["name"] for r in resources if r["kind"] == "Deployment"}
    assert deployments >= set(ROLES)
    for resource in resources:
        if resource["kind"] == "ScaledObject":
            assert resource["spec"]["scaleTargetRef"]["name"] in deployments
            streams = [trigger["metadata"]["stream"] for trigger in resource["spec"]["triggers"]]
            assert streams == [keys.requests, keys.batch]
        else:
            kubernetes_validate.validate(resource, "1.33", strict=True)


@pytest.mark.skipif(sys.platform != "linux", reason="it runs in a Linux container")
def test_replicas_take_a_gpu_each_and_a_killed_one_frees_its_own(tmp_path):
    (smi := tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho GPU-a; echo GPU-b")
    smi.chmod(0o755)
    command = [ROOT / "deploy/with-own-gpu", tmp_path / "locks", "sh", "-c"]
    command.append("echo $CUDA_VISIBLE_DEVICES; exec cat")
    environment = os.environ | {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with ExitStack() as stack:
        replicas = []

        def start(count=1):
            own = environment | {"GPU_COUNT": str(count)}
            replicas.append(stack.enter_context(subprocess.Popen(command, env=own, **pipes)))
            return replicas[-1].stdout.readline().strip()

        assert [start(), start()] == ["GPU-a", "GPU-b"]
        replicas[1].send_signal(signal.SIGKILL)
        replicas[1].wait()
        assert [start(), start(), start()] == ["GPU-b", "GPU-a", "GPU-b"]
        replicas[2].send_signal(signal.SIGKILL)
        replicas[2].wait()
        assert [start(2), start()] == ["GPU-b,GPU-a", "GPU-b"]
        assert (start(3), replicas[-1].wait()) == ("", 1)
