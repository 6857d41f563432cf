"""/infill, in llama-server's format, which llama.vim and llama.vscode use."""

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from fastapi import Request, Response
from pydantic import Field

from puna.api.cache_owners import owned_request
from puna.api.http.json_encode import JsonObject
from puna.api.http.request_body import new_router, read_body, service_of
from puna.api.http.responses import StreamEncoder
from puna.api.shared.fields import CompatBody, schema_grammar
from puna.api.shared.replies import ReplyEvent, without_empty, without_reply
from puna.messages.conversation import Conversation, Message
from puna.messages.generate import Delta, LineLimits
from puna.service.inference.request import Done, EditorContext, GenerateRequest
from puna.service.manage.default_model import named_or_only_capable
from puna.util.validation import Fields, Integer

_MAX_FILES = 1024
_MAX_RESPONSE_FIELDS = 256

router = new_router()


class ExtraFile(Fields):
    text: str
    filename: str = "tmp"


class InfillBody(CompatBody):
    input_prefix: str
    input_suffix: str
    input_extra: list[ExtraFile] = Field(default_factory=list, max_length=_MAX_FILES)
    prompt: str = ""
    n_predict: Integer | None = None
    max_tokens: Integer | None = None
    n_indent: Integer = Field(0, ge=0)
    t_max_predict_ms: float = 0
    n_cmpl: Integer = Field(1, ge=1, le=1)
    cache_prompt: bool = True
    json_schema: dict[str, Any] | None = None
    response_fields: list[str] = Field(default_factory=list, max_length=_MAX_RESPONSE_FIELDS)

    @property
    def reply_limit(self) -> int | None:
        """With 0, the prompt is only cached."""
        return self.max_tokens if self.n_predict is None else self.n_predict

    def to_request(self) -> GenerateRequest:
        self.refuse(
            n_probs="/infill gives no probabilities; ask /v1/completions for logprobs",
            lora="an adapter belongs to a model, so name a model that has it",
        )
        question = Message("user", self.input_prefix)
        request = self.request_for(
            Conversation((question,), suffix=self.input_suffix, is_chat=False),
            None if self.json_schema is None else schema_grammar(self.json_schema, "json_schema"),
            num_predict=1 if self.reply_limit == 0 else self.reply_limit,
            prompt_cache=None if self.cache_prompt else "off",
        )
        files = tuple((each.filename, each.text) for each in self.input_extra)
        seconds = self.t_max_predict_ms / 1000 if self.t_max_predict_ms > 0 else math.inf
        return replace(
            request,
            truncate=True,
            editor=EditorContext(files, self.prompt),
            line_limits=LineLimits(self.n_indent, seconds),
        )


class InfillEncoder(StreamEncoder[ReplyEvent]):
    def __init__(self, body: InfillBody, request: GenerateRequest) -> None:
        self._body, self._request = body, request
        self._texts: list[str] = []
        self._last: JsonObject = {}

    def encode_event(self, event: ReplyEvent) -> Iterator[JsonObject]:
        if isinstance(event, Done):
            self._last = self._selected(self._ending(event))
            yield self._last
        elif self._body.stream:
            yield _part(event.text if isinstance(event, Delta) else "")
        elif isinstance(event, Delta):
            self._texts.append(event.text)

    def final_response(self) -> JsonObject:
        return self._last

    def keep_alive(self) -> JsonObject:
        return _part("")

    def _ending(self, done: Done) -> JsonObject:
        counts, durations = done.counts, done.durations
        assert durations
        # A limit on lines shows as the stop string "\n".
        is_limit = done.stop_string == "\n" and "\n" not in self._request.options.get("stop", ())
        stop_type = "word" if done.stop_string else "eos"
        return _part("".join(self._texts)) | {
            "stop": True,
            "model": self._request.model,
            "tokens_predicted": counts.generated,
            "tokens_evaluated": counts.prompt,
            "tokens_cached": counts.prompt + max(0, counts.generated - 1),  # The slot holds these.
            "truncated": done.is_prompt_cut,
            "stop_type": "limit" if is_limit or done.reason == "length" else stop_type,
            "stopping_word": "" if is_limit else done.stop_string,
            "timings": {
                "cache_n": counts.cached,
                **_timings("prompt", counts.prefilled, durations.prefill_ns),
                **_timings("predicted", counts.generated, durations.decode_ns),
            },
            **without_empty({"warnings": done.warnings}),
        }

    def _selected(self, reply: JsonObject) -> JsonObject:
        """A nested field is named by its path, as in "timings/prompt_n", and keeps that name."""
        if not self._body.response_fields:
            return reply
        paths = reply | {f"timings/{key}": value for key, value in reply["timings"].items()}
        return {path: paths[path] for path in self._body.response_fields if path in paths}


def _part(text: str) -> JsonObject:
    return {"index": 0, "content": text, "stop": False}


def _timings(phase: str, tokens: int, nanoseconds: int) -> JsonObject:
    return {
        f"{phase}_n": tokens,
        f"{phase}_ms": nanoseconds / 1e6,
        f"{phase}_per_token_ms": nanoseconds / 1e6 / max(1, tokens),
        f"{phase}_per_second": tokens * 1e9 / nanoseconds,
    }


@router.post("/infill")
async def infill(http: Request) -> Response:
    body, service = await read_body(http, InfillBody), service_of(http)
    request = await owned_request(http, body, InfillBody.to_request)
    request = replace(request, model=await named_or_only_capable(body.model, "insert", service))
    events = service.generator.generate(request)
    events = without_reply(events) if body.reply_limit == 0 else events
    return InfillEncoder(body, request).respond(events, stream=body.stream)
