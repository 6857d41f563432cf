"""Anthropic's routes."""

from fastapi import Request, Response

from puna.api.anthropic.transcript import MessageEncoder
from puna.api.anthropic.wire import CountBody, MessagesBody
from puna.api.bodies import offload_if_large, read_body, service_of
from puna.api.cache_owners import owned_request
from puna.api.events import without_reply
from puna.api.responses import json_response
from puna.api.routing import new_router
from puna.service.counting import count_prompt

router = new_router("/v1/messages")


@router.post("")
async def create_message(http: Request) -> Response:
    body = await read_body(http, MessagesBody)
    request = await owned_request(
        http, body, lambda it: it.to_request(num_predict=it.max_tokens or 1, stop=it.stop_sequences)
    )
    events = service_of(http).generator.reply(request)
    if not body.max_tokens:
        events = without_reply(events)
    return MessageEncoder(body).respond(events, stream=body.stream)


@router.post("/count_tokens")
async def count_tokens(http: Request) -> Response:
    body = await read_body(http, CountBody)
    request = await offload_if_large(http, body.to_request)
    return json_response({"input_tokens": await count_prompt(request, service_of(http))})
