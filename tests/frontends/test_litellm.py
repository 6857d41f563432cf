"""LiteLLM, through each of its providers that can reach Puna."""

import json

import litellm
import pytest
from pydantic import BaseModel

from tests.frontends.common import BOOK, KEY, THINKING
from tests.support.harness import HELLO_TEXT, user

PATHS = {"ollama_chat": "", "ollama": "", "openai": "/v1", "anthropic": ""}
# `ollama/` sends no tools: it describes them in the prompt, and asks for JSON.
WITH_TOOLS = ["ollama_chat", "openai", "anthropic"]


class Verdict(BaseModel):
    ok: bool


@pytest.fixture(params=PATHS)
def provider(request):
    return request.param


@pytest.fixture
def address(url, provider):
    return lambda model: {
        "model": f"{provider}/{model}",
        "api_base": url + PATHS[provider],
        "api_key": KEY,
    }


def whole_and_streamed(**request):
    request = {"messages": [user("Hi")], **request}
    chunks = litellm.completion(**request, stream=True, stream_options={"include_usage": True})
    return litellm.completion(**request), litellm.stream_chunk_builder(list(chunks))


def test_a_reply_has_its_text_and_counts(address, hello):
    for reply in whole_and_streamed(**address(hello)):
        (choice,) = reply.choices
        assert (choice.message.content, choice.finish_reason) == (HELLO_TEXT, "stop")
        assert reply.usage.completion_tokens == 5


def test_a_reply_ends_at_max_tokens(address, hello):
    for reply in whole_and_streamed(**address(hello), max_tokens=2):
        assert reply.choices[0].message.content == "Hello,"


@pytest.mark.parametrize("provider", WITH_TOOLS)
def test_a_tool_is_called_after_thinking_and_its_result_is_taken(address, caller):
    request = {**address(caller), "tools": [BOOK]}
    for reply in whole_and_streamed(**request):
        (choice,) = reply.choices
        (call,) = choice.message.tool_calls
        assert (call.function.name, json.loads(call.function.arguments)) == ("book", {"nights": 3})
        assert (choice.message.reasoning_content, choice.finish_reason) == (THINKING, "tool_calls")
        result = {"role": "tool", "tool_call_id": call.id, "content": "Booked."}
        again = litellm.completion(**request, messages=[user("Hi"), choice.message, result])
        assert again.usage.prompt_tokens > reply.usage.prompt_tokens


def test_structured_output_binds_a_model_that_would_say_something_else(address, hello):
    reply = litellm.completion(**address(hello), messages=[user("Hi")], response_format=Verdict)
    assert list(json.loads(reply.choices[0].message.content)) == ["ok"]


def test_a_missing_model_is_named(address):
    with pytest.raises(tuple(litellm.LITELLM_EXCEPTION_TYPES), match=r"absent.*not found"):
        litellm.completion(**address("absent"), messages=[user("Hi")])


@pytest.mark.parametrize("provider", ["ollama", "openai"])
def test_embeddings(address, embedder, vectors):
    reply = litellm.embedding(**address(embedder), input=list(vectors))
    assert [each["embedding"] for each in reply.data] == list(vectors.values())
