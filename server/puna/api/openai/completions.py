"""/v1/completions."""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import replace

from pydantic import Field, field_validator

from puna.api.http.json_encode import JsonObject, LazyList
from puna.api.openai.bodies import ChoicesBody
from puna.api.openai.choices import ChoicesEncoder, ChoiceState
from puna.api.shared.replies import ReplyEvent, merge_deltas
from puna.errors import BadRequestError
from puna.limits import MAX_TOP_LOGPROBS
from puna.messages.conversation import Conversation, Message
from puna.messages.generate import Logprob
from puna.service.inference.request import Done, GenerateRequest, Started
from puna.util.validation import Integer

TextOrTokens = str | list[int]

_MAX_CHOICES = 2048


def _is_tokens(value: object) -> bool:
    return isinstance(value, list) and bool(value) and all(type(each) is int for each in value)


class CompletionBody(ChoicesBody):
    prompt: list[TextOrTokens]
    suffix: str = ""
    echo: bool = False
    logprobs: Integer | None = Field(None, ge=0, le=MAX_TOP_LOGPROBS)
    max_tokens: Integer | None = Field(None, ge=-1)
    best_of: Integer = 1

    @field_validator("prompt", mode="before")
    @classmethod
    def _listed(cls, value: object) -> object:
        if isinstance(value, str) or _is_tokens(value):
            return [value]
        prompts = value if isinstance(value, list) else []
        if not prompts or not all(isinstance(each, str) or _is_tokens(each) for each in prompts):
            raise ValueError("must be a text, a list of token ids, or a list of those")
        return prompts

    @field_validator("logprobs", mode="before")
    @classmethod
    def _counted(cls, value: object) -> object:
        """Some clients send a boolean, as they would to /v1/chat/completions."""
        return (0 if value else None) if isinstance(value, bool) else value

    @property
    def scores_prompt(self) -> bool:
        return self.echo and self.logprobs is not None

    def to_requests(self, cache_owner: str) -> list[GenerateRequest]:
        """Return a request for each prompt."""
        if self.best_of > self.n:
            raise BadRequestError("best_of: Puna does not rank replies; ask for n with logprobs")
        if len(self.prompt) * self.n > _MAX_CHOICES:
            raise BadRequestError(f"prompt: a request may ask for {_MAX_CHOICES} replies at most")
        if self.suffix and (self.echo or not all(isinstance(each, str) for each in self.prompt)):
            raise BadRequestError("suffix: cannot be used with echo, or with token ids")
        common = replace(
            self.request_for(
                Conversation(()),
                self.format_grammar(),
                num_predict=1 if self.max_tokens == 0 else self.max_tokens,
                repeat_penalty=self.repetition_penalty,
            ),
            raw=not self.suffix,
            truncate=False,  # A text has no turns to drop, and its echo must be whole.
            cache_owner=cache_owner,
            top_logprobs=self.logprobs,
            scores_prompt=self.scores_prompt,
        )
        return [self._with_prompt(common, prompt) for prompt in self.prompt]

    def _with_prompt(self, request: GenerateRequest, prompt: TextOrTokens) -> GenerateRequest:
        text, tokens = (prompt, []) if isinstance(prompt, str) else ("", prompt)
        conversation = Conversation((Message("user", text),), suffix=self.suffix, is_chat=False)
        conversation = self.with_switches(conversation)
        return replace(request, conversation=conversation, context=tokens)


class CompletionEncoder(ChoicesEncoder):
    id_prefix = "cmpl-"
    chunk_kind = final_kind = "text_completion"

    def __init__(self, body: CompletionBody, echoes: list[str]) -> None:
        """`echoes` has the text that goes before the replies to each prompt."""
        super().__init__(body, len(echoes))
        self._body = body
        self._echoes = echoes
        self._columns = [_Columns() for _ in self._choices]

    def _streamed(self, choice: ChoiceState, event: ReplyEvent) -> Iterator[JsonObject]:
        entry = self._empty(choice)
        if self._body.scores_prompt:  # The prompt's scores go first, but arrive only with `Done`.
            first = choice.index - choice.index % self._n
            siblings = self._choices[first : first + self._n]
            if isinstance(event, Started):
                yield entry
            elif self._body.stream and all(each.done for each in siblings):
                yield from map(self._final, siblings)
        elif isinstance(event, Started):
            yield entry | {"text": self._echoes[choice.index // self._n]}
        elif isinstance(event, Done):
            yield entry | {"finish_reason": event.reason}
        else:
            logprobs = self._columns[choice.index].of(event.logprobs) if event.logprobs else None
            yield entry | {"text": event.text, "logprobs": logprobs}

    def _empty(self, choice: ChoiceState) -> JsonObject:
        return {"index": choice.index, "text": "", "logprobs": None, "finish_reason": None}

    def _final(self, choice: ChoiceState) -> JsonObject:
        number, reply = choice.index // self._n, merge_deltas(choice.deltas)
        echo, scored = self._echoes[number], self._choices[number * self._n].done
        logprobs = None
        if self._body.scores_prompt and scored:
            logprobs = _with_prompt_scores(echo, scored.prompt_logprobs, reply.logprobs)
        elif self._body.logprobs is not None:
            logprobs = _Columns().of(reply.logprobs)
        return {
            "index": choice.index,
            "text": echo + reply.text,
            "logprobs": logprobs,
            "finish_reason": choice.done and choice.done.reason,
        }


def _with_prompt_scores(
    echo: str, scores: Sequence[Logprob], reply: Sequence[Logprob]
) -> JsonObject:
    """The first token has no score. Its text is what the other pieces leave: nothing, for BOS."""
    text = echo.encode()
    left = len(text) - sum(len(entry.piece) for entry in scores)
    # The pieces are longer than the text where SentencePiece has put a space before it.
    columns = _Columns(min(left, 0)).of([Logprob(text[: max(left, 0)], 0), *scores, *reply])
    columns["token_logprobs"][0] = None
    return columns | {"top_logprobs": LazyList(_top_logprobs, [None, *scores, *reply])}


class _Columns:
    """Writes logprobs in the completions format. Text offsets run on from one call to the next."""

    def __init__(self, offset: int = 0) -> None:
        self._offset = offset
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def of(self, entries: Sequence[Logprob]) -> JsonObject:
        offsets = []
        for entry in entries:
            offsets.append(max(self._offset, 0))
            self._offset += len(self._decoder.decode(entry.piece))
        return {
            "tokens": LazyList(_spelling, [entry.piece for entry in entries]),
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": LazyList(_top_logprobs, entries),
            "text_offset": offsets,
        }


def _top_logprobs(entry: Logprob | None) -> dict[str, float] | None:
    """Return the likeliest tokens and the chosen one. Of two spelt alike, the likelier stays."""
    if entry is None:
        return None
    alternatives: dict[str, float] = {}
    for piece, logprob in (*entry.top, (entry.piece, entry.logprob)):
        alternatives.setdefault(_spelling(piece), logprob)
    return alternatives


def _spelling(piece: bytes) -> str:
    try:
        return piece.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)
