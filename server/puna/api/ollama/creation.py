"""/api/create."""

from typing import Annotated, Any

from fastapi import Request, Response
from pydantic import AliasChoices, BeforeValidator, Field

from puna.api.bodies import offload_if_large, read_body, service_of
from puna.api.ollama.wire import NamedBody, OllamaMessage, to_messages
from puna.api.responses import StreamResponse, progress_lines
from puna.api.routing import new_router
from puna.limits import MOST_FILES, MOST_MESSAGES
from puna.service.creation import CreateRequest
from puna.validation import listed

router = new_router()


class CreateBody(NamedBody):
    base: str = Field("", alias="from")
    files: dict[str, str] = Field(default_factory=dict, max_length=MOST_FILES)
    adapters: dict[str, str] = Field(default_factory=dict, max_length=MOST_FILES)
    template: str = ""
    system: str = ""
    license: Annotated[list[str], BeforeValidator(listed)] = Field(default_factory=list)
    parameters: dict[str, Any] = Field(default_factory=dict)
    messages: list[OllamaMessage] = Field(default_factory=list, max_length=MOST_MESSAGES)
    quantize: str = Field("", validation_alias=AliasChoices("quantize", "quantization"))
    renderer: str = ""
    parser: str = ""
    requires: str = ""
    stream: bool = True


@router.post("/api/create")
async def create(request: Request) -> Response:
    body = await read_body(request, CreateBody)
    messages = await offload_if_large(request, lambda: list(to_messages(body.messages)))
    creation = CreateRequest(
        body.model,
        base=body.base,
        files=body.files,
        adapters=body.adapters,
        quantize=body.quantize.strip(),
        template=body.template,
        system=body.system,
        licenses=body.license,
        parameters=body.parameters,
        messages=messages,
        config={"renderer": body.renderer, "parser": body.parser, "requires": body.requires},
    )
    service = service_of(request)
    progress = service.retention.reviewing_after(service.creator.create(creation))
    return StreamResponse(progress_lines(progress), stream=body.stream)
