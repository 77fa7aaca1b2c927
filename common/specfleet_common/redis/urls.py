"""Reads a Redis URL, and keeps its secrets out of messages."""

from dataclasses import dataclass, field
from typing import Any, Self
from urllib.parse import unquote, urlsplit

from redis.asyncio import Connection
from redis.asyncio.connection import AbstractConnection, parse_url

from specfleet_common.errors import FatalError

Address = tuple[str, int]

_SENTINEL_PORT = 26379
_PLAIN_FORM = "redis://[user:password@]host:port/db"
_SENTINEL_FORM = "redis+sentinel://[user:password@]host:port[,host:port]/name[/db]"


@dataclass(frozen=True)
class RedisUrl:
    """What a URL says: how to connect, and either to which server or through which Sentinels."""

    connection_class: type[AbstractConnection]
    options: dict[str, Any] = field(repr=False)  # of redis-py's connections
    sentinels: tuple[Address, ...] = ()
    name: str = ""  # by which the Sentinels know the primary
    sentinel_login: dict[str, Any] = field(default_factory=dict, repr=False)

    @classmethod
    def parse(cls, url: str) -> Self:
        has_sentinels = url.partition("://")[0].endswith("+sentinel")
        try:
            parsed = cls._parse_sentinel(url) if has_sentinels else cls._parse_plain(url)
            parsed.connection_class(**parsed.options)  # refuses an unknown option
        except (ValueError, TypeError):
            # The parser's message may quote the password.
            raise FatalError(
                "wrong setting redis_url: should look like "
                f"{_SENTINEL_FORM if has_sentinels else _PLAIN_FORM}, "
                "with special characters percent-encoded"
            ) from None
        return parsed

    @classmethod
    def _parse_plain(cls, url: str) -> Self:
        options: dict[str, Any] = dict(parse_url(url))
        # The size of the pool and the shape of replies are ours to choose.
        for name in ("max_connections", "timeout", "protocol", "decode_responses"):
            options.pop(name, None)
        return cls(options.pop("connection_class", Connection), options)

    @classmethod
    def _parse_sentinel(cls, url: str) -> Self:
        scheme, netloc, path, query = _split(url)
        login, at, hosts = netloc.rpartition("@")
        name, _, db = path.removeprefix("/").partition("/")
        if not name or "@" in path or "#" in url or not (db.isdecimal() or not db):
            raise ValueError
        plain = cls._parse_plain(f"{scheme.removesuffix('+sentinel')}://{login}{at}/{db}?{query}")
        sentinel_login = {
            part: plain.options.pop(f"sentinel_{part}")
            for part in ("username", "password")
            if f"sentinel_{part}" in plain.options
        }
        sentinels = tuple(map(_address, hosts.split(",")))
        return cls(plain.connection_class, plain.options, sentinels, unquote(name), sentinel_login)


def without_secrets(url: str) -> str:
    scheme, netloc, path, _ = _split(url)
    if url.count("@") > netloc.count("@"):  # a password with a bare / ? or # in it
        return f"{scheme}://(hidden)"
    return f"{scheme}://{netloc.rpartition('@')[2]}{path}"


def _split(url: str) -> tuple[str, str, str, str]:
    """Gives the scheme, hosts, path and query. `urlsplit` refuses a list with an IPv6 host."""
    scheme, _, rest = url.partition("#")[0].partition("://")
    rest, _, query = rest.partition("?")
    netloc, slash, path = rest.partition("/")
    return scheme, netloc, slash + path, query


def _address(text: str) -> Address:
    parts = urlsplit(f"//{text.strip()}")
    if not parts.hostname:
        raise ValueError
    return parts.hostname, parts.port or _SENTINEL_PORT
