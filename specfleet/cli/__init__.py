"""The `specfleet` command. Each subcommand has a module; this one puts them together."""

import sys
from typing import Annotated

import typer
from redis.exceptions import RedisError

from specfleet import __version__
from specfleet.cli.batch import batch
from specfleet.cli.bench import bench
from specfleet.cli.config import config
from specfleet.cli.generate import generate
from specfleet.cli.roles import draft, gateway, orchestrator, target
from specfleet.cli.simulate import simulate
from specfleet.cli.status import status
from specfleet.cli.top import top
from specfleet.cli.trace import trace
from specfleet.cli.up import up
from specfleet.local import signals
from specfleet.local.launcher import ChildFailedError
from specfleet_common.errors import FatalError, first_line

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specfleet {__version__}")
        raise typer.Exit


@app.callback()
def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Faster tokens from your language model, with no change in the answers."""


# In the order of --help.
_SERVERS = (up, orchestrator, draft, target, gateway)
for _command in (generate, batch, *_SERVERS, status, top, trace, config, bench, simulate):
    app.command(_command.__name__)(_command)


def main() -> None:
    """Runs a command, and turns its failure into one line and an exit code."""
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
