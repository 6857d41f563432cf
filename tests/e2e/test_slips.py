"""A long day with an agent: a model's slips and awkward histories, on every route."""

import base64
import json

import pytest

from tests.support.attachments import image_file
from tests.support.harness import user
from tests.support.random_gguf import write_random_model

PLANT = {"type": "object", "properties": {"plant": {"type": "array", "uniqueItems": True}}}
WATER = {"name": "water", "parameters": PLANT | {"dependentRequired": {"plant": []}}}
TOOLS = [{"type": "function", "function": WATER}]
TWICE = '{"plant": [1, 1]}'
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.description + t.function.name }}{% endfor %}"
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.thinking and m.content and m.tool_calls %}{{ raise_exception('Not both') }}{% endif %}"
    "{% if m.thinking and not clear_thinking %}<think>{{ m.thinking }}</think>{% endif %}"
    "{{ m.content }}{% for c in m.tool_calls or [] %}"
    '<call>{"name": "{{ c.function.name }}", "arguments": {{ c.function.arguments | tojson }}}'
    "</call>{% endfor %}<|im_end|>{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
)
SCRIPT = (
    *("<think>", "\nNext: count.\n", "</think>", "\n\nSeven.", " Next: more"),
    *('<call>{"name": "water", ', f'"arguments": {TWICE}}}', "</call>"),
)
IMAGE = base64.b64encode(image_file(1)).decode()
streams = pytest.mark.parametrize("stream", [False, True])


@pytest.fixture(scope="module")
def agent(server):
    return server.create(SCRIPT, gguf={"chat_template": TEMPLATE})


def post(server, path, stream=False, **body):
    """The objects of a reply, which is one if it is whole."""
    response = server.http.post(path, json=body | {"stream": stream})
    assert response.status_code == 200, response.text
    lines = (line.removeprefix("data: ") for line in response.text.splitlines())
    return [json.loads(line) for line in lines if line.startswith("{")]


def chat(server, model, stream, **fields):
    lines = post(server, "/api/chat", stream, model=model, messages=[user("Hi")], **fields)
    messages = [line["message"] for line in lines]
    texts = {
        key: "".join(each.get(key, "") for each in messages) for key in ("thinking", "content")
    }
    calls = [call for each in messages for call in each.get("tool_calls", ())]
    return {"role": "assistant", **texts, "tool_calls": calls}, lines[-1]


@streams
def test_a_stop_string_does_not_end_the_thinking(server, agent, stream):
    reply, _ = chat(server, agent, stream, options={"stop": ["Next:", "\n\n"]})
    assert (reply["thinking"].strip(), reply["content"]) == ("Next: count.", "Seven. ")


@streams
def test_a_call_that_breaks_its_schema_is_delivered_logged_and_accepted_back(server, agent, stream):
    reply, last = chat(server, agent, stream, tools=TOOLS)
    assert reply["tool_calls"][0]["function"]["arguments"] == json.loads(TWICE)
    assert "breaks its schema's uniqueItems" in last["warnings"][-1]
    assert last["warnings"][-1] in server.log
    prompt = server.rendered(
        agent, user("Hi"), reply, {"role": "tool", "content": "Wet"}, tools=TOOLS
    )
    assert all(text in prompt for text in ("count.", "Seven.", TWICE, "Wet"))


@streams
def test_a_call_to_another_tool_reaches_the_agent_and_is_accepted_back(server, agent, stream):
    other, ask = {"name": "label"}, {"model": agent, "messages": [user("Hi")]}
    tools = [{"type": "function", "function": other}]
    assert "<call>" in chat(server, agent, stream, tools=tools)[0]["content"]

    chunks = post(server, "/v1/chat/completions", stream, **ask, tools=tools)
    assert chunks[-1]["choices"][0]["finish_reason"] == "tool_calls"
    events = post(server, "/v1/messages", stream, **ask, tools=[other], max_tokens=99)
    assert '"name": "water"' in json.dumps(events)
    request = {"model": agent, "tools": [other | {"type": "function"}]}
    last = post(server, "/v1/responses", stream, **request, input="Hi")[-1]
    items = last.get("response", last)["output"]
    assert [each["type"] for each in items] == ["reasoning", "message", "function_call"]

    result = {"type": "function_call_output", "call_id": items[-1]["call_id"], "output": "No such"}
    post(server, "/v1/responses", stream, **request, input=[user("Hi"), *items, result])
    if not stream:
        history = [
            user("Hi"),
            chunks[0]["choices"][0]["message"],
            {"role": "tool", "content": "No"},
        ]
        post(server, "/v1/chat/completions", model=agent, messages=history, tools=tools)
        reply = {"role": "assistant", "content": events[0]["content"]}
        history = [user("Hi"), reply, user([{"type": "tool_result", "content": "No"}])]
        post(server, "/v1/messages", model=agent, messages=history, tools=[other], max_tokens=9)


