"""The fields that OpenAI's and Anthropic's requests have in common."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field

from puna.api.ollama.constraints import ConstraintFields
from puna.durations import parse_duration
from puna.errors import BadRequestError
from puna.options import PARAMETER_TYPES, Options
from puna.service.requests import GenerateRequest
from puna.types import Conversation, Grammar

Effort = Literal["", "none", "minimal", "low", "medium", "high", "xhigh", "max"]
_LEVELS: dict[Effort | None, bool | str | None] = {
    "": None,
    "none": False,
    "minimal": "low",
    "xhigh": "high",
}


class CompatBody(ConstraintFields):
    """Any of Ollama's options may stand beside the dialect's own fields, or in `options`."""

    model_config = ConfigDict(extra="allow")

    model: str = ""
    stream: bool = False
    options: dict[str, Any] = Field(default_factory=dict)
    keep_alive: Annotated[Any, BeforeValidator(parse_duration)] = None
    truncation: Literal["auto", "disabled"] = "disabled"
    shift: bool = True

    def refuse(self, **reasons: str) -> None:
        """A field that would change the result is refused, never ignored."""
        for name, reason in reasons.items():
            if (self.model_extra or {}).get(name) not in (None, False, "", []):
                raise BadRequestError(f"{name}: {reason}")

    def request_for(
        self, conversation: Conversation, shape: Grammar | None, **renamed: object
    ) -> GenerateRequest:
        """`renamed` has the options for which the dialect has a name of its own."""
        limits, options = self.over(self.options)
        extra = self.model_extra or {}
        beside = {key: value for key, value in extra.items() if key in PARAMETER_TYPES}
        if beside:
            Options.read(beside)  # so that a fault is named as the client wrote it
        inside = {key.lower(): value for key, value in options.items()}
        given = {key: value for key, value in (beside | renamed).items() if value not in (None, [])}
        # These clients never see a warning, and they shorten their history when told to.
        return GenerateRequest(
            self.model,
            conversation,
            inside | given,
            self.keep_alive,
            truncate=self.truncation == "auto",
            shift=self.shift,
            stream=self.stream,
            grammar=limits.to_grammar(shape),
            thinking_budget=limits.most_thinking,
        )


def think_for(effort: Effort | None) -> bool | str | None:
    return _LEVELS.get(effort, effort)
