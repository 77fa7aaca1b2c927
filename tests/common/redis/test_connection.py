"""What a URL may say, and what a user is told of a server that will not do."""

from contextlib import ExitStack

import pytest
from redis.asyncio import Connection, SSLConnection

from chaos.servers import Server
from specfleet_common.errors import FatalError
from specfleet_common.redis.connection import connect
from specfleet_common.redis.quick_commands import QuickCommands
from specfleet_common.redis.urls import RedisUrl, without_secrets
from specfleet_common.settings import client_settings


async def open_and_write(url):
    async with connect(client_settings(redis_url=url)) as streams:
        await streams.redis.set("written", 1)


def test_a_sentinel_url_gives_hosts_name_database_and_both_logins():
    text = "rediss+sentinel://me:p%40ss@a:1,b,[::1]:3/my%20fleet/2?sentinel_password=s"
    url = RedisUrl.parse(text)
    assert url.sentinels == (("a", 1), ("b", 26379), ("::1", 3))
    assert (url.name, url.connection_class) == ("my fleet", SSLConnection)
    assert url.options == {"username": "me", "password": "p@ss", "db": 2}
    assert url.sentinel_login == {"password": "s"}
    assert without_secrets(text) == "rediss+sentinel://a:1,b,[::1]:3/my%20fleet/2"
    assert RedisUrl.parse("redis+sentinel://a/name").connection_class is Connection


@pytest.mark.parametrize(
    "rest", ["a:1", "a:1/", "/name", "a:1,/name", "a:x/name", "a/name/x", "a/name?what=1"]
)
@pytest.mark.parametrize("login", ["", ":hunter2@", ":hun/ter2@"])
def test_a_wrong_sentinel_url_is_refused_with_the_right_form(login, rest):
    with pytest.raises(FatalError, match=r"should look like redis\+sentinel://") as caught:
        RedisUrl.parse(f"redis+sentinel://{login}{rest}")
    assert "ter2" not in str(caught.value)


@pytest.fixture(scope="module")
def watched(real_redis, tmp_path_factory):
    """A primary and its one Sentinel."""
    with ExitStack() as stack:
        primary = Server(tmp_path_factory.mktemp("primary"), ['save ""'])
        watch = f"sentinel monitor fleet 127.0.0.1 {primary.port} 1"
        stack.callback(primary.kill)
        primary.start()
        sentinel = Server(tmp_path_factory.mktemp("sentinel"), [watch])
        stack.callback(sentinel.kill)
        sentinel.start("--sentinel")
        yield primary, sentinel


async def test_one_sentinel_that_answers_is_enough(watched):
    primary, sentinel = watched
    hosts = f"127.0.0.1:{primary.port},127.0.0.1:{sentinel.port}"
    await open_and_write(f"redis+sentinel://{hosts}/fleet")
    assert primary.redis.get("written") == "1"


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("redis+sentinel://127.0.0.1:{sentinel}/other", "monitors nothing named 'other'"),
        ("redis+sentinel://127.0.0.1:{primary}/fleet", "is not a Sentinel"),
        ("redis://127.0.0.1:{sentinel}", r"is a Sentinel; write redis\+sentinel://"),
    ],
)
async def test_a_mix_up_of_servers_or_names_is_named(watched, url, cause):
    primary, sentinel = watched
    with pytest.raises(FatalError, match=cause):
        await open_and_write(url.format(primary=primary.port, sentinel=sentinel.port))


async def test_redis_6_is_refused_by_its_version(real_redis, monkeypatch):
    async def say_hello(*_):
        return [b"server", b"redis", b"version", b"6.2.6", b"mode", b"standalone"]

    monkeypatch.setattr(QuickCommands, "run", say_hello)
    with pytest.raises(FatalError, match=r"needs Redis 7 or later.* is Redis 6\.2\.6"):
        await open_and_write(real_redis)
