"""The deployment files, as far as they can be checked without a container engine."""

import os
import signal
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import kubernetes_validate
import pytest
import redis
import yaml

from chaos.servers import Server
from specfleet.local.private_redis import find_server
from specfleet_common.protocol.keys import Keys
from specfleet_common.redis.urls import RedisUrl
from specfleet_common.settings import load_settings, unknown_variables
from tests.support.fleet import wait_until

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


def test_jaeger_is_bounded_and_listens_where_the_roles_send():
    services = read(ROOT / "docker-compose.yml")[0]["services"]
    source, mounted, _ = services["jaeger"]["volumes"][0].split(":")
    assert (services["jaeger"]["command"][-1], services["jaeger"]["mem_limit"]) == (mounted, "1g")
    (config,) = read(ROOT / source)
    (backend,) = config["extensions"]["jaeger_storage"]["backends"].values()
    assert backend["memory"]["max_traces"] <= 1000
    listening = config["receivers"]["otlp"]["protocols"]["http"]["endpoint"]
    sent_to = services["target"]["environment"]["OTEL_EXPORTER_OTLP_ENDPOINT"]
    assert listening == sent_to.replace("http://jaeger", "0.0.0.0")


def test_the_gpu_overlay_names_the_device_and_the_drivers_folder(monkeypatch):
    (overlay,) = read(ROOT / "deploy/kubernetes-gpu/kustomization.yaml")
    (patch,) = (one for one in overlay["patches"] if one["target"]["name"] == "draft|target")
    added = [op["value"] for op in yaml.safe_load(patch["patch"]) if op["path"].endswith("/env/-")]
    variables = {variable["name"]: variable["value"] for variable in added}
    settings = settings_under(variables, monkeypatch)
    assert (settings.draft.device, settings.target.device) == ("cuda", "cuda")
    assert variables["LD_LIBRARY_PATH"] == "/usr/local/nvidia/lib64"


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


def test_the_sentinel_override_sends_every_role_to_its_sentinels(monkeypatch):
    services = read(ROOT / "deploy/compose.sentinel.yml")[0]["services"]
    sentinels = tuple((name, 26379) for name in services if name.startswith("sentinel"))
    for role in ROLES:
        url = RedisUrl.parse(settings_under(services[role]["environment"], monkeypatch).redis_url)
        assert (url.sentinels, len(sentinels)) == (sentinels, 3)
    address = services["redis"]["networks"]["default"]["ipv4_address"]
    for name, _ in sentinels:
        assert f"monitor {url.name} {address} 6379 2" in services[name]["environment"]["CONFIG"]


@pytest.mark.slow
@pytest.mark.usefixtures("real_redis")
def test_the_sentinel_overrides_servers_fail_over_and_remember_it(tmp_path):
    """Runs each container's command, with a local port in place of its address."""
    services = read(ROOT / "deploy/compose.sentinel.yml")[0]["services"]
    servers = {name: Server(tmp_path / name) for name in services if name not in ROLES}
    first, second, sentinel, *_ = servers.values()
    address = services["redis"]["networks"]["default"]["ipv4_address"]
    script = f'#!/bin/sh\nshift\nexec {find_server()} "$@" --bind 127.0.0.1 --port $PORT'
    (entrypoint := tmp_path / "docker-entrypoint.sh").write_text(script)
    entrypoint.chmod(0o755)

    def start(name):
        server, variables = servers[name], services[name]["environment"]
        config = variables["CONFIG"].replace(f"{address} 6379", f"127.0.0.1 {first.port}")
        variables = variables | {"CONFIG": config, "PORT": str(server.port)}
        process = subprocess.Popen(
            [part.replace("$$", "$") for part in services[name]["command"]],
            cwd=server.folder,
            env=variables | {"PATH": f"{tmp_path}:{os.environ['PATH']}"},
            stdout=subprocess.DEVNULL,
        )
        stack.enter_context(process)
        stack.callback(process.kill)
        return process

    def eventually(condition):
        def holds():
            with suppress(redis.ConnectionError, redis.ResponseError):
                return condition()

        return wait_until(holds)

    with ExitStack() as stack:
        for server in servers.values():
            (server.folder / "redis.conf").unlink()
        processes = {name: start(name) for name in servers}
        eventually(lambda: second.redis.info().get("master_link_status") == "up")
        eventually(lambda: sentinel.redis.sentinel_failover("specfleet"))
        eventually(lambda: second.redis.info()["role"] == "master")
        processes["redis-replica"].kill()
        processes["redis-replica"].wait()
        start("redis-replica")
        state = eventually(second.redis.info)
        assert (state["role"], state["aof_enabled"]) == ("master", 1)
