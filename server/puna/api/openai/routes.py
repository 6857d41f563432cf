"""OpenAI's routes."""

from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from functools import partial
from itertools import chain

from fastapi import Request, Response

from puna.api.cache_owners import cache_owner, owned_request
from puna.api.http.request_body import new_router, offload_if_large, read_body, service_of
from puna.api.http.responses import json_response
from puna.api.openai.chat import ChatCompletionBody, ChatEncoder
from puna.api.openai.choices import run_concurrently, variations
from puna.api.openai.completions import CompletionBody, CompletionEncoder, TextOrTokens
from puna.api.openai.responses_body import ResponseBody
from puna.api.openai.responses_stream import CompactionEncoder, ResponseEncoder, ThinkingCount
from puna.api.shared.replies import ReplyEvent, without_reply
from puna.errors import PunaError
from puna.messages.generate import Delta
from puna.service import Service
from puna.service.inference.count_tokens import count_prompt, count_text
from puna.service.inference.generate import check_token_ids
from puna.service.inference.load_request import with_vocabulary
from puna.service.inference.request import Done, GenerateRequest
from puna.service.inference.summarise import summarise

router = new_router("/v1")


@router.post("/chat/completions")
async def chat(http: Request) -> Response:
    body, service = await read_body(http, ChatCompletionBody), service_of(http)
    requests = variations(await owned_request(http, body, ChatCompletionBody.to_request), body.n)
    events = run_concurrently(service.generator.generate, requests, at_once=service.settings.slots)
    return ChatEncoder(body).respond(events, stream=body.stream)


@router.post("/completions")
async def complete(http: Request) -> Response:
    body, service = await read_body(http, CompletionBody), service_of(http)
    prompted = await offload_if_large(http, lambda: body.to_requests(cache_owner(http, body)))
    requests = [each for request in prompted for each in variations(request, body.n)]
    if batch := [prompt for prompt in body.prompt if isinstance(prompt, list)]:
        model = await service.catalog.describe(body.model)
        await offload_if_large(http, lambda: check_token_ids([*chain(*batch)], model, "prompt"))
    echoes = await _echoes(body, service)

    def reply(request: GenerateRequest) -> AsyncGenerator[ReplyEvent]:
        events = service.generator.generate(request)
        return without_reply(events) if body.max_tokens == 0 else events

    events = run_concurrently(reply, requests, at_once=service.settings.slots)
    return CompletionEncoder(body, echoes).respond(events, stream=body.stream)


async def _echoes(body: CompletionBody, service: Service) -> list[str]:
    if not body.echo:
        return [""] * len(body.prompt)
    return [await _text_of(prompt, body.model, service) for prompt in body.prompt]


async def _text_of(prompt: TextOrTokens, name: str, service: Service) -> str:
    if isinstance(prompt, str):
        return prompt
    model = await service.catalog.get(name)
    return await with_vocabulary(model, service.pool, lambda worker: worker.detokenize(prompt))


@router.post("/responses")
async def respond(http: Request) -> Response:
    body = await read_body(http, ResponseBody)
    toolbox = await offload_if_large(http, body.toolbox)
    request = await owned_request(http, body, partial(ResponseBody.to_request, toolbox=toolbox))
    encoder, service = ResponseEncoder(body, request, toolbox), service_of(http)
    if body.asks_to_compact:
        return encoder.respond(summarise(request, service.generator), stream=body.stream)
    return encoder.respond(_with_thinking_count(request, service), stream=body.stream)


@router.post("/responses/compact")
async def compact(http: Request) -> Response:
    body = await read_body(http, ResponseBody)
    toolbox = await offload_if_large(http, body.toolbox)
    request = await owned_request(http, body, partial(ResponseBody.to_request, toolbox=toolbox))
    events = summarise(request, service_of(http).generator)
    return CompactionEncoder(body, request, toolbox).respond(events, stream=False)


async def _with_thinking_count(
    request: GenerateRequest, service: Service
) -> AsyncGenerator[ReplyEvent | ThinkingCount]:
    thinking = []
    async with aclosing(service.generator.generate(request)) as events:
        async for event in events:
            if isinstance(event, Delta) and event.thinking:
                thinking.append(event.thinking)
            elif isinstance(event, Done) and thinking:
                # A failed count must not cost the reply. The model may have been deleted meanwhile.
                with suppress(PunaError):
                    yield ThinkingCount(await count_text("".join(thinking), request.model, service))
            yield event


@router.post("/responses/input_tokens")
async def count_input(http: Request) -> Response:
    body = await read_body(http, ResponseBody)
    request = await offload_if_large(http, lambda: body.to_request(body.toolbox()))
    count = await count_prompt(request, service_of(http))
    return json_response({"object": "response.input_tokens", "input_tokens": count})
