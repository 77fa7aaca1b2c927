"""The base of every object that users send, and the wording of its refusals."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from specfleet_common.errors import ErrorCode, RequestError, cause, did_you_mean, field_path


class Strict(BaseModel):
    """An object that users send. Unknown fields are refused, and null means not given."""

    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


Model = TypeVar("Model", bound=Strict)


def validate(model: type[Model], body: Mapping[str, Any]) -> Model:
    """Reads `body` as `model`, or raises a RequestError for its first fault."""
    try:
        return model.model_validate(body)
    except ValidationError as error:
        fault = error.errors()[0]
        is_large = fault["type"] in ("too_long", "string_too_long")
        code: ErrorCode = "too_large" if is_large else "invalid_request"
        raise RequestError(code, _describe(model, fault), field_path(fault) or None) from None


def _describe(model: type[Strict], fault: ErrorDetails) -> str:
    if fault["type"] != "extra_forbidden":
        return cause(fault)
    for step in fault["loc"][:-1]:
        model = next(_models_in(_fields(model).get(str(step))), model)
    return f"unknown field{did_you_mean(str(fault['loc'][-1]), _fields(model))}"


def _fields(model: type[Strict]) -> dict[str, object]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _models_in(annotation: object) -> Iterator[type[Strict]]:
    if isinstance(annotation, type) and issubclass(annotation, Strict):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
