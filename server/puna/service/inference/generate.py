"""Generate and chat: resolve the model, build the prompt, submit it, and stream the reply."""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import AbstractContextManager, aclosing, closing, nullcontext
from dataclasses import dataclass, field, replace
from typing import Protocol, TypeVar

from puna.catalog.catalog import Catalog
from puna.catalog.model import Model
from puna.errors import BadRequestError
from puna.limits import check_grammar_length
from puna.messages.generate import CompileGrammar, Delta, Finish, Generation, text_tokens
from puna.metrics import metered
from puna.options import Options, draft_limits, merge_options, unknown_options
from puna.pool.loaded_models import Lease
from puna.pool.pool import Pool
from puna.pool.worker_client import WorkerClient
from puna.service.inference.activity import Activity, Tracked
from puna.service.inference.context_shift import ContextShifter
from puna.service.inference.load_request import LoadPlanner
from puna.service.inference.output_plan import OutputPlan, plan_output
from puna.service.inference.prompt import Prompt, PromptBuilder, resolve_chat_input
from puna.service.inference.reply_check import ReplyCheck
from puna.service.inference.request import Done, Durations, GenerateRequest, Started
from puna.service.inference.templating import Templating

log = logging.getLogger(__name__)

Result = TypeVar("Result")

_MIN_LOGGED_PROMPT = 64  # The cache's part in a prompt of fewer tokens is not worth a log line.


@dataclass(slots=True)
class LeasedModel:
    """A loaded model as one request uses it. The holder must release `lease`."""

    lease: Lease
    model: Model
    options: Options
    num_ctx: int
    warnings: list[str]
    loaded_at_ns: int
    template_warning: str = ""  # It was logged when the template was chosen.


class PinHooks(Protocol):
    """What the prompt cache's pins need to know of requests."""

    def preparing(self, model: Model) -> AbstractContextManager[None]:
        """Surround the load of a request's model, and the building of its prompt."""

    async def restore_for(self, prompt: Prompt, model: Model, worker: WorkerClient) -> None:
        """Compute any pinned text in this prompt whose snapshots are missing."""


@dataclass(frozen=True, slots=True)
class Generator:
    _load_planner: LoadPlanner
    _catalog: Catalog
    _templating: Templating
    _pool: Pool
    _pins: PinHooks
    activity: Activity = field(default_factory=Activity)

    async def generate(self, request: GenerateRequest) -> AsyncGenerator[Started | Delta | Done]:
        """Yield `Started`, the reply's parts and one `Done`. Closing this frees the KV slot."""
        started = time.perf_counter_ns()
        model = await self._catalog.describe(request.model)
        if not request.conversation.messages:
            yield await self._load_or_unload(request, model)
            return
        with self.activity.track(request, model) as tracked:
            leased, prompt, plan = await self.prepare(request, model)
            try:
                if request.render_only:
                    text = await _prompt_text(request, prompt, leased.lease.worker)
                    yield Done("render", leased.warnings, rendered=text)
                    return
                if leased.options.prompt_cache != "off":
                    await self._pins.restore_for(prompt, model, leased.lease.worker)
                check = ReplyCheck(self._templating, request.grammar, plan.expected.tools)
                reply = _submit(request, leased, prompt, plan, started, tracked, check)
                async with aclosing(reply) as events:
                    async for event in events:
                        yield event
            finally:
                leased.lease.release()

    async def prepare(
        self, request: GenerateRequest, model: Model
    ) -> tuple[LeasedModel, Prompt, OutputPlan]:
        """Load the model and build the prompt. A bad request is refused before the load."""

        async def build(leased: LeasedModel) -> tuple[LeasedModel, Prompt, OutputPlan]:
            worker = leased.lease.worker
            builder = PromptBuilder(request, options, leased.num_ctx, worker, self._templating)
            prompt = await builder.build(chat_input, model)
            plan = plan_output(request, chat_input, prompt)
            leased.warnings += [*chat_input.warnings, *prompt.warnings, *plan.warnings]
            leased.template_warning = chat_input.choice.fallback_warning
            return leased, prompt, plan

        with self._pins.preparing(model):
            options = await _checked_options(request, model)
            chat_input = await resolve_chat_input(request, model, self._templating)
            return await self._lease(request, model, options, build)

    async def _load_or_unload(self, request: GenerateRequest, model: Model) -> Done:
        async def loaded(leased: LeasedModel) -> LeasedModel:
            return leased

        if request.keep_alive == 0:
            await self._pool.unload(model.weights)
            return Done("unload")
        with self._pins.preparing(model):
            options = await _checked_options(request, model)
            leased = await self._lease(request, model, options, loaded)
        leased.lease.release()
        return Done("load", leased.warnings)

    async def _lease(
        self,
        request: GenerateRequest,
        model: Model,
        options: Options,
        first_use: Callable[[LeasedModel], Awaitable[Result]],
    ) -> Result:
        """The pool runs `first_use` again on a new worker if it finds the old one dead."""
        load_request = self._load_planner.load_request(model, options, request.keep_alive)
        await self._catalog.prepare(model)

        async def with_lease(lease: Lease) -> Result:
            loaded = lease.loaded_model
            num_ctx, warnings = self._load_planner.context_length(model, options, loaded)
            loaded.num_ctx = num_ctx
            warnings = model.repairs + warnings + unknown_options(request.options)
            warnings += loaded.warnings_for(load_request)
            now = time.perf_counter_ns()
            return await first_use(LeasedModel(lease, model, options, num_ctx, warnings, now))

        return (await self._pool.lease(load_request, with_lease))[1]


