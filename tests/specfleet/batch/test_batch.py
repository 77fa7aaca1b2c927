"""`specfleet batch`, in this process where it can be."""

import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import typer
from openai.types.chat import ChatCompletion
from structlog.testing import capture_logs

from specfleet.batch.progress import BatchProgress
from specfleet.cli import flags
from specfleet.cli.batch import batch
from specfleet.client.session import Session
from specfleet_common.errors import FatalError
from specfleet_common.protocol.request import validate_request
from specfleet_common.redis.registry import Registry
from tests.support.fleet import Fleet, wait_until

app = typer.Typer(pretty_exceptions_enable=False)
app.command()(batch)


def ask(n, **fields):
    return {"prompt": f"red {n}", "max_tokens": 4, "ignore_eos": True} | fields


def chat(custom_id, **body):
    body = {"messages": [{"role": "user", "content": "red"}], "max_tokens": 4} | body
    return {"custom_id": custom_id, "method": "POST", "url": "/v1/chat/completions", "body": body}


class BatchCommand:
    """The command, with its two files and the fleet that it is pointed at."""

    def __init__(self, folder, url, fleet):
        self.input, self.output = folder / "in.jsonl", folder / "out.jsonl"
        self.fleet = fleet
        self.flags = ["--redis-url", url, "--namespace", fleet.namespace]

    def write(self, lines):
        texts = (line if isinstance(line, str) else json.dumps(line) for line in lines)
        self.input.write_text("\n".join(texts) + "\n")
        return self

    def arguments(self, *more):
        return [str(item) for item in (self.input, "-o", self.output, *self.flags, *more)]

    def run(self, *more):
        return app(self.arguments(*more), standalone_mode=False) or 0

    def spawn(self, *more, **options):
        command = [sys.executable, "-m", "specfleet", "batch", *self.arguments(*more)]
        return subprocess.Popen(command, **options)

    def records(self):
        return [json.loads(line) for line in self.output.read_text().splitlines()]

    def num_sent(self):
        if not self.fleet.redis.exists(key := f"{self.fleet.namespace}:requests:batch"):
            return 0
        return self.fleet.redis.xinfo_stream(key)["entries-added"]

    def num_queued(self):
        return self.fleet.redis.xlen(f"{self.fleet.namespace}:requests:batch")


@pytest.fixture(scope="module")
def fleet(real_redis, roomy):
    with Fleet(real_redis, roomy, drain_s=0) as fleet:
        yield fleet.start()


@pytest.fixture
def job(tmp_path, real_redis, fleet, monkeypatch):
    monkeypatch.setattr(flags, "configure_logging", lambda *_: None)
    return BatchCommand(tmp_path, real_redis, fleet)


def test_each_line_gets_its_own_record_in_order_and_bad_ones_name_their_line(job):
    lines = [
        ask(0, id="a b", seed=1, metadata={"row": 1}),
        '{"prompt": "cut',
        "",
        ask(1, id="a b", seed=2.0),
        ask(2, id=7, max_token=1),
        ask(3, model="other"),
        "[1]",
        ask(4),
        ask(4),
    ]
    assert job.write(lines).run() == 3
    records = job.records()
    assert [record["line"] for record in records] == [1, 2, 4, 5, 6, 7, 8, 9]
    assert [records[n]["id"] for n in (0, 2, 3)] == ["a b", "a b", 7]
    assert records[0]["metadata"] == {"row": 1}
    assert records[2]["token_ids"] == job.fleet.generate(**ask(1, seed=2))["token_ids"]
    assert [record["message"][:22] for record in records if record["type"] == "error"] == [
        "line 2: is not JSON: U",
        "line 5: max_token: unk",
        "line 6: model: this fl",
        "line 7: should be an o",
    ]
    assert records[-1]["seed"] != records[-2]["seed"]
    assert sorted(path.name for path in job.output.parent.iterdir()) == ["in.jsonl", "out.jsonl"]
    assert job.fleet.redis.keys(f"{job.fleet.namespace}:results:batch-*") == []


