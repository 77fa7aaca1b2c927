"""The `specfleet gateway` command."""

from contextlib import suppress

from specfleet.cli import flags
from specfleet.cli.flags import with_settings
from specfleet.local import signals
from specfleet_common.settings import Settings
from specfleet_common.telemetry.logs import configure_logging
from specfleet_common.telemetry.tracing import tracing


@with_settings(flags.GATEWAY)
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
