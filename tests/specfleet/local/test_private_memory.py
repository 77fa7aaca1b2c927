"""Only a fleet that serves one command remembers requests that name no scope."""

import pytest

from specfleet.local.launcher import LocalFleet
from specfleet_common.settings import load_settings


@pytest.mark.parametrize(
    ("flags", "is_service", "expected"),
    [
        ({}, False, "True"),
        ({"orchestrator.memory_shared": False}, False, "False"),
        ({"redis_url": "redis://127.0.0.1:1"}, False, None),
        ({}, True, None),
        ({"orchestrator.memory_shared": True}, True, "True"),
    ],
)
def test_what_the_orchestrator_is_told(flags, is_service, expected):
    environment = LocalFleet(load_settings(flags), is_service=is_service).settings.to_environment()
    assert environment.get("SPECFLEET_ORCHESTRATOR_MEMORY_SHARED") == expected
