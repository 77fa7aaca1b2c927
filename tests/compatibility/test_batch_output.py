"""A batch that a release began, and that was killed with answers written, shelved and running."""

import json
import shutil
import subprocess

import pytest

from tests.compatibility.checks import assert_holds
from tests.compatibility.releases import SPECFLEET
from tests.support.fleet import wait_until

KEPT = {"written", "written-openai", "after-the-failure", "shelved", "shelved-openai", "twin"}
# The fleet is asked for these. The two lines that are unreadable never reach it.
MISSING = ["failed", "slow", "running", "unsent", "unsent-openai"]
SOME_FAILED = 3


def label_of(record):
    return record.get("custom_id", record["id"])


def lasting_part(record):
    """Without timings, or the wording of an error."""
    if "custom_id" not in record:
        return {name: record[name] for name in record.keys() - {"stats", "message"}}
    if record["error"]:
        # A release filled both, where OpenAI's format has only the response.
        body = {"error": {"code": record["error"]["code"]}}
        return record | {"response": record["response"] | {"body": body}, "error": None}
    body = record["response"]["body"]
    body = {name: body[name] for name in ("id", "model", "choices")}
    return record | {"response": record["response"] | {"body": body}}


@pytest.mark.parametrize("fleet_kept_them", [True, False])
def test_a_rerun_keeps_the_answers_and_asks_only_for_the_rest(
    release, fleet_on, real_redis, tmp_path, fleet_kept_them
):
    def num_sent():
        return fleet.redis.xinfo_stream(f"{fleet.namespace}:requests:batch")["entries-added"]

    shutil.unpack_archive(release.folder / "batch/killed.zip", tmp_path)
    output = tmp_path / "out.jsonl"
    assert b"shelved" not in output.read_bytes()
    with fleet_on(release.read("batch/redis.json") if fleet_kept_them else {}) as fleet:
        wait_until(fleet.start().fleet)
        before = num_sent()
        flags = ["--redis-url", real_redis, "--namespace", fleet.namespace]
        command = [*SPECFLEET, "batch", tmp_path / "in.jsonl", "-o", output, *flags]
        assert subprocess.run(command).returncode == SOME_FAILED
        assert num_sent() - before == len(MISSING)
        # Its own ids found the requests that it had left there, and it cleared them away.
        assert fleet.redis.keys(f"{fleet.namespace}:results:*") == []

    released = (release.folder / "batch/completed.jsonl").read_bytes().splitlines()
    for line, released_line in zip(output.read_bytes().splitlines(), released, strict=True):
        if label_of(record := json.loads(released_line)) in KEPT:
            assert line == released_line
        else:
            assert_holds(json.loads(line), lasting_part(record), label_of(record))
    assert sorted(file.name for file in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]
