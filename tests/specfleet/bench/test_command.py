"""The command, against a fleet of tiny models, transformers, and a stand-in for a peer."""

import json
import os
import signal
import socket
import threading
from collections import Counter
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
import typer
from typer.testing import CliRunner

from specfleet.bench.workload import SHIPPED, read_workload
from specfleet.cli.bench import bench
from specfleet.client.session import Session
from specfleet.local.signals import Stopped
from specfleet_common.errors import FatalError
from specfleet_common.grammar.constraint import translate
from specfleet_common.protocol.request import validate_request
from tests.support import models
from tests.support.fleet import Fleet
from tests.support.grammars import as_format

PROMPTS = ["the quick brown fox jumps over the lazy dog", "red green blue red green", "a b a b"]
PIECES = ["one", " two\u2028", " three four five"]
SOMEWHERE = "--peer p=http://127.0.0.1:1/v1"  # refused before anything connects


@pytest.fixture(autouse=True)
def _keep_the_process_as_it_is(monkeypatch):
    monkeypatch.setattr("specfleet.cli.flags.configure_logging", lambda settings: None)
    numbers = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)
    handlers = {number: signal.getsignal(number) for number in numbers}
    yield
    for number, handler in handlers.items():
        signal.signal(number, handler)


def invoke(*arguments):
    app = typer.Typer()
    app.command()(bench)
    return CliRunner().invoke(app, list(map(str, arguments)))


def run(*arguments):
    result = invoke(*arguments)
    if result.exception:
        raise result.exception
    return result.stdout


def measure(*arguments):
    return json.loads(run(*arguments, "--json"))


def write(path, requests):
    path.write_text("".join(json.dumps(request) + "\n" for request in requests))
    return path


@pytest.fixture
def chat(tmp_path):
    requests = [{"messages": [{"role": "user", "content": text}]} for text in PROMPTS]
    return write(tmp_path / "chat.jsonl", [one | {"max_tokens": 8} for one in requests])


@pytest.fixture(scope="module")
def ours(any_redis, tiny, fair):
    with Fleet(any_redis, tiny) as fleet:
        fleet.start(draft=fair)
        yield "--redis-url", any_redis, "--namespace", fleet.namespace


def events(*chunks):
    lines = [json.dumps(chunk, ensure_ascii=False) for chunk in chunks] + ["[DONE]"]
    return 200, "".join(f"data: {line}\r\n\r\n" for line in lines)


CHUNKS = [
    {"choices": [{"delta": {"role": "assistant", "content": None}}]},
    *({"choices": [{"delta": {"content": piece}}]} for piece in PIECES),
    {"choices": [{"delta": {}, "finish_reason": "stop"}]},
    {"choices": [], "usage": {"prompt_tokens": 9, "completion_tokens": 6}},
]


