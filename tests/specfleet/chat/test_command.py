"""`specfleet chat` in a terminal and through a pipe."""

import os
import subprocess
import sys
import uuid

import psutil
import pytest

from tests.support.command import alive
from tests.support.fleet import PATIENCE_S, wait_until
from tests.support.played import START, Played, error, events_of
from tests.support.terminal import Terminal

pytestmark = pytest.mark.slow

UP, LEFT, CTRL_C, CTRL_D = "\x1b[A", "\x1b[D", "\x03", "\x04"
FULL = error("too_large") | {"field": "", "limit": "context"}


@pytest.fixture
def fleet(any_redis, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    fleet = Played(any_redis, f"test-{uuid.uuid4().hex[:8]}")
    fleet.chat = ["chat", "--redis-url", any_redis, "--namespace", fleet.namespace]
    with fleet.redis:
        yield fleet


def reply(fleet, *events):
    """Answers the next request, and gives the texts of its messages."""
    request = fleet.request()
    fleet.write(request["id"], *events)
    return [message["content"] for message in request["messages"]]


def says(text, **more):
    return events_of({"text": text}, **more)


def piped(fleet, *arguments):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen([sys.executable, "-m", "specfleet", *fleet.chat, *arguments], **pipes)


def test_a_conversation_with_editing_and_history(fleet, tmp_path):
    with Terminal(*fleet.chat, "--system", "Be brief.") as terminal:
        terminal.type(f"Hllo é{LEFT * 5}e\r")
        events = events_of({"reasoning": "Hm."}, {"text": "**Hi"}, {"text": "** you"})
        events[-1]["stats"] = '{"target_passes": 2}'
        assert reply(fleet, *events) == ["Be brief.", "Hello é"]
        assert "> Hello é\nHm.\n\nHi you\n3 tokens" in terminal.see("1.5 a pass")
        assert terminal.screen.text("bold").endswith("Hi")
        assert "Hm.\n\n\n3 tokens" in terminal.screen.text("blink")

        terminal.type("one\x1b\rtwo \x1b[200~three\nfour\x1b[201~\r")
        assert reply(fleet, *says("ok"))[1:] == ["Hello é", "**Hi** you", "one\ntwo three\nfour"]
        terminal.see("ok\n")
        terminal.type("/clear\r")
        terminal.see("forgot")
        terminal.type("/etc is what?\r")
        assert reply(fleet, *says("cut", finish_reason="length")) == ["Be brief.", "/etc is what?"]
        terminal.see("cut short")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    assert (tmp_path / "specfleet/chat_history").stat().st_mode & 0o077 == 0
    with Terminal(*fleet.chat) as terminal:
        terminal.type(UP)
        terminal.see("> /etc is what?")


def test_ctrl_c_stops_an_answer_and_an_error_leaves_no_turn(fleet, tmp_path):
    with Terminal(*fleet.chat, "Count", "--no-history", "--no-think", "--seed", "4") as terminal:
        request = fleet.request()
        assert (request["seed"], request["chat_template_kwargs"]) == (4, {"enable_thinking": False})
        fleet.write(request["id"], *says("1, 2")[:-1])
        terminal.see("1, 2")  # before the answer has ended
        terminal.child.send(CTRL_C)
        terminal.see("1, 2\n1 token, stopped")
        wait_until(lambda: fleet.cancelled() == {request["id"]})

        terminal.type("never sent")
        terminal.see("never sent")
        terminal.child.send(CTRL_C)
        terminal.type("Fail\r")
        assert reply(fleet, *says("half")[:-1], error("internal")) == ["Count", "1, 2", "Fail"]
        terminal.see("error: why (internal)")
        terminal.type("Unanswered\r")
        request = fleet.request()
        terminal.child.send(CTRL_C)
        terminal.see("0 tokens, stopped")
        wait_until(lambda: request["id"] in fleet.cancelled())
        terminal.type("More\r")
        assert reply(fleet, *says("3!")) == ["Count", "1, 2", "More"]
        terminal.see("3!")
        terminal.type("/exit\r")
        assert terminal.exit_code() == 0
    assert not (tmp_path / "specfleet").exists()


def test_each_piped_line_is_answered_as_it_comes_and_a_full_context_forgets_the_oldest(fleet):
    with piped(fleet) as chat:
        chat.stdin.write("\ufeffé\r\n\r\n".encode())
        chat.stdin.flush()
        assert reply(fleet, *events_of({"reasoning": "Hm."}, {"text": "**A**"})) == ["é"]
        assert chat.stdout.readline() == b"**A**\n"
        chat.stdin.write(b"b\nc\nd\ne\n")
        chat.stdin.flush()
        assert reply(fleet, *says("B")) == ["é", "**A**", "b"]
        assert reply(fleet, FULL) == ["é", "**A**", "b", "B", "c"]
        assert reply(fleet, *says("C")) == ["b", "B", "c"]
        assert [reply(fleet, FULL) for _ in range(3)][1:] == [["c", "C", "d"], ["d"]]
        out, errors = chat.communicate(timeout=PATIENCE_S)
    assert (out, chat.returncode) == (b"B\nC\n", 1)
    assert b"forgot the oldest turns" in errors
    assert errors.endswith(b"error: why (too_large)\n")


def test_piped_input_joins_a_first_message(fleet):
    with piped(fleet, "Sum up:") as chat:
        chat.stdin.write(b"a\nb\n")
        chat.stdin.close()
        assert reply(fleet, *says("ab")) == ["Sum up:\n\na\nb\n"]
        assert (chat.stdout.read(), chat.wait()) == (b"ab\n", 0)


def test_a_signal_ends_a_chat_that_waits_for_its_pipe(fleet):
    with piped(fleet) as chat:
        chat.stdin.write(b"a\n")
        chat.stdin.flush()
        reply(fleet, START, *says("A")[1:])
        assert chat.stdout.readline() == b"A\n"
        chat.terminate()
        assert chat.wait(PATIENCE_S) == 143


@pytest.mark.parametrize(
    ("arguments", "given", "cause"),
    [(["--temperature", "9"], b"a", b"temperature"), ([], b"caf\xe9\n", b"is not utf-8")],
)
def test_bad_input_is_named_and_nothing_is_sent(fleet, arguments, given, cause):
    with piped(fleet, *arguments) as chat:
        _, errors = chat.communicate(given, PATIENCE_S)
    assert (chat.returncode, cause in errors.splitlines()[-1]) == (1, True)
    assert not fleet.redis.exists(f"{fleet.namespace}:requests")


def test_a_private_fleet_outlives_ctrl_c_and_ends_with_the_chat(roomy, tmp_path):
    model = ["--target-model", roomy, "--target-device", "cpu", "--drafts", "0"]
    variables = {"XDG_STATE_HOME": os.fspath(tmp_path)}
    with Terminal("chat", *model, "--max-tokens", "4", "--seed", "1", **variables) as terminal:
        terminal.type(CTRL_C)
        children = psutil.Process(terminal.child.pid).children(recursive=True)
        terminal.until(lambda text: text.endswith(">\n>"))
        terminal.type("red\r")
        terminal.see("a pass")
        terminal.type(CTRL_D)
        assert terminal.exit_code() == 0
    assert children
    wait_until(lambda: not alive(children))
