"""The `specfleet` command."""

import json
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer
from redis.exceptions import RedisError
from typer import Argument, Option

from specfleet import __version__
from specfleet.cli import flags
from specfleet.cli.batch import batch
from specfleet.cli.bench import bench
from specfleet.cli.config import config
from specfleet.cli.flags import with_settings
from specfleet.cli.gateway import gateway
from specfleet.cli.generate import generate
from specfleet.cli.simulate import simulate
from specfleet.cli.status import print_status, read_status
from specfleet.cli.top import top
from specfleet.cli.trace import trace
from specfleet.cli.up import up
from specfleet.console.inputs import parse_json, read_response_format, read_text
from specfleet.local import roles, signals
from specfleet.local.launcher import ChildFailedError
from specfleet_common.errors import FatalError, first_line
from specfleet_common.settings import Settings

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

Drafts = Annotated[int, Option(min=0, help="Draft workers to start; 0 decodes plainly.")]


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specfleet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Faster tokens from your language model, with no change in the answers."""


@app.command("generate")
@with_settings(flags.FLEET)
def _generate(
    settings: Settings,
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
    drafts: Drafts = 1,
    as_json: Annotated[bool, Option("--json", help="Print only the last event.")] = False,
) -> None:
    """Stream an answer. With no Redis URL, start a private fleet for it."""
    if raw and system is not None:
        raise FatalError("--system needs the chat template, which --raw skips")
    text = read_text(None) if prompt == "-" else prompt
    messages = [] if system is None else [{"role": "system", "content": system}]
    request = {
        "prompt": text if raw else None,
        "messages": None if raw else [*messages, {"role": "user", "content": text}],
        "max_tokens": max_tokens,
        "min_tokens": min_tokens,
        "temperature": temperature,
        "top_k": top_k,
        "top_p": top_p,
        "min_p": min_p,
        "presence_penalty": presence_penalty,
        "frequency_penalty": frequency_penalty,
        "repetition_penalty": repetition_penalty,
        "logit_bias": None if logit_bias is None else parse_json(logit_bias, "--logit-bias"),
        "logprobs": logprobs or bool(top_logprobs),
        "top_logprobs": top_logprobs,
        "seed": seed,
        "stop": stop,
        "stop_token_ids": stop_token_id,
        "ignore_eos": ignore_eos,
        "response_format": read_response_format(schema) if schema else None,
        "regex": regex,
        "choice": choice,
        "grammar": read_text(grammar) if grammar else None,
        "json_whitespace": json_whitespace,
        "jump_forward": jump_forward,
        "verification": verification,
        "speculation": speculation,
    }
    signals.run(generate(settings, request, num_drafts=drafts, prints_json=as_json))


app.command("batch")(batch)


@app.command("up")
@with_settings(flags.UP)
def _up(
    settings: Settings,
    targets: Annotated[int, Option(min=1, help="Target workers to start.")] = 1,
    drafts: Drafts = 1,
    redis_port: Annotated[
        int, Option(min=0, max=65535, help="For the private Redis; another if it is taken.")
    ] = 6379,
) -> None:
    """Run a whole fleet on this machine."""
    with suppress(signals.Stopped):
        signals.run(up(settings, num_targets=targets, num_drafts=drafts, redis_port=redis_port))


@app.command("orchestrator")
@with_settings(flags.ORCHESTRATOR)
def _orchestrator(settings: Settings) -> None:
    """Run an orchestrator, which takes requests and writes their results."""
    with suppress(signals.Stopped):
        roles.run_orchestrator(settings)


@app.command("draft")
@with_settings(flags.DRAFT)
def _draft(settings: Settings) -> None:
    """Run a draft worker, which guesses token trees."""
    with suppress(signals.Stopped):
        roles.run_worker("draft", settings)


@app.command("target")
@with_settings(flags.TARGET)
def _target(settings: Settings) -> None:
    """Run a target worker, which verifies token trees."""
    with suppress(signals.Stopped):
        roles.run_worker("target", settings)


app.command("gateway")(gateway)


@app.command("status")
@with_settings({})
def _status(
    settings: Settings,
    as_json: Annotated[bool, Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show the fleet's members, and whether a request would be served."""
    status = signals.run(read_status(settings))
    if as_json:
        print(json.dumps(status))
    else:
        print_status(status)


app.command("top")(top)
app.command("trace")(trace)
app.command("config")(config)
app.command("bench")(bench)
app.command("simulate")(simulate)


def main() -> None:
    signals.stop_on_signals()
    try:
        app(prog_name="specfleet")
    except signals.Stopped as stopped:
        sys.exit(stopped.exit_code)
    except ChildFailedError as error:
        sys.exit(error.exit_code)
    except FatalError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except RedisError as error:
        sys.exit(f"error: Redis: {first_line(error)}")
    except OSError as error:
        sys.exit(f"error: {first_line(error)}")
