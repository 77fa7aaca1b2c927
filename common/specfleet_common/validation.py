"""The base of every object that users send, and the wording of its refusals."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from specfleet_common.errors import RequestError, cause, did_you_mean, field_path


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True, frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: object) -> object:
        if isinstance(data, dict):
            return {key: value for key, value in data.items() if value is not None}
        return data


Model = TypeVar("Model", bound=Strict)


def validate(model: type[Model], body: Mapping[str, Any]) -> Model:
    try:
        return model.model_validate(body)
    except ValidationError as error:
        detail = error.errors()[0]
        too_large = detail["type"] in ("too_long", "string_too_long")
        raise RequestError(
            "too_large" if too_large else "invalid_request", _describe(model, detail)
        ) from None


def _describe(model: type[Strict], detail: ErrorDetails) -> str:
    path = field_path(detail)
    if detail["type"] == "extra_forbidden":
        for step in detail["loc"][:-1]:
            model = next(_models_in(_fields(model).get(str(step))), model)
        return f"{path}: unknown field{did_you_mean(str(detail['loc'][-1]), _fields(model))}"
    return f"{path}: {cause(detail)}" if path else cause(detail)


def _fields(model: type[Strict]) -> dict[str, object]:
    return {field.alias or name: field.annotation for name, field in model.model_fields.items()}


def _models_in(annotation: object) -> Iterator[type[Strict]]:
    if isinstance(annotation, type) and issubclass(annotation, Strict):
        yield annotation
    for argument in get_args(annotation):
        yield from _models_in(argument)
