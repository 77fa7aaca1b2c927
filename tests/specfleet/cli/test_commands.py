"""The installed command, with real processes."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.support import models
from tests.support.command import alive
from tests.support.fleet import Client, Fleet, wait_until
from tests.support.grammars import as_format

COMMAND = str(Path(sys.executable).with_name("specfleet"))
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
ON_CPU = {"SPECFLEET_TARGET_DEVICE": "cpu", "SPECFLEET_DRAFT_DEVICE": "cpu"}


def run(*arguments, env=None, **options):
    environment = os.environ | ON_CPU | (env or {})
    return subprocess.run(
        [COMMAND, *arguments], capture_output=True, text=True, env=environment, **options
    )


@contextmanager
def running(*arguments):
    with subprocess.Popen(
        [COMMAND, *arguments], stdout=subprocess.PIPE, text=True, env=os.environ | ON_CPU
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def assert_one_line(finished, problem):
    assert finished.returncode == 1
    assert "Traceback" not in finished.stderr
    (line,) = [line for line in finished.stderr.splitlines() if line.startswith("error: ")]
    assert re.search(problem, line), line


@pytest.mark.slow
def test_up_serves_smollm2_as_transformers_would_and_ctrl_c_leaves_nothing(tmp_path, monkeypatch):
    # A fixed budget and a patient deadline, so that the machine's load decides nothing.
    monkeypatch.setenv("SPECFLEET_TARGET_TREE_ROWS", "8")
    monkeypatch.setenv("SPECFLEET_ORCHESTRATOR_DRAFT_TIMEOUT_S", "60")
    messages = [{"role": "user", "content": "Why is the sky blue?"}]
    tokenizer = models.tokenizer_of(SMOL)
    prompt = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    expected = models.stock_greedy(SMOL, prompt, 32)
    private = ["--redis-port", "0", "--port", "0", "--data-dir", tmp_path]
    with running("up", "--target-model", SMOL, "--draft-model", SMOL, *private) as up:
        url = next(found[1] for line in up.stdout if (found := re.search(r"ready on (\S+)", line)))
        children = psutil.Process(up.pid).children(recursive=True)

        status = json.loads(run("status", "--json", "--redis-url", url).stdout)
        assert status["ready"]
        assert [m["role"] for m in status["members"]] == ["orchestrator", "target", "draft"]
        assert {m["pid"] for m in status["members"]} < {child.pid for child in children}
        assert "specfleet: ready" in run("status", "--redis-url", url).stdout

        client = Client(url, "specfleet")
        result = client.generate(messages=messages, temperature=0, max_tokens=32)
        assert result["token_ids"] == expected
        assert result["stats"]["accepted_tokens"] > 16

        options = ["--redis-url", url, "--temperature", "0", "--max-tokens", "32"]
        streamed = run("generate", *options, "-", input=messages[0]["content"])
        assert streamed.stdout == tokenizer.decode(expected, skip_special_tokens=True) + "\n"

        fruits = {"type": "array", "items": {"type": "string", "maxLength": 12}}
        schema = tmp_path / "fruits.json"
        schema.write_text(json.dumps(fruits | {"minItems": 3, "maxItems": 3}), encoding="utf-16")
        listed = run("generate", *options, "--schema", schema, "List three fruits.")
        assert [type(fruit) for fruit in json.loads(listed.stdout)] == [str] * 3
        result = client.both(
            messages=[{"role": "user", "content": "List three fruits as a JSON array."}],
            response_format=as_format(fruits),
            temperature=0,
            max_tokens=32,
        )
        assert (len(json.loads(result["text"])), result["finish_reason"]) == (3, "stop")

        client.send(prompt="Once upon a time", ignore_eos=True)
        client.redis.close()
        up.send_signal(signal.SIGINT)
        assert up.wait(60) == 0
        assert alive(children) == []


@pytest.mark.slow
def test_generate_without_redis_server_or_a_fitting_drafter_says_so_and_serves(
    tiny, lossy, tmp_path
):
    (tmp_path / "common.py").write_text("raise SystemExit('the wrong common')")
    (tmp_path / "f.yaml").write_text(
        f"target: {{model_name: {tiny}}}\ndraft: {{model_name: {lossy}}}"
    )
    options = ["--config", "f.yaml", "--raw", "--json", "--temperature", "0", "--max-tokens", "9"]
    options += ["--trace-file", "spans.jsonl"]
    finished = run("generate", *options, "red", env={"PATH": ""}, cwd=tmp_path)
    assert finished.returncode == 0, finished.stderr
    prompt = models.tokenizer_of(tiny).encode("red")
    assert json.loads(finished.stdout)["token_ids"] == models.stock_greedy(tiny, prompt, 9)
    assert "fakeredis" in finished.stderr
    assert f"{lossy} cannot draft for {tiny}" in finished.stderr
    timeline = run("trace", tmp_path / "spans.jsonl").stdout
    assert re.search(r"target job.*length, 9 tokens", timeline, re.DOTALL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.slow
def test_a_launcher_that_ends_while_loading_leaves_nothing(tiny, number):
    with running("generate", "--target-model", tiny, "--drafts", "0", "red") as generate:
        launcher = psutil.Process(generate.pid)
        wait_until(lambda: len(launcher.children()) == 3)
        children = launcher.children(recursive=True)
        generate.send_signal(number)
        assert generate.wait(60) == (130 if number == signal.SIGINT else -number)
        wait_until(lambda: not alive(children))


def test_ctrl_c_cancels_the_request_on_a_shared_fleet(any_redis, roomy):
    with Fleet(any_redis, roomy) as fleet:
        flags = ["--redis-url", any_redis, "--namespace", fleet.start().namespace]
        with running("generate", *flags, "--ignore-eos", "red") as generate:
            assert generate.stdout.read(1)
            generate.send_signal(signal.SIGINT)
            generate.communicate(timeout=60)
        (key,) = fleet.redis.keys(f"{fleet.namespace}:results:*")
        assert fleet.result(key.rpartition(":")[2])["finish_reason"] == "cancelled"


@pytest.mark.slow
def test_a_prediction_is_text_or_a_file(any_redis, tiny, tmp_path):
    (file := tmp_path / "expected.txt").write_text("red green")
    with Fleet(any_redis, tiny) as fleet:
        flags = ["--redis-url", any_redis, "--namespace", fleet.start().namespace, "--json"]
        for given in (["--prediction", "red green"], ["--prediction-file", file]):
            done = json.loads(run("generate", *flags, *given, "--regex", "red green", "a").stdout)
            assert done["usage"]["completion_tokens_details"] == {
                "accepted_prediction_tokens": len(models.tokenizer_of(tiny).encode("red green")),
                "rejected_prediction_tokens": 0,
            }


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["generate", "hi", "--prediction", "a", "--prediction-file", "b"], "either --prediction"),
        (["generate", "hi", "--temperature", "-1"], "temperature: should be greater"),
        (["generate", "hi", "--target-model", "./absent"], "./absent: there is no such folder"),
        (["up", "--target-dtype", "int4"], r"target.dtype \(from the command line\)"),
        (["generate", "hi", "--regex", "a", "--choice", "b"], "at most one constraint"),
        (["generate", "hi", "--schema", "absent.json"], "cannot read absent.json"),
        (["status", "--config", "absent.yaml"], "absent.yaml: No such file"),
    ],
)
def test_a_mistake_gets_one_line(arguments, problem):
    assert_one_line(run(*arguments), problem)


@pytest.mark.parametrize("command", ["status", "orchestrator", "draft", "target", "up"])
@pytest.mark.slow
def test_a_redis_out_of_reach_gets_one_line(command):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"redis://127.0.0.1:{deaf.getsockname()[1]}"
        assert_one_line(run(command, "--redis-url", url), f"cannot reach Redis at {url}")
