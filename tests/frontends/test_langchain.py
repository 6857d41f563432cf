"""LangChain, through Ollama's routes and OpenAI's."""

import operator
from functools import reduce

import pytest
from langchain_core.messages import HumanMessage, ToolMessage
from langchain_ollama import ChatOllama, OllamaEmbeddings, OllamaLLM
from langchain_openai import ChatOpenAI, OpenAIEmbeddings
from pydantic import BaseModel, Field

from tests.frontends.common import BEARER, BOOK, KEY, THINKING
from tests.support.harness import HELLO_TEXT


class Room(BaseModel):
    nights: int = Field(ge=1, le=9)


class Booking(BaseModel):
    """A nested model, so that its schema has a `$ref`."""

    room: Room
    paid: bool


@pytest.fixture
def ollama(url):
    return {"base_url": url, "client_kwargs": {"headers": BEARER}, "validate_model_on_init": True}


@pytest.fixture
def openai(url):
    return {"base_url": f"{url}/v1", "api_key": KEY}


@pytest.fixture(params=["ollama", "chat completions", "responses"])
def chat(request, ollama, openai):
    if request.param == "ollama":
        return lambda model: ChatOllama(model=model, **ollama)
    responses = request.param == "responses"
    return lambda model: ChatOpenAI(
        model=model, use_responses_api=responses, stream_usage=True, **openai
    )


def whole_and_streamed(model):
    return model.invoke("Hi"), reduce(operator.add, model.stream("Hi"))


def test_a_reply_has_its_text_and_counts(chat, hello):
    for reply in whole_and_streamed(chat(hello)):
        assert (reply.text, reply.usage_metadata["output_tokens"]) == (HELLO_TEXT, 5)


def test_a_tool_is_called_and_its_result_is_taken(chat, caller):
    model = chat(caller).bind_tools([BOOK])
    for reply in whole_and_streamed(model):
        (call,) = reply.tool_calls
        assert (call["name"], call["args"]) == ("book", {"nights": 3})
        result = ToolMessage("Booked.", tool_call_id=call["id"])
        assert model.invoke([HumanMessage("Hi"), reply, result]).tool_calls


def test_structured_output_binds_a_model_that_would_say_something_else(chat, hello):
    assert isinstance(chat(hello).with_structured_output(Booking).invoke("Hi"), Booking)


def test_structured_output_by_a_forced_call(openai, hello):
    model = ChatOpenAI(model=hello, **openai)
    structured = model.with_structured_output(Booking, method="function_calling")
    assert isinstance(structured.invoke("Hi"), Booking)


def test_thinking_is_kept_apart(ollama, caller):
    reply = ChatOllama(model=caller, reasoning=True, **ollama).bind_tools([BOOK]).invoke("Hi")
    assert (reply.additional_kwargs["reasoning_content"], reply.text) == (THINKING, "")


def test_a_completion_ends_at_its_stop(ollama, hello):
    assert OllamaLLM(model=hello, **ollama).invoke("Hi", stop=[" wor"]) == "Hello,"


def test_embeddings(ollama, openai, embedder, vectors):
    for client in (
        OllamaEmbeddings(model=embedder, **ollama),
        OpenAIEmbeddings(model=embedder, check_embedding_ctx_length=False, **openai),
    ):
        assert client.embed_documents(list(vectors)) == list(vectors.values())
