"""The prompt cache's routes."""

from typing import Annotated

from fastapi import Request, Response
from pydantic import Field

from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.http.responses import StreamResponse, json_response
from puna.api.shared.replies import progress_lines, timestamp
from puna.service.prompt_cache.actions import saved_prompts, warm
from puna.service.prompt_cache.warm import Role
from puna.util.validation import Fields

router = new_router()


class WarmBody(Fields):
    model: str
    text: str
    role: Role = "system"
    pin: bool = False
    stream: bool = True


class ClearBody(Fields):
    model: Annotated[str, Field(min_length=1)] | None = None


@router.get("/api/cache")
async def list_prompts(request: Request) -> Response:
    service = service_of(request)
    prompts, size = await saved_prompts(service)
    listed = [
        {
            "id": prompt.id,
            "model": prompt.model,
            "tokens": prompt.tokens,
            "size": prompt.size,
            "used_at": timestamp(prompt.used_at),
            "pinned": prompt.is_pinned,
        }
        for prompt in prompts
    ]
    return json_response({"prompts": listed, "size": size, "limit": service.settings.cache_disk})


@router.post("/api/cache/clear")
async def clear(request: Request) -> Response:
    body, service = await read_body(request, ClearBody), service_of(request)
    model = await service.catalog.describe(body.model) if body.model else None
    service.generator.activity.history.clear(model.weights.identity if model else None)
    return json_response({"freed": await service.retention.clear(model)})


@router.post("/api/cache/warm")
async def warm_prompt(request: Request) -> Response:
    body = await read_body(request, WarmBody)
    progress = warm(service_of(request), body.model, body.text, body.role, pin=body.pin)
    return StreamResponse(progress_lines(progress), stream=body.stream)
