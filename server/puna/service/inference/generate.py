"""Generate and chat: resolve the model, build the prompt, submit it, and report the reply."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Collection
from contextlib import aclosing
from dataclasses import dataclass, field, replace

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.config import Settings
from puna.errors import BadRequestError
from puna.limits import check_grammar_length
from puna.messages.generate import Delta, Finish, Generation, text_tokens
from puna.metrics import metered
from puna.options import Options, merge_options, unknown_options
from puna.pool.loaded_models import Lease
from puna.pool.pool import Pool
from puna.service.inference.context_shift import ContextShifter
from puna.service.inference.load_request import LoadPlanner
from puna.service.inference.multimodal import check_prompt_images
from puna.service.inference.output_plan import OutputPlan, plan_output
from puna.service.inference.prompt import Prompt, PromptBuilder, resolve_chat_input
from puna.service.inference.request import Done, Durations, GenerateRequest, Started
from puna.service.inference.templating import Templating

log = logging.getLogger(__name__)

_WORTH_LOGGING = 64  # tokens in a prompt


@dataclass(slots=True)
class Prepared:
    """A request up to the point of submitting it. Whoever has one releases its lease."""

    lease: Lease
    model: Model
    options: Options
    num_ctx: int
    warnings: list[str]
    load_duration: int
    prompt: Prompt | None = None
    shifter: ContextShifter | None = None  # It is there if the chat has old turns that may go.
    fallback: str = ""  # of the template
    plan: OutputPlan = field(default_factory=OutputPlan)


class Generator:
    def __init__(
        self, settings: Settings, catalog: Catalog, templating: Templating, pool: Pool
    ) -> None:
        self._catalog = catalog
        self._templating = templating
        self._pool = pool
        self._load_planner = LoadPlanner(settings)

    async def reply(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta | Done]:
        """`Started`, the reply's parts and one `Done`. Closing the generator frees its slot."""
        started = time.perf_counter_ns()
        model = await self._catalog.describe(request.model)
        if not request.conversation.messages and request.keep_alive == 0:
            await self._pool.unload(model.weights)
            yield Done("unload")
            return
        prepared = await self.prepare(request, model, started)
        lease = prepared.lease
        try:
            if not (prompt := prepared.prompt):
                yield Done("load", prepared.warnings)
            elif request.render_only:
                text = await _text(request, prompt, lease)
                yield Done("render", prepared.warnings, rendered=text)
            else:
                async with aclosing(_generate(request, prepared, prompt, started)) as events:
                    async for event in events:
                        yield event
        finally:
            if prepared.shifter:
                prepared.shifter.close()
            lease.release()

    async def prepare(self, request: GenerateRequest, model: Model, started: int) -> Prepared:
        """Load the model, and build the prompt if there is one."""
        _require_generator(model, "chat" if request.conversation.is_chat else "generate")
        if request.grammar:
            check_grammar_length(request.grammar.field, len(request.grammar.source))
        options = await _options(request, model)
        load_request = self._load_planner.load_request(model, options, request.keep_alive)
        await check_prompt_images(request.conversation, model)
        has_prompt = bool(request.conversation.messages)
        chat_input = (
            await resolve_chat_input(request, model, self._templating) if has_prompt else None
        )
        await self._catalog.prepare(model)

        async def with_worker(lease: Lease) -> Prepared:
            num_ctx, warnings = self._load_planner.context_length(
                model, options, lease.loaded_model
            )
            lease.loaded_model.num_ctx = num_ctx
            warnings += unknown_options(request.options) + lease.loaded_model.warnings_for(
                load_request
            )
            waited = time.perf_counter_ns() - started
            prepared = Prepared(lease, model, options, num_ctx, model.repairs + warnings, waited)
            if chat_input:
                builder = PromptBuilder(request, options, num_ctx, lease.worker, self._templating)
                prepared.prompt = await builder.build(chat_input, model)
                prepared.warnings += prepared.prompt.warnings
                if prepared.prompt.chat:
                    prepared.shifter = ContextShifter(builder, prepared.prompt)
                prepared.fallback = chat_input.choice.fallback
                prepared.plan = plan_output(request, chat_input, prepared.prompt)
                prepared.warnings += prepared.plan.warnings
            return prepared

        return (await self._pool.lease(load_request, with_worker))[1]


def check_token_ids(ids: Collection[int], model: Model, field: str) -> None:
    """The worker checks them too, but by then a stream has its status."""
    size = model.header.length("tokenizer.ggml.tokens") if ids else 0
    for token in (min(ids), max(ids)) if size else ():
        if not 0 <= token < size:
            raise BadRequestError(
                f"{field}: token id {token} is outside the vocabulary (0 to {size - 1})"
            )


async def _options(request: GenerateRequest, model: Model) -> Options:
    def read() -> Options:
        options = merge_options(model.recipe.parameters, request.options)
        check_token_ids(options.logit_bias, model, "options.logit_bias")
        return options

    # Some clients ban a whole script, token by token.
    return await asyncio.to_thread(read) if request.options.get("logit_bias") else read()