def test_a_number_given_as_text_is_read_as_in_a_flat_entry(job):
    texts = {"max_tokens": "3", "temperature": " 0.5", "seed": "7", "prompt": "12"}
    lines = [texts | {"id": "007"}, ask(1, max_tokens="many"), chat("a", n="2", max_tokens="1")]
    lines.append({"url": "/v1/completions", "body": texts | {"logprobs": "1"}})
    assert job.write(lines).run() == 3
    ours, refused, openai, scored = job.records()
    flat = job.fleet.result(job.fleet.add(**texts))
    assert (ours["id"], ours["seed"], ours["token_ids"]) == ("007", 7, flat["token_ids"])
    assert refused["message"].startswith("line 2: max_tokens: ")
    assert len(openai["response"]["body"]["choices"]) == 2
    assert scored["response"]["body"]["choices"][0]["logprobs"]["tokens"]


def test_the_closing_line_names_the_first_failure_in_every_run(job):
    job.write([ask(0), "oops", ask(2, model="other"), "[1]"])
    for _ in range(2):
        with capture_logs() as logs:
            assert job.run() == 3
        closing = next(log for log in logs if log["event"] == "done" and "failed" in log)
        assert closing["failed"] == 3
        assert closing["first_failure"].startswith("line 2: is not JSON")


def test_lines_in_another_encoding_need_it_named(job):
    job.input.write_text(json.dumps(ask(0, id="é"), ensure_ascii=False), "cp1252")
    assert job.run() == 3
    assert "--encoding" in job.records()[0]["message"]
    assert (job.run("--encoding", "cp1252"), job.records()[0]["id"]) == (0, "é")


@pytest.mark.slow
def test_a_tables_rows_get_the_answers_that_the_fleet_gives_their_prompts(job, tmp_path):
    job.input, job.output = tmp_path / "in.csv", tmp_path / "out.csv"
    job.input.write_text("id,word\n007,red\n008,green\n")
    schema = {"properties": {"n": {"type": "integer", "minimum": -9, "maximum": -1}}}
    schema |= {"type": "object", "required": ["n"]}
    (file := tmp_path / "s.json").write_text(json.dumps(schema))
    assert job.run("--template", "a {word}", "--schema", file, "--temperature", "0") == 0
    expected = "id,word,n,error\n"
    for label, word in [("007", "red"), ("008", "green")]:
        answer = job.fleet.generate(
            messages=[{"role": "user", "content": f"a {word}"}],
            response_format={"type": "json_schema", "json_schema": {"schema": schema}},
            temperature=0,
        )
        expected += f"{label},{word},{json.loads(answer['text'])['n']},\n"
    assert job.output.read_text() == expected


def test_an_openai_line_gets_an_origin_for_each_token(job):
    assert job.write([chat("a", return_origins=True, ignore_eos=True)]).run() == 0
    (record,) = job.records()
    assert len(record["response"]["body"]["choices"][0]["origins"]) == 4


def test_openai_lines_get_openai_records_and_a_schema_applies_to_all(job, tmp_path):
    (schema := tmp_path / "s.json").write_text('{"enum": [1, 2]}')
    lines = ["oops", chat("a", n=2), chat("b", model="gpt-4o"), chat("c") | {"url": "/v1/x"}]
    assert job.write(lines).run("--schema", schema) == 3
    records = job.records()
    assert [record["custom_id"] for record in records] == [None, "a", "b", "c"]
    assert [record["response"]["status_code"] for record in records] == [400, 200, 404, 400]
    assert [record["error"] for record in records] == [None] * 4  # it is for other than HTTP
    assert records[3]["response"]["body"]["error"]["message"].startswith("line 4: url: ")
    choices = ChatCompletion.model_validate(records[1]["response"]["body"]).choices
    assert [json.loads(choice.message.content) in (1, 2) for choice in choices] == [True, True]
    before = job.num_sent()
    assert job.run("--schema", schema) == 3
    assert (job.records(), job.num_sent()) == (records, before + 1)


@pytest.mark.slow
def test_a_line_of_either_form_takes_a_prediction(job):
    fields = {"prediction": {"type": "content", "content": "red"}, "regex": "red"}
    assert job.write([ask(1, **fields)]).run() == 0
    (ours,) = job.records()
    job.output.unlink()
    assert job.write([chat("a", **fields)]).run() == 0
    for usage in (ours["usage"], job.records()[0]["response"]["body"]["usage"]):
        assert usage["completion_tokens_details"]["accepted_prediction_tokens"] > 0