def check_token_ids(ids: Collection[int], model: Model, name: str) -> None:
    """The worker checks the ids too, but by then a stream has sent its HTTP status."""
    size = model.header.length("tokenizer.ggml.tokens") if ids else 0
    for token in (min(ids), max(ids)) if size else ():
        if not 0 <= token < size:
            raise BadRequestError(
                f"{name}: token id {token} is outside the vocabulary (0 to {size - 1})"
            )


async def _checked_options(request: GenerateRequest, model: Model) -> Options:
    require_generator(model, "chat" if request.conversation.is_chat else "generate")
    if request.grammar:
        check_grammar_length(request.grammar.field, len(request.grammar.source))

    def read() -> Options:
        options = merge_options(model.recipe.parameters, request.options)
        check_token_ids(options.logit_bias, model, "options.logit_bias")
        return options

    # logit_bias can be huge: some clients ban a whole alphabet, token by token.
    return await asyncio.to_thread(read) if request.options.get("logit_bias") else read()


def require_generator(model: Model, job: str) -> None:
    if model.header.is_embedder:
        raise BadRequestError(f"{model.name} does not support {job}: it is an embedding model")
    if not model.header.tensors:
        raise BadRequestError(f"{model.name} does not support {job}: its GGUF has no tensors")


async def _submit(
    request: GenerateRequest,
    leased: LeasedModel,
    prompt: Prompt,
    plan: OutputPlan,
    started: int,
    tracked: Tracked,
    check: ReplyCheck,
) -> AsyncGenerator[Started | Delta | Done]:
    worker, parser, shifter = leased.lease.worker, plan.output_parser, None
    generation = _generation(request, leased, prompt, plan, tracked.ticket)
    if prompt.shorten:
        shifter = ContextShifter(prompt, prompt.shorten, worker, leased.num_ctx)
        generation = replace(generation, context_limit=shifter.limit)
    if generation.grammar:
        await worker.call(CompileGrammar(generation.grammar))
    with (
        closing(shifter) if shifter else nullcontext(),
        metered(leased.model.name, len(prompt.tokens), started) as count,
        worker.submit(generation, leased.lease.release) as events,
        tracked.submitted(prompt, generation, worker, events),
    ):
        if shifter:
            events.on_answer = shifter.on_event
        yield Started(len(prompt.tokens))
        while not isinstance(event := await events.next(), Finish):
            if isinstance(event, Delta):
                for part in parser.feed(event) if parser else (event,):
                    yield check.note(part)
        count(event)
    await tracked.finished(event.counts)
    for part in parser.close(is_cut=event.reason != "stop") if parser else ():
        yield check.note(part)
    leased.warnings += await check.finish(is_cut=event.reason != "stop")
    leased.warnings += shifter.warnings if shifter else []
    leased.warnings += [event.warning] if event.warning else []
    leased.warnings += _ending_warnings(event, leased.options, leased.num_ctx)
    leased.warnings += plan.ending_warnings() + leased.lease.loaded_model.move_warnings()
    _log_reply(leased, event, len(prompt.tokens))
    yield _done(event, leased, shifter.prompt if shifter else prompt, started)


