"""Reads JSON objects as Ollama's clients expect, and names the field that is wrong."""

from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, ValidationError, model_validator

from puna.errors import BadRequestError


def _whole(value: object) -> object:
    """Sliders and JavaScript send 40.0 for 40."""
    return int(value) if isinstance(value, float) and abs(value) < 2**63 else value


def listed(value: object) -> object:
    """One string stands for a list of one."""
    return [value] if isinstance(value, str) else value


Integer = Annotated[int, BeforeValidator(_whole)]


class Fields(BaseModel):
    """As in Go: unknown keys are ignored, keys match in any case, and null means not given."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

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
            fault = error.errors(include_input=False, include_url=False)[0]
        steps = (f"[{step}]" if isinstance(step, int) else f".{step}" for step in fault["loc"])
        field = (within + "".join(steps)).lstrip(".") or "the request body"
        reason = fault["msg"].removeprefix("Value error, ").replace("Input should be", "must be")
        raise BadRequestError(f"{field}: {reason}")
