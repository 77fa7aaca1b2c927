"""Runs a command in the test process, and looks after those in others."""

from unittest.mock import patch

import psutil
from typer.testing import CliRunner

from specfleet.cli import make_app


def invoke(*arguments):
    """Returns its standard output. The tests' own logging stays in place."""
    with patch("specfleet.cli.flags.configure_logging"):
        result = CliRunner().invoke(make_app(), list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def alive(processes):
    def runs(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    return [process for process in processes if runs(process)]
