"""A client for each dialect. It shares the servers' cores, so it parses last."""

import itertools
import json
import time
from contextlib import closing
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

MODEL_NAME = "bench"
NUM_CTX = 4096
# Given to every server, so that no template's default changes the prompt.
SYSTEM = "You are a helpful assistant."
_SAMPLED = {"temperature": 0.8, "top_k": 40, "top_p": 0.9, "min_p": 0}


@dataclass(frozen=True, slots=True)
class Chat:
    turns: tuple[str, ...]  # the user's and the assistant's by turns
    tokens: int
    system: str = SYSTEM
    num_ctx: int | None = NUM_CTX  # llama-server has no such option
    schema: dict[str, Any] | None = None  # that the reply must fit
    seed: int | None = None  # Without one, the reply is greedy.

    @property
    def sampling(self) -> dict[str, float]:
        """Both dialects have these names. All are given, as the servers' defaults differ."""
        if self.seed is None:
            return {"temperature": 0, "repeat_penalty": 1}
        return {**_SAMPLED, "repeat_penalty": 1, "seed": self.seed}

    @property
    def messages(self) -> list[dict[str, str]]:
        roles = itertools.chain(["system"], itertools.cycle(["user", "assistant"]))
        texts = (self.system, *self.turns)
        return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=False)]


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds since the request was sent."""

    first_token: float
    last_token: float
    end: float
    tokens: int
    prompt_tokens: int
    text: str
    longest_gap: float  # between two tokens

    @property
    def per_token(self) -> float:
        return (self.last_token - self.first_token) / (self.tokens - 1)


def send(port: int, path: str, body: bytes | dict[str, Any]) -> list[tuple[float, bytes]]:
    """POST, and give each line of the reply with the time at which it came."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(HTTPConnection("127.0.0.1", port, timeout=1800)) as connection:
        started = time.perf_counter()
        connection.request("POST", path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        lines = [(time.perf_counter() - started, line) for line in response]
    if response.status >= 300:
        raise RuntimeError(
            f"{path} answered {response.status}: {b''.join(line for _, line in lines)!r}"
        )
    return lines


def ollama_chat(port: int, chat: Chat, more_options: dict[str, int]) -> Timing:
    options = {**chat.sampling, "num_predict": chat.tokens, **more_options}
    if chat.num_ctx:
        options["num_ctx"] = chat.num_ctx
    body = {
        "model": MODEL_NAME,
        "messages": chat.messages,
        "options": options,
        "format": chat.schema,
    }
    chunks = [(moment, json.loads(line)) for moment, line in send(port, "/api/chat", body)]
    end, final = chunks[-1]
    if not final.get("done"):
        raise RuntimeError(f"the reply did not end well: {final}")
    parts = [(moment, chunk["message"]["content"]) for moment, chunk in chunks]
    return _timing(parts, end, final["eval_count"], final["prompt_eval_count"])


def openai_chat(port: int, chat: Chat) -> Timing:
    body = {
        "messages": chat.messages,
        **chat.sampling,
        "max_tokens": chat.tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    if chat.schema:
        body["response_format"] = {"type": "json_schema", "json_schema": {"schema": chat.schema}}
    chunks = [
        (moment, json.loads(line.removeprefix(b"data: ")))
        for moment, line in send(port, "/v1/chat/completions", body)
        if line.startswith(b"data: {")
    ]
    if not (chunks and "usage" in chunks[-1][1]):
        raise RuntimeError(f"the reply did not end well: {chunks[-1:]}")
    end, usage = chunks[-1][0], chunks[-1][1]["usage"]
    parts = [
        (moment, choice["delta"].get("content") or "")
        for moment, chunk in chunks
        for choice in chunk["choices"]
    ]
    return _timing(parts, end, usage["completion_tokens"], usage["prompt_tokens"])


def embed(port: int, path: str, texts: list[str]) -> float:
    """Gives the seconds until the last byte. Both dialects take the same body."""
    lines = send(port, path, {"model": MODEL_NAME, "input": texts})
    reply = json.loads(b"".join(line for _, line in lines))
    if len(reply.get("embeddings") or reply["data"]) != len(texts):
        raise RuntimeError(f"{path} did not give a vector for each text")
    return lines[-1][0]


def _timing(parts: list[tuple[float, str]], end: float, tokens: int, prompt_tokens: int) -> Timing:
    moments = [moment for moment, text in parts if text] or [end]
    gap = max((later - moment for moment, later in itertools.pairwise(moments)), default=0)
    text = "".join(text for _, text in parts)
    return Timing(moments[0], moments[-1], end, tokens, prompt_tokens, text, gap)
