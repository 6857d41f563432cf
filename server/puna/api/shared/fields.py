"""The request fields that several APIs share: the model's name, options and constraints."""

import json
from dataclasses import replace
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from puna.errors import BadRequestError
from puna.messages.conversation import Conversation
from puna.messages.generate import Grammar
from puna.options import PARAMETER_TYPES, Options
from puna.service.inference.request import GenerateRequest, ToolChoice
from puna.util.durations import parse_duration
from puna.util.validation import Fields, Integer

KeepAlive = Annotated[Any, BeforeValidator(parse_duration)]
Effort = Literal["", "none", "minimal", "low", "medium", "high", "xhigh", "max", "ultra"]


class NamedBody(Fields):
    model: str = ""
    name: str = ""

    @model_validator(mode="after")
    def _either_name(self) -> Self:
        """The `ollama` command sends both fields, and leaves one of them empty."""
        self.model = self.model or self.name
        return self


def _think(value: object) -> object:
    """A level's name is checked later, against those of the model."""
    if not (isinstance(value, bool) or (isinstance(value, str) and value)):
        raise ValueError('must be true, false, or a level such as "low" or "high"')
    return value


Think = Annotated[bool | str | None, BeforeValidator(_think)]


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

    def split_options(self, options: dict[str, Any]) -> tuple["ConstraintFields", dict[str, Any]]:
        """Return the constraints, taking from `options` those the body lacks, and the rest."""
        if not any(key.lower() in _CONSTRAINTS for key in options):
            return self, options
        own = {name: getattr(self, name) for name in _CONSTRAINTS & self.model_fields_set}
        rest = {k: v for k, v in options.items() if k.lower() not in _CONSTRAINTS}
        return ConstraintFields.read(options, within="options").model_copy(update=own), rest

    @property
    def thinking_limit(self) -> int | None:
        """A negative budget means no limit."""
        budget = self.thinking_budget
        return None if budget is None or budget < 0 else budget

    def to_grammar(self, response_format: Grammar | None) -> Grammar | None:
        """`response_format` comes from the API's own field for structured output."""
        given = [response_format] if response_format else []
        given += [Grammar("lark", self.grammar, "grammar")] if self.grammar else []
        given += [Grammar("regex", self.regex, "regex")] if self.regex else []
        if len(given) > 1:
            raise BadRequestError(f"{given[0].field} and {given[1].field}: give only one of them")
        return given[0] if given else None


_CONSTRAINTS = frozenset(ConstraintFields.model_fields)


class _ThinkingSwitches(Fields):
    enable_thinking: bool | None = None
    reasoning_effort: str = ""  # A template may have levels of its own.


class TemplateFields(Fields):
    """Clients add these to any API's requests, as vLLM and llama-server take them."""

    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def with_switches(self, conversation: Conversation) -> Conversation:
        """The conversation's own `think` comes first."""
        kwargs = self.chat_template_kwargs
        switches = _ThinkingSwitches.read(kwargs, within="chat_template_kwargs")
        efforts = map(think_for, (self.reasoning_effort, switches.reasoning_effort))
        said = (conversation.think, *efforts, switches.enable_thinking)
        think = next((each for each in said if each is not None), None)
        return replace(conversation, think=think, switches=kwargs)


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


class CompatBody(ConstraintFields, TemplateFields):
    """Any of Ollama's options may stand beside the API's own fields, or in `options`."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: KeepAlive = None
    truncation: Literal["auto", "disabled"] = "disabled"
    shift: bool = True

    def refuse(self, **reasons: str) -> None:
        """A field that would change the result is refused, never ignored."""
        for name, reason in reasons.items():
            if (self.model_extra or {}).get(name) not in (None, False, "", []):
                raise BadRequestError(f"{name}: {reason}")

    def request_for(
        self, conversation: Conversation, response_format: Grammar | None, **renamed: object
    ) -> GenerateRequest:
        """`renamed` holds the options for which this API has a name of its own."""
        constraints, options = self.split_options(self.options)
        extra = self.model_extra or {}
        beside = {key: value for key, value in extra.items() if key in PARAMETER_TYPES}
        if beside:
            Options.read(beside)  # An error then names the field without "options." before it.
        inside = {key.lower(): value for key, value in options.items()}
        given = {key: value for key, value in (beside | renamed).items() if value not in (None, [])}
        # Truncation is off by default: these clients see no warnings, but act on the error.
        return GenerateRequest(
            self.model,
            self.with_switches(conversation),
            inside | given,
            self.keep_alive,
            truncate=self.truncation == "auto",
            shift=self.shift,
            stream=self.stream,
            grammar=constraints.to_grammar(response_format),
            thinking_budget=constraints.thinking_limit,
            # Agents ask every model to think, unless it is by Ollama's own field.
            may_drop_thinking=conversation.think is not True,
            takes_other_tools=True,
        )


def think_for(effort: str | None) -> bool | str | None:
    return False if effort == "none" else effort or None
