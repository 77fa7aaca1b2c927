"""`specfleet generate`: one answer, streamed to the terminal."""

import json
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import structlog
from typer import Argument, Context, Option

from specfleet.cli import asking, flags
from specfleet.client.session import Session, check
from specfleet.console.answer import Rate, write_piece
from specfleet.console.files import parse_json, read_response_format, read_text
from specfleet.local import signals
from specfleet_common.errors import FatalError, RequestError
from specfleet_common.protocol.events import DoneEvent, ErrorEvent, LastEvent, TokensEvent, as_json
from specfleet_common.settings import Settings

log = structlog.get_logger()


@flags.with_settings(flags.FLEET)
def generate(
    settings: Settings,
    context: Context,
    prompt: Annotated[str, Argument(help="What to ask; - reads standard input.")],
    raw: Annotated[bool, Option("--raw", help="Skip the chat template.")] = False,
    system: asking.System = None,
    max_tokens: asking.MaxTokens = None,
    min_tokens: Annotated[int | None, Option(help="Do not end before this many.")] = None,
    temperature: asking.Temperature = None,
    top_k: asking.TopK = None,
    top_p: asking.TopP = None,
    min_p: asking.MinP = None,
    presence_penalty: asking.PresencePenalty = None,
    frequency_penalty: Annotated[float | None, Option(help="From -2 to 2.")] = None,
    repetition_penalty: asking.RepetitionPenalty = None,
    logit_bias: Annotated[str | None, Option(help='As JSON: {"token id": bias}.')] = None,
    logprobs: Annotated[bool, Option("--logprobs", help="Report them, with --json.")] = False,
    top_logprobs: Annotated[int | None, Option(help="Also of the n likeliest tokens.")] = None,
    seed: asking.Seed = None,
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
    speculation: asking.Speculation = "auto",
    prediction: Annotated[str | None, Option(help="Text that the answer should resemble.")] = None,
    prediction_file: Annotated[Path | None, Option(help="The same, from a file.")] = None,
    tenant: asking.Tenant = None,
    priority: Annotated[int | None, Option(help="Within the tenant; lower goes first.")] = None,
    drafts: flags.Drafts = 1,
    prints_json: Annotated[bool, Option("--json", help="Print only the last event.")] = False,
) -> None:
    """Stream an answer. With no Redis URL, start a private fleet for it."""
    if raw and system is not None:
        raise FatalError("--system needs the chat template, which --raw skips")
    if prediction is not None and prediction_file:
        raise FatalError("give either --prediction or --prediction-file")
    text = read_text(None) if prompt == "-" else prompt
    messages = [] if system is None else [{"role": "system", "content": system}]
    request = asking.request_fields(context) | {
        "prompt": text if raw else None,
        "messages": None if raw else [*messages, {"role": "user", "content": text}],
        "logit_bias": None if logit_bias is None else parse_json(logit_bias, "--logit-bias"),
        "logprobs": logprobs or bool(top_logprobs),
        "stop": stop,
        "stop_token_ids": stop_token_id,
        "response_format": read_response_format(schema) if schema else None,
        "choice": choice,
        "grammar": read_text(grammar) if grammar else None,
        "prediction": read_text(prediction_file) if prediction_file else prediction,
    }
    signals.run(_generate(settings, request, num_drafts=drafts, prints_json=prints_json))


async def _generate(
    settings: Settings, request: dict[str, Any], *, num_drafts: int, prints_json: bool
) -> None:
    # A request that is wrong in itself is refused before any model loads.
    checked = check(request, compiles=True)
    if isinstance(checked, RequestError):
        last: LastEvent = ErrorEvent.of(checked)
    else:
        num_drafts = num_drafts if checked.speculation == "auto" else 0
        work = partial(_stream, request=request, quiet=prints_json)
        last = await asking.with_session(settings, num_drafts, work)
    if prints_json:
        print(json.dumps(as_json(last)))
    if isinstance(last, ErrorEvent):
        raise FatalError(f"{last.message} ({last.code})")


async def _stream(session: Session, request: dict[str, Any], *, quiet: bool) -> LastEvent:
    rate = Rate()
    try:
        with await session.send(request) as remote:
            async for event in remote:
                if isinstance(event, TokensEvent):
                    rate.add(event)
                    if not quiet:
                        write_piece(event)
    finally:
        if rate.num_tokens and not quiet:
            print(flush=True)
    assert isinstance(event, LastEvent)
    if remote.start and isinstance(event, DoneEvent):
        log.info(
            "done",
            finish_reason=event.finish_reason,
            tokens=len(event.token_ids),
            target_passes=event.stats["target_passes"],
            **({"tokens_per_s": round(rate.tokens_per_s, 1)} if rate.tokens_per_s else {}),
            seed=remote.start.seed,
        )
    return event
