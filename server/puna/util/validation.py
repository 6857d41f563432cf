"""Reads JSON objects as Ollama's clients expect, and names the field that is wrong."""

from typing import Annotated, Any, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    GetCoreSchemaHandler,
    ValidationError,
    model_validator,
)
from pydantic_core import CoreSchema, ErrorDetails

from puna.errors import BadRequestError
from puna.limits import over_limit

Place = tuple[str | int, ...]  # These keys and indexes lead to a value.

_MAX_KEY_SHOWN = 100


def _float_to_int(value: object) -> object:
    """Sliders and JavaScript send 40.0 for 40."""
    return int(value) if isinstance(value, float) and abs(value) < 2**63 else value


def listed(value: object) -> object:
    """One string stands for a list of one."""
    return [value] if isinstance(value, str) else value


def in_lower_case(value: object) -> object:
    return value.lower() if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_float_to_int)]


def field_name(place: Place, within: str = "") -> str:
    steps = (
        f"[{step}]" if isinstance(step, int) else f".{step[:_MAX_KEY_SHOWN]}" for step in place
    )
    return (within + "".join(steps)).lstrip(".") or "the request body"


def _stop_at_first_error(schema: Any) -> None:
    """Only one error is reported, and a list of a million would take seconds to describe."""
    if schema["type"] in ("list", "dict"):
        schema["fail_fast"] = True
    inner = [schema["schema"]] if "schema" in schema else schema.get("fields", {}).values()
    for each in inner:
        _stop_at_first_error(each)


class Fields(BaseModel):
    """As in Go: unknown keys are ignored, keys match in any case, and null means not given."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: GetCoreSchemaHandler) -> CoreSchema:
        schema = handler(source)
        _stop_at_first_error(schema)
        return schema

    @model_validator(mode="before")
    @classmethod
    def _given_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            raise ValueError("must be an object")
        return {key.lower(): value for key, value in data.items() if value is not None}

    @classmethod
    def read(cls, data: object, *, within: str = "") -> Self:
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            problem = error.errors(include_url=False)[0]
        raise BadRequestError(f"{field_name(problem['loc'], within)}: {_reason(problem)}")


def _reason(problem: ErrorDetails) -> str:
    if problem["type"] == "too_long":
        return over_limit(len(problem["input"]), problem["ctx"]["max_length"])
    return problem["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
