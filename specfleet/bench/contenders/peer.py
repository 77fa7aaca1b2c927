"""Any server of OpenAI's API as a contender."""

import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from itertools import accumulate, pairwise
from typing import Any
from urllib.parse import urlsplit

import httpx
from pydantic import BaseModel, ValidationError

from specfleet.bench.contenders.base import AnswerError
from specfleet.bench.contenders.salts import Salts
from specfleet.bench.plan import FLEET_FIELDS, PeerSpec
from specfleet.bench.record import Sample
from specfleet.bench.workload import Body
from specfleet_common.errors import FatalError, first_line
from specfleet_common.redis.connection import without_secrets

_CONNECT_S = 10
_SHOWN = 300  # characters of a server's complaint


class _RefusedError(AnswerError):
    """The server found fault with the body, as some do with a field that they do not know."""


class _Delta(BaseModel):
    """The new text of a chat chunk, under any of the names that servers use."""

    content: str | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None


class _Choice(BaseModel):
    """A chunk's part for one choice."""

    text: str | None = None
    delta: _Delta = _Delta()
    finish_reason: str | None = None


class _PromptDetails(BaseModel):
    """How much of the prompt the server had cached."""

    cached_tokens: int | None = None


class _Usage(BaseModel):
    """The token counts of a whole answer."""

    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Timings(BaseModel):
    """The draft counts that llama.cpp adds."""

    draft_n: int = 0
    draft_n_accepted: int = 0


class _Chunk(BaseModel):
    """One event of a streamed answer, as far as the benchmark reads it."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    timings: _Timings | None = None
    system_fingerprint: str | None = None
    error: Any = None


class PeerContender:
    """Another server, asked through OpenAI's streaming API."""

    def __init__(self, spec: PeerSpec, client: httpx.AsyncClient) -> None:
        self._spec = spec
        self._client = client
        self.settings: dict[str, Any] = {"url": without_secrets(spec.url), "body": spec.body}
        self._salts = Salts()

    async def find_model(self) -> None:
        if not (model := self._spec.body.get("model")):
            response = await self._client.get(f"{self._spec.url}/models", timeout=_CONNECT_S)
            if response.is_error:
                raise AnswerError(f"its /models answered HTTP {response.status_code}")
            try:
                model = response.json()["data"][0]["id"]
            except (ValueError, LookupError, TypeError):
                raise AnswerError("its /models lists no model; name one with --peer-body") from None
        self.settings["model"] = model

    async def answer(self, body: Body) -> Sample:
        """Asks with a salt, unless the first request, the warm-up, is served only without one."""
        if "takes_salt" in self.settings:
            return await self._answer(body, is_salted=self.settings["takes_salt"])
        self.settings["takes_salt"] = True
        try:
            return await self._answer(body, is_salted=True)
        except _RefusedError:
            self.settings["takes_salt"] = False
            return await self._answer(body, is_salted=False)

    async def _answer(self, body: Body, *, is_salted: bool) -> Sample:
        request = {k: v for k, v in self._salts.salted(body).items() if k not in FLEET_FIELDS}
        if not is_salted:
            del request["cache_salt"]
        if "prompt_token_ids" in request:
            request["prompt"] = request.pop("prompt_token_ids")
        request |= {"model": self.settings["model"], **self._spec.body}
        request |= {"stream": True, "stream_options": {"include_usage": True}}
        route = "chat/completions" if "messages" in request else "completions"
        try:
            lines = await self._stream(f"{self._spec.url}/{route}", request)
        except (httpx.HTTPError, ValueError) as error:
            raise AnswerError(first_line(error)) from error
        chunks = [(at, _read_chunk(line)) for at, line in lines]
        for _, chunk in chunks:
            if chunk.system_fingerprint:
                self.settings["system_fingerprint"] = chunk.system_fingerprint
        return _to_sample(chunks)

    async def _stream(self, url: str, request: Body) -> list[tuple[float, str]]:
        """Returns the data lines with their times. Parsing them now would slow the server."""
        sent_at = time.perf_counter()
        async with self._client.stream("POST", url, json=request) as response:
            if not response.is_success:
                await response.aread()
                kind = _RefusedError if response.status_code in (400, 422) else AnswerError
                raise kind(f"HTTP {response.status_code}: {response.text[:_SHOWN]}")
            lines = []
            rest = ""
            # Not `aiter_lines`, which also ends a line at a U+2028 in the answer.
            async for text in response.aiter_text():
                *whole, rest = (rest + text).split("\n")
                lines += [(time.perf_counter() - sent_at, line) for line in whole]
        data = [(at, line[5:].strip()) for at, line in lines if line.startswith("data:")]
        return [(at, line) for at, line in data if line not in ("", "[DONE]")]


