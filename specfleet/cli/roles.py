"""The commands that run one role in this process, until it is stopped."""

from contextlib import suppress
from typing import Annotated

from typer import Option

from specfleet.cli import flags
from specfleet.local import roles, signals
from specfleet.local.drafter import run_drafter
from specfleet_common.settings import Settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_common.telemetry.tracing import tracing


@flags.with_settings(flags.ORCHESTRATOR)
def orchestrator(settings: Settings) -> None:
    """Run an orchestrator, which takes requests and writes their results."""
    with suppress(signals.Stopped):
        roles.run_orchestrator(settings)


@flags.with_settings(flags.DRAFT)
def draft(
    settings: Settings,
    stand_by: Annotated[
        bool, Option("--stand-by", help="With no model to run, stay idle rather than end.")
    ] = False,
) -> None:
    """Run a draft worker, which guesses token trees."""
    with suppress(signals.Stopped):
        run_drafter(settings, stands_by=stand_by)


@flags.with_settings(flags.TARGET)
def target(settings: Settings) -> None:
    """Run a target worker, which verifies token trees."""
    with suppress(signals.Stopped):
        roles.run_target(settings)


@flags.with_settings(flags.GATEWAY)
def gateway(settings: Settings) -> None:
    """Run a gateway, which serves OpenAI's and Anthropic's APIs over HTTP."""
    from specfleet.gateway.server import listen, serve

    configure_logging(settings, "gateway")
    with (
        suppress(signals.Stopped),
        listen(settings.gateway.host, settings.gateway.port) as listener,
        tracing("gateway", settings) as tracer,
    ):
        signals.run(serve(settings, listener, tracer))
