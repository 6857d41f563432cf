"""Shows the model every kind of tool as a function, and gives its calls their own kind back."""

from dataclasses import dataclass
from typing import Any

from pydantic import Field

from puna.api.encoding import JsonObject
from puna.api.events import arguments_text
from puna.api.openai.wire import Variant, qualified
from puna.api.responses import without_empty
from puna.api.tools import function_tool, leave_out_built_in_tools
from puna.errors import BadRequestError
from puna.limits import MOST_TOOLS, over_limit
from puna.types import ToolCall
from puna.validation import Fields

INPUT = "input"  # the one argument of a custom tool, which takes free text


class InputFormat(Fields):
    syntax: str = ""
    definition: str = ""


class ResponseTool(Variant):
    type: str
    name: str = ""
    description: str = ""
    parameters: dict[str, Any] | None = None
    strict: bool = False
    format: InputFormat = Field(default_factory=InputFormat)
    tools: list["ResponseTool"] = Field(default_factory=list)  # of a namespace

    def schema_of_arguments(self) -> dict[str, Any] | None:
        if self.type == "function":
            return self.parameters
        about = "The tool's whole input, as plain text."
        if self.format.definition:
            about += f" It must match this {self.format.syntax} grammar:\n{self.format.definition}"
        properties = {INPUT: {"type": "string", "description": about}}
        return {"type": "object", "properties": properties, "required": [INPUT]}


@dataclass(frozen=True, slots=True)
class _Offer:
    namespace: str
    tool: ResponseTool


class Toolbox:
    def __init__(self, declared: dict[str, list[dict[str, Any]]]) -> None:
        """`declared` has each list of tools, by the name of its field."""
        self._offers: dict[str, _Offer] = {}
        built_in = []
        entries = (
            (f"{name}[{index}]", entry)
            for name, tools in declared.items()
            for index, entry in enumerate(tools)
        )
        for field, entry in entries:
            outer = ResponseTool.read(entry, within=field)
            is_group = outer.type == "namespace"
            for tool in outer.tools if is_group else [outer]:
                if tool.type in ("function", "custom"):
                    self._add(_Offer(outer.name if is_group else "", tool), field)
                else:
                    built_in.append(tool.type)
        if len(self._offers) > MOST_TOOLS:  # with those in namespaces
            raise BadRequestError(f"tools: {over_limit(len(self._offers), MOST_TOOLS)}")
        leave_out_built_in_tools(built_in, has_others=bool(self._offers))

    @property
    def is_strict(self) -> bool:
        return any(offer.tool.strict for offer in self._offers.values())

    def functions(self) -> tuple[dict[str, Any], ...]:
        return tuple(
            function_tool(name, offer.tool.description, offer.tool.schema_of_arguments())
            for name, offer in self._offers.items()
        )

    def item(self, call: ToolCall) -> JsonObject:
        """The fields of an output item that say what was called, and with what."""
        offer = self._offers[call.name]
        names = {"name": offer.tool.name} | without_empty({"namespace": offer.namespace})
        if offer.tool.type == "function":
            return {"type": "function_call", **names, "arguments": arguments_text(call)}
        text = call.arguments.get(INPUT)
        # Arguments of another shape go to the client too, which tells the model what is wrong.
        text = text if isinstance(text, str) else arguments_text(call)
        return {"type": "custom_tool_call", **names, "input": text}

    def _add(self, offer: _Offer, field: str) -> None:
        if not offer.tool.name:
            raise BadRequestError(f"{field}.name: Field required")
        name = qualified(offer.namespace, offer.tool.name)
        if self._offers.setdefault(name, offer) != offer:
            raise BadRequestError(f"{field}: another tool has the name {name[:100]!r}")