def _require_generator(model: Model, job: str) -> None:
    if model.header.is_embedder:
        raise BadRequestError(f"{model.name} does not support {job}: it is an embedding model")
    if not model.header.tensors:
        raise BadRequestError(f"{model.name} does not support {job}: its GGUF has no tensors")


async def _generate(
    request: GenerateRequest, prepared: Prepared, prompt: Prompt, started: int
) -> AsyncGenerator[Started | Delta | Done]:
    lease, output_parser = prepared.lease, prepared.plan.output_parser
    generation = _generation(request, prepared, prompt)
    if generation.grammar:
        await lease.worker.compile(generation.grammar)
    meter = metered(prepared.model.name, len(prompt.tokens), started)
    with meter as count, lease.worker.generate(generation, lease.release) as events:
        if prepared.shifter:
            events.on_answer = prepared.shifter.notice
        yield Started(len(prompt.tokens))
        while not isinstance(event := await events.next(), Finish):
            if isinstance(event, Delta):
                for part in output_parser.feed(event) if output_parser else (event,):
                    yield part
        count(event)
    for part in output_parser.close(is_cut=event.reason != "stop") if output_parser else ():
        yield part
    yield _done(event, prepared, prompt, started)


def _generation(request: GenerateRequest, prepared: Prepared, prompt: Prompt) -> Generation:
    options, num_ctx = prepared.options, prepared.num_ctx
    room, limit = max(1, num_ctx - len(prompt.tokens)), None
    if prepared.shifter:
        room, limit = num_ctx, prepared.shifter.limit
    sampling = options.sampling(num_ctx)
    if bans := tuple((token, -math.inf) for token in prompt.banned_tokens):
        sampling = replace(sampling, logit_bias=sampling.logit_bias + bans)
    return Generation(
        prompt.tokens,
        max_tokens=min(options.reply_limit or room, room),
        sampling=sampling,
        stop=(*options.stop, *prompt.stops),
        end_tokens=prepared.model.end_tokens | prompt.end_tokens,
        top_logprobs=request.top_logprobs,
        scores_prompt=request.scores_prompt,
        grammar=prepared.plan.grammar,
        thinking_budget=prepared.plan.thinking_budget,
        chunk_limit=options.num_batch if options.num_batch > 0 else None,
        threads=options.threads,
        draft_limit=options.draft_num_predict if options.draft_num_predict >= 0 else None,
        cache_use=options.prompt_cache,
        cache_owner=request.cache_owner,
        stream=request.stream,
        images=prompt.images,
        adapters=prepared.model.adapters,
        context_limit=limit,
    )


def _done(finish: Finish, prepared: Prepared, prompt: Prompt, started: int) -> Done:
    model, length, shifter = prepared.model, len(prompt.tokens), prepared.shifter
    warnings = prepared.warnings + (shifter.warnings if shifter else [])
    warnings += _ending_warnings(finish, prepared.options, prepared.num_ctx)
    warnings += prepared.plan.ending_warnings()
    logged_once = (prepared.fallback, *model.repairs, *prepared.lease.loaded_model.warnings)
    for warning in warnings:
        if warning not in logged_once:
            log.warning("%s: %s", model.name, warning)
    if length >= _WORTH_LOGGING or finish.counts.cached_from != "a slot":
        source = finish.counts.cached_from if finish.counts.cached else "the cache"
        log.info("%s: %d of %d tokens from %s", model.name, finish.counts.cached, length, source)
    last = shifter.prompt if shifter else prompt
    is_bos_added = last.tokens[0] == prepared.lease.worker.loaded.added_bos
    total_ns = time.perf_counter_ns() - started
    return Done(
        "stop" if finish.reason == "stop" else "length",
        warnings,
        finish.counts,
        Durations(total_ns, prepared.load_duration, finish.prefill_ns, finish.decode_ns),
        (text_tokens(last.tokens) if last.images else last.tokens)[is_bos_added:] + finish.tokens,
        stop_string=finish.stop_string,
        prompt_logprobs=finish.prompt_logprobs,
    )


async def _text(request: GenerateRequest, prompt: Prompt, lease: Lease) -> str:
    if prompt.is_cut:
        return await lease.worker.detokenize(prompt.tokens)
    before = await lease.worker.detokenize(request.context) if request.context else ""
    return before + str(prompt.text)


def _ending_warnings(finish: Finish, options: Options, num_ctx: int) -> list[str]:
    """Why a reply was cut short, unless it was by a limit that the client set."""
    cut = f"The reply was cut after {finish.counts.generated} tokens"
    if finish.reason == "memory":
        return [f"{cut}, because there is no memory for a larger KV cache."]
    if finish.reason == "stop" or finish.counts.generated == options.num_predict:
        return []
    if finish.counts.generated == options.reply_limit:
        return [f"{cut}, the limit where num_predict is not set."]
    return [f"{cut}, because the context (num_ctx {num_ctx}) is full."]