def test_results_reach_the_model_in_the_order_of_their_calls(server, agent):
    calls = [{"id": each, "function": {"name": "water", "arguments": '{"pl'}} for each in "ab"]
    results = [{"role": "tool", "tool_call_id": each, "content": each.upper()} for each in "ba"]
    prompt = server.rendered(
        agent, user("Hi"), {"role": "assistant", "tool_calls": calls}, *results
    )
    assert "[tool]A<|im_end|>[tool]B" in prompt


def test_a_templates_own_switches_reach_it(server, agent):
    history = (user("Hi"), {"role": "assistant", "thinking": "Hm", "content": "Yes"}, user("So"))
    assert "Hm" in server.rendered(agent, *history, chat_template_kwargs={"clear_thinking": False})
    assert "Hm" not in server.rendered(
        agent, *history, chat_template_kwargs={"clear_thinking": True}
    )
    needy = server.create(SCRIPT, gguf={"chat_template": "{{ persona + ':' }}" + TEMPLATE})
    switches = {"chat_template_kwargs": {"persona": "pirate"}}
    assert server.rendered(needy, user("Hi"), **switches).startswith("pirate:[user]")
    [reply] = post(
        server, "/v1/chat/completions", model=needy, messages=history, tools=TOOLS, **switches
    )
    assert reply["choices"][0]["finish_reason"] == "tool_calls"


def test_an_image_that_the_model_cannot_see_is_refused_only_in_the_question(server, agent):
    shown, answer = (
        user("Look [img] here") | {"images": [IMAGE]},
        {"role": "assistant", "content": "No"},
    )
    for history in ([shown, answer, user("So")], [user("Hi"), answer, shown | {"role": "tool"}]):
        assert "Look [An image that you cannot see was left out here.] here" in server.rendered(
            agent, *history
        )
    assert "not support vision" in server.error(400, "/api/chat", model=agent, messages=[shown])
    sources = [{"type": "base64", "data": IMAGE}, {"type": "url", "url": "file:///plant.png"}]
    result = {"type": "tool_result", "content": [{"type": "image", "source": s} for s in sources]}
    post(server, "/v1/messages", model=agent, messages=[user([result])], max_tokens=9)
    assert "1 of the chat's 1 images were left out" in server.log


@streams
def test_a_reply_that_breaks_its_format_ends_in_an_error_that_names_the_keyword(server, stream):
    model = server.create(('{"plant": [', "1, 1", "]}"))
    body = {"model": model, "prompt": "Hi", "stream": stream, "format": PLANT}
    last = json.loads(server.http.post("/api/generate", json=body).text.splitlines()[-1])
    assert last["error"].startswith("format: the reply breaks the schema's uniqueItems")
    valid = {"properties": {"plant": {"contains": {"const": 1}}}}
    assert server.generate(model, format=valid)["response"] == TWICE


def test_reasoning_effort_is_dropped_for_a_model_that_cannot_think(server, hello):
    ask = {"messages": [user("Hi")], "input": "Hi", "max_tokens": 9}
    paths = (
        "/api/chat",
        "/api/generate",
        "/v1/chat/completions",
        "/v1/completions",
        "/v1/responses",
        "/v1/messages",
    )
    logged = len(server.log)
    for path in paths:
        prompt = None if path == "/v1/responses" else "Hi"
        post(server, path, model=hello, reasoning_effort="high", prompt=prompt, **ask)
    assert server.log[logged:].count("dropped, with its reasoning_effort") == len(paths)


@pytest.mark.parametrize(
    ("architecture", "opening"),
    [("gemma2", []), ("jamba", [{"role": "system", "content": "Today is {}."}])],
)
def test_a_new_chat_with_the_same_tools_starts_from_the_cache(server, architecture, opening):
    write_random_model(path := server.folder / "random.gguf", architecture)
    model = server.create_from(path, template=TEMPLATE)
    tools = [{"type": "function", "function": WATER | {"description": "Waters it. " * 40}}]

    def ask(day):
        messages = [each | {"content": each["content"].format(day)} for each in opening]
        return server.chat(
            model, *messages, user(day * 250), tools=tools, options={"num_predict": 1}
        )

    ask("Monday")
    assert ask("Friday")["prompt_eval_cached_count"] >= len("Waters it. " * 40) - 32