@pytest.mark.slow
@pytest.mark.parametrize("is_known", [True, False])
def test_openai_lines_send_newer_fields_only_to_a_fleet_that_knows_them(job, monkeypatch, is_known):
    sent = []
    members, send = Registry.members, Session.send

    async def of_that_release(registry):
        knows = dict.fromkeys(("knows_store", "knows_prediction"), is_known)
        return [member.model_copy(update=knows) for member in await members(registry)]

    async def note(session, request, **options):
        sent.append(request)
        return await send(session, request, **options)

    monkeypatch.setattr(Registry, "members", of_that_release)
    monkeypatch.setattr(Session, "send", note)
    assert job.write([chat("a", prediction="red", store=False)]).run() == 0
    (request,) = sent
    assert ("prediction" in request, "store" in request) == (is_known, is_known)
    assert not validate_request(request).is_stored


def test_a_file_cut_at_any_byte_is_completed_with_only_the_missing_lines(job):
    job.write([ask(n, seed=n) for n in range(3)]).run()
    whole, texts = job.output.read_bytes(), [record["text"] for record in job.records()]
    first = whole.index(b"\n")
    for size, num_missing in [(3, 3), (40, 3), (first, 2), (first + 30, 2), (len(whole), 0)]:
        job.output.write_bytes(whole[:size])
        before = job.num_sent()
        assert job.run() == 0
        assert [record["text"] for record in job.records()] == texts
        assert job.num_sent() - before == num_missing


def test_a_finished_batch_starts_no_private_fleet(job, roomy, monkeypatch):
    job.write([ask(0), "oops"]).run()
    saved = job.output.read_bytes()
    monkeypatch.delattr("specfleet.batch.run.local_fleet")
    job.flags = ["--target-model", roomy]
    assert (job.run(), job.output.read_bytes()) == (3, saved)


def test_a_mended_or_new_line_is_the_only_one_to_run(job):
    job.write([ask(0), "oops", ask(2)]).run()
    old, before = job.records(), job.num_sent()
    assert job.write([ask(0), ask(1), ask(9), ask(2)]).run() == 0
    new = job.records()
    assert (new[0], new[3], job.num_sent()) == (old[0], old[2] | {"line": 4}, before + 2)


def test_a_line_that_failed_in_passing_runs_again(job):
    job.write([ask(0), ask(1)]).run()
    first, second = job.records()
    failed = {key: first[key] for key in ("line", "id", "digest")}
    failed |= {"type": "error", "code": "unavailable", "retryable": True, "message": "line 1: x"}
    job.output.write_text(f"{json.dumps(failed)}\n{json.dumps(second)}\n")
    assert job.run() == 0
    assert (job.records()[0]["type"], job.records()[1]) == ("done", second)


@pytest.mark.parametrize("change", ["line", "flag", "model"])
def test_answers_that_no_longer_apply_are_dropped_only_on_request(job, change):
    job.write([ask(0, temperature=1), ask(1)]).run()
    old = job.records()
    more = ["--temperature", "0"] if change == "flag" else []
    if change == "line":
        job.write([ask(0, temperature=1), ask(2)])
    if change == "model":
        job.output.write_text(f"{json.dumps(old[0])}\n{json.dumps(old[1] | {'model': 'x'})}\n")
    saved = job.output.read_bytes()
    with pytest.raises(FatalError, match=r"left as it is.*--drop-stale"):
        job.run(*more)
    assert job.output.read_bytes() == saved
    assert job.run(*more, "--drop-stale") == 0
    assert [new == was for new, was in zip(job.records(), old, strict=True)] == [True, False]


@pytest.mark.parametrize(
    "content",
    [
        b"notes",
        b'{"line": 1, "id": "a"}',
        b'{"id": "batch_req_1", "custom_id": "a", "response": null, "error": null}\n',
        b"\x00\xff\n",
    ],
)
def test_an_unrelated_file_is_never_changed(job, content):
    job.write([ask(0)]).output.write_bytes(content)
    with pytest.raises(FatalError, match="line 1 is not one that specfleet batch wrote"):
        job.run("--drop-stale")
    assert job.output.read_bytes() == content
    assert len(list(job.output.parent.iterdir())) == 2


