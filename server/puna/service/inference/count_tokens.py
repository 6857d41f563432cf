"""How many tokens a request would take."""

import sys
from dataclasses import replace

from puna.errors import PromptTooLongError
from puna.messages.worker import Tokenize
from puna.options import merge_options
from puna.pool.worker_client import WorkerClient
from puna.service import Service
from puna.service.inference.load_request import with_vocabulary
from puna.service.inference.prompt import PromptBuilder, resolve_chat_input
from puna.service.inference.request import GenerateRequest


async def count_prompt(request: GenerateRequest, service: Service) -> int:
    """Count the whole prompt, whether or not it fits. Only images make this load the weights."""
    request = replace(request, truncate=False)
    if any(message.images for message in request.conversation.messages):
        return await _count_with_weights(request, service)
    model = await service.catalog.get(request.model)
    options = merge_options(model.recipe.parameters, request.options)
    chat_input = await resolve_chat_input(request, model, service.templating)

    async def count(worker: WorkerClient) -> int:
        builder = PromptBuilder(request, options, sys.maxsize, worker, service.templating)
        return len((await builder.build(chat_input, model)).tokens)

    return await with_vocabulary(model, service.pool, count)


async def _count_with_weights(request: GenerateRequest, service: Service) -> int:
    model = await service.catalog.describe(request.model)
    try:
        leased, prompt, _ = await service.generator.prepare(request, model)
    except PromptTooLongError as error:
        return error.tokens
    leased.lease.release()
    return len(prompt.tokens)


async def count_text(text: str, name: str, service: Service) -> int:
    job = Tokenize(text, add_special=False, parse_special=False, with_pieces=False)
    model = await service.catalog.get(name)
    tokens, _ = await with_vocabulary(model, service.pool, lambda worker: worker.call(job))
    return len(tokens)
