"""What is left of a tool's schema when it cannot be compiled as it stands."""

import json

import pytest

from specfleet_common.errors import RequestError
from specfleet_common.protocol.chat import Function
from specfleet_orchestrator.prompt.calls.arguments import arguments_schema

PARAMETERS = {"properties": {"a": {"type": "string", "maxLength": 9}, "b": {"enum": ["kept"]}}}


def refuse_lengths(schema):
    if "maxLength" in json.dumps(schema):
        raise RequestError("too_large", "is too complex")


def test_only_a_tool_that_is_not_strict_goes_on_without_lengths_that_cost_too_much():
    function = Function(name="f", parameters=PARAMETERS)
    assert "kept" in json.dumps(arguments_schema(function, "fixed", refuse_lengths))
    with pytest.raises(RequestError):
        arguments_schema(function.model_copy(update={"strict": True}), "fixed", refuse_lengths)
