"""The fields of Ollama's requests that bind a reply: its format, calls, thinking and cache."""

import json
from typing import Annotated, Any

from pydantic import BeforeValidator

from puna.errors import BadRequestError
from puna.service.requests import ToolChoice
from puna.types import Grammar
from puna.validation import Fields, Integer


def _schema(value: object) -> object:
    if value == "json":
        return {"type": "object"}
    if value != "" and not isinstance(value, dict):
        raise ValueError('must be "json" or a JSON Schema')
    return None if value == "" else value


OllamaFormat = Annotated[dict[str, Any] | None, BeforeValidator(_schema)]


class ConstraintFields(Fields):
    """These may also stand in `options`, as some clients let nothing else through."""

    grammar: str = ""
    regex: str = ""
    thinking_budget: Integer | None = None
    cache_salt: str = ""

    def over(self, options: dict[str, Any]) -> tuple["ConstraintFields", dict[str, Any]]:
        """With those from `options` where the body has none; and the other options."""
        if not any(key.lower() in _CONSTRAINTS for key in options):
            return self, options
        own = {name: getattr(self, name) for name in _CONSTRAINTS & self.model_fields_set}
        rest = {k: v for k, v in options.items() if k.lower() not in _CONSTRAINTS}
        return ConstraintFields.read(options, within="options").model_copy(update=own), rest

    @property
    def most_thinking(self) -> int | None:
        """A negative budget is none."""
        budget = self.thinking_budget
        return None if budget is None or budget < 0 else budget

    def to_grammar(self, shape: Grammar | None) -> Grammar | None:
        """`shape` is from the dialect's own field."""
        given = [shape] if shape else []
        given += [Grammar("lark", self.grammar, "grammar")] if self.grammar else []
        given += [Grammar("regex", self.regex, "regex")] if self.regex else []
        if len(given) > 1:
            raise BadRequestError(f"{given[0].field} and {given[1].field}: give only one of them")
        return given[0] if given else None


_CONSTRAINTS = frozenset(ConstraintFields.model_fields)


def schema_grammar(schema: dict[str, Any], field: str) -> Grammar:
    return Grammar("json", json.dumps(schema, ensure_ascii=False), field)


def read_tool_choice(value: object, *, is_parallel: bool) -> ToolChoice:
    match value:
        case "" | "auto":
            return ToolChoice("auto", "", is_parallel)
        case "none":
            return ToolChoice("none", "", is_parallel)
        case "required" | "any":
            return ToolChoice("required", "", is_parallel)
        case {"function": {"name": str(name)}} | {"name": str(name)} | str(name) if name:
            return ToolChoice("required", name, is_parallel)
    raise BadRequestError(
        'tool_choice: must be "auto", "none", "required" or {"function": {"name": ...}}'
    )
