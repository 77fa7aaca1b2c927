"""The commands that run one role in this process, until it is stopped."""

from contextlib import suppress

from specfleet.cli import flags
from specfleet.local import roles, signals
from specfleet_common.settings import Settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_common.telemetry.tracing import tracing


@flags.with_settings(flags.ORCHESTRATOR)
def orchestrator(settings: Settings) -> None:
    """Run an orchestrator, which takes requests and writes their results."""
    with suppress(signals.Stopped):
        roles.run_orchestrator(settings)


@flags.with_settings(flags.DRAFT)
def draft(settings: Settings) -> None:
    """Run a draft worker, which guesses token trees."""
    with suppress(signals.Stopped):
        roles.run_worker("draft", settings)


@flags.with_settings(flags.TARGET)
def target(settings: Settings) -> None:
    """Run a target worker, which verifies token trees."""
    with suppress(signals.Stopped):
        roles.run_worker("target", settings)


@flags.with_settings(flags.GATEWAY)
def gateway(settings: Settings) -> None:
    """Run a gateway, which serves OpenAI's API over HTTP."""
    from specfleet.gateway.server import listen, serve

    configure_logging(settings, "gateway")
    with (
        suppress(signals.Stopped),
        listen(settings.gateway.host, settings.gateway.port) as listener,
        tracing("gateway", settings) as tracer,
    ):
        signals.run(serve(settings, listener, tracer))
