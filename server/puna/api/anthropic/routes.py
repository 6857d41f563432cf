"""Anthropic's routes."""

from functools import partial

from fastapi import Request, Response

from puna.api.anthropic.transcript import MessageTranscript
from puna.api.anthropic.wire import CountBody, MessagesBody
from puna.api.bodies import aside_if_large, read_body, service_of
from puna.api.cache_owners import owned_request
from puna.api.events import without_reply
from puna.api.responses import json_response
from puna.api.routing import new_router
from puna.service.counting import count_prompt

router = new_router("/v1/messages")


@router.post("")
async def create_message(http: Request) -> Response:
    body = await read_body(http, MessagesBody)
    options = {"num_predict": body.max_tokens or 1, "stop": body.stop_sequences}
    request = await owned_request(http, body, partial(MessagesBody.to_request, **options))
    events = service_of(http).generator.reply(request)
    if not body.max_tokens:
        events = without_reply(events)
    return MessageTranscript(body).respond(events, stream=body.stream)


@router.post("/count_tokens")
async def count_tokens(http: Request) -> Response:
    body = await read_body(http, CountBody)
    request = await aside_if_large(http, body.to_request)
    return json_response({"input_tokens": await count_prompt(request, service_of(http))})
