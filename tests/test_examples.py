"""Runs the code blocks of the README and the manual, and examples/, against a tiny fleet."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from opentelemetry.trace import NoOpTracer

from specfleet.gateway.server import listen, serve
from specfleet_common.settings import TargetSettings, load_settings
from tests.support import models
from tests.support.fleet import Fleet, Running, wait_until

ROOT = Path(__file__).parents[1]
PAGES = ["README.md", "docs/client.md", "docs/batch.md", "examples/README.md"]
# These set up or start what the fixture stands in for, take minutes, or have a test below.
NOT_RUN = re.compile(
    r"(make|\. \.venv|pip|docker|npm|node|specfleet (up|bench|chat))\b|.*extract_rec"
)

needs_node = pytest.mark.skipif(
    not (shutil.which("node") and (ROOT / "examples/node/node_modules").exists()),
    reason="needs node, and npm install --prefix examples/node",
)


class Stage:
    """Stands in for `specfleet up`: a fleet and a gateway on free ports, in a scratch folder."""

    def __init__(self, fleet, redis_url, gateway, folder):
        self.fleet, self.folder = fleet, folder
        self._addresses = {
            r"redis://localhost(:6379)?": redis_url,
            r"(localhost|127\.0\.0\.1):8000": gateway,
            r"(?m)^redis-cli ": f"redis-cli -e -u {redis_url} ",
            r"\bspecfleet:(?=\w)": f"{fleet.namespace}:",
        }
        self.environment = os.environ | {
            "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
            "SPECFLEET_REDIS_URL": redis_url,
            "SPECFLEET_NAMESPACE": fleet.namespace,
            "OPENAI_BASE_URL": f"http://{gateway}/v1",
        }
        (folder / "examples").symlink_to(ROOT / "examples")

    def run(self, language, code):
        for default, own in self._addresses.items():
            code = re.sub(default, own, code)
        shell = {"sh": ["bash", "-eo", "pipefail", "-c"], "python": [sys.executable, "-c"]}
        finished = subprocess.run(
            [*shell[language], code], cwd=self.folder, env=self.environment, capture_output=True
        )
        assert finished.returncode == 0, f"{code}\n{finished.stderr.decode()}"
        return finished.stdout.decode()


@pytest.fixture(scope="module")
def stage(real_redis, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stage")
    terse = models.random_model(max_position_embeddings=2048)
    terse.lm_head.weight.data[models.EOS] *= 3  # it often wins, so answers are short
    model = models.save(terse, folder / "model")
    named = {"target.served_model_name": TargetSettings().model_name}
    with Fleet(real_redis, model, **named) as fleet, listen("127.0.0.1", 0) as listener:
        settings = load_settings({"redis_url": real_redis, "namespace": fleet.start().namespace})
        gateway = f"127.0.0.1:{listener.getsockname()[1]}"
        fleet.callback(Running(serve(settings, listener, NoOpTracer())).stop)
        yield Stage(fleet, real_redis, gateway, folder)


def blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", (ROOT / page).read_text())


@pytest.mark.parametrize("page", PAGES)
@pytest.mark.slow
def test_a_pages_examples_run(stage, page):
    """A page's Python blocks are one program. Each JSON block is a line for `specfleet batch`."""
    commands = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    scripts = {
        "sh": "\n".join(command for command in commands if not NOT_RUN.match(command)),
        "python": "\n".join(blocks(page, "python")),
    }
    if lines := "".join(blocks(page, "json")):
        scripts["sh"] += f"\nspecfleet batch --max-tokens 4 - <<'END'\n{lines}END"
    printed = [stage.run(language, code) for language, code in scripts.items() if code.strip()]
    assert printed
    assert all(printed)
    assert '{"error":' not in "".join(printed)  # curl exits with 0 on one


def test_the_extraction_example_prints_a_record_for_each_note(stage):
    printed = stage.run("sh", "python examples/extract_records.py examples/notes.txt")
    fields = [list(json.loads(line)) for line in printed.split("\n")[:-1]]
    assert fields == [["customer", "product", "quantity", "delivery"]] * 3


@needs_node
def test_the_node_client_prints_the_answer(stage):
    messages = [{"role": "user", "content": "red"}]
    expected = stage.fleet.generate(messages=messages, max_tokens=128, temperature=0)["text"]
    assert stage.run("sh", "node examples/node/client.js red") == expected + "\n"


@needs_node
def test_ctrl_c_makes_the_node_client_cancel(stage):
    fleet, command = stage.fleet, ["node", ROOT / "examples/node/client.js"]
    with fleet.target.frozen(), subprocess.Popen(command, env=stage.environment) as node:
        ((_, entry),) = wait_until(lambda: fleet.redis.xrange(f"{fleet.namespace}:requests"))
        request_id = json.loads(entry["json"])["id"]
        wait_until(lambda: fleet.entries(request_id))
        node.send_signal(signal.SIGINT)
        assert fleet.result(request_id)["finish_reason"] == "cancelled"
    assert node.returncode == 0