@asynccontextmanager
async def open_peer(name: str, spec: PeerSpec) -> AsyncIterator[PeerContender]:
    async with httpx.AsyncClient(
        headers={"Authorization": f"Bearer {spec.api_key}"} if spec.api_key else {},
        timeout=httpx.Timeout(None, connect=_CONNECT_S),
        # A server may close an idle connection just as it is taken up again.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        trust_env=local_port(spec.url) is None,  # a proxy would be timed too
    ) as client:
        peer = PeerContender(spec, client)
        try:
            await peer.find_model()
        except (httpx.HTTPError, AnswerError) as error:
            where = without_secrets(spec.url)
            raise FatalError(
                f"cannot use the peer {name} at {where}: {first_line(error)}"
            ) from None
        yield peer


def local_port(url: str) -> int | None:
    parts = urlsplit(url)
    if parts.hostname not in ("localhost", "127.0.0.1", "::1"):
        return None
    return parts.port or (443 if parts.scheme == "https" else 80)


def share_tokens(lengths: list[int], num_tokens: int) -> list[int]:
    """Estimates the tokens in chunks of these lengths: one each, and the rest by length."""
    if num_tokens <= len(lengths):
        return [1] * num_tokens + [0] * (len(lengths) - num_tokens)
    weights = lengths if any(lengths) else [1] * len(lengths)
    num_spare = num_tokens - len(lengths)
    total = sum(weights)
    marks = [round(num_spare * mark / total) for mark in accumulate(weights, initial=0)]
    return [1 + end - start for start, end in pairwise(marks)]


def _read_chunk(line: str) -> _Chunk:
    try:
        chunk = _Chunk.model_validate_json(line)
    except ValidationError:
        raise AnswerError(f"not a chunk of OpenAI's API: {line[:_SHOWN]}") from None
    if chunk.error:
        raise AnswerError(str(chunk.error)[:_SHOWN])
    return chunk


def _to_sample(chunks: list[tuple[float, _Chunk]]) -> Sample:
    sample = Sample()
    lengths, times = [], []  # of the chunks that hold tokens
    finish_reason = None
    for at, chunk in chunks:
        for choice in (chunk.choices or [])[:1]:
            text = choice.text or choice.delta.content or ""
            length = len(text) + len(choice.delta.reasoning_content or choice.delta.reasoning or "")
            sample.text += text
            finish_reason = choice.finish_reason or finish_reason
            if length or choice.finish_reason:  # the end token has no text
                lengths.append(length)
                times.append(at)
    if not finish_reason:
        raise AnswerError("its stream ended without a finish_reason")
    if not (usages := [chunk.usage for _, chunk in chunks if chunk.usage]):
        raise AnswerError("it sent no usage, though stream_options asked for it")
    usage = usages[-1]
    if finish_reason == "length" and len(lengths) > 1 and not lengths[-1]:
        del lengths[-1], times[-1]
    counts = share_tokens(lengths, usage.completion_tokens)
    sample.arrivals = [(at, count) for at, count in zip(times, counts, strict=True) if count]
    sample.seconds = chunks[-1][0]
    sample.prompt_tokens = usage.prompt_tokens
    if details := usage.prompt_tokens_details:
        sample.stats["cached_tokens"] = details.cached_tokens or 0
    if timings := chunks[-1][1].timings:
        sample.stats["target_passes"] = usage.completion_tokens - timings.draft_n_accepted
        sample.stats["drafted_tokens"] = timings.draft_n
        sample.stats["accepted_tokens"] = timings.draft_n_accepted
    return sample
