import json
import re
from pathlib import Path

import pytest

from specfleet.cli import make_app
from specfleet.cli.flags import SHARED, UP
from specfleet_common.errors import FatalError
from specfleet_common.settings import load_settings, setting_paths, unknown_variables
from tests.support.command import invoke

FILE = (
    "namespace: file\nresult_ttl_s: 7\ntarget:\n  model_name: file\n  threads: 3\n  device: cpu\n"
)


def test_flags_beat_the_environment_which_beats_the_file(tmp_path, monkeypatch):
    (file := tmp_path / "fleet.yaml").write_text(FILE)
    monkeypatch.setenv("SPECFLEET_NAMESPACE", "env")
    monkeypatch.setenv("SPECFLEET_TARGET_MODEL_NAME", "env")
    monkeypatch.setenv("SPECFLEET_TARGET_THREADS", "5")
    settings = load_settings({"target.model_name": "flag", "namespace": None}, file)
    assert settings.target.model_name == "flag"
    assert (settings.namespace, settings.target.threads) == ("env", 5)
    assert (settings.result_ttl_s, settings.target.device) == (7, "cpu")
    assert settings.draft.model_name == "auto"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(
    ("name", "text"),
    [("a.yml", "draft:\r\n  threads: 2"), ("a.json", json.dumps({"draft": {"threads": 2}}))],
)
def test_files_open_as_people_save_them(tmp_path, name, text, encoding):
    (tmp_path / name).write_bytes(text.encode(encoding))
    assert load_settings({}, tmp_path / name).draft.threads == 2


def test_the_environment_carries_settings_to_a_child(monkeypatch):
    settings = load_settings(
        {
            "redis_url": "redis://:secret@localhost",
            "target.chat_template": "{{ messages }}",
            "target.served_model_name": "007",
            "draft.kv_cache_gb": "0.5",
            "orchestrator.max_running": "3",
        }
    )
    for name, value in settings.to_environment().items():
        monkeypatch.setenv(name, value)
    assert load_settings({}).model_dump() == settings.model_dump()
    assert "secret" not in repr(settings)


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("SPECFLEET_RESULT_TTL_S", "soon", "SPECFLEET_RESULT_TTL_S.*integer.*'soon'"),
        ("SPECFLEET_TARGET_DEVICE", "gpu", "SPECFLEET_TARGET_DEVICE.*cuda:N"),
        ("SPECFLEET_TARGET_KERNEL", "int8", "target.kernel.*'int8'"),
        ("SPECFLEET_TARGET_MODEL", "x", "unknown setting.*mean 'SPECFLEET_TARGET_MODEL_NAME'"),
        ("SPECFLEET_DRAFT_KV_CACHE_FRACTION", "50", "kv_cache_fraction.*0.95"),
        ("SPECFLEET_TARGET_TENSOR_PARALLEL", "0", "tensor_parallel.*1"),
        ("SPECFLEET_REDIS_URL", "localhost", "redis_url.*redis://"),
    ],
)
def test_a_wrong_variable_is_named(monkeypatch, name, value, problem):
    monkeypatch.setenv(name, value)
    with pytest.raises(FatalError, match=problem):
        load_settings({})


@pytest.mark.parametrize(
    ("name", "text", "problem"),
    [
        ("a.yaml", "draft: {attention: portable, graph_rows: 8}", "graphs need paged attention"),
        ("a.yaml", "target:\n  devise: cpu", r"target.devise \(from .*a.yaml\).*'target.device'"),
        ("a.yaml", "a: [", "line 1"),
        ("a.yaml", "- 1", "mapping"),
        ("a.yaml", "_env_file: x", "unknown setting"),
        ("a.json", "{", "line 1"),
        ("a.toml", "", ".yaml, .yml or .json"),
        ("a.yaml", None, "No such file"),
    ],
)
def test_a_wrong_file_is_named(tmp_path, name, text, problem):
    if text is not None:
        (tmp_path / name).write_text(text)
    with pytest.raises(FatalError, match=problem):
        load_settings({}, tmp_path / name)


def test_a_variable_that_nothing_reads_is_pointed_out(monkeypatch):
    monkeypatch.setenv("SPECFLEET_REDIS_URI", "x")
    monkeypatch.setenv("SPECFLET_NAMESPACE", "x")
    monkeypatch.setenv("specfleet_log_level", "debug")
    assert unknown_variables() == [
        "SPECFLEET_REDIS_URI is not a setting; did you mean 'SPECFLEET_REDIS_URL'?",
        "SPECFLET_NAMESPACE is not a setting; did you mean 'SPECFLEET_NAMESPACE'?",
    ]


def test_config_says_where_each_setting_came_from_and_hides_secrets(tmp_path, monkeypatch):
    (file := tmp_path / "fleet.yaml").write_text(FILE + "api_key: secret")
    monkeypatch.setenv("SPECFLEET_TARGET_THREADS", "5")
    monkeypatch.setenv("SPECFLEET_REDIS_URL", "redis://me:secret@host:1/2?password=secret")
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_HEADERS", "authorization=secret")
    arguments = ["config", "--config", str(file), "--target-model", "[red]\x1b[2J"]
    rows = json.loads(invoke(*arguments, "--json"))
    assert set(setting_paths()) < set(rows)
    assert rows["target.model_name"]["source"] == "the command line"
    assert rows["target.threads"] == {"value": 5, "source": "SPECFLEET_TARGET_THREADS"}
    assert rows["result_ttl_s"] == {"value": 7, "source": str(file)}
    assert rows["draft.threads"] == {"value": None, "source": "default"}
    table = invoke(*arguments)
    assert r"[red]\x1b[2J" in table
    assert "redis://host:1/2" in table
    assert "secret" not in table + json.dumps(rows)


def test_the_manual_lists_exactly_the_settings_with_their_flags_and_every_command():
    manual = (Path(__file__).parents[2] / "docs/configuration.md").read_text()
    listed = {}
    for part in manual.split("\n### ")[1:]:
        sections = re.findall(r"`(\w+)`", part.partition("\n")[0]) or [""]
        for key, flag in re.findall(r"^\| `(\w+)` \|([^|]*)\|", part, re.MULTILINE):
            listed |= {f"{s}.{key}".lstrip("."): flag.replace("ROLE", s) for s in sections}
    assert set(listed) == set(setting_paths())
    for path, (flag, _) in (SHARED | UP).items():
        assert f"`{flag}`" in listed[path]
    for command in make_app().registered_commands:
        assert re.search(rf"^\|[^|]*`(specfleet )?{command.name}\b", manual, re.MULTILINE)