def _generation(
    request: GenerateRequest, leased: LeasedModel, prompt: Prompt, plan: OutputPlan, ticket: int
) -> Generation:
    options, num_ctx = leased.options, leased.num_ctx
    room = num_ctx if prompt.shorten else max(1, num_ctx - len(prompt.tokens))
    sampling = options.sampling(num_ctx)
    if bans := tuple((token, -math.inf) for token in prompt.banned_tokens):
        sampling = replace(sampling, logit_bias=sampling.logit_bias + bans)
    parameters = leased.model.recipe.parameters
    draft_limit, model_draft_limit = draft_limits(options, parameters, request.options)
    control = leased.lease.worker.loaded.special.control
    answer_stops = plan.answer_stops(tuple(options.stop), control)
    waiting = set(answer_stops.stops if answer_stops else ())
    return Generation(
        prompt.tokens,
        max_tokens=min(options.reply_limit or room, room),
        sampling=sampling,
        stop=(*(each for each in options.stop if each not in waiting), *prompt.stops),
        answer_stops=answer_stops,
        tools_end=prompt.tools_end,
        end_tokens=leased.model.end_tokens | prompt.end_tokens,
        top_logprobs=request.top_logprobs,
        scores_prompt=request.scores_prompt,
        grammar=plan.grammar,
        thinking_budget=plan.thinking_budget,
        chunk_limit=options.num_batch if options.num_batch > 0 else None,
        threads=options.threads,
        draft_limit=draft_limit,
        model_draft_limit=model_draft_limit,
        cache_use=options.prompt_cache,
        cache_owner=request.cache_owner,
        stream=request.stream,
        images=prompt.images,
        adapters=leased.model.adapters,
        line_limits=request.line_limits,
        ticket=ticket,
    )


def _log_reply(leased: LeasedModel, finish: Finish, prompt_length: int) -> None:
    model, counts = leased.model, finish.counts
    loaded = leased.lease.loaded_model
    logged = (leased.template_warning, *model.repairs, *loaded.warnings, *loaded.move_warnings())
    for warning in leased.warnings:
        if warning not in logged:
            log.warning("%s: %s", model.name, warning)
    if prompt_length >= _MIN_LOGGED_PROMPT or counts.cached_from != "a slot":
        source = counts.cached_from if counts.cached else "the cache"
        log.info("%s: %d of %d tokens from %s", model.name, counts.cached, prompt_length, source)


def _done(finish: Finish, leased: LeasedModel, prompt: Prompt, started: int) -> Done:
    tokens = text_tokens(prompt.tokens) if prompt.images else prompt.tokens
    is_bos_added = prompt.tokens[0] == leased.lease.worker.loaded.added_bos
    total_ns = time.perf_counter_ns() - started
    return Done(
        "stop" if finish.reason == "stop" else "length",
        leased.warnings,
        finish.counts,
        Durations(total_ns, leased.loaded_at_ns - started, finish.prefill_ns, finish.decode_ns),
        tokens[is_bos_added:] + finish.tokens,
        stop_string=finish.stop_string,
        is_prompt_cut=prompt.is_cut,
        prompt_logprobs=finish.prompt_logprobs,
    )


async def _prompt_text(request: GenerateRequest, prompt: Prompt, worker: WorkerClient) -> str:
    if prompt.is_cut:
        return await worker.detokenize(prompt.tokens)
    before = await worker.detokenize(request.context) if request.context else ""
    return before + str(prompt.text)


def _ending_warnings(finish: Finish, options: Options, num_ctx: int) -> list[str]:
    """Say why a reply was cut short, unless it reached a limit that the client set."""
    cut = f"The reply was cut after {finish.counts.generated} tokens"
    if finish.reason == "memory":
        return [f"{cut}, because there is no memory for a larger KV cache."]
    if finish.reason == "stop" or finish.counts.generated == options.num_predict:
        return []
    if finish.counts.generated == options.reply_limit:
        return [f"{cut}, the limit where num_predict is not set."]
    return [f"{cut}, because the context (num_ctx {num_ctx}) is full."]
