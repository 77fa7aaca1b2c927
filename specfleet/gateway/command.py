"""The `specfleet gateway` command."""

from contextlib import suppress

from common.logs import configure_logging
from common.settings import Settings
from common.telemetry import tracing
from specfleet import flags, signals
from specfleet.flags import with_settings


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
