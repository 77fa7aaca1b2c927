"""`specfleet generate`: one answer, streamed to the terminal."""

import json
import re
import sys
import time
from pathlib import Path
from typing import Annotated, Any, TextIO

import structlog
from typer import Argument, Context, Option

from specfleet.cli import flags
from specfleet.client.session import Session, check
from specfleet.console.files import parse_json, read_response_format, read_text
from specfleet.local import signals
from specfleet.local.launcher import local_fleet
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, LastEvent, TokensEvent, as_json
from specfleet_common.protocol.member import is_ready
from specfleet_common.protocol.request import Request
from specfleet_common.redis.connection import connect
from specfleet_common.redis.registry import Registry
from specfleet_common.settings import Settings

# A model's text must not be able to command the terminal.
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")

log = structlog.get_logger()


@flags.with_settings(flags.FLEET)
def generate(
    settings: Settings,
    context: Context,
    prompt: Annotated[str, Argument(help="What to ask; - reads standard input.")],
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    system: Annotated[str | None, Option(help="A system message.")] = None,
    max_tokens: Annotated[int | None, Option(help="Default: the rest of the context.")] = None,
    min_tokens: Annotated[int | None, Option(help="Do not end before this many.")] = None,
    temperature: Annotated[float | None, Option(help="0 is greedy; at most 2.")] = None,
    top_k: Annotated[int | None, Option(help="Sample from the k likeliest tokens.")] = None,
    top_p: Annotated[float | None, Option(help="Sample from this much probability.")] = None,
    min_p: Annotated[float | None, Option(help="Drop tokens this unlike the top.")] = None,
    presence_penalty: Annotated[float | None, Option(help="From -2 to 2.")] = None,
    frequency_penalty: Annotated[float | None, Option(help="From -2 to 2.")] = None,
    repetition_penalty: Annotated[float | None, Option(help="1 is none.")] = None,
    logit_bias: Annotated[str | None, Option(help='As JSON: {"token id": bias}.')] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Report them, with --json.")] = False,
    top_logprobs: Annotated[int | None, Option(help="Also of the n likeliest tokens.")] = None,
    seed: Annotated[int | None, Option(help="The same seed gives the same answer.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text; repeatable.")] = None,
    stop_token_id: Annotated[list[int] | None, Option(help="End at it; repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past the end token.")] = False,
    schema: Annotated[Path | None, Option(help="A JSON Schema file to follow.")] = None,
    regex: Annotated[str | None, Option(help="A regular expression to match.")] = None,
    choice: Annotated[list[str] | None, Option(help="An allowed answer; repeatable.")] = None,
    grammar: Annotated[Path | None, Option(help="A Lark or GBNF file to follow.")] = None,
    json_whitespace: Annotated[str, Option(help="fixed or flexible.")] = "fixed",
    jump_forward: Annotated[str, Option(help="exact, respell or off.")] = "exact",
    verification: Annotated[str, Option(help="match or rejection.")] = "match",
    speculation: Annotated[str, Option(help="auto or off.")] = "auto",
    drafts: flags.Drafts = 1,
    prints_json: Annotated[bool, Option("--json", help="Print only the last event.")] = False,
) -> None:
    """Stream an answer. With no Redis URL, start a private fleet for it."""
    if raw and system is not None:
        raise FatalError("--system needs the chat template, which --raw skips")
    text = read_text(None) if prompt == "-" else prompt
    messages = [] if system is None else [{"role": "system", "content": system}]
    # An option that is named after a request field is that field, unless it is converted below.
    request = {
        name: value for name, value in context.params.items() if name in Request.model_fields
    }
    request |= {
        "prompt": text if raw else None,
        "messages": None if raw else [*messages, {"role": "user", "content": text}],
        "logit_bias": None if logit_bias is None else parse_json(logit_bias, "--logit-bias"),
        "logprobs": logprobs or bool(top_logprobs),
        "stop": stop,
        "stop_token_ids": stop_token_id,
        "response_format": read_response_format(schema) if schema else None,
        "choice": choice,
        "grammar": read_text(grammar) if grammar else None,
    }
    signals.run(_generate(settings, request, num_drafts=drafts, prints_json=prints_json))


async def _generate(
    settings: Settings, request: dict[str, Any], *, num_drafts: int, prints_json: bool
) -> None:
    # A request that is wrong in itself is refused before any model loads.
    checked = check(request, compiles=True)
    if isinstance(checked, RequestError):
        last: LastEvent = ErrorEvent.of(checked)
    elif settings.redis_url:
        last = await _stream(settings, request, quiet=prints_json)
    else:
        num_drafts = num_drafts if checked.speculation == "auto" else 0
        async with local_fleet(settings, num_drafts=num_drafts) as fleet:
            last = await fleet.watch(_stream(fleet.settings, request, quiet=prints_json))
    if prints_json:
        print(json.dumps(as_json(last)))
    if isinstance(last, ErrorEvent):
        raise FatalError(f"{last.message} ({last.code})")


async def _stream(settings: Settings, request: dict[str, Any], *, quiet: bool) -> LastEvent:
    async with connect(settings) as streams, Session(streams) as session:
        members = await Registry(streams).members()
        wanted = settings.target
        served = {member.model.name for member in members if member.role != "draft"}
        if served and "model_name" in wanted.model_fields_set and wanted.model_name not in served:
            log.warning("that fleet has its own model", served=min(served), asked=wanted.model_name)
        if not is_ready(members):
            log.warning("waiting for an orchestrator and a target", namespace=settings.namespace)
        arrivals: list[tuple[float, int]] = []  # when, and how many tokens
        try:
            with await session.send(request) as remote:
                async for event in remote:
                    if isinstance(event, TokensEvent):
                        arrivals.append((time.monotonic(), len(event.token_ids)))
                        if not quiet:
                            _show(event.reasoning, sys.stderr)
                            _show(event.text, sys.stdout)
        finally:
            if arrivals and not quiet:
                _show("\n", sys.stdout)
    assert isinstance(event, LastEvent)
    if remote.start and isinstance(event, DoneEvent):
        _log_summary(event, remote.start.seed, arrivals)
    return event


def _show(text: str, stream: TextIO) -> None:
    """Writes a piece of the answer at once. On a terminal, control characters are escaped."""
    if stream.isatty():
        text = _CONTROL.sub(lambda match: repr(match[0])[1:-1], text.replace("\r\n", "\n"))
    stream.buffer.write(text.encode(stream.encoding, errors="backslashreplace"))
    stream.flush()


def _log_summary(done: DoneEvent, seed: int, arrivals: list[tuple[float, int]]) -> None:
    rate = {}
    if arrivals and (decode_s := arrivals[-1][0] - arrivals[0][0]) > 0.01:
        rate["tokens_per_s"] = round(sum(count for _, count in arrivals[1:]) / decode_s, 1)
    log.info(
        "done",
        finish_reason=done.finish_reason,
        tokens=len(done.token_ids),
        target_passes=done.stats["target_passes"],
        **rate,
        seed=seed,
    )
