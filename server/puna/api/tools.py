"""The tools that OpenAI's and Anthropic's clients offer, and what Puna cannot do with them."""

from typing import Any

from puna.api.notices import named, warn_once
from puna.errors import BadRequestError
from puna.service.requests import ToolChoice


def function_tool(name: str, description: str, schema: dict[str, Any] | None) -> dict[str, Any]:
    parameters = schema or {"type": "object", "properties": {}}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


def leave_out_built_in_tools(kinds: list[str], *, has_others: bool) -> None:
    """Agents offer their vendor's tools among their own, and work without them."""
    if not kinds:
        return
    listed = named(kinds)
    if not has_others:
        raise BadRequestError(f"tools: Puna has no built-in tools, such as {listed}")
    warn_once(f"Puna has no built-in tools, so these are not offered to the model: {listed}")


def report_strictness(choice: ToolChoice, *, is_strict: bool) -> None:
    """Frameworks mark every tool as strict, so a refusal would lock them out."""
    if is_strict and choice.mode == "auto":
        warn_once(
            "a tool is strict, but its arguments are bound to its schema only when tool_choice "
            "forces a call"
        )