@contextmanager
def stand_in(reply=lambda bodies: events(*CHUNKS)):
    """Yields a base URL, and the bodies that it is sent."""
    bodies = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.answer(200, json.dumps({"data": [{"id": "theirs"}]}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            bodies.append(body | {"path": self.path, "key": self.headers["Authorization"]})
            if answer := reply(bodies):
                self.answer(*answer)

        def answer(self, status, text):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(text.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}/v1", bodies
        finally:
            server.shutdown()


@pytest.mark.slow
def test_the_fleet_and_transformers_take_turns_and_agree(ours, chat, tiny):
    names = ["auto", "plain", "transformers", "transformers-assisted", "transformers-lookup"]
    options = "--concurrency", "1,4", "--target-threads", 1, "--target-device", "cpu"
    report = measure(chat, *ours, "--modes", ",".join(names), *options)
    alone = [turn for turn in report["turns"] if turn["concurrency"] == 1]
    assert [turn["contender"] for turn in alone] == [
        name for start in range(3) for name in names[start:] + names[:start]
    ]
    for turn in alone:
        (sample,) = turn["samples"]
        messages = [{"role": "user", "content": PROMPTS[turn["number"]]}]
        prompt = models.tokenizer_of(tiny).apply_chat_template(
            messages, add_generation_prompt=True, return_dict=False
        )
        assert sample["token_ids"] == models.stock_greedy(tiny, prompt, 8)
        assert sum(count for _, count in sample["arrivals"]) == len(sample["token_ids"])
    rows = {(row["contender"], row["concurrency"]): row for row in report["rows"]}
    assert list(rows) == [*((name, 1) for name in names), ("auto", 4), ("plain", 4)]
    assert (rows["auto", 4]["requests"], rows["auto", 4]["compared"]) == (4, 4)
    assert rows["plain", 1]["tokens_a_pass"] == rows["transformers", 1]["tokens_a_pass"] == 1
    assert rows["transformers-assisted", 1]["tokens_a_pass"] > 1
    assert not [line for line in report["cautions"] if "prompts" in line]
    assert report["peak_memory_bytes"]["transformers"] > 10**7
    assert report["machine"]["versions"]["torch"]


def test_a_forced_opening_is_not_taken_for_the_first_pass(ours, tmp_path):
    schema = {"type": "object", "properties": {"red": {"type": "string"}}, "required": ["red"]}
    request = {"prompt": "a", "max_tokens": 16, "response_format": as_format(schema)}
    file = write(tmp_path / "json.jsonl", [request])
    report = measure(file, *ours, "--modes", "jump-only,no-jump,plain")
    jumping, *others = report["rows"]
    (sample,) = report["turns"][0]["samples"]
    assert jumping["first_token_p50_s"] == sample["arrivals"][1][0]
    assert jumping["forced_share"] > 0
    assert [row["forced_share"] for row in others] == [0, 0]


def test_only_the_two_requests_of_a_prefix_trial_share_a_salt(ours, chat, monkeypatch):
    sent, send = [], Session.send
    monkeypatch.setattr(Session, "send", lambda self, body: sent.append(body) or send(self, body))
    report = measure(chat, *ours, "--requests", 1, "--prefix", 64)
    uses = Counter(body["cache_salt"] for body in sent)
    assert list(uses.values()) == [1, 1, 1, 1, 2, 2, 2]
    cold, repeated = (body["prompt_token_ids"] for body in sent[-2:])
    assert cold[:64] == repeated[:64]
    assert cold[64] != repeated[64]
    assert len(report["prefix_trials"]) == 3
    for trial in report["prefix_trials"]:
        assert trial["cold"]["prompt_tokens"] == trial["repeated"]["prompt_tokens"] == 64 + 16
        assert trial["cold"]["stats"]["cached_tokens"] == 0
    assert report["prefix"]["ratio"] > 0


def test_peers_get_their_own_fields_and_are_counted_by_their_usage(chat, monkeypatch):
    monkeypatch.setenv("PEER_KEY", "sesame")
    with stand_in() as (url, bodies):
        text = run(
            *(chat, "--modes", "", "--peer", f"a={url}", "--peer", f"b={url}/", "--json"),
            *("--peer-body", '{"cache_prompt": false}', "--peer-body", 'b={"model": "other"}'),
            *("--peer-key-env", "b=PEER_KEY", "--max-tokens", 7, "--requests", 4),
        )
    assert {(b["model"], b["key"], b["cache_prompt"], b["path"]) for b in bodies} == {
        ("theirs", None, False, "/v1/chat/completions"),
        ("other", "Bearer sesame", False, "/v1/chat/completions"),
    }
    timed = [b for b in bodies if b["model"] == "other"][1:]
    assert [b["messages"][0]["content"] for b in timed] == [*PROMPTS, PROMPTS[0]]
    assert {(b["max_tokens"], b["temperature"]) for b in timed} == {(7, 0)}
    assert "sesame" not in text
    (sample,) = json.loads(text)["turns"][0]["samples"]
    assert sample["text"] == "".join(PIECES)
    assert [count for _, count in sample["arrivals"]] == [1, 2, 2, 1]


def test_a_concurrency_is_that_many_requests_at_once(chat):
    everyone = threading.Barrier(4, timeout=60)

    def reply(bodies):
        if len(bodies) > 1:  # after the warm-up
            everyone.wait()
        return events(*CHUNKS)

    with stand_in(reply) as (url, _):
        options = "--concurrency", 4, "--requests", 8, "--repeats", 2
        (row,) = measure(chat, "--modes", "", "--peer", f"p={url}", *options)["rows"]
    assert (row["requests"], row["tokens"]) == (16, 96)


@pytest.mark.parametrize(
    ("failure", "cause"),
    [
        ((500, "out of \x1b[31m[bold]memory"), r"HTTP 500: out of \x1b[31m[bold]memory"),
        (events(*CHUNKS[:2]), "without a finish_reason"),
        (events(*CHUNKS[:-1]), "no usage"),
        (events({"error": {"message": "overloaded"}}), "overloaded"),
        ((200, "data: <html>\n\n"), "not a chunk"),
        (None, "disconnected"),
    ],
)
def test_a_peer_that_fails_is_dropped_and_the_rest_is_kept(failure, cause, chat, tmp_path):
    with (
        stand_in() as (good, _),
        stand_in(lambda bodies: failure if len(bodies) > 2 else events(*CHUNKS)) as (bad, _),
    ):
        peers = "--peer", f"good={good}", "--peer", f"bad={bad}"
        result = invoke(chat, "--modes", "", *peers, "--requests", 6, "--save", tmp_path / "run")
    assert isinstance(result.exception, FatalError)
    assert cause in str(result.exception)
    assert cause in result.stdout
    assert "bad was dropped" in result.stdout
    rows = json.loads((tmp_path / "run").read_text())["rows"]
    assert [(row["requests"], row["failed"]) for row in rows] == [(6, 0), (1, 3)]


def test_an_interrupted_run_keeps_what_it_measured(chat, tmp_path):
    file, is_over, saved_meanwhile = tmp_path / "run.json", threading.Event(), []

    def reply(bodies):
        if len(bodies) <= 3:
            return events(*CHUNKS)
        saved_meanwhile.append(json.loads(file.read_text()))
        os.kill(os.getpid(), signal.SIGTERM)
        is_over.wait(60)
        return None

    with stand_in(reply) as (url, _):
        with pytest.raises(Stopped):
            run(chat, "--modes", "", "--peer", f"p={url}", "--save", file)
        is_over.set()
    (meanwhile,) = saved_meanwhile
    for report in (meanwhile, measure("--load", file)):
        assert report["rows"][0]["requests"] == 2
        assert report["cautions"] == ["the run ended early"]


def test_saved_runs_are_drawn_together_and_take_another_baseline(chat, tmp_path):
    one, many, plot = tmp_path / "$one$.json", tmp_path / "many.json", tmp_path / "both.svg"
    with stand_in() as (url, _):
        peers = "--modes", "", "--peer", f"a={url}", "--peer", f"b={url}"
        table = run(chat, *peers, "--save", one)
        run(chat, *peers, "--concurrency", "1,2", "--save", many)
    assert run("--load", one) == table
    text = run("--load", one, "--load", many, "--baseline", "b", "--plot", plot)
    assert (text.count("Speed, against b"), text.count("Throughput, against b")) == (2, 1)
    for words in ("$one$", "decode rate", "many", "requests at once"):
        assert words in plot.read_text()


def test_the_shipped_workloads_are_valid():
    chat, records = (read_workload(name, None) for name in SHIPPED)
    assert {case.is_json for case in chat.cases} == {False}
    assert {case.is_json for case in records.cases} == {True}
    assert all(translate(validate_request(body).constraint()) for body in records.bodies)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ("--modes plane", "did you mean 'plain'"),
        ("--modes ,", "nothing to measure"),
        ("--requests 0", "needs --prefix"),
        ("--concurrency 1,0", "--concurrency should be"),
        ("--concurrency four", "--concurrency should be"),
        ("--timeout-s nan", "more than 0"),
        ("--baseline llama", "'llama' is not among"),
        ("--peer http://127.0.0.1:1", "NAME=URL"),
        ("--peer p=127.0.0.1:1", "should look like"),
        ("--peer plain=http://127.0.0.1:1", "is taken"),
        (f"{SOMEWHERE} --peer-body q={{}}", "'q' is not among"),
        (f"{SOMEWHERE} --peer-body p=[]", "a JSON object"),
        (f"{SOMEWHERE} --peer-key-env p=UNSET_KEY", "no such environment variable"),
        (f"{SOMEWHERE} --modes , --prefix 9", "measures the fleet"),
        ("json --modes transformers", "'shipment' sets response_format"),
        ("--modes transformers --concurrency 4", "one request at a time"),
        ("--modes transformers --target-model m.gguf", "cannot run the GGUF model m.gguf"),
        ("--modes transformers --target-lora adapter", "without the adapter"),
        ("--transformers-dtype int8", "should be one of"),
        ("--modes no-lookup --redis-url unix:///absent", "a fleet of its own"),
        ("absent.jsonl", "cannot read"),
        ("empty.jsonl", "holds no requests"),
        ("wrong.jsonl", "line 2: max_token: unknown field"),
        ("--save absent/run.json", "cannot write"),
        ("--save .", "not a plain file"),
        ("--plot run.txt", "must end in"),
        ("--load other.json", "not a saved benchmark"),
        ("", "install redis-server"),
    ],
)
def test_a_wrong_run_is_refused_before_it_starts(arguments, problem, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", "")
    write(tmp_path / "empty.jsonl", [])
    write(tmp_path / "wrong.jsonl", [{"prompt": "a"}, {"prompt": "a", "max_token": 1}])
    write(tmp_path / "other.json", [{"prompt": "a"}])
    with pytest.raises(FatalError, match=problem):
        run(*arguments.split())


def test_an_absent_fleet_or_peer_is_named(any_redis):
    with pytest.raises(FatalError, match="namespace nobody has no orchestrator"):
        run("--redis-url", any_redis, "--namespace", "nobody")
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"http://me:sesame@127.0.0.1:{deaf.getsockname()[1]}/v1"
        with pytest.raises(FatalError, match=r"cannot use the peer p at http://127\.0\.0\.1"):
            run("--peer", f"p={url}")


def test_a_named_salt_is_shared_only_within_one_contender_and_run(ours, tmp_path, monkeypatch):
    sent, send = [], Session.send
    monkeypatch.setattr(Session, "send", lambda self, body: sent.append(body) or send(self, body))
    lines = [{"prompt": "a"}, {"prompt": "a"}, {"prompt": "a", "cache_salt": "its"}]
    file = write(tmp_path / "salted.jsonl", lines)
    for _ in range(2):
        report = measure(file, *ours, "--cache-salt", "all", "--max-tokens", 1)
    uses = Counter(body["cache_salt"] for body in sent if body["prompt"] == "a")
    assert sorted(uses.values()) == [1] * 4 + [2] * 4
    assert any("cache_salt" in line for line in report["cautions"])


def test_a_peer_gets_a_new_salt_each_time_unless_it_refuses_the_field(chat):
    def strictly(bodies):
        return (400, "unknown field") if "cache_salt" in bodies[-1] else events(*CHUNKS)

    with stand_in() as (taking, taken), stand_in(strictly) as (strict, refused):
        report = measure(chat, "--modes", "", "--peer", f"a={taking}", "--peer", f"b={strict}")
    assert len({body["cache_salt"] for body in taken}) == len(taken) == 4
    assert ["cache_salt" in body for body in refused] == [True] + [False] * 4
    assert [line[:9] for line in report["cautions"] if "cache_salt" in line] == ["b refuses"]