def test_the_input_is_not_its_own_output(job):
    job.write([ask(0)]).output.symlink_to(job.input)
    with pytest.raises(FatalError, match="is the input itself"):
        job.run()


def test_a_wrong_schema_stops_the_batch_before_it_starts(job, tmp_path):
    (schema := tmp_path / "s.json").write_text('{"properties": {"x": "y"}}')
    with pytest.raises(FatalError, match="#/properties/x"):
        job.write([ask(0)]).run("--schema", schema)
    assert not job.output.exists()


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_answers_behind_a_slow_line_go_on_and_outlive_a_kill(job, number):
    fleet, before = job.fleet, job.num_sent()
    endless = ask("slow", max_tokens=90_000, timeout_s=600)
    with job.write([endless, *map(ask, range(12))]).spawn("--window", "3") as process:
        results = f"{fleet.namespace}:results:batch-*"
        wait_until(lambda: job.num_sent() == before + 13 and len(fleet.redis.keys(results)) == 1)
        wait_until(lambda: job.num_queued() == 1 and len(fleet.redis.keys(results)) == 1)
        with pytest.raises(FatalError, match="another batch is writing"):
            job.run()
        process.send_signal(number)
        assert process.wait() in (-number, 128 + number)
    (key,) = fleet.redis.keys(results)
    if number == signal.SIGKILL:
        fleet.cancel(key.rpartition(":")[2])
    assert fleet.result(key.rpartition(":")[2])["finish_reason"] == "cancelled"
    fleet.redis.delete(key)
    assert job.write([ask("quick"), *map(ask, range(12))]).run() == 0
    assert [record["line"] for record in job.records()] == list(range(1, 14))
    assert job.num_sent() == before + 14


def test_the_window_is_bounded_and_a_rerun_takes_over_what_a_killed_run_sent(job):
    job.write([ask(n) for n in range(10)])
    with job.fleet.target.frozen(), job.spawn("--window", "4") as process:
        wait_until(lambda: job.num_queued() == 4)
        process.kill()
        process.wait()
        assert job.num_queued() == 4
    wait_until(lambda: job.num_queued() == 0)
    keys = job.fleet.redis.keys(f"{job.fleet.namespace}:results:batch-*")
    seeds = {int(job.fleet.redis.xrange(key)[0][1]["seed"]) for key in keys}
    job.fleet.redis.delete(keys[0])  # as if it had expired
    assert job.run() == 0
    assert len(seeds & {record["seed"] for record in job.records()}) == 3
    assert len(job.records()) == 10


def test_it_works_between_pipes(job):
    job.input = job.output = Path("-")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with job.spawn("--max-tokens", "2", **pipes) as process:
        out, _ = process.communicate('{"prompt": "é", "ignore_eos": true}'.encode("utf-16"))
    assert (process.returncode, len(json.loads(out)["token_ids"])) == (0, 2)


@pytest.mark.parametrize("damage", [lambda data: data + data, lambda data: data + b"my note"])
def test_what_a_user_added_to_the_output_is_not_cut(job, damage):
    job.write([ask(0), ask(1)]).run()
    job.output.write_bytes(content := damage(job.output.read_bytes()))
    with pytest.raises(FatalError, match="is left as it is"):
        job.run()
    assert job.output.read_bytes() == content


def test_a_batch_goes_on_beside_a_chat_that_never_pauses_and_says_what_slows_it(job, monkeypatch):
    said = []
    monkeypatch.setattr("specfleet.batch.run._TICK_S", 0.002)
    monkeypatch.setattr(BatchProgress, "warn", lambda _, message, **__: said.append(message))
    endless = {"prompt": "red", "ignore_eos": True}
    other = {"json": json.dumps(endless | {"id": "other-batch"})}
    job.fleet.redis.xadd(f"{job.fleet.namespace}:requests:batch", other)
    talk = job.fleet.send(**endless)
    try:
        assert job.write([ask(n, max_tokens=24) for n in range(3)]).run("--tenant", "night") == 0
    finally:
        for request_id in (talk, "other-batch"):
            job.fleet.cancel(request_id)
            assert job.fleet.result(request_id)["finish_reason"] == "cancelled"
    assert [record["type"] for record in job.records()] == ["done"] * 3
    both = "interactive requests go first (1 now), and other bulk requests are queued too (1 now)"
    assert f"waiting for room: {both}" in said
