"""The `specfleet` command. Each subcommand has a module; this one puts them together."""

import os
import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Annotated

import typer

from specfleet import __version__
from specfleet.local import signals
from specfleet.local.children import ChildFailedError
from specfleet.local.imports import long_lived
from specfleet_common.errors import FatalError, first_line

_ROLES = ("orchestrator", "draft", "target", "gateway")  # which share a module
# In the order of --help.
_COMMANDS = (
    *("chat", "generate", "batch", "up", *_ROLES),
    *("status", "top", "trace", "config", "bench", "simulate"),
)


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"specfleet {__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    """Faster tokens from your language model, with no change in the answers."""


def make_app(commands: Iterable[str] = _COMMANDS) -> typer.Typer:
    """Imports these commands, and puts them together."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback()(_root)
    for name in commands:
        module = import_module(f"specfleet.cli.{'roles' if name in _ROLES else name}")
        app.command(name)(getattr(module, name))
    return app


def main() -> None:
    """Runs a command, and turns its failure into one line and an exit code."""
    # For its telemetry the hub's client would ask the hub something, even about a cached model.
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    with long_lived():
        from redis.exceptions import RedisError

        app = make_app([name for name in sys.argv[1:2] if name in _COMMANDS] or _COMMANDS)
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
