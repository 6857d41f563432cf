"""A streaming chat client for each dialect. It shares the servers' cores, so it parses last."""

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


@dataclass(frozen=True, slots=True)
class Timing:
    """Seconds since the request was sent."""

    first_token: float
    last_token: float
    end: float
    tokens: int
    prompt_tokens: int

    @property
    def per_token(self) -> float:
        return (self.last_token - self.first_token) / (self.tokens - 1)


def send(port: int, path: str, body: bytes | dict[str, Any]) -> list[tuple[float, bytes]]:
    """POST, and give each line of the reply with the time at which it came."""
    data = body if isinstance(body, bytes) else json.dumps(body).encode()
    with closing(HTTPConnection("127.0.0.1", port, timeout=600)) as connection:
        started = time.perf_counter()
        connection.request("POST", path, data, {"Content-Type": "application/json"})
        response = connection.getresponse()
        lines = [(time.perf_counter() - started, line) for line in response]
    if response.status >= 300:
        raise RuntimeError(f"{path} answered {response.status}: {lines[-1][1].decode()}")
    return lines


def ollama_chat(port: int, prompt: str, tokens: int) -> Timing:
    options = {"temperature": 0, "repeat_penalty": 1, "num_ctx": NUM_CTX, "num_predict": tokens}
    body = {"model": MODEL_NAME, "messages": _messages(prompt), "options": options}
    chunks = [(moment, json.loads(line)) for moment, line in send(port, "/api/chat", body)]
    end, final = chunks[-1]
    if not final.get("done"):
        raise RuntimeError(f"the reply did not end well: {final}")
    moments = [moment for moment, chunk in chunks if chunk["message"]["content"]] or [end]
    return Timing(moments[0], moments[-1], end, final["eval_count"], final["prompt_eval_count"])


def openai_chat(port: int, prompt: str, tokens: int) -> Timing:
    body = {
        "messages": _messages(prompt),
        "temperature": 0,
        "max_tokens": tokens,
        "stream": True,
        "stream_options": {"include_usage": True},
    }
    chunks = [
        (moment, json.loads(line.removeprefix(b"data: ")))
        for moment, line in send(port, "/v1/chat/completions", body)
        if line.startswith(b"data: {")
    ]
    end, usage = chunks[-1][0], chunks[-1][1]["usage"]
    moments = [
        moment
        for moment, chunk in chunks
        if any(choice["delta"].get("content") for choice in chunk["choices"])
    ] or [end]
    return Timing(moments[0], moments[-1], end, usage["completion_tokens"], usage["prompt_tokens"])


def _messages(prompt: str) -> list[dict[str, str]]:
    return [{"role": "system", "content": SYSTEM}, {"role": "user", "content": prompt}]
